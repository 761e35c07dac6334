"""Speaking the protocol by hand."""

import os
import shutil
import socket
import struct
from contextlib import suppress

import anyio

from execbroker.wire import protocol
from execbroker.wire.protocol import Decoder, Kind, encode

HELLO = bytes([protocol.VERSION])


def exec_frame(*argv, cwd="/", fd_count=0):
    path = shutil.which(argv[0])
    strings = [path, os.path.realpath(path), str(cwd), "", *argv]
    return encode(Kind.EXEC, (1, 0, 0), strings, fd_count)


def header(version=protocol.VERSION, kind=Kind.EXEC, fds=0, numbers=0, text=0):
    return struct.pack("=BBHII", version, kind, fds, numbers, text)


def connect(gate):
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(gate, [HELLO], [theirs.fileno()])
    return ours


async def replies(line, count=None):
    """The kinds that the broker sends: `count` of them, or all until it hangs up."""
    decoder, kinds = Decoder(), []
    with anyio.fail_after(20), suppress(ConnectionResetError):
        while len(kinds) != count:
            await anyio.wait_readable(line)
            if not (data := line.recv(65536)):
                break
            decoder.feed(data)
            kinds += [frame.kind for frame in iter(decoder.next, None)]
    return kinds
