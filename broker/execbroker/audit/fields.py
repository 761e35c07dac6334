"""The fields of the log's exec, connect, question and answer records."""

from __future__ import annotations

import hashlib
from typing import Any

from ..model import Connection, ExecRequest, Verdict, Where
from ..question import Answer, Question, connection_json, way_of
from .masking import mask_arguments, mask_text
from .writer import user_name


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
        "reason": verdict.reason and _mask_prose(verdict.reason, request),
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
        "reason": reason and (_mask_prose(reason, request) if request else mask_text(reason)),
    }


def question_fields(question: Question) -> dict[str, Any]:
    """The fields of the record that is written when a question opens."""
    request = question.request
    argv = mask_arguments(request.argv)[0]
    fields = {
        "question": question.id,
        **connection_json(question),
        "pid": request.pid,
        "program": request.program,
        "argv": argv,
        "cwd": request.cwd,
        "rule": question.rule,
        "reason": _mask_prose(question.reason, request),
        "where": question.where,
        "grant": question.grant and question.grant.to_json(),
        "choices": question.choices,
        "prefix": None if question.prefix is None else argv[1 : 1 + len(question.prefix)],
    }
    if question.rules is not None:
        fields["rules"] = True
    if question.files:
        fields["files"] = list(question.files)
    if question.source is not None:
        source = question.source.encode(errors="surrogatepass")
        fields["source_sha256"] = hashlib.sha256(source).hexdigest()
    return fields


def answer_fields(
    question: Question, answer: Answer | None, approval: str, decided_by: str
) -> dict[str, Any]:
    """The fields of the record that is written when a question closes, answered or not."""
    return {
        "question": question.id,
        **connection_json(question),
        "approval": approval,
        "decided_by": decided_by,
        "user": answer and user_name(),
        "via": answer and way_of(answer),
        "choice": answer and answer.choice,
        "prefix": answer and answer.prefix,
        "note": answer and _mask_prose(answer.note, question.request),
    }


def _mask_prose(text: str, request: ExecRequest) -> str:
    """Mask the secrets in a reason or a note.

    Such text may quote a secret argument without the option, such as `--token`, that gives it
    away. So the arguments that were masked in the command are replaced here too.
    """
    argv, masked = mask_arguments(request.argv)
    for index in masked[:16]:
        if len(request.argv[index]) >= 6:
            text = text.replace(request.argv[index], argv[index])
    return mask_text(text)
