"""In a user namespace, root's files seem to belong to `nobody`, so ssh refuses to include them."""

from __future__ import annotations

import glob
import os
import re
from contextlib import suppress

SYSTEM_CONFIG = "/etc/ssh/ssh_config"


def included_by_ssh() -> dict[str, bytes]:
    """The real path and the text of each of root's files that ssh's system settings include."""
    found: dict[str, bytes] = {}
    pending = [SYSTEM_CONFIG] if os.getuid() else []
    while pending:
        path = pending.pop()
        with suppress(OSError), open(path, "rb") as file:
            status, text = os.fstat(file.fileno()), file.read()
            if path != SYSTEM_CONFIG:
                # ssh would refuse any other file outside the sandbox as well.
                if path in found or status.st_uid != 0 or status.st_mode & 0o022:
                    continue
                found[path] = text
            for line in re.findall(r"(?im)^[ \t]*include[ \t=]+(.*)", os.fsdecode(text)):
                for pattern in line.replace('"', "").split():
                    names = glob.glob(os.path.join(os.path.dirname(SYSTEM_CONFIG), pattern))
                    pending += map(os.path.realpath, filter(os.path.isfile, names))
    return found
