"""The wire format, as csrc/common/frame.h gives it. No I/O.

Invariants: a length is checked before its bytes are kept; a frame is whole or an error; every
descriptor fed to a `Decoder` ends up in exactly one frame or stays in `Decoder.fds`.
A `ProtocolError` is the peer's fault, a `ValueError` the caller's.
"""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Sequence
from enum import IntEnum, IntFlag, StrEnum
from functools import cache
from typing import NamedTuple

VERSION = 1
MAX_FDS = 250
MAX_NUMBERS = 1024
MAX_TEXT = 8 * 1024 * 1024

LIMIT_COUNT = 16
ATTRIBUTE_COUNT = 4 + 2 * LIMIT_COUNT
LAST_SIGNAL = 64
CHANGE_NUMBERS = 18  # A CHANGE frame has this many for each of its changes.
FILE_ACTIONS = 12

_HEADER = struct.Struct("=BBHII")  # version, kind, descriptors, numbers, bytes of text


_CODEC = (sys.getfilesystemencoding(), sys.getfilesystemencodeerrors())


@cache
def _numbers(count: int) -> struct.Struct:
    return struct.Struct(f"={count}q")


class ProtocolError(Exception):
    """The peer broke the protocol."""


class Kind(IntEnum):
    EXEC = 1
    RUN = 2
    DENY = 3
    ESCALATE = 4
    CONTEXT = 5
    SIGNAL = 6
    STOPPED = 7
    EXITED = 8
    NOTICE = 9
    READY = 10
    JOB = 11
    SPAWN = 12
    FAILED = 13
    SURVIVORS = 14
    TERMINAL = 15
    PTY = 16
    FOREGROUND = 17
    DIVERT = 18
    CALL = 19
    ENDED = 20
    FORGET = 21
    DEBUG = 22
    HALTED = 23
    TROUBLE = 24
    REPLY = 25
    ABANDONED = 26
    CONNECT = 27
    PORT = 28
    SOCKET = 29
    WATCH = 30
    FILE = 31
    CHANGE = 32
    WRITERS = 33
    LIMITS = 34
    USAGE = 35
    SPOOL = 36
    LINKS = 37
    IDS = 38
    PIDS = 39


class Step(IntEnum):
    """The step of a launch that failed, as a FAILED frame reports it."""

    SETUP = 0
    DIRECTORY = 1
    EXEC = 2
    TRACE = 3


class Trouble(IntEnum):
    """What a TROUBLE frame reports."""

    DEBUGGER = 0
    UNREADABLE = 1
    NO_WRAPPER = 2
    STRANGER = 3


class Ids(IntEnum):
    """What an IDS frame is about."""

    OWNER = 0
    GROUPS = 1
    NAMESPACE = 2
    ACL = 3


class Pids(IntEnum):
    """What a PIDS frame is about, and its two numbers."""

    PROCESS = 0  # the pid and the signal
    LOCK = 1  # the pid that it names, and the time of its last change
    POSTGRES = 2


class PortStep(IntEnum):
    """What a PORT frame is about."""

    BIND = 0
    LISTEN = 1
    UNBOUND = 2  # The `bind` of an exposed port has failed.


PORT_LIST_SECONDS = 0.1
"""How long a keeper asks only about the ports that the reply to a `bind` has listed."""


class Lent(IntEnum):
    """What a SOCKET frame asks a root keeper to open, in its own network."""

    UDP = 0
    TCP = 1
    TCP6 = 2
    ROUTES = 3
    TABLE = 4
    TABLE6 = 5


class Calls(IntFlag):
    """The groups of system calls, besides exec, that a traced job can stop at."""

    NONE = 0
    CONNECT = 1
    PEER = 2
    LISTEN = 4
    FILES = 8
    SANDBOX = 32
    MADE = 128
    """The keeper makes those of FILES itself, if the kernel gives it a seccomp listener."""


