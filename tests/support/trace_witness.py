"""An independent witness of execs, on python-ptrace: trace_witness.py OUTPUT COMMAND..."""

import json
import os
import signal
import sys
from pathlib import Path

from ptrace.binding import ptrace_cont, ptrace_setoptions
from ptrace.binding.func import (
    PTRACE_EVENT_EXEC,
    PTRACE_O_TRACECLONE,
    PTRACE_O_TRACEEXEC,
    PTRACE_O_TRACEFORK,
    PTRACE_O_TRACEVFORK,
)
from ptrace.debugger.child import createChild

ALL_CHILDREN = 0x40000000  # __WALL


def watch(command):
    pid = createChild(command, no_stdout=False)
    os.waitpid(pid, 0)
    ptrace_setoptions(
        pid, PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK
    )
    status = PTRACE_EVENT_EXEC << 16 | signal.SIGTRAP << 8 | 0x7F
    while True:
        if os.WIFSTOPPED(status):
            if status >> 16 == PTRACE_EVENT_EXEC:
                words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]
                yield os.readlink(f"/proc/{pid}/exe"), words
            number = os.WSTOPSIG(status)
            ptrace_cont(pid, 0 if number in (signal.SIGTRAP, signal.SIGSTOP) else number)
        try:
            pid, status = os.waitpid(-1, ALL_CHILDREN)
        except ChildProcessError:
            return


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(list(watch(sys.argv[2:]))))
