"""The start of a git push, which names its refs, and the report that refuses one. No I/O.

The grammar is that of gitprotocol-pack(5). Servers differ in what else they take, so only what
git's clients send is accepted: no server may find a ref in these bytes that we did not.
"""

from __future__ import annotations

import re
from collections.abc import Generator
from typing import Literal

from ..base.text import printable
from ..traffic import RefUpdate

MOST_REFS = 5000
MOST_BYTES = 1024 * 1024  # This bounds all that comes before the pack.
LONGEST_REF = 1024  # bytes

_LONGEST_PACKET = 65520
_LONGEST_REASON = 1000
_FLUSH = b"0000"
_REPORT_BAND, _ERROR_BAND = b"\1", b"\3"
_ID_LENGTHS = {b"sha1": 40, b"sha256": 64}

_LENGTH = re.compile(rb"[0-9a-f]{4}")
_SHALLOW = re.compile(rb"shallow (?:[0-9a-f]{40}|[0-9a-f]{64})\n?")
_COMMAND = re.compile(rb"([0-9a-f]+) ([0-9a-f]+) (.+)", re.DOTALL)
_CAPABILITIES = re.compile(rb"[ -~]*")
_NOT_IN_A_REF = re.compile(r"[ ~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(?:/|$)|[/.]$")
_CERTIFICATE_FIELD = re.compile(rb"(pusher|pushee|nonce|push-option) ([^\0\n]*)\n")
_SIGNATURE_START = re.compile(
    rb"-----BEGIN (PGP SIGNATURE|PGP MESSAGE|SSH SIGNATURE|SIGNED MESSAGE)-----\n"
)
_SIGNATURE_LINE = re.compile(rb"(?:[A-Za-z0-9+/=]*|[A-Z][A-Za-z]*: [^\0\n]*)\n")

_Reader = Generator[None, bytes, None]  # It is sent each packet's content, and b"" for a flush.


class BadPush(Exception):
    """The push is malformed, or past a limit. The message is for the user."""


