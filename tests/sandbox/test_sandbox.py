"""The default profile under real bubblewrap."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from execbroker.base import locations
from execbroker.errors import SandboxError
from execbroker.sandbox import Scratch, Writable, choose_backend, default_profile, find_workspace
from execbroker.sandbox.entries import Effect, Entry, Origin
from execbroker.sandbox.patterns import with_readable
from support import require, script
from support.repositories import GIT, git, repository

COMMIT = f"echo x >>file && git add file && {' '.join(GIT)} commit -qm more"


@pytest.fixture
def session():
    folder = Scratch()
    yield folder
    folder.remove()


@pytest.fixture
def profile(workspace, session):
    def make(root=workspace, read=(), **own):
        found = with_readable(find_workspace(root), (), read, print)
        return default_profile(found, tmpdir=session.tmpdir, **own)

    return make


@contextmanager
def started(profile, text, backend="auto"):
    command = ["/bin/sh", "-c", f'cd "$0" || exit 99\n{text}', profile.workspace.root]
    env = {"PATH": "/usr/bin:/bin", "HOME": os.environ["HOME"], "PY": sys.executable, **profile.env}
    with (
        choose_backend(backend, profile.workspace).launch(profile, command) as launch,
        subprocess.Popen(
            launch.argv,
            pass_fds=launch.pass_fds,
            env=env,
            start_new_session=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        yield process


def run(profile, text, backend="auto"):
    """The output of a script that must succeed."""
    with started(profile, text, backend) as process:
        output = process.communicate()[0]
    assert process.returncode == 0
    return output


def changeable(profile, *paths):
    """Those of `paths` that the sandbox can write or rename."""
    test = '{ (echo >>"$p") || mv "$p" "$p.moved"; } 2>/dev/null && echo "$p"'
    return run(profile, f"for p in {' '.join(map(str, paths))}; do {test}; done; :").split()


def listing(folder):
    return sorted(folder.rglob("*"))


def connects(profile, address, family="AF_UNIX"):
    code = f"import socket as s; print(s.socket(s.{family}).connect_ex({address!r}))"
    return run(profile, f'"$PY" -Sc "{code}"') == "0\n"


@pytest.mark.promise(
    "There are no capabilities, and no user namespace to get them from.",
    under="write only the workspace",
)
def test_the_command_is_pid_1_with_no_capabilities_or_stray_descriptors(profile):
    assert run(profile(), "echo $$; ls /proc/1/fd; :").split() == ["1", "0", "1", "2"]
    assert {
        int(line.split()[1], 16) for line in run(profile(), "grep ^Cap /proc/1/status").splitlines()
    } == {0}


@pytest.mark.promise(
    "By default, writes land only in the workspace, the temporary folders and the cache.",
    under="write only the workspace",
)
def test_writes_land_only_in_the_workspace_tmpdir_and_cache(profile, workspace, outside, home):
    made = profile()
    private = f"/tmp/{outside.parent.name}"
    run(made, f"touch a $TMPDIR/a $XDG_CACHE_HOME/a {private} /dev/shm/{outside.parent.name}")
    run(made, f"! touch {outside}/a && ! touch ~/a && ! touch /run/execbroker-test")
    assert all(Path(folder, "a").exists() for folder in (workspace, *made.env.values()))
    assert not any(map(os.path.exists, (private, outside / "a", home / "a")))


def test_the_cache_is_kept_per_workspace(profile, outside):
    run(profile(), "touch $XDG_CACHE_HOME/a")
    assert run(profile(), "ls $XDG_CACHE_HOME") == "a\n"
    assert run(profile(outside), "ls $XDG_CACHE_HOME") == ""


def test_a_cache_in_the_workspace_cannot_be_pointed_elsewhere(
    profile, workspace, outside, monkeypatch
):
    (workspace / "cache").symlink_to(outside)
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace / "cache"))
    run(profile(), "touch $XDG_CACHE_HOME/a")
    assert listing(outside) == []


def test_another_sessions_folder_is_out_of_sight(profile):
    other = Scratch()
    run(profile(), f"! test -e {other.path}")
    other.remove()


def test_kernel_settings_are_not_writable_even_for_root(profile):
    controls = "/proc/sys/kernel/core_pattern /proc/sys/vm /proc/sysrq-trigger /proc/irq"
    assert run(profile(), f"find {controls} -writable; :") == ""


def test_ordinary_work_just_works(profile, workspace):
    (workspace / "work.py").write_text(
        "import os, socket\n"
        "os.openpty()\n"
        "os.makedirs('a/b'); open('a/f', 'w').close()\n"
        "os.rename('a/f', 'a/b/f'); os.link('a/b/f', 'g')\n"
        "server = socket.create_server(('127.0.0.1', 0))\n"
        "socket.create_connection(server.getsockname())\n"
        "for name in ('s', '/tmp/s', os.environ['TMPDIR'] + '/s', '\\0s'):\n"
        "    server = socket.socket(socket.AF_UNIX); server.bind(name); server.listen()\n"
        "    socket.socket(socket.AF_UNIX).connect(name)\n"
    )
    repository(workspace)
    run(profile(), f'"$PY" -S work.py && {COMMIT} && git checkout -qb x && git gc -q')
    assert git(workspace, "log", "--format=%s").stdout.split() == ["more", "first"]


@pytest.mark.promise(
    "The machine's network and sockets are out of reach.", under="the machine's sockets"
)
def test_the_hosts_loopback_is_reached_only_with_the_network(profile):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert not connects(profile(), server.getsockname(), "AF_INET")
        assert connects(replace(profile(), network=True), server.getsockname(), "AF_INET")


@pytest.mark.promise(
    "The machine's network and sockets are out of reach.", under="the machine's sockets"
)
@pytest.mark.parametrize("folder", ["outside", "workspace"])
def test_a_host_socket_is_reached_only_if_the_profile_names_it(profile, scratch, folder, outside):
    gaps = choose_backend("bwrap").gaps()
    require(not any("Landlock" in gap for gap in gaps), "needs Landlock ABI 9")
    path = str(scratch / folder / "s")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()
        assert not connects(profile(), path)
        assert connects(profile().changed([Entry(path, Effect.SOCKET, Origin.SETTINGS)]), path)


@pytest.mark.promise(
    "Well-known credential files and the state folder are hidden.",
    under="credential files are hidden",
)
def test_credentials_and_the_state_folder_are_hidden(profile, home, outside, monkeypatch):
    names = [".ssh/id", ".netrc", ".config/gh/hosts.yml", ".local/state/execbroker/key", "kube"]
    for name in [*names, ".profile"]:
        script(home / name, name, shebang=None)
    (home / ".npmrc").symlink_to(script(outside / "npmrc", "token"))
    monkeypatch.setenv("KUBECONFIG", str(home / "kube"))
    made = profile(protect=[home / ".ssh"], read=(str(home), str(outside)))
    assert run(made, f"cd; cat {' '.join(names)} {outside}/npmrc .profile; :") == ".profile\n"


def test_a_protected_program_is_visible_in_a_hidden_folder_and_a_log_is_not(profile):
    program = script(locations.state_dir() / "bash", "echo ran")
    log = locations.state_dir() / "log"
    log.write_text("secret")
    assert (
        run(profile(protect=[log], programs=[str(program)]), f"{program}; ! cat {log}") == "ran\n"
    )


def test_a_workspace_and_a_program_under_tmp_work(profile, tmp_path):
    program = script(tmp_path / "bash", "touch made")
    (tmp_path / "w").mkdir()
    run(profile(tmp_path / "w", programs=[str(program)]), str(program))
    assert (tmp_path / "w/made").exists()


def test_a_protected_file_and_its_ancestors_stay_put(profile, workspace):
    rules = script(workspace / "a/b/rules", "")
    script(workspace / "a/b/other", "")
    made = profile(protect=[rules, workspace / "missing"])
    assert changeable(made, "a/b/rules", "a/b", "a", "a/b/other") == ["a/b/other"]
    assert not Writable(made).can_write(rules)
    assert not (workspace / "missing").exists()


def test_a_link_to_a_protected_file_is_put_back(profile, workspace):
    (workspace / "rules").symlink_to(script(workspace / "real", "mine", shebang=None))
    run(profile(protect=[workspace / "rules"]), "! (echo >>rules) && rm rules && echo its >rules")
    assert (workspace / "rules").read_text() == "mine\n"
    assert [path.read_text() for path in workspace.glob("rules.untrusted-*")] == ["its\n"]


@pytest.mark.promise(
    "Git's hooks and config, and execbroker's own files, are read-only.",
    under="rules, settings and log",
)
def test_execbrokers_own_files_are_protected_in_the_workspace(profile, workspace, monkeypatch):
    paths = ["venv/bin/python", "src/execbroker/model.py", "src/anyio.py", "state/execbroker/key"]
    for path in paths:
        script(workspace / path, "")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(workspace))
    monkeypatch.setenv("XDG_STATE_HOME", str(workspace / "state"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "prefix", str(workspace / "venv"))
        patch.setattr(locations, "PACKAGE", workspace / "src/execbroker")
        made = profile()
    made = made.changed([Entry(str(locations.PACKAGE / "bin"), Effect.SHOW, Origin.EXECBROKER)])
    assert changeable(made, *paths, "state", "execbroker", "execbroker/config.toml") == []


@pytest.mark.promise(
    "Git's hooks and config, and execbroker's own files, are read-only.",
    under="rules, settings and log",
)
def test_what_tells_git_what_to_run_is_read_only(profile, workspace, outside):
    git(repository(workspace), "submodule", "add", repository(outside), "libs/a")
    git(workspace, "worktree", "add", "tree")
    git(workspace, "config", "extensions.worktreeConfig", "true")
    git(workspace, "config", "core.hooksPath", ".husky/_")
    git(workspace, "config", "include.path", "../shared.gitconfig")
    (workspace / ".git/hooks/pre-push").symlink_to(script(workspace / "check", ""))
    before = listing(workspace)
    inner = "config hooks hooks/pre-commit commondir config.worktree modules/libs/a/config"
    inner += " modules/libs/a/hooks/x modules/libs worktrees/tree/commondir worktrees/tree/gitdir"
    paths = [f".git/{name}" for name in inner.split()]
    paths += [".git", "libs/a/.git", "tree/.git", ".husky", ".husky/_", "shared.gitconfig", "check"]
    assert changeable(profile(), *paths) == []
    assert listing(workspace) == before


def test_commits_work_in_worktrees_and_submodules(profile, workspace, outside, scratch):
    git(repository(workspace), "submodule", "add", repository(outside), "lib")
    git(workspace, "worktree", "add", "../tree")
    for root in (scratch / "tree", workspace / "lib"):
        run(profile(root), COMMIT)
    run(profile(), f"git submodule status && git worktree list && cd lib && {COMMIT}")
    assert changeable(profile(scratch / "tree"), workspace / ".git/config", workspace / "x") == []


def test_a_commondir_that_appears_in_a_submodule_is_set_aside(profile, workspace, outside):
    git(repository(workspace), "submodule", "add", repository(outside), "lib")
    run(profile(), "echo elsewhere >.git/modules/lib/commondir")
    assert not (workspace / ".git/modules/lib/commondir").exists()


def test_a_damaged_repository_is_protected_all_the_same(profile, workspace):
    repository(workspace)
    run(profile(), "rm .git/HEAD")
    assert changeable(profile(), ".git/config") == []


def test_a_placeholder_lasts_until_the_last_sandbox_ends(profile, workspace):
    git(workspace, "init", "--template=")
    before = listing(workspace)
    attempt = "echo up; read _; mkdir -p .git/hooks; touch .git/hooks/x && echo wrote"
    with started(profile(), "echo up; read _") as first:
        first.stdout.readline()
        second = started(profile(), attempt)
        process = second.__enter__()
        process.stdout.readline()
    assert process.communicate()[0] == ""
    second.__exit__(None, None, None)
    assert listing(workspace) == before


def test_a_placeholder_left_by_a_killed_host_goes_with_the_next_sandbox(profile, workspace):
    git(workspace, "init", "--template=")
    before = listing(workspace)
    code = """if True:
        import os
        from execbroker.sandbox import *
        profile = default_profile(find_workspace(), tmpdir=os.getcwd())
        with choose_backend("bwrap").launch(profile, []):
            os._exit(0)"""
    subprocess.run([sys.executable, "-c", code], cwd=workspace, check=True)
    assert listing(workspace) != before
    git(workspace, "status")
    run(profile(), ":")
    assert listing(workspace) == before


@pytest.mark.promise(
    "There are no capabilities, and no user namespace to get them from.",
    under="write only the workspace",
)
def test_no_user_namespace_can_be_made_to_get_round_the_mounts(profile):
    gaps = choose_backend("bwrap").gaps()
    require(not any("user namespace" in gap for gap in gaps), "needs bubblewrap 0.8")
    run(profile(), "command -v unshare && ! unshare -U true")


def test_a_workspace_swapped_for_a_link_is_refused(profile, workspace, outside):
    made = profile()
    workspace.rmdir()
    with pytest.raises(SandboxError, match="moved or deleted"):
        run(made, ":")
    workspace.symlink_to(outside)
    with pytest.raises(SandboxError, match="through a link"):
        run(made, ":")


def test_the_none_backend_isolates_nothing_and_says_so(profile, outside):
    run(profile(), f"touch {outside}/a", backend="none")
    assert (outside / "a").exists()
    assert "nothing is isolated" in choose_backend("none").gaps()[0]


def test_an_unknown_backend_is_refused_with_the_valid_names():
    with pytest.raises(SandboxError, match="jail: choose from auto, bwrap, landlock, container,"):
        choose_backend("jail")


def test_bubblewrap_is_never_taken_from_the_workspace(profile, workspace, monkeypatch):
    script(workspace / "bwrap", f"touch {workspace}/marker")
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("PATH", f".::{workspace}:{os.environ['PATH']}")
    assert run(profile(), "echo $$") == "1\n"
    assert not (workspace / "marker").exists()


@pytest.mark.promise("A bad rules file, or no sandbox, stops the start.", under="the log fails")
def test_auto_refuses_where_bubblewrap_is_missing(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(SandboxError, match=r"not installed.*doctor --fix"):
        choose_backend("auto")


@pytest.mark.parametrize(
    ("stderr", "fix"),
    [
        ("bwrap: setting up uid map: Permission denied", "AppArmor"),
        ("bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted", "AppArmor"),
        ("bwrap: No permissions to create new namespace", "user.max_user_namespaces"),
        ("bwrap: No permissions to create a new namespace", "user.max_user_namespaces"),
        ("bwrap: Creating new namespace failed: nesting depth", "user.max_user_namespaces"),
        ("bwrap: Can't mount proc on /newroot/proc: Operation not permitted", "systempaths"),
        ("bwrap: Unknown option --perms", "too old"),
        ("odd \x1b[2J\nfault", "odd \\e[2J; fault"),
    ],
)
def test_a_failed_start_is_explained(stderr, fix, monkeypatch):
    monkeypatch.setattr("execbroker.base.obstacles.sysctl", lambda name: "")
    monkeypatch.setattr("execbroker.base.obstacles.in_container", lambda: False)
    assert fix in choose_backend("bwrap").explain(stderr)


@pytest.mark.parametrize(
    "args", [[], ["--"], ["--socket"], ["--odd", "--", "/bin/true"], ["--", "/"]]
)
def test_confine_refuses_bad_arguments(args):
    done = subprocess.run([locations.native("execbroker-confine"), *args], capture_output=True)
    assert done.returncode == 125
    assert b"execbroker-confine" in done.stderr
