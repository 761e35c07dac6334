"""Reading the `#!` line of a script."""

from __future__ import annotations

import os
import re

_SHEBANG = re.compile(rb"#![ \t]*([^ \t\n\0]+)[ \t]*([^\n\0]*)")


def read_shebang(path: str) -> tuple[str, ...]:
    """A script's interpreter and its argument, split as the kernel does."""
    try:
        if not os.path.isfile(path):
            return ()
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)  # it may be a FIFO by now
        try:
            found = _SHEBANG.match(os.read(fd, 255))
        finally:
            os.close(fd)
    except OSError:
        return ()
    words = (found[1], found[2].rstrip(b" \t")) if found else ()
    return tuple(os.fsdecode(word) for word in words if word)
