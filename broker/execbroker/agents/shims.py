"""Finding the installed program behind a shim of pnpm, mise, asdf or Volta.

A shim chooses a version by the files of the current folder, which a sandbox writes. So it is never
run, and only the user's own settings count. Nothing that a sandbox can write is read here.
"""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ..base.locations import xdg_folder
from ..base.paths import touches
from ..base.programs import read_shebang
from ..base.text import quote
from ..errors import BrokerError

_MOST_BYTES = 64 << 10
_MOST_SHIMS = 5
_PATIENCE = 30  # seconds for mise to answer
_PNPM = re.compile(r"""(?m)"\$basedir(?:_abs)?(?:/([^"$`\\\n]+)"|"/'([^'\n]+)') +"\$@"$""")
_ASDF = re.compile(r"(?m)^# asdf-plugin: ([^\s/]+) ([^\s/]+)$")
_ONLY_EXEC = re.compile(r"""#!.*\n\s*exec +("?)(/[^"'$`\\\s]+)\1 +"\$@"\s*""")
_FOR_MISE = re.compile(r"HOME|XDG_\w+_HOME|MISE_(\w+_(DIR|VERSION)|GLOBAL_CONFIG_FILE|ENV)")


class Shims:
    def __init__(self, writable: Sequence[str]) -> None:
        """`writable` has the folders that a sandbox can write."""
        self._writable = writable
        self._path = [each for each in os.get_exec_path() if self.is_users(each)]
        self._runtimes: list[str] = []
        self.passed: list[str] = []
        """The shims that have been followed."""

    def is_users(self, path: str) -> bool:
        return os.path.isabs(path) and not touches(path, self._writable)

    def follow(self, path: str) -> str:
        """The program that `path` stands for, or `path` itself if it is no known shim."""
        for _ in range(_MOST_SHIMS):
            if not self.is_users(path) or (target := self._behind(path)) is None:
                break
            if not _is_program(target):
                raise BrokerError(
                    f"the shim {quote(path)} leads to no installed program:"
                    f" install {quote(os.path.basename(path))} again"
                )
            self.passed.append(path)
            path = target
        return path

    def interpreter(self, name: str) -> str | None:
        """The one that was installed with the program last followed, or else the user's."""
        found = shutil.which(name, path=os.pathsep.join((*self._runtimes, *self._path)))
        return found and self.follow(found)

    def _behind(self, shim: str) -> str | None:
        """None if it is no shim, and "" if it leads nowhere."""
        real, name = os.path.realpath(shim), os.path.basename(shim)
        root = os.path.dirname(os.path.dirname(shim))
        if os.path.basename(real) == "volta-shim":
            return self._volta(root, name)
        if os.path.basename(real) == "mise":
            places = (f"{glob.escape(root)}/installs/*/*/{each}{name}" for each in ("bin/", ""))
            installed = [path for place in places for path in glob.glob(place)]
            return self._choose(shim, self._ask_mise(real, name), installed)
        text = self._read(real) if read_shebang(real) else ""
        if plugins := _ASDF.findall(text):
            return self._asdf(shim, root, plugins)
        if "\nbasedir=" in text and (targets := _PNPM.findall(text)):
            self._runtimes.append(folder := os.path.dirname(real))
            return os.path.join(folder, "".join(targets[-1]))
        return only[2] if (only := _ONLY_EXEC.fullmatch(text)) else None

    def _choose(self, shim: str, default: str, installed: Iterable[str]) -> str:
        """If the user has no default, it is the next on PATH, and then the newest installed."""
        name = os.path.basename(shim)
        folders = (os.path.dirname(each) for each in (*self.passed, shim))
        passed = set(map(os.path.realpath, folders))
        others = (f"{each}/{name}" for each in self._path if os.path.realpath(each) not in passed)
        newest = sorted(installed, key=_numbers, reverse=True)
        chosen = next(filter(_is_program, (default, *others, *newest)), "")
        if chosen and chosen in (default, *newest):
            self._runtimes.append(os.path.dirname(chosen))
        return chosen

    def _volta(self, root: str, name: str) -> str:
        image, user = f"{root}/tools/image", f"{root}/tools/user"
        with suppress(ValueError, LookupError, TypeError):
            if name == "node":
                version = json.loads(self._read(f"{user}/platform.json"))["node"]["runtime"]
                return f"{image}/node/{version}/bin/node"
            record = json.loads(self._read(f"{user}/bins/{name}.json"))
            self._runtimes.append(f"{image}/node/{record['platform']['node']}/bin")
            return f"{image}/packages/{record['package']}/bin/{name}"
        return ""

    def _asdf(self, shim: str, root: str, plugins: list[tuple[str, str]]) -> str:
        name = os.path.basename(shim)
        installed = {each: f"{root}/installs/{'/'.join(each)}/bin/{name}" for each in plugins}
        file = os.environ.get("ASDF_TOOL_VERSIONS_FILENAME", ".tool-versions")
        lines = self._read(os.path.expanduser(f"~/{file}")).splitlines()
        rows = [line.partition("#")[0].split() for line in lines]
        for plugin, _ in plugins:
            variable = f"ASDF_{plugin.upper().replace('-', '_')}_VERSION"
            rows.insert(0, [plugin, *os.environ.get(variable, "").split()])
        wanted = ((row[0], version) for row in rows for version in row[1:])
        default = next(filter(None, map(installed.get, wanted)), "")
        return self._choose(shim, default, installed.values())

    def _ask_mise(self, mise: str, name: str) -> str:
        """It runs with no sandbox, in the home folder, and its settings can name commands."""
        home = os.path.expanduser("~")
        env = {key: value for key, value in os.environ.items() if _FOR_MISE.fullmatch(key)}
        config = env.get("MISE_CONFIG_DIR", f"{xdg_folder('XDG_CONFIG_HOME')}/mise")
        settings = [config, *(value for key, value in env.items() if key.endswith(("DIR", "FILE")))]
        for folder, patterns in ((config, "* conf.d/*"), (home, ".tool-versions .mise* mise*")):
            for pattern in patterns.split():
                settings += glob.glob(f"{glob.escape(folder)}/{pattern}")
        if not all(map(self.is_users, settings)):
            return ""
        env |= {"PATH": os.pathsep.join(self._path) or os.defpath, "MISE_OFFLINE": "1"}
        try:
            done = subprocess.run(
                [mise, "which", name],
                cwd=home,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired):
            raise BrokerError(f"`mise which {quote(name)}` gave no answer") from None
        return "" if done.returncode else os.fsdecode(done.stdout).rstrip("\n")

    def _read(self, path: str) -> str:
        if self.is_users(path) and os.path.isfile(path):
            with suppress(OSError), open(path, "rb") as file:
                return os.fsdecode(file.read(_MOST_BYTES))
        return ""


def _is_program(path: str) -> bool:
    return os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.X_OK)


def _numbers(path: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]+", path)]
