"""One search for logins: what it may read, and what it has found."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

from msgspec import Struct

from ...base.locations import XDG_FOLDERS
from ...base.paths import touches
from ...sandbox.gitfiles import read_text
from ...secrets import known
from ...secrets.index_urls import replace_path_tokens
from ...secrets.search import holds_a_secret
from ...traffic import Credential, ForgeLogin, Remote
from ..login import Fetch, Login, Secret
from ..placeholders import Placeholders
from .address import URL, Address, web_address


class Surroundings(Struct, frozen=True, kw_only=True):
    """What is the same for each search in a session."""

    env: Mapping[str, str]
    placeholders: Placeholders
    writable: Callable[[], Sequence[str]]
    """The folders that a sandbox can write by now."""
    git_dir: str = ""
    remote_settings: Sequence[tuple[str, str]] = ()
    """Those that the user has made in the workspace's repository."""
    passthrough: Sequence[str] = ()
    has_copies: bool = True
    """Whether the sandbox sees copies of the user's settings files."""
    may_connect: bool = False
    """Whether an index may be asked for its other hosts. That is too slow for a session's start."""


class Search:
    def __init__(
        self, around: Surroundings, tools: Mapping[str, str], texts: Mapping[str, str]
    ) -> None:
        """`tools` has the rule that names each tool. `texts` has files that were just read."""
        self.around, self.env, self.tools = around, around.env, tools
        self._given, self._writable = texts, around.writable()
        self._real: dict[str, str | None] = {}
        self.read_texts: dict[str, str] = {}
        self.copies: dict[str, str] = {}
        """The text that the sandbox gets for each real path, if that has a placeholder."""
        self.logins: list[Login] = []
        self.remotes: list[Remote] = []
        self.variables: dict[str, str] = {}
        self.authorities: list[tuple[str, str]] = []
        self.registries: list[tuple[str, Address]] = []
        """Each that a tool's settings name, with or without a login."""
        self.by_netrc: list[tuple[str, Address, Secret]] = []
        """Logins that their tool can get from the copy of ~/.netrc."""

    def path(self, place: str) -> str:
        """A place starts with `~` or a variable. It is "" if that variable has no path."""
        first, slash, rest = place.partition("/")
        if first.startswith("$"):
            value = os.path.expanduser(self.env.get(first[1:], ""))
            if not value.startswith("/") and first[1:] in XDG_FOLDERS:
                value = os.path.expanduser(f"~/{XDG_FOLDERS[first[1:]]}")
            return value + slash + rest if value.startswith("/") else ""
        return path if (path := os.path.expanduser(place)).startswith("/") else ""

    def own(self, place: str) -> str | None:
        """The real path, or None if a sandbox can write any part of the way there."""
        if place not in self._real:
            path = self.path(place)
            is_own = path and "\0" not in path and not touches(path, self._writable)
            self._real[place] = os.path.realpath(path) if is_own else None
        return self._real[place]

    def read(self, place: str) -> str:
        """The text of a file of the user's own. Any other is empty."""
        path = self.path(place)
        if not path or "\0" in path:
            return ""
        if not os.path.lexists(path):
            self.read_texts.setdefault(path, "")
            return ""
        if (real := self.own(place)) is None:
            return ""
        if real not in self.read_texts:
            text = self._given.get(real)
            self.read_texts[real] = read_text(real).removeprefix("\ufeff") if text is None else text
        return self.read_texts[real]

    def show(self, place: str, text: str) -> None:
        if real := self.own(place):
            self.read(place)
            self.copies[real] = text

    def is_passed(self, variable: str) -> bool:
        """Whether the user's settings give the sandbox its real value."""
        return any(fnmatchcase(variable, pattern) for pattern in self.around.passthrough)

    def secret_in(self, variable: str) -> str:
        return "" if self.is_passed(variable) else self.env.get(variable, "").strip()

    def add(
        self,
        tool: str,
        key: str,
        to: Iterable[Address],
        value: str | Secret | Fetch,
        *,
        variable: str = "",
        header: str = "Authorization",
        in_path: bool = False,
    ) -> str:
        """Add a login for the paths below each address, and return its placeholder.

        `key` says where it is kept. The logins with one key share a placeholder.
        """
        text = value.value if isinstance(value, Secret) else value
        key = f"${variable}" if variable else f"login {key}"
        placeholder = self.around.placeholders.of(key, text if isinstance(text, str) else None)
        if isinstance(text, str):
            known.add(text)
        kind = ForgeLogin if tool in ("git", "gh") else Credential
        for each in dict.fromkeys(to):
            name = variable or f"{tool}:{each.authority}"
            login = Login(
                credential=kind(name, (each.endpoint,), header, ask=True, source=self.tools[tool]),
                placeholder=placeholder,
                value=value,
                tool=tool,
                variables=(variable,) if variable else (),
                prefix=each.path,
                # npm and Yarn send a registry's token for its tarballs, wherever the host has them.
                archives=".tgz" if tool == "npm" and not in_path else "",
                plain_http=each.scheme == "http",
                in_path=in_path,
            )
            self.logins.append(login)
        return placeholder

    def add_variable(self, tool: str, variable: str, to: Iterable[Address]) -> None:
        if value := self.secret_in(variable):
            self.add(tool, variable, to, value, variable=variable)

    def trust(self, place: str, hosts: Iterable[Address]) -> None:
        """The user's settings trust the authorities in this file for these hosts."""
        if place and (real := self.own(place)) and os.path.isfile(real):
            self.authorities += ((each.host, real) for each in hosts)

    def url_with_placeholders(self, tool: str, key: str, url: str, in_path: bool = False) -> str:
        """Add the logins that an address holds. With `in_path`, its path may hold one too."""
        if (found := web_address(url)) is None:
            return url
        to, (user, colon, password) = [found.whole_host], found.login.partition(":")
        key = f"{key} {found.origin}{found.path}"
        shown = found.login
        # A user's name may be the token, with a fixed word or nothing for a password.
        if user and password in ("", "x-oauth-basic") and holds_a_secret(f"://{user}@"):
            shown = self.add(tool, key, to, unquote(user)) + colon + password
        elif password and not password.startswith("$"):
            is_named = not holds_a_secret(f"://{user}@")
            secret = Secret(unquote(password), None if is_named else unquote(user))
            shown = f"{user if is_named else 'user'}:{self.add(tool, f'{key} {user}', to, secret)}"
        url = url.replace(f"://{found.login}@", f"://{shown}@", 1)

        def token(real: str) -> str:
            own = f"{key} {real}"
            placeholder = self.around.placeholders.of(f"login {own}", real)
            prefix = found.path[: found.path.index(real)] + placeholder
            return self.add(tool, own, [found._replace(path=prefix)], real, in_path=True)

        return replace_path_tokens(url, token) if in_path else url

    def urls_in(self, tool: str, key: str, text: str, in_path: bool = False) -> dict[str, str]:
        """Each address in `text` that holds a login, and the same with placeholders."""
        urls = dict.fromkeys(re.findall(URL, text))
        pairs = ((url, self.url_with_placeholders(tool, key, url, in_path)) for url in urls)
        return {url: shown for url, shown in pairs if shown != url}

    def add_urls_of_variable(self, tool: str, variable: str, in_path: bool = False) -> None:
        value = self.secret_in(variable)
        if urls := self.urls_in(tool, variable, value, in_path):
            shown = cleaned_but_for(lambda rest: "" if holds_a_secret(rest) else rest, value, urls)
            self.variables |= {variable: shown} if shown else {}


def cleaned_but_for(clean: Callable[[str], str], text: str, urls: Mapping[str, str]) -> str:
    """`text` less its secrets, in which each of these addresses has become its counterpart."""
    mark = f"https://kept{int.from_bytes(os.urandom(3))}.invalid/"
    shown: list[str] = []

    def set_aside(url: re.Match[str]) -> str:
        # A secret in its query is no placeholder, so such an address is cleaned like any other.
        if url[0] not in urls or holds_a_secret(f"{mark}?{url[0].partition('?')[2]}"):
            return url[0]
        shown.append(urls[url[0]])
        return f"{mark}{len(shown) - 1}/"

    kept = clean(re.sub(URL, set_aside, text))
    return re.sub(rf"{re.escape(mark)}(\d+)/", lambda found: shown[int(found[1])], kept)
