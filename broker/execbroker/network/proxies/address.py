"""Which proxy there is, and which hosts bypass it. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes, urlsplit

from ...base.hostnames import canonical
from ...policy.hosts.rules import LOCALHOST

_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_FOR_TLS = ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")
_FOR_PLAIN = ("http_proxy", "HTTP_PROXY", *_FOR_TLS)


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    scheme: str = "http"
    login: tuple[bytes, bytes] | None = field(default=None, repr=False)
    bypass: tuple[str, ...] = ()
    is_required: bool = False
    """A setting binds every connection. A variable binds only web clients, as in a shell."""

    @classmethod
    def choose(
        cls, setting: str | None, environ: Mapping[str, str], port: int = 443
    ) -> Proxy | None:
        """The proxy that `setting` names, or if that is None, the one in `environ` for `port`.

        A ValueError says what is wrong with the URL, and never quotes it: it may hold a password.
        """
        url = setting
        if url is None:
            url = next(filter(None, map(environ.get, _FOR_PLAIN if port == 80 else _FOR_TLS)), "")
        if not (url := url.strip()):
            return None
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, named = parts.hostname, parts.port
        except ValueError:
            host = None
        if not host or "@" in parts.path + parts.query + parts.fragment:
            raise ValueError("the proxy must have the form http://[USER:PASSWORD@]HOST[:PORT]")
        if parts.scheme not in _PORTS:
            known = ", ".join(f"{scheme}://" for scheme in _PORTS)
            raise ValueError(f"the proxy's URL must start with one of {known}")
        login = None
        if parts.username is not None:
            login = unquote_to_bytes(parts.username), unquote_to_bytes(parts.password or "")
        bypass = environ.get("no_proxy") or environ.get("NO_PROXY") or ""
        entries = tuple(bypass.lower().replace(",", " ").split())
        return cls(host, named or _PORTS[parts.scheme], parts.scheme, login, entries, bool(setting))

    def serves(self, host: str, port: int) -> bool:
        """Whether NO_PROXY leaves this canonical host to the proxy."""
        return not any(_covers(entry, host, port) for entry in self.bypass)


def known_proxies(setting: str | None, environ: Mapping[str, str]) -> set[tuple[str, int]]:
    """The canonical host and the port of each proxy that a tool's settings are likely to repeat."""
    found = set()
    for url in (setting, *map(environ.get, _FOR_PLAIN)):
        with suppress(ValueError):  # The first connection that needs it says what is wrong.
            if url and (proxy := Proxy.choose(url, {})):
                host = canonical(proxy.host)
                found.add(("localhost" if host in LOCALHOST else host, proxy.port))
    return found


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY covers a host. A name covers the names below it."""
    if entry.count(":") == 1 or "]:" in entry:
        entry, _, only_port = entry.rpartition(":")
        if only_port != str(port):
            return False
    if entry == "*":
        return True
    try:
        address = ip_address(host)
    except ValueError:
        return f".{host}".endswith("." + entry.lstrip("*").strip("."))
    try:
        return address in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return False
