"""The starter policy that ships in the package, and the short files that call it.

Users' files name the starter's parts and switches, so none of those names may ever be removed.
A new rule belongs in the part of its tool, so that it stays out for whoever left that part out.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
RULES = "starter.rules"
REGISTRIES = "registries.rules"
SETTINGS = "config.toml"

LABEL = "starter()"
"""What a verdict cites in place of a file's name."""
SWITCHES = ("private_https_remotes", "private_npm_registry")
"""Arguments of `starter()` that users' files may hold. They have no effect."""
EMPTY_PARTS = ("git-lfs",)
"""Parts that users' files may leave out, and that have no rules."""

# No fix reaches what is written into a user's file, so these say nothing of what the rules allow.
STARTER_COMMENT = """\
# execbroker's starter policy, which is updated with execbroker. `execbroker init --show` prints it.
# To leave a part out, write starter(without=["docker"]). Add your own rules here or beside it.
"""
REGISTRIES_COMMENT = """\
# Each registry() is a host that your package managers named. The sandbox can reach it.
# `execbroker init --update` asks the tools again. It keeps the lines that you add or change.
"""
TOOLS_COMMENT = r"# *(?:(?:pip|uv|npm|pnpm|yarn|cargo|go|mvn|gem)\b[, ]*)+"
"""A pattern for what `init` writes after a registry, which tells its lines from the user's."""
_OLD_PORTS = "expose = [3000, 3001, 4000, 4173, 4200, 4321, 5000, 5173, 6006, 8000, 8080, 8888]"


@cache
def text() -> str:
    """The rules. They are read once, so that a reload never mixes two releases in one process."""
    return (FOLDER / RULES).read_text(encoding="utf-8")


def parts() -> list[str]:
    return list(dict.fromkeys(re.findall(r'"([\w-]+)" not in WITHOUT', text())))


def is_called_in(rules: str) -> bool:
    return bool(re.search(r"(?m)^[^#\n]*\bstarter *\(", rules.replace("\r", "\n")))


def looks_copied(rules: str) -> bool:
    """Whether these rules hold a copy of some release's starter, and do not call the package's."""
    marked = any(mark in rules for mark in ("**ASK", "**GIT", "GIT_CHILDREN"))
    return marked and not is_called_in(rules)


def with_new_ports(settings: str) -> str:
    """These settings with today's ranges, if they have the very list that `init` once wrote."""
    shipped = (FOLDER / SETTINGS).read_text(encoding="utf-8")
    (new,) = re.findall(r"(?m)^expose = \[[^]]*\]", shipped)
    new = new.replace("\n", "\r\n") if "\r\n" in settings else new
    return re.sub(rf"(?m)^{re.escape(_OLD_PORTS)}", new, settings)


def has_old_registries(rules: str) -> bool:
    """Whether these rules list registries with `host()`, as `init` did before `registry()`."""
    if "host(" not in rules or "registry(" in rules:
        return False
    return bool(re.search(rf"\) *{TOOLS_COMMENT}(?![^\r\n])", rules))
