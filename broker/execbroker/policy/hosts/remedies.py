"""The line of a rules file that would allow a request or a push. No I/O."""

from __future__ import annotations

import json
import re

from ...base.hostnames import join_port
from .globs import bare_repository
from .reading import BRANCHES, Reading, can_be_covered
from .rules import rule_text

_PLAIN = r"(?:/?[\w@+~-][\w@+~.-]*)++/?"
"""What can stand in a pattern for itself alone."""
_LONGEST = 100


def remedy(reading: Reading) -> str | None:
    request, connection = reading.request, reading.connection
    if reading.step and reading.step.kind != "fetch":
        return _for_push(reading, bare_repository(reading.step.repository))
    if reading.over_ssh:
        return None
    start = rule_text(connection.host, connection.port).removesuffix(")")
    if request.reads:
        methods = ["GET", "HEAD"] if request.method != "OPTIONS" else ["OPTIONS"]
        return f"{start}, methods={json.dumps(methods)})"
    method = "POST" if request.method == "GET" else request.method
    paths = f', paths=["{request.path}"]' if _is_plain(request.path) else ""
    return f"{start}, methods={json.dumps([method])}{paths})"


def _for_push(reading: Reading, repository: str) -> str | None:
    branches = [ref.name.removeprefix(BRANCHES) for ref in reading.refs]
    if not all(map(can_be_covered, reading.refs)) or len(branches) > 5 or reading.options:
        return None
    if not all(map(_is_plain, (repository, *branches))):
        return None
    host, port = reading.connection.host, reading.connection.port
    needs_port = ":" in host or (not reading.over_ssh and "port=" in rule_text(host, port))
    name = f"{join_port(host, port if needs_port else None)}/{repository}"
    limit = f", branches={json.dumps(branches)}" if branches else ""
    return f'git_push("{name}"{limit})'


def _is_plain(text: str) -> bool:
    return len(text) <= _LONGEST and re.fullmatch(_PLAIN, text, re.ASCII) is not None
