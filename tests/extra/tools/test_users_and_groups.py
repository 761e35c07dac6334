"""A sandbox has one user and one group. Tools that name others work, or their hint does."""

import grp
import os
import shutil
import socketserver
import struct
import subprocess
import tarfile
import threading

import pytest

from support import require, script
from support.hints import User
from support.network import isolated
from support.repositories import repository

STRANGER = 43434
AS_STRANGER = ["unshare", f"--map-user={STRANGER}", f"--map-group={STRANGER}"]


@pytest.fixture
def user(scratch, home, workspace):
    return User(scratch, home, workspace)


@pytest.fixture
def team(user):
    """A second group of the user's."""
    if os.getuid() == 0:
        group = next(each for each in grp.getgrall() if 0 < each.gr_gid < 65534)
        user.launcher = ["setpriv", "--groups", f"0,{group.gr_gid}"]
    else:
        others = set(os.getgroups()) - {os.getgid()}
        require(others, "needs a second group")
        group = grp.getgrgid(min(others))
    user.prefix = f"G={group.gr_name}; "
    return group.gr_gid


def needs(*programs):
    for program in programs:
        require(shutil.which(program), f"needs {program}")


def groups_in(folder):
    return {str(path.relative_to(folder)): path.lstat().st_gid for path in folder.rglob("*")}


GROUP_WORK = """set -e
touch new by-name by-link by-fd target; mkdir -p deep/a; ln -s target link; ln -s ../target deep/l
chgrp $G new; chgrp -h $G link; chgrp -R $G deep; install -g $G new installed
python3 -c 'import grp, os, sys
group = grp.getgrnam(sys.argv[1]).gr_gid
os.chown("by-name", -1, group), os.lchown("by-link", os.getuid(), group)
os.fchown(os.open("by-fd", os.O_RDONLY), -1, group)' $G
cp -p src/ours copied; cp -a src tree; rsync -a src/ synced; rsync -a --chown=:$G src/mine given
sed -i s/a/b/ src/ours src/mine; gzip -k src/sub/ours; cp -p src/ours z; gzip z; gzip -d z.gz
rsync -a /etc/skel/ roots; cp -a /etc/skel roots-too
touch /tmp/moved; chgrp $G /tmp/moved; mv /tmp/moved .
tar xf ../archive.tar; id; id -nG; groups
"""


def test_groups_come_out_as_in_plain_bash(user, team, scratch, workspace):
    needs("rsync")
    for folder in (workspace, plain := scratch / "plain"):
        for name in ("src/ours", "src/mine", "src/sub/ours"):
            script(folder / name, "a")
        for name in ("src/ours", "src/sub", "src/sub/ours"):
            os.chown(folder / name, -1, team)
    with tarfile.open(scratch / "archive.tar", "w") as archive:
        archive.add(plain / "src", "unpacked")
    user.flags += ["--read", scratch / "archive.tar"]
    argv = [*user.launcher, "bash", "-c", user.prefix + GROUP_WORK]
    expected = subprocess.run(argv, cwd=plain, capture_output=True, text=True, check=True)
    done = user.run(GROUP_WORK)
    assert (done.returncode, done.stdout, done.stderr) == (0, expected.stdout, ""), done.stderr
    assert groups_in(workspace) == groups_in(plain)
    assert groups_in(plain)["synced/sub/ours"] == team != groups_in(plain)["target"]


@pytest.mark.promise(
    "chgrp changes no file outside the workspace, and no protected one.",
    under="write only the workspace",
)
def test_no_group_changes_outside_or_on_a_protected_file(user, team, outside, workspace):
    files = [script(outside / name, "") for name in ("named", "pointed-at", "linked", "input")]
    files += [script(repository(workspace) / ".vscode/tasks.json", ""), workspace / ".git/config"]
    (workspace / "link").symlink_to(files[1])
    (workspace / "hard").hardlink_to(files[2])
    user.launcher = ["sh", "-c", 'exec "$@" <"$0"', files[3], *user.launcher]
    names = f"hard link {files[0]} /dev/stdin /proc/self/fd/0 /dev/null .vscode/* .git/config"
    user.run(f"for name in {names}; do chgrp $G $name; done")
    assert (workspace / "hard").stat().st_gid == team
    assert [file for file in (*files, "/dev/null") if os.stat(file).st_gid == team] == []


def test_a_group_for_a_whole_repository(user, team, workspace):
    repository(workspace)
    user.succeeds_by_following("chgrp -R $G .", "may not set the group")
    assert (workspace / ".git/config").stat().st_gid == team


