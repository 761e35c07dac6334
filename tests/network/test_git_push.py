"""The reader of a push's refs, against real git on both sides."""

import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from execbroker.network.git_push import LONGEST_REF, MOST_BYTES, MOST_REFS, BadPush, Commands
from support import script
from support.repositories import git, repository

NONE, ONE = b"0" * 40, b"1" * 40
MAIN = b"%b %b refs/heads/main" % (NONE, ONE)
SIGNATURE = [b"-----BEGIN SSH SIGNATURE-----\n", b"AAAA\n", b"-----END SSH SIGNATURE-----\n"]
HEAD = [b"push-cert\0 report-status", b"certificate version 0.1\n", b"pusher a\n", b"\n"]


def packets(*lines):
    """An empty line stands for a flush."""
    return b"".join(b"%04x%b" % (len(line) + 4, line) if line else b"0000" for line in lines)


def read(data, step=None):
    """None if more is needed."""
    commands, step = Commands(), step or len(data) or 1
    done = [commands.feed(data[at : at + step]) for at in range(0, len(data), step)]
    return commands if any(done) else None


def lines_of(commands):
    return [f"{ref.old} {ref.new} {ref.name}" for ref in commands.refs]


def server(folder, *options):
    """A repository that notes in `seen` the refs that it was sent, and changes none."""
    git(folder.parent, "init", "--bare", *options, folder.name)
    script(folder / "hooks/pre-receive", "cat >seen; exit 1")
    for key in ("advertisePushOptions", "shallowUpdate", "certNonceSeed"):
        git(folder, "config", f"receive.{key}", "true")
    return folder


@pytest.mark.parametrize("hashes", ["sha1", "sha256"])
@pytest.mark.parametrize("signed", ["no", "yes"])
def test_it_reads_what_git_sends_as_git_receives_it(scratch, hashes, signed):
    far, near = scratch / "far", scratch / "near"
    server(far, f"--object-format={hashes}")
    git(scratch, "init", f"--object-format={hashes}", "first")
    git(repository(scratch / "first"), "commit", "--allow-empty", "-m", "second")
    git(scratch, "clone", "--depth=1", f"file://{scratch}/first", "near")
    git(far, "fetch", f"{scratch}/first", "HEAD:refs/heads/old", "HEAD:refs/heads/moved")
    git(near, "commit", "--allow-empty", "-m", "third")
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", scratch / "key"], check=True)
    signer = ["-c", "gpg.format=ssh", "-c", f"user.signingKey={scratch}/key"]
    words = [f"--receive-pack=tee {scratch}/sent | git receive-pack", f"--signed={signed}"]
    refs = ["@:refs/heads/é/中", ":old", "@:moved", "@:refs/tags/v1"]
    with pytest.raises(subprocess.CalledProcessError):
        git(near, *signer, "push", *words, "-o", "a b", "-o", "c=d", str(far), *refs)
    sent = (scratch / "sent").read_bytes()
    assert b"shallow " in sent and (b"push-cert" in sent) == (signed == "yes")
    for step in (None, 1, 7):
        commands = read(sent, step)
        assert lines_of(commands) == (far / "seen").read_text().splitlines()
        assert commands.options == ("a b", "c=d") and sent[commands.size :].startswith(b"PACK")
    changes = {ref.name.rpartition("/")[2]: ref.change for ref in commands.refs}
    assert changes == {"中": "create", "old": "delete", "moved": "update", "v1": "create"}


REFUSER = """
import os, sys
from execbroker.network.git_push import Commands
line = b"0" * 40 + b" capabilities^{}\\0" + sys.argv[1].encode()
os.write(1, b"%04x%b0000" % (len(line) + 4, line))
commands = Commands()
while not commands.feed(os.read(0, 65536)):
    pass
sys.stdin.buffer.read()
sys.stdout.buffer.write(commands.refusal("push only to agent/*"))
"""


@pytest.mark.parametrize(
    ("offered", "count"),
    [
        ("report-status", 1),
        ("report-status-v2 side-band-64k", 1),
        ("report-status side-band-64k", 1500),
    ],
)
def test_git_shows_the_reason_beside_each_ref(scratch, offered, count):
    (scratch / "refuser.py").write_text(REFUSER)
    near = repository(scratch / "near")
    git(near, "branch", "-M", "main")
    head = git(near, "rev-parse", "@").stdout.strip()
    (near / ".git/packed-refs").write_text(
        "".join(f"{head} refs/heads/b{n}\n" for n in range(1, count))
    )
    refuser = f"--receive-pack={sys.executable} {scratch}/refuser.py '{offered}'"
    with pytest.raises(subprocess.CalledProcessError) as failure:
        git(near, "push", refuser, "--all", str(scratch))
    said = failure.value.stderr
    assert "! [remote rejected] main -> main (execbroker: push only to agent/*)\n" in said
    assert said.count("[remote rejected]") == count and "fatal" not in said


def test_a_reason_cannot_add_a_line_to_the_report():
    commands = read(packets(MAIN + b"\0report-status", b""))
    report = commands.refusal("no\n0017ok refs/heads/main\udcff" + "x" * 70_000)
    assert report.count(b"\n") == 2 and len(report) < 2000
    assert read(packets(MAIN, b"")).refusal("no") == packets(b"ERR execbroker: no")


def test_a_probe_and_a_push_with_nothing_to_do_have_no_refs():
    for data in (b"0000", packets(b"shallow " + ONE, b""), b"0000" + packets(MAIN, b"")):
        assert read(data).refs == ()


