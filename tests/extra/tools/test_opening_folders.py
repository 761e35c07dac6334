"""A session in which a folder has been opened is like one that started with --read or --write."""

import itertools
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from execbroker import Settings
from execbroker.runtime.folders import open_folder
from support import PYTHON, SLOWDOWN, script

pytestmark = pytest.mark.anyio

# It runs each line that appears in its folder as Python, and leaves the value beside it.
RESIDENT = """
import itertools, json, os, subprocess, sys, time
def attempt(action, *args):
    try:
        return action(*args)
    except OSError as error:
        return error.strerror
def look(path):
    read = lambda: sorted(os.listdir(path)) if os.path.isdir(path) else str(open(path, "rb").read())
    return attempt(read), os.access(path, os.W_OK)
def put(path, text="new"):
    def write():
        with open(path, "w") as file:
            file.write(text)
    return attempt(write)
for turn in itertools.count():
    while not os.path.exists(order := f"{sys.argv[1]}/{turn}"):
        time.sleep(0.005)
    put(f"{order}.draft", json.dumps(eval(open(order).read())))
    os.rename(f"{order}.draft", f"{order}.done")
"""
RULES = 'rule("granted", action="escalate", grant=grant(network=True))'
HIDDEN = "dummy-secret"


@pytest.fixture
def gate():
    return "trace"


def git(folder, *args):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
    subprocess.run(["git", "-C", folder, *identity, *args], check=True, capture_output=True)


def fill(folder, *names, text="text"):
    for name in names:
        script(folder / name, text, shebang=None)


@pytest.fixture
def workspace(home):
    fill(path := home / "src/group/app", "main.c", ".envrc")
    git(path, "init")
    git(path, "commit", "--allow-empty", "-m", "first")
    return path


@pytest.fixture
def elsewhere():
    """A new folder in the machine's /tmp, and one in its /var/tmp."""
    made = [Path(tempfile.mkdtemp(dir=top)).resolve() for top in ("/tmp", "/var/tmp")]
    yield made
    for folder in made:
        shutil.rmtree(folder)


@pytest.fixture
def machine(home, workspace, elsewhere, monkeypatch):
    """A lived-in machine. Gives the settings, in which some paths are hidden or protected."""
    fill(home, "notes/a", "notes/deep/er/b", "notes/fixed/c", "notes/.envrc", "plan.txt")
    fill(home, "src/other/d", "src/group/lib/e", ".config/tool/f", ".ssh/config", ".cargo/rest")
    fill(home, ".cargo/registry/g", ".cache/pip/h", ".local/share/app/i", ".local/bin/j")
    secrets = ".ssh/id_ed25519", ".aws/credentials", ".config/gh/hosts.yml", "notes/deep/key.pem"
    fill(home, *secrets, "src/group/lib/key.pem", text=HIDDEN)
    fill(home, ".npmrc", text=f"fund=false\n//registry.example/:_authToken={HIDDEN}")
    fill(home, ".gitconfig", text="[user]\nname = t")
    (home / "shortcut").symlink_to("notes/deep")
    git(workspace, "worktree", "add", "../topic")
    for folder in elsewhere:
        fill(folder, "k", "inner/most/l")
    script(home / "bin/granted", f'exec {PYTHON} "$@"')
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    config = home / ".config/execbroker/config.toml"
    text = '[paths]\nhide = ["~/notes/*/*.pem", "../lib/*.pem"]\nprotect = ["~/notes/fixed"]'
    return Settings.load(script(config, text, shebang=None))


@asynccontextmanager
async def resident(session, program=PYTHON, cwd=None):
    """A process that keeps running. Gives a function that has it evaluate an expression."""
    folder, turns = Path(tempfile.mkdtemp(dir=session.tmpdir)), itertools.count()

    async def ask(expression):
        (folder / "draft").write_text(expression)
        done = (folder / "draft").rename(folder / str(next(turns))).with_suffix(".done")
        with anyio.fail_after(30 * SLOWDOWN):
            while not done.exists():
                await anyio.sleep(0.005)
        return json.loads(done.read_text())

    script(folder / "resident.py", RESIDENT, shebang=None)
    process = await session.spawn(f"{program} -I -S {folder}/resident.py {folder}", cwd=cwd)
    try:
        await ask("0")
        yield ask
    finally:
        process.kill()


async def allow(session, access, path):
    return await open_folder(session._owner, str(path), write=access == "write")


def everything(*tops):
    """Less what differs from one session to the next."""
    found = []
    for top in tops:
        found += [top, *top.rglob("*")]
    own = ("/.cache/execbroker/", "/state/execbroker/", "/objects/", ".sample")
    return [str(path) for path in found if not any(part in str(path) for part in own)]


CASES = [
    "read ~/notes",
    "write ~/notes",
    "read ~/notes/deep/er",
    "write ~/notes/deep",
    "read ~/plan.txt",
    "write ~/plan.txt",
    "read ~/shortcut",
    "read ~/src",
    "write ~/src",
    "write ~/src/group/topic",
    "read ~",
    "write ~/.config",
    "read ~/.ssh/config",
    "write ~/.cargo",
    "write ~/.cache",
    "write ~/.local/share/app",
    "read ~/notes, write ~/notes",
    "read ~/notes, write ~/notes/deep",
    "read ~/notes/deep, write ~/notes",
    "write ~/notes/deep/er, read ~/notes",
    "read ~/src, write ~/src",
    "read TMP",
    "write TMP/inner/most",
    "write VAR",
    "read VAR/inner/most",
]


@pytest.mark.promise(
    "A folder that is opened in a running session hides and protects all that it would have at the"
    " start."
)
@pytest.mark.parametrize("case", CASES)
async def test_it_is_as_if_the_session_had_started_so(make_server, machine, home, elsewhere, case):
    case = case.replace("TMP", str(elsewhere[0])).replace("VAR", str(elsewhere[1]))
    steps = [step.replace("~", str(home)).split() for step in case.split(", ")]
    paths = [*everything(home, *elsewhere), f"{home}/shortcut/er/b"]
    if case == "read ~":  # A new session has other overlays there, which cannot be changed later.
        overlaid = f"{home}/.cache", f"{home}/.cargo", f"{home}/.local"
        paths = [path for path in paths if not path.startswith(overlaid)]
    survey = f"{{path: look(path) for path in {paths}}}"
    flags = {key: [path for access, path in steps if access == key] for key in ("read", "write")}
    async with (
        make_server(RULES, settings=machine).start_session() as session,
        resident(session) as plain,
        resident(session, "granted") as granted,
    ):
        before = await plain(survey)
        for access, path in steps:
            assert await allow(session, access, path)
            assert not await allow(session, access, path)
        await session.reload_rules()
        await session.exec("true")  # The upkeep runs before each command.
        seen = [await plain(survey), await granted(survey)]
        async with resident(session, "granted") as later:
            seen.append(await later(survey))
    async with (
        make_server(RULES, settings=machine, **flags).start_session() as session,
        resident(session) as plain,
        resident(session, "granted") as granted,
    ):
        expected = [await plain(survey), *[await granted(survey)] * 2]
    assert seen[0] != before and HIDDEN not in str(seen)
    for ours, theirs in zip(seen, expected, strict=True):
        differences = [f"{p}: {ours[p]}, not {theirs[p]}" for p in paths if ours[p] != theirs[p]]
        assert not differences, "\n".join(differences)