def test_a_group_that_cannot_be_told_is_not_lost_in_silence(user, team, workspace):
    os.chown(script(workspace / "ours", ""), -1, team)
    copy = """touch new; python3 -c 'import os; os.chown("new", -1, os.stat("ours").st_gid)'"""
    user.succeeds_by_following(copy, "give its name to chgrp", then="chgrp $G new")
    assert (workspace / "new").stat().st_gid == team


def test_a_setuid_program(user, team):
    done = user.succeeds_by_following("sg $G -c 'id -g'", "is setuid")
    assert done.stdout == f"{team}\n"


def test_an_access_list(user, team, workspace):
    needs("setfacl")
    user.succeeds_by_following("touch a; setfacl -m u:$(id -u):r a && setfacl -m g:$G:rw a", "list")
    shown = subprocess.run(["getfacl", "-n", workspace / "a"], capture_output=True, text=True)
    assert f"group:{team}:rw-" in shown.stdout


@pytest.fixture
def strangers_archive(workspace):
    with tarfile.open(workspace / "a.tar", "w") as archive:
        entry = tarfile.TarInfo("file")
        entry.uid = entry.gid = STRANGER
        archive.addfile(entry)


def test_fakeroot(user, strangers_archive):
    needs("fakeroot")
    done = user.run("fakeroot sh -ec 'tar xf a.tar; touch b; chown 0:5 b; stat -c %u:%g file b'")
    assert (done.returncode, done.stdout) == (0, f"{STRANGER}:{STRANGER}\n0:5\n"), done.stderr


def test_tar_with_files_of_another_user(user, strangers_archive, workspace):
    if os.getuid() == 0:  # Only then does tar set the owner.
        user.succeeds_by_following("tar xf a.tar", "TAR_OPTIONS")
    else:
        assert user.run("tar xf a.tar").returncode == 0
    assert (workspace / "file").exists()


@pytest.mark.parametrize("command", ["unshare -Ur", "bwrap --unshare-user --uid 0 --ro-bind / /"])
def test_a_user_namespace(user, command):
    assert user.succeeds_by_following(f"{command} id -u", "user namespace").stdout == "0\n"


PUPPETEER = """
const browser = await require(process.argv[1]).launch({executablePath: process.argv[2]});
const page = await browser.newPage();
await page.setContent("<title>rendered</title>");
console.log(await page.title());
await browser.close();
"""


@isolated
def test_puppeteer(user, fetched, workspace):
    needs("node", "chromium")
    user.flags += ["--read", fetched]
    user.launcher = AS_STRANGER  # As root, Chromium never starts with its own sandbox.
    (workspace / "page.js").write_text(f"(async () => {{{PUPPETEER}}})()")
    command = f'node -e "$(<page.js)" {fetched}/node_modules/puppeteer-core $(command -v chromium)'
    assert user.succeeds_by_following(command, "for Puppeteer").stdout == "rendered\n"


class NameService(socketserver.StreamRequestHandler):
    """It speaks nscd's protocol, through which the C library asks before it reads /etc/passwd."""

    def handle(self):
        _, kind, size = struct.unpack("3i", self.rfile.read(12))
        if self.rfile.read(size) not in (b"%d\0" % STRANGER, b"ada\0"):
            return
        if kind in (0, 1):  # a user, by name or by id
            texts = [b"ada\0", b"dummy-hash\0", b"Ada\0", self.server.home + b"\0", b"/bin/sh\0"]
            numbers = [*map(len, texts[:2]), STRANGER, STRANGER, *map(len, texts[2:])]
        else:
            texts, numbers = [b"ada\0", b"x\0"], [4, 2, STRANGER, 0]
        self.wfile.write(struct.pack(f"{2 + len(numbers)}i", 2, 1, *numbers) + b"".join(texts))


def test_an_account_that_only_a_name_service_knows(user, scratch, home):
    (scratch / "run/nscd").mkdir(parents=True)
    mount = ["unshare", "-Urm", "sh", "-c", 'mount --bind "$0" /run && exec "$@"', scratch / "run"]
    user.launcher, user.approves = [*mount, *AS_STRANGER], True
    with socketserver.UnixStreamServer(str(scratch / "run/nscd/socket"), NameService) as server:
        server.home = os.fsencode(home)
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            done = user.run(
                "whoami; id -gn; echo ~ada; ssh -F none -G a.example | grep '^user ';"
                " ssh-keygen -qt ed25519 -N '' -f key; grep -c ada@ key.pub;"
                " grep -c dummy-hash /etc/passwd"
            )
        finally:
            server.shutdown()
    assert done.stdout == f"ada\nada\n{home}\nuser ada\n1\n0\n", done.stderr
