"""Taking a credential out of a response that arrives in pieces."""

import gzip
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execbroker.network.http.echoes import Echoed, GzipWatcher, Replacer, searchable

REAL, STAND_IN = b"tok_realrealREAL0123", b"tok_placeholder45678"
VALUES = {REAL: STAND_IN}
texts = st.lists(st.sampled_from([REAL, REAL[:9], REAL[:-1], b"tok_", b"x", b"\n"]), max_size=8)
cuts = st.lists(st.integers(0, 160), max_size=12)


def through(stream, data, at):
    edges = [0, *sorted(at), len(data) + 200]
    return b"".join(stream.feed(data[a:b]) for a, b in pairwise(edges)) + stream.finish()


@given(texts, cuts)
def test_a_value_is_replaced_wherever_the_stream_is_cut(parts, at):
    text = b"".join(parts)
    given_out, wanted = through(Replacer(VALUES), text, at), text.replace(REAL, STAND_IN)
    assert len(given_out) == len(text) and REAL not in given_out
    # Up to three bytes after the shared prefix may have gone out before the rest showed.
    differing = sum(a != b for a, b in zip(given_out, wanted, strict=True))
    assert differing <= 3 * text.count(REAL)


def test_an_event_is_not_held_back():
    assert Replacer(VALUES).feed(b"data: tok_") == b"data: tok_"


@given(texts, cuts, st.booleans())
def test_compressed_bytes_pass_unchanged_unless_they_hold_a_value(parts, at, in_members):
    members = parts if in_members else [b"".join(parts)]
    data = b"".join(gzip.compress(each, mtime=0) for each in members)
    if REAL in b"".join(parts):
        with pytest.raises(Echoed):
            through(GzipWatcher(VALUES), data, at)
    else:
        assert through(GzipWatcher(VALUES), data, at) == data


def test_only_gzip_is_offered():
    offers = [(b"Accept-Encoding", b"br, gzip;q=0.5, zstd"), (b"accept-encoding", b"*")]
    assert [value for _, value in searchable(offers)] == [b"gzip;q=0.5", b"identity"]
