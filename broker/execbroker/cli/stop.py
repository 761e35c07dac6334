"""`execbroker stop`: end a live session, and wait until it has gone."""

from __future__ import annotations

import argparse
import os
import signal
import time
from contextlib import suppress

from ..base import linux
from ..base.text import printable
from ..errors import BrokerError
from ..live import entry, sessions

_LONGEST = 60.0  # seconds for which a session that has agreed may take to end


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="a session from `execbroker status`, or its start")


def main(args: argparse.Namespace) -> int:
    live = sessions.find(args.id)
    began = time.monotonic()
    with entry.bell_of(live.place) as bell, sessions.sent(live, "stop", {}) as request:
        while bell is not None and (pid := bell.holder()) is not None:
            if error := (request.reply() or {}).get("error"):
                raise BrokerError(printable(error))
            waited = time.monotonic() - began
            if waited > _LONGEST or (waited > sessions.PATIENCE and request.withdraw()):
                state = "is still ending" if waited > _LONGEST else "does not answer"
                remedy = f": `kill -9 {pid}` ends its process and every command" if pid else ""
                raise BrokerError(f"session {live.session} {state}{remedy}")
            if pid and linux.is_stopped(pid):  # by Ctrl-Z; the shell's `kill %1` does the same
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
            time.sleep(sessions.POLL)
    print(f"stopped {live.session} in {printable(live.workspace)}")
    return 0
