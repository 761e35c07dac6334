"""The logins of gh: its hosts.yml, the desktop's keyring, and its variables."""

from __future__ import annotations

import json
import os
import re
from functools import partial

from ...errors import BrokerError
from ...sandbox.home.redaction import lines
from ..login import Secret
from . import plain_yaml
from .address import Address, web_address
from .search import Search, Surroundings

_PUBLIC, _TENANTS = "github.com", ".ghe.com"
_TOKENS = ("GH_TOKEN", "GITHUB_TOKEN")
_ENTERPRISE_TOKENS = ("GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")


def _folder(search: Search) -> str:
    return search.path("$GH_CONFIG_DIR") or search.path("$XDG_CONFIG_HOME/gh")


def accounts(search: Search) -> dict[str, dict[str, str]]:
    """The settings of each host that the user has logged in to."""
    found: dict[str, dict[str, str]] = {}
    for _, keys, value in plain_yaml.entries(search.read(f"{_folder(search)}/hosts.yml")):
        if web_address(f"https://{keys[0]}"):
            found.setdefault(keys[0], {}).update(dict.fromkeys(keys[1:] * (len(keys) == 2), value))
    return found


def _is_enterprise(host: str) -> bool:
    return host.lower() != _PUBLIC and not host.lower().endswith(_TENANTS)


def _addresses(host: str) -> list[Address]:
    """An enterprise server has its API on the host itself."""
    below = ("uploads.",) if _is_enterprise(host) else ("api.", "uploads.", "gist.")
    return list(filter(None, (web_address(f"https://{each}{host}") for each in ("", *below))))


async def _from_keyring(around: Surroundings, host: str) -> Secret:
    from .programs import answer_of

    env = {k: v for k, v in around.env.items() if k not in (*_TOKENS, *_ENTERPRISE_TOKENS)}
    if token := await answer_of(around, ["gh", "auth", "token", "--hostname", host], env):
        return Secret(token)
    raise BrokerError(f"gh has no token for {host}: run `gh auth login` outside the sandbox")


def find(search: Search) -> None:
    known, rows = accounts(search), []
    for host, settings in known.items():
        token = settings.get("oauth_token") or partial(_from_keyring, search.around, host)
        line = f"oauth_token: {search.add('gh', f'gh {host}', _addresses(host), token)}"
        rows += [f"{host}:", f"    {line}"]
        for key in ("user", "git_protocol"):
            rows += [f"    {key}: {json.dumps(settings[key])}"] if settings.get(key) else []
        if user := settings.get("user"):
            rows += ["    users:", f"        {json.dumps(user)}:", f"            {line}"]
    hosts = dict.fromkeys(filter(None, (_PUBLIC, search.env.get("GH_HOST"), *known)))
    for names, enterprise in ((_TOKENS, False), (_ENTERPRISE_TOKENS, True)):
        for name in filter(search.secret_in, names):
            chosen = (host for host in hosts if _is_enterprise(host) == enterprise)
            search.add_variable("gh", name, [each for h in chosen for each in _addresses(h)])
    # gh gives up if it cannot read these two, or must rewrite settings that have no version.
    if os.path.isdir(folder := _folder(search)):
        search.show(f"{folder}/hosts.yml", "".join(f"{row}\n" for row in rows))
        kept = lines(search.read(f"{folder}/config.yml"))
        version = "" if re.search(r"(?m)^version:", kept) else 'version: "1"\n'
        search.show(f"{folder}/config.yml", kept.removeprefix("{}\n") + version)
