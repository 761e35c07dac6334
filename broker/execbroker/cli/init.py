"""`execbroker init`: settings, a starter policy and the user's registries, in the config folder."""

from __future__ import annotations

import argparse
import difflib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .. import starter
from ..base import locations, textfile
from ..base.atomic import replace_keeping_old
from ..base.text import printable
from ..credentials.logins import search_for
from ..credentials.logins.search import Surroundings
from ..credentials.placeholders import Placeholders
from ..errors import BrokerError
from ..policy.loading.files import MAX_BYTES, listed
from ..policy.policy import evaluated, read_user_folder
from ..starter import registries
from ..starter.indexes import Endpoint

Say = Callable[[str], object]

_NEXT = """
Next, `execbroker init --show` prints the starter's rules. Then, in a project's folder:
  execbroker doctor              # try the settings and rules on this machine
  execbroker check -- git push   # see what a command would get
  execbroker run -- bash         # work under them"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--update",
        action="store_true",
        help="ask the tools for their registries again, and update old starter rules and ports",
    )
    parser.add_argument(
        "--no-registries",
        action="store_true",
        help="do not ask the installed tools for their registries, so that every host asks",
    )
    parser.add_argument("--show", action="store_true", help="only print the starter policy")
    parser.epilog = "Without --update, a file that is already there is never changed."


def _create(path: Path, text: str) -> bool:
    """Write a new file. Return False if the name is taken, even by a dangling link."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    except FileExistsError:
        return False
    try:
        with open(descriptor, "wb") as file:
            file.write(text.encode())
    except BaseException:
        path.unlink()  # otherwise the next `init` would keep half a policy
        raise
    return True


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
    elif sorted(_lines(old := _read(path))) == sorted(_lines(text)):
        say(f"kept  {path}, which is up to date")
    else:
        copy = replace_keeping_old(path, old, text)
        _show_difference(old, text, (copy, path), say)
        say(f"wrote {path}, and kept the old one as {copy.name}")
    return False


def _install_starter(path: Path, say: Say, update: bool) -> bool:
    """Return whether the file is new. Rules that call `starter()` have nothing to update."""
    if update:
        # Rules that do not load cannot be migrated, and replacing them would drop the user's edits.
        evaluated(read_user_folder(say))
    for each in map(Path, listed(str(path.parent)) if path.parent.is_dir() else ()):
        with suppress(BrokerError):
            if each.is_file() and starter.is_called_in(_read(each)):
                say(f"kept  {each}, which calls the starter and so is up to date")
                return False
    return _install(path, f"{starter.STARTER_COMMENT}starter()\n", say, replace=update)


def _named_in_settings() -> list[tuple[str, Endpoint]]:
    """The registries that a tool uses only for some packages, as most private ones are used."""
    around = Surroundings(
        env=os.environ, placeholders=Placeholders(), writable=registries.projects, may_connect=True
    )
    tools = dict.fromkeys(("npm", "pip", "uv", "cargo"), starter.LABEL)
    return [
        (tool, (each.host, each.port)) for tool, each in search_for(around, tools, {}).registries
    ]


def _install_all(say: Say, update: bool, ask_tools: bool) -> None:
    folder = locations.config_dir()
    settings, shipped = folder / starter.SETTINGS, starter.FOLDER / starter.SETTINGS
    # Settings may confine more than the starter's do, so only an old list of ports is replaced.
    new = _install(settings, _read(shipped), say, replace=False)
    if update and (ranges := starter.with_new_ports(old := _read(settings))) != old:
        _install(settings, ranges, say, replace=True)
    elif update and not new and _lines(old := _read(settings)) != _lines(_read(shipped)):
        _show_difference(old, _read(shipped), (settings, shipped), say)
        say(f"Your settings are unchanged. Copy in what you want from {shipped}.")

    new = _install_starter(folder / "rules" / starter.RULES, say, update)
    hosts = folder / "rules" / starter.REGISTRIES
    # Rules that were already there gain no host unless the user asks for that.
    if ask_tools and (update or (new and not os.path.lexists(hosts))):
        answers = registries.discover(_named_in_settings())
        for tool, found, problem in answers:
            names = ", ".join(dict.fromkeys(name for name, _ in found))
            say(f"asked {tool}: {names or f'{problem}, so its hosts will ask'}")
        old = _read(hosts) if hosts.exists() else f"{starter.REGISTRIES_COMMENT}\n"
        _install(hosts, registries.as_rules(answers, old), say, replace=update)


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
    if args.show:
        if args.update:
            raise BrokerError("--show changes nothing, so it cannot be combined with --update")
        sys.stdout.write(starter.text())
        return 0
    initialize(update=args.update, ask_tools=not args.no_registries)
    print(_NEXT)
    return 0
