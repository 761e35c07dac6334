"""The plain YAML that gh and Yarn write: nested keys, one on each line. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator

_LINE = r"""( *)(?:"([^"]*)"|'([^']*)'|([^\s#"'-]\S*)):(?:\s+(?:"([^"]*)"|'([^']*)'|([^#].*?))?)?"""


def entries(text: str) -> Iterator[tuple[int, tuple[str, ...], str]]:
    """The index of each line that has a key, the keys that lead to it, and its value."""
    above: list[tuple[int, str]] = []
    for number, line in enumerate(text.splitlines()):
        if found := re.fullmatch(rf"{_LINE}(?:\s+#.*)?\s*", line):
            depth = len(found[1])
            above = [each for each in above if each[0] < depth]
            above.append((depth, found[2] or found[3] or found[4] or ""))
            value = found[5] or found[6] or found[7] or ""
            yield number, tuple(key for _, key in above), value
