"""What the user types for the command is no answer, and is not lost."""

import os
import termios
import tty
from contextlib import contextmanager

import anyio
import pytest

from execbroker.approval import prompt
from execbroker.cli.stdio.keys import Keys
from execbroker.question import Answer

QUESTION = prompt.Prompt("1", "Command: push", ("once",), None)


@pytest.mark.parametrize("step", [1, 999])
@pytest.mark.parametrize(
    ("typed", "written"),
    [
        (b"no wait", 7),
        (b"go\r", 0),
        (b"go\x03", 0),
        ("é語\x7f".encode(), 1),
        (b"go\r\x1b[A\x1b[I\x1b[<35;1;2M\x1b[?62;4c", 0),
        (b"\x1b[200~one\r\x1b[201~", 1),
        (b"\x1b[97u\x1b[97;1:3u\x1b[97:65;2u", 2),
        (b"go\x1b[13u\x1b[13;1:3u\x1b[57441;2u", 0),
        (b"go\x1b[13;2u", 3),
    ],
)
def test_an_unfinished_line_is_known(typed, written, step):
    keys = Keys()
    for start in range(0, len(typed), step):
        keys.follow(typed[start : start + step])
    assert keys.written == written


class Typist:
    def __init__(self, mid_line):
        self.mid_line, self.got, self.keys = mid_line, b"", Keys()

    def is_writing(self, within):
        return self.mid_line

    def hand_over(self, typed):
        self.got += typed
        self.keys.follow(typed)
        return bool(self.keys.count)


@pytest.fixture
def ask(monkeypatch):
    """Ask on a pty. `early` is typed as the question appears, and each line when it is due."""
    master, slave = os.openpty()
    os.set_blocking(slave, False)

    @contextmanager
    def terminal():
        yield slave

    async def converse(typist, lines):
        async def person():
            seen = b""
            for count, line in enumerate(lines):
                while seen.count(b"then Enter: ") <= count:
                    await anyio.wait_readable(master)
                    seen += os.read(master, 4096)
                os.write(master, line)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(person)
            return await prompt.ask(QUESTION, typist=typist)

    def ask(typist, *lines, early=b""):
        tty.setraw(slave, termios.TCSANOW)
        os.write(master, early)
        monkeypatch.setattr(prompt, "_SETTLE", 0.01 if lines else 60)
        return anyio.run(converse, typist, lines)

    monkeypatch.setattr(prompt, "open_terminal", terminal)
    monkeypatch.setattr(prompt, "_SETTLE_MID_LINE", 0.01)
    monkeypatch.setattr(prompt._Keyboard, "stale_until", 0)
    yield ask
    os.close(master)
    os.close(slave)


def test_a_question_steps_back_from_a_key_that_comes_as_it_appears(ask):
    typist = Typist(mid_line=False)
    assert ask(typist, early=b"y") is prompt.INTERRUPTED
    assert typist.got == b"y"


def test_the_rest_of_a_sentence_goes_to_the_command(ask):
    typist = Typist(mid_line=True)
    assert ask(typist, b" no wait, do not\n", b"n later\n") == Answer("deny", "later")
    assert typist.got == b" no wait, do not"


def test_with_no_line_begun_nothing_typed_at_a_question_goes_to_the_command(ask):
    typist = Typist(mid_line=False)
    assert ask(typist, b"yy\n", b"no not now\n") == Answer("deny", "not now")
    assert typist.got == b""
