"""The variables that the user's own settings give to an MCP server of an agent's.

A command with a grant takes next to no variable from its caller. These come from the user's file,
which the agent cannot change without a yes, and the caller only picks among equal entries.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from ..model import ExecRequest
from ..setup import McpServer

REFERENCE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}|\{env:(\w+)\}|\$(\w+)", re.ASCII)


def referenced(text: str) -> list[str]:
    return [found[1] or found[3] or found[4] for found in REFERENCE.finditer(text)]


def filled(text: str, env: Mapping[str, str]) -> str:
    """`text` with its variables filled in. A bare `$WORD` that is not set may be plain text."""

    def value(found: re.Match[str]) -> str:
        unset = found[0] if found[4] else found[2] or ""
        return env.get(found[1] or found[3] or found[4], unset)

    return REFERENCE.sub(value, text)


def entry_of(
    servers: Sequence[McpServer], request: ExecRequest, caller: Mapping[str, str]
) -> Mapping[str, str]:
    """The variables of the server that this exec is, or that a launcher such as npx runs it for."""
    found = [each for start in _agents_own(request) for each in servers if _is(each, start)]

    def agreement(server: McpServer) -> tuple[int, int]:
        plain = [
            caller.get(name) == text for name, text in server.env.items() if not referenced(text)
        ]
        return -plain.count(False), plain.count(True)

    return max(found, key=agreement).env if found else {}


def is_server(servers: Sequence[McpServer], request: ExecRequest) -> bool:
    """Whether the agent itself starts one of them with this exec."""
    is_agents = any(each is request for each in _agents_own(request))
    return is_agents and any(_is(each, request) for each in servers)


def _agents_own(request: ExecRequest) -> Iterator[ExecRequest]:
    """The execs in its chain that no command of the ordinary sandbox had a part in."""
    chain = [request]
    while (parent := chain[-1].parent) is not None:
        chain.append(parent)
    for each in reversed(chain[:-1]):
        if each.where != "grant":
            return
        yield each


def _is(server: McpServer, request: ExecRequest) -> bool:
    wanted = (os.path.basename(server.argv[0]), *server.argv[1:])
    given = (os.path.basename(request.path), *request.argv[1:])
    return len(wanted) == len(given) and all(
        word == other or referenced(word) for word, other in zip(wanted, given, strict=True)
    )
