"""The logins in ~/.netrc, which git, pip and uv read."""

from __future__ import annotations

import re

from ...secrets.search import holds_a_secret
from ..login import Secret
from .address import web_address
from .files import NETRC
from .search import Search

_WORD = r'"((?:\\.|[^"\\])*)"|(\S+)'
_DEFAULT = ""


def _machines(text: str) -> dict[str, dict[str, str]]:
    """The fields of each machine's first entry."""
    text = re.sub(r"(?ms)^[ \t]*#[^\n]*|(?<!\S)macdef\s.*?(?:\n\r?\n|\Z)", "", text)
    words = (plain or re.sub(r"\\(.)", r"\1", quoted) for quoted, plain in re.findall(_WORD, text))
    found: dict[str, dict[str, str]] = {}
    fields: dict[str, str] = {}
    for word in words:
        if word in ("machine", "default"):
            fields = {}
            found.setdefault(next(words, "?").lower() if word == "machine" else _DEFAULT, fields)
        elif word in ("login", "user", "password", "account"):
            fields[word.replace("user", "login")] = next(words, "")
    return {name: fields for name, fields in found.items() if fields.get("password")}


def find(search: Search) -> None:
    """It comes last, since the other tools' settings give a machine's ports and scheme."""
    used = [(tool, each.whole_host) for tool, each in search.registries if tool in ("pip", "uv")]
    for remote in search.remotes:
        if each := web_address(f"{remote.scheme}://{remote.host}:{remote.port}"):
            used += [("git", each)] * ("git" in search.tools)
    usual = next(tool for tool in ("git", "pip", "uv") if tool in search.tools)
    for place in filter(search.path, NETRC):
        machines, rows = _machines(search.read(place)), {}
        if default := machines.pop(_DEFAULT, None):
            machines = {each.host: default for _, each in used} | machines
        key = f"{search.own(place)}"
        for name, fields in machines.items():
            to = {each: tool for tool, each in used if name in (each.host, each.endpoint)}
            # Without git, a machine that is no index of the user's is none of these tools'.
            if usual == "git" and (named := web_address(f"https://{name}")):
                to.setdefault(named, usual)
            user, password = fields.get("login", ""), fields["password"]
            is_plain = re.fullmatch(r"[\w.@+-]+", user) and not holds_a_secret(f"://{user}@")
            secret = Secret(password, None if is_plain else user)
            for each, tool in to.items():
                placeholder = search.add(tool, f"{key} {name}", [each], secret)
                rows[name] = f"login {user if is_plain else 'user'} password {placeholder}"
        for tool, each, secret in search.by_netrc:
            placeholder = search.add(tool, f"{key} {each.host}", [each], secret)
            rows.setdefault(each.host, f"login user password {placeholder}")
        if rows:
            search.show(place, "".join(f"machine {name} {row}\n" for name, row in rows.items()))
