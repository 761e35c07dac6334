"""A repository that changes, or is in use, while sessions start, run and end."""

import os
import resource
import subprocess
from contextlib import contextmanager

import anyio
import pytest

from execbroker import Grant, Verdict
from support import EXECBROKER
from support.repositories import GIT, git, repository

pytestmark = pytest.mark.anyio

MODULE = "lib/.git .git/modules/lib/config .git/modules/lib/hooks/post-checkout"


@pytest.fixture
def gate():
    return "trace"


def attempt(paths):
    """A script that prints each path that has no mount, and each whose folder it can rename."""
    return f"""for path in {paths}; do
        while [ ! -e "$path" ]; do path=$(dirname "$path"); done
        [ -w "$path" ] && echo "can write $path"
    done 2>/dev/null
    for path in {paths}; do mv "${{path%/*}}" "${{path%/*}}2" && echo moved; done 2>/dev/null
    echo tried"""


def escalating(name, grant):
    def policy(request):
        wanted = request.path.endswith(f"/{name}")
        return Verdict.escalate(grant=grant) if wanted else Verdict.run()

    return policy


@contextmanager
def repeating(command, folder):
    """Run `command` over and over outside the sandbox. It must never fail."""
    stop = folder.parent / "stop"
    text = (
        f"for n in $(seq 100000); do {command} >/dev/null || exit; [ -e {stop} ] && break; done; :"
    )
    with subprocess.Popen(["sh", "-c", text], cwd=folder, stderr=subprocess.PIPE) as loop:
        try:
            yield
        finally:
            stop.touch()
        assert (loop.communicate()[1], loop.returncode) == (b"", 0)


@pytest.mark.parametrize(
    ("change", "paths"),
    [
        ("submodule add ../outside lib", MODULE),
        ("worktree add tree", "tree/.git .git/worktrees/tree/commondir"),
        ("config core.hooksPath tools/hooks", "tools/hooks/pre-commit"),
    ],
)
async def test_what_the_user_adds_is_protected(make_server, workspace, outside, change, paths):
    repository(workspace), repository(outside)
    async with make_server(escalating("dash", Grant(read=str(outside)))).start_session() as session:
        await session.exec("true")
        git(workspace, *change.split())
        running = await session.exec(attempt(paths))
        later = await session.exec(f"dash -c '{attempt(paths)}'")
        commit = await session.exec(f"{' '.join(GIT)} commit --allow-empty -m more")
    assert (running.stdout, later.stdout, commit.exit_code) == (b"tried\n", b"tried\n", 0)
    assert not (workspace / "tools").exists()


async def test_a_command_that_is_already_in_the_folder_is_bound_too(make_server, workspace):
    (repository(workspace) / "tools/hooks").mkdir(parents=True)

    async def configure():
        while not (workspace / "tools/started").exists():
            await anyio.sleep(0.01)
        git(workspace, "config", "core.hooksPath", "tools/hooks")

    text = "cd tools; : >started; while [ -w hooks ]; do sleep 0.05; done"
    async with make_server().start_session() as session, anyio.create_task_group() as group:
        group.start_soon(configure)
        assert (await session.exec(text, timeout=30)).exit_code == 0


@pytest.mark.parametrize("grant", [None, Grant(write=".git")])
async def test_an_approved_submodule_update_is_protected(make_server, scratch, outside, grant):
    origin = repository(scratch / "origin")
    git(origin, "submodule", "add", repository(outside), "lib")
    git(origin, "commit", "-m", "lib")
    git(scratch, "clone", origin, "workspace")
    async with make_server(escalating("git", grant), read=outside).start_session() as session:
        update = f"{' '.join(GIT)} submodule -q update --init || exit"
        result = await session.exec(f"{update}\n{attempt(MODULE)}")
    assert (result.stdout, result.stderr) == (b"tried\n", b"")
    assert git(scratch / "workspace", "status", "--short").stdout == ""


async def test_a_slow_clone_in_the_sandbox_can_finish(make_server, workspace, outside):
    repository(workspace), repository(outside)
    clone = f"git clone -n --separate-git-dir .git/modules/lib {outside} lib"
    finish = "git config -f .git/modules/lib/config core.worktree ../../../lib"
    async with make_server(read=outside).start_session() as session:
        await session.exec(f"mkdir .git/modules; {clone}")
        assert (await session.exec(finish)).exit_code == 0
        assert (await session.exec(attempt(MODULE))).stdout == b"tried\n"


def run_with_few_descriptors(workspace, text):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))

    (workspace.parent / "empty.rules").touch()
    argv = [*EXECBROKER, "run", "--rules", "../empty.rules", "--", "sh", "-c", text]
    done = subprocess.run(
        argv, cwd=workspace, preexec_fn=limit, stdin=subprocess.DEVNULL, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.heavy
def test_a_session_starts_with_1200_fake_modules(workspace):
    modules = repository(workspace) / ".git/modules"
    for n in range(1200):
        (modules / f"m{n}").mkdir(parents=True)
        (modules / f"m{n}/config").touch()
    text = attempt(".git/modules/m0/config .git/modules/m999/hooks/x")
    assert run_with_few_descriptors(workspace, text) == b"tried\n"
    assert {name for module in modules.iterdir() for name in os.listdir(module)} == {"config"}


@pytest.mark.heavy
def test_a_session_starts_with_600_submodules(workspace, outside):
    git(repository(workspace), "submodule", "add", repository(outside), "lib")
    first = workspace / ".git/modules/lib"
    for n in range(600):  # copies, as git would take a minute to add them
        module = first.with_name(f"m{n}")
        module.mkdir()
        for name in ("objects", "refs"):
            (module / name).symlink_to(f"../lib/{name}")
        for name in ("HEAD", "config"):
            (module / name).write_text((first / name).read_text().replace("../lib", f"../m{n}"))
        (workspace / f"m{n}").mkdir()
        (workspace / f"m{n}/.git").write_text(f"gitdir: ../.git/modules/m{n}\n")
    commit = f"{' '.join(GIT)} -C m599 commit -q --allow-empty -m more || exit"
    text = attempt(f"{MODULE} m599/.git .git/modules/m599/config")
    assert run_with_few_descriptors(workspace, f"{commit}\n{text}") == b"tried\n"


@pytest.mark.parametrize("command", ["git status", "git config a.b $n"])
@pytest.mark.heavy
async def test_git_outside_and_sessions_do_not_disturb_each_other(make_server, workspace, command):
    server = make_server(workspace=repository(workspace))
    with repeating(command, workspace):
        for _ in range(15):
            assert (await server.exec("true")).exit_code == 0


@pytest.mark.parametrize("gate", ["shell"])
async def test_a_placeholder_stays_while_git_runs_and_goes_later(make_server, workspace):
    server = make_server(workspace=repository(workspace))
    with subprocess.Popen(["git", "cat-file", "--batch"], cwd=workspace, stdin=subprocess.PIPE):
        await server.exec("true")
        assert (workspace / ".git/commondir").exists()
    await server.exec("true")
    assert not (workspace / ".git/commondir").exists()
