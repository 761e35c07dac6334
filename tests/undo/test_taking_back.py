"""Undo does all of its job or none of it, and each undo goes one step further back."""

import errno
import itertools
import os
import shlex
import subprocess
import time
from contextlib import closing
from functools import partial

import pytest

from execbroker.undo import holders
from execbroker.undo.store import layout
from execbroker.undo.taking_back import restore
from support import EXECBROKER, PYTHON, execbroker, undoing, wait_until
from support.terminals import Screen
from support.undoing import GIT, SQL, database_server, git, snapshot, sql

INSERT = "insert into t values ('{}')".format


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def session(make_server, project):
    with make_server().start_blocking_session() as session:
        yield session


@pytest.fixture
def run(session):
    def run(script):
        result = session.exec(script.replace("git ", f"{GIT} "))
        assert result.exit_code == 0, result

    return run


@pytest.fixture
def undo(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    return partial(undoing.undo, workspace)


@pytest.fixture
def refused(undo, workspace, capsys):
    """Checks that an undo changes nothing, as its dry run foretells. Returns what it said."""

    def refused(*words):
        before = snapshot(workspace)
        assert undo("--dry-run", *words) == 1
        capsys.readouterr()
        assert undo(*words) == 1
        assert snapshot(workspace) == before
        return capsys.readouterr().err

    return refused


@pytest.fixture
def project(workspace):
    for name in ("a", "b"):
        (workspace / name).write_text("first\n")
    return workspace


@pytest.fixture
def repository(project):
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(project, *words)
    return project


@pytest.fixture(params=["wal", "delete"])
def database(project, request):
    sql(project / "app.db", f"pragma journal_mode = {request.param}", "create table t (who)")
    return project / "app.db"


def in_database(*statements):
    return shlex.join([PYTHON, "-ISc", SQL, "app.db", *statements])


# ---- Open files and databases


def test_a_database_is_taken_back(run, undo, database):
    run(f"{in_database(INSERT(1))}; {in_database(INSERT(2), 'quit')}")
    assert undo() == 0
    assert sql(database, "select count(*) from t") == "0"
    run(in_database("create table t (who)", INSERT(1)).replace("app.db", "new"))
    assert undo() == 0
    assert not database.with_name("new").exists()


@pytest.mark.heavy_after(2)
@pytest.mark.parametrize("name", ["app.db", "new.db", "new"])
def test_a_command_s_own_connections_are_no_obstacle(run, undo, project, database, name):
    code = f"""if True:
        import sqlite3
        pool = [sqlite3.connect("{name}", isolation_level=None) for _ in range(3)]
        pool[0].execute("create table u (n)")
        for n in range(10):
            db = sqlite3.connect("{name}", isolation_level=None)
            db.execute("insert into u values (1)")
            db.close()
    """
    before = snapshot(project)
    run(shlex.join([PYTHON, "-ISc", code]))
    assert (undo(), snapshot(project)) == (0, before)


def test_a_server_s_database_and_log_stay(run, undo, refused, project, database):
    server = database_server(database, INSERT(1), "wait", INSERT(3))
    with server, open(project / "dev.log", "a", buffering=1) as log:
        run(f"{in_database(INSERT(2), 'pragma wal_checkpoint(truncate)')}; echo 2 >>dev.log; rm a")
        said = refused()
        assert f"(process {server.pid}) has this database open" in said
        assert f"(process {os.getpid()}) has it open for writing" in said
        assert undo("--partial") == 1
        log.write("3\n")
        server.communicate(b"\n")
    assert sql(database, "pragma integrity_check", "select * from t") == "ok1 2 3"
    assert (project / "dev.log").read_text() == "2\n3\n" and (project / "a").exists()


def test_a_server_in_another_session_is_named(make_server, run, refused, project):
    run("echo 1 >a")
    with make_server().start_blocking_session() as other:
        other.exec("(exec sleep 60) 3<a &>/dev/null &")  # A reader is no obstacle.
        other.exec(f"({in_database('create table t (who)', 'wait')} < <(sleep 60)) &>/dev/null &")
        wait_until(lambda: (project / "app.db").exists() and (project / "app.db").stat().st_size)
        run(in_database(INSERT(1)))
        assert "has this database open" in refused()


@pytest.mark.heavy_after(2)
@pytest.mark.parametrize("own", [INSERT("agent"), "select count(*) from t"])
def test_a_row_that_the_user_wrote_meanwhile_stays(session, undo, refused, database, scratch, own):
    ready, go = database.with_name("ready"), scratch / "go"
    user = f"until [ -s ready ]; do sleep .002; done; {in_database(INSERT('user'))}"
    with subprocess.Popen(["timeout", "20", "bash", "-c", f"{user}; touch {go}"], cwd=ready.parent):
        wait = f"for n in {{1..999}}; do [ -e {go} ] && break; sleep .02; done; echo"
        assert session.exec(f"({wait}) | {in_database(own, 'wait')} >ready").exit_code == 0
    assert "another program may have written to it" in refused()
    assert undo("--partial") == 1
    assert "user" in sql(database, "select * from t") and not ready.exists()


def test_an_open_database_s_folder_is_not_moved(run, undo, refused, project):
    (project / "old").mkdir()
    sql(project / "old/app.db", "create table t (who)")
    run("mv old new")
    with database_server(project / "new/app.db", "select 1 from t", "wait") as server:
        assert "new/app.db: " in refused()
        server.communicate(b"\n")
    assert undo() == 0


def test_a_database_goes_with_its_side_files(run, undo, project):
    database = project / "app.db"
    sql(database, "pragma journal_mode = wal", "create table t (who)")
    run(in_database(INSERT(1), "pragma wal_checkpoint", INSERT(2), "quit"))
    assert undo("app.db") == 0
    assert [path.name for path in project.glob("app.db*")] == ["app.db"]
    assert undo("--redo") == 0
    sql(database, INSERT(3), "quit")
    assert undo("--partial") == 1
    assert sql(database, "pragma integrity_check", "select * from t") == "ok1 2 3"


@pytest.mark.parametrize("shown", [True, False])
def test_a_shared_mapping_is_an_obstacle(run, refused, project, monkeypatch, shown):
    run("echo second >a")
    code = (
        "import ctypes, os; fd = os.open('a', os.O_RDWR);"
        "ctypes.CDLL(None).mmap(None, 7, 3, 1, fd, ctypes.c_long(0));"
        "os.close(fd); print(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([PYTHON, "-ISuc", code], cwd=project, **pipes) as holder:
        holder.stdout.readline()
        if not shown:
            monkeypatch.setattr(holders.Holders, "_files", {})
        assert (f"(process {holder.pid})" if shown else "/proc does not show") in refused()
        holder.communicate(b"\n")


def test_an_edit_that_keeps_size_and_time_is_an_obstacle(run, undo, refused, project):
    run("head -c 2000000 /dev/zero >a")
    run("echo >>a")
    assert undo() == undo() == undo("--redo") == undo("--redo") == 0
    run("head -c 3000000 /dev/zero >a")
    assert undo("--dry-run") == 0
    time.sleep(0.02)  # A file's ctime can be one tick behind the clock.
    status = (project / "a").stat()
    with open(project / "a", "r+b") as file:
        file.write(b"mine")
    os.utime(project / "a", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "a: it has changed since" in refused()


# ---- Git


@pytest.mark.parametrize("stash", ["git stash", "git stash -u"])
def test_a_stash_stays_with_its_file(run, undo, refused, repository, stash):
    name = "new" if "-u" in stash else "a"
    (repository / name).write_text("work\n")
    run(f"{stash}; echo >untracked")
    (repository / name).write_text("mine\n")
    assert f"{name}: it has changed since" in refused()
    assert undo("--partial") == 1
    assert git(repository, "stash", "list").stdout and not (repository / "untracked").exists()


def test_a_new_repository_with_the_user_s_commit_stays(run, undo, refused, project):
    run("git init sub && cd sub && echo 1 >f && git add f && git commit -m one")
    git(project / "sub", "status")
    assert undo("--dry-run") == 0
    git(project / "sub", "commit", "--allow-empty", "-m", "two")
    refused()
    before = snapshot(project)
    assert undo("--partial") == 1
    assert snapshot(project) == before


@pytest.mark.heavy_after(4)
@pytest.mark.parametrize(
    ("inside", "outside", "status"),
    [
        ("echo 2 >a; git commit -am two", "touch a b; git status", 0),
        ("echo 2 >a; git commit -am two", "git fetch . HEAD:refs/remotes/other/main", 0),
        ("echo 2 >a; git commit -am two", "git commit --allow-empty -m three", 1),
        ("echo 2 >a; git commit -am two", "echo 3 >b; git stash", 1),
        ("echo 2 >a; git commit -am two", "git gc", 1),
        ("echo 2 | git hash-object -w --stdin", "echo 2 >b; git add b", 0),
        ("git branch -D old", "git reflog expire --expire=now --all; git prune", 1),
        ("git branch -D old", "git prune", 1),
        ("git branch -D old", "touch .git/HEAD.lock", 1),
        # While the editor runs, the new index is recorded under the name of its lock.
        ("echo 2 >a; GIT_EDITOR='sleep 1;echo 2 >' git commit -a", "touch a b; git status", 0),
    ],
)
def test_what_the_user_did_in_git_since(repository, run, undo, refused, inside, outside, status):
    old = git(repository, "commit-tree", "-m", "old", "HEAD^{tree}").stdout.strip()
    git(repository, "branch", "old", old)
    run(inside)
    assert undo("--dry-run") == 0
    subprocess.run(["bash", "-ec", outside.replace("git ", f"{GIT} ")], cwd=repository, check=True)
    if status:
        refused()
    before = snapshot(repository)
    assert undo("--partial") == status
    assert snapshot(repository) == before if status else (repository / "a").read_text() == "first\n"
    git(repository, "fsck")


@pytest.mark.parametrize("layout", ["nested", "submodule", "worktree"])
def test_each_kind_of_git_folder_goes_with_its_files(make_server, repository, scratch, layout):
    git(scratch, "clone", repository, "origin")
    tree = scratch / "tree" if layout == "worktree" else repository / "sub"
    words = {
        "nested": ["clone", scratch / "origin", tree],
        "submodule": ["-c", "protocol.file.allow=always", "submodule", "add", "../origin", "sub"],
        "worktree": ["worktree", "add", tree],
    }
    git(repository, *words[layout])
    root = tree if layout == "worktree" else repository
    with make_server(workspace=root).start_blocking_session() as session:
        script = f"cd {tree}; echo 2 | tee a b; {GIT} commit -am two"
        assert session.exec(script).exit_code == 0
    (tree / "a").write_text("mine\n")
    assert undoing.undo(root, "--partial") == 1
    assert git(tree, "status", "-s").stdout == b" M a\n" and (tree / "b").read_text() == "2\n"


# ---- Which command


def test_a_background_job_is_named_and_is_no_obstacle(run, undo, project, capsys):
    run("mkdir out; rm b; (for n in {1..999}; do echo $n >>out/log; sleep .02; done) &>/dev/null &")
    run("echo broken >a")
    log = project / "out/log"
    wait_until(lambda: log.exists() and len(log.read_text().split()) > 5)
    assert undo() == 0
    assert (project / "a").read_text() == "first\n" and not (project / "b").exists()
    assert undo() == 0
    assert "left out/log: a command that still runs is writing it" in capsys.readouterr().err
    assert (project / "b").exists() and log.read_text().startswith("1\n2\n")


@pytest.mark.parametrize("why", ["shell gate", "undo.skip"])
def test_undo_stops_at_what_was_not_recorded(make_server, run, undo, refused, project, why):
    (project / "node_modules").mkdir()
    run("echo good >a")
    with make_server(gate="shell" if "gate" in why else "trace").start_blocking_session() as other:
        for name in "12":
            other.exec(f"touch node_modules/{name}")
    said = refused()
    assert why in said and "`execbroker undo --partial` goes past it" in said
    assert undo("--partial") == 0 and (project / "a").read_text() == "good\n"
    assert undo() == 0 and (project / "a").read_text() == "first\n"


def test_a_skipped_folder_is_named_and_is_no_obstacle(run, undo, project, capsys):
    run("mkdir -p app/node_modules; touch app/node_modules/x app/y")
    assert undo() == 0
    assert "left app/node_modules: undo.skip names it" in capsys.readouterr().err
    assert os.listdir(project / "app") == ["node_modules"]


def test_undo_and_redo_walk_through_sessions(make_server, undo, refused, project):
    trees = [snapshot(project)]
    for scripts in (["echo 1 >a", "mkdir d; mv a d"], ["mv d e; echo 2 >>e/a", "rm -r e b"]):
        with make_server().start_blocking_session() as session:
            for script in scripts:
                session.exec(script)
                trees.append(snapshot(project))
    for _ in range(2):
        for tree in trees[-2::-1]:
            assert (undo(), snapshot(project)) == (0, tree)
        assert "is left to take back" in refused()
        for tree in trees[1:]:
            assert (undo("--redo"), snapshot(project)) == (0, tree)
        assert "no such undo" in refused("--redo")
    assert "has no turns" in refused("--turn")
    assert (undo("--all"), snapshot(project)) == (0, trees[2])
    assert (undo("--all"), snapshot(project)) == (0, trees[0])


def test_each_turn_is_taken_back_in_turn(session, run, undo, refused, project):
    trees = []
    for number in range(3):
        trees.append(snapshot(project))
        session.begin_turn(f"prompt {number}")
        run(f"echo {number} >a")
        run(f"touch {number}")
    assert undo() == 0
    for tree in trees[::-1]:
        assert (undo("--turn"), snapshot(project)) == (0, tree)
    refused("--turn")
    assert (undo("--redo", "--turn"), snapshot(project)) == (0, trees[1])
    assert undo("--redo", "--all") == 0 and (project / "2").exists()


def test_a_new_command_puts_no_undone_work_out_of_reach(run, undo, refused, project, capsys):
    run("echo precious >a")
    assert undo() == 0
    way_back = capsys.readouterr().out.rpartition("execbroker undo ")[2].split()
    run("echo newer >a")
    assert "move a changed file away" in refused("--redo")
    (project / "a").rename(project / "newer")
    assert undo(*way_back) == 0
    assert (project / "a").read_text() == "precious\n"


def test_a_change_through_a_link_that_goes_is_taken_back(run, undo, project):
    before = snapshot(project)
    run("ln a twin; chmod 700 twin; echo more >>twin")
    assert (undo(), snapshot(project)) == (0, before)


def test_some_paths_can_be_redone(run, undo, project):
    run("echo 2 | tee a b")
    texts = lambda: [(project / name).read_text() for name in "ab"]  # noqa: E731
    assert (undo(), undo("--redo", "a"), texts()) == (0, 0, ["2\n", "first\n"])
    assert (undo(), texts()) == (0, ["first\n"] * 2)
    assert (undo("--redo"), undo("--redo"), texts()) == (0, 0, ["2\n"] * 2)


# ---- The check before the first change, and failures after it


def test_many_obstacles_are_listed_briefly(run, undo, refused, project):
    run("echo 1 >a")
    run("touch file{1..300}")
    for path in project.glob("file*"):
        path.write_text("mine")
    said = refused()
    assert "295 more for that reason" in said and len(said.splitlines()) < 12
    assert (undo("--partial"), undo()) == (1, 0)
    assert (project / "a").read_text() == "first\n"


def test_a_damaged_copy_stops_everything(run, refused):
    run("echo 2 >a; touch new")
    assert undoing.undo(".", "--dry-run") == 0
    for path in layout.store_dir().glob("*.data"):
        path.write_bytes(path.read_bytes().replace(b"first", b"wrong"))
    assert "a: its copy in the undo store is damaged" in refused()


def test_a_folder_that_cannot_be_written_stops_everything(run, project):
    (project / "d").mkdir()
    run("echo 2 >a; touch d/new")
    before = snapshot(project)
    script = 'mount --bind d d && mount -o remount,bind,ro d && exec "$@"'
    argv = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *EXECBROKER, "undo"]
    done = subprocess.run(argv, cwd=project, capture_output=True)
    assert done.returncode == 1 and b"d/new: its folder cannot be written" in done.stderr
    assert snapshot(project) == before


def test_an_undo_that_fails_halfway_is_finished(run, undo, project, monkeypatch, capfd):
    run("echo older >a")
    before, recreate = snapshot(project), restore.recreate
    run("echo 2 | tee a b new")

    def failing(*arguments, **options):
        monkeypatch.setattr(restore, "recreate", broken)
        recreate(*arguments, **options)

    def broken(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(restore, "recreate", failing)
    assert undo() == undo() == 125
    assert "stopped halfway, at b" in capfd.readouterr().err
    assert (project / "a").read_text() == "older\n"
    monkeypatch.setattr(restore, "recreate", recreate)
    assert (undo(), snapshot(project)) == (0, before)
    assert undo("--redo") == 0 and (project / "new").read_text() == "2\n"


@pytest.mark.heavy
@pytest.mark.parametrize("words", [[], ["--redo"]])
def test_git_is_sound_wherever_an_undo_is_killed(repository, run, undo, words):
    trees = [snapshot(repository)]
    run("echo 2 >a; git commit -am two")
    trees.append(snapshot(repository))
    if words:
        assert undo() == 0
        trees.reverse()
    back = [] if words else ["--redo"]
    for count in itertools.count(3, 7):
        if not undoing.killed_undo(repository, count, *words):
            break
        git(repository, "fsck")
        if count % 2:
            assert (undo(*words), snapshot(repository)) == (0, trees[0])
        assert (undo(*back), snapshot(repository)) == (0, trees[1])
    assert count > 20


@pytest.mark.heavy
def test_a_nested_repository_waits_for_a_terminal(make_server, repository):
    async def person(question):
        return True

    person.decided_by = "person"
    git(repository, "clone", ".", "sub")
    git(repository / "sub", "config", "core.pager", "less")
    before = snapshot(repository)
    with make_server(approver=person).start_blocking_session() as session:
        assert session.exec("rm -r b sub/a; git -C sub config core.pager more").exit_code == 0
    for words in (["--dry-run"], [], ["--partial"], ["--partial"]):
        done = execbroker("undo", *words, cwd=repository, start_new_session=True)
        assert done.returncode == 1 and b"no terminal to ask on" in done.stderr
        assert (repository / "b").exists() == (words == ["--partial"])
        assert not (repository / "sub/a").exists()
    with closing(Screen([*EXECBROKER, "undo"], repository)) as screen:
        screen.expect("Restore them")
        screen.type("y\n")
        screen.expect("Took back")
    assert snapshot(repository) == before
