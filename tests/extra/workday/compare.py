"""Running one task under plain bash and under execbroker, from the same start at the same path."""

import fnmatch
import hashlib
import json
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from support import EXECBROKER, script

from . import company, home, machine, servers, tokens

# Bytecode holds the time at which its source was installed, so only its name and mode are compared.
_UNSTABLE = ["*.pyc"]
_PNPM_TIME = re.compile(rb".*(prunedAt|lastValidatedTimestamp).*")
# No hard link leads from a cache to the project in a sandbox, so pixi copies, and records that.
_LINK_TYPE = re.compile(rb'"type": [13]\n')
_DURATION = re.compile(r"\b\d+(\.\d+)? ?(m?s|seconds?|secs)\b")
_MADE = re.compile(r"execbroker: a command made '(.*)', which only this workspace's .*\n")
_WITHHELD = re.compile(r"execbroker: sandboxed commands do not get .*\n")
_INSTALLED = re.compile(r"execbroker: only this workspace's sandboxed commands will see the .*\n")
_NOT_COMPARED = [".cache/execbroker", ".local/state/execbroker", "code/project", "code/remote"]


class Base(NamedTuple):
    """What all tasks start from: the folder that holds the home folder, the variables and a CA."""

    saved: home.Saved
    env: dict
    authority: company.Authority


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str
    afterwards: str
    uploads: list
    """The host, the method, the path and the account of each PUT, PATCH and DELETE."""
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
    if path.parent.name == "conda-meta":
        return _LINK_TYPE.sub(b"", path.read_bytes())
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


def topic(question):
    if push := question.get("push"):
        refs = ", ".join(f"{ref['change']} {ref['name']}" for ref in push["refs"])
        return f"push {push['repository']}: {refs}"
    if http := question.get("http"):
        url = urlsplit(http["url"])
        return f"{http['method']} {url.hostname}{url.path}"
    if "connection" in question:
        return f"host {question['connection']['host']}"
    if "files" in question:
        files = [os.path.relpath(file, question["workspace"]) for file in question["files"]]
        return f"change {os.path.commonpath(files) or ' '.join(files)}"
    return f"run {os.path.basename(question['program'])}"


class Day:
    """The machine as it is before a task."""

    def __init__(self, task, scratch, base, answer="echo session"):
        self.task, self.scratch, self.base = task, scratch, base
        self.received = []
        """The requests that the servers got in the latest run."""
        self.home = base.saved.top / "home"
        self.project, self.remote = self.home / "code/project", self.home / "code/remote"
        base.saved.restore()
        for folder in (self.project, self.remote):
            folder.mkdir()
        for name in home.CACHES if task.caches else ():
            (self.home / name).mkdir(parents=True)
        # The test's servers are on loopback, and a program stands in for the person who says yes.
        addresses = ", ".join(f'"{host}" = "127.0.0.1"' for host in servers.HOSTS)
        approver = script(scratch / "approver", f"cat >>{scratch}/questions; {answer}")
        settings = self.home / ".config/execbroker/config.toml"
        settings.write_text(
            settings.read_text().replace("[network]", f"[network]\nresolve = {{ {addresses} }}")
            + f'[approvals]\napprove_with = "{approver}"\nreview_files = true\n'
        )
        if task.rules:
            (settings.parent / "rules/own.rules").write_text(task.rules)

    def enter(self):
        """Move into the test's namespaces."""
        added = {path: self.base.saved.top / path[1:] for path in self.task.system_folders}
        for folder in added.values():
            folder.mkdir(parents=True)
        bundle = self.base.authority.bundle if self.task.company_trusted else None
        machine.enter(self.scratch, self.home, bundle, added)

    @contextmanager
    def serving(self):
        with servers.serving(self.remote, self.base.authority) as self.received:
            yield

    def prepare(self):
        for name, text in self.task.files.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text(text)
        env = self.base.env
        if self.task.installs:
            must(home.with_installers(self.task.installs), self.home, env)
            env = home.terminal(self.home, self.project)
        if not self.task.company_trusted:
            env = {name: env[name] for name in env.keys() - company.VARIABLES.keys()}
        self.env = env | {name: value.format(**env) for name, value in self.task.env.items()}
        start = "git init -q; git add .; git commit -q --allow-empty -m start"
        must(f"{start}\n{self.task.before}", self.project, self.env)
        self.morning = home.Saved(self.base.saved.top, self.scratch / "morning", self.base.saved)

    def _begin(self):
        # Both runs get new copies, since git notices inodes, and pnpm links its store to a project.
        self.morning.restore(anew=("home/code/project", "home/.local/share/pnpm"))
        self.received.clear()

    def _end(self, status, out, err):
        changing = [each for each in self.received if each.method in ("PUT", "PATCH", "DELETE")]
        uploads = sorted({(r.host, r.method, r.path, r.account) for r in changing if r.account})
        afterwards = must(self.task.after, self.project, self.env) if status == 0 else ""
        files = snapshot(self.project, [*_UNSTABLE, *self.task.unstable], self.task.skipped)
        out, err = (re.sub(self.task.noise, "", text) for text in (out, err))
        return Result(status, out, err, afterwards, uploads, files)

    def plain(self):
        self._begin()
        return self._end(*bash("\n".join(self.task.steps), self.project, self.env))

    def brokered(self, flags=()):
        """The result, the questions, and what changed at home. Each step is a session."""
        self._begin()
        log = self.scratch / "questions"
        log.write_text("")
        run = [*EXECBROKER, "run", *(flag.format(**self.env) for flag in flags), "-c"]
        status, out, err, said = 0, "", "", ""
        for step in self.task.steps:
            if status == 0:
                status, more_out, more_err = bash(step, self.project, self.env, run)
                said += more_out + more_err
                if re.search(r"\b((un)?install|add|create|link)\b", step):
                    more_err = _INSTALLED.sub("", more_err)
                out, err = out + more_out, err + more_err
        # Beside installs at home, the user is told once of withheld variables, and of each folder
        # that a tool makes at home. Nothing else may be said.
        err = _WITHHELD.sub("", err, count=1)
        self.made, err = _MADE.findall(err), _MADE.sub("", err)
        assert len(set(self.made)) == len(self.made), self.made
        changed = self._changes()
        self._assert_no_token_left(said + log.read_text())
        asked = [topic(json.loads(line)) for line in log.read_text().splitlines()]
        return self._end(status, out, err), asked, changed

    def _assert_no_token_left(self, said):
        """None is in the output, a question, the project, the log, or what a sandbox stored."""
        assert not tokens.within(said), said
        ours = [self.home / name for name in (".cache/execbroker", ".local/state/execbroker")]
        assert not (found := tokens.files_with_one(self.project, *ours)), found
        for request in self.received:
            own, head = tokens.BY_HOST.get(request.host), f"{request.target}\n{request.headers}"
            assert set(tokens.within(head)) <= {own}, f"{request.host} got another host's token"
            assert not tokens.within(request.body.decode("latin-1")), request[:3]

    def _changes(self):
        """What differs from the morning, outside the project and what the task opens."""
        before, now = self.morning.entries, home.listing(self.morning.top)
        tops = [os.path.normpath(f"home/{glob}") for glob in (*_NOT_COMPARED, *self.task.opens)]
        globs = ["home/.local/state", *tops, *(f"{top}/*" for top in tops)]
        changed = [
            key
            for key in before.keys() | now.keys()
            if before.get(key) != now.get(key) and not any(fnmatch.fnmatch(key, g) for g in globs)
        ]
        return "\n".join(sorted(changed)[:20])
