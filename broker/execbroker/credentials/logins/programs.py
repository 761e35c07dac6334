"""Asking one of the user's own programs for a login, outside the sandbox and with no prompt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import anyio

from ...base.outside import MAX_OUTPUT, output_of
from ...base.threads import off_loop
from ...errors import BrokerError
from ..values import COMMAND_SECONDS, out_of_reach
from .search import Surroundings

_NO_PROMPT = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS": "",
    "GCM_INTERACTIVE": "never",
    "GH_PROMPT_DISABLED": "1",
    "GH_NO_UPDATE_NOTIFIER": "1",
}


async def answer_of(
    around: Surroundings,
    command: Sequence[str],
    env: Mapping[str, str],
    given: str = "",
    starts: Sequence[Sequence[str]] = (),
) -> str | None:
    """What the command prints, or None if it fails. `starts` has the commands that it will run."""

    def checked() -> tuple[list[str], dict[str, str]]:
        for each in starts:
            out_of_reach(each, env, around.writable())
        return out_of_reach(command, env, around.writable())

    argv, kept = await off_loop(checked)
    try:
        with anyio.fail_after(COMMAND_SECONDS):
            data = given.encode(errors="surrogateescape")
            status, output = await output_of(argv, kept | _NO_PROMPT, data, quiet=True)
    except TimeoutError:
        raise BrokerError(f"{command[0]} gave no login within {COMMAND_SECONDS} seconds") from None
    except OSError as error:
        raise BrokerError(f"{command[0]} cannot be started: {error.strerror}") from None
    return None if status or len(output) > MAX_OUTPUT else output.decode(errors="surrogateescape")
