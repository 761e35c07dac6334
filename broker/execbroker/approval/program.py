"""An approver that is a program: the question as JSON on its stdin, the answer on its stdout."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import cast, get_args

from ..base.outside import MAX_OUTPUT, output_of, variables
from ..base.paths import touches
from ..base.programs import read_shebang
from ..base.text import quote
from ..base.threads import off_loop
from ..errors import BrokerError
from ..question import Answer, Choice, Question, came_by


def _writable(question: Question) -> tuple[str, ...]:
    return (question.workspace, *question.writable)


def _absolute(path: str) -> str:
    """Make a path absolute, resolving only its leading `..` parts.

    Those are safe, because the current folder's path has no symbolic links. A later part may be
    one.
    """
    parts = Path(path).parts
    if parts[:1] != ("..",):
        return str(Path(path).absolute())
    folder = Path.cwd()
    while parts[:1] == ("..",):
        folder, parts = folder.parent, parts[1:]
    return str(folder.joinpath(*parts))


class ProgramApprover:
    """Runs `program` outside the sandbox for each question.

    The sandbox must not be able to change the program.
    """

    decided_by = "host"

    def __init__(self, program: str | os.PathLike[str]) -> None:
        found = shutil.which(os.path.expanduser(program))
        if found is None:
            raise BrokerError(f"the approver {quote(os.fspath(program))} is not an executable file")
        self._program = _absolute(found)
        interpreter = [os.path.join("/", word) for word in read_shebang(self._program)[:1]]
        self._files = (self._program, *interpreter)

    async def __call__(self, question: Question) -> Answer:
        require_out_of_reach(self, _writable(question))
        env = await off_loop(variables, dict(os.environ), _writable(question))
        given = json.dumps(question.to_json()).encode() + b"\n"
        status, output = await output_of([self._program], env, given)
        name = quote(self._program)
        if len(output) > MAX_OUTPUT:
            raise BrokerError(f"{name} printed more than {MAX_OUTPUT >> 10} KiB")
        if status:
            raise BrokerError(f"{name} ended with status {status if status > 0 else 128 - status}")
        choice, *note = output.decode(errors="replace").split(None, 1) or [""]
        if choice not in get_args(Choice):
            raise BrokerError(
                f"{name} printed {quote(choice[:40])}, not once, session, always or deny"
            )
        return came_by("program", Answer(cast(Choice, choice), "".join(note).strip()))


def require_out_of_reach(approver: ProgramApprover, writable: Sequence[str]) -> None:
    """Making the program read-only would not do: a script loads modules from its own folder."""
    for path in approver._files:  # noqa: SLF001
        if touches(path, writable):
            raise BrokerError(
                f"the sandbox could change {quote(path)}, and so approve itself: "
                "keep the approver outside the workspace and what rules grant"
            )
