"""Whether a request only reads, and which refs it pushes. No I/O.

A few kinds of POST only read, and the start of their body shows it. Whatever is not plainly one of
them counts as a write.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from ...base.urlpaths import readings
from ..git_push import BadPush, Commands
from .head import READING_METHODS, BadRequest, Head

LONGEST_JSON = 1 << 20
MOST_GRAPHQL_TOKENS = 50_000
RECEIVE_PACK = "/git-receive-pack"

_LONGEST_BEFORE_REFS_END = 8 << 20  # as sent, since a compressed stream can say nothing at length
_PIECE = 1 << 16
_GRAPHQL_PATH = re.compile(r"(?:/api)?(?:/v\d+)?/graphql(?:/v\d+)?/?")
_GRAPHQL_KEYS = {"query", "variables", "operationName"}
# Parsers disagree on whether these end a comment, which could then hide a mutation.
_ODD_LINE_END = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x85\u2028\u2029]")
_LFS_TYPE = b"application/vnd.git-lfs+json"
_LFS_KEYS = {"operation", "transfers", "ref", "objects", "hash_algo"}
_LFS_VERIFY_KEYS = {"ref", "cursor", "limit"}
_FETCH_START = re.compile(rb"0000\Z|[0-9a-f]{4}(?:command=|want )")

Body = Iterator[bytes]


class Intent(NamedTuple):
    reads: bool
    commands: Commands | None = None
    """Set for a push that names refs."""


def intent_of(head: Head, body: Body, limited: bool) -> Intent:
    """Takes no more from `body` than it needs. Raises `BadRequest`.

    `limited` says whether the verdict may depend on this. If not, a body that is too long to tell
    is simply a write.
    """
    try:
        if head.method in READING_METHODS and not head.has_body:
            return Intent(not head.is_websocket and _query_only_reads(head))
        if _may_be_push(head):
            return _push(head, body)
        return Intent(head.method == "POST" and not head.query and _post_only_reads(head, body))
    except _TooLong as error:
        if limited:
            raise BadRequest(str(error), 413) from None
        return Intent(False)


class _TooLong(Exception):
    pass


def _may_be_push(head: Head) -> bool:
    try:
        paths = readings(head.path)
    except ValueError as error:
        raise BadRequest(str(error)) from None
    texts = [*paths, unquote(head.query), head.content_type.decode("latin-1")]
    return any("git-receive-pack" in text.casefold() for text in texts)


def _push(head: Head, body: Body) -> Intent:
    if head.method != "POST" or head.query or not _always_ends(head.path, RECEIVE_PACK):
        raise BadRequest("it looks like a push, but is not as git sends one", 403)
    commands, seen, pieces = Commands(), b"", _decoded(head, body)
    try:
        for piece in pieces:
            seen = (seen + piece[:5])[:5]
            if commands.feed(piece):
                break
        else:
            raise BadPush("it ends before its refs do")
    except BadPush as error:
        raise BadRequest(f"the push cannot be read: {error}") from None
    if commands.refs:
        return Intent(False, commands)
    # git sends this before a large push, to learn whether it must log in.
    if seen != b"0000" or any(pieces):
        raise BadRequest("the push cannot be read: it names no ref")
    return Intent(True)


def _decoded(head: Head, body: Body) -> Body:
    encoding = head.values.get(b"content-encoding", b"identity")
    if encoding not in (b"identity", b"gzip", b"x-gzip"):
        raise BadRequest("its body is compressed, and not with gzip")
    inflater, size = zlib.decompressobj(wbits=31), 0
    for data in body:
        if encoding == b"identity":
            yield data
            continue
        if inflater.eof or (size := size + len(data)) > _LONGEST_BEFORE_REFS_END:
            raise BadRequest("its compressed body is malformed")
        try:
            while piece := inflater.decompress(inflater.unconsumed_tail + data, _PIECE):
                data = b""
                yield piece
        except zlib.error:
            raise BadRequest("its compressed body is malformed") from None
        if inflater.unused_data:
            raise BadRequest("its compressed body is malformed")


def _post_only_reads(head: Head, body: Body) -> bool:
    path, kind = head.path, head.content_type
    if kind == b"application/x-git-upload-pack-request":
        return _always_ends(path, "/git-upload-pack") and _is_fetch(_decoded(head, body))
    if b"content-encoding" in head.values:
        return False
    if kind == b"application/json" and _GRAPHQL_PATH.fullmatch(path):
        found = _json(head, body, "GraphQL")
        batch = found if isinstance(found, list) else [found]
        return all(_has_only(each, _GRAPHQL_KEYS) for each in batch) and _are_queries(
            [each.get("query") for each in batch]
        )
    if kind == _LFS_TYPE and _always_ends(path, "/objects/batch"):
        found = _json(head, body, "Git LFS")
        return _has_only(found, _LFS_KEYS) and found.get("operation") == "download"
    if kind == _LFS_TYPE and _always_ends(path, "/locks/verify"):
        return _has_only(_json(head, body, "Git LFS"), _LFS_VERIFY_KEYS)
    return False


def _always_ends(path: str, suffix: str) -> bool:
    return all(each.endswith(suffix) for each in readings(path))


def _is_fetch(pieces: Body) -> bool:
    start = b""
    while len(start) < len(b"0000command=") and (piece := next(pieces, None)) is not None:
        start += piece
    return bool(_FETCH_START.match(start))


def _json(head: Head, body: Body, what: str) -> Any:
    """None if the body is no JSON, or if two parsers could read it differently."""
    too_long = _TooLong(f"its {what} body is over the limit of {LONGEST_JSON >> 20} MiB")
    if int(head.values.get(b"content-length", 0)) > LONGEST_JSON:
        raise too_long
    text = bytearray()
    for data in body:
        text += data
        if len(text) > LONGEST_JSON:
            raise too_long
    parameters = head.values[b"content-type"].lower().replace(b" ", b"").split(b";")[1:]
    try:
        if parameters in ([], [b"charset=utf-8"]):
            return json.loads(text.decode(), object_pairs_hook=_unique)
    except (ValueError, RecursionError):
        pass
    return None


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return found


def _has_only(value: object, keys: set[str]) -> bool:
    return isinstance(value, dict) and value.keys() <= keys


def _query_only_reads(head: Head) -> bool:
    """Some GraphQL servers run a mutation that comes in a URL."""
    if not head.query or "graphql" not in unquote(head.path).casefold().rstrip("/")[-10:]:
        return True
    documents = [value for key, value in parse_qsl(head.query) if key.lower() == "query"]
    return not any("mutation" in each for each in documents) or _are_queries([*documents])


def _are_queries(documents: list[object]) -> bool:
    import graphql  # This takes 0.1 s, so only a session that meets GraphQL pays for it.

    if not documents or not all(isinstance(each, str) for each in documents):
        return False
    share = MOST_GRAPHQL_TOKENS // len(documents)
    for text in map(str, documents):
        if "#" in text and _ODD_LINE_END.search(text):
            return False
        try:
            document = graphql.parse(text, no_location=True, max_tokens=share)
        except graphql.GraphQLSyntaxError as error:
            if "more than" in error.description:
                limit = f"{MOST_GRAPHQL_TOKENS:,} tokens"
                raise _TooLong(f"its GraphQL is over the limit of {limit}") from None
            return False
        except RecursionError:
            return False
        for each in document.definitions:
            is_query = getattr(each, "operation", None) is graphql.OperationType.QUERY
            if not is_query and not isinstance(each, graphql.FragmentDefinitionNode):
                return False
    return True
