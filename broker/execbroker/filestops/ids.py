"""Answering the calls that name a user or group which the sandbox does not have.

A sandbox's user namespace has only the user's own id and first group. There, `chown` to any other
fails with EINVAL, and every other shows as the overflow id, such as `nogroup`. So the broker sets a
group itself, through the keeper's descriptor, which keeps the sandbox's read-only mounts.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from ..base.paths import within
from ..base.text import printable, quote
from ..keeper.held import HeldCall
from ..keeper.refusals import program_name
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..sandbox.table import Access, PathTable
from ..wire.line import close_all
from ..wire.protocol import MAX_NUMBERS, Ids
from .remedies import outside_remedy

_UNCHANGED = -1
_MOST_ARGUMENTS = 256
_BROWSERS = r"chrom(?:e|ium).*|headless_shell|msedge|electron"


def take(call: HeldCall, tree: Tree, table: PathTable, told: set[str]) -> None:
    """Deal with an IDS frame. `told` has the programs of this job that have caused a notice."""
    request = call.ruling.request if call.ruling else None
    program = program_name(request)
    if call.numbers[0] == Ids.GROUPS:
        call.reply(0, *_groups_for(program))
    elif call.numbers[0] == Ids.NAMESPACE:
        if tree.place.keeper.launch.bars_user_namespaces:
            tree.refusals.hold(_about_namespace(program), request)
        call.reply()
    else:
        try:
            notice = _chown(call, request, table)
        except OSError as error:
            return call.reply(error.errno or errno.EPERM)
        finally:
            close_all(call.fds)
        # Outside, the call might have worked, and many programs pass over its failure in silence.
        if notice and program not in told:
            told.add(program)
            tree.notify(printable(f"{program or 'a program'} {notice}"))
        call.reply(errno.EPERM if notice else 0)


@cache
def _overflow_group() -> int:
    with suppress(OSError, ValueError), open("/proc/sys/kernel/overflowgid") as file:
        return int(file.read())
    return 65534


def _groups_for(program: str) -> list[int]:
    """rsync, perl and others compare these with a file's group, as the sandbox shows that."""
    groups = os.getgroups()
    if program not in ("id", "groups"):
        groups = [*groups, _overflow_group()]
    return groups if len(groups) <= MAX_NUMBERS - 2 else []


def _about_namespace(program: str) -> str:
    line = f"{program or 'a program'} may not create a user namespace: no sandbox allows that"
    if re.fullmatch(_BROWSERS, program):  # Outside, it could not reach the sandbox's servers.
        return (
            f"{line}; to do without: give it --no-sandbox, or set"
            " PUPPETEER_DANGEROUS_NO_SANDBOX=true for Puppeteer"
        )
    return f"{line}; to allow it: {outside_remedy(program)}"


def _chown(call: HeldCall, request: ExecRequest | None, table: PathTable) -> str:
    """Make the call, or raise its error. If only the sandbox is in the way, return the notice."""
    (_, user, group), (path,), me = call.numbers, call.strings, os.geteuid()
    status = os.fstat(call.fds[0])
    if os.fstatvfs(call.fds[0]).f_flag & os.ST_RDONLY:
        raise OSError(errno.EROFS, "")
    is_device = stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)
    if user not in (_UNCHANGED, me) or status.st_uid != me or is_device:
        if me != 0 or is_device:
            raise OSError(errno.EPERM, "")
        # Even root could no longer change such a file from inside.
        program = program_name(request)
        remedy = f"to allow it: {outside_remedy(program)}"
        if program == "tar":
            remedy = "to do without: set TAR_OPTIONS=--no-same-owner"
        return f"may not set the owner of {quote(path)}: a sandbox has only your own user; {remedy}"
    if group == _overflow_group() and not (request and _names_overflow(request)):
        meant = _group_meant(call, request, table, status)
        if meant is None and me != 0 and set(os.getgroups()) <= {os.getegid()}:
            raise OSError(errno.EPERM, "")
        if meant is None:
            return (
                f"could not copy a group to {quote(path)}: in a sandbox, all groups but your first"
                f" look alike; to set it: chgrp GROUP {quote(path)}"
            )
        group = meant
    os.chown(
        f"/proc/self/fd/{call.fds[0]}", user, group
    )  # This follows no link in the file's place.
    return ""


def _names_overflow(request: ExecRequest) -> bool:
    names = f"(?:.*[:=])?(?:nogroup|nobody|{_overflow_group()})"
    return any(re.fullmatch(names, word) for word in request.argv[1:_MOST_ARGUMENTS])


def _group_meant(
    call: HeldCall, request: ExecRequest | None, table: PathTable, status: os.stat_result
) -> int | None:
    """The program is copying a group that it cannot see. Find the file that it has that from."""
    read = {os.fstat(fd).st_gid for fd in call.fds[1:]}
    if len(read) == 1:  # `sed -i`, `cp -p` and gzip still have the original open.
        return read.pop()
    named = set()
    for path in _originals(call.strings[0], request) if request else ():
        folder, name = os.path.split(path)
        found = table.lookup(os.path.normpath(os.path.join(os.path.realpath(folder), name)))
        with suppress(OSError):
            original = os.lstat(found.on_machine)
            is_alike = stat.S_IFMT(original.st_mode) == stat.S_IFMT(status.st_mode)
            if found.access is not Access.HIDDEN and is_alike:
                named.add(original.st_gid)
    if len(groups := (named or read or {status.st_gid}) - {os.getegid()}) == 1:
        return groups.pop()
    return None


def _originals(copy: str, request: ExecRequest) -> Iterator[str]:
    """The paths that `copy` may come from, if the arguments are sources and a destination."""
    folder, name = os.path.split(copy)
    if draft := re.fullmatch(r"\.(.+)\.\w{6}", name):  # rsync renames this afterwards.
        copy = os.path.join(folder, draft[1])
    words = (word.rpartition("=")[2] for word in request.argv[1:][-_MOST_ARGUMENTS:])
    paths = [os.path.normpath(os.path.join(request.cwd, word)) for word in words]
    if (target := max((p for p in paths if within(copy, p)), key=len, default=None)) is None:
        return
    rest = copy.removeprefix(target).lstrip("/")
    for source in set(paths) - {target}:
        is_put_inside = rest.partition("/")[0] == os.path.basename(source)
        yield os.path.normpath(
            os.path.join(os.path.dirname(source) if is_put_inside else source, rest)
        )
