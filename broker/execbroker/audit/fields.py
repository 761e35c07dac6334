"""The fields of the log's exec, connect and request records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..model import Connection, ExecRequest, Verdict, Where
from ..secrets.masking import mask_arguments, mask_prose
from ..traffic import Credential, HostRequest, Remote


def was_confined(record: Mapping[str, object]) -> bool:
    """Whether a `sandbox` record says that commands had one. The format has only its name."""
    return record.get("sandbox") != "none"


def is_about_traffic(record: Mapping[str, object]) -> bool:
    """Whether a `question` record is about a request or a push."""
    return bool(record.get("http") or record.get("push"))


def exec_fields(
    request: ExecRequest,
    verdict: Verdict,
    *,
    parent: int | None,
    where: Where | None,
    approval: str | None = None,
) -> dict[str, Any]:
    """The fields of an exec record, with secrets masked. The writer adds the common ones."""
    argv, masked = mask_arguments(request.argv)
    fields: dict[str, Any] = {
        "pid": request.pid,
        "parent": parent,
        "program": request.program,
        "argv": argv,
        "cwd": request.cwd,
        "gate": request.gate,
        "action": verdict.action,
        "where": where,
        "grant": verdict.grant and verdict.grant.to_json(),
        "rule": verdict.rule,
        "decided_by": verdict.decided_by,
        "approval": approval,
        "reason": verdict.reason and mask_prose(verdict.reason, request.argv),
    }
    if verdict.layer:
        fields["layer"] = verdict.layer
    if request.path != request.program:
        fields["path"] = request.path
    if request.interpreter:
        fields["interpreter"] = request.interpreter
        fields["shebang"] = mask_arguments(request.shebang)[0]
    if not verdict.watch:
        fields["watch"] = False
    if verdict.action == "escalate":
        if verdict.children is not None:
            fields["children"] = list(verdict.children)
        if verdict.env:
            fields["env"] = list(verdict.env)
    if masked:
        fields["masked"] = masked
    return fields


def connection_fields(connection: Connection, reason: str) -> dict[str, Any]:
    """What a connect record says of the connection itself, and the reason with secrets masked."""
    request = connection.request
    return {
        "program": request and request.program,
        "host": connection.host,
        "port": connection.port,
        "reason": reason and mask_prose(reason, request.argv if request else ()),
    }


def request_fields(request: HostRequest, reason: str) -> dict[str, Any]:
    """What a request record says of the request itself, and the reason with secrets masked."""
    from ..traffic_text import as_logged, masked_reason, push_json, push_of

    shown, names = as_logged(request), request.credentials
    fields = {
        **connection_fields(request.connection, masked_reason(reason, request)),
        "scheme": request.scheme,
        "method": shown.method,
        "path": shown.path,
        "reads": request.reads,
        "credential": names[0] if names else None,
    }
    if len(names) > 1:
        fields["credentials"] = list(names)
    if shown.query:
        fields["query"] = shown.query
    if push := push_of(shown):
        fields["push"] = push_json(push)
    return fields


def logins_fields(credentials: Sequence[Credential], remotes: Sequence[Remote]) -> dict[str, Any]:
    """What a verdict on a request depends on besides the rules. It holds no secret."""
    from ..traffic_text import masked_path

    return {
        "credentials": [
            {"name": each.name, "hosts": list(each.hosts), "ask": each.ask} for each in credentials
        ],
        "remotes": [
            {"scheme": it.scheme, "host": it.host, "port": it.port, "path": masked_path(it.path)}
            for it in remotes
        ],
    }
