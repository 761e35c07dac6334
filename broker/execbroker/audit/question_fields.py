"""The fields of the log's question and answer records."""

from __future__ import annotations

import hashlib
from typing import Any

from ..question import Answer, Question, connection_json, way_of
from .fields import mask_prose
from .masking import mask_arguments
from .writer import user_name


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
        "reason": mask_prose(question.reason, request),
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
        "note": answer and mask_prose(answer.note, question.request),
    }
