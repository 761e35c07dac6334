"""Which requests count as reads, from their head and the start of their body."""

import gzip
import json

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from execbroker.network.http.head import BadRequest, vetted
from execbroker.network.http.intent import LONGEST_JSON, intent_of

JSON = ("Content-Type", "application/json; charset=utf-8")
FETCH = ("Content-Type", "application/x-git-upload-pack-request")
PUSH = ("Content-Type", "application/x-git-receive-pack-request")
LFS = ("Content-Type", "application/vnd.git-lfs+json; charset=utf-8")
GZIP = ("Content-Encoding", "gzip")
LINE = f"{'0' * 40} {'1' * 40} refs/heads/main\0report-status".encode()
REFS = b"%04x%b0000" % (len(LINE) + 4, LINE)


def intent(target, body=b"", *headers, method="POST", limited=True, step=1 << 16):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    framing = [("Transfer-Encoding", "chunked")] if body else []
    request = h11.Request(
        method=method, target=target, headers=[("Host", "a.example"), *framing, *headers]
    )
    pieces = (body[at : at + step] for at in range(0, len(body), step))
    return intent_of(vetted(request, "a.example", 443), pieces, limited)


@pytest.mark.parametrize(
    ("body", "reads"),
    [
        ({"query": "{ viewer { login } }"}, True),
        ({"query": "query A($x: Int) { a } fragment F on T { b }", "variables": {"x": 1}}, True),
        ({"query": '{ search(q: "mutation { x }") } # mutation'}, True),
        ([{"query": "{ a }"}, {"query": "{ b }"}], True),
        ({"query": "mutation { a }"}, False),
        ({"query": "subscription { a }"}, False),
        ({"query": "query A { a } mutation B { b }", "operationName": "A"}, False),
        ([{"query": "{ a }"}, {"query": "mutation { b }"}], False),
        ({"query": "{ a } #\u2028mutation { b }"}, False),
        ({"query": "{ a }", "Query": "mutation { b }"}, False),
        ({"query": "{ a }", "extensions": {"persistedQuery": {}}}, False),
        (b'{"query": "mutation { b }", "query": "{ a }"}', False),
        ({"query": "{" * 5000}, False),
        ({"query": "{ a" * 5000}, False),
        (b"[" * 100_000, False),
        ({"query": None}, False),
        ([], False),
        (b"\xff", False),
    ],
    ids=lambda each: str(each)[:40],
)
def test_graphql_reads_only_if_every_operation_is_plainly_a_query(body, reads):
    assert intent("/api/graphql", body, JSON).reads is reads


def test_a_query_is_a_read_only_where_and_how_graphql_is_served():
    query = {"query": "{ a }"}
    assert intent("/graphql", query, JSON).reads
    assert not intent("/graphql?query=mutation{b}", query, JSON).reads
    assert not intent("/files/graphql", query, JSON).reads
    assert not intent("/graphql", query, ("Content-Type", "text/plain")).reads
    assert not intent("/graphql", query, ("Content-Type", "application/json; charset=utf-7")).reads
    assert not intent("/graphql", query, JSON, method="PUT").reads
    assert intent("/graphql?query=%7Ba%7D", method="GET").reads
    assert not intent("/graphql?query=%6Dutation%7Ba%7D", method="GET").reads


def test_graphql_past_a_limit_is_refused_where_that_matters():
    for body, limit in (
        ({"query": "{ a }", "variables": "x" * LONGEST_JSON}, "1 MiB"),
        ({"query": "{" + "a " * 50_000 + "}"}, "50,000 tokens"),
    ):
        with pytest.raises(BadRequest, match=limit):
            intent("/graphql", body, JSON)
    assert not intent("/graphql", {"query": " " * LONGEST_JSON}, JSON, limited=False).reads


def test_a_git_fetch_and_an_lfs_download_are_reads():
    body = b"0011command=fetch0000"
    assert intent("/a.git/git-upload-pack", body, FETCH, step=1).reads
    assert intent("/a.git/git-upload-pack", gzip.compress(body), FETCH, GZIP, step=1).reads
    assert not intent("/a.git/git-upload-pack", b"the text of a file", FETCH).reads
    assert not intent("/a.git/git-upload-pack", body, JSON).reads
    assert not intent("/upload;/git-upload-pack?x", body, FETCH).reads
    assert not intent("/upload%3F/git-upload-pack", body, FETCH).reads
    assert intent("/a.git/info/lfs/objects/batch", {"operation": "download"}, LFS).reads
    assert not intent("/a.git/info/lfs/objects/batch", {"operation": "upload"}, LFS).reads
    both = {"operation": "download", "Operation": "upload"}
    assert not intent("/a.git/info/lfs/objects/batch", both, LFS).reads


@given(st.integers(1, 200), st.booleans())
def test_a_push_names_its_refs_however_it_is_split_or_compressed(step, compressed):
    body = REFS + b"PACK" + bytes(500)
    headers = [PUSH, GZIP] if compressed else [PUSH]
    body = gzip.compress(body) if compressed else body
    found = intent("/a.git/git-receive-pack", body, *headers, step=step)
    assert not found.reads and [ref.name for ref in found.commands.refs] == ["refs/heads/main"]


def test_only_the_bare_probe_is_a_push_without_refs():
    assert intent("/a.git/git-receive-pack", b"0000", PUSH) == (True, None)
    for body in (b"0000" + REFS, REFS[:-4], b"0000x"):
        for step in (1, 1000):
            with pytest.raises(BadRequest, match="push"):
                intent("/a.git/git-receive-pack", body, PUSH, step=step)


@pytest.mark.parametrize(
    "target",
    [
        *("/a.git/git%2Dreceive-pack", "/a.git/git-receive-pack/", "/a.git/git-receive-pack;x"),
        *("/a.git/GIT-RECEIVE-PACK", "/a.git/git-receive-pack?x", "/a.git?s=git-receive-pack"),
        "/a.git/git-receive-pack%3F/git-upload-pack",
    ],
)
def test_a_push_in_disguise_is_refused(target):
    with pytest.raises(BadRequest, match="looks like a push"):
        intent(target, REFS)


@given(st.binary(max_size=300), st.sampled_from([(), (GZIP,)]), st.integers(1, 50))
def test_no_body_gives_anything_but_a_verdict_or_a_refusal(noise, encoding, step):
    for target, kind in (
        ("/git-receive-pack", PUSH),
        ("/git-upload-pack", FETCH),
        ("/graphql", JSON),
    ):
        for body in (noise, gzip.compress(noise), gzip.compress(REFS)[:30] + noise):
            try:
                found = intent(target, body, kind, *encoding, step=step)
            except BadRequest:
                continue
            assert not found.reads or noise.startswith(b"0000") or b"query" in noise
