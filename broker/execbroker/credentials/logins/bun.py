"""The logins in Bun's own settings. Bun reads ~/.npmrc too."""

from __future__ import annotations

import re
from typing import Any

import tomli_w

from ...sandbox.home.redaction import toml
from .address import web_address
from .search import Search
from .toml_files import table, toml_document


def _with_placeholders(search: Search, key: str, entry: object, default: object) -> dict[str, str]:
    """The parts of a registry's entry that hold its login. An entry may be only an address."""
    given = entry if isinstance(entry, dict) else {"url": entry}
    texts = {name: value for name, value in given.items() if isinstance(value, str)}
    if (address := web_address(texts.get("url", default))) is None:
        return {}
    search.registries.append(("bun", address))
    to, shown = [address.whole_host], {}
    if (url := texts.get("url")) and (new := search.url_with_placeholders("npm", key, url)) != url:
        shown["url"] = new
    for name in filter(texts.get, ("token", "password")):
        if variable := re.fullmatch(r"\$(\w+)", value := texts[name]):
            search.add_variable("npm", variable[1], to)
            shown[name] = value
        else:
            shown[name] = search.add("npm", f"{key} {name}", to, value)
    return shown


def _put(into: dict[str, Any], name: str, entry: object, shown: dict[str, str]) -> None:
    if shown:
        into[name] = table(into, name) | shown if isinstance(entry, dict) else shown["url"]


def find(search: Search, place: str) -> set[str]:
    """Returns the variables that the file names."""
    if not (install := table(toml_document(text := search.read(place)), "install")):
        return set()
    document, registry = toml_document(toml(text)), install.get("registry")
    default = registry.get("url") if isinstance(registry, dict) else registry
    kept = document["install"]
    _put(kept, "registry", registry, _with_placeholders(search, place, registry, None))
    for scope, entry in table(install, "scopes").items():
        shown = _with_placeholders(search, f"{place} @{scope}", entry, default)
        _put(kept["scopes"], scope, entry, shown)
    search.show(place, tomli_w.dumps(document))
    return set(re.findall(r"\$(\w+)", str(install)))
