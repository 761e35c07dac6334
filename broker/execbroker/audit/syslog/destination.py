"""Where a session's records go while it runs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from ...base.paths import within_any
from ...errors import AuditError
from ...settings import AuditSettings


class Destination(NamedTuple):
    address: str
    setting: str = "syslog"
    """The key under `[audit]` that names it: `syslog`, `ocsf_syslog` or `ocsf_file`."""
    tls: AuditSettings = AuditSettings()

    def __str__(self) -> str:
        return self.address if self.setting == "ocsf_file" else f"syslog at {self.address}"


def destinations(settings: AuditSettings, writable: Sequence[str]) -> list[Destination]:
    """`writable` is the folders that the session's sandboxes can write."""
    for name in ("ocsf_file", "tls_ca", "tls_cert", "tls_key"):
        path = os.path.expanduser(getattr(settings, name))
        if path and any(within_any(each, writable) for each in (path, os.path.realpath(path))):
            raise AuditError(f"audit.{name} is {path}, which the sandbox can write: move it")
    if settings.tls_key and not settings.tls_cert:
        raise AuditError("audit.tls_key needs audit.tls_cert")
    return [
        Destination(os.path.expanduser(address), name, settings)
        for name in ("syslog", "ocsf_syslog", "ocsf_file")
        if (address := getattr(settings, name))
    ]
