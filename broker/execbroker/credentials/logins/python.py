"""The logins of pip and uv: in the addresses of their indexes, in variables, and in uv's store."""

from __future__ import annotations

import re
from typing import Any

from ...sandbox.home.formats import pip_conf, uv_toml
from ...secrets.index_urls import names_an_index
from ..login import Secret
from .address import URL, web_address
from .files import PIP, UV, UV_STORES
from .search import Search, cleaned_but_for
from .toml_files import table, tables, toml_document

# The value goes on in the lines that are indented further.
_PIP_INDEXES = (
    r"(?im)^([ \t]*)(?:(?:extra[-_])?index(?:[-_]url)?|find[-_]links)\s*[=:](.*(?:\n\1[ \t]+.*)*)"
)
_UV_INDEXES = ("index-url", "extra-index-url", "find-links")


def _name(search: Search, tool: str, text: str) -> None:
    found = filter(None, map(web_address, re.findall(URL, text)))
    search.registries += ((tool, each) for each in found)


def _in_variables(search: Search, tool: str) -> None:
    for name in search.env:
        if name.startswith(f"{tool.upper()}_") and names_an_index(name):
            _name(search, tool, search.env[name])
            search.add_urls_of_variable(tool, name, in_path=True)


def find_pip(search: Search) -> None:
    _in_variables(search, "pip")
    for place in PIP:
        text = search.read(place)
        used = re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text)
        named = " ".join(value for _, value in re.findall(_PIP_INDEXES, used))
        _name(search, "pip", named)
        if urls := search.urls_in("pip", place, named, in_path=True):
            search.show(place, cleaned_but_for(pip_conf, text, urls))


def find_uv(search: Search) -> None:
    env = search.env
    _in_variables(search, "uv")
    named: dict[str, dict[str, Any]] = {}
    publish = None
    for place in UV:
        if not (text := search.read(place)):
            continue
        settings = toml_document(text)
        indexes = tables(settings.get("index"))
        named |= {str(each.get("name")): each for each in indexes}
        publish = settings.get("publish-url", publish)
        values = [each.get(k) for each in (settings, table(settings, "pip")) for k in _UV_INDEXES]
        said = str([*values, *(each.get("url") for each in indexes)])
        _name(search, "uv", said)
        if urls := search.urls_in("uv", place, said, in_path=True):
            search.show(place, cleaned_but_for(uv_toml, text, urls))
    listed = f"{env.get('UV_DEFAULT_INDEX', '')} {env.get('UV_INDEX', '')}"
    named |= {name: {"url": url} for name, url in re.findall(rf"([\w.-]+)=({URL})", listed)}
    for name, index in named.items():
        variable = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', name.upper())}_PASSWORD"
        to = filter(None, (web_address(index.get(key)) for key in ("url", "publish-url")))
        search.add_variable("uv", variable, [each.whole_host for each in to])
    publish = named.get(env.get("UV_PUBLISH_INDEX", ""), {}).get("publish-url", publish)
    _publishing(search, env.get("UV_PUBLISH_URL") or publish)
    _store(search)


def _publishing(search: Search, url: object) -> None:
    for variable in filter(search.secret_in, ("UV_PUBLISH_TOKEN", "UV_PUBLISH_PASSWORD")):
        from .defaults import default_address

        to = filter(None, [web_address(url)]) if url else default_address(search, "uv")
        search.add_variable("uv", variable, [each.whole_host for each in to])


def _store(search: Search) -> None:
    """uv must lock its store in order to read it, so the placeholders go to ~/.netrc."""
    text = search.read(next(filter(search.path, UV_STORES), ""))
    for entry in tables(toml_document(text).get("credential")) if text else ():
        service, password = web_address(entry.get("service")), entry.get("password")
        if service and password and isinstance(password, str):
            below = service._replace(path=service.path.rstrip("/").removesuffix("/simple") or "/")
            search.by_netrc.append(("uv", below, Secret(password, str(entry.get("username", "")))))
