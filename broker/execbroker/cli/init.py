"""`execbroker init`: commented settings and a starter policy, in the user's config folder."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from .. import starter
from ..base import locations
from ..base.text import printable
from ..errors import BrokerError

_FILES = ("config.toml", "rules/starter.rules")

_NEXT = """
Next, read the rules and make them yours. Then, in a project's folder:
  execbroker doctor              # try the settings and rules on this machine
  execbroker check -- git push   # see what a command would get
  execbroker run -- bash         # work under them"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A file that is already there is never overwritten."


def _create(path: Path, content: bytes) -> bool:
    """Write a new file. Return False if the name is taken, even by a dangling link."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    except FileExistsError:
        return False
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
    except BaseException:
        path.unlink()  # otherwise the next `init` would keep half a policy
        raise
    return True


def main(_: argparse.Namespace) -> int:
    for name in _FILES:
        path = locations.config_dir() / name
        content = (starter.FOLDER / path.name).read_bytes()
        try:
            created = _create(path, content)
        except OSError as error:
            problem = f"cannot create {error.filename or path}: {error.strerror}"
            raise BrokerError(
                printable(f"{problem}; repair that, or set XDG_CONFIG_HOME")
            ) from None
        shown = printable(str(path))
        print(f"wrote {shown}" if created else f"kept  {shown}, which was already there")
    print(_NEXT)
    return 0
