"""Running one task under plain bash and under execbroker, from the same start at the same path."""

import fnmatch
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from support import EXECBROKER, script

from . import machine, servers

# Bytecode holds the time at which its source was installed, so only its name and mode are compared.
_UNSTABLE = ["*.pyc"]
_PNPM_TIME = re.compile(rb".*(prunedAt|lastValidatedTimestamp).*")
_DURATION = re.compile(r"\b\d+(\.\d+)? ?(m?s|seconds?|secs)\b")
_OURS = [".cache/execbroker", ".local/state/execbroker"]


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str
    afterwards: str
    files: dict


def bash(text, folder, env, launcher=("bash", "-c")):
    """The status and both streams. They are files, since a daemon would hold a pipe open."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        options = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL, "timeout": 400}
        try:
            done = subprocess.run([*launcher, f"set -e\n{text}"], stdout=out, stderr=err, **options)
        finally:
            machine.end_daemons()
        out.seek(0)
        err.seek(0)
        return done.returncode, _DURATION.sub("TIME", out.read()), _DURATION.sub("TIME", err.read())


def must(text, folder, env):
    status, out, err = bash(text, folder, env)
    assert status == 0, f"{text}\n{out}{err}"
    return out


def _content(path):
    """The file, without the times and inode numbers that git and pnpm put in theirs."""
    if path.name == "index" and ".git" in path.parts:
        top = Path(*path.parts[: path.parts.index(".git")])
        listing = ["git", "-c", "core.fsmonitor=", "ls-files", "--stage", "-v"]
        return subprocess.check_output(listing, cwd=top, env=os.environ | {"GIT_INDEX_FILE": path})
    if path.name.startswith((".modules.yaml", ".pnpm-workspace-")):
        return _PNPM_TIME.sub(b"", path.read_bytes())
    return path.read_bytes()


def snapshot(top, unstable=(), skipped=()):
    """The mode and content of all under `top`. `skipped` has globs for what is left out."""
    found = {}
    for folder, folders, files in os.walk(top):
        for name in [*folders, *files]:
            path = Path(folder, name)
            key = str(path.relative_to(top))
            if any(fnmatch.fnmatch(key, glob) for glob in skipped):
                folders[:] = [each for each in folders if each != name]
            elif path.is_symlink():
                found[key] = os.readlink(path)
            elif path.is_file() and not any(fnmatch.fnmatch(f"/{key}", g) for g in unstable):
                found[key] = oct(path.stat().st_mode), hashlib.md5(_content(path)).hexdigest()
            else:
                found[key] = oct(path.stat().st_mode)
    return found


def differences(one, other):
    keys = sorted(key for key in one.keys() | other.keys() if one.get(key) != other.get(key))
    return "\n".join(f"{key}: {one.get(key)} and {other.get(key)}" for key in keys[:20])


def _topic(question):
    if "connection" in question:
        return f"host {question['connection']['host']}"
    if "files" in question:
        files = [os.path.relpath(file, question["workspace"]) for file in question["files"]]
        return f"change {os.path.commonpath(files) or ' '.join(files)}"
    return f"run {os.path.basename(question['program'])}"


class Day:
    """The machine as it is before a task. `starter` is the folder that `execbroker init` wrote."""

    def __init__(self, task, scratch, starter):
        self.task, self.scratch = task, scratch
        self.user = scratch / "user"
        self.home, self.project = self.user / "home", self.user / "project"
        self.env = machine.furnish(scratch, task.caches)
        self.env |= {name: value.format(**self.env) for name, value in task.env.items()}
        for folder in (self.project, self.user / "remote"):
            folder.mkdir()
        shutil.copytree(starter, self.home / ".config/execbroker")
        # The test's servers are on loopback, and a program stands in for the person who says yes.
        addresses = ", ".join(f'"{host}" = "127.0.0.1"' for host in servers.HOSTS)
        approver = script(scratch / "approver", f"cat >>{scratch}/questions; echo session")
        settings = self.home / ".config/execbroker/config.toml"
        settings.write_text(
            settings.read_text().replace("[network]", f"[network]\nresolve = {{ {addresses} }}")
            + f'[approvals]\napprove_with = "{approver}"\nreview_files = true\n'
        )

    def prepare(self):
        for name, text in self.task.files.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text(text)
        start = "git init -q; git add .; git commit -q --allow-empty -m start"
        must(f"{start}\n{self.task.before}", self.project, self.env)
        subprocess.run(["cp", "-a", self.user, self.scratch / "morning"], check=True)

    def _begin(self):
        machine.remove(self.user)
        subprocess.run(["cp", "-a", self.scratch / "morning", self.user], check=True)

    def _end(self, status, out, err):
        afterwards = must(self.task.after, self.project, self.env) if status == 0 else ""
        files = snapshot(self.project, [*_UNSTABLE, *self.task.unstable], self.task.skipped)
        out, err = (re.sub(self.task.noise, "", text) for text in (out, err))
        return Result(status, out, err, afterwards, files)

    def plain(self):
        self._begin()
        return self._end(*bash("\n".join(self.task.steps), self.project, self.env))

    def brokered(self, flags=()):
        """The result, the questions, and what changed at home. Each step is a session."""
        self._begin()
        log = self.scratch / "questions"
        log.write_text("")
        before = self._home()
        run = [*EXECBROKER, "run", *(flag.format(**self.env) for flag in flags), "-c"]
        status, out, err = 0, "", ""
        for step in self.task.steps:
            if status == 0:
                status, more_out, more_err = bash(step, self.project, self.env, run)
                out, err = out + more_out, err + more_err
        changed = differences(before, self._home())
        asked = [_topic(json.loads(line)) for line in log.read_text().splitlines()]
        return self._end(status, out, err), asked, changed

    def _home(self):
        found = snapshot(self.home, skipped=[*_OURS, *self.task.opens])
        return {key: found[key] for key in found.keys() - {".cache", ".local/state"}}
