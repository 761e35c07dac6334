"""The changes to its variables that a caller has made, and that an escalated command would lack.

They are read before the verdict is recorded, so that a question can show them. If nobody is asked,
a change to one of the tool's own variables refuses the command.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import replace

from msgspec import Struct

from ..base.text import printable
from ..decision.judge import refusal
from ..decision.temporary_paths import kept
from ..keeper.tree import Tree
from ..model import ExecRequest, Verdict
from ..sandbox import environment
from . import tool_variables
from .variables import Variables


class Losses(Struct, frozen=True):
    own: list[str] = []
    """The tool's own variables."""
    others: list[str] = []
    """The rest, less those that cannot change a result."""


def callers_variables(request: ExecRequest, tree: Tree, peer: int | None) -> dict[str, str] | None:
    """None if the broker cannot see the process, as in a container.

    `peer` is the wrapper that asked at the shell gate, where `request.pid` is only a claim.
    """
    root = tree.place.keeper.root if tree.rooted else ""
    folder = f"/proc/{peer}" if request.gate == "shell" else f"{root}/proc/{request.pid}"
    try:
        is_traced, program = request.gate == "trace", os.readlink(f"{folder}/exe")
        if is_traced and program != (request.interpreter or request.program):
            return None
        if not is_traced and os.path.basename(program) != "execve-wrapper":
            return None  # Another client's own variables need not be the command's.
        if is_traced and not root and tree.image and tree.place.where != "host":
            return None
        with open(f"{folder}/environ", "rb") as file:
            return environment.parse(os.fsdecode(file.read()).split("\0"))
    except OSError:
        return None


def find(
    variables: Variables,
    request: ExecRequest,
    verdict: Verdict,
    tree: Tree,
    caller: Mapping[str, str],
) -> Losses:
    variables = variables.allowlisted if tree.allowlist else variables
    given = variables.escalated(caller, verdict, tree, None)
    tool = _tool(request, verdict)
    expected = environment.expected_losses(request.path, caller, verdict.grant is not None)

    def matters(name: str) -> bool:
        if name in expected or name in verdict.env or not environment.may_change_result(tool, name):
            return False
        # An application with a sandbox of its own may have kept a variable from the caller.
        return name in caller or (tree.rooted and name in variables.own)

    deliberate = list(filter(matters, environment.lost(caller, tree.env, given)))
    # An agent, or a command that has sent this one back, may have changed some before it began.
    began = [tree.env]
    began += [variables.sandbox] if tree.rooted and tree.place.where == "sandbox" else []
    changed = {
        name: caller.get(name)
        for each in began
        for name in filter(matters, environment.lost(caller, each, given, cleared=True))
    }
    own = tool_variables.own(tool, request, changed, deliberate if tree.rooted else ())
    return Losses(own, [name for name in deliberate if name not in own])


def heeded(request: ExecRequest, verdict: Verdict, own: list[str], will_ask: bool) -> Verdict:
    """The verdict for a command that would lack these variables of its own."""
    if verdict.from_codex:  # In Codex too, a command that sets a variable stays in the sandbox.
        return replace(kept(verdict), reason=environment.KEPT)
    return verdict if will_ask else refusal(explain(request, verdict, own))


def explain(request: ExecRequest, verdict: Verdict, own: list[str]) -> str:
    names = json.dumps([*verdict.env, *(name[:80] for name in own[:20])])
    where = f"the rule at {verdict.rule}" if verdict.rule else "the policy's verdict"
    return (
        f"{printable(_tool(request, verdict))} would run without your changes to"
        f" {environment.listed(own)}, and so could act on something else. Use an option instead,"
        f" or have the user set env={names} in {where}. That is unsafe for a variable that names"
        " a program or a settings file."
    )


def _tool(request: ExecRequest, verdict: Verdict) -> str:
    return verdict.name or os.path.basename(request.path)
