"""What the undo store keeps, what it drops, and what comes back, after real commands."""

import gc
import os
import sqlite3
import subprocess
import time
from contextlib import closing

import anyio
import pytest

from execbroker import Settings, SettingsError
from execbroker.cli.main import main
from execbroker.undo.recording import results
from execbroker.undo.store.journal import journals
from execbroker.undo.store.layout import store_dir
from support import EXECBROKER, PYTHON, records
from support.undoing import snapshot, undo

MB = 1_000_000


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def run(make_server, workspace):
    def run(script, settings="", at=workspace):
        server = make_server(settings=Settings.parse(f"[undo]\n{settings}"), workspace=at)
        result = anyio.run(server.exec, script)
        assert result.exit_code == 0, result
        return result

    return run


@pytest.fixture
def other(scratch):
    (scratch / "other").mkdir()
    return scratch / "other"


def fill(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data := os.urandom(int(size)))
    return data


def contents():
    return [path for path in store_dir().iterdir() if path.suffix in (".data", ".trial", ".spool")]


def stored():
    return sum(path.stat().st_blocks * 512 for path in contents())


def database(path, size):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("create table t (x)")
        connection.execute("insert into t values (randomblob(?))", [size])


def sql(statement):
    code = f"import sqlite3; c = sqlite3.connect('app.db'); c.execute('{statement}'); c.commit()"
    return f'{PYTHON} -ISc "{code}"'


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("size", [50_000, 3 * MB, 20 * MB])
def test_reading_a_database_keeps_no_copy_and_removes_nothing(run, workspace, size):
    database(workspace / "app.db", size)
    old = fill(workspace / "old", 200_000)
    limit = f"keep_megabytes = {size / MB + 0.22}"
    run("rm old", limit)
    before = contents()
    run("; ".join([sql("select count(*) from t")] * 5), limit)
    assert contents() == before
    assert undo(workspace) == 0
    assert (workspace / "old").read_bytes() == old


@pytest.mark.parametrize("size", [50_000, 3 * MB])
def test_a_database_that_is_read_and_then_written_is_restored(run, workspace, size):
    database(workspace / "app.db", size)
    before = snapshot(workspace)
    run(f"{sql('select count(*) from t')}; {sql('update t set x = zeroblob(length(x))')}")
    assert snapshot(workspace) != before
    assert undo(workspace) == 0
    assert snapshot(workspace) == before


def test_a_growing_log_is_stored_once(run, workspace):
    old = fill(workspace / "log", 2 * MB)
    run("for n in 1 2 3 4 5; do /bin/echo $n >>log; done")
    assert 2 * MB < stored() < 2.3 * MB
    assert undo(workspace) == 0
    assert (workspace / "log").read_bytes() == old


@pytest.mark.parametrize("command", ["rm big", "echo new >small; mv small big"])
def test_a_large_file_is_kept_without_a_copy(run, workspace, command):
    old, inode = fill(workspace / "big", 2.6 * MB), (workspace / "big").stat().st_ino
    run(command, "keep_megabytes = 3")
    assert inode in [path.stat().st_ino for path in contents()]
    assert undo(workspace) == 0
    assert (workspace / "big").read_bytes() == old
    assert (workspace / "big").stat().st_nlink == 1


@pytest.mark.parametrize("way", ["another name", "a descriptor"])
def test_a_deleted_file_that_can_still_change_is_copied(run, workspace, outside, way):
    old = fill(workspace / "big", MB)
    if way == "another name":
        os.link(workspace / "big", outside / "twin")
        run("rm big")
        (outside / "twin").write_text("later")
    else:
        with (workspace / "big").open("r+b") as file:
            run("rm big")
            file.write(b"later")
    assert undo(workspace) == 0
    assert (workspace / "big").read_bytes() == old


def test_a_removal_that_fails_leaves_no_link_behind(run, workspace):
    fill(workspace / "big", MB)
    run(f"{PYTHON} -ISc \"import ctypes; ctypes.CDLL(None).unlinkat(-100, b'big', 1)\"")
    assert journals(str(workspace))[0].events
    assert (workspace / "big").stat().st_nlink == 1


