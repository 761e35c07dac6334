"""The address of a registry or a remote, as a setting gives it. No I/O."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...base.hostnames import canonical, join_port, port_number
from ...traffic import USUAL_PORTS

URL = r"""https?://[^\s'"]+"""
# A password may hold a raw "@". With a raw "/", it would be read as the host, so that fails.
_PARTS = r"(\w+)://(?:([^/]*)@)?(\[[^\]/]+\]|[^/:?#@]+)(?::(\d*))?(/[^?#]*)?(?:[?#].*)?"


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str = "/"
    login: str = ""
    """What stands before the `@`, still quoted."""

    @property
    def endpoint(self) -> str:
        return join_port(self.host, self.port)

    @property
    def authority(self) -> str:
        return self.endpoint.removesuffix(f":{USUAL_PORTS[self.scheme]}")

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def whole_host(self) -> Address:
        return Address(self.scheme, self.host, self.port)


def address(url: object) -> Address | None:
    """None unless it is an HTTP or SSH address whose host is beyond doubt."""
    found = re.fullmatch(_PARTS, url.strip()) if isinstance(url, str) else None
    if found is None or (scheme := found[1].lower()) not in USUAL_PORTS:
        return None
    if re.search(r"(?<!/)@", found[5] or "") and found[4] is not None and not found[2]:
        return None
    try:
        port = port_number(found[4] or USUAL_PORTS[scheme])
        return Address(scheme, canonical(found[3]), port, found[5] or "/", found[2] or "")
    except ValueError:
        return None


def web_address(url: object) -> Address | None:
    found = address(url)
    return found if found and found.scheme != "ssh" else None
