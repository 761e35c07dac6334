"""The names that the next execbroker would load from a workspace before its own code can object.

They matter only where PYTHONPATH, an editable install or LD_LIBRARY_PATH leads into the workspace.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator

from ...base import import_path
from ...base.paths import within_any
from ..patterns import Pattern
from ..workspace import Workspace

# Python looks for these as it starts, and most installations lack them.
_OPTIONAL = ("sitecustomize", "usercustomize", "apport_python_hook", "org", "nt", "_winapi")
_FORMS = ("{}.py", "{}.pyc", "{}.*so", "{}/__init__.*")
# What Python, its standard library and execbroker's dependencies are linked with.
_LIBRARIES = (
    *("c", "m", "dl", "pthread", "rt", "util", "resolv", "nss_*", "gcc_s", "python3*"),
    *("z", "bz2", "lzma", "zstd", "ssl", "crypto", "ffi", "expat", "uuid", "mpdec", "b2"),
)
# The loader tries these subfolders first.
_VARIANTS = ("glibc-hwcaps", "tls", "x86_64", "haswell", "avx512_1", "aarch64", "atomics")


class _Itself(Pattern, frozen=True):
    """A name to which no link or full folder may be moved. It says nothing of the files inside."""

    def covers(self, path: str) -> bool:
        return path == os.path.join(self.folder, *self.parts)


def start_up_patterns(workspace: Workspace, installation: list[str]) -> Iterator[Pattern]:
    """`installation` is protected as a whole."""

    def exposed(entries: Iterable[str]) -> set[str]:
        found = {*map(os.path.realpath, entries)}
        found = {folder for folder in found if within_any(folder, workspace.folders)}
        own = [*map(os.path.realpath, installation)] if found else []
        return {folder for folder in found if not within_any(folder, own)}

    def named_by(variable: str) -> set[str]:
        """An empty or relative entry counts from wherever the program is started."""
        value = os.environ.get(variable)
        entries = re.split("[:;]", value) if value else []
        return exposed([*entries, *(os.path.join(workspace.root, each) for each in entries)])

    first = named_by("PYTHONPATH")
    later = import_path.at_start or sys.path
    later = later if sys.flags.safe_path else later[1:]  # Python adds a script's folder last.
    for folder in sorted(first | exposed(later)):
        shadowed = ("encodings", *sorted(import_path.loaded_first)) if folder in first else ()
        for name in (*_OPTIONAL, *import_path.NEEDED, *shadowed):
            yield from (Pattern(folder, tuple(form.format(name).split("/"))) for form in _FORMS)
            yield _Itself(folder, (name,))
    for folder in sorted(named_by("LD_LIBRARY_PATH")):
        yield from (Pattern(folder, (f"lib{name}.so*",)) for name in _LIBRARIES)
        yield from (Pattern(folder, (name, "**", "lib*.so*")) for name in _VARIANTS)
