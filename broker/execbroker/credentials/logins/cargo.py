"""The logins of cargo: credentials.toml, config.toml and its variables."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ...base import atomic, locations
from ...base.hostnames import as_address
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


def _descriptions(search: Search, home: str, index: Address, token: str) -> Iterator[str]:
    """The index's config.json, as `init` and the user's own cargo have kept it."""
    key = locations.path_key(index.origin + index.path, 24)
    kept = locations.state_dir() / f"crate-index-{key}.json"
    with suppress(OSError):
        if search.around.may_connect:
            from ...starter.indexes import read

            url = index.origin + index.path
            if text := read(url, "config.json") or (token and read(url, "config.json", token)):
                kept.parent.mkdir(0o700, parents=True, exist_ok=True)
                atomic.write(kept, text.encode())
    yield read_text(str(kept))
    with suppress(OSError):
        for name in sorted(os.listdir(top := f"{home}/registry/index")):
            is_its = name.rpartition("-")[0] == index.host
            if is_its and (file := search.own(f"{top}/{name}/config.json")):
                yield read_text(file)


def _named_by(index: Address, descriptions: Iterable[str]) -> Iterator[Address]:
    """Its hosts for downloads and for the API."""
    for text in filter(None, descriptions):
        with suppress(ValueError, AttributeError, RecursionError):
            said = json.loads(text)
            for each in filter(None, (web_address(said.get(key)) for key in ("dl", "api"))):
                # It cannot lead a token to plain HTTP, or to a service on this machine.
                is_far = not (as_address(each.host) or f".{each.host}".endswith(".localhost"))
                if each.scheme in ("https", index.scheme) and (is_far or each.host == index.host):
                    yield each.whole_host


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
    stores = {
        place: search.read(place) for place in (f"{home}/credentials{e}" for e in ("", ".toml"))
    }
    tokens = {place: _values(text, "token") for place, text in stores.items()}
    configured = _values(settings, "token")
    for name, url in indexes.items():
        if index := _index(url):
            known = (env.get(_variable(name, "TOKEN")), *(t.get(name) for t in tokens.values()))
            token = next(filter(None, known), configured.get(name, ""))
            described = _descriptions(search, home, index, token) if "sparse+" in url else ()
            found_hosts = [index.whole_host, *_named_by(index, described)]
            hosts[_variable(name, "TOKEN")] = found_hosts
            search.registries += (("cargo", each) for each in found_hosts)

    def addresses(variable: str) -> list[Address]:
        if variable != _variable(_DEFAULT, "TOKEN"):
            return hosts.get(variable, [])
        from .defaults import default_address

        return [each.whole_host for each in default_address(search, "cargo")]

    for place, text in stores.items():
        rows = []
        for name, token in tokens[place].items():
            if to := addresses(_variable(name, "TOKEN")):
                header = f"registries.{json.dumps(name)}" if name else "registry"
                placeholder = search.add("cargo", f"{place} {name}", to, token)
                rows.append(f'[{header}]\ntoken = "{placeholder}"\n')
        if text:  # cargo gives up on one that it cannot read.
            search.show(place, "\n".join(rows))
    for name, token in configured.items():
        variable = _variable(name, "TOKEN")
        if variable not in env and not any(name in each for each in tokens.values()):
            search.add("cargo", variable, addresses(variable), token, variable=variable)
    for variable in filter(search.secret_in, (*hosts, _variable(_DEFAULT, "TOKEN"))):
        search.add_variable("cargo", variable, addresses(variable))
