"""What undo prints is true, and each hint that it gives works."""

import os
import shlex
from functools import partial

import pytest

from execbroker.undo.store import writer
from execbroker.undo.taking_back import span
from support import PYTHON, undoing
from support.undoing import GIT, SQL, database_server, git, snapshot, sql


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def run(make_server, workspace):
    for name in ("a", "b"):
        (workspace / name).write_text("first\n")
    with make_server().start_blocking_session() as session:

        def run(script):
            result = session.exec(script)
            assert result.exit_code == 0, result

        yield run


@pytest.fixture
def undo(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    return partial(undoing.undo, workspace)


@pytest.mark.heavy_after(2)
@pytest.mark.parametrize(
    "change",
    ["echo 2 >a", "sed -i s/first/2/ a", "rm a; echo 2 >a", "echo 2 >a; echo 3 >>a; chmod +x a"],
)
def test_the_older_version_of_a_changed_file_is_within_reach(run, undo, workspace, capsys, change):
    before = snapshot(workspace)
    run(f"{change}; echo 2 >b")
    (workspace / "a").write_text("mine\n")
    assert (undo(), undo("a")) == (1, 1)
    assert "move it away and run `execbroker undo PATH`" in capsys.readouterr().err
    (workspace / "a").rename(workspace / "mine")
    if not change.startswith("rm"):
        assert undo() == 1  # The user may have meant it to go.
    assert undo("a") == 0
    assert capsys.readouterr().out.startswith("Took back a part of: ")
    assert (undo(), snapshot(workspace, ignore=["mine"])) == (0, before)
    assert (workspace / "mine").read_text() == "mine\n"


def test_a_server_s_database_is_not_to_be_moved(run, undo, workspace, capsys):
    database, insert = workspace / "app.db", "insert into t values (1)"
    sql(database, "pragma journal_mode=wal", "create table t(x)")
    with database_server(database, insert, "wait", insert, "wait") as server:
        run(shlex.join([PYTHON, "-ISc", SQL, "app.db", insert, "pragma wal_checkpoint"]))
        assert undoing.main(["changes"]) == 0
        os.write(server.stdin.fileno(), b"\n")
        server.stdout.readline()
        assert undo() == 1
        server.communicate(b"\n")
    out, err = capsys.readouterr()
    assert "app.db  (cannot be undone: another program" in out and "-> 0 bytes" not in out
    assert "app.db-wal: it has changed since" in err and "move it away" not in err
    assert "has this database open" in err and "stop the process" not in err


def test_a_redo_to_a_record_brings_back_all_after_it(run, undo, workspace, capsys):
    for name in "xyz":
        run(f"touch {name}")
    after = snapshot(workspace)
    assert undoing.main(["changes"]) == 0
    seq = next(x for x in capsys.readouterr().out.splitlines() if "'touch y'" in x).split()[0]
    assert (undo("--to", seq), undo("--redo", "--to", seq), snapshot(workspace)) == (0, 0, after)
    assert (undo(), undo(), undo("--redo", "--to", 9999)) == (0, 0, 1)
    assert (undo("--redo", "--to", seq), snapshot(workspace)) == (0, after)


def test_a_session_without_turns_says_where_they_come_from(run, undo, capsys):
    run("touch x")
    assert undo("--turn") == 1
    assert "begin_turn" in capsys.readouterr().err


def test_a_git_folder_takes_one_line(run, undo, workspace, capsys):
    git(workspace, "init")
    run(f"echo 2 >a; git add .; {GIT} commit -m x")
    assert undo() == 0
    _, file, folder, _ = capsys.readouterr().out.splitlines()
    assert file == "  restore  a" and folder.startswith("  git      .git/: remove ")


def test_a_file_that_stayed_open_is_named(run, undo, capsys, monkeypatch):
    run("echo 2 >b")
    assert undo() == 0 and not capsys.readouterr().err
    monkeypatch.setattr(span, "_LONG", 10**8)
    run("exec 3>>a; echo 2 >&3; sleep 0.2")
    assert undo() == 0
    assert "kept a open for a while" in capsys.readouterr().err


def test_a_dry_run_foresees_a_full_store(run, undo, workspace, scratch, capsys):
    run("for name in x y z; do head -c 1800000 /dev/urandom >$name; done")
    (config := scratch / "small.toml").write_text("[undo]\nkeep_megabytes = 2\n")
    for words in (["--dry-run"], []):
        assert undo("--config", config, *words) == 1
        assert "z: what is there now cannot be kept" in capsys.readouterr().err
    assert undo("--dry-run") == undo() == 0
    assert sorted(os.listdir(workspace)) == ["a", "b"]


@pytest.mark.parametrize("words", [[], ["--partial"]])
def test_an_undo_s_own_link_is_no_change(run, undo, workspace, monkeypatch, words):
    run("head -c 2000000 /dev/urandom >large; echo 1 >small")
    keep = writer.JournalWriter.keep

    def failing(self, beneath, path, state):
        return "full" if path.endswith("small") else keep(self, beneath, path, state)

    with monkeypatch.context() as patch:
        patch.setattr(writer.JournalWriter, "keep", failing)
        assert undo(*words) == 1
    assert (workspace / "large").exists() == (not words)
    assert undo() == 0
    assert sorted(os.listdir(workspace)) == ["a", "b"]
