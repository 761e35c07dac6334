"""What `execbroker doctor` says about the administrator's and the project's layers."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator

from ...base import locations
from ...policy.layers.administrator import Administrator, config_file
from ...policy.layers.project import Project
from ...sandbox import Writable, find_workspace
from ...settings import flattened
from ...setup import settings_in_force
from ..options import load_settings


def layers(args: argparse.Namespace) -> Iterator[str]:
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
