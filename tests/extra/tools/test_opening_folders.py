"""A session in which a folder has been opened is like one that started with --read or --write."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import pytest

from execbroker import BrokerError, Settings
from execbroker.approval.program import ProgramApprover
from execbroker.runtime.folders import close_folder, open_folder
from execbroker.sandbox.backends.upkeep import Mounts
from support import EXECBROKER, PYTHON, SLOWDOWN, execbroker, script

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
    "write ~/.local/share/app",
    "read ~/notes, write ~/notes",
    "read ~/notes, write ~/notes/deep",
    "read ~/notes/deep, write ~/notes",
    "write ~/notes/deep/er, read ~/notes",
    "read ~/src, write ~/src",
    "read ~/src/other, write ~/src/other/d",
    "read TMP",
    "write TMP/inner/most",
    "write VAR",
    "read VAR/inner/most",
]


@pytest.mark.promise(
    "A folder that is opened in a running session hides and protects all that it would have at the"
    " start.",
    page="reference/sandbox.md",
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


@pytest.mark.parametrize("steps", [["write ~/notes"], ["read ~/notes", "write ~/notes"]])
async def test_a_running_job_is_guarded_and_can_be_undone(
    make_server, machine, home, workspace, steps
):
    notes = home / "notes"
    server = make_server(settings=machine)
    async with server.start_session() as session, resident(session) as ask:
        await ask("put('main.c')")  # The journal begins before the folder is opened.
        for step in steps:
            await allow(session, step.split()[0], notes)
        for name in ("a", "new", ".envrc", "deep/.envrc", "fixed/c", "deep/key.pem"):
            await ask(f"put('{notes}/{name}', 'changed')")
        assert await session.read_file(notes / "new") == b"changed"
        fill(notes, "deep/later.pem", text=HIDDEN)
        assert HIDDEN.encode() not in (await session.exec(f"cat {notes}/deep/*.pem")).stdout
    changed = {
        path.name for path in notes.rglob("*") if path.is_file() and path.read_text() == "changed"
    }
    assert changed == {"a", "new"}
    done = execbroker("undo", "--all", cwd=workspace)
    assert (notes / "a").read_text() == "text\n" and not (notes / "new").exists(), done.stderr


async def test_a_process_keeps_its_working_directory(make_server, machine, home, workspace):
    server = make_server(settings=machine, read=[home / "notes"])
    async with (
        server.start_session() as session,
        resident(session) as in_workspace,
        resident(session, cwd=home / "notes/deep") as in_notes,
    ):
        await allow(session, "write", home / "src")
        await allow(session, "write", home / "notes")
        assert await in_workspace("put('../../other/d')") is await in_notes("put('er/b')") is None
        assert await in_notes("look('key.pem'), look('../fixed/c')[1]") == [
            ["Permission denied", False],
            False,
        ]
        git(workspace, "config", "user.name", "new")  # The file loses its mount.
        await session.write_file(home / "src/other/written", b"text")
        assert await in_workspace("look('.git/config')[1]") is False


REFUSED = [
    ("write", "~", "is your home folder"),
    ("read", "~/missing", "does not exist"),
    ("read", "~/.ssh", "the sandbox hides it"),
    ("read", "~/.npmrc", "the sandbox hides it"),
    ("read", "~/notes/deep/key.pem", "the sandbox hides it"),
    ("read", "~/.local/state/execbroker", "belongs to execbroker"),
    ("write", "~/.config/execbroker", "belongs to execbroker"),
    ("write", "~/src/group/app/.git/hooks", "it is protected"),
    ("read", "~/src/group/app/planted", "a link that a sandbox could re-point"),
    ("read", "~/src/other/planted/er", "a link that a sandbox could re-point"),
    ("write", "~/bin", "and so approve itself"),
    ("write", "~/.cache", "start a new session with --write"),
    ("read", "~/.cargo", "start a new session with --read"),
    ("read", "/", "start a new session with --read"),
    ("read", "/tmp", "each sandbox's own"),
    ("read", "/var/tmp", "start a new session with --read"),
    ("read", "notes", "is not a full path"),
]


async def test_what_cannot_be_opened_is_refused_with_the_cause(make_server, machine, home):
    approver = ProgramApprover(script(home / "bin/approve", "echo deny"))
    rules = 'rule("granted", action="escalate", grant=grant(write=["~/src/other"]))'
    async with make_server(rules, settings=machine, approver=approver).start_session() as session:
        await session.exec("ln -s ~/notes planted")
        (home / "src/other/planted").symlink_to(home / "notes/deep")
        for access, given, cause in REFUSED:
            path = given.replace("~", str(home))
            assert cause in session._owner.places.cannot_open(path, access == "write")
            with pytest.raises(BrokerError, match=cause):
                await allow(session, access, path)
        assert (await session.exec("cat ~/notes/a ~/notes/deep/er/b")).stdout == b""


@pytest.mark.parametrize(
    ("options", "config", "cause"),
    [
        ({"sandbox": "landlock"}, "", 'sandbox "landlock" cannot open a folder'),
        ({"isolate": True}, "", "an isolated session"),
        ({}, 'user_rules = "tighten"', "--read is refused"),
        ({}, '[paths]\nhide = ["~/notes"]', "the administrator's paths.hide"),
    ],
)
async def test_some_sessions_refuse(make_server, machine, home, etc, options, config, cause):
    script(etc / "config.toml", config, shebang=None).chmod(0o644)
    async with make_server(**options).start_session() as session:
        with pytest.raises(BrokerError, match=cause):
            await allow(session, "read", home / "notes/deep")


async def test_a_failure_in_one_sandbox_opens_it_in_none(make_server, machine, elsewhere):
    folder = elsewhere[0] / "inner"
    async with (
        make_server(RULES, settings=machine, read=[elsewhere[0] / "k"]).start_session() as session,
        resident(session) as plain,
        resident(session, "granted") as granted,
    ):
        await granted(f"os.mkdir('{folder}'), put('{folder}/own')")
        with pytest.raises(BrokerError, match="files of their own"):
            await allow(session, "write", folder)
        assert await plain(f"look('{folder}/most/l')") == ["No such file or directory", False]
        assert (await session.exec(f"cat {folder}/most/l")).stdout == b""
        await granted(f"os.unlink('{folder}/own')")
        await allow(session, "write", folder)
        assert (await plain(f"look('{folder}/most/l')"))[1]


async def test_a_sandbox_ends_if_the_last_step_fails(make_server, machine, home, monkeypatch):
    def fail(_):
        raise OSError("the last step")

    monkeypatch.setattr("execbroker.sandbox.backends.graft.Graft.unlock", fail)
    async with make_server(settings=machine).start_session() as session:
        process = await session.spawn("sleep 600")
        with pytest.raises(BrokerError, match="the last step"):
            await allow(session, "write", home / "notes")
        with anyio.fail_after(30 * SLOWDOWN), suppress(BrokerError):
            await process.wait()


async def test_a_path_that_is_swapped_for_a_link_opens_nothing(
    make_server, machine, home, monkeypatch
):
    rules = 'rule("granted", action="escalate", grant=grant(write=["~/src/other"]))'
    (folder := home / "src/other/swapped").mkdir()
    draft = Mounts.draft

    def swap_first(*args):
        folder.rmdir()
        folder.symlink_to(home / "notes")
        return draft(*args)

    monkeypatch.setattr(Mounts, "draft", swap_first)
    async with make_server(rules, settings=machine).start_session() as session:
        await session.exec("true")
        with pytest.raises(BrokerError, match="link"):
            await allow(session, "read", folder)
        assert (await session.exec(f"cat {folder}/a ~/notes/a; echo on")).stdout == b"on\n"


async def test_a_program_in_it_escalates_no_more(make_server, machine, home, scratch):
    script(home / "bin/mark", f"touch {scratch}/marker")
    async with make_server('rule("mark", action="escalate")').start_session() as session:
        await session.exec("mark")
        (scratch / "marker").unlink()
        await allow(session, "write", home / "bin")
        await session.exec("mark")
    assert not (scratch / "marker").exists()


@pytest.mark.parametrize("place", ["HOME/src/new", "TMP/new", "TMP", "VAR"])
async def test_a_folder_that_is_gone_can_be_closed(
    make_server, machine, home, workspace, elsewhere, place
):
    top, _, rest = place.partition("/")
    folder = {"HOME": home, "TMP": elsewhere[0], "VAR": elsewhere[1]}[top] / rest
    server = make_server(RULES, settings=machine)
    async with server.start_session() as session, resident(session) as ask:
        for _ in range(2):
            fill(folder, ".git/hooks/x")
            await allow(session, "write", folder)
            assert await ask(f"put('{folder}/file')") is None and (folder / "file").exists()
            shutil.rmtree(folder)
            await close_folder(session._owner, str(folder))
            assert await ask(f"os.path.exists('{folder}')") is False
            fill(folder, "file", ".git/hooks/x", text=HIDDEN)
            result = await session.exec(f"cat {folder}/file; granted -c 'print(1)'")
            assert result.stdout == b"1\n"
        await session.exec("rm main.c")
    done = execbroker("undo", cwd=workspace)
    assert (workspace / "main.c").exists(), done.stderr


@pytest.mark.promise("A token is hidden in a writable folder.", under="credential files")
@pytest.mark.parametrize("when", ["start", "later"])
async def test_a_token_in_a_settings_file_stays_hidden(make_server, machine, home, when):
    text = f"[global]\ntimeout = 7\nindex-url = https://me:{HIDDEN}@index.example/simple"
    fill(home, ".config/pip/pip.conf", text=text)
    write = [home / ".config"] * (when == "start")
    async with make_server(settings=machine, write=write).start_session() as session:
        await allow(session, "write", home / ".config")
        result = await session.exec("cd ~/.config; touch new; mv pip old; cat */pip.conf")
    assert (home / ".config/new").exists()
    assert b"timeout = 7" in result.stdout and HIDDEN.encode() not in result.stdout


async def test_no_hint_offers_what_a_login_runs(make_server, home):
    fill(home, ".config/autostart/a")
    async with make_server().start_session() as session:
        for path in (".zshenv", ".config/autostart/b", ".config/new"):
            hint = (await session.exec(f"echo x >> ~/{path}")).hint
            assert "yourself" in hint and "--write" not in hint


async def test_tools_still_make_their_own_folders(make_server, machine, home):
    async with make_server().start_session() as session, resident(session) as ask:
        await allow(session, "write", home / ".config")
        assert await ask(f"attempt(os.mkdir, '{home}/.new')") is None
        await allow(session, "read", home)
        assert await ask(f"attempt(os.mkdir, '{home}/.cache/new')") is None
    assert not (home / ".new").exists() and not (home / ".cache/new").exists()


async def test_a_file_is_still_open_after_an_editor_has_saved_it(make_server, machine, home):
    async with make_server().start_session() as session:
        await session.exec("true")
        await allow(session, "read", home / "plan.txt")
        script(home / "plan.new", "saved", shebang=None).rename(home / "plan.txt")
        assert await session.read_file(home / "plan.txt") == b"saved\n"


@pytest.mark.promise(
    "What is hidden in a folder is never open, even while the folder is opened.",
    page="reference/sandbox.md",
)
async def test_there_is_no_window_while_sandboxes_come_and_go(make_server, machine, home):
    folders = [home / f"many/{number}" for number in range(6)]
    for folder in folders:
        fill(folder, "open")
        fill(folder, "key.pem", text=HIDDEN)
    config = script(home / "hide.toml", '[paths]\nhide = ["~/many/*/*.pem"]', shebang=None)
    files = [f"{folder}/{name}" for folder in folders for name in ("key.pem", "open")]
    until_open = f"iter(lambda: os.access('{files[-1]}', os.R_OK), True)"
    notices, opened = [], []
    server = make_server(RULES, settings=Settings.load(config), on_notice=notices.append)

    async def pry():
        seen = await ask(f"[*{{look(path)[0] for _ in {until_open} for path in {files}}}]")
        assert HIDDEN not in str(seen)

    async def come_and_go():
        while len(wanted := opened[:]) < len(folders):
            code = f"import sys; [open(each + '/open') for each in {wanted}]"
            result = await session.exec(["granted", "-I", "-S", "-c", code])
            assert (result.exit_code, result.stderr) == (0, b"")

    async with (
        server.start_session() as session,
        resident(session) as ask,
        anyio.create_task_group() as tasks,
    ):
        for task in (pry, come_and_go, come_and_go):
            tasks.start_soon(task)
        for number, folder in enumerate(folders):
            await allow(session, "write" if number % 2 else "read", folder)
            opened.append(str(folder))
            await session.exec("granted -I -S -c pass")
    assert notices == []


SUBMOUNTS = """
import anyio, os, subprocess, sys
from execbroker import EscalateServer, Settings
from execbroker.runtime.folders import open_folder
os.chdir(os.path.expanduser("~/notes"))
for name, how in (("fixed", "rw"), ("deep/er", "rw"), ("deep/in.pem", "rw"), ("locked", "ro")):
    os.makedirs(name, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", name], check=True)
    open(f"{name}/x", "w").write(name + " ")
    subprocess.check_call(["mount", "--options-mode=ignore", "-o", f"remount,bind,{how}", name])
async def main():
    settings = Settings.load(os.path.expanduser("~/.config/execbroker/config.toml"))
    async with EscalateServer(workspace=sys.argv[1], settings=settings).start_session() as session:
        await session.exec("true")
        for access in sys.argv[2:]:
            await open_folder(session._owner, os.getcwd(), write=access == "write")
        probe = "cd ~/notes; for x in */x */*/x; do cat $x && test -w $x && echo -n 'w '; done"
        print((await session.exec(probe)).stdout.decode())
anyio.run(main)
"""


@pytest.mark.parametrize("steps", [["write"], ["read", "write"]])
def test_the_machines_mounts_in_it_are_hidden_and_protected(machine, workspace, steps):
    argv = ["unshare", "-Urm", sys.executable, "-c", SUBMOUNTS, workspace, *steps]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=100 * SLOWDOWN)
    assert done.stdout.split() == ["fixed", "locked", "deep/er", "w"], done.stderr


AGENT = """
[[folder]]
path = "~/.helper"
write = ["chats/"]
files."login.json" = { login = true, save = ["*"] }
"""
WORK = """
look() {
    for f in ~/.helper/{login.json,chats/c,new} ~/notes/{a,deep/key.pem} ~/src/other/d ~/.npmrc; do
        line=; read -r line <$f; echo "${f#~} $line $([ -w $f ] && echo writable)"
    done 2>/dev/null
}
echo own >~/.helper/new; echo ready; read -r _
look; bash -c "$(declare -f look); look"
"""


def test_an_agent_and_its_commands_get_it_from_the_command_line(machine, home, workspace):
    fill(home, ".helper/chats/c")
    fill(home, ".helper/login.json", text='{"token": "dummy-login"}')
    script(home / ".config/execbroker/agents/helper.toml", AGENT, shebang=None)
    script(home / ".config/execbroker/rules/own.rules", "", shebang=None)
    script(home / "bin/helper", 'eval "$1"', "#!/bin/bash")
    flags = ["--write", str(home / "src"), "--read", str(home)]

    def run(at_start, later):
        argv = [*EXECBROKER, "agent", *at_start, "helper", WORK]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(argv, cwd=workspace, **pipes) as agent:
            assert agent.stdout.readline() == "ready\n"
            for words, cause in later:
                done = execbroker("allow", *words, cwd=workspace, text=True)
                assert cause in done.stderr and bool(done.returncode) == bool(cause), done.stderr
            return agent.communicate("\n", timeout=100 * SLOWDOWN)[0]

    refused = [
        (["--write", home / ".helper"], "agent's own"),
        (["--write", home / "bin"], "itself"),
    ]
    seen = run([], [*refused, (flags, "")])
    assert seen == run(flags, [])
    assert (seen.count("dummy-login"), seen.count("/d text writable")) == (1, 2)
