"""Answering the calls that name a user or group which the sandbox does not have.

A sandbox's user namespace has only the user's own id and first group. There, `chown` to any other
fails with EINVAL, and every other shows as the overflow id, such as `nogroup`. So the broker sets a
group itself, on a file that the sandbox could change.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from os.path import splitext

from ..base.paths import open_folder, within
from ..base.text import printable, quote
from ..keeper.held import HeldCall
from ..keeper.refusals import program_name
from ..keeper.tree import Tree
from ..model import ExecRequest
from ..sandbox.table import PathTable
from ..wire.line import close_all
from ..wire.protocol import MAX_NUMBERS, Ids
from .remedies import outside_remedy

_UNCHANGED = -1
_MOST_ARGUMENTS = 256
_BROWSERS = r"chrom(?:e|ium).*|headless_shell|msedge|electron"
_ONE_USER = "a sandbox has only your own user"


class _InTheWayError(Exception):
    """The call might have worked outside the sandbox. The message follows the program's name."""


def take(call: HeldCall, tree: Tree, table: PathTable, told: set[str]) -> None:
    """Deal with an IDS frame. `told` has the programs of this job that have caused a notice."""
    request = call.ruling.request if call.ruling else None
    subject, program = call.numbers[0], program_name(request)

    def tell(notice: str) -> None:  # Many programs pass over such a failure in silence.
        if program not in told:
            told.add(program)
            tree.notify(printable(f"{program or 'a program'} {notice}"))

    if subject == Ids.GROUPS:
        call.reply(0, *_groups_for(program))
    elif subject == Ids.NAMESPACE:
        if tree.place.keeper.launch.bars_user_namespaces:
            tree.refusals.hold(_about_namespace(program), request)
    elif subject == Ids.ACL:
        tell(
            f"may not name another user or group in an access list: {_ONE_USER} and first group;"
            f" to allow it: {outside_remedy(program)}"
        )
    else:
        try:
            _chown(call, request, tree.place.keeper.root, table)
            call.reply()
        except _InTheWayError as error:
            tell(str(error))
            call.reply(errno.EPERM)
        except OSError as error:
            call.reply(error.errno or errno.EPERM)
        finally:
            close_all(call.fds)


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


def _chown(call: HeldCall, request: ExecRequest | None, root: str, table: PathTable) -> None:
    """Make the call, or raise its error. `root` is where the broker sees the sandbox's files."""
    (_, user, group), (path,), file = call.numbers, call.strings, call.fds[0]
    if not root:  # A container's ids may mean others outside.
        raise OSError(errno.EINVAL, "")
    status, me, program = os.fstat(file), os.geteuid(), program_name(request)
    is_anothers = user not in (_UNCHANGED, me) or status.st_uid != me
    if is_anothers and me != 0:
        raise OSError(errno.EPERM, "")
    remedy = f"to allow it: {outside_remedy(program)}"
    if is_anothers:  # Even root could no longer change such a file from inside.
        remedy = "to do without: set TAR_OPTIONS=--no-same-owner" if program == "tar" else remedy
        raise _InTheWayError(f"may not set the owner of {quote(path)}: {_ONE_USER}; {remedy}")
    if group == _overflow_group() and not (request and _names_overflow(request)):
        group = _group_meant(call, request, root, status)
        if program == "rsync" and not _can_set(group):  # If it could tell, it would not try.
            return
    if group == status.st_gid and not status.st_mode & (stat.S_ISUID | stat.S_ISGID):
        return
    if not _can_set(group):
        raise OSError(errno.EPERM, "")
    if not _is_changeable(root, path, status) or table.lookup(path).protected_by:
        raise _InTheWayError(f"may not set the group of {quote(path)}: it is read-only; {remedy}")
    os.chown(f"/proc/self/fd/{file}", user, group)  # This follows no link in the file's place.


def _can_set(group: int) -> bool:
    return os.geteuid() == 0 or group in (os.getegid(), *os.getgroups())


