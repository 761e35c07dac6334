"""Keeping a command from choosing where an escalated tool writes.

A rule that lets cargo write its cache means the downloads, but `cargo vendor DIR` would put the
agent's own files there. A rule that asks is exempt, because a person sees the arguments. So
is a rule with `writable=True`, which already lends its access to the agent's own code.
"""

from __future__ import annotations

import os

from ...base.paths import within
from ..arguments.argv import Arguments
from .rules import Rule


def destination_miss(rule: Rule, args: Arguments, cwd: str, spelled_out: int) -> str | None:
    """Why `rule` may not escalate this command. The rule vouches for what it spells out."""
    if args.tool is None or rule.action != "escalate" or rule.ask or rule.writable:
        return None
    if rule.grant is not None and not rule.grant.write:
        return None  # the command can write only what the sandbox can
    folder = os.path.realpath(os.path.join(cwd, *args.folders))
    if args.tool.cache and within(folder, os.path.realpath(os.path.expanduser(args.tool.cache))):
        return f"it would work inside its own cache, {args.tool.cache}"
    for position, name, path in args.destinations():
        if position < spelled_out or (name in rule.has and path is None):
            continue
        # Under a grant, no path is safe: the sandbox could swap it for a link after this check.
        # With no grant, the tool already writes wherever it is started, so that folder is allowed.
        if rule.grant is not None or path is None or not _stays_below(path, cwd, folder):
            return f"{name} chooses where it writes"
    return None


def _stays_below(path: str, cwd: str, folder: str) -> bool:
    if path.startswith("~") or "$" in path:  # npm and pip expand these themselves
        return False
    top = os.path.realpath(cwd)
    return all(within(os.path.realpath(os.path.join(base, path)), top) for base in (cwd, folder))
