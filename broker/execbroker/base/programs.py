"""What is known about a program from its name, or from its `#!` line."""

import os
import re

_SHELLS = r"r?(ba|da|z|k|mk|a|c|tc|ya|fi)?sh|busybox|toybox|pwsh|nu"
# Programs that do whatever a file or an argument tells them to.
_INTERPRETERS = rf"""(?x)
    ({_SHELLS}|g?make|bmake|[gmn]?awk|jshell|java
    |python|pypy|perl|ruby|node|nodejs|deno|bun|php|lua|luajit|tclsh|wish|expect|R|Rscript|julia
    |guile)([-.]?\d[\w.-]*|-static)?|ld(64)?([-.][\w.-]*)?\.so[\d.]*|ld-musl.*"""

_SHEBANG = rb"#![ \t]*([^ \t\n\0]+)[ \t]*([^\n\0]*)"


def is_interpreter(name: str) -> bool:
    return re.fullmatch(_INTERPRETERS, name) is not None


def is_shell(name: str) -> bool:
    return re.fullmatch(rf"({_SHELLS})([-.]?\d[\w.-]*|-static)?", name) is not None


def read_shebang(path: str) -> tuple[str, ...]:
    """A script's interpreter and its argument, split as the kernel does."""
    try:
        if not os.path.isfile(path):
            return ()
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)  # it may be a FIFO by now
        try:
            start = os.read(fd, 255)
        finally:
            os.close(fd)
    except OSError:
        return ()
    found = re.match(_SHEBANG, start) if start.startswith(b"#!") else None
    words = (found[1], found[2].rstrip(b" \t")) if found else ()
    return tuple(os.fsdecode(word) for word in words if word)
