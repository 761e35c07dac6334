"""Leaving a whole agent running in the background, in a tmux of its own.

An agent's own background service cannot do this. Inside, it would end with the sandbox. Outside,
it would start the agent with no sandbox. In tmux, questions have a terminal too.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from ..base import locations, outside
from ..base.text import printable, say
from ..errors import BrokerError


def start_in_background(name: str, arguments: Sequence[str], writable: Sequence[str]) -> int:
    """`arguments` are those of `execbroker`, and `writable` is what its sandbox will write."""
    path = outside.search_path([*writable, str(locations.cache_dir()), "/tmp", "/var/tmp"])
    if (tmux := shutil.which("tmux", path=path)) is None:
        raise BrokerError(f"{name} can run in the background only in tmux: install that")
    server = f"execbroker-{os.urandom(4).hex()}"  # A server of its own has this environment.
    command = [sys.executable, "-P", "-m", "execbroker", *arguments]
    words = [f"{word[:-1]}\\;" if word.endswith(";") else word for word in command]
    keep_errors = ["set-option", "-gw", "remain-on-exit", "failed", ";"]
    done = subprocess.run(
        [tmux, "-f", os.devnull, "-L", server, *keep_errors, "new-session", "-d", *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode:
        raise BrokerError(f"tmux could not start {name}: {printable(os.fsdecode(done.stderr))}")
    say(f"{name} runs in the background: `execbroker status` lists it, and this opens it:")
    print(f"tmux -L {server} attach")
    return 0
