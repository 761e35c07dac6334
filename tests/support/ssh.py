"""A user with an SSH key, and a forge that runs the real sshd, for use in an `isolated` test."""

import ctypes
import os
import pwd
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support import require
from support.network import tcp_server
from support.repositories import git, repository

HOST = "forge.example"
URL = f"git@{HOST}:acme/app.git"

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _ALL_PRIVATE = 0x1000, 0x44000
_FORGES_UID = 4242
_libc = ctypes.CDLL(None, use_errno=True)


def _mount(source, target, flags):
    if _libc.mount(os.fsencode(source), os.fsencode(target), None, flags, None):
        raise OSError(ctypes.get_errno(), f"cannot mount on {target}")


def _enter(scratch, home, forge):
    """ssh takes the home folder from the user database, so this process gets one of its own."""
    uid, gid, name = os.getuid(), os.getgid(), pwd.getpwuid(os.getuid()).pw_name
    if _libc.unshare(_NEW_MOUNTS):
        require(not _libc.unshare(_NEW_MOUNTS | _NEW_USER), "needs a mount namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    _mount("none", "/", _ALL_PRIVATE)
    users = [(name, uid, gid, home), ("git", _FORGES_UID, _FORGES_UID, forge)]
    (scratch / "passwd").write_text("".join("{}:x:{}:{}::{}:/bin/sh\n".format(*u) for u in users))
    names = f"{HOST} jump.example {HOST}. jump.example."  # CanonicalizeHostname adds the dot.
    (scratch / "hosts").write_text(f"127.0.0.1 localhost {names}\n")
    (scratch / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    (scratch / "empty").mkdir()
    same = [(name, name) for name in ("passwd", "hosts", "resolv.conf")]
    for source, target in (*same, ("empty", "ssh/ssh_config.d")):
        if os.path.exists(f"/etc/{target}"):
            _mount(scratch / source, f"/etc/{target}", _BIND)


def _make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


class Forge:
    """`folder` is the server's home, with the repository acme/app.git. Commands in its `bin` can
    be run over SSH. The workspace has one commit on `main`, and that repository as `origin`."""

    def __init__(self, scratch, home, workspace):
        self.folder, self.ssh = scratch / "forge", home / ".ssh"
        self.app = self.folder / "acme/app.git"
        self.app.mkdir(parents=True)
        (self.folder / "bin").mkdir()
        self.ssh.mkdir(0o700)
        self.key = self.ssh / "id_ed25519"
        (self.folder / "users").write_text(_make_key(self.key))
        (self.ssh / "known_hosts").write_text(f"* {_make_key(self.folder / 'key')}")
        (home / ".gitconfig").write_text(
            "[user]\nname = T\nemail = t@t.example\n[init]\ndefaultBranch = main\n"
        )
        git(self.app, "init", "--bare")
        git(repository(workspace), "remote", "add", "origin", URL)
        self.servers = []

    @property
    def connections(self):
        return sum(server.connections for server in self.servers)

    def refs(self):
        return git(self.app, "for-each-ref", "--format=%(refname:short)").stdout.split()

    def configure(self, text):
        (self.ssh / "config").write_text(text)

    def login(self, sock):
        sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        options = [f"HostKey={self.folder}/key", f"AuthorizedKeysFile={self.folder}/users"]
        options += ["StrictModes=no", "AcceptEnv=*", "Subsystem=sftp internal-sftp"]
        options += [f"SetEnv=PATH={self.folder}/bin:/usr/bin:/bin"]
        # As an ordinary user, sshd needs no account or folder of the machine's.
        command = ["unshare", f"--map-user={_FORGES_UID}", f"--map-group={_FORGES_UID}"]
        command += [sshd, "-i", "-f", "/dev/null", *(f"-o{option}" for option in options)]
        subprocess.run(command, stdin=sock, stdout=sock, stderr=subprocess.DEVNULL, check=False)


@contextmanager
def forge(scratch, home, workspace):
    """It listens on the ports 22 and 2222. Call this before the test has a second thread."""
    require(shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin"), "needs sshd")
    os.environ.pop("SSH_AUTH_SOCK", None)
    made = Forge(scratch, home, workspace)
    _enter(scratch, home, made.folder)
    with tcp_server(made.login, port=22) as usual, tcp_server(made.login, port=2222) as other:
        made.servers += [usual, other]
        yield made
