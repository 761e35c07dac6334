"""A client of the shell gate that behaves badly: `client.py MANNER FOLDER`.

It prints a line once it is at its worst, and keeps that up until its stdin closes.
"""

import errno
import os
import select
import shutil
import socket
import struct
import sys
import time
from contextlib import suppress

from execbroker.wire import protocol
from execbroker.wire.protocol import Kind, encode

gate = socket.socket(fileno=int(os.environ["ESCALATE_SOCKET"]))
manner, folder = sys.argv[1:]


def send(sock, data, fds):
    while True:
        try:
            return socket.send_fds(sock, [data], fds)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:  # the broker has yet to take the earlier ones
                raise
            time.sleep(0.01)


def connect(data=b"", fds=()):
    ours, theirs = socket.socketpair()
    with theirs:
        send(gate, bytes([protocol.VERSION]), [theirs.fileno()])
    with suppress(ConnectionError):
        ours.sendall(data[send(ours, data[:64], fds) :])
    return ours


def request(*argv):
    path = shutil.which(argv[0])
    return encode(Kind.EXEC, (1, 0, 0), [path, os.path.realpath(path), os.getcwd(), "", *argv])


def header(fds, text):
    return struct.pack("=BBHII", protocol.VERSION, Kind.EXEC, fds, 0, text)


def flood():
    for _ in range(200):
        gate.send(b"noise")
        connect(b"noise" * 10).close()
        connect(request("true")).close()


def stall():
    large = header(0, protocol.MAX_TEXT) + bytes(protocol.MAX_TEXT - 1)
    lines = [connect(large) for _ in range(40)]
    for _ in range(10):
        lines.append(connect(header(100, 9), [2] * 100))
    return lines + [connect() for _ in range(900)]


def never_read():
    return [connect(request("tee", f"{folder}/mark-unread-{number}")) for number in range(600)]


held = {"flood": flood, "stall": stall, "never-read": never_read}[manner]()
print(flush=True)
while manner == "flood" and not select.select([0], [], [], 0)[0]:
    flood()
sys.stdin.read()
