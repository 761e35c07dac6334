"""Finding a program of the user's, such as `notify-send`, that is safe to run outside."""

from __future__ import annotations

import os
import shutil

from ..base.locations import cache_dir
from ..base.outside import variables
from ..base.paths import touches
from ..base.programs import read_shebang
from ..base.text import quote
from ..errors import BrokerError
from .cache_owners import EarlierWorkspaces


def find_user_program(name: str, writable: tuple[str, ...]) -> tuple[str, dict[str, str]]:
    """The program and its variables. Raises `BrokerError` if a sandbox could change it.

    `writable` has the folders that the session's sandboxes can write now.
    """
    writable = (*writable, os.path.realpath(cache_dir()))
    # PATH often has the virtual environment of another workspace, where another agent works.
    unsafe = (*writable, *EarlierWorkspaces().paths())
    env = variables(dict(os.environ), unsafe)
    found = shutil.which(os.path.expanduser(name), path=env["PATH"])
    if found is None or not os.path.isabs(found):
        raise BrokerError("it is no program on your PATH, nor the full path of one")
    for path in (found, *(os.path.join("/", word) for word in read_shebang(found)[:1])):
        if touches(path, writable):
            raise BrokerError(f"the sandbox could change {quote(path)}")
    return found, env
