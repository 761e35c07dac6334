"""Each kind of hint is taken from a real failure and followed once. The command must then work."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from support import script
from support.hints import User, string
from support.network import http_server, isolated
from support.opened import site, trusted
from support.repositories import git, repository
from support.ssh import forge

ODD = """it's a "folder" \\ é $x"""


@pytest.fixture
def user(scratch, home, workspace):
    return User(scratch, home, workspace)


@pytest.fixture
def other(home):
    """A closed folder with an awkward name, which is `$D` to commands."""
    script(home / ODD / "sub/file", "text")
    return home / ODD


READ, WRITE = ('cat "$D/sub/file"', "--read"), ('echo x >"$D/sub/new"', "--write")
PATHS = [
    *((way, *case) for way in ("flag", "file", "file with the key") for case in (READ, WRITE)),
    ("flag", 'rm -r "$D/sub"', "--write"),
    ("flag", 'mkdir -p "$D new/a" && touch "$D new/a/b"', "run mkdir"),
    ("file", 'echo x >"$D.txt"', "run touch"),
]


@pytest.mark.parametrize(("way", "command", "hint"), PATHS)
def test_paths(user, other, outside, way, command, hint):
    user.way, user.prefix = way, f"D={shlex.quote(str(other))}; "
    if way == "file with the key":
        user.set("[paths]", f"read = [{string(outside)}]\nwrite = [{string(outside)}]")
    user.succeeds_by_following(command, hint)


@pytest.mark.parametrize(("options", "is_open"), [(["--bare"], 0), (["--bare"], 1), ([], 0)])
def test_a_push_to_a_local_folder(user, other, workspace, options, is_open):
    git(other, "init", "-b", "theirs", *options)
    git(repository(workspace), "remote", "add", "origin", other)
    user.flags += ["--read", other] * is_open
    user.succeeds_by_following("git push origin HEAD:refs/heads/new", "--write")
    assert git(other, "rev-parse", "new").stdout == git(workspace, "rev-parse", "HEAD").stdout


def test_work_in_another_repository(user, other):
    user.flags += ["--read", repository(other)]
    each = f"git -C {shlex.quote(str(other))} -c user.name=a -c user.email=a@a.example"
    user.succeeds_by_following(f"{each} add . && {each} stash -q", "--write")


def test_a_name_that_changes_is_not_advised(user, home):
    (home / "notes").write_text("a")
    user.flags += ["--read", home / "notes"]
    assert user.run("sed -i s/a/b/ ~/notes").stderr.endswith("yourself, outside the sandbox\n")


def test_a_protected_path(user, workspace):
    script(workspace / "deploy/run", "")
    user.set("[paths]", 'protect = ["deploy/**"]')
    user.succeeds_by_following("echo x >deploy/run", "out of protect")


GRANTS = {
    "read": ("", "cat ~/.aws/credentials", "grant(read="),
    "write": ("", "echo x | tee ~/.aws/config", "grant(write="),
    "only the output names it": (
        "",
        "echo ~/.aws/credentials >f; sort --files0-from=<(tr '\\n' '\\0' <f)",
        '"sort"',
    ),
    "an empty grant": ("grant()", "cat ~/.aws/credentials", "add read="),
    "a grant that reads": ('grant(read=["~/.ssh"])', "cat ~/.aws/credentials", "to read="),
}


@pytest.mark.parametrize("case", GRANTS)
def test_grants(user, home, case):
    grant, command, hint = GRANTS[case]
    script(home / ".aws/credentials", "dummy")
    if grant:
        user.add_rule(f'rule("cat", action="escalate", grant={grant})')
    user.succeeds_by_following(command, hint)


def test_a_grant_of_the_starter(user, home, workspace):
    (home / ".aws").mkdir()
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", home / ".aws/key"], check=True)
    user.approves = True
    user.succeeds_by_following("echo a | ssh-keygen -Y sign -n git -f ~/.aws/key", "grant(read=")


def test_a_program_of_the_workspace_gets_a_grant(user, home, workspace):
    script(home / ".aws/credentials", "dummy")
    shutil.copy(shutil.which("cat"), workspace / "my tool")
    user.succeeds_by_following("'./my tool' ~/.aws/credentials", "grant(read=")


@isolated
def test_hosts(user):
    with http_server() as server:
        user.succeeds_by_following(f"curl -fsS http://localhost:{server.port}/", "host(")
    assert len(server.requests) == 1


@pytest.mark.parametrize("options", ["", "-d x"])
@isolated
def test_methods_and_paths(user, scratch, options):
    user.rules.write_text('starter(without=["default_host"])\n')
    user.add_rule('host("a.example", methods=["GET"], paths=["/open"])')
    user.set("[network]", 'resolve = { "a.example" = "127.0.0.1" }')
    with site(trusted(scratch)) as server:
        user.succeeds_by_following(f"curl -fsS {options} https://a.example/v1/it", "methods=")
    assert [each.target for each in server.got] == ["/v1/it"]


@isolated
def test_a_push_over_ssh(user, scratch, home, workspace):
    user.rules.write_text('starter(without=["default_host"])\n')
    user.set("[network]", 'resolve = { "forge.example" = "127.0.0.1" }')
    with forge(scratch, home, workspace) as remote:
        user.succeeds_by_following("git push origin main", "git_push(")
        assert remote.refs() == ["main"]


def test_a_variable_that_is_kept_out(user, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://me:dummy-pa55word@db.example/app")
    user.succeeds_by_following("[[ $DATABASE_URL = *pa55* ]]", "passthrough")


def test_a_limit(user):
    user.set("[limits]", "processes = 4")
    command = "for i in 1 2 3 4 5 6 7 8; do sleep $T & done; wait"
    table, key = re.search(r"\((\w+)\.(\w+)\)", user.run(f"T=60; {command}").stderr).groups()
    text = user.settings.read_text()
    assert f"[{table}]\n{key} = 4" in text
    user.settings.write_text(text.replace(f"{key} = 4", f"{key} = 40"))
    assert user.run(f"T=0.2; {command}").returncode == 0


def test_a_hook_in_a_closed_folder(user, other, workspace):
    hook = script(other / "pre-commit", "touch ran")
    (repository(workspace) / ".git/hooks").mkdir(exist_ok=True)
    os.symlink(hook, workspace / ".git/hooks/pre-commit")
    command = "git hook run pre-commit"
    if user.run(command).returncode:
        user.succeeds_by_following(command, "--read")
    assert (workspace / "ran").exists()


def test_the_shell_gate(user, home):
    (home / "other folder").mkdir()
    user.flags += ["--gate", "shell"]
    user.succeeds_by_following("touch ~/'other folder/new'", "--write")
