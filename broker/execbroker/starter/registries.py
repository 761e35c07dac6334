"""Asking the installed package managers which registries they use.

No list of registries is shipped, so a private mirror is found in the same way as a public one.
The tools run outside the sandbox, and nothing of the current project may influence them.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..base import locations
from ..base.paths import within
from . import TOOLS_COMMENT, indexes
from .indexes import Endpoint, endpoint

TOOL_SECONDS = 20.0
_MAX_OUTPUT = 1 << 20
_URL = r"https?://[^\s'\"`,|()]+"
_QUIET = {
    "COLUMNS": "10000",  # pip would otherwise wrap an address in its help.
    "NO_COLOR": "1",
    "COREPACK_ENABLE_NETWORK": "0",
    "RUSTUP_AUTO_INSTALL": "0",
    "GOTOOLCHAIN": "local",
    "npm_config_update_notifier": "false",
}


class Found(NamedTuple):
    """What one tool said. With no hosts, `problem` says why."""

    tool: str
    hosts: tuple[Endpoint, ...]
    problem: str = ""


class _Tool:
    def __init__(self, program: str, folder: str, env: dict[str, str]) -> None:
        self._program, self._env = program, env
        self.folder = Path(folder)

    def says(self, *args: str, **variables: str) -> str:
        """Both of its streams, whatever its status. Some tools name a registry only in an error."""
        # A pipe could be held open by a daemon that the tool leaves behind.
        with tempfile.TemporaryFile(dir=self.folder) as output:
            process = subprocess.Popen(
                [self._program, *args],
                cwd=self.folder,
                env=self._env | {"PWD": str(self.folder)} | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                process.wait(TOOL_SECONDS)
            except BaseException:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                raise
            output.seek(0)
            return output.read(_MAX_OUTPUT).decode(errors="replace")


def _urls(lines: str, text: str) -> list[str]:
    """The addresses in those parts of `text` that match `lines`."""
    return [url for part in re.findall(lines, text, re.MULTILINE) for url in re.findall(_URL, part)]


_ALONE = r"^https?://\S+$"


def _pip(tool: _Tool) -> list[str]:
    index = _urls(r"Package\s+Index\s+\(default\s+\S+", tool.says("download", "--help"))
    extra = _urls(r"^\S+index-url=.*", tool.says("config", "list").replace("\\n", " "))
    return index + extra


def _uv(tool: _Tool) -> list[str]:
    python = os.path.realpath("/proc/self/exe")
    args = ("--offline", "--no-cache", "--no-header", "--emit-index-url", "--python", python)
    return _urls(r"^--(?:extra-)?index-url .*", tool.says("pip", "compile", *args, "-"))


def _npm(tool: _Tool) -> list[str]:
    return _urls(r'^\s*"(?:@[^"]+:)?registry": .*', tool.says("config", "list", "--json"))


def _pnpm(tool: _Tool) -> list[str]:
    return _urls(_ALONE, tool.says("config", "get", "registry"))


def _yarn(tool: _Tool) -> list[str]:
    return _pnpm(tool) or _urls(_ALONE, tool.says("config", "get", "npmRegistryServer"))


def _cargo(tool: _Tool) -> list[str]:
    """Stable cargo prints no settings, so it gets a download that fails before it connects."""
    (tool.folder / "Cargo.toml").write_text(
        '[package]\nname = "a"\nversion = "0.0.0"\n[lib]\npath = "a.rs"\n'
        '[dependencies]\nlibc = "*"\n[workspace]\n'
    )
    home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    settings = [path for path in (home / "config.toml", home / "config") if path.is_file()]
    said = tool.says(
        "generate-lockfile",
        *(f"--config={path}" for path in settings),
        "--config=http.proxy='unusable://'",
        "--config=net.retry=0",
        CARGO_HOME=str(tool.folder / "home"),
        CARGO_LOG="cargo::sources::registry=debug",  # An older cargo names the address only there.
    )
    urls = _urls(r"download from `.*|\] fetch \S+", said)
    return [url.removesuffix("config.json") for url in urls]


def _go(tool: _Tool) -> list[str]:
    proxy, _, sums = tool.says("env", "GOPROXY", "GOSUMDB").partition("\n")
    # The checksum database is "off", or NAME[+KEY] and perhaps an address.
    named = re.fullmatch(r"([\w-]+(?:\.[\w-]+)+)(?:\+\S+)?\s*", sums)
    return re.findall(_URL, f"{proxy} {f'https://{named[1]}' if named else sums}")


def _maven(tool: _Tool) -> list[str]:
    said = tool.says("--offline", "--batch-mode", f"-Dmaven.repo.local={tool.folder}", "a:b:1:c")
    return _urls(r"Cannot access \S+ \(\S+\) in offline mode", said)


def _gem(tool: _Tool) -> list[str]:
    return _urls(_ALONE, tool.says("sources", "--list"))


class _Kind(NamedTuple):
    programs: tuple[str, ...]
    registries: Callable[[_Tool], list[str]]
    downloads: tuple[str, str] | None = None


_KINDS = (
    _Kind(("pip", "pip3"), _pip, indexes.PYTHON),
    _Kind(("uv",), _uv, indexes.PYTHON),
    _Kind(("npm",), _npm, indexes.NPM),
    _Kind(("pnpm",), _pnpm, indexes.NPM),
    _Kind(("yarn",), _yarn, indexes.NPM),
    _Kind(("cargo",), _cargo, indexes.CARGO),
    _Kind(("go",), _go),
    _Kind(("mvn",), _maven),
    _Kind(("gem",), _gem),
)


def built_in_address(name: str, program: str, env: Mapping[str, str]) -> str:
    """Where npm, yarn, uv or cargo sends a token if no setting says. This uses no network."""
    own = ("npm_config_", "yarn_", "uv_")
    env = {k: v for k, v in env.items() if not k.lower().startswith(own)} | _QUIET
    with _neutral_folder() as folder, suppress(subprocess.TimeoutExpired):
        tool = _Tool(program, folder, env | {"PAGER": "cat", "MANPAGER": "cat"})
        if name == "uv":
            said = tool.says("help", "publish")
            urls = _urls(r"Defaults\s+to\s+\S+\s+publish\s+URL\s+\S+", said)
        elif name == "cargo":
            urls = _urls(r"https://[^/\s]+/me\b", tool.says("help", "login"))
        else:
            unread = {f"npm_config_{each}config": f"{folder}/{each}" for each in ("user", "global")}
            tool = _Tool(program, folder, env | unread | {"YARN_RC_FILENAME": "unread.yml"})
            urls = _yarn(tool) if name == "yarn" else _pnpm(tool)
        return next((url.rstrip(">.") for url in urls), "")
    return ""


def _neutral_folder() -> tempfile.TemporaryDirectory[str]:
    # Tools read settings from the folders above their own, and anyone can write those into /tmp.
    locations.state_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=locations.state_dir(), ignore_cleanup_errors=True)


def projects() -> list[str]:
    """The folders around the current one in which an agent could have written."""
    home = os.path.realpath(Path.home())
    found = []
    with suppress(OSError):
        here = Path.cwd()
        found = [here, *(folder for folder in here.parents if os.path.exists(folder / ".git"))]
    return [str(folder) for folder in found if not within(home, str(folder))]


def _neutral_path() -> Iterator[str]:
    """PATH, without the folders that belong to a project."""
    roots = projects()
    for entry in filter(os.path.isabs, os.get_exec_path()):
        real = os.path.realpath(entry)
        local = os.path.exists(f"{real}/../pyvenv.cfg") or real.endswith("/node_modules/.bin")
        if not local and not any(within(path, root) for path in (entry, real) for root in roots):
            yield entry


def _ask(kind: _Kind, parent: str, env: dict[str, str]) -> Found | None:
    paths = (shutil.which(name, path=env["PATH"]) for name in kind.programs)
    if (program := next(filter(None, paths), None)) is None:
        return None
    name = kind.programs[0]
    try:
        urls = kind.registries(_Tool(program, tempfile.mkdtemp(dir=parent), env))
    except subprocess.TimeoutExpired:
        return Found(name, (), f"it did not answer in {TOOL_SECONDS:g} s")
    except OSError as error:
        return Found(name, (), f"it did not start ({error.strerror})")
    hosts = []
    for url in dict.fromkeys(urls):
        if host := endpoint(url):
            hosts += [host, *(indexes.downloads(url, *kind.downloads) if kind.downloads else ())]
    return Found(name, tuple(dict.fromkeys(hosts)), "" if hosts else "it named no registry")


def discover(named: Iterable[tuple[str, Endpoint]] = ()) -> list[Found]:
    """Ask all the installed tools at once. `named` has what the user's settings name for each."""
    env = {k: v for k, v in os.environ.items() if k not in ("VIRTUAL_ENV", "OLDPWD")}
    env |= _QUIET | {"PATH": os.pathsep.join(_neutral_path())}
    with _neutral_folder() as top, ThreadPoolExecutor(len(_KINDS)) as pool:
        answers = {f.tool: f for f in pool.map(lambda kind: _ask(kind, top, env), _KINDS) if f}
    for tool, host in named:
        if tool in answers and host not in answers[tool].hosts:
            answers[tool] = Found(tool, (*answers[tool].hosts, host))
    return list(answers.values())


def as_rules(answers: list[Found], old: str) -> str:
    """The rules file `old`, with these answers in place of the lines that `init` wrote earlier.

    Of each address it holds only the host and port, and so never a login.
    """
    written = rf'registry\("[^"]+", port=\d+\) *{TOOLS_COMMENT}'
    lines = [line for line in old.splitlines() if not re.fullmatch(written, line)]
    # A host whose line the user changed or commented out must not come back as it was.
    mentioned = set(re.findall(r"""["']([^"'\s]+)["']""", "\n".join(lines)))
    tools: dict[Endpoint, list[str]] = {}
    for found in answers:
        for host in found.hosts:
            tools.setdefault(host, []).append(found.tool)
    for (name, port), users in tools.items():
        call = f"registry({json.dumps(name)}, port={port})"
        if name not in mentioned or re.search(rf"(?m)^{re.escape(call)} *{TOOLS_COMMENT}\r?$", old):
            lines.append(f"{call}  # {', '.join(users)}")
    return "\n".join(lines) + "\n"
