"""What is known about programs by their names. Data only."""

import re

# Programs that do whatever a file or an argument tells them to.
INTERPRETERS = re.compile(
    r"""(r?(ba|da|z|k|mk|a|c|tc|ya|fi)?sh|busybox|toybox|pwsh|nu|g?make|bmake|[gmn]?awk|jshell|java
    |python|pypy|perl|ruby|node|nodejs|deno|bun|php|lua|luajit|tclsh|wish|expect|R|Rscript|julia
    |guile)([-.]?\d[\w.-]*|-static)?|ld(64)?([-.][\w.-]*)?\.so[\d.]*|ld-musl.*""",
    re.VERBOSE,
)
