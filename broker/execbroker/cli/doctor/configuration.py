"""The checks of what the user has set up, which start no program."""

from __future__ import annotations

import argparse
import os
import tempfile
import textwrap
from collections.abc import Iterator

import msgspec

from ... import starter
from ...audit import files, keys
from ...base import locations
from ...base.text import printable
from ...errors import BrokerError
from ...live import entry
from ...policy.layers.administrator import Administrator, config_file
from ...policy.layers.project import Project
from ...policy.policy import origin_of, warnings_under
from ...sandbox import (
    Writable,
    find_workspace,
    scrub,
)
from ...sandbox.withheld import is_worth_naming
from ...settings import SURFACES, flattened
from ...setup import settings_in_force
from ..main import describe
from ..options import load_policy, load_settings


def check_workspace(args: argparse.Namespace) -> Iterator[str]:
    yield str(find_workspace(args.workspace).root)


def _counts_codex_rules(args: argparse.Namespace) -> bool:
    try:
        return load_settings(args).for_surface(args.surface).network.codex_rules
    except BrokerError:
        return False  # The check of the settings reports it.


def check_rules(args: argparse.Namespace) -> Iterator[str]:
    folder = locations.config_dir() / "rules"
    policy = load_policy(args)
    yield ", ".join(policy.files) or f"none in {folder}; `execbroker init` writes a starter policy"
    yield from warnings_under(policy, codex_rules=_counts_codex_rules(args))
    for file in origin_of(policy).files:
        if starter.looks_copied(file.text):
            yield (
                f"{file.path} holds a copy of the starter policy, which no fix reaches.\n"
                "Put starter() in place of the rules that you did not change."
            )


def check_settings(args: argparse.Namespace) -> Iterator[str]:
    # The later checks read the resolved settings from `args`.
    loaded = load_settings(args)
    args.surfaces = {name: settings_in_force(loaded, name) for name in SURFACES}
    settings = args.surfaces[args.surface]
    args.gate, args.sandbox = args.gate or settings.gate, args.sandbox or settings.sandbox
    settings = msgspec.structs.replace(settings, gate=args.gate, sandbox=args.sandbox)
    args.settings = args.surfaces[args.surface] = settings
    source = ", ".join(settings.files) or "the defaults"
    yield f"{source}; surface {args.surface}, gate {args.gate}, sandbox {args.sandbox}"


def check_layers(args: argparse.Namespace) -> Iterator[str]:
    administrator = Administrator.load(args.surface)
    project = Project(find_workspace(args.workspace).root)
    own = [*filter(None, [config_file()]), *administrator.policy.files]
    rows = [f"administrator: {', '.join(own) or f'none in {locations.ADMINISTRATOR}'}"]
    if administrator.settings:
        rows.append(f"the administrator decides: {', '.join(administrator.settings)}")
    if administrator.tightens:
        rows.append("user: your rules and the project's only restrict")
    if labels := ", ".join(project.hashes):
        trust = "trusted" if project.is_trusted else "they only restrict until `execbroker trust`"
        rows.append(f"project: {labels}; {trust}")
    else:
        rows.append("project: none")
    yield "\n".join(rows)
    yield from project.notices
    yield from (*administrator.policy.warnings, *project.policy.warnings)
    yield from _overridden(args)
    for path in own:
        if Writable.unknown().can_write(path):
            yield f"someone other than root can change {path}"
    if os.path.isdir(folder := locations.ADMINISTRATOR) and administrator.is_empty:
        yield f"{folder} sets nothing: only config.toml and rules/*.rules are read"


def _overridden(args: argparse.Namespace) -> Iterator[str]:
    loaded = load_settings(args)
    yours, defaults = flattened(loaded.for_surface(args.surface)), flattened(type(loaded)())
    in_force = flattened(settings_in_force(loaded, args.surface))
    lost = [
        key
        for key, value in yours.items()
        if value not in (defaults[key], in_force[key])
        and not (isinstance(value, tuple) and set(value) <= set(in_force[key]))
    ]
    if lost:
        yield f"the administrator overrides your {', '.join(lost)}"


def check_variables(args: argparse.Namespace) -> Iterator[str]:
    passthrough = args.settings.env.passthrough
    kept = scrub(os.environ, allowlist=args.surface != "cli", passthrough=passthrough)
    changed = (name for name in os.environ if kept.get(name) != os.environ[name])
    dropped = sorted(map(printable, filter(is_worth_naming, changed)))
    if not dropped:
        yield "none would be dropped"
        return
    heading = f"{len(dropped)} would be dropped or lose a password ([env] passthrough keeps one):"
    names = textwrap.wrap(" ".join(dropped), 80, break_long_words=False, break_on_hyphens=False)
    yield "\n".join([heading, *names])


def check_state(_: argparse.Namespace) -> Iterator[str]:
    try:
        keys.own_key()
        entry.folder()
        files.logs_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=files.logs_dir(), buffering=0) as file:
            file.write(b"\n")
    except (BrokerError, OSError) as error:
        cause = describe(error) if isinstance(error, OSError) else error
        raise BrokerError(f"{cause}; repair that, or set XDG_STATE_HOME") from None
    yield str(locations.state_dir())
