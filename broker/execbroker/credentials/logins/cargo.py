"""The logins of cargo: credentials.toml, config.toml and its variables."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress

from ...sandbox.gitfiles import read_text
from .address import Address, web_address
from .search import Search
from .toml_files import table, toml_document

_DEFAULT = ""
"""The name of the registry that cargo uses if it is given none."""


def _variable(registry: str, key: str) -> str:
    name = f"REGISTRIES_{registry.upper().replace('-', '_')}" if registry else "REGISTRY"
    return f"CARGO_{name}_{key}"


def _values(text: str, key: str) -> dict[str, str]:
    """That key of each registry."""
    document = toml_document(text)
    others = table(document, "registries")
    found = {name: table(others, name).get(key) for name in others}
    found[_DEFAULT] = table(document, "registry").get(key)
    return {name: value for name, value in found.items() if value and isinstance(value, str)}


def _index(url: str) -> Address | None:
    return web_address(url.removeprefix("sparse+").removeprefix("registry+"))


def _named_by(search: Search, home: str, index: Address) -> list[Address]:
    """The hosts for downloads and for the API, as the user's own cargo has noted them."""
    found: list[Address | None] = []
    top = f"{home}/registry/index"
    with suppress(OSError):
        for name in sorted(os.listdir(top)):
            is_its = name.rpartition("-")[0] == index.host
            if is_its and (file := search.own(f"{top}/{name}/config.json")):
                with suppress(ValueError, AttributeError):
                    said = json.loads(read_text(file))
                    found += (web_address(said.get(key)) for key in ("dl", "api"))
    # An index cannot lead a token from TLS to plain HTTP.
    return [each.whole_host for each in found if each and each.scheme in ("https", index.scheme)]


def find(search: Search) -> None:
    env, home = search.env, search.path("$CARGO_HOME") or search.path("~/.cargo")
    settings = search.read(f"{home}/config") or search.read(f"{home}/config.toml")
    indexes = _values(settings, "index")
    indexes.pop(_DEFAULT, None)
    for variable in env:
        if found := re.fullmatch(r"CARGO_REGISTRIES_(\w+)_INDEX", variable):
            same = (name for name in indexes if _variable(name, "INDEX") == variable)
            indexes[next(same, found[1].lower().replace("_", "-"))] = env[variable]
    hosts: dict[str, list[Address]] = {}
    for name, url in indexes.items():
        if index := _index(url):
            found_hosts = [index.whole_host, *_named_by(search, home, index)]
            hosts[_variable(name, "TOKEN")] = found_hosts
            search.registries += (("cargo", each) for each in found_hosts)

    def addresses(variable: str) -> list[Address]:
        if variable != _variable(_DEFAULT, "TOKEN"):
            return hosts.get(variable, [])
        from .defaults import default_address

        return [each.whole_host for each in default_address(search, "cargo")]

    in_files = set()
    for place in (f"{home}/credentials", f"{home}/credentials.toml"):
        rows = []
        for name, token in _values(text := search.read(place), "token").items():
            in_files.add(name)
            if to := addresses(_variable(name, "TOKEN")):
                header = f"registries.{json.dumps(name)}" if name else "registry"
                placeholder = search.add("cargo", f"{place} {name}", to, token)
                rows.append(f'[{header}]\ntoken = "{placeholder}"\n')
        if text:  # cargo gives up on one that it cannot read.
            search.show(place, "\n".join(rows))
    for name, token in _values(settings, "token").items():
        variable = _variable(name, "TOKEN")
        if name not in in_files and variable not in env:
            search.add("cargo", variable, addresses(variable), token, variable=variable)
    for variable in filter(search.secret_in, (*hosts, _variable(_DEFAULT, "TOKEN"))):
        search.add_variable("cargo", variable, addresses(variable))
