"""In a large job the keeper guesses which threads have stopped. It must still miss none."""

from support import PYTHON, execbroker, records

CROWD = """
import os, threading
from concurrent.futures import ThreadPoolExecutor

def child(status):
    pid = os.posix_spawn("/bin/sh", ["sh", "-c", f"exit {status}"], {})
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

threading.stack_size(1 << 18)
for _ in range(300):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
with ThreadPoolExecutor(16) as pool:
    assert list(pool.map(child, range(64))) == list(range(64))
os._exit(99)
"""


def test_every_exec_and_exit_is_seen_among_hundreds_of_idle_threads(workspace, logs):
    log = logs / "log.jsonl"
    options = "--gate", "trace", "--audit", log
    done = execbroker("run", *options, "--", PYTHON, "-c", CROWD, cwd=workspace)
    assert done.returncode == 99, done.stderr
    statuses = [record["status"] for record in records(log) if record["event"] == "exit"]
    assert sorted(statuses) == [*range(64), 99]
