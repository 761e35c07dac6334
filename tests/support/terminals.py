"""An interactive bash in a real pty."""

import os
import select
import subprocess
import sys
import termios
import time
from contextlib import suppress

import pytest

CONTROLLING = "import os,sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"


class Screen:
    def __init__(self, argv, cwd):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (30, 100))
        self.modes = termios.tcgetattr(self.slave)
        self.seen = b""
        self.process = subprocess.Popen(
            [sys.executable, "-Sc", CONTROLLING, *argv],
            stdin=self.slave,
            cwd=cwd,
            env={**os.environ, "PS1": "outer> ", "TERM": "dumb"},
        )

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        """Returns what came before `text`."""
        deadline = time.monotonic() + 15
        while text.encode() not in self.seen:
            assert time.monotonic() < deadline, f"no {text!r} in {self.seen[-2000:]!r}"
            if select.select([self.master], [], [], 0.1)[0]:
                self.seen += os.read(self.master, 65536)
        before, _, self.seen = self.seen.partition(text.encode())
        return before

    def restored(self):
        return termios.tcgetattr(self.slave) == self.modes

    def close(self):
        os.close(self.slave)
        os.close(self.master)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start(workspace, outside):
    """`outside` comes first, since it changes PATH."""
    screens = []

    def start(*argv):
        screens.append(Screen(argv, workspace))
        return screens[-1]

    yield start
    for screen in screens:
        screen.close()


@pytest.fixture
def shell(start):
    screen = start("bash", "--norc", "--noediting", "-ib")
    screen.expect("outer> ")
    return screen
