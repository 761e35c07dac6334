"""Scripts that must behave as under plain bash, and the stub programs that they call.

A front end puts `install_stubs(folder)` first on PATH, in a folder that its sandbox cannot write,
runs `row.text(shell)` in an empty folder, and compares an `Outcome` with `plain(row, folder)`.
"""

import re
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from support import PYTHON, script

PLAIN_BASH = "/bin/bash"
ESCALATE = 'rule(["prog", "by-env"], action="escalate", env=["RAW"])'


@cache
def _compiled():
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "prog")
        subprocess.run(["cc", "-o", output, Path(__file__).with_name("prog.c")], check=True)
        return output.read_bytes()


def install_prog(path):
    """prog.c, which unlike a script changes nothing that it inherits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_compiled())
    path.chmod(0o755)
    return path


def install_stubs(folder):
    install_prog(folder / "prog")
    (folder / "python3").symlink_to(PYTHON)
    script(folder / "by-env", "import sys; print(sys.argv[1:])", "#!/usr/bin/env python3")
    script(folder / "no-shebang", 'prog args "$@"', None)
    script(folder / "bad-interpreter", "", "#!/no/such/interpreter")
    script(folder / "no-execute-bit", "echo ran").chmod(0o644)
    return folder


class Row(NamedTuple):
    name: str
    script: str
    stdout: bytes
    """What plain bash prints, so that two runs cannot agree by failing alike."""
    escalations: int = 1
    """The least number that the log shows under `ESCALATE`."""
    run_only: bool = False
    unseen: int = 0
    """Further escalations, which are not bash's own execs, so only the trace gate makes them."""

    def text(self, shell):
        """`shell` is the bash under test: the shell gate sees no exec by any other program."""
        return self.script.replace("@BASH@", shlex.quote(str(shell)))


class Outcome(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes

    @classmethod
    def of(cls, status, stdout, stderr):
        """Less the process ids in bash's reports of a death."""
        return cls(status, stdout, re.sub(rb"(line \d+:) +\d+ ", rb"\1 PID ", stderr))


def plain(row, cwd):
    done = subprocess.run(
        ["bash", "-c", row.text(PLAIN_BASH)],
        executable=PLAIN_BASH,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    status = done.returncode if done.returncode >= 0 else 128 - done.returncode
    return Outcome.of(status, done.stdout, done.stderr)


def _listed(*words):
    return b"".join(b"[%s]" % word for word in words) + b"\n"


STARTED = "until [ -s ticks ]; do sleep 0.01; done"
# Signalled just after its fork, before it has noted its child's pid, `timeout` exits alone.
PARENT_WAITS = "while read -r _ _ state _ </proc/$PPID/stat && [ $state != S ]; do :; done"
STILL = 'a=$(<ticks); sleep 0.1; [ "$a" = "$(<ticks)" ] && echo still'

ROWS = [
    Row("no arguments", "exec prog", b"prog\n"),
    Row(
        "0 to 40 arguments",
        'for n in {0..40}; do (exec prog args "$@"); set -- "$@" $n; done',
        b"".join(_listed(*(b"%d" % n for n in range(count))) for count in range(41)),
        41,
    ),
    Row("empty arguments", "exec prog args '' a '' ' ' ''", _listed(b"", b"a", b"", b" ", b"")),
    Row(
        "1 MB of arguments",
        "printf -v a %0100000d 7; exec prog args $a $a $a $a $a $a $a $a $a $a",
        _listed(*[b"%0100000d" % 7] * 10),
    ),
    Row(
        "argument not UTF-8",
        r"prog args $'\xff\xc3(\n\xed\xa0\x80'",
        b"[\xff\xc3(\n\xed\xa0\x80]\n",
    ),
    Row("variable not UTF-8", r"RAW=$'\xff=\n\xfe' prog env RAW", b"RAW=\xff=\n\xfe\n"),
    Row("exec -a", "exec -a foo prog", b"foo\n", run_only=True),
    Row("no #! line", "no-shebang a 'b c'", _listed(b"a", b"b c")),
    Row("#!/usr/bin/env python3", "by-env a 'b c'", b"['a', 'b c']\n"),
    Row("missing file", "no-such-prog; echo $?; ./prog; echo $?; exec ./prog", b"127\n127\n", 0),
    Row("no execute bit", "no-execute-bit; echo $?", b"126\n", 0),
    Row("bad interpreter", "bad-interpreter || echo failed; bad-interpreter", b"failed\n", 0),
    Row("yes | head", 'yes | head -1; echo "${PIPESTATUS[@]}"', b"y\n141 0\n", 0),
    Row("broken pipe", 'prog yes | head -1; echo "${PIPESTATUS[@]}"', b"y\n141 0\n"),
    Row("3>f", "prog write 3 3>f; cat f", b"3\n"),
    Row("process substitution", "prog cat <(echo x)", b"x\n"),
    Row("closed stdin", "prog fds <&-", b"1 2 \n"),
    Row(
        "umask, limit and ignored signal",
        "umask 077; ulimit -n 77; trap '' HUP; prog state | grep -E '^(umask|files|ignored 1$)'",
        b"umask 77\nfiles 77 77\nignored 1\n",
    ),
    Row("exit 42", "prog exit 42; echo $?; prog exit 42", b"42\n", 2),
    Row("death by TERM", "prog raise 15; echo $?; prog raise 15", b"143\n", 2),
    Row("death by KILL", "prog raise 9; echo $?; prog raise 9", b"137\n", 2),
    Row("timeout", f"timeout 1 prog tick ticks; echo $?; {STILL}", b"124\nstill\n", 0, unseen=1),
    Row(
        "timeout of a shell",
        # An ALRM runs the clock out, once the program is sure to have started.
        f"timeout 60 @BASH@ -c '{PARENT_WAITS}; prog tick ticks' & {STARTED};"
        f"kill -ALRM $!; wait $!; echo $?; {STILL}",
        b"124\nstill\n",
    ),
    Row(
        "kill", f"prog tick ticks & {STARTED}; kill $!; wait $!; echo $?; {STILL}", b"143\nstill\n"
    ),
    Row("deleted directory", "mkdir d; cd d; rmdir ../d; prog args x", b"[x]\n", run_only=True),
    Row("mktemp", "t=$(mktemp); echo x >$t; prog cat $t; rm $t", b"x\n"),
    Row(
        "exec by dash amid SIGCHLD",
        # One dash forks them all, so that a round costs one exec and not two.
        "dash -c 'n=0; while [ $n -lt 1000 ]; do"
        " (: & : & exec prog exit 0) || exit; n=$((n + 1)); done; echo $n'",
        b"1000\n",
        0,
        unseen=1000,
    ),
    Row(
        "exec by bash amid SIGCHLD",
        "for n in {1..100}; do (: & : & exec prog exit 0) || exit; done; echo $n",
        b"100\n",
        100,
    ),
]
