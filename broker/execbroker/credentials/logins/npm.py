"""The logins of npm, pnpm and Yarn: in their settings, and in the variables that those name."""

from __future__ import annotations

import binascii
import re

from ...sandbox.home.redaction import lines
from ...secrets import known
from ..login import Secret
from . import plain_yaml
from .address import Address, web_address
from .files import BUN, NPM, YARN
from .search import Search, cleaned_but_for

_REFERENCE = r"\$\{(\w+)(?:\?|:?-([^}]*))?\}"
_LOGIN_KEY = r"(?i)(?:(?:@[^:/]+:)?(//[^\s]*?):)?_(authToken|auth|password)"
_SETTING = r"""(?m)^[ \t]*([^\s=#;]+)[ \t]*=[ \t]*(?:"(.*)"|'(.*)'|([^\r\n#;]*))"""
# A project's .npmrc often names these. They go to the user's own registry, whatever that says.
_USUAL_VARIABLES = ("NPM_TOKEN", "NODE_AUTH_TOKEN")


def _encoded(text: str) -> str:
    return binascii.b2a_base64(text.encode(), newline=False).decode()


def _decoded(text: str) -> str:
    try:
        return binascii.a2b_base64(f"{text}==").decode()
    except ValueError:
        return ""


class _Logins:
    def __init__(self, search: Search) -> None:
        self._search = search
        self.named: set[str] = set()
        """The variables that the user's settings have named."""

    def expanded(self, text: str) -> str:
        env = self._search.env
        return re.sub(_REFERENCE, lambda found: env.get(found[1]) or found[2] or "", text)

    def default(self, url: str, tool: str = "npm") -> list[Address]:
        """The registry that a setting names, or else the tool's own."""
        if url:
            return list(filter(None, [web_address(url)]))
        from .defaults import default_address

        return default_address(self._search, tool)

    def add(self, key: str, kind: str, to: list[Address], text: str, variable: str = "") -> str:
        """What the sandbox gets for a setting's `text`. It is empty if that holds no login."""
        search = self._search
        if whole := re.fullmatch(_REFERENCE, text):
            variable = whole[1] if search.env.get(whole[1]) else ""
            self.named.add(whole[1])
        if variable and search.is_passed(variable):
            return text
        if not (to and (value := self.expanded(text).strip())):
            return ""
        if kind == "authtoken":
            return search.add("npm", key, to, value, variable=variable)
        known.add(value)
        is_plain = kind == "ident" and ":" in value
        user, _, password = (value if is_plain else _decoded(value)).partition(":")
        if kind == "password":
            password = _decoded(value)
        if not password:
            return ""
        secret = Secret(password, None if kind == "password" else user)
        placeholder = search.add("npm", variable or key, to, secret)
        shown = placeholder if kind == "password" else f"user:{placeholder}"
        shown = shown if is_plain else _encoded(shown)
        if variable:
            search.variables[variable] = shown
        return shown


def _npm(search: Search, logins: _Logins) -> str:
    """Returns the registry that the user's settings name, if they name one."""
    files = {
        place: [(key, "".join(value).strip()) for key, *value in re.findall(_SETTING, text)]
        for place in NPM
        if (text := search.read(place))
    }
    variables = {name: name[11:] for name in search.env if name[:11].lower() == "npm_config_"}
    settings = {key: logins.expanded(value) for rows in files.values() for key, value in rows}
    settings |= {key.lower(): search.env[name] for name, key in variables.items()}
    urls = [value for key, value in settings.items() if key.rpartition(":")[2] == "registry"]
    registries = list(filter(None, map(web_address, urls)))
    search.registries += (("npm", each) for each in registries)
    plain = {each.authority for each in registries if each.scheme == "http"}

    def shown(where: str, key: str, text: str, variable: str = "") -> str:
        if (found := re.fullmatch(_LOGIN_KEY, logins.expanded(key))) is None:
            return ""
        if found[1]:  # Such a key has no scheme.
            scheme = "http" if found[1].split("/")[2] in plain else "https"
            to = list(filter(None, [web_address(f"{scheme}:{found[1]}")]))
        else:
            to = logins.default(settings.get("registry", ""))
        return logins.add(f"{where} {key}", found[2].lower(), to, text, variable)

    for place, rows in files.items():
        added = {key: shown(place, key, value) for key, value in dict(rows).items()}
        named = " ".join(value for key, value in rows if key.endswith("registry"))
        if (inline := search.urls_in("npm", place, named)) or any(added.values()):
            kept = cleaned_but_for(lines, search.read(place), inline).splitlines()
            kept = [row for row in kept if not added.get(row.partition("=")[0].strip())]
            kept += (f"{key}={value}" for key, value in added.items() if value)
            search.show(place, "".join(f"{row}\n" for row in kept))
    for name, key in variables.items():
        shown("variable", key, search.env[name], name)
        if key.lower().endswith("registry"):
            search.add_urls_of_variable("npm", name)
    return settings.get("registry", "")


def _yarn(search: Search, logins: _Logins) -> None:
    text, env = search.read(YARN), search.env
    found = list(plain_yaml.entries(text))
    settings = {keys: logins.expanded(value) for _, keys, value in found}
    if server := env.get("YARN_NPM_REGISTRY_SERVER"):
        settings["npmRegistryServer",] = server
    servers = (web_address(v) for keys, v in settings.items() if keys[-1] == "npmRegistryServer")
    registries = list(filter(None, servers))
    search.registries += (("yarn", each) for each in registries)

    def addresses(above: tuple[str, ...]) -> list[Address]:
        if above[:1] == ("npmRegistries",):
            plain = (f"http:{above[-1]}".startswith(each.origin) for each in registries)
            scheme = "http:" if any(plain) else "https:"
            return logins.default(scheme * above[-1].startswith("//") + above[-1])
        server = settings.get((*above, "npmRegistryServer")) or settings.get(("npmRegistryServer",))
        publish = web_address(settings.get((*above, "npmPublishRegistry")))
        return [*logins.default(server or "", "yarn"), *filter(None, [publish])]

    kinds = {"npmAuthToken": "authtoken", "npmAuthIdent": "ident"}
    rows, added = text.splitlines(), {}
    for number, (*above, key), value in found:
        if key in kinds:
            to = addresses(tuple(above))
            if shown := logins.add(f"yarn {above} {key}", kinds[key], to, value):
                # A line that no cleaning removes keeps its place.
                mark = f"execbroker{number}: kept"
                added[mark] = f'{key}: "{shown}"'
                rows[number] = rows[number][: -len(rows[number].lstrip())] + mark
    if added:
        kept = lines("\n".join(rows))
        search.show(YARN, re.sub(r"execbroker\d+: kept", lambda m: added.get(m[0], m[0]), kept))
    for name, kind in (("YARN_NPM_AUTH_TOKEN", "authtoken"), ("YARN_NPM_AUTH_IDENT", "ident")):
        if value := search.secret_in(name):
            logins.add(name, kind, addresses(()), value, name)


def find(search: Search) -> None:
    logins = _Logins(search)
    registry = _npm(search, logins)
    _yarn(search, logins)
    for place in filter(search.read, BUN):
        from . import bun

        logins.named |= bun.find(search, place)
    for name in filter(search.secret_in, _USUAL_VARIABLES):
        if name not in logins.named:
            search.add_variable("npm", name, logins.default(registry))
