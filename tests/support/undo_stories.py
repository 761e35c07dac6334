"""Random stories of a project in which an agent, its user and some kills meet undo.

After any undo, whatever its status:

- what existed before it is on disk, or comes back with the command that the undo printed;
- a status of 1 without `--partial` means that nothing changed, and `--dry-run` said the same;
- `git fsck` and SQLite's integrity check pass, and each row that the user wrote is there.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from hypothesis import currently_in_test_context, event, note
from hypothesis import strategies as st

from execbroker import EscalateServer, Policy
from support import EXECBROKER, PYTHON, records, tagged, undoing, wait_until
from support.undoing import GIT, OPERATION, OPERATIONS, SQL, git, snapshot, sql

_GIT = st.sampled_from(
    [
        "echo $RANDOM >>b; git commit -am more",
        "git add -A -- . ':!app.db*' ':!*.log'; git commit -m all",
        "echo $RANDOM >>b; git stash",
        "git stash pop",
        "git stash drop",
        "echo $RANDOM >>b; git add b",
        "git reset --hard HEAD~",
        "git checkout -b topic$RANDOM",
        "git reflog expire --expire=now --all; git prune",
        "git gc --prune=now",
        "git fetch ../remote +HEAD:refs/remotes/other/main",
        "touch b; git status",
    ]
)
_SQL = st.sampled_from(
    [
        ["insert into t values ('agent')"],
        ["insert into t values ('agent')", "quit"],
        ["insert into t values ('agent')", "pragma wal_checkpoint(truncate)"],
        ["delete from t where who = 'agent'", "vacuum"],
        ["select * from t"],
    ]
)
_FILES = st.lists(OPERATION, min_size=1, max_size=6)
_BY_AGENT = st.one_of(
    st.tuples(st.just("change_files"), _FILES),
    st.tuples(st.just("use_git"), _GIT),
    st.tuples(st.just("use_database"), _SQL),
)
_BESIDE = st.one_of(
    st.tuples(st.just("user_edits"), st.sampled_from(["a", "b", "c", "d/a"]), st.booleans()),
    st.tuples(st.just("user_uses_git"), _GIT),
    st.tuples(
        st.sampled_from(["user_inserts", "user_inserts_meanwhile", "start_or_stop_server"]),
    ),
    st.tuples(st.sampled_from(["start_background_job", "begin_turn", "begin_session"])),
    st.tuples(st.just("kill"), st.sampled_from(["broker", "keeper"]), _FILES, st.integers(0, 30)),
)
_UNDO = st.tuples(
    st.just("undo"),
    st.sampled_from(["", "", "", "--redo", "--redo", "--turn", "--all", "--to", "b", "--redo b"]),
    st.booleans(),
    st.integers(0, 20),
    st.sampled_from([None, None, None, 1, 2, 5, 8, 13, 30]),
)
_CHAPTER = st.tuples(
    st.lists(_BY_AGENT, min_size=1, max_size=2),
    st.lists(_BESIDE, max_size=2),
    st.lists(_BY_AGENT, max_size=1),
    st.lists(_UNDO, min_size=1, max_size=3),
).map(lambda parts: [action for part in parts for action in part])


def stories(chapters):
    """The database's journal mode, and the actions."""
    actions = st.lists(_CHAPTER, min_size=1, max_size=chapters).map(lambda x: sum(x, []))  # noqa: RUF017
    return st.tuples(st.sampled_from(["wal", "delete"]), actions)


def check_story(scratch, capfd, story):
    mode, actions = story
    with ExitStack() as stack:
        project = _Project(Path(tempfile.mkdtemp(dir=scratch)), mode, capfd, stack)
        for name, *arguments in actions:
            getattr(project, name)(*arguments)


def _tell(how, text):
    if currently_in_test_context():
        how(text)


def _words(operations):
    return [word for operation in operations for word in operation]


