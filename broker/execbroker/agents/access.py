"""The agent's grant: what its profile names, and the endpoints and programs of the user."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from urllib.parse import urlsplit

from ..base.hostnames import canonical, join_port
from ..base.text import printable, quote
from ..model import Grant
from ..policy.hosts.rules import canonical_entry
from . import documents
from .profile import AgentProfile
from .state import State

_REFERENCE = re.compile(r"\{env:(\w+)\}", re.ASCII)
_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}


def grant_for(profile: AgentProfile, state: State, notify: Callable[[str], None]) -> Grant:
    """It reads the broker's variables and the user's settings, and nothing in the workspace."""
    urls = [(name, os.environ[name]) for name in profile.endpoints if os.environ.get(name)]
    secrets, hosts = list(profile.secrets), list(profile.hosts)
    for copy in state.copies:
        if copy.original is None or not (copy.file.endpoints or copy.file.secrets):
            continue
        try:
            document = documents.parse(copy.path, copy.original)
        except ValueError as error:
            notify(f"no endpoint is taken from {quote(copy.real)}: {printable(str(error))}")
            continue
        for text in documents.texts(document, copy.file.endpoints):
            urls.append((copy.real, expanded(text)))
        for text in documents.texts(document, copy.file.secrets):
            # A value that is no variable's name may be the key itself, and a grant is logged.
            secrets += (name for name in _REFERENCE.findall(text) or [text] if name in os.environ)
    for source, url in urls:
        try:
            hosts.append(endpoint_host(url))
        except ValueError:  # The URL may hold a password, so it is not shown.
            notify(f"the agent cannot reach an endpoint in {quote(source)}: it is no http(s) URL")
    read = [copy.real for copy in state.copies if copy.original is not None]
    return Grant(hosts=hosts, secrets=secrets, write=state.written, read=read)


def programs_of(state: State) -> Iterator[str]:
    """The paths in the commands that the user's settings have the agent start."""
    for copy in state.copies:
        if copy.original is not None and copy.file.commands:
            with suppress(ValueError):
                document = documents.parse(copy.path, copy.original)
                for key, value in documents.leaves(document):
                    if documents.is_among(key, copy.file.commands):
                        yield from _paths_in(value)


def _paths_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(each)
    elif isinstance(value, str):
        words = [value]
        with suppress(ValueError):
            words += shlex.split(value)
        yield from filter(os.path.isabs, (os.path.expanduser(os.path.expandvars(w)) for w in words))


def expanded(text: str) -> str:
    """`text` with each `{env:NAME}` filled in."""
    return _REFERENCE.sub(lambda at: os.environ.get(at[1], ""), text)


def endpoint_host(url: str) -> str:
    """Its HOST:PORT. Raises ValueError."""
    parts = urlsplit(url.strip())
    if parts.scheme not in _PORTS or not parts.hostname:
        raise ValueError(url)
    return canonical_entry(join_port(canonical(parts.hostname), parts.port or _PORTS[parts.scheme]))
