"""Reading a text file that the user wrote, with errors that name the file and the cause."""

from __future__ import annotations

import codecs
import os
import select
import stat

from ..errors import BrokerError
from .text import printable

_WRITER_WAIT_MS = 1000


def cite(name: str, problem: str, line: int | None = None, text: str = "") -> str:
    """Format `name:line: problem`, followed by that line of `text` if there is one."""
    if line is None:
        return printable(f"{name}: {problem}")
    message = printable(f"{name}:{line}: {problem}")
    source = "".join(text.split("\n")[line - 1 : line]).strip()
    return f"{message}\n    {printable(source[:200])}" if source else message


def plain(text: str) -> str:
    """The text with no byte-order mark, and with a line feed at each line's end."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read(path: str, *, kind: str, limit: int, error: type[BrokerError]) -> str:
    """Return a UTF-8 file of at most `limit` bytes. `kind`, such as "rules", is for messages."""
    try:
        data = _read_bytes(path, limit + 1)
    except IsADirectoryError:
        raise error(cite(path, f"this is a folder; name a {kind} file in the directory")) from None
    except OSError as cause:
        raise error(cite(path, f"cannot read the {kind} file: {cause.strerror}")) from None
    if data is None:
        problem = f"this is a FIFO with no writer; start its writer first, or name a {kind} file"
        raise error(cite(path, problem))
    if len(data) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise error(cite(path, f"a {kind} file may hold at most {size}"))
    try:
        return data.decode()
    except UnicodeDecodeError as cause:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            problem = "the file is UTF-16; save it as UTF-8"
        else:
            problem = f"byte 0x{data[cause.start]:02x} is not UTF-8; save the file as UTF-8"
        raise error(cite(path, problem, data.count(b"\n", 0, cause.start) + 1)) from None


def _read_bytes(path: str, size: int) -> bytes | None:
    """Return up to `size` bytes, or None for a FIFO that no writer opens."""
    # Without O_NONBLOCK, opening a FIFO waits for a writer for ever.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        if not stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
            return file.read(size)
        poll = select.poll()
        poll.register(file, select.POLLIN)
        poll.poll(_WRITER_WAIT_MS)
        # The read waits for a slow writer, and returns nothing at once if there is no writer.
        data = file.read(size)
        # Linux reports a hang-up only after a writer has left, so an empty output is told apart.
        return data if data or poll.poll(0) else None
