"""A change to a file in a writable folder never reaches its hard links outside."""

import os
import shutil
import subprocess

import pytest

from execbroker import Grant, Settings, Verdict
from support import EXECBROKER, PYTHON, execbroker

pytestmark = pytest.mark.anyio

OLD = 10**18  # nanoseconds


def python(code):
    return f"{PYTHON} -ISc 'import os, sys; f = sys.argv[1]; {code}'"


# Each is given the name of a file.
CHANGES = {
    "append": "tee -a <<<new",
    "replace": "tee <<<new",
    "truncate": python("os.truncate(f, 1)"),
    "read-and-truncate": python("os.open(f, os.O_RDONLY | os.O_TRUNC)"),
    "map": python('import mmap; mmap.mmap(os.open(f, os.O_RDWR), 0)[:1] = b"N"'),
    "chmod": "chmod 751",
    "lchmod": python("os.chmod(f, 0o751, follow_symlinks=False)"),
    "descriptor": python("d = os.open(f, 0); os.fchmod(d, 0o751); os.utime(d, (5, 5))"),
    "times": python("os.utime(f, (5, 5))"),
    "attribute": python('os.setxattr(f, "user.new", b"1")'),
    "through-a-link": 'through() { ln -s "$PWD/$1" "$1.link"; echo new >"$1.link"; }; through',
    "moved": 'moved() { mv "$1" "$1.2"; echo new >>"$1.2"; mv "$1.2" "$1"; }; moved',
}


def state(path):
    status = path.stat()
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return path.read_text(), status.st_mode, attributes, min(status.st_mtime_ns, OLD + 1)


def plant(cache, folder, names):
    cache.mkdir(parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (cache / name).write_text("old\n")
        os.setxattr(cache / name, "user.old", b"1")
        os.utime(cache / name, ns=(OLD, OLD))
        os.link(cache / name, folder / name)
    return {name: state(cache / name) for name in names}


def granting(folder):
    def policy(request):
        if request.argv[:2] == ("env", "GRANTED=1"):
            return Verdict.escalate(grant=Grant(write=[str(folder)]), children=["*"])
        return Verdict.run()

    return policy


@pytest.mark.parametrize(
    "case", ["skipped", *(pytest.param(n, marks=pytest.mark.heavy) for n in ("off", "granted"))]
)
@pytest.mark.promise("No hard link changes a file outside.", under="the machine's sockets")
async def test_each_way_of_changing_a_file_gives_what_a_copy_would(run, workspace, scratch, case):
    folder = {"skipped": workspace / ".venv/lib", "off": workspace}.get(case, scratch / "granted")
    before = plant(scratch / "cache", folder, CHANGES)
    shutil.copytree(folder, scratch / "in-bash")
    (workspace / "change").write_text("".join(f"{how} {name}\n" for name, how in CHANGES.items()))
    subprocess.run(["bash", "-e", workspace / "change"], cwd=scratch / "in-bash", check=True)

    prefix = "env GRANTED=1" if case == "granted" else ""
    result = await run(
        f"{prefix} bash -c 'cd {folder} && bash -e {workspace}/change'",
        granting(folder),
        settings=Settings.parse("[undo]\nenabled = false" if case == "off" else ""),
    )
    assert (result.exit_code, result.stderr) == (0, b"")
    for name in CHANGES:
        assert state(scratch / "cache" / name) == before[name], name
        assert state(folder / name) == state(scratch / "in-bash" / name) != before[name], name


async def test_names_inside_stay_one_file(run, workspace, scratch):
    before = plant(scratch / "cache", workspace / "a", ["shared", "later", "read"])
    (workspace / "a/own").write_text("old\n")
    (workspace / "far/away").mkdir(parents=True)
    for name in ("shared", "own"):
        os.link(workspace / "a" / name, workspace / "far/away" / name)
    (workspace / "far/away").chmod(0o555)
    inode = (workspace / "a/own").stat().st_ino
    result = await run("""set -e; echo new >a/shared
        mv far near; echo new >a/own
        echo old >made; ln made a/made; echo new >made
        ln a/later later; echo new >later
        cat a/read near/away/* a/made a/later""")
    assert result.output == b"old\n" + b"new\n" * 4
    assert {name: state(scratch / "cache" / name) for name in before} == before
    assert (workspace / "a/own").stat().st_ino == inode
    assert (workspace / "a/read").samefile(scratch / "cache/read")
    assert (workspace / "near/away").stat().st_mode & 0o777 == 0o555
    assert sorted(os.listdir(workspace / "near/away")) == ["own", "shared"]


async def test_a_descriptor_does_not_lead_to_the_other_name(run, workspace, scratch):
    before = plant(scratch / "cache", workspace, ["removed", "kept"])
    result = await run("""exec 3<removed 4<kept; rm removed
        echo new >/dev/fd/3; chmod 777 /dev/fd/3; echo new >/dev/fd/4""")
    assert result.stderr.count(b"Read-only file system") == 3
    assert {name: state(scratch / "cache" / name) for name in before} == before


async def test_an_approved_change_to_a_protected_file_stays_here(run, person, workspace, scratch):
    before = plant(scratch / "cache", workspace, [".envrc"])
    person.says = True
    await run("echo new >>.envrc")
    assert (workspace / ".envrc").read_text() == "old\nnew\n"
    assert state(scratch / "cache/.envrc") == before[".envrc"]


@pytest.mark.heavy
def test_output_that_the_caller_opened_arrives_and_undo_takes_an_edit_back(workspace, scratch):
    before = plant(scratch / "cache", workspace, ["log", "a"])
    with open(workspace / "log", "a") as log:
        script = "echo new >>/dev/stdout; mv a b; echo new >>b"
        argv = [*EXECBROKER, "run", "--", "bash", "-c", script]
        subprocess.run(argv, cwd=workspace, stdin=subprocess.DEVNULL, stdout=log, check=True)
    assert (workspace / "log").read_text() == (workspace / "b").read_text() == "old\nnew\n"
    done = execbroker("undo", cwd=workspace)
    assert done.returncode == 0, done.stderr
    assert (workspace / "a").read_text() == "old\n"
    assert not (workspace / "b").exists()
    assert state(scratch / "cache/a") == before["a"]
