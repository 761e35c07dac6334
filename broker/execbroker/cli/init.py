"""`execbroker init`: settings, a starter policy and the user's registries, in the config folder."""

from __future__ import annotations

import argparse
import difflib
import itertools
import os
import stat
from collections.abc import Callable
from pathlib import Path

from .. import starter
from ..base import locations, textfile
from ..base.text import printable
from ..errors import BrokerError
from ..policy.loading.files import MAX_BYTES
from ..starter import registries

Say = Callable[[str], object]

_NEXT = """
Next, read the rules and make them yours. Then, in a project's folder:
  execbroker doctor              # try the settings and rules on this machine
  execbroker check -- git push   # see what a command would get
  execbroker run -- bash         # work under them"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--update",
        action="store_true",
        help="replace older starter rules, show the difference and keep the old copy",
    )
    parser.add_argument(
        "--no-registries",
        action="store_true",
        help="do not ask the installed tools for their registries, so that every host asks",
    )
    parser.epilog = "Without --update, a file that is already there is never changed."


def _create(path: Path, text: str, mode: int = 0o644) -> bool:
    """Write a new file. Return False if the name is taken, even by a dangling link."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        return False
    try:
        with open(descriptor, "wb") as file:
            file.write(text.encode())
    except BaseException:
        path.unlink()  # otherwise the next `init` would keep half a policy
        raise
    return True


def _create_beside(path: Path, suffix: str, text: str, mode: int) -> Path:
    """The new file's name does not end in .rules, so it is never loaded."""
    names = (f"{path}{suffix}{f'.{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(each for each in map(Path, names) if _create(each, text, mode))


def _read(path: Path) -> str:
    return textfile.read(str(path), kind="rules or settings", limit=MAX_BYTES, error=BrokerError)


def _lines(text: str) -> list[str]:
    return text.removeprefix("\ufeff").splitlines()


def _show_difference(old: str, new: str, names: tuple[Path, Path], say: Say) -> None:
    before, after = map(str, names)
    for line in difflib.unified_diff(_lines(old), _lines(new), before, after, lineterm=""):
        say(line.expandtabs())


def _install(path: Path, text: str, say: Say, *, replace: bool) -> bool:
    """Return whether the file is new."""
    if _create(path, text):
        say(f"wrote {path}")
        return True
    if not replace:
        say(f"kept  {path}, which was already there")
    elif _lines(old := _read(path)) == _lines(text):
        say(f"kept  {path}, which is up to date")
    else:
        real = path.resolve()  # A link into a folder of dotfiles stays a link.
        mode = stat.S_IMODE(real.stat().st_mode)
        copy = _create_beside(path, ".old", old, mode)
        _create_beside(real, ".new", text, mode).replace(real)
        _show_difference(old, text, (copy, path), say)
        say(f"wrote {path}, and kept the old one as {copy.name}")
    return False


def _install_all(say: Say, update: bool, ask_tools: bool) -> None:
    folder = locations.config_dir()
    settings, shipped = folder / starter.SETTINGS, starter.FOLDER / starter.SETTINGS
    # Settings may confine more than the starter's do, so they are never replaced.
    new = _install(settings, _read(shipped), say, replace=False)
    if update and not new and _lines(old := _read(settings)) != _lines(_read(shipped)):
        _show_difference(old, _read(shipped), (settings, shipped), say)
        say(f"Your settings are unchanged. Copy in what you want from {shipped}.")

    rules = _read(starter.FOLDER / starter.RULES)
    new = _install(folder / "rules" / starter.RULES, rules, say, replace=update)
    hosts = folder / "rules" / starter.REGISTRIES
    # Rules that were already there gain no host unless the user asks for that.
    if ask_tools and (update or (new and not os.path.lexists(hosts))):
        answers = registries.discover()
        for tool, found, problem in answers:
            names = ", ".join(dict.fromkeys(name for name, _ in found))
            say(f"asked {tool}: {names or f'{problem}, so its hosts will ask'}")
        _install(hosts, registries.as_rules(answers), say, replace=update)


def initialize(*, update: bool = False, ask_tools: bool = True, say: Say = print) -> None:
    """Do what `execbroker init` does, and give each line of its report to `say`."""
    try:
        _install_all(lambda line: say(printable(line)), update, ask_tools)
    except BrokenPipeError:
        raise
    except OSError as error:
        problem = f"cannot create {error.filename or locations.config_dir()}: {error.strerror}"
        raise BrokerError(printable(f"{problem}; repair that, or set XDG_CONFIG_HOME")) from None


def main(args: argparse.Namespace) -> int:
    initialize(update=args.update, ask_tools=not args.no_registries)
    print(_NEXT)
    return 0
