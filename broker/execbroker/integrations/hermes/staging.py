"""Getting the files and the socket of `execute_code` into the sandbox.

Hermes writes them by path. In a folder that the sandbox can write, a background job could swap in
a symlink and have any file overwritten. So they go in one that it can only read and connect to.
"""

from __future__ import annotations

import os
import shlex
import tempfile
from contextlib import ExitStack


class Staging:
    """Stands in for the `tempfile` module during one call. `stack` removes what it makes."""

    def __init__(self, folder: str, stack: ExitStack) -> None:
        self._folder = folder
        self._stack = stack

    def gettempdir(self) -> str:
        return self._folder

    def mkdtemp(self, prefix: str | None = None) -> str:
        made = tempfile.TemporaryDirectory(prefix=prefix, dir=self._folder)
        return self._stack.enter_context(made)

    def launcher(self, shell: str, python: str) -> str:
        """A program that Hermes can start in place of `python`."""
        # Hermes' strict mode starts a script in its own folder, and expects to write there.
        inside = 'if [[ . -ef ${2%/*} ]]; then cd "$TMPDIR" || exit 126; fi; '
        # An isolated chat does not see Hermes' own Python.
        inside += '[[ -x $1 ]] || set -- python3 "${@:2}"; exec "$@"'
        path = f"{self.mkdtemp()}/python"
        command = shlex.join([shell, "-c", inside, "bash", python])
        with open(path, "x") as file:
            file.write(f'#!/bin/sh\nexec {command} "$@"\n')
        os.chmod(path, 0o700)
        return path
