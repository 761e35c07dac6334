"""The system's files that a sandbox gets in place of the machine's."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

NAME_SERVER = "127.0.0.1"
"""Resolvers also ask here when they find no resolv.conf."""
RESOLV_CONF = "/etc/resolv.conf"
# With no search list, the name that a client asks for is the name that is judged.
RESOLVER_TEXT = f"nameserver {NAME_SERVER}\nsearch .\noptions ndots:0\n".encode()

CERTIFICATES = "/dev/execbroker"
"""The folder of bundles that hold the broker's authority. Every sandbox has a /dev of its own."""

_LOCAL = (b"127.", b"0.0.0.0", b"::", b"fe00:", b"ff0", b"#")
SYSTEM_CONFIG = "/etc/ssh/ssh_config"


def replacements() -> dict[str, bytes]:
    """The machine's files to cover in a sandbox that has its own network, and their new text."""
    files = {os.path.realpath(RESOLV_CONF): RESOLVER_TEXT}
    with suppress(OSError), open("/etc/hosts", "rb") as file:
        lines = file.readlines()
        if (kept := [line for line in lines if _stays(line)]) != lines:
            files[os.path.realpath("/etc/hosts")] = b"".join(kept)
    return {path: text for path, text in files.items() if os.path.isfile(path)}


def _stays(line: bytes) -> bool:
    """Another machine's name must go to the broker, or only its address would be judged."""
    words = line.split()
    return not words or words[0].startswith(_LOCAL) or os.fsencode(os.uname().nodename) in words


def accounts() -> dict[str, bytes]:
    """/etc/passwd and /etc/group, if they lack the user or the user's groups, with those added.

    A name service such as LDAP or sssd answers through a socket that the sandbox cannot reach.
    """
    return {
        **_completed("/etc/passwd", [os.geteuid()], _user_line),
        **_completed("/etc/group", sorted({os.getegid(), *os.getgroups()}), _group_line),
    }


def _completed(path: str, ids: Iterable[int], line_for: Callable[[int], str]) -> dict[str, bytes]:
    with suppress(OSError), open(path, "rb") as file:
        text = file.read()
        listed = set(map(int, re.findall(rb"(?m)^[^#+:\n][^:\n]*:[^:\n]*:(\d+):", text)))
        if added := "".join(line_for(number) for number in ids if number not in listed):
            lines = [*text.splitlines(), os.fsencode(added)]
            return {os.path.realpath(path): b"\n".join(lines)}
    return {}


@cache
def _user_line(number: int) -> str:
    import pwd

    with suppress(KeyError):
        user = pwd.getpwuid(number)
        return _line(user.pw_name, number, user.pw_gid, user.pw_gecos, user.pw_dir, user.pw_shell)
    return ""


@cache
def _group_line(number: int) -> str:
    """It names no other member, since the sandbox knows no other account of the name service."""
    import grp

    with suppress(KeyError):
        return _line(grp.getgrgid(number).gr_name, number, _user_line(os.geteuid()).split(":")[0])
    return ""


def _line(name: str, *fields: object) -> str:
    """The password's field is never copied, since NIS gives the hash there."""
    return ":".join(re.sub(r"[:\n]", " ", str(field)) for field in (name, "x", *fields)) + "\n"


def included_by_ssh() -> dict[str, bytes]:
    """The real path and the text of each of root's files that ssh's system settings include.

    In a user namespace, root's files seem to belong to `nobody`, so ssh refuses to include them.
    """
    found: dict[str, bytes] = {}
    pending = [SYSTEM_CONFIG] if os.getuid() else []
    while pending:
        path = pending.pop()
        with suppress(OSError), open(path, "rb") as file:
            status, text = os.fstat(file.fileno()), file.read()
            if path != SYSTEM_CONFIG:
                # ssh would refuse any other file outside the sandbox as well.
                if path in found or status.st_uid != 0 or status.st_mode & 0o022:
                    continue
                found[path] = text
            for line in re.findall(r"(?im)^[ \t]*include[ \t=]+(.*)", os.fsdecode(text)):
                for pattern in line.replace('"', "").split():
                    names = glob.glob(os.path.join(os.path.dirname(SYSTEM_CONFIG), pattern))
                    pending += map(os.path.realpath, filter(os.path.isfile, names))
    return found
