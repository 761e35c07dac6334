"""Keeping secrets out of the sandbox's environment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

_WORDS = {"KEY", "TOKEN", "SECRET", "PASSWORD", "CREDENTIAL", "AUTH", "DSN", "WEBHOOK"}
_OPERATIONAL = {"PATH", "HOME", "LANG", "TERM"}


def scrub(env: Mapping[str, str], *, allowlist: bool, passthrough: Sequence[str]) -> dict[str, str]:
    return {
        name: value
        for name, value in env.items()
        if name in passthrough
        or (name in _OPERATIONAL if allowlist else not _WORDS & set(name.upper().split("_")))
    }
