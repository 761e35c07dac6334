"""Asking a package index which other host serves its downloads.

Only a private index of crates is sent a login, its own. If an index does not answer, that host is
simply a question later.
"""

from __future__ import annotations

import re
import threading
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from urllib.parse import urlsplit

from ..base.hostnames import as_address, canonical, port_number

INDEX_SECONDS = 8.0
_MAX_BYTES = 1 << 18
_MAX_HOSTS = 3

# For each kind of index, a page that names downloads, and a pattern for their addresses.
PYTHON = ("pip/", r"""href=["'](https?://[^"'#]+\.(?:whl|tar\.gz))["'#]""")
NPM = ("npm/latest", r'"tarball"\s*:\s*"([^"]+)"')
CARGO = ("config.json", r'"dl"\s*:\s*"([^"]+)"')

Endpoint = tuple[str, int]
"""A canonical host, and a port."""


def endpoint(url: str) -> Endpoint | None:
    """Where an HTTP address leads, or None if that is in doubt."""
    with suppress(ValueError, KeyError):
        parts = urlsplit(url)
        # With a raw "/", "?" or "#" in its password, a login would be read as the host.
        if not re.search(r"(?<!/)@", f"{parts.path}?{parts.query}#{parts.fragment}"):
            port = port_number(parts.port or {"http": 80, "https": 443}[parts.scheme])
            return canonical(parts.hostname or ""), port
    return None


def read(index: str, page: str, token: str = "") -> str:
    """The start of a page, or nothing. A redirect is not followed."""
    parts = urlsplit(index)
    url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/{page}"
    opener = urllib.request.OpenerDirector()
    for handler in ("ProxyHandler", "HTTPHandler", "HTTPSHandler"):
        opener.add_handler(getattr(urllib.request, handler)())
    opener.addheaders += [("Authorization", token)] if token else []
    answer = [""]

    def fetch() -> None:
        with (
            suppress(OSError, ValueError, HTTPException),
            opener.open(url, timeout=INDEX_SECONDS) as response,
        ):
            if response.status == 200:
                answer[0] = response.read(_MAX_BYTES).decode(errors="replace")

    # A socket's timeout bounds neither a lookup nor a server that sends a byte now and then.
    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(INDEX_SECONDS)
    return answer[0]


def downloads(index: str, page: str, pattern: str) -> list[Endpoint]:
    """The hosts of the addresses that `pattern` finds on one of the index's pages."""
    hosts = dict.fromkeys(filter(None, map(endpoint, re.findall(pattern, read(index, page)))))
    # An index may not open a service on this machine, or an address on its network.
    named = [
        (host, port)
        for host, port in hosts
        if "." in host and as_address(host) is None and not host.endswith(".localhost")
    ]
    return named[:_MAX_HOSTS]