class _Project:
    def __init__(self, folder, mode, capfd, stack):
        self.capfd = capfd
        self.folder, self.root, self.logs = folder, folder / "project", folder / "logs"
        self.database, self.rows, self.count = self.root / "app.db", [], 0
        self.server = self.session = self.log = None
        self.sessions = stack.enter_context(ExitStack())
        stack.callback(self._stop_server)
        self.logs.mkdir()
        undoing.furnish(self.root)
        for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
            git(self.root, *words)
        git(folder, "clone", "project", "remote")
        git(folder / "remote", "commit", "--allow-empty", "-m", "theirs")
        sql(self.database, f"pragma journal_mode = {mode}", "create table t (who)")
        self.begin_session()

    def _script(self, text):
        """The same story gives the same contents."""
        self.count += 1
        return text.replace("git ", f"{GIT} ").replace("$RANDOM", str(self.count))

    # ---- The agent

    def begin_session(self):
        self.sessions.close()
        server = EscalateServer(
            Policy.parse(""), workspace=self.root, audit=self.logs, gate="trace"
        )
        self.session, self.log = self.sessions.enter_context(server.start_blocking_session()), None
        self.begin_turn()

    def begin_turn(self):
        self.session.begin_turn("a prompt")

    def change_files(self, operations):
        assert self.session.exec([PYTHON, "-ISc", OPERATIONS, *_words(operations)]).exit_code == 0

    def use_git(self, script):
        self.session.exec(self._script(script))

    def use_database(self, statements):
        assert self.session.exec([PYTHON, "-ISc", SQL, "app.db", *statements]).exit_code == 0

    def start_background_job(self):
        if self.log is None:
            self.log = self._script("job$RANDOM.log")
            loop = f"for ((n = 1; n < 9999; n++)); do echo $n >>{self.log}; sleep .02; done"
            self.session.exec(f"({loop}) &>/dev/null &")
            wait_until(lambda: (self.root / self.log).exists() and len(self._logged()) > 3)

    def _logged(self):
        return (self.root / self.log).read_text().split()

    def kill(self, whom, operations, milliseconds):
        """The victim is of another session, which goes on changing files until it is killed."""
        tag = self._script(f"{self.folder.name}-$RANDOM")
        once = shlex.join([PYTHON, "-ISc", f"{OPERATIONS}# {tag}", *_words(operations)])
        script = f"echo; for n in {{1..20}}; do {once}; done"
        argv = [*EXECBROKER, "run", "-c", script]
        quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(argv, cwd=self.root, stdout=subprocess.PIPE, **quiet) as broker:
            assert broker.stdout.readline() == b"\n"
            time.sleep(milliseconds / 1000)
            for pid in [broker.pid] if whom == "broker" else _keepers(broker.pid)[-1:]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not tagged(tag))

    # ---- The user

    def user_edits(self, name, keeps_size_and_time):
        path, text = self.root / name, self._script("$RANDOM by the user").encode()
        if path.is_symlink() or path.is_dir() or not path.parent.is_dir():
            return
        status = path.stat() if keeps_size_and_time and path.exists() else None
        path.write_bytes(text.ljust(status.st_size)[: status.st_size] if status else text)
        if status:
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def user_uses_git(self, script):
        subprocess.run(["bash", "-c", self._script(script)], cwd=self.root, capture_output=True)

    def _row(self):
        self.rows.append(self._script("user$RANDOM"))
        return f"insert into t values ('{self.rows[-1]}')"

    def user_inserts(self):
        sql(self.database, self._row())

    def user_inserts_meanwhile(self):
        ready, go = self.folder / "project/ready.log", self.folder / self._script("go$RANDOM")
        holder = shlex.join([PYTHON, "-ISc", SQL, "app.db", "insert into t values ('agent')"])
        wait = f"for n in {{1..999}}; do [ -e {go} ] && break; sleep .02; done; echo"
        user = f"until [ -s {ready} ]; do sleep .02; done; " + shlex.join(
            [PYTHON, "-ISc", SQL, str(self.database), self._row()]
        )
        with subprocess.Popen(["timeout", "20", "bash", "-c", f"{user}; touch {go}"]):
            assert (
                self.session.exec(f"({wait}) | {holder} wait >ready.log; rm ready.log").exit_code
                == 0
            )

    def start_or_stop_server(self):
        if not self._stop_server():
            self.server = undoing.database_server(self.database, self._row(), "wait")

    def _stop_server(self):
        server, self.server = self.server, None
        return server and server.communicate(b"\n")

    # ---- Undo

    def _tree(self):
        return snapshot(self.root, ignore=[self.log])

    def _undo(self, *words):
        self.capfd.readouterr()
        status = undoing.undo(self.root, *words)
        said = "".join(self.capfd.readouterr())
        _tell(note, f"undo {shlex.join(map(str, words))}: {status}\n{said}")
        assert status in (0, 1) or re.search("is on record|has nothing for the session", said)
        return status, re.findall(r"To reverse this: execbroker undo (.*)", said)

    def undo(self, flags, partial, point, kill_at):
        words = [str(self.root / word) if word == "b" else word for word in flags.split()]
        if flags == "--to":
            points = [record["seq"] for record in records(self.session.audit_path, "exec")] or [1]
            words += [points[point % len(points)], "--session", self.session.id]
        words += ["--partial"] * partial
        foretold, _ = self._undo("--dry-run", *words)
        before = self._tree()
        killed = kill_at is not None and undoing.killed_undo(self.root, kill_at, *words)
        if killed:
            _tell(event, "killed")
            self._check_soundness()
        if killed or kill_at is None:
            status, way_back = self._undo(*words)
            assert status == foretold or (kill_at and partial)
        else:
            status, way_back = foretold, None
        after = self._tree()
        _tell(event, f"status {status}, " + ("changed" if after != before else "unchanged"))
        if status != 0 and not partial:
            assert after == before
        self._check_soundness()
        if after != before and way_back is not None:
            if not way_back:  # It was killed after its last change.
                way_back = ["" if "--redo" in words else "--redo"]
            status, forward = self._undo(*way_back[0].split())
            assert (status, self._tree()) == (0, before)
            assert (self._undo(*forward[0].split())[0], self._tree()) == (0, after)

    def _check_soundness(self):
        checked = git(self.root, "fsck", check=False)
        assert checked.returncode == 0, checked
        copy = Path(tempfile.mkdtemp(dir=self.folder))  # To open the real one would change it.
        for path in self.root.glob("app.db*"):
            shutil.copy(path, copy)
        assert sql(copy / "app.db", "pragma integrity_check") == "ok"
        assert sql(copy / "app.db", "select * from t where who != 'agent'").split() == self.rows
        if self.log:
            lines = self._logged()
            assert lines == [str(number) for number in range(1, len(lines) + 1)]


def _keepers(pid):
    """The keepers below this process, with that of the newest job last."""
    found = []
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in map(int, (task / "children").read_text().split()):
                program = Path(f"/proc/{child}/cmdline").read_bytes().partition(b"\0")[0]
                found += [child] * program.endswith(b"keeper") + _keepers(child)
    return found