class Commands:
    """Reads what a client sends to git-receive-pack, up to the pack."""

    def __init__(self) -> None:
        self.size = 0
        """How many of the bytes that were fed have been read. The pack starts there."""
        self._pending = bytearray()
        self._capabilities: set[bytes] = set()
        self._id_length = _ID_LENGTHS[b"sha1"]
        self._refs: list[RefUpdate] = []
        self._options: dict[str, None] = {}
        self._done = False
        self._failure: BadPush | None = None
        self._reader = self._read()
        next(self._reader)

    @property
    def refs(self) -> tuple[RefUpdate, ...]:
        """It is empty for a probe, and for a push that has nothing to do."""
        return tuple(self._refs)

    @property
    def options(self) -> tuple[str, ...]:
        """The values of `git push -o`. A forge may act on them, as by merging a branch."""
        return tuple(self._options)

    def feed(self, data: bytes) -> bool:
        """Take the next bytes, and say whether all refs and options are now known."""
        if self._failure is not None:
            raise self._failure
        if not self._done:
            self._pending += data
            try:
                while (packet := self._next_packet()) is not None:
                    self._reader.send(packet)
            except StopIteration:
                self._done = True
                self._pending.clear()
            except BadPush as failure:
                self._failure = failure
                raise
        return self._done

    def refusal(self, reason: str) -> bytes:
        """The server's whole answer, which makes git show `reason` beside each ref."""
        text = _signed(reason) + b"\n"
        has_bands = b"side-band-64k" in self._capabilities
        if not self._capabilities & {b"report-status", b"report-status-v2"}:
            return _packet(_ERROR_BAND + text) + _FLUSH if has_bands else error_line(reason)
        lines = [b"unpack ok\n", *(b"ng %b %b" % (ref.name.encode(), text) for ref in self._refs)]
        report = b"".join(map(_packet, lines)) + _FLUSH
        if not has_bands:
            return report
        step = _LONGEST_PACKET - len(_packet(_REPORT_BAND))
        parts = (report[start : start + step] for start in range(0, len(report), step))
        return b"".join(_packet(_REPORT_BAND + part) for part in parts) + _FLUSH

    def _next_packet(self) -> bytes | None:
        header = bytes(self._pending[:4])
        if len(header) < 4:
            return None
        length = int(header, 16) if _LENGTH.fullmatch(header) else -1
        if header == _FLUSH:
            length = 4
        elif not 4 < length <= _LONGEST_PACKET:
            raise _unexpected("the length of a line", header)
        if self.size + length > MOST_BYTES:
            raise BadPush(
                f"the push's list of refs is longer than {MOST_BYTES:,} bytes: push fewer at a time"
            )
        if len(self._pending) < length:
            return None
        packet = bytes(self._pending[4:length])
        del self._pending[:length]
        self.size += length
        return packet

    def _read(self) -> _Reader:
        line = yield
        while _SHALLOW.fullmatch(line):
            line = yield
        if not line:
            return
        first, _, capabilities = line.removesuffix(b"\n").partition(b"\0")
        self._set_capabilities(capabilities)
        if first == b"push-cert":
            yield from self._read_certificate()
        else:
            self._add_ref(first)
            while line := (yield):
                self._add_ref(line.removesuffix(b"\n"))
        if b"push-options" in self._capabilities:
            while line := (yield):
                self._add_option(line.removesuffix(b"\n"))

    def _read_certificate(self) -> _Reader:
        """A signed push has its refs in here. git joins the packets and splits them again at
        newlines, while other servers go by packets, so each packet must be one whole line."""
        _expect((yield), b"certificate version 0.1\n")
        while (line := (yield)) != b"\n":
            if not (field := _CERTIFICATE_FIELD.fullmatch(line)):
                raise _unexpected("a field of its certificate", line)
            if field[1] == b"push-option":
                self._add_option(field[2])
        line = yield
        while not (self._refs and (start := _SIGNATURE_START.fullmatch(line))):
            if not line.endswith(b"\n"):
                raise _unexpected("a whole line of its certificate", line)
            self._add_ref(line[:-1])
            line = yield
        while _SIGNATURE_LINE.fullmatch(line := (yield)):
            pass
        _expect(line, b"-----END %b-----\n" % start[1])
        _expect((yield), b"push-cert-end\n")
        _expect((yield), b"")

    def _set_capabilities(self, text: bytes) -> None:
        if not _CAPABILITIES.fullmatch(text):
            raise _unexpected("a list of capabilities", text)
        # git takes `name=anything` for `name`.
        pairs = [word.partition(b"=")[::2] for word in text.split()]
        self._capabilities = {name for name, _ in pairs}
        formats = [value for name, value in pairs if name == b"object-format"] or [b"sha1"]
        if len(formats) > 1 or formats[0] not in _ID_LENGTHS:
            raise _unexpected("one object format, sha1 or sha256,", b" ".join(formats))
        self._id_length = _ID_LENGTHS[formats[0]]

    def _add_ref(self, line: bytes) -> None:
        command = _COMMAND.fullmatch(line)
        if not command or not len(command[1]) == len(command[2]) == self._id_length:
            raise _unexpected("two object ids and a ref", line)
        if len(self._refs) == MOST_REFS:
            raise BadPush(f"the push has more than {MOST_REFS:,} refs: push fewer at a time")
        old, new = command[1].decode(), command[2].decode()
        self._refs.append(RefUpdate(_ref_name(command[3]), _change(old, new), old, new))

    def _add_option(self, option: bytes) -> None:
        if b"\0" in option or b"\n" in option:
            raise _unexpected("a push option", option)
        self._options[_text(option, "push option")] = None


def error_line(reason: str) -> bytes:
    """What a server sends in place of its list of refs, so that git shows `reason` and stops."""
    return _packet(b"ERR " + _signed(reason))


def _signed(reason: str) -> bytes:
    reason = printable(reason.removeprefix("execbroker: "))[:_LONGEST_REASON]
    return f"execbroker: {reason}".encode()


def _change(old: str, new: str) -> Literal["create", "update", "delete"]:
    if not new.strip("0"):
        return "delete"
    return "update" if old.strip("0") else "create"


def _ref_name(raw: bytes) -> str:
    """The rules of git-check-ref-format(1), and no character that cannot be seen. Some servers
    end a name at any Unicode space, and some file systems ignore the invisible characters."""
    if len(raw) > LONGEST_REF:
        raise BadPush(f"the name of the ref {_shown(raw)} is longer than {LONGEST_REF:,} bytes")
    name = _text(raw, "ref")
    if not name.startswith("refs/") or not name.isprintable() or _NOT_IN_A_REF.search(name):
        raise BadPush(f"the push names {_shown(raw)}, which is not a valid name for a ref")
    return name


def _text(raw: bytes, what: str) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise BadPush(f"the {what} {_shown(raw)} is not UTF-8") from None


def _expect(line: bytes, wanted: bytes) -> None:
    if line != wanted:
        raise _unexpected(_shown(wanted), line)


def _unexpected(wanted: str, found: bytes) -> BadPush:
    return BadPush(f"the push is malformed: where {wanted} belongs, it has {_shown(found)}")


def _shown(raw: bytes) -> str:
    if not raw:
        return "the end of the list"
    text = printable(raw[:200].decode(errors="surrogateescape"))
    return f"'{text}…'" if len(raw) > 200 else f"'{text}'"


def _packet(content: bytes) -> bytes:
    return b"%04x%b" % (len(content) + 4, content)
