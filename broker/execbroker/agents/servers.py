"""The MCP servers in the user's own settings: a local one's variables, and a remote one's token."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from ..base.paths import within
from ..base.text import printable
from ..credentials.placeholders import placeholder_for
from ..errors import BrokerError
from ..escalation.server_variables import filled, referenced
from ..model import Grant
from ..policy.given_credentials import as_declared
from ..sandbox import scrub
from ..sandbox.project import project_of
from ..setup import McpServer, Setup
from ..traffic import Credential
from . import documents
from .access import endpoint_host
from .copies import Copy
from .profile import Servers

_SHORTEST = 8  # A placeholder cannot stand in for less.


class McpServers:
    """It reads the user's files as they were at the start, so nothing that waits for a yes."""

    def __init__(self, agent: str, copies: Sequence[Copy], setup: Setup) -> None:
        self._agent, self._setup = agent, setup
        self.local: list[McpServer] = []
        self._hosts: list[str] = []
        self._secrets: list[str] = []
        self._keys: list[Credential] = []
        for copy in copies:
            if (fields := copy.file.servers) and copy.original is not None:
                with suppress(ValueError):  # The agent will have its own word for a broken file.
                    document = documents.parse(copy.path, copy.original)
                    for pattern in fields.at:
                        for entry in self._entries(document, pattern.split(".")):
                            self._add_local(entry, fields)
                            self._add_remote(entry, fields)

    def _entries(self, table: Any, parts: list[str]) -> Iterator[documents.Document]:
        if not isinstance(table, dict):
            return
        if not parts:
            yield from [table] * (table.get("enabled") is not False)
        for name, inner in table.items() if parts else ():
            if self._is_here(name) if parts[0] == "{project}" else fnmatchcase(name, parts[0]):
                yield from self._entries(inner, parts[1:])

    def _is_here(self, folder: str) -> bool:
        root = self._setup.workspace.root
        is_inside = within(os.getcwd(), folder) and within(folder, root)
        return is_inside or folder in (root, project_of(root).root)

    def _add_local(self, entry: documents.Document, fields: Servers) -> None:
        argv = [*_words(entry.get("command")), *_words(entry.get("args"))]
        if argv:
            self.local.append(McpServer(tuple(argv), _texts(entry.get(fields.env))))

    def _add_remote(self, entry: documents.Document, fields: Servers) -> None:
        if not (urls := [url for name in fields.urls for url in _words(entry.get(name))]):
            return
        url = filled(urls[0], os.environ)
        try:
            host = endpoint_host(url)
        except ValueError:
            return
        headers = _texts(entry.get(fields.headers))
        uses = [(name, header) for header, text in headers.items() for name in referenced(text)]
        uses += [(name, header) for header, name in _texts(entry.get(fields.named_headers)).items()]
        uses += [(name, "Authorization") for name in _words(entry.get(fields.bearer))]
        uses = [(name, header) for name, header in uses if _is_token(name, header)]
        secrets = [name for name, _ in uses]
        try:
            grant, whose = Grant(hosts=[host], secrets=secrets), f"an MCP server of {self._agent}"
            self._setup.administrator.require_grantable(grant, whose)
        except BrokerError as error:
            self._setup.notify(printable(str(error)))
            return
        self._hosts.append(host)
        self._secrets += secrets
        hosts = ["http://" * url.strip().lower().startswith(("http:", "ws:")) + host]
        for name, header in uses:
            with suppress(BrokerError):  # It fits no header, so the agent gets it as it is.
                key = as_declared(Credential(name, hosts, header, os.environ[name], source=whose))
                self._keys.append(key)

    def widened(self, grant: Grant) -> Grant:
        hosts, secrets = [*grant.hosts, *self._hosts], [*grant.secrets, *self._secrets]
        return replace(grant, hosts=[*dict.fromkeys(hosts)], secrets=[*dict.fromkeys(secrets)])

    def with_keys(
        self, keys: Sequence[tuple[Credential, str]], real: Sequence[str]
    ) -> tuple[tuple[Credential, str], ...]:
        """The agent's `keys` and the servers' tokens, with one placeholder for each value."""
        placeholders = {key.value: placeholder for key, placeholder in keys}
        tokens = {
            key: placeholders.setdefault(key.value, placeholder_for(key.value))
            for key in self._keys
            if key.name not in real
        }
        return (*keys, *tokens.items())


def _is_token(name: str, header: str) -> bool:
    if len(value := os.environ.get(name, "")) < _SHORTEST:
        return False
    is_withheld = not scrub({name: value}, allowlist=False, passthrough=())
    return is_withheld or header.lower() == "authorization"


def _words(value: object) -> list[str]:
    return [
        each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)
    ]


def _texts(table: object) -> dict[str, str]:
    pairs = table.items() if isinstance(table, dict) else ()
    return {name: text for name, text in pairs if isinstance(text, str) and "\0" not in name + text}
