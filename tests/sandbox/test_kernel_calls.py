"""The calls that would reach the machine in spite of a sandbox's namespaces are refused."""

import errno
import os
import socket
import subprocess
import sys
import termios

import pytest

from execbroker import Grant, Verdict
from support import EXECBROKER, PYTHON, ROOT

WIDTHS = (64, 32) if os.uname().machine == "x86_64" else (64,)
REFUSED = {
    f"socket:{socket.AF_VSOCK}": errno.EAFNOSUPPORT,
    f"socket:{socket.AF_ALG}": errno.EAFNOSUPPORT,
    f"socket:{socket.AF_PACKET}": errno.EAFNOSUPPORT,
    f"socket:{socket.AF_NETLINK}:{socket.NETLINK_USERSOCK}": errno.EPROTONOSUPPORT,
    **{f"ioctl:{n}": errno.EPERM for n in (termios.TIOCSTI, termios.TIOCLINUX, termios.TIOCSETD)},
    f"ioctl:{termios.TIOCSTI + (1 << 32)}": errno.EPERM,
    **dict.fromkeys(("add_key", "request_key", "keyctl", "io_uring"), errno.ENOSYS),
    **dict.fromkeys(("syslog", "bpf"), errno.EPERM),
    "perf:-1": errno.EACCES,
}
FAMILIES = [f"{socket.AF_UNIX}", f"{socket.AF_INET}", f"{socket.AF_NETLINK}:{socket.NETLINK_ROUTE}"]
ORDINARY = [*(f"socket:{family}" for family in FAMILIES), f"ioctl:{termios.TCGETS}", "perf:0"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("reach") / "reach"
    subprocess.run(["cc", "-no-pie", "-o", path, ROOT / "tests/support/reach.c"], check=True)
    return path


@pytest.fixture
def reach(built, workspace):
    (workspace / "reach").write_bytes(built.read_bytes())
    (workspace / "reach").chmod(0o755)


def errors(output):
    return {name: int(error) for name, error in map(str.split, output.decode().splitlines())}


def granting(request):
    if request.argv[:2] == ("env", "GRANTED=1"):
        return Verdict.escalate(grant=Grant(network=True), children=["*"])
    return Verdict.run()


@pytest.mark.parametrize("prefix", ["", "env GRANTED=1"])
def test_only_the_calls_that_leave_the_namespaces_fail(make_server, reach, built, gate, prefix):
    # A 32-bit call has no high bits to hide in.
    refused = {
        f"{width}:{name}": error
        for width in WIDTHS
        for name, error in REFUSED.items()
        if width == 64 or name != f"ioctl:{termios.TIOCSTI + (1 << 32)}"
    }
    ordinary = [f"{width}:{name}" for width in WIDTHS for name in ORDINARY]
    if 32 in WIDTHS:
        packed = f"32:socketcall:{socket.AF_VSOCK}"
        refused[packed] = errno.EAFNOSUPPORT if gate == "trace" else errno.ENOSYS
        ordinary += [f"32:socketcall:{family}" for family in FAMILIES if gate == "trace"]
    in_bash = errors(subprocess.check_output([built, *ordinary]))
    command = f"{prefix} ./reach {' '.join([*refused, *ordinary])}"
    result = make_server(granting).exec_blocking(command)
    assert errors(result.stdout) == refused | in_bash, result.stderr


@pytest.mark.parametrize("gate", ["trace"])
def test_socketcall_is_refused_even_if_the_keeper_is_misled(make_server, reach):
    call = f"{WIDTHS[-1]}:{'socketcall' if 32 in WIDTHS else 'socket'}:{socket.AF_VSOCK}"
    result = make_server().exec_blocking(f"./reach 64:relabel {call}; ./reach 64:undumpable {call}")
    assert result.stdout.decode().count(f"{call} {errno.EAFNOSUPPORT}\n") == 2, result.output


KEYS = """import ctypes, os, subprocess, sys
add_key, keyctl = {"x86_64": (248, 250)}.get(os.uname().machine, (217, 219))
call, session = ctypes.CDLL(None).syscall, ctypes.c_long(-3)
if sys.argv[1] == "make":
    assert call(keyctl, 1, None) > 0  # KEYCTL_JOIN_SESSION_KEYRING: a new one, with no name
    assert call(add_key, b"user", b"dummy-name", b"dummy-value", 11, session) > 0
    sys.exit(subprocess.call(sys.argv[2:]))
value = ctypes.create_string_buffer(32)
call(keyctl, 11, call(keyctl, 10, session, b"user", b"dummy-name", 0), value, 32)  # search, read
print("value:", value.value.decode(), flush=True)
subprocess.call(["grep", "-o", "dummy-name", "/proc/keys"])
"""


@pytest.mark.promise("The kernel's keyrings are closed.", under="the machine's sockets")
def test_a_key_of_the_session_is_neither_read_nor_listed(workspace):
    (workspace / "keys.py").write_text(KEYS)

    def look(*through):
        argv = [sys.executable, "keys.py", "make", *through, PYTHON, "-IS", "keys.py", "look"]
        return subprocess.run(argv, cwd=workspace, capture_output=True, stdin=subprocess.DEVNULL)

    assert look().stdout.startswith(b"value: dummy-value\ndummy-name\n")
    inside = look(*EXECBROKER, "run", "--")
    assert inside.stdout == b"value: \n"
    assert b"/proc/keys: Permission denied" in inside.stderr
