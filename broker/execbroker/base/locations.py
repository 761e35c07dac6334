"""Where execbroker keeps its files, and where its native programs are."""

from __future__ import annotations

import os
from pathlib import Path

from ..errors import BrokerError

PACKAGE = Path(__file__).resolve().parent.parent

ADMINISTRATOR = "/etc/execbroker"
"""No flag or variable moves it, or a user could choose an empty policy."""


def _xdg(variable: str, fallback: str) -> Path:
    value = os.environ.get(variable, "")
    # The XDG specification says to ignore a relative path.
    folder = value if os.path.isabs(value) else os.path.expanduser(f"~/{fallback}")
    return Path(folder, "execbroker").expanduser()  # This raises if there is no home folder.


def config_dir() -> Path:
    """Settings and rules."""
    return _xdg("XDG_CONFIG_HOME", ".config")


def state_dir() -> Path:
    """Logs, keys and whatever else no sandbox may read."""
    return _xdg("XDG_STATE_HOME", ".local/state")


def data_dir() -> Path:
    """The patched shell."""
    return _xdg("XDG_DATA_HOME", ".local/share")


def cache_dir() -> Path:
    """Each workspace's cache."""
    return _xdg("XDG_CACHE_HOME", ".cache")


def native(name: str) -> str:
    """The path of a program that is compiled when the package is built."""
    path = PACKAGE / "bin" / name
    if not os.access(path, os.X_OK):
        raise BrokerError(f"{path} is missing: reinstall execbroker, or in a checkout run `make`")
    return str(path)
