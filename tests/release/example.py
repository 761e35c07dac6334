"""A scratch folder that commands see at /example, since stored names and contents hold paths.

The tests and the script that makes the fixtures share this.
"""

import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

RELEASED = Path(__file__).resolve().parents[1] / "fixtures/released"
FIXTURES = RELEASED / "dc835af"
ENVIRONMENT = {
    "HOME": "/example/home",
    "PATH": "/example/bin:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "GH_TOKEN": "dummy-token",
    "HELPER_KEY": "dummy-key",
    "HELPER_OTHER": "dummy-other",
    "HELPER_URL": "http://variable.example:8080",
}
HELPER_FILES = {
    ".helper/login.json": '{"token": "first"}',
    ".helper/counts.json": "{}",
    ".helper/old.lock": "",
    ".helper-settings.json": '{"url": "http://file.example:8080", "variable": "HELPER_OTHER"}',
}


class Example:
    def __init__(self, folder, *options):
        """`options` are for bubblewrap."""
        self.folder, self._options = folder, options
        self.home, self.project = folder / "home", folder / "project"
        self.config = self.home / ".config/execbroker"
        self.state = self.home / ".local/state/execbroker"
        for path in (self.home, self.project, folder / "outside"):
            path.mkdir(parents=True)

    def add_init_files(self):
        (self.config / "rules").mkdir(parents=True)
        for file in (FIXTURES / "init").iterdir():
            shutil.copy(file, self.config / ("rules" if file.suffix == ".rules" else ""))

    def add_users_files(self):
        """Add what the user wrote or installed, as opposed to what execbroker stored."""
        shutil.copytree(FIXTURES / "bin", self.folder / "bin")
        shutil.copytree(FIXTURES / "config", self.config, dirs_exist_ok=True)
        (self.project / ".execbroker/rules").mkdir(parents=True)
        shutil.copy(FIXTURES / "team.rules", self.project / ".execbroker/rules")
        (self.home / ".helper").mkdir()
        for name, text in HELPER_FILES.items():
            (self.home / name).write_text(text)
        with closing(sqlite3.connect(self.home / ".helper/chats.db")) as database:
            database.execute("create table chats (text)")

    def python(self, *args, **options):
        """Run Python in /example/project. The root folder is a new one, with the real entries."""
        words = ["bwrap", "--die-with-parent"]
        for entry in Path("/").iterdir():
            if entry.is_symlink():
                words += ["--symlink", os.readlink(entry), entry]
            elif entry.name != "example":
                words += ["--dev-bind", entry, entry]
        words += ["--bind", self.folder, "/example", "--chdir", "/example/project"]
        return subprocess.run(
            [*words, *self._options, sys.executable, "-B", *args],
            env=ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=100,
            start_new_session=True,  # With no terminal, nothing can ask the person who runs this.
            **options,
        )

    def execbroker(self, *args, status=0):
        done = self.python("-P", "-m", "execbroker", *args)
        assert done.returncode == status, done.stdout + done.stderr
        return done


def snapshot(folder):
    """Each entry's type, mode and content. Latin-1 gives every byte a character."""
    found = {}
    for path in sorted(folder.rglob("*")):
        content = os.readlink(path) if path.is_symlink() else ""
        if stat.S_ISREG(mode := path.lstat().st_mode):
            content = path.read_bytes().decode("latin-1")
        found[str(path.relative_to(folder))] = [f"{mode:o}", content]
    return found


def recreate(folder, entries):
    """Make the entries of a snapshot."""
    for name, (octal, content) in entries.items():
        path, mode = folder / name, int(octal, 8)
        if stat.S_ISLNK(mode):
            path.symlink_to(content)
            continue
        if stat.S_ISDIR(mode):
            path.mkdir(exist_ok=True)
        else:
            path.write_bytes(content.encode("latin-1"))
        path.chmod(stat.S_IMODE(mode))
