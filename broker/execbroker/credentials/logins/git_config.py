"""The user's own git settings, and the remotes that they and the repository's add up to."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple, cast

from ...sandbox.gitfiles import settings_in
from ...traffic import Remote, Scheme
from ..remotes import names_a_remote
from .address import Address, address
from .search import Search

_MAX_INCLUDE_DEPTH = 10  # git's own limit


class Setting(NamedTuple):
    section: str
    scope: str
    """The subsection, which is mostly an address."""
    name: str
    value: str
    place: str
    """Its file, or else the number that it has among git's variables."""


def _setting(key: str, value: str, place: str) -> Setting:
    section, _, rest = key.partition(".")
    scope, _, name = rest.rpartition(".")
    return Setting(section.lower(), scope, name.lower(), value, place)


def files(search: Search) -> list[str]:
    """Those that git reads in every repository, in its order."""
    env = search.env
    is_off = env.get("GIT_CONFIG_NOSYSTEM", "").lower() in ("1", "true", "yes", "on")
    system = [] if is_off else [env.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig")]
    if "GIT_CONFIG_GLOBAL" in env:
        return [*system, env["GIT_CONFIG_GLOBAL"]]
    return [*system, search.path("$XDG_CONFIG_HOME/git/config"), search.path("~/.gitconfig")]


def _fits(pattern: str, text: str, flags: int = 0) -> bool:
    signs = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    parts = re.split(r"(\*\*/?|\*|\?)", pattern)
    return bool(re.fullmatch("".join(signs.get(p) or re.escape(p) for p in parts), text, flags))


def _holds(search: Search, condition: str, file: str) -> bool:
    """A condition on the branch never does, since a sandbox chooses that."""
    kind, _, pattern = condition.partition(":")
    if kind == "hasconfig" and pattern.startswith("remote.*.url:"):
        urls = (url for key, url in search.around.remote_settings if key.endswith(".url"))
        return any(_fits(pattern.partition(":")[2], url) for url in urls)
    if kind not in ("gitdir", "gitdir/i"):
        return False
    if pattern.startswith(("~/", "./")):
        start = os.path.expanduser("~") if pattern[0] == "~" else os.path.dirname(file)
        pattern = os.path.realpath(start) + pattern[1:]
    pattern = "**/" * (not pattern.startswith("/")) + pattern + "**" * pattern.endswith("/")
    return _fits(pattern, search.around.git_dir, re.IGNORECASE if kind == "gitdir/i" else 0)


def _read(search: Search, file: str, depth: int = 0) -> Iterator[Setting]:
    text = search.read(file)
    for each in (_setting(key, value, file) for key, value in (settings_in(text) if text else ())):
        if each.section not in ("include", "includeif") or each.name != "path":
            yield each
        elif depth < _MAX_INCLUDE_DEPTH and (not each.scope or _holds(search, each.scope, file)):
            named = os.path.expanduser(each.value.removeprefix(":(optional)"))
            yield from _read(search, os.path.join(os.path.dirname(file), named), depth + 1)


def users_settings(search: Search) -> list[Setting]:
    found = [each for file in files(search) for each in _read(search, file)]
    count = search.env.get("GIT_CONFIG_COUNT", "")
    for number in range(min(int(count), len(search.env)) if count.isdecimal() else 0):
        key, value = (
            search.env.get(f"GIT_CONFIG_{part}_{number}", "") for part in ("KEY", "VALUE")
        )
        found.append(_setting(key, value, str(number)))
    return found


def _address(url: str) -> Address | None:
    if "://" not in url and (short := re.fullmatch(r"((?:[^/@]*@)?[^/:]+):(?!:)/?(.*)", url)):
        url = f"ssh://{short[1]}/{short[2]}"
    return address(re.sub(r"^(?:git\+ssh|ssh\+git):", "ssh:", url))


def remote_addresses(search: Search, settings: list[Setting]) -> list[Address]:
    """Where git goes for each remote, in order to fetch and to push."""
    own = search.around.remote_settings
    rules = [*settings, *(_setting(key, value, "") for key, value in own)]

    def rewritten(url: str, name: str) -> str | None:
        fitting = (r for r in rules if (r.section, r.name) == ("url", name))
        best = max(
            (rule for rule in fitting if url.startswith(rule.value)),
            key=lambda rule: len(rule.value),
            default=None,
        )
        return best.scope + url.removeprefix(best.value) if best else None

    urls = []
    for url in (value for key, value in own if names_a_remote(key)):
        urls += [rewritten(url, "insteadof") or url, rewritten(url, "pushinsteadof") or ""]
    return list(dict.fromkeys(filter(None, map(_address, urls))))


def as_remote(found: Address) -> Remote:
    return Remote(cast(Scheme, found.scheme), found.host, found.port, found.path)