def test_ignored_files_give_way_first(run, workspace, capsys):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    (workspace / ".gitignore").write_text("target/\n.env\n")
    for number in range(30):
        fill(workspace / f"target/{number}", 400_000 if number % 3 else 100_000)
    kept = {name: fill(workspace / name, 250_000) for name in ("main.rs", ".env", "target/ours")}
    subprocess.run(["git", "add", "-f", "target/ours"], cwd=workspace, check=True)
    run("rm -rf target; rm main.rs .env", "keep_megabytes = 3")
    assert stored() < 3.1 * MB
    assert undo(workspace) == 0
    assert {name: (workspace / name).read_bytes() for name in kept} == kept
    assert "git ignores it" in "".join(capsys.readouterr())


def test_no_project_loses_its_latest_session_to_another(run, workspace, other):
    notes = fill(workspace / "notes.txt", 100_000)
    run("rm notes.txt", "keep_megabytes = 1")
    for _ in range(4):
        data = fill(other / "data", 400_000)
        run("rm data", "keep_megabytes = 1", at=other)
    assert stored() < MB
    assert undo(workspace) == undo(other) == 0
    assert (workspace / "notes.txt").read_bytes() == notes
    assert (other / "data").read_bytes() == data


def test_a_store_that_others_have_filled_still_takes_a_little(run, workspace, other):
    fill(other / "data", 985_000)
    run("rm data", "keep_megabytes = 1", at=other)
    notes = fill(workspace / "notes.txt", 40_000)
    run("rm notes.txt", "keep_megabytes = 1")
    assert undo(workspace) == undo(other) == 0
    assert (workspace / "notes.txt").read_bytes() == notes


@pytest.mark.parametrize(("days", "stays"), [(13, True), (15, False)])
def test_old_contents_expire_when_any_session_starts(run, workspace, other, days, stays):
    fill(workspace / "secret", 100)
    run("rm secret")
    for path in store_dir().iterdir():
        os.utime(path, (then := time.time() - days * 86400, then))
    run("true", at=other)
    assert bool(contents()) == bool(journals(None)) == stays


def test_a_bad_age_is_named():
    with pytest.raises(SettingsError, match=r"undo\.keep_days must be"):
        Settings.parse("[undo]\nkeep_days = 0")


