"""The files that `execbroker init` copies, and whether a user's copy of the rules is current."""

from __future__ import annotations

import re
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
RULES = "starter.rules"
REGISTRIES = "registries.rules"
SETTINGS = "config.toml"

CHANGES = {
    2: "`cargo vendor` gets no grant",
    3: "installs and downloads stay in the sandbox, nothing escalates unasked, and signing works",
}
"""What each revision of the rules changed. A new revision needs a row here and a new stamp."""

_STAMP = re.compile(r"(?m)^\W*Starter revision (\d{1,9})\b")


def revision(text: str) -> int | None:
    """The revision that a rules file was copied from, or None if it is not a copy."""
    if stamp := _STAMP.search(text.replace("\r", "\n")):
        return int(stamp[1])
    # The first revision had no stamp. The second phrase finds a copy that lost its comments.
    return 1 if "execbroker's starter policy" in text or "GIT_LOGIN_CHILDREN" in text else None


def changes_since(text: str) -> list[str]:
    """What the starter has gained since `text` was copied from it."""
    copied = revision(text)
    return [] if copied is None else [what for number, what in CHANGES.items() if number > copied]
