"""`execbroker changes` and `execbroker undo`, after real commands in real sessions."""

import os
import shutil
import signal
import time
from contextlib import closing
from functools import partial

import anyio
import pytest

from execbroker import Settings, SettingsError, Verdict
from execbroker.cli.main import main
from execbroker.undo.recording import results
from execbroker.undo.records import End
from execbroker.undo.store import layout, writer
from support import EXECBROKER, PYTHON, execbroker, records, undoing
from support.terminals import Screen
from support.undoing import git, snapshot


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def run(make_server):
    def run(script, policy="", settings=""):
        server = make_server(policy, settings=Settings.parse(settings))
        return anyio.run(server.exec, script)

    return run


@pytest.fixture
def undo(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    return partial(undoing.undo, workspace)


@pytest.fixture
def project(workspace):
    (workspace / "src/deep").mkdir(parents=True)
    (workspace / "src/main.c").write_text("one\ntwo\n")
    (workspace / "src/deep/run").write_text("#!/bin/sh\n")
    (workspace / "src/deep/run").chmod(0o751)
    (workspace / "src/link").symlink_to("main.c")
    (workspace / "notes").write_text("notes\n")
    return workspace


@pytest.fixture
def repository(project):
    (project / ".gitignore").write_text("*.bin\n")
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(project, *words)
    (project / "staged").write_text("staged\n")
    git(project, "add", "staged")
    (project / "notes").write_text("not committed\n")
    (project / "ignored.bin").write_bytes(os.urandom(300_000))
    (project / "empty").mkdir(mode=0o750)
    return project


@pytest.mark.heavy_after(4)
@pytest.mark.parametrize(
    "command",
    [
        "git clean -fdx",
        "rm -rf src",
        "rm -f .git/objects/??/*; rm -rf .git/objects .git/refs .git/index .git/HEAD",
        "git reset --hard",
        "git -c user.name=A -c user.email=a@example.com commit -am more",
        "sed -i s/one/1/ src/main.c",
        "> ignored.bin; > notes",
        f"{PYTHON} -ISc 'import shutil; shutil.rmtree(\"src\")'",
        "mv src lib; echo >>lib/main.c; mv notes lib/deep; mkfifo p; chmod 555 lib/deep lib",
    ],
)
def test_a_command_is_undone_and_redone(run, undo, repository, command):
    before = snapshot(repository)
    run(command)
    after = snapshot(repository)
    assert after != before
    assert undo("--dry-run") == 0
    assert snapshot(repository) == after
    assert undo() == 0
    assert snapshot(repository) == before
    assert undo("--redo") == 0
    assert snapshot(repository) == after


@pytest.mark.parametrize("version", ["2", "4"])
def test_git_status_in_between_does_no_harm(run, undo, repository, version):
    git(repository, "update-index", "--index-version", version)
    before, index = git(repository, "status", "-s").stdout, repository / ".git/index"
    run("git reset --hard")
    for number, status in enumerate((run, lambda _: git(repository, "status")), 1):
        old = index.read_bytes()
        os.utime(repository / "src/main.c", (number, number))
        status("git status")
        assert index.read_bytes() != old
    assert undo() == 0
    assert git(repository, "status", "-s").stdout == before


def test_objects_that_a_later_commit_needs_stay(run, undo, repository):
    run("git -c user.name=A -c user.email=a@example.com commit -am theirs")
    git(repository, "branch", "mine")
    assert undo() == 1
    git(repository, "fsck")
    assert git(repository, "show", "mine:notes").stdout == b"not committed\n"


def test_the_log_and_changes_name_each_exec(run, undo, project, logs, capsys):
    run("sed -i s/one/$'\\e'/ src/main.c; mv notes old; chmod 600 old; rmdir src; rm src/link; >n")
    programs = {record["seq"]: record["argv"][0] for record in records(logs, "exec")}
    found = [
        (programs[record["exec"]], record["change"], record.get("to", record["path"]))
        for record in records(logs, "file")
    ]
    assert found[-5:] == [
        ("sed", "rename", f"{project}/src/main.c"),
        ("mv", "rename", f"{project}/old"),
        ("chmod", "mode", f"{project}/old"),
        ("rm", "delete", f"{project}/src/link"),
        ("bash", "create", f"{project}/n"),
    ]
    assert main(["changes", "--diff"]) == 0
    shown = capsys.readouterr().out
    for part in (
        "bash -c",
        "modify  src/main.c",
        "-one\n+\\e\n two",
        "notes -> old",
        "delete  src/link",
    ):
        assert part in shown
    assert "\x1b" not in shown and "src/sed" not in shown


def test_undo_to_a_point_and_of_some_paths(run, undo, project, logs):
    run("echo 1 >notes; /bin/true; echo 2 >notes; sed -i 1d src/main.c; rm -r src/deep")
    assert undo("src/main.c") == undo("src/deep/run") == 0
    assert sorted(os.listdir(project / "src")) == ["deep", "link", "main.c"]
    assert (project / "src/main.c").read_text() == "one\ntwo\n"
    assert (project / "notes").read_text() == "2\n"
    assert undo("--to", records(logs, "exec")[1]["seq"]) == 0
    assert (project / "notes").read_text() == "1\n"


@pytest.mark.promise(
    "Undo leaves what has changed since, and overwrites nothing that it cannot keep.",
    under="Undo writes nothing",
)
def test_what_was_changed_since_is_left_and_named(run, undo, project, capsys):
    run("echo theirs >notes; mkdir new; echo >new/a; rm src/main.c")
    status = (project / "notes").stat()
    (project / "notes").write_text("my own\n")
    os.utime(project / "notes", ns=(status.st_atime_ns, status.st_mtime_ns))
    (project / "new/mine").write_text("mine")
    assert undo("--partial") == 1
    assert "left notes: it has changed since" in capsys.readouterr().err
    assert (project / "notes").read_text() == "my own\n"
    assert os.listdir(project / "new") == ["mine"]
    assert (project / "src/main.c").exists()


@pytest.mark.anyio
async def test_a_running_command_s_files_are_told_from_the_user_s(
    make_server, undo, project, capsys
):
    """It stands for an agent, which edits with no exec and stays alive."""

    def journal():
        return b"".join(path.read_bytes() for path in layout.store_dir().glob("*.jsonl"))

    async with make_server().start_session() as session, anyio.create_task_group() as tasks:
        script = (
            "exec 3>log; echo theirs >notes; until [ -e go ]; do sleep .05; done; echo late >&3"
        )
        tasks.start_soon(session.exec, script)
        with anyio.fail_after(60):
            while b'"seen"' not in journal():
                await anyio.sleep(0.02)
        (project / "notes").write_text("mine\n")
        assert undo() == 1
        assert "a command that still runs" in capsys.readouterr().err
        (project / "go").touch()
    assert undo("--partial") == 1
    assert (project / "notes").read_text() == "mine\n"
    assert not (project / "log").exists()


def test_an_edit_that_beats_a_slow_broker_is_kept(run, undo, project, monkeypatch, capsys):
    take = results.Results.take

    def slow(*arguments, over):
        if over:
            time.sleep(0.02)  # A file's time can be one tick behind the clock.
            (project / "notes").write_text("mine\n")
            take(*arguments, over=over)

    monkeypatch.setattr(results.Results, "take", slow)
    run("echo theirs >notes; echo theirs >src/main.c")
    assert main(["changes", "--diff"]) == 0
    assert undo("--partial") == 1
    shown = capsys.readouterr()
    assert "left notes: another program may have written" in shown.err and "mine" not in shown.out
    assert (project / "notes").read_text() == "mine\n"
    assert (project / "src/main.c").read_text() == "one\ntwo\n"


@pytest.mark.promise("What the sandbox hides is never saved for undo.", page="guides/undo.md")
def test_what_is_hidden_is_never_saved(run, undo, project, logs, capsys):
    (project / "keys").mkdir()
    for name in (".env", "a.pem", "b.pem", "keys/small"):
        (project / name).write_text("dummy-secret\n")
    (project / "keys/large").write_text("dummy-secret\n" * 30_000)
    policy = lambda request: Verdict.escalate() if "dash" in request.argv else Verdict.run()  # noqa: E731
    changes = "echo dummy-$0 >>.env; mv notes a.pem; rm b.pem; rm -r keys src"
    hide = '[paths]\nhide = [".env", "*.pem", "keys"]'
    assert run(f"dash -c '{changes}' secret", policy, hide).exit_code == 0
    unsaved = {r.get("to", r["path"]) for r in records(logs, "file") if r.get("unsaved")}
    assert unsaved >= {f"{project}/{name}" for name in (".env", "a.pem", "b.pem", "keys/large")}
    assert main(["changes", "--diff"]) == 0
    assert undo("--partial") == 1
    shown = capsys.readouterr()
    assert "left .env: the sandbox hides it" in shown.err and "dummy-secret" not in shown.out
    assert not any(b"dummy-secret" in path.read_bytes() for path in layout.store_dir().iterdir())
    assert (project / ".env").read_text() == "dummy-secret\n" * 2
    assert (project / "a.pem").read_text() == "notes\n" and (project / "src/main.c").exists()


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize(
    ("actions", "undone"),
    [
        ("echo 1 >a; /bin/sh -c 'echo 2 >b; touch c'", "bc"),
        ("echo 1 >a; /bin/sh -c 'echo 2 >b'; echo 3 >c", "c"),
        ("echo 1 >a; echo 2 >b; read -t 1 <> <(:); echo 3 >c", "c"),
        ("echo 1 >a; echo 2 >b; tee c </dev/null", "c"),
    ],
)
def test_an_agent_s_last_command_or_edit_is_undone(undo, workspace, home, actions, undone):
    """This agent is a bash, whose redirections stand for file tools."""
    config = home / ".config/execbroker"
    for name, text in {
        "agents/helper.toml": 'program = "/bin/bash"',
        "rules/test.rules": 'rule("tee", action="escalate")',
    }.items():
        (config / name).parent.mkdir(parents=True)
        (config / name).write_text(text)
    done = execbroker("agent", "helper", "-c", f"{actions}; exit", cwd=workspace)
    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(workspace)) == list("abc")
    assert undo() == 0
    assert set("abc") - set(os.listdir(workspace)) == set(undone)


