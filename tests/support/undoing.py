"""Helpers for the tests of undo, and the random file operations that two suites share."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio
from hypothesis import strategies as st

from execbroker import EscalateServer, Policy
from execbroker.cli.main import main
from support import PYTHON, records


def snapshot(root, *, ignore=()):
    """Each path's mode and content, and which other names it has."""
    found, names = {}, {}
    for folder, folders, files in os.walk(root):
        for name in folders + files:
            path = Path(folder, name)
            status, key = path.lstat(), str(path.relative_to(root))
            if key in ignore:
                continue
            content = None
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                content = path.read_bytes()
            twins = names.setdefault(status.st_ino, set())
            twins.add(key)
            found[key] = (oct(status.st_mode), content, twins)
    return found


def undo(workspace, *words):
    return main(["undo", "--workspace", str(workspace), *map(str, words)])


def git(folder, *words, check=True):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    return subprocess.run(["git", *who, *words], cwd=folder, check=check, capture_output=True)


GIT = "git -c user.name=A -c user.email=a@example.com"
_DYING = """
import os, sys
from execbroker.cli.main import main
from execbroker.undo import records
from execbroker.undo.store import writer
write, left = writer.JournalWriter.write, iter(range(int(sys.argv[1])))
def dying(*arguments):
    for act in (lambda: write(*arguments), lambda: None):
        if next(left, None) is None and not isinstance(arguments[-1], records.End):
            os.kill(os.getpid(), 9)
        act()
writer.JournalWriter.write = dying
main(["undo", *sys.argv[2:]])
"""


def killed_undo(workspace, count, *words):
    """Run an undo that dies just before or after a write to its journal. True if it did."""
    argv = [sys.executable, "-c", _DYING, str(count), *map(str, words)]
    done = subprocess.run(argv, cwd=workspace, capture_output=True, start_new_session=True)
    assert done.returncode in (0, -9), done.stderr
    return done.returncode == -9


# It runs each argument as SQL, except that "wait" waits for a line and "quit" closes nothing.
SQL = r"""
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
for text in sys.argv[2:]:
    if text == "wait": print(flush=True); input()
    elif text == "quit": os._exit(0)
    else: print(*(row[0] for row in db.execute(text)), end="")
db.close()
"""


def sql(database, *statements):
    argv = [PYTHON, "-ISc", SQL, database, *statements]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def database_server(database, *statements):
    """A process that has run the statements up to "wait", and goes on when it is sent a line."""
    argv = [PYTHON, "-ISc", SQL, database, *statements]
    server = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    server.stdout.readline()
    return server


# A descriptor or a mapping that is opened stays open, and is written again as the command ends.
OPERATIONS = r"""
import ctypes, mmap, os, shutil, sys
held = []
def write(a, b, n):
    with open(a, "wb") as f: f.write(b"%d" % n * n)
def large(a, b, n):
    with open(a, "wb") as f: f.write(b"%d" % n * 300_000)
def append(a, b, n):
    with open(a, "ab") as f: f.write(b"+%d" % n)
def hold(a, b, n):
    fd = os.open(a, os.O_RDWR | os.O_CREAT, 0o644)
    held.append(lambda: os.pwrite(fd, b"late", n))
    os.write(fd, b"early")
def mapped(a, b, n):
    with open(a, "r+b") as f: view = mmap.mmap(f.fileno(), 0)
    held.append(lambda: view.size() and view.__setitem__(0, 65 + n))
def truncate(a, b, n): os.truncate(a, n)
def chmod(a, b, n): os.chmod(a, (0o700, 0o755, 0o750)[n % 3])
def unlink(a, b, n): os.unlink(a)
def rmtree(a, b, n): shutil.rmtree(a)
def mkdir(a, b, n): os.mkdir(a)
def rmdir(a, b, n): os.rmdir(a)
def rename(a, b, n): os.rename(a, b)
def exchange(a, b, n): ctypes.CDLL(None).renameat2(-100, a.encode(), -100, b.encode(), 2)
def link(a, b, n): os.link(a, b, follow_symlinks=False)
def symlink(a, b, n): os.symlink(a, b)
words = iter(sys.argv[1:])
for name, a, b, n in zip(words, words, words, words):
    try: globals()[name](a, b, int(n))
    except (OSError, ValueError): pass
for finish in held: finish()
"""

_NAMES = "write large append hold mapped truncate chmod unlink rmtree mkdir rmdir rename rename"
_PATHS = st.sampled_from(["a", "b", "c", "d", "e", "d/a", "d/b", "d/e", "e/a", "d/e/a", "\udcff%"])
OPERATION = st.tuples(
    st.sampled_from([*_NAMES.split(), "exchange", "link", "link", "symlink"]),
    _PATHS,
    _PATHS,
    st.integers(0, 9).map(str),
)
COMMANDS = st.lists(st.lists(OPERATION, min_size=1, max_size=10), min_size=1, max_size=4)


def furnish(workspace):
    (workspace / "d/e").mkdir(parents=True)
    for name in ("a", "b", "d/a", "d/e/a"):
        (workspace / name).write_text(f"first {name}")
    os.link(workspace / "a", workspace / "d/b")


async def _play(workspace, commands):
    """Returns the tree before each command and after the last, and each command's record."""
    log, trees = workspace.with_suffix(".jsonl"), [snapshot(workspace)]
    server = EscalateServer(Policy.parse(""), workspace=workspace, audit=log, gate="trace")
    async with server.start_session() as session:
        for operations in commands:
            words = [word for operation in operations for word in operation]
            result = await session.exec([PYTHON, "-ISc", OPERATIONS, *words])
            assert result.exit_code == 0, result
            trees.append(snapshot(workspace))
    changed = max((record["seq"] for record in records(log, "file")), default=0)
    points = [record["seq"] for record in records(log, "exec")]
    assert len(points) == len(commands)
    return trees, [(seq, tree) for seq, tree in zip(points, trees, strict=False) if seq < changed]


def check_random_commands(scratch, commands, data):
    """Undo to each point in any order, and then once more after an edit from outside."""
    workspace = Path(tempfile.mkdtemp(dir=scratch))
    furnish(workspace)
    trees, points = anyio.run(_play, workspace, commands)
    session = records(workspace.with_suffix(".jsonl"))[0]["session"]
    if all(tree == trees[0] for tree in trees):
        return
    for seq, tree in data.draw(st.permutations(points)):
        assert undo(workspace, "--session", session, "--to", seq) == 0
        assert snapshot(workspace) == tree
        assert undo(workspace, "--redo") == 0
        assert snapshot(workspace) == trees[-1]
    files = sorted(name for name, (mode, *_) in snapshot(workspace).items() if mode[:4] == "0o10")
    edited = workspace / data.draw(st.sampled_from([*files, "new"]))
    with edited.open("ab") as file:
        file.write(b"by the user")
    mine = edited.read_bytes()
    seq = data.draw(st.sampled_from(points))[0]
    undo(workspace, "--session", session, "--to", seq, "--partial")
    assert mine in [content for _, content, _ in snapshot(workspace).values()]
