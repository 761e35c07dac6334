"""The floor: what no rule, approval or mode lifts.

It runs at every exec, so it looks at arguments and at the file system only once a name is of
interest. It resolves links outside the sandbox, so it misses those in a session's own /tmp.
"""

from __future__ import annotations

import os
import pwd
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..base.text import printable
from ..base.users_commands import USERS_COMMANDS, only_for_the_user
from ..model import ExecRequest, Verdict
from .called_as import View, basename, views

Check = Callable[[Sequence[str], str], str | None]
"""From a program's arguments and working directory to the harm that it would do, if any."""

_SYSTEM = frozenset(
    {"/", "/bin", "/boot", "/dev", "/etc", "/home", "/lib", "/lib32", "/lib64", "/libx32", "/nix"}
    | {"/proc", "/root", "/run", "/sbin", "/sys", "/usr", "/var", "/var/lib", "/usr/local"}
    | {"/usr/bin", "/usr/include", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/sbin"}
    | {"/usr/share"}
)
# These may be emptied, as `rm -rf /tmp/*` does, but not removed.
_SHARED = frozenset({"/media", "/mnt", "/opt", "/srv", "/tmp", "/var/tmp"})

# Resolved as it stands, this path would give the broker's folder and not the command's.
_OWN_FOLDER = r"/+proc/+(?:self|thread-self)/+cwd(?=/)"
# Disks are known by name as well as by type, since the command may see another /dev.
_DISK = (
    r"/dev/(?:(?:[shv]|xv)d[a-z]+\d*|(?:nvme|mmcblk|md|dm-|loop|nbd|mtdblock)\d\w*|root"
    r"|(?:block|disk|mapper|md)/.+)"
)

_STOPPING = frozenset({"halt", "kexec", "poweroff", "reboot", "soft-reboot"})
_STOPPING_TARGETS = frozenset(
    f"{name}.target" for name in (*_STOPPING, "ctrl-alt-del", "runlevel0", "runlevel6")
)
_STARTING = frozenset({"isolate", "reload-or-restart", "restart", "start"})
_SYSTEMCTL_VALUES = frozenset(
    {"-H", "-M", "-n", "-o", "-p", "-P", "-s", "-t", "--boot-loader-entry", "--boot-loader-menu"}
    | {"--check-inhibitors", "--host", "--job-mode", "--kill-whom", "--lines", "--machine"}
    | {"--message", "--output", "--property", "--reboot-argument", "--root", "--signal"}
    | {"--state", "--type", "--when"}
)
_SUDO_VALUES = frozenset(
    {"-C", "-D", "-g", "-p", "-R", "-r", "-T", "-t", "-U", "-u", "--chdir", "--chroot"}
    | {"--close-from", "--command-timeout", "--group", "--other-user", "--prompt", "--role"}
    | {"--type", "--user"}
)
_INFORMATION = frozenset({"--help", "--version"})


def floor(request: ExecRequest) -> Verdict | None:
    """The denial, if `request` is below the floor."""
    path, program, argv = request.path, request.program, request.argv
    if not USERS_COMMANDS.isdisjoint(argv):
        for command in filter(None, map(_users_command, views(request))):
            reason = only_for_the_user(command)
            return Verdict(action="deny", reason=reason, name="execbroker", decided_by="floor")
    if not (
        _of_interest(path)
        or (program != path and _of_interest(program))
        or (argv and _of_interest(argv[0]))
        or (request.interpreter and _of_interest(request.interpreter))
    ):
        return None
    for view in views(request):
        for name in dict.fromkeys((*view.called, basename(view.file))):
            if harm := _harm(name, view.args, request.cwd):
                reason = f"{printable(harm)} is never allowed, whatever the rules say"
                return Verdict(action="deny", reason=reason, name=name, decided_by="floor")
    return None


def _users_command(view: View) -> str | None:
    """The command of execbroker's that this runs, if only the user may run it."""
    names, args = {*view.called, basename(view.file)}, view.args
    if not names.isdisjoint(("sudo", "doas")) and (args := tuple(_operands(args, _SUDO_VALUES))):
        names, args = {basename(args[0])}, args[1:]
    if any(re.fullmatch(r"(?:python|pypy)[\d.]*t?", name) for name in names):
        names, args = _run_by_python(args)
    return args[0] if "execbroker" in names and args and args[0] in USERS_COMMANDS else None


def _run_by_python(args: tuple[str, ...]) -> tuple[set[str], tuple[str, ...]]:
    """The name of the package or script that Python runs, and its arguments."""
    words = iter(args)
    for word in words:
        if not word.startswith("-"):
            return {basename(word)}, tuple(words)
        if option := re.fullmatch(r"-[A-Za-z]*?([cmWX])(.*)", word, re.DOTALL):
            value = option[2] or next(words, "")
            if option[1] == "m":
                return {value.removesuffix(".__main__")}, tuple(words)
            if option[1] == "c":
                break
    return set(), ()


def _of_interest(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name in _NAMES or "mkfs." in name


def _harm(name: str, args: Sequence[str], cwd: str) -> str | None:
    if name.startswith("mkfs.") and not name.endswith((".sh", ".py")):
        name = "mkfs"
    check = _CHECKS.get(name)
    return check(args, cwd) if check else None


def _rm(args: Sequence[str], cwd: str) -> str | None:
    end = args.index("--") if "--" in args else len(args)
    if not any(map(_is_recursive, args[:end])):
        return None
    homes = _homes()
    removed: defaultdict[str, set[str]] = defaultdict(set)
    folders: dict[str, str] = {}  # a glob gives thousands of operands in one folder
    for position, word in enumerate(args):
        if not word or (position <= end and word.startswith("-")):
            continue
        folder, name = os.path.split(_absolute(word, cwd))
        if folder not in folders:
            folders[folder] = _resolve(folder)
        # rm removes a link itself, unless a slash follows, which leaves `name` empty.
        target = os.path.normpath(os.path.join(folders[folder], name))
        if target in _SYSTEM or target in _SHARED:
            return f"removing {target}"
        if any(f"{home}/".startswith(f"{target}/") for home in homes):
            return f"removing {target}, and with it the home folder,"
        folder, name = os.path.split(target)
        removed[folder].add(name)
    # The shell has expanded `~/*` by now. One name alone is no sign of that.
    for folder, names in removed.items():
        if len(names) > 1 and (folder in _SYSTEM or folder in homes):
            with suppress(OSError):
                visible = {name for name in os.listdir(folder) if not name.startswith(".")}
                if len(visible) > 1 and visible <= names:
                    return f"removing everything in {folder}"
    return None


def _is_recursive(word: str) -> bool:
    if word.startswith("--"):
        return "--recursive".startswith(word)
    return word.startswith("-") and "r" in word.lower()


def _homes() -> set[str]:
    homes = [os.environ.get("HOME", "")]
    with suppress(KeyError):
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    return {
        form(home) for home in homes if os.path.isabs(home) for form in (os.path.normpath, _resolve)
    }


def _absolute(word: str, cwd: str) -> str:
    path = os.path.join(cwd, word)
    return cwd + path[own.end() :] if (own := re.match(_OWN_FOLDER, path)) else path


def _resolve(path: str) -> str:
    try:
        return os.path.realpath(path)
    except (OSError, ValueError):  # a link that the broker may not read, or a NUL
        return "/" + os.path.normpath(path).lstrip("/")


def _dd(args: Sequence[str], cwd: str) -> str | None:
    for word in args:
        if word.startswith("of="):
            target = _resolve(_absolute(word[3:], cwd))
            if re.fullmatch(_DISK, target) or _is_block_device(target):
                return f"writing over the disk {target}"
    return None


def _is_block_device(path: str) -> bool:
    try:
        return stat.S_ISBLK(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False


def _mkfs(args: Sequence[str], _cwd: str) -> str | None:
    # These options are harmless only when alone. Beside a device, -V means verbose.
    harmless = len(args) == 1 and args[0] in (*_INFORMATION, "-h", "-V")
    return None if harmless else "making a file system"


def _wipefs(args: Sequence[str], _cwd: str) -> str | None:
    erases = any(re.match(r"--(?:a|of)|-[A-Za-z]*[ao]", word) for word in args)
    return "erasing a file system" if erases else None


def _blkdiscard(args: Sequence[str], cwd: str) -> str | None:
    return _mkfs(args, cwd) and "erasing a disk"


def _halt(args: Sequence[str], _cwd: str) -> str | None:
    return None if len(args) == 1 and args[0] in _INFORMATION else "stopping the machine"


def _shutdown(args: Sequence[str], cwd: str) -> str | None:
    return None if len(args) == 1 and args[0] in ("-c", "--show") else _halt(args, cwd)


def _init(args: Sequence[str], _cwd: str) -> str | None:
    level = _operands(args, frozenset({"-e", "-t"}))[:1]
    return "stopping the machine" if level and level[0] in ("0", "6") else None


def _systemctl(args: Sequence[str], _cwd: str) -> str | None:
    verb, *units = _operands(args, _SYSTEMCTL_VALUES) or [""]
    if verb == "isolate":  # which supplies the suffix
        units += [f"{unit}.target" for unit in units]
    stops = verb in _STOPPING or (verb in _STARTING and not _STOPPING_TARGETS.isdisjoint(units))
    return "stopping the machine" if stops else None


def _operands(args: Sequence[str], with_value: frozenset[str]) -> Sequence[str]:
    """The arguments from the first that is neither an option nor an option's value."""
    position = 0
    while position < len(args) and args[position].startswith("-"):
        position += 2 if args[position] in with_value else 1
    return args[position:]


def _sudo(args: Sequence[str], cwd: str) -> str | None:
    """A setuid program works only unwatched, so no gate will see the command that it starts."""
    command = _operands(args, _SUDO_VALUES)
    for position, word in enumerate(command):
        if "=" not in word and (name := basename(word)) not in ("sudo", "doas"):
            return _harm(name, command[position + 1 :], cwd)
    return None


_CHECKS: dict[str, Check] = {
    "rm": _rm,
    "dd": _dd,
    **dict.fromkeys(("mkfs", "mke2fs", "mkdosfs", "mkntfs", "mkexfatfs", "mkswap"), _mkfs),
    "wipefs": _wipefs,
    "blkdiscard": _blkdiscard,
    **dict.fromkeys(("halt", "poweroff", "reboot"), _halt),
    "shutdown": _shutdown,
    **dict.fromkeys(("init", "telinit"), _init),
    **dict.fromkeys(("systemctl", "loginctl"), _systemctl),
    **dict.fromkeys(("sudo", "doas"), _sudo),
}
# A multi-call program is of interest for the applet that `views` finds behind it.
_NAMES = frozenset({*_CHECKS, "busybox", "toybox"})
