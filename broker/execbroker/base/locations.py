"""Where execbroker keeps its files, and where its native programs are."""

from __future__ import annotations

import hashlib
import os
from functools import lru_cache
from pathlib import Path

from ..errors import BrokerError
from .text import printable

PACKAGE = Path(__file__).resolve().parent.parent

ADMINISTRATOR = "/etc/execbroker"
"""No flag or variable moves it, or a user could choose an empty policy."""

XDG_FOLDERS = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_STATE_HOME": ".local/state",
    "XDG_DATA_HOME": ".local/share",
    "XDG_CACHE_HOME": ".cache",
}


def xdg_folder(variable: str) -> str:
    """The folder that a variable such as XDG_CACHE_HOME names, or else its usual one."""
    value = os.environ.get(variable, "")
    # The XDG specification says to ignore a relative path.
    return value if os.path.isabs(value) else os.path.expanduser(f"~/{XDG_FOLDERS[variable]}")


def path_key(path: str | os.PathLike[str], length: int) -> str:
    """The name under which something is stored for a path, such as a workspace.

    Users' stored files bear these names, so no caller may change its `length`.
    """
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:length]


def _ours(variable: str) -> Path:
    return _ours_in(xdg_folder(variable))


@lru_cache(maxsize=16)
def _ours_in(folder: str) -> Path:
    # `expanduser` raises if there is no home folder.
    return Path(folder, "execbroker").expanduser()


def config_dir() -> Path:
    """Settings and rules."""
    return _ours("XDG_CONFIG_HOME")


def state_dir() -> Path:
    """Logs, keys and whatever else no sandbox may read."""
    return _ours("XDG_STATE_HOME")


def private_state(name: str) -> Path:
    """A folder in the state folder that only this user can use. It is made if it is missing."""
    folder = state_dir() / name
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise BrokerError(printable(f"{folder} must be yours alone, with mode 700"))
    return folder


def data_dir() -> Path:
    """The patched shell."""
    return _ours("XDG_DATA_HOME")


def cache_dir() -> Path:
    """Each workspace's cache."""
    return _ours("XDG_CACHE_HOME")


def native(name: str) -> str:
    """The path of a program that is compiled when the package is built."""
    path = PACKAGE / "bin" / name
    if not os.access(path, os.X_OK):
        raise BrokerError(f"{path} is missing: reinstall execbroker, or in a checkout run `make`")
    return str(path)
