"""What the log says about one exec. No I/O."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from ..model import ExecRequest, Verdict, Where
from .masking import mask_arguments, mask_text


def exec_fields(
    request: ExecRequest,
    verdict: Verdict,
    *,
    parent: int | None,
    where: Where | None,
    approval: str | None = None,
) -> dict[str, Any]:
    """An exec record's own fields, with secrets masked. Print them with `to_json`."""
    argv, masked = mask_arguments(request.argv)
    reason = verdict.reason
    if reason:
        # A reason may quote an argument without the option that marks it as a secret.
        for index in masked[:16]:
            if len(request.argv[index]) >= 6:
                reason = reason.replace(request.argv[index], argv[index])
        reason = mask_text(reason)
    fields: dict[str, Any] = {
        "pid": request.pid,
        "parent": parent,
        "program": request.program,
        "argv": argv,
        "cwd": request.cwd,
        "gate": request.gate,
        "action": verdict.action,
        "where": where,
        "grant": verdict.grant and asdict(verdict.grant),
        "rule": verdict.rule,
        "decided_by": verdict.decided_by,
        "approval": approval,
        "reason": reason,
    }
    if request.path != request.program:
        fields["path"] = request.path
    if request.interpreter:
        fields["interpreter"] = request.interpreter
        fields["shebang"] = mask_arguments(request.shebang)[0]
    if not verdict.watch:
        fields["watch"] = False
    if masked:
        fields["masked"] = masked
    return fields
