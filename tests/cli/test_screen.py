"""What is undone on the terminal for a question, and what is put back."""

import pytest

from execbroker.cli.stdio.screen import Screen

DRAWN = (
    "\x1b[?1049h\x1b[?1002;1006;2004h\x1b[?1004h\x1b[?1004l\x1b[?25l\x1b[>4;2m\x1b[2;9r語".encode()
)


@pytest.mark.parametrize("cut", range(0, len(DRAWN), 3))
def test_modes_are_followed_wherever_a_read_ends(cut):
    screen = Screen()
    screen.follow(DRAWN[:cut])
    screen.follow(DRAWN[cut:])
    assert screen.suspend(False).endswith(b"\x1b[?1002l\x1b[?2004l\x1b[>4;0m")
    assert b"1049" not in screen.suspend(True) + screen.resume(True)
    assert screen.resume(False) == (
        b"\x1b7\x1b[2;9r\x1b8\x1b[?1002h\x1b[?2004h\x1b[?1004l\x1b[?25l\x1b[>4;2m"
    )


@pytest.mark.parametrize("rest", [b"\x1b", b"\x1b[38;5", b"\x1b]0;a title", "語".encode()[:2]])
def test_a_sequence_that_a_question_interrupts_is_begun_again(rest):
    screen = Screen()
    screen.follow(b"text\x1b[1m" + rest)
    assert screen.resume(False) == rest


def test_the_main_screen_is_kept_behind_the_alternate_one():
    screen = Screen()
    screen.follow(DRAWN + b"\x1bc")
    assert b"\x1b[?1049h" in screen.suspend(True)
    assert screen.resume(True) == b"\x1b[?1049l"