class Watch(StrEnum):
    """The letter that begins a string of a WATCH frame, and what follows it."""

    GUARDED = "g"  # a folder in which changes to what may be protected are held
    NAME = "n"  # such as /.envrc: this may be protected, with all below it
    HARMLESS = "a"  # such as /.claude/rules: the name that this begins with does not count here
    PARENT = "l"  # such as /.github: a link or a folder that takes this name may be protected
    EXEMPT = "x"  # such as /node_modules: no name below this counts
    PATH = "p"  # a whole path that may be protected, with all below it
    MATCH = "m"  # a glob for such paths, in which * takes slashes too
    GIT_FREE = "f"  # a glob for what may change freely in a git folder, with all below it
    GIT_SIGN = "i"  # such as /objects: a name that can turn its folder into a git folder
    WAY = "w"  # such a glob for the folders above those, whose place a link or a folder may take
    REPORTED = "r"  # a folder in which every change is reported
    QUIET = "q"  # a folder in which nothing else is reported
    SAVED = "s"  # a folder in which changes are captured for undo
    SKIPPED = "k"  # such as /node_modules: changes there are only counted
    HOME = "o"  # a folder in which refused changes are held, since tools make their own there
    HIDDEN = "h"  # a path whose contents must not be written to the spool
    HIDDEN_MATCH = "H"  # a glob for such paths


class Outcome(IntEnum):
    """What a held file change comes to, as the third number of a REPLY."""

    GO_ON = 0
    DONE = 1
    REDIRECT = 2
    EXIT_FAILING = 3


Watched = tuple[Watch, str]

SPAWN_PINNED = 1
SPAWN_TRACED = 2
SPAWN_JUDGED = 4
SPAWN_CALLS_SHIFT = 8

_KINDS = {kind.value: kind for kind in Kind}


class Frame(NamedTuple):
    kind: Kind
    numbers: tuple[int, ...]
    strings: list[str]
    fds: list[int]


# How many numbers and descriptors the broker expects in each kind of frame that has a fixed shape.
_FIXED = {
    Kind.SIGNAL: (2, 0),
    Kind.STOPPED: (2, 0),
    Kind.EXITED: (2, 0),
    Kind.READY: (0, 0),
    Kind.FAILED: (2, 0),
    Kind.SURVIVORS: (1, 0),
    Kind.TERMINAL: (1, 0),
    Kind.PTY: (0, 2),
    Kind.FOREGROUND: (0, 0),
    Kind.CALL: (1, 1),
    Kind.ENDED: (5, 0),
    Kind.FORGET: (1, 0),
    Kind.DEBUG: (1, 1),
    Kind.HALTED: (1, 0),
    Kind.TROUBLE: (3, 0),
    Kind.ABANDONED: (1, 0),
    Kind.USAGE: (2, 0),
}


def well_formed(frame: Frame) -> bool:
    """Whether a frame for the broker has the fields that its kind calls for."""
    kind, numbers, strings, fds = frame
    if kind is Kind.EXEC:
        return len(numbers) == 3 and 0 <= numbers[2] <= len(strings) - 5 and not fds
    if kind is Kind.FILE:
        shaped = len(numbers) == 11 and len(strings) == 2 and not fds
        return (
            shaped and 0 <= numbers[3] < FILE_ACTIONS and all(0 <= n < 2**32 for n in numbers[4:])
        )
    if kind is Kind.CHANGE:
        count, rest = divmod(len(numbers) - 3, CHANGE_NUMBERS)
        shaped = count > 0 and not rest and len(strings) == 2 * count and not fds
        actions = numbers[4::CHANGE_NUMBERS]
        return shaped and min(actions) >= 0 and max(actions) < FILE_ACTIONS
    if kind is Kind.LINKS:
        return len(numbers) == 3 and len(strings) == (1 if numbers[0] else 2) and not fds
    if kind is Kind.IDS:
        shaped = len(numbers) == 6 and len(strings) == 1 and 0 <= numbers[3] < len(Ids)
        in_range = all(-1 <= number < 2**32 - 1 for number in numbers[4:])
        return shaped and in_range and bool(fds) == (numbers[3] == Ids.OWNER)
    if kind is Kind.PIDS:
        shaped = len(numbers) == 6 and len(strings) == 1 and 0 <= numbers[3] < len(Pids)
        return shaped and len(fds) == 2 * (numbers[3] == Pids.POSTGRES)
    if kind is Kind.PORT:
        shaped = len(numbers) == 7 and 0 <= numbers[3] < len(PortStep) and 0 < numbers[4] < 65536
        asks = shaped and numbers[3] != PortStep.UNBOUND
        return shaped and len(strings) == asks and len(fds) <= asks
    if kind is Kind.WRITERS:
        return len(numbers) >= 5 and not strings and not fds
    if kind is Kind.CONNECT:
        return len(numbers) == 6 and 0 < numbers[3] < 65536 and len(strings) == 1 and not fds
    if kind is Kind.SOCKET:
        return len(numbers) == 1 and len(fds) == (numbers[0] == 0) and not strings
    if kind is Kind.CONTEXT:
        targets = numbers[ATTRIBUTE_COUNT:]
        return (
            len(numbers) >= ATTRIBUTE_COUNT
            and len(set(targets)) == len(targets) == len(fds) - 1
            and all(0 <= target < 2**31 for target in targets)
        )
    return not strings and _FIXED.get(kind) == (len(numbers), len(fds))


