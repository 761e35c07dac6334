"""git's logins over HTTPS: its credential helpers, and the tokens in its settings.

git sends no login until a server asks for one. So the sandbox's copy of the config puts a helper
that prints a placeholder in the place of the user's helpers, which run only outside.
"""

from __future__ import annotations

import os
import re
import shlex
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from ...errors import BrokerError
from ...sandbox.home.redaction import gitconfig
from ...secrets.files import is_plain_comment
from ...secrets.search import holds_a_secret
from ..login import Secret
from .address import Address, web_address
from .files import GH, GIT_STORES
from .git_config import Setting, files
from .search import Search, Surroundings, cleaned_but_for

_GIVES = "!f() { test $1 != get || printf 'username=user\\npassword=%s\\n' PLACEHOLDER; }; f"
_EXPLAINS = (
    "!f() { test $1 = get || exit 0; while IFS== read -r k v; do test $k != host ||"
    ' echo "execbroker: the sandbox has no login for $v. To use yours, run this outside:'
    ' git config --global credential.https://$v.username NAME" >&2; done; }; f'
)

_Added = list[tuple[str, str]]


class _Request(NamedTuple):
    """What the user's helpers are asked for one address."""

    helpers: tuple[str, ...]
    username: str
    path: str


def _applies(scope: str, to: Address) -> bool:
    """Whether the settings under this address are for `to`."""
    if not scope:
        return True
    found = re.fullmatch(r"(?:(\w+)://)?(?:([^/@]*)@)?([^/]*)(/.*)?", scope)
    if found is None or (found[1] or to.scheme).lower() != to.scheme:
        return False
    if found[2] and found[2] != to.login.partition(":")[0]:
        return False
    host = found[3].lower()
    if host and not any(
        fnmatchcase(each, host) or each == host for each in (to.authority, to.endpoint)
    ):
        return False
    return f"{to.path}/".startswith((found[4] or "").rstrip("/") + "/")


def _stored(search: Search, helper: str) -> list[Address] | None:
    """The addresses that a `store` helper has logins for. It is None for any other helper."""
    if helper.split()[:1] != ["store"]:
        return None
    named = re.search(r"""--file[= ]\s*(?:"([^"]+)"|'([^']+)'|(\S+))""", helper)
    places = ["".join(named.groups(""))] if named else GIT_STORES
    rows = (row for place in places for row in search.read(place).splitlines())
    # The store quotes the colon before a port.
    found = (web_address(re.sub(r"(?i)%3a(?=\d+(?:/[^@]*)?$)", ":", row)) for row in rows)
    return [each._replace(login=each.login.partition(":")[0]) for each in found if each]


def _request(search: Search, settings: list[Setting], to: Address) -> _Request:
    helpers: list[str] = []
    last = {}
    for each in settings:
        if each.section == "credential" and _applies(each.scope, to):
            last[each.name] = each.value
            if each.name == "helper":
                helpers = [*helpers, each.value] if each.value else []

    def may_know(helper: str) -> bool:
        stored = _stored(search, helper)
        return stored is None or any(each.whole_host == to.whole_host for each in stored)

    has_path = last.get("usehttppath", "").lower() in ("true", "yes", "on", "1")
    return _Request(
        tuple(filter(may_know, dict.fromkeys([*helpers, "store"]))),
        unquote(to.login.partition(":")[0]) or last.get("username", ""),
        unquote(to.path).strip("/") if has_path else "",
    )


def _command(helper: str) -> list[str]:
    """The program that a helper's line starts, if it plainly starts one, and that line."""
    line = helper.removeprefix("!")
    first = shlex.split(line)[:1] if re.match(r"""["']?[/~]""", line) else []
    return [*(first or ["sh"]), line]


