"""A command in a tmux of its own, whose screen can be read."""

import shlex
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from support import require


class Window:
    def __init__(self, socket, env):
        self._command = ["tmux", "-u", "-f", "/dev/null", "-S", socket]
        self._env = env

    def tmux(self, *arguments):
        command = [*self._command, *map(str, arguments)]
        return subprocess.run(
            command, env=self._env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def text(self):
        """What is on the screen, with wrapped lines joined."""
        return self.tmux("capture-pane", "-p", "-J")

    def state(self, *names):
        """The values of these tmux formats."""
        values = self.tmux("display-message", "-p", " ".join(f"#{{{name}}}" for name in names))
        return dict(zip(names, values.split(), strict=True))

    def expect(self, *texts):
        """Wait until the screen shows them all, and return it."""
        deadline = time.monotonic() + 180
        while not all(map((screen := self.text()).__contains__, texts)):
            assert time.monotonic() < deadline, f"{texts} are not all in:\n{screen}"
            time.sleep(0.2)
        return screen

    def enter(self, line):
        self.tmux("send-keys", "-l", line)
        self.expect(line)
        time.sleep(0.5)  # An agent takes an Enter that comes at once for part of a paste.
        self.tmux("send-keys", "Enter")


@contextmanager
def window(command, agent, columns=120, rows=40):
    """Use this in the body of an @isolated test."""
    require(shutil.which("tmux"), "`make interop-agents` installs tmux")
    assert len(Path("/proc/self/net/route").read_text().splitlines()) <= 1, "not isolated"
    opened = Window(agent.home / "tmux", agent.env)
    line = f"{shlex.join(map(str, command))}; echo exited with $?; read"
    opened.tmux("new-session", "-d", "-x", columns, "-y", rows, "-c", agent.workspace, line)
    try:
        yield opened
    finally:
        opened.tmux("kill-server")