def test_an_escalated_command_is_undone(run, undo, project, outside):
    before = snapshot(project)
    policy = lambda request: Verdict.escalate() if "dash" in request.argv else Verdict.run()  # noqa: E731
    run(f"rm notes; dash -c 'mv src {outside}'", policy)
    assert os.listdir(project) == []
    assert undo() == 0
    assert snapshot(project) == before


@pytest.mark.promise(
    "Undo writes nothing outside the workspace, and asks before it restores a protected file.",
    under="Undo writes nothing",
)
def test_undo_writes_nothing_outside(run, undo, project, outside):
    (outside / "shared").write_text("old")
    os.link(outside / "shared", project / "shared")
    (project / "notes").chmod(0o4755)
    run("echo new >shared; rm src/main.c notes")
    shutil.rmtree(project / "src")
    (project / "src").symlink_to(outside)
    before = snapshot(outside)
    assert undo("--partial") == 1
    assert snapshot(outside) == before
    assert (project / "shared").read_text() == "old"
    assert (project / "notes").stat().st_mode & 0o7777 == 0o755


@pytest.mark.heavy
def test_an_undo_that_is_killed_at_any_point_can_be_finished(run, undo, project):
    os.link(project / "notes", project / "twin")
    before = snapshot(project)
    run("mv src lib; echo >notes; rm -r lib/deep; mkdir src; mv lib/main.c src; chmod 500 lib")
    after = snapshot(project)
    for count in range(1, 200, 3):
        if (child := os.fork()) == 0:
            try:
                _die_at(count)
                undo()
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        assert undo() == 0
        assert snapshot(project) == before
        shutil.rmtree(layout.store_dir())
        run("mv src lib; echo >notes; rm -r lib/deep; mkdir src; mv lib/main.c src; chmod 500 lib")
        assert snapshot(project) == after
    assert count > 10
    assert snapshot(project) == before


