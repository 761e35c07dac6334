"""A user who has run `execbroker init`, and does to the letter what a hint says."""

import json
import re
import shlex
import subprocess

from execbroker.cli.init import initialize
from support import EXECBROKER, SLOWDOWN, execbroker, script

_WORD = r"""(?:'[^']*'|"'"|[^\s,;'"])+"""
_STRING = r'"(?:[^"\\]|\\.)*"'
_LIST = rf"\[{_STRING}(?:, {_STRING})*\]"
_CALL = rf"(?:rule|host|git_push)\((?:{_STRING}|[^\"()]|\((?:{_STRING}|[^\"()])*\))*\)"


class User:
    """With `way="flag"` it takes a hint's flag, and with "file" its setting. It says yes to the
    questions of the rules that it has added, and with `approves` to every question."""

    def __init__(self, scratch, home, workspace, way="flag"):
        initialize(ask_tools=False, say=lambda line: None)
        self.settings = home / ".config/execbroker/config.toml"
        (self.rules,) = (home / ".config/execbroker/rules").iterdir()
        self.workspace, self.way = workspace, way
        self.flags, self.prefix, self.approves = [], "", False
        self.launcher = []  # a command that starts execbroker, such as `unshare`
        self._yes = script(scratch / "approver/yes", "echo once")

    def run(self, command):
        answers = ["--approve-with", self._yes] if self.approves else ["--approval-timeout", "0.1"]
        arguments = ["run", *answers, *self.flags, "-c", self.prefix + command]
        if self.launcher:
            argv = [*self.launcher, *EXECBROKER, *arguments]
            options = {"stdin": subprocess.DEVNULL, "timeout": 100 * SLOWDOWN}
            done = subprocess.run(argv, cwd=self.workspace, capture_output=True, **options)
        else:
            done = execbroker(*arguments, cwd=self.workspace)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        return done

    def succeeds_by_following(self, command, hint, then=None):
        """The command fails, and says `hint`. After one round of following, it works.

        `then` is the command as the hint has the user rewrite it.
        """
        failed = self.run(command)
        assert failed.returncode, failed
        lines = re.findall("(?m)^(?:execbroker|Execution denied): .*", failed.stderr)
        assert any(hint in line for line in lines), failed.stderr
        assert [line for line in lines if self.follow(line)] or then, failed.stderr
        done = self.run(then or command)
        assert done.returncode == 0, f"{failed.stderr}\nand then:\n{done.stderr}"
        return done

    def follow(self, line):
        """Returns whether the line has a remedy."""
        if found := re.search(rf"run ((?:mkdir|touch) {_WORD}) yourself", line):
            subprocess.run(["bash", "-c", found[1]], check=True)
        flag = re.search(rf"(--(?:read|write|allow-host|expose) {_WORD})", line)
        if flag and (self.way == "flag" or "under [" not in line):
            self.flags += shlex.split(flag[1])
        elif found := re.search(rf"(\w+ = (?:{_LIST}|{_STRING}|\d+)) under (\[\w+\])", line):
            self.set(found[2], found[1])
        elif found := re.search(rf"add ({_STRING}) to (\w+) under \[", line):
            _edit(self.settings, rf"(?m)^{found[2]} = \[", lambda old: f"{old[0]}{found[1]}, ")
        elif found := re.search(r"take it out of (\w+) under \[", line):
            _edit(self.settings, rf"(?m)^{found[1]} = .*", lambda old: f"{found[1]} = []")
        elif found := re.search(rf"add (\w+={_LIST}) to the grant at (.*):(\d+)$", line):
            self._edit_rule(found[2], found[3], r"grant\(", f"{found[1]}, ")
        elif found := re.search(rf"add ({_STRING}) to (\w+=) in the grant at (.*):(\d+)$", line):
            self._edit_rule(found[3], found[4], rf"{found[2]}\[", f"{found[1]}, ")
        elif found := re.search(_CALL, line):
            self.add_rule(found[0])
            self.approves |= "ask=True" in found[0]
        elif found := re.search(r"\bset ([A-Z_]+=\S+)", line):
            self.prefix += f"export {found[1]}; "
        else:
            return False
        return True

    def set(self, table, line):
        text = self.settings.read_text()
        text += "" if f"\n{table}\n" in text else f"\n{table}\n"
        self.settings.write_text(text.replace(f"\n{table}\n", f"\n{table}\n{line}\n"))

    def add_rule(self, line):
        with self.rules.open("a") as file:
            print(line, file=file)

    def _edit_rule(self, name, number, after, added):
        assert self.rules.name == name.rpartition("/")[2]
        lines = self.rules.read_text().splitlines(keepends=True)
        lines[int(number) - 1] = re.sub(after, lambda old: old[0] + added, lines[int(number) - 1])
        self.rules.write_text("".join(lines))


def offered(hint):
    """The first command that a hint tells the user to run outside."""
    found = re.search("ask the user to run `([^`]*)` outside the sandbox", hint)
    assert found, hint
    return found[1]


def paste(command, cwd):
    """Run an offered command as a user would, in a shell."""
    defined = f'execbroker() {{ {shlex.join(EXECBROKER)} "$@"; }}; '
    done = subprocess.run(["bash", "-c", defined + command], cwd=cwd, capture_output=True)
    assert done.returncode == 0, done


def _edit(path, pattern, new):
    text, count = re.subn(pattern, new, path.read_text(), count=1)
    assert count, f"{path} has no {pattern}"
    path.write_text(text)


def string(path):
    """A path as a rule or a setting has it."""
    return json.dumps(str(path))
