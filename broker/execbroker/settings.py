"""Settings, as `config.toml` gives them."""

from __future__ import annotations

import msgspec

GATES = ("auto", "trace", "shell")
SANDBOXES = ("auto", "bwrap", "none")
SURFACES = ("cli", "gateway", "cron")


class EnvSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    passthrough: tuple[str, ...] = ()


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    gate: str = "auto"
    sandbox: str = "auto"
    env: EnvSettings = EnvSettings()
    files: tuple[str, ...] = ()