async def _from_helpers(around: Surroundings, to: Address, request: _Request) -> Secret:
    from .programs import answer_of

    fields = {"protocol": to.scheme, "host": to.authority, **request._asdict()}
    del fields["helpers"]
    if not all(str(value).isprintable() for value in fields.values()):
        raise BrokerError("its address holds a control character")
    given = "".join(f"{key}={value}\n" for key, value in fields.items() if value)
    settings = [f"credential.helper={helper}" for helper in ("", *request.helpers)]
    settings += [f"credential.useHttpPath={bool(request.path)}", "credential.interactive=false"]
    command = ["git", *(word for each in settings for word in ("-c", each)), "credential", "fill"]
    env = {k: v for k, v in around.env.items() if k not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        starts = list(map(_command, request.helpers))
    except ValueError:
        raise BrokerError("a credential helper's line has an unclosed quote") from None
    said = await answer_of(around, command, env, f"{given}\n", starts) or ""
    answer = {key: value for key, _, value in (row.partition("=") for row in said.split("\n"))}
    if not answer.get("password"):
        raise BrokerError(
            f"your credential helpers have no login for {to.origin}: fetch from it once outside"
            " the sandbox"
        )
    return Secret(answer["password"], answer.get("username", ""))


def _helpers(search: Search, settings: list[Setting], named: list[Address]) -> _Added:
    own = [each.value for each in settings if (each.section, each.name) == ("credential", "helper")]
    stored = [each for helper in (*own, "store") for each in _stored(search, helper) or ()]
    # A store's user is no choice of the user's: the helper gives its first login for the host.
    named = [*named, *(each._replace(login="") for each in stored)]
    added: _Added = []
    for host in dict.fromkeys(each.whole_host for each in named):
        usual = _request(search, settings, host)
        requests = {host: usual}
        for each in named:
            if each.whole_host == host and (request := _request(search, settings, each)) != usual:
                # Git LFS adds ".git" to a remote's path.
                bare = each.path.rstrip("/").removesuffix(".git")
                for path in (bare, f"{bare}.git") if bare else ("/",):
                    requests[host._replace(path=path)] = request
        placeholder = ""
        for to, request in requests.items():
            if request.helpers:
                fetch = partial(_from_helpers, search.around, to, request)
                placeholder = search.add("git", f"git {host.origin}", [to], fetch)
        if placeholder:
            helper = _GIVES.replace("PLACEHOLDER", placeholder)
            added.append((f"credential.{host.origin}.helper", helper))
    # A helper for every host may know of one that no file names.
    if _request(search, settings, Address("https", "further.invalid", 443)).helpers:
        added.append(("credential.helper", _EXPLAINS))
    return [("credential.helper", ""), *added] if any(own) else added


def _headers(search: Search, settings: list[Setting], named: list[Address]) -> _Added:
    """The copies lose these lines, so they are added again with placeholders."""
    added: _Added = []
    for each in settings:
        if (each.section, each.name) != ("http", "extraheader"):
            continue
        if not each.value:
            added = [pair for pair in added if pair[0] != f"http.{each.scope}.extraHeader"]
        found = re.fullmatch(r"([\w-]+):\s*((?:[\w-]+ +)?)(\S+)\s*", each.value)
        if found is None or is_plain_comment(each.value):
            continue
        if each.place.isdecimal() and search.is_passed(f"GIT_CONFIG_VALUE_{each.place}"):
            continue
        _drop_variable(search, each)
        scoped = web_address(each.scope)
        hosts = (to.whole_host for to in named if _applies(each.scope, to))
        for to in [scoped] if scoped else dict.fromkeys(hosts):
            key = f"git {each.scope} {found[1]}"
            placeholder = search.add("git", key, [to], found[3], header=found[1])
            scope = each.scope if scoped else to.origin
            added.append((f"http.{scope}.extraHeader", f"{found[1]}: {found[2]}{placeholder}"))
    return added


def _drop_variable(search: Search, setting: Setting) -> None:
    if setting.place.isdecimal():
        search.variables[f"GIT_CONFIG_KEY_{setting.place}"] = "execbroker.dropped"
        search.variables[f"GIT_CONFIG_VALUE_{setting.place}"] = ""


def _as_text(added: _Added) -> str:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'

    rows = []
    for key, value in added:
        section, _, rest = key.partition(".")
        scope, _, name = rest.rpartition(".")
        rows.append(f"[{section}{scope and f' {quoted(scope)}'}]\n\t{name} = {quoted(value)}\n")
    return "".join(rows)


def _named(search: Search, settings: list[Setting], remotes: list[Address]) -> list[Address]:
    """The workspace's remotes, and each address that the user's own files name."""
    urls = [each.scope for each in settings if each.section in ("credential", "http", "url")]
    urls += (each.value for each in settings if (each.section, each.name) == ("lfs", "url"))
    urls += (f"https://{each.scope}" for each in settings if each.section == "credential")
    if any(each.name == "helper" for each in settings) and any(map(search.read, GH)):
        from .gh import accounts

        urls += (f"https://{host}" for host in accounts(search))
    found = (web_address(url) for url in urls if url.count("://") == 1)
    named = [*(each for each in remotes if each.scheme != "ssh"), *filter(None, found)]
    return [e._replace(login="") if holds_a_secret(f"://{e.login}@") else e for e in named]


def find(search: Search, settings: list[Setting], remotes: list[Address]) -> None:
    named = _named(search, settings, remotes)
    urls: dict[str, dict[str, str]] = {}
    for each in settings:
        if (each.section, each.name) == ("http", "sslcainfo") and each.scope:
            search.trust(each.value, [to for to in named if _applies(each.scope, to)])
        elif (each.section, each.name) == ("credential", "helper"):
            _drop_variable(search, each)
        elif each.section == "url" and each.place.isdecimal():
            variable = f"GIT_CONFIG_KEY_{each.place}"
            shown = search.url_with_placeholders("git", "variable", each.scope)
            if shown != each.scope and not search.is_passed(variable):
                search.variables[variable] = f"url.{shown}.{each.name}"
        elif each.section == "url":
            urls.setdefault(each.place, {}).update(search.urls_in("git", each.place, each.scope))
    added = [*_headers(search, settings, named), *_helpers(search, settings, named)]
    last = [file for file in files(search) if search.own(file) and not os.path.exists(file)][-1:]
    last = [file for file in files(search) if search.own(file) and os.path.isfile(file)][-1:] + last
    # The user's own file is read last, and the system's may not be replaceable.
    place = next((file for file in last if not file.startswith("/etc/")), "".join(last[:1]))
    # A new ~/.gitconfig would take `git config --global` away from a file that is open to writes.
    if not os.path.exists(place) and any(
        os.path.isfile(file) and not search.own(file) for file in files(search)
    ):
        place = ""
    if added and not (place and search.around.has_copies):
        _as_variables(search, added)
        added = []
    for file in {*(file for file in urls if urls[file]), *([place] if added else [])}:
        text = cleaned_but_for(gitconfig, search.read(file), urls.get(file, {}))
        search.show(file, f"{text}\n{_as_text(added)}" if file == place else text)


def _as_variables(search: Search, added: _Added) -> None:
    given = search.env.get("GIT_CONFIG_COUNT", "")
    first = int(given) if given.isdecimal() and search.around.has_copies else 0
    search.variables["GIT_CONFIG_COUNT"] = str(first + len(added))
    for number, (key, value) in enumerate(added, first):
        search.variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