@pytest.mark.parametrize(
    "data",
    [
        *(b"0001", b"0002", b"0003", b"0004", b"fff1", b"+0ff", b"00 f", b"0x10", b"00FF", b"PACK"),
        packets(MAIN + b"\n" + MAIN),
        packets(MAIN + b"\0report-status\n" + MAIN),
        packets(MAIN, MAIN + b"\0object-format=sha256"),
        packets(MAIN, b"shallow " + ONE),
        packets(b"shallow " + ONE + b"\n" + MAIN),
        packets(MAIN + b"\0object-format=sha256"),
        packets(MAIN + b"\0object-format=sha1 object-format=sha256"),
        packets(b"%b %b refs/heads/a" % (b"0" * 64, b"1" * 64)),
        packets(MAIN.replace(b"1", b"A")),
        packets(MAIN.replace(b" ", b"\t")),
        packets(MAIN + b"\0push-options=x", b"", b"a\nb"),
        packets(MAIN + b"\0push-options", b"", b"\xff"),
        packets(b"command=push"),
        packets(MAIN, *HEAD),
        packets(*HEAD, *SIGNATURE),
        packets(*HEAD[:3], b"nonce a\n\n" + MAIN + b"\n"),
        packets(*HEAD, MAIN, b"-more\n"),
        packets(*HEAD, MAIN + b"\n", b""),
        packets(*HEAD, MAIN + b"\n", SIGNATURE[0], MAIN + b"\n"),
        packets(*HEAD, MAIN + b"\n", *SIGNATURE, MAIN + b"\n"),
        packets(*HEAD, MAIN + b"\n", *SIGNATURE, b"push-cert-end\n", MAIN),
        *(packets(MAIN + end) for end in (b"\xff", b"\xc2\xa0x", b"\xe2\x80\x8c", b"\r\n", b" x")),
        packets(MAIN.replace(b"refs/heads/main", b"HEAD")),
    ],
    ids=lambda data: repr(data[-24:]),
)
def test_what_a_server_might_read_otherwise_is_refused_for_good(data):
    commands = Commands()
    for each in (data, b"0000"):
        with pytest.raises(BadPush) as failure:
            commands.feed(each)
        assert str(failure.value).isprintable()


def test_each_limit_is_named_as_soon_as_it_is_passed():
    most = packets(*(MAIN + b"%d" % number for number in range(MOST_REFS)))
    assert len(read(most + b"0000").refs) == MOST_REFS
    shallow = packets(b"shallow " + ONE)
    for data, limit in (
        (most + packets(MAIN), "5,000 refs"),
        (packets(MAIN + b"x" * LONGEST_REF), "1,024 bytes"),
        (shallow * (MOST_BYTES // len(shallow)) + b"0100", "1,048,576 bytes"),
    ):
        with pytest.raises(BadPush, match=limit):
            read(data)


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*"a/.@{-é ~^:?*[\\\x7f\t", ".lock", "a/"]), max_size=4))
def test_a_name_is_valid_just_if_git_says_so(parts):
    name = "refs/heads/" + "".join(parts)
    accepted = False
    with suppress(BadPush):
        accepted = bool(read(packets(b"%b %b %b" % (NONE, ONE, name.encode()), b"")))
    assert accepted == (not subprocess.run(["git", "check-ref-format", name]).returncode)


DELETE = b"%b %b refs/heads/" % (ONE, NONE)  # These need no pack.
PUSHES = [
    [DELETE + b"a\0 report-status", DELETE + b"b\n", b""],
    [DELETE + b"a\0report-status push-options", b"", DELETE + b"option", b""],
    [*HEAD, DELETE + b"a\n", DELETE + b"b\n", *SIGNATURE, b"push-cert-end\n", b""],
]
PIECES = [*(line for push in PUSHES for line in push), b"\0", b"shallow ", DELETE + b"hidden\n"]


@st.composite
def edited_pushes(draw):
    lines = list(draw(st.sampled_from(PUSHES)))
    for _ in range(draw(st.integers(0, 3))):
        at, piece = draw(st.integers(0, len(lines) - 1)), draw(st.sampled_from(PIECES))
        line, cut = lines[at], draw(st.integers(0, 100))
        edits = [[piece, line], [piece], [line + piece], [line[:cut], line[cut:]], [line[:-1]]]
        lines[at : at + 1] = draw(st.sampled_from(edits))
    return packets(*lines, b"", DELETE + b"after", b"")


def test_git_finds_no_other_ref_in_a_push_that_is_accepted(scratch):
    far, compared = server(scratch / "far"), set()

    @settings(max_examples=300)
    @given(edited_pushes())
    def compare(data):
        try:
            commands = read(data)
        except BadPush:
            return
        if commands and data not in compared:
            (far / "seen").write_text("")
            subprocess.run(["git", "receive-pack", far], input=data, capture_output=True)
            assert (far / "seen").read_text().splitlines() == lines_of(commands)
            compared.add(data)

    compare()
    assert len(compared) > 20


@settings(max_examples=300)
@given(edited_pushes(), st.integers(0, 400), st.binary(max_size=3), st.integers(1, 50))
def test_damaged_bytes_give_one_result_however_they_arrive(data, at, damage, step):
    def result(step):
        try:
            commands = read(data[:at] + damage + data[at + len(damage) :], step)
        except BadPush as failure:
            return str(failure)
        return commands and (commands.refs, commands.options, commands.size)

    assert result(step) == result(None)
