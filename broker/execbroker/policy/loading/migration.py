"""Turning a user's released starter.rules and registries.rules into calls to the package."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ... import starter
from ...base import locations, textfile
from ...base.locks import locked_folder
from ...base.paths import within
from ...base.text import quote
from ...errors import RulesError
from ...starter.saving import replace_keeping_old
from . import files
from .files import RulesFile
from .starter_copy import Call, Rewrite, calls_of, digest, released, rewrite_starter

_LOCK_SECONDS = 5
_HOST_AND_PORT = r"""\(\s*["'][^"'\n]+["']\s*,\s*port *= *\d+\s*,?\s*\)"""


def migrate(folder: str, names: Sequence[str], say: Callable[[str], object]) -> None:
    """Migrate these files of the user's rules folder. One that cannot be is left as it is."""
    done: list[tuple[str, str, str]] = []
    with suppress(OSError), locked_folder(folder, _LOCK_SECONDS):
        for name in names:
            # Python's parser refuses a little of what Starlark's accepts.
            with suppress(OSError, RulesError, SyntaxError, RecursionError):
                done += _migrate(folder, name)
    if done:
        new, old, advice = zip(*done, strict=True)
        say(
            f"migrated {' and '.join(new)} in {quote(folder)}, so that fixes to the starter policy "
            f"reach you. Your edits stay, and the old text is in {' and '.join(old)}."
            + "".join(advice)
        )


def _migrate(folder: str, name: str) -> list[tuple[str, str, str]]:
    # The files are read again under the lock, since another session may have been here first.
    loaded = files.read_folder(folder).files
    file = next((each for each in loaded if each.label == name), None)
    if file is None or not files.needs_migration(file) or _is_anothers(file):
        return []
    bom = "\ufeff" * file.text.startswith("\ufeff")
    ending = found[0] if (found := re.search(r"\r\n?|\n", file.text)) else "\n"
    text = textfile.plain(file.text)
    draft, calls = calls_of(loaded)
    rewrite = rewrite_starter(text, draft, calls) if name == starter.RULES else _registries(text)
    if rewrite is None:
        return []
    text, replaced, advice = rewrite
    new = replace(file, text=bom + text.replace("\n", ending))
    _, after = calls_of([new if each is file else each for each in loaded])
    # A file can do anything, such as define `host` itself. So check what the new one really says.
    expected = [call for call in calls if call not in replaced]
    added = [call for call in after if call.name == "starter" and call.file == name]
    if _said([call for call in after if call not in added]) != _said(expected):
        return []
    if bool(added) != bool(replaced) or files.read(file.path) != file.text:
        return []
    return [(name, replace_keeping_old(file.path, file.text, new.text).name, advice)]


def _is_anothers(file: RulesFile) -> bool:
    """Whether a link leads to the administrator's rules or a project's."""
    real = os.path.realpath(file.path)
    return within(real, os.path.realpath(locations.ADMINISTRATOR)) or "/.execbroker/rules/" in real


def _said(calls: list[Call]) -> list[tuple[str, str]]:
    return [("host" if call.name == "registry" else call.name, call.arguments) for call in calls]


def _registries(text: str) -> Rewrite | None:
    written = rf"(?m)^host(?={_HOST_AND_PORT} *{starter.TOOLS_COMMENT}$)"
    text, count = re.subn(written, "registry", text)
    comments = released()["comments"].split()
    kept = [line for line in text.split("\n") if digest(line) not in comments]
    return Rewrite(starter.REGISTRIES_COMMENT + "\n".join(kept), [], "") if count else None