@contextmanager
def _opened(root: str, path: str) -> Iterator[int]:
    """What the sandbox has at the real `path`. No link is followed, so this stays in `root`."""
    *folders, name = names = path.split("/")[1:] or [""]
    if not {"", ".", ".."}.isdisjoint(names):
        raise FileNotFoundError(errno.ENOENT, "")
    fds = [open_folder(f"{root}/", folders)]
    try:
        fds.append(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fds[0]))
        yield fds[1]
    finally:
        close_all(fds)


def _is_changeable(root: str, path: str, status: os.stat_result) -> bool:
    """A descriptor that the command was given, as its input for one, has the machine's mount."""
    if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
        return False
    with suppress(OSError), _opened(root, path) as own:
        return (
            os.path.samestat(os.fstat(own), status) and not os.fstatvfs(own).f_flag & os.ST_RDONLY
        )
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 0


def _names_overflow(request: ExecRequest) -> bool:
    names = f"(?:.*[:=])?(?:nogroup|nobody|{_overflow_group()})"
    return any(re.fullmatch(names, word) for word in request.argv[1:_MOST_ARGUMENTS])


def _group_meant(
    call: HeldCall, request: ExecRequest | None, root: str, status: os.stat_result
) -> int:
    """The program is copying a group that it cannot see. Find the file that it has that from."""
    path, first = call.strings[0], os.getegid()
    if os.geteuid() != 0 and set(os.getgroups()) <= {first}:
        raise OSError(errno.EPERM, "")
    # `sed -i` and `cp -p` still have the original open. What root owns may be a library.
    read = [os.fstat(fd) for fd in call.fds[1:]]
    groups = {each.st_gid for each in read if each.st_uid != 0 or _can_set(each.st_gid)}
    if len(groups) != 1 and request:
        groups = set(_groups_of(_originals(path, request), root, status)) or groups
    if len(groups := (groups or {status.st_gid}) - {first}) == 1:
        return groups.pop()
    raise _InTheWayError(
        f"could not copy a group to {quote(path)}: in a sandbox, all groups but your first look"
        " alike; to set it: give its name to chgrp"
    )


def _groups_of(paths: Iterator[str], root: str, copy: os.stat_result) -> Iterator[int]:
    for path in paths:
        folder, name = os.path.split(path)
        real = os.path.join(os.path.realpath(folder), name)
        with suppress(OSError), _opened(root, real) as original:
            if stat.S_IFMT((status := os.fstat(original)).st_mode) == stat.S_IFMT(copy.st_mode):
                yield status.st_gid


def _originals(copy: str, request: ExecRequest) -> Iterator[str]:
    """The paths that `copy` may come from."""
    folder, name = os.path.split(copy)
    # rsync writes both `a` and `.a` as `.a.XXXXXX`, and renames that afterwards.
    if program_name(request) == "rsync" and (draft := re.fullmatch(r"\.(.+)\.\w{6}", name)):
        for final in (draft[1], f".{draft[1]}"):
            yield from _named_sources(os.path.join(folder, final), request)
    yield from _named_sources(copy, request)


def _named_sources(copy: str, request: ExecRequest) -> Iterator[str]:
    """This takes the arguments for sources and a destination."""
    words = (word.rpartition("=")[2] for word in request.argv[1:][-_MOST_ARGUMENTS:])
    paths = [os.path.normpath(os.path.join(request.cwd, word)) for word in words]
    # gzip and its like add an ending to the name, or take one away.
    yield from (p for p in paths if p == splitext(copy)[0] != copy or p != splitext(p)[0] == copy)
    if (target := max((p for p in paths if within(copy, p)), key=len, default=None)) is None:
        return
    rest = copy.removeprefix(target).lstrip("/")
    for source in set(paths) - {target}:
        is_put_inside = rest.partition("/")[0] == os.path.basename(source)
        yield os.path.normpath(
            os.path.join(os.path.dirname(source) if is_put_inside else source, rest)
        )
