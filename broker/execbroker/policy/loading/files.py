"""Finding and reading rules files."""

from __future__ import annotations

import codecs
import os
from pathlib import Path

from ...base import locations
from ...base.text import printable
from ...errors import RulesError

MAX_BYTES = 1 << 20


def user_files() -> list[Path]:
    folder = locations.config_dir() / "rules"
    # Not glob, which takes an unreadable folder for an empty one: every deny rule would be lost.
    try:
        names = os.listdir(folder)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not folder.is_symlink():
            return []
        raise _error(str(folder), f"cannot list the rules folder: {error.strerror}") from None
    # Editors keep locks and drafts under names such as ".#agent.rules".
    return [folder / name for name in sorted(names) if name.endswith(".rules") and name[0] != "."]


def absolute(path: str) -> str:
    # Not abspath, which by dropping "link/.." could name another file than the one read.
    try:
        return str(Path(path).absolute())
    except OSError as error:
        raise _error(path, f"cannot find the current folder: {error.strerror}") from None


def read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except IsADirectoryError:
        raise _error(path, "this is a folder; name each rules file in it") from None
    except OSError as error:
        raise _error(path, f"cannot read the rules file: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise _error(path, f"a rules file may hold at most {MAX_BYTES >> 20} MiB; split it")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise _error(f"{path}:1", "the file is UTF-16; save it as UTF-8")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"byte 0x{data[error.start]:02x} is not UTF-8; save the file as UTF-8"
        raise _error(f"{path}:{line}", problem) from None


def _error(place: str, problem: str) -> RulesError:
    return RulesError(printable(f"{place}: {problem}"))
