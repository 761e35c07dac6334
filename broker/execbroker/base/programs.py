"""What is known about programs by their names."""

import re

# Programs that do whatever a file or an argument tells them to.
_INTERPRETERS = r"""(?x)
    (r?(ba|da|z|k|mk|a|c|tc|ya|fi)?sh|busybox|toybox|pwsh|nu|g?make|bmake|[gmn]?awk|jshell|java
    |python|pypy|perl|ruby|node|nodejs|deno|bun|php|lua|luajit|tclsh|wish|expect|R|Rscript|julia
    |guile)([-.]?\d[\w.-]*|-static)?|ld(64)?([-.][\w.-]*)?\.so[\d.]*|ld-musl.*"""


def is_interpreter(name: str) -> bool:
    return re.fullmatch(_INTERPRETERS, name) is not None
