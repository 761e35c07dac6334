"""Finding the patched shell. Building it is in `build`, which a session never imports."""

from __future__ import annotations

import os
from pathlib import Path

from ..base import locations
from ..base.text import printable
from ..errors import BrokerError

PATCH_NAME = "bash-exec-wrapper.patch"

# The patch compiles this text into bash, so it identifies a patched shell.
_MARK = b"Execution denied: cannot start EXEC_WRAPPER"


def checkout() -> Path | None:
    """The git checkout that execbroker runs from, if it does."""
    root = locations.PACKAGE.parent.parent
    in_place = locations.PACKAGE.parent.name == "broker"
    return root if in_place and (root / "patches" / PATCH_NAME).is_file() else None


def default_output() -> Path:
    """Where `execbroker build-bash` puts the shell."""
    return locations.data_dir() / "bash"


def is_patched(path: Path) -> bool:
    """Whether a file is a shell with the gate in it. This catches mistakes, not forgeries."""
    program = path.read_bytes()
    return _MARK in program and not program.startswith(b"#!")


def find_bash() -> str:
    """The absolute path of the patched shell."""
    if named := os.environ.get("EXECBROKER_BASH"):
        return _checked(Path(named).absolute(), "EXECBROKER_BASH: ")
    root = checkout()
    for path in ([root / "build" / "bash"] if root else []) + [default_output()]:
        if os.path.exists(path):
            return _checked(path, "")
    raise BrokerError("the shell gate needs a patched bash: run `execbroker build-bash`")


def _checked(path: Path, origin: str) -> str:
    # A plain bash would ignore the wrapper and run everything unjudged.
    try:
        if not (path.is_file() and os.access(path, os.X_OK)):
            fault = "is not an executable file"
        elif not is_patched(path):
            fault = "is not a patched bash"
        else:
            return str(path)
    except OSError as error:
        fault = f"cannot be read ({error.strerror})"
    raise BrokerError(f"{origin}{printable(str(path))} {fault}; `execbroker build-bash` makes one")