def encode(
    kind: Kind, numbers: Sequence[int] = (), strings: Sequence[str] = (), fd_count: int = 0
) -> bytes:
    text = os.fsencode("\0".join(strings)) + b"\0" if strings else b""
    if text.count(0) != len(strings):
        raise ValueError("an argument or variable holds a NUL byte")
    if len(text) > MAX_TEXT:
        raise ValueError(f"the arguments and variables are over {MAX_TEXT} bytes")
    if fd_count > MAX_FDS:
        raise ValueError(f"there are over {MAX_FDS} descriptors")
    if len(numbers) > MAX_NUMBERS:
        raise ValueError(f"there are over {MAX_NUMBERS} numbers")
    header = _HEADER.pack(VERSION, kind, fd_count, len(numbers), len(text))
    return header + _numbers(len(numbers)).pack(*numbers) + text


class Decoder:
    """Turns what a stream socket delivers into frames."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.fds: list[int] = []

    def feed(self, data: bytes, fds: Sequence[int] = ()) -> None:
        self._buffer += data
        self.fds += fds

    @property
    def size(self) -> int:
        """The bytes that are in no frame yet."""
        return len(self._buffer)

    def end(self) -> None:
        """Check that no partial frame is left. Call this at the end of the stream, after `next`."""
        if self._buffer:
            raise ProtocolError("a truncated frame")

    def next(self) -> Frame | None:
        """The next whole frame, or None until more is fed."""
        buffer = self._buffer
        if len(buffer) < _HEADER.size:
            if self.fds and (not buffer or len(self.fds) > MAX_FDS):
                raise ProtocolError("the wrong number of descriptors")
            return None
        version, code, fd_count, count, text_size = _HEADER.unpack_from(buffer)
        if version != VERSION:
            raise ProtocolError("another version of the protocol")
        if (kind := _KINDS.get(code)) is None:
            raise ProtocolError("a malformed frame")
        if fd_count > MAX_FDS or count > MAX_NUMBERS or text_size > MAX_TEXT:
            raise ProtocolError("an oversized frame")
        text_at = _HEADER.size + 8 * count
        size = text_at + text_size
        # Descriptors travel with a frame's first byte, so a surplus must be a later frame's.
        if len(self.fds) < fd_count or (len(self.fds) > fd_count and len(buffer) <= size):
            raise ProtocolError("the wrong number of descriptors")
        if len(buffer) < size:
            return None
        if text_size and buffer[size - 1]:
            raise ProtocolError("a malformed frame")
        numbers = _numbers(count).unpack_from(buffer, _HEADER.size)
        strings = buffer[text_at : size - 1].decode(*_CODEC).split("\0") if text_size else []
        fds = self.fds[:fd_count]
        del buffer[:size], self.fds[:fd_count]
        return Frame(kind, numbers, strings, fds)
