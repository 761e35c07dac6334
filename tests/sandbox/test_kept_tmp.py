"""What a session leaves in /tmp."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import anyio
import pytest

from execbroker import Settings
from execbroker.cli.main import main
from execbroker.sandbox import Scratch, kept_tmp
from support import wait_until


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def leave(make_server):
    def run(script, settings=""):
        return anyio.run(make_server(settings=Settings.parse(settings)).exec, script)

    return run


@pytest.fixture
def changes(workspace, capsys):
    def run(*words):
        capsys.readouterr()
        assert main(["changes", "--workspace", str(workspace), *words]) == 0
        return capsys.readouterr().out

    return run


def files_in(folder):
    return sorted(str(x.relative_to(folder)) for x in folder.rglob("*") if not x.is_dir())


def test_the_user_can_open_a_report_and_no_other_session_can(leave, changes):
    leave("echo dummy-report >/tmp/report.html")
    [(session, path)] = re.findall(r"Session (\w+) left in /tmp.*: (\S+)", changes())
    assert Path(path).name == "report.html" and Path(path).read_text() == "dummy-report\n"
    assert path in changes("--session", session[:6])
    assert leave(f"cat {path} /tmp/report.html; echo >file").stdout == b""
    assert "create  file" in changes() and path in changes()


def test_the_user_can_open_it_while_the_session_runs(make_server, changes):
    with make_server().start_blocking_session() as session:
        session.exec("cd /tmp; echo first | tee report.html gone shut $TMPDIR/own; chmod 0 shut")
        assert "left in /tmp" in changes()
        [kept] = kept_tmp.every()
        assert files_in(kept.path) == ["TMPDIR/own", "gone", "report.html"]
        assert (kept.path / "report.html").read_text() == "first\n"
        result = session.exec("cd /tmp; echo 2 >report.html; rm gone; stat -c %a shut")
        assert result.stdout == b"0\n"
    assert files_in(kept.path) == ["TMPDIR/own", "report.html", "shut"]
    assert (kept.path / "report.html").read_text() == "2\n"


def test_nothing_is_kept_of_what_nobody_would_miss(leave, changes):
    leave("""cd /tmp; mkdir -p a/b node-compile-cache; touch empty a/empty; ln -s /etc/passwd link
        echo 1 | tee a.pid node-compile-cache/a $TMPDIR/.state; mkfifo pipe""")
    leave("echo >/tmp/unwanted", "[tmp]\nkeep_days = 0")
    assert not kept_tmp.store().exists() and changes() == ""


def test_only_plain_files_with_harmless_names_come_out(leave, outside):
    (outside / "mine").write_text("mine")
    result = leave(f"""set -e; cd /tmp; mkdir a shut; echo text | tee a/suid shut/file $TMPDIR/own
        ln -s {outside} a/link; ln -s {outside}/mine link; mkfifo a/pipe; echo >a/mise.toml
        git init -q --template= a; git -C a config core.fsmonitor 'touch {outside}/planted'
        echo >$'\\e[2J\\xff'; chmod 4777 a/suid; chmod 0 shut/file shut""")
    assert result.exit_code == 0, result
    [kept] = kept_tmp.every()
    git = ["a/untrusted-.git~/config", "a/untrusted-.git~/untrusted-HEAD~"]
    names = ["\x1b[2J\udcff", "TMPDIR/own", "a/suid", *git, "a/untrusted-mise.toml~", "shut/file"]
    assert files_in(kept.path) == names and not kept.is_partial
    assert (kept.path / "shut/file").read_text() == "text\n"
    assert (kept.path / "a/suid").stat().st_mode & 0o7777 == 0o700
    assert kept.describe().isprintable() and os.listdir(outside) == ["mine"]


def test_the_limits_hold_and_clean_frees_the_rest(leave, changes, capsys):
    for name in "abc":
        script = f"cd /tmp; head -c 400000 /dev/zero >{name}; truncate -s 1T large"
        leave(script, "[tmp]\nkeep_megabytes = 1")
    assert [files_in(kept.path) for kept in kept_tmp.every()] == [["c"], ["b"]]
    assert "the rest could not be kept" in changes()
    newer, older = kept_tmp.every()
    older.ended = time.time() - 8 * 86400
    older.save()
    assert main(["clean"]) == 0
    assert "--tmp frees it" in capsys.readouterr().out
    assert (newer.path.exists(), older.path.exists()) == (True, False)
    assert main(["clean", "--tmp"]) == 0
    assert os.listdir(kept_tmp.store()) == ["swept"]


def test_any_session_removes_what_has_expired(leave):
    leave("echo >/tmp/a", "[tmp]\nkeep_days = 1")
    [kept] = kept_tmp.every()
    kept.ended -= 2 * 86400
    kept.save()
    os.utime(kept_tmp.store() / "swept", (kept.ended, kept.ended))
    leave("true")
    assert not kept.path.exists()


def test_isolated_sessions_are_kept_apart(make_server, scratch):
    for name in ("one", "two"):
        (scratch / name).mkdir()
        with make_server().start_blocking_session(workspace=scratch / name, isolate=True) as chat:
            chat.exec(f"echo >/tmp/{name}; cd $XDG_CACHE_HOME; mkdir tool; echo >tool/cached")
    found = {Path(os.fsdecode(x.workspace)).name: files_in(x.path) for x in kept_tmp.every()}
    assert found == {"one": ["one"], "two": ["two"]}


def test_a_killed_sessions_files_are_kept(workspace, changes):
    script = "echo text >/tmp/report; : >ready; sleep 60"
    argv = [sys.executable, "-m", "execbroker", "run", "-c", script]
    with subprocess.Popen(argv, cwd=workspace) as process:
        try:
            wait_until((workspace / "ready").exists)
        finally:
            process.kill()
    wait_until(lambda: "/report" in changes())  # Another test's session may be sweeping it.
    assert (kept_tmp.every()[0].path / "report").read_text() == "text\n"


def test_run_says_where_on_a_terminal(workspace):
    ours, theirs = os.openpty()
    argv = [sys.executable, "-m", "execbroker", "run", "-c", "echo >/tmp/report"]
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        subprocess.run(argv, cwd=workspace, stderr=terminal, check=True, start_new_session=True)
        os.write(theirs, b"end")
        assert f"{kept_tmp.every()[0].path}/report".encode() in screen.read(4096)


def test_closed_entries_of_the_scratch_folder_are_removed():
    scratch = Scratch()
    scratch.keep_files("a" * 16, "/nonexistent", Settings().tmp, isolated=False)
    os.makedirs(f"{scratch.path}/more/folder")
    Path(f"{scratch.path}/more/file").write_text("text")
    for name in ("more/folder", "more/file", "more"):
        os.chmod(f"{scratch.path}/{name}", 0)
    scratch.remove()
    assert not os.path.lexists(scratch.path) and kept_tmp.every() == []