def _die_at(count):
    """Kill this process just before or after one of its writes to the journal."""
    write, left = writer.JournalWriter.write, iter(range(count - 1))

    def dying(*arguments):
        for act in (lambda: write(*arguments), lambda: None):
            if next(left, None) is None and not isinstance(arguments[-1], End):
                os.kill(os.getpid(), signal.SIGKILL)
            act()

    writer.JournalWriter.write = dying


def test_work_goes_on_when_files_cannot_be_saved(run, undo, project, logs, capsys):
    (project / "node_modules").mkdir()
    (project / "large").write_bytes(os.urandom(1_100_000))
    for number in range(6):
        (project / f"part{number}").write_bytes(os.urandom(200_000))
    script = "rm notes large part*; touch node_modules/{a,b}"
    assert run(script, settings="[undo]\nkeep_megabytes = 1").exit_code == 0
    unsaved = [record.get("unsaved") for record in records(logs, "file")]
    assert unsaved == [None, "large", *[None] * 4, "full", "full", "skipped"]
    assert sum(path.stat().st_size for path in layout.store_dir().iterdir()) < 1_010_000
    main(["changes"])
    shown = capsys.readouterr().out
    assert "large  (cannot be undone: it was too large" in shown
    assert "2 changes in node_modules/" in shown
    assert undo("--partial") == 1
    assert sorted(path.name for path in project.glob("[pl]*")) == [f"part{n}" for n in range(4)]


