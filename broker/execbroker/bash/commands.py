"""Running the programs that a build needs, silently unless they fail."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

from ..base.text import command_line, printable
from ..errors import BrokerError

_INSTALLERS = {
    "apt-get": "apt-get install",
    "dnf": "dnf install",
    "zypper": "zypper install",
    "pacman": "pacman -S",
    "apk": "apk add",
    "brew": "brew install",
}
_PACKAGES = {
    ("apt-get", "cc"): "gcc libc6-dev",
    ("apt-get", "dpkg-source"): "dpkg-dev",
    ("apk", "cc"): "gcc musl-dev",
}
# An enclosing make or git hook sets these variables, which would affect our own make and git.
_INHERITED = ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_LINES_SHOWN = 15
_ERRORS_SHOWN = 5
_ERROR = re.compile(r"\berror: |undefined reference|: \*\*\* ")


def need(*tools: str) -> None:
    """Raise an error that names every missing tool, and the command that installs them."""
    missing = [tool for tool in tools if not shutil.which(tool)]
    if not missing:
        return
    message = f"building bash needs {', '.join(missing)}"
    for manager, install in _INSTALLERS.items():
        if shutil.which(manager):
            sudo = "" if os.geteuid() == 0 or manager == "brew" else "sudo "
            packages = (_PACKAGES.get((manager, t), "gcc" if t == "cc" else t) for t in missing)
            raise BrokerError(f"{message}: run `{sudo}{install} {' '.join(packages)}`")
    raise BrokerError(f"{message}, not found on PATH")


def run(*argv: str | Path, cwd: Path) -> str:
    """Run a program to its end and return what it printed."""
    words = [str(word) for word in argv]
    env = {name: value for name, value in os.environ.items() if name not in _INHERITED}
    with subprocess.Popen(
        words,
        cwd=cwd,
        env=env | {"LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    ) as process:
        try:
            output = os.fsdecode(process.communicate()[0])
        except BaseException:
            # Kill the compilers too, or they would write into the folder as it is removed.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        tail = "".join(f"\n  {printable(line)}" for line in _telling(output.splitlines()))
        raise BrokerError(f"`{command_line(words)}` failed with status {process.returncode}{tail}")
    return output


def _telling(lines: list[str]) -> list[str]:
    """The last lines, after the first errors: a parallel make prints much more once a job fails."""
    errors = list(filter(_ERROR.search, lines[:-_LINES_SHOWN]))[:_ERRORS_SHOWN]
    return [*errors, *(["..."] if errors else []), *lines[-_LINES_SHOWN:]]
