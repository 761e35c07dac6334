"""The agent's API keys: which of them the broker keeps, and where each may go."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..credentials.placeholders import Placeholders
from ..errors import BrokerError
from ..policy.given_credentials import as_declared
from ..traffic import Credential
from . import documents
from .access import endpoint_host, expanded
from .copies import Copy
from .profile import AgentProfile

_SHORTEST = 16  # People give a local model a word such as "ollama", which is no secret.
_REFERENCE = re.compile(r"(?:\w+ )?\{env:(\w+)\}|(\w+)", re.ASCII)


def keys_for(
    name: str, profile: AgentProfile, copies: Sequence[Copy], secrets: Sequence[str]
) -> tuple[tuple[Credential, str], ...]:
    """Each key with its placeholder, once for each header. `secrets` are those of the grant."""
    settings = list(_parsed(copies))
    urls = [os.environ.get(each, "") for each in profile.endpoints]
    urls += (profile.env.get(each, "") for each in profile.endpoints)
    urls += (url for copy, each in settings for url in documents.texts(each, copy.file.endpoints))
    variables = [(key, value) for key, value in os.environ.items() if key in secrets]
    variables += (pair for copy, document in settings for pair in _variables(copy, document))

    uses = [
        (variable, header, [*key.hosts, *_hosts(urls)])
        for variable, key in profile.keys.items()
        for header in key.headers
    ]
    uses += (use for copy, document in settings for use in _named_in(copy, document))
    placeholders, found = Placeholders(), {}
    for variable, header, hosts in uses:
        for value in (value for each, value in variables if each == variable):
            if len(value) < _SHORTEST or variable in profile.real_keys:
                continue
            with suppress(BrokerError):  # It has no host or fits no header, so it is no API key.
                source = f"the profile of {name}"
                key = as_declared(Credential(variable, hosts, header, value, source=source))
                assert key.value is not None
                found[key] = placeholders.of(key.value, key.value)
    return tuple(found.items())


def _parsed(copies: Sequence[Copy]) -> Iterator[tuple[Copy, documents.Document]]:
    for copy in copies:
        file = copy.file
        if copy.original is not None and (file.endpoints or file.keys or file.variables):
            with suppress(ValueError):  # `grant_for` has told the user.
                yield copy, documents.parse(copy.path, copy.original)


def _hosts(urls: Sequence[str]) -> Iterator[str]:
    for url in map(expanded, urls):
        with suppress(ValueError):
            is_plain = url.strip().lower().startswith(("http:", "ws:"))
            yield "http://" * is_plain + endpoint_host(url)


def _variables(copy: Copy, document: documents.Document) -> Iterator[tuple[str, str]]:
    """The variables that the agent sets for itself from this file."""
    for key, value in documents.leaves(document):
        if isinstance(value, str) and documents.is_among(key, copy.file.variables):
            yield key[-1], value


def _named_in(copy: Copy, document: documents.Document) -> Iterator[tuple[str, str, list[str]]]:
    """The variable, header and hosts of each key that the settings give to a provider's own URL."""
    leaves = [(key, text) for key, text in documents.leaves(document) if isinstance(text, str)]
    endpoints = [(key, url) for key, url in leaves if documents.is_among(key, copy.file.endpoints)]
    for pattern, headers in copy.file.keys.items():
        # The pattern's first glob stands for the provider.
        depth = next((at + 1 for at, part in enumerate(pattern.split(".")) if "*" in part), 0)
        for key, text in leaves:
            if documents.is_among(key, [pattern]) and (named := _REFERENCE.fullmatch(text)):
                hosts = list(_hosts([url for at, url in endpoints if at[:depth] == key[:depth]]))
                for header in headers:
                    yield named[1] or named[2], key[-1] if header == "*" else header, hosts