@pytest.mark.promise(
    "Undo leaves what has changed since, and overwrites nothing that it cannot keep.",
    under="Undo writes nothing",
)
def test_what_cannot_be_kept_is_not_overwritten(run, undo, project, scratch):
    run("head -c 1100000 /dev/urandom >notes")
    (scratch / "small.toml").write_text("[undo]\nkeep_megabytes = 1")
    assert undo("--config", scratch / "small.toml") == 1
    assert (project / "notes").stat().st_size == 1_100_000


def test_old_sessions_make_room(run, undo, project):
    for _ in range(6):
        (project / "data").write_bytes(data := os.urandom(240_000))
        run("rm data", settings="[undo]\nkeep_megabytes = 1")
    assert len(list(layout.store_dir().glob("*.data"))) == 4
    assert undo() == 0
    assert (project / "data").read_bytes() == data


def test_a_damaged_store_restores_nothing_wrong(run, undo, project, capfd):
    run("echo new >notes")
    (data,), (journal,) = (layout.store_dir().glob(name) for name in ("*.data", "*.jsonl"))
    data.write_bytes(b"wrong\n")
    assert undo() == 1
    journal.write_bytes(journal.read_bytes().replace(b'"version":2', b'"version":3'))
    assert undo() == 125
    said = capfd.readouterr().err
    assert "is damaged" in said and "needs another version" in said
    assert sorted(os.listdir(project)) == ["notes", "src"]
    assert (project / "notes").read_text() == "new\n"


def test_undo_can_be_turned_off(run, undo, project, logs):
    run("rm notes", settings="[undo]\nenabled = false")
    assert not records(logs, "file") and not layout.store_dir().exists()
    assert undo() == 125


@pytest.mark.parametrize("line", ['skip = ["../a"]', 'skip = ["*.o"]', "keep_megabytes = 0"])
def test_bad_settings_are_named(line):
    with pytest.raises(SettingsError, match=r"undo\.\w+ must be"):
        Settings.parse(f"[undo]\n{line}")


@pytest.mark.promise(
    "Undo writes nothing outside the workspace, and asks before it restores a protected file.",
    under="Undo writes nothing",
)
def test_restoring_a_protected_file_asks(make_server, repository):
    async def person(question):
        return True

    person.decided_by = "person"
    (repository / ".envrc").write_text("export A=1\n")
    before = snapshot(repository)
    script = "git config user.name B && echo changed >.envrc && rm notes"
    assert anyio.run(make_server(approver=person).exec, script).exit_code == 0
    seq = min(record["seq"] for record in records(repository.parent / "logs", "file"))

    unasked = execbroker("undo", cwd=repository, start_new_session=True)
    assert unasked.returncode == 1 and b".git/config: it is protected" in unasked.stderr
    assert (repository / ".envrc").read_text() == "changed\n"
    assert not (repository / "notes").exists()

    with closing(Screen([*EXECBROKER, "undo", "--to", str(seq)], repository)) as screen:
        screen.expect("export A=1")
        screen.expect("Restore them")
        screen.type("y\n")
        screen.expect("Took back")
    assert snapshot(repository) == before