@pytest.mark.parametrize("size", [200_000, 230 * MB])
@pytest.mark.parametrize("command", ["rm sparse", "echo >sparse"])
def test_a_sparse_file_stays_sparse(run, workspace, size, command):
    with (path := workspace / "sparse").open("wb") as file:
        file.seek(size // 2)
        file.write(b"middle")
        file.truncate(size)
    run(command, "keep_megabytes = 1")
    assert stored() < 50_000
    assert undo(workspace) == 0
    assert path.stat().st_size == size and path.stat().st_blocks * 512 < 20_000
    with path.open("rb") as file:
        assert os.pread(file.fileno(), 8, size // 2 - 1) == b"\0middle\0"


def test_a_user_s_attributes_are_restored(run, workspace):
    names = ["folder/small", "folder/large", "written", "folder"]
    for name, size in zip(names, (10, MB, 10), strict=False):
        fill(workspace / name, size)
    for name in names:
        os.setxattr(workspace / name, "user.né", b"\xff" + name.encode())
    run("touch first; rm -r folder; echo >written")
    assert undo(workspace) == 0
    for name in names:
        assert os.getxattr(workspace / name, "user.né") == b"\xff" + name.encode()


def test_paths_past_4096_bytes_are_restored(run, workspace, logs):
    name = "d" * 200
    descend = f"for n in $(seq 25); do mkdir -p {name}; cd {name}; done"
    show = ["bash", "-c", f"{descend}; ls; cat a b"]
    make = f"{descend}; echo one >a; echo two >b; ln -s b link"
    subprocess.run(["bash", "-c", make], cwd=workspace, check=True)
    before = subprocess.check_output(show, cwd=workspace)
    for script in (f"{descend}; echo >link; mv a c; echo >new", f"rm -r {name}"):
        run(script)
        assert undo(workspace) == 0
        assert subprocess.check_output(show, cwd=workspace) == before
    assert max(len(record["path"]) for record in records(logs, "file")) > 5000


def test_the_record_follows_the_folder_and_not_its_path(run, workspace, other, scratch):
    notes = fill(workspace / "src/notes", 100)
    run("rm -r src")
    renamed = workspace.rename(scratch / "renamed")
    other.rename(workspace)
    assert undo(workspace) == 125
    session = journals(str(renamed))[0].session
    assert main(["undo", "--workspace", str(workspace), "--session", session]) == 125
    assert os.listdir(workspace) == []
    assert undo(renamed, "--session", session) == 0
    assert (renamed / "src/notes").read_bytes() == notes
    again = renamed.rename(scratch / "again")
    assert undo(again, "--redo") == 0
    assert os.listdir(again) == []


def test_a_session_s_memory_is_freed(run):
    def count():
        gc.collect()
        return sum(isinstance(each, results.Results) for each in gc.get_objects())

    before = count()
    for number in range(3):
        run(f"echo {number} >file")
    assert count() <= before


def test_files_in_a_renamed_folder_keep_their_results(run, workspace):
    before = snapshot(workspace)
    run("mkdir x; mv x y; mkdir -p a/b/c; echo 1 >a/b/c/f; mv a/b y; mv y z; echo 2 >z/b/g; mv z a")
    assert undo(workspace) == 0
    assert snapshot(workspace) == before


def on_small_disk(scratch, script):
    """Run a script in a private namespace, where `disk` has 64 MB and holds the state folder."""
    (scratch / "disk").mkdir()
    start = f"""set -e; mount -t tmpfs -o size=64m tmpfs disk; export XDG_STATE_HOME=$PWD/disk/state
        eb() {{ {" ".join(EXECBROKER)} "$@"; }}
        leave() {{ fallocate -l $(($(df -B1 --output=avail $XDG_STATE_HOME | tail -1) - $1)) $2; }}
    """
    argv = ["unshare", "--user", "--map-current-user", "--keep-caps", "--mount", "bash", "-c"]
    # The capabilities are only for the mount.
    first, rest = start.split("export", 1)
    inner = ["setpriv", "--ambient-caps=-all", "--inh-caps=-all", "bash", "-ec"]
    command = [*argv, f'{first} exec "$@"', "-", *inner, f"export {rest}\n{script}"]
    done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.heavy
def test_the_store_leaves_a_reserve_on_another_disk(scratch, workspace):
    fits, notes = fill(workspace / "fits", 26 * MB), fill(workspace / "notes", 100)
    fill(workspace / "big", 30 * MB)
    said = on_small_disk(
        scratch,
        """cd workspace; eb run -c 'rm fits'; eb undo; eb clean --undo
        leave 20000000 ../disk/filler; eb run -c 'rm big'; eb run -c true; eb undo || echo refused
        test $(df -B1 --output=avail ../disk | tail -1) -gt 19000000
        eb run -c 'rm notes'; leave 0 ../disk/rest; eb undo""",
    )
    assert "refused" in said and "disk was full" in said
    assert (workspace / "fits").read_bytes() == fits and (workspace / "notes").read_bytes() == notes


@pytest.mark.heavy
def test_undo_works_when_the_workspace_s_disk_is_full(scratch):
    on_small_disk(
        scratch,
        """mkdir disk/project disk/state; cd disk/project
        head -c 30000000 /dev/urandom >big; echo notes >notes; sha256sum * >../../sums
        leave 20000000 ../filler; eb run -c 'rm big notes'; eb run -c true
        eb run -c 'cat /dev/zero >flood; true' || true; eb undo; test ! -e flood
        cat /dev/zero >../rest || true; eb undo; sha256sum -c ../../sums""",
    )
