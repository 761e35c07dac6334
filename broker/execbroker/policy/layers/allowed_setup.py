"""What a user or an application may still choose under an administrator.

A user's settings file serves many machines, so the administrator's keys replace its keys in
silence. A flag or an argument asks for something now, so one that cannot be had is refused.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

from msgspec import Struct

from ...base import locations
from ...errors import BrokerError
from ...executor import CommandExecutor
from ...question import Approver, is_person
from ...settings import FIRST_CHOICE, LimitSettings, Settings, flattened, with_keys
from .administrator import TIGHTEN, Administrator

# The keys that give nothing, or that `Choices` checks. Under "tighten" any other is at its default.
_HARMLESS = (
    *("gate", "sandbox", "image", "lifetime", "engine", "isolate"),
    *("approvals.mode", "approvals.timeout", "approvals.approve_with", "approvals.notify"),
    *("paths.protect", "paths.hide", "audit.", "undo.", "limits."),
)
_ADDED_UP = ("paths.protect", "paths.hide")


def settings_under(fixed: Mapping[str, Any], settings: Settings) -> Settings:
    """The settings in force, given the administrator's keys and the user's settings."""
    keys = dict(fixed)
    for key in keys.keys() & _ADDED_UP:
        keys[key] = tuple(dict.fromkeys((*keys[key], *attrgetter(key)(settings))))
    own = settings.limits  # A user may choose a lower limit than the administrator's.
    if own.processes and not 0 < keys.get("limits.processes", 0) < own.processes:
        keys["limits.processes"] = own.processes
    most = LimitSettings(memory=keys.get("limits.memory", "")).memory_bytes
    if own.memory and not 0 < most < own.memory_bytes:
        keys["limits.memory"] = own.memory
    if fixed.get("user_rules") == "tighten":
        defaults = flattened(Settings())
        keys = {key: defaults[key] for key in defaults if not key.startswith(_HARMLESS)} | keys
    return with_keys(settings, keys)


def needs_trace_gate(administrator: Administrator) -> bool:
    binds = administrator.restricts_execs or administrator.tightens
    return binds and administrator.settings.get("gate") != "shell"


def needs_namespaces(administrator: Administrator) -> bool:
    """Landlock cannot judge hosts, nor protect a path inside the workspace."""
    return administrator.restricts_hosts or administrator.restricts_paths or administrator.tightens


class Choices(Struct, frozen=True, kw_only=True):
    """How a server was set up. It is checked again when the administrator's rules reload."""

    settings: Settings
    """As they are in force, with the gate and the sandbox that were chosen."""
    flags: Mapping[str, Any]
    """What flags and arguments gave, each under the key of the setting that does the same."""
    allow_hosts: tuple[str, ...]
    sockets: tuple[str, ...]
    approver: Approver | None
    executor: CommandExecutor | None
    confines: bool
    mounts: bool
    """These two say what the backend can do."""

    def require_allowed(self, administrator: Administrator) -> None:
        for check in (self._overriding, self._isolation, self._answering, self._giving):
            for problem in check(administrator):
                raise BrokerError(f"{problem} (see {locations.ADMINISTRATOR})")

    def _overriding(self, administrator: Administrator) -> Iterator[str]:
        return _overridden(administrator, self.flags)

    def _isolation(self, administrator: Administrator) -> Iterator[str]:
        sandbox, fixed = self.settings.sandbox, administrator.settings.get("sandbox")
        if self.settings.gate == "shell" and needs_trace_gate(administrator):
            yield "the shell gate is refused: the administrator's rules need every exec to be seen"
        binds = administrator.binds
        is_weak = (not self.mounts and needs_namespaces(administrator)) if self.confines else binds
        if sandbox != fixed and is_weak:
            yield f"sandbox {sandbox} is refused: it cannot enforce the administrator's policy"
        if (binds or fixed) and self.executor and not _is_plain(self.executor):
            yield "an application's own executor is refused: it could get round the administrator"

    def _answering(self, administrator: Administrator) -> Iterator[str]:
        fixed = administrator.settings
        off = self.settings.approvals.mode == "off"
        if administrator.asks and off and "approvals.mode" not in fixed:
            yield 'approvals.mode = "off" is refused: the administrator has rules that ask'
        if self.approver is not None and is_person(self.approver):
            return
        if "approvals.approve_with" in fixed:
            if self.approver is not None:
                yield "this approver is refused: the administrator has set approve_with"
        elif administrator.asks and (self.approver or self.settings.approvals.approve_with):
            yield "this approver is refused: only a person may answer the administrator's rules"

    def _giving(self, administrator: Administrator) -> Iterator[str]:
        yield from _given(administrator, self.flags, self.allow_hosts)
        if administrator.tightens and self.sockets:
            yield f"sockets is refused: {TIGHTEN}"
        for key in ("network.resolve", "network.proxy"):
            own = key not in administrator.settings and attrgetter(key)(self.settings)
            if own and administrator.decides_every_host:
                yield f"{key} is refused: it could send an allowed name to any other host"


def _overridden(administrator: Administrator, flags: Mapping[str, Any]) -> Iterator[str]:
    for key, value in flags.items():
        if not value or (fixed := administrator.settings.get(key, value)) == value:
            continue
        if isinstance(value, tuple) and set(value) <= set(fixed):
            continue
        if key not in FIRST_CHOICE or {fixed, value} != {"auto", FIRST_CHOICE[key]}:
            yield f"the administrator has set {key}, so no flag or argument can change it"


def _given(
    administrator: Administrator,
    flags: Mapping[str, Any],
    hosts: tuple[str, ...],
    host_flag: str = "--allow-host",
) -> Iterator[str]:
    if administrator.tightens:
        given = {
            host_flag: hosts,
            "--expose": flags.get("network.expose"),
            "--read": flags.get("paths.read"),
            "--write": flags.get("paths.write"),
        }
        yield from (f"{name} is refused: {TIGHTEN}" for name in given if given[name])
    for entry in hosts:
        if rule := administrator.denial_of(entry):
            yield f"{host_flag} {entry} is refused: the administrator denies it at {rule}"


def require_flags_allowed(
    administrator: Administrator, flags: Mapping[str, Any], hosts: tuple[str, ...] = ()
) -> None:
    """For what a running session is to gain. `flags` is as in `Choices`."""
    problems = *_overridden(administrator, flags), *_given(administrator, flags, hosts, "--host")
    if problems:
        raise BrokerError(f"{problems[0]} (see {locations.ADMINISTRATOR})")


def _is_plain(executor: CommandExecutor) -> bool:
    return type(executor) is CommandExecutor and not vars(executor)


def is_own_folder(path: str) -> bool:
    """Whether this is a new, private folder, in which an application will serve its own sockets."""
    try:
        status = os.stat(path)
        return status.st_uid == os.getuid() and not status.st_mode & 0o77 and not os.listdir(path)
    except OSError:
        return False
