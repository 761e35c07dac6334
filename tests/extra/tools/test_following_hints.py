"""Each kind of hint is taken from a real failure and followed once. The command must then work."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from execbroker import EscalateServer
from support import execbroker, script
from support.hints import User, offered, paste, string
from support.network import certificate, http_server, isolated
from support.opened import response, site, trusted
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
    ("flag", 'touch a; mv a "$D/"', "--write"),
    ("flag", "echo x >>~/.tool_history", "run touch"),
    ("flag", 'mkdir -p "$D new/a" && touch "$D new/a/b"', "run mkdir"),
    ("file", 'echo x >"$D.txt"', "run touch"),
]


@pytest.mark.parametrize(("way", "command", "hint"), PATHS)
def test_paths(user, other, outside, way, command, hint):
    user.way, user.prefix = way, f"D={shlex.quote(str(other))}; "
    if way == "file with the key":
        user.set("[paths]", f"read = [{string(outside)}]\nwrite = [{string(outside)}]")
    user.succeeds_by_following(command, hint)


@pytest.mark.parametrize("name", [ODD, "a`touch pwned`$(touch pwned)';touch pwned;'\n\udcff"])
def test_paths_in_a_live_session(home, workspace, scratch, name):
    script(home / name / "sub/file", "text")
    env = {"D": str(home / name)}
    commands = [READ[0], WRITE[0], 'mkdir -p "$D new/a"', 'echo x >"$D.txt"']
    with EscalateServer(workspace=workspace).start_blocking_session() as session:
        for command in commands:
            paste(offered(session.exec(command, env=env).hint), scratch)
            assert session.exec(command, env=env).exit_code == 0
    assert not (scratch / "pwned").exists()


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


def test_a_plain_mkdir(user):
    command = "mkdir ~/new && touch ~/new/a"
    then = command.replace("mkdir", "mkdir -p")
    assert "add -p" not in user.run(then).stderr
    user.succeeds_by_following(command, "add -p to this mkdir", then)


def test_a_name_that_changes_is_not_advised(user, home):
    (home / "notes").write_text("a")
    user.flags += ["--read", home / "notes"]
    assert user.run("sed -i s/a/b/ ~/notes").stderr.endswith("yourself, outside the sandbox\n")


def test_a_program_that_looks_before_it_writes(user, other):
    code = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('create table t(a)')"
    command = shlex.join(["python3", "-c", code, f"{other}/db"])
    for flag in ("--read", "--write"):
        line = user.run(command).stderr.splitlines()[-1]
        assert flag in line and user.follow(line)
    assert user.run(command).returncode == 0


def test_a_link_in_the_workspace(user, other, workspace):
    (workspace / "lib").symlink_to(other)
    user.succeeds_by_following("test -e ./l?b/sub/file", "refers to")


def test_a_settings_copy_is_not_called_closed(user, home):
    (home / ".gitconfig").write_text("[http]\nextraHeader = Authorization: Bearer dummy-t0ken\n")
    command = "grep -q dummy-t0ken ~/.gitconfig"
    assert "may not" not in user.run(command).stderr
    user.succeeds_by_following(command, "without its secrets")


def test_no_flag_is_advised_for_a_settings_copy(user, home):
    (home / ".npmrc").write_text("fund=false\n")
    assert user.run("tee -a ~/.npmrc").stderr.endswith("yourself, outside the sandbox\n")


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


@pytest.mark.parametrize(
    ("command", "hint", "then"),
    [
        ("read x <~/.aws/credentials", "read it with cat", "x=$(cat ~/.aws/credentials)"),
        ("echo x >~/.aws/config", "write it with tee", "echo x | tee ~/.aws/config"),
    ],
)
def test_a_redirection_of_the_shell(user, home, command, hint, then):
    script(home / ".aws/credentials", "dummy")
    user.succeeds_by_following(command, hint, then)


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
        user.succeeds_by_following(f"curl -fsS http://localhost:{server.port}/", "--allow-host")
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


def test_a_write_under_the_shell_gate(user, outside):
    user.flags += ["--gate", "shell"]
    assert "--write DIR" in user.run(f"touch {outside}/new").stderr
    user.flags += ["--write", outside]
    assert user.run(f"touch {outside}/new").returncode == 0


@isolated
def test_landlock(user):
    user.flags += ["--sandbox", "landlock"]
    user.succeeds_by_following("mktemp -p /tmp", "use $TMPDIR", then="mktemp -p $TMPDIR")
    with http_server() as server:
        command = f"curl -fsSv http://127.0.0.1:{server.port}/"
        said = user.run(command).stderr
        assert user.follow(said.replace("PROGRAM", "curl")), said
        assert user.run(command).returncode == 0


def test_a_file_in_the_machines_tmp(user, tmp_path, workspace):
    file = script(tmp_path / "notes", "")
    line = user.run(f"cat {file}").stderr.splitlines()[-1]
    assert "put it in the workspace" in line
    shutil.copy(file, workspace)
    assert user.run("cat notes").returncode == 0


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("f=$(mktemp -p {}); wc $f", "use the workspace or $TMPDIR"),
        ("cd $(mktemp -dp {}); wc /dev/null", "run this from the workspace or $TMPDIR"),
    ],
)
def test_an_escalation_from_the_sessions_tmp(user, command, hint):
    user.add_rule('rule("wc", action="escalate")')
    user.succeeds_by_following(command.format("/tmp"), hint, then=command.format("$TMPDIR"))


def test_a_variable_for_an_escalated_command(user):
    user.add_rule('rule("printenv", action="escalate")')
    command = "MY_MODE=1 printenv MY_MODE"
    failed = user.run(command)
    assert failed.returncode and "MY_MODE" in failed.stderr and "env=[" in failed.stderr
    user.rules.write_text(
        user.rules.read_text().replace('"escalate")', '"escalate", env=["MY_MODE"])')
    )
    assert user.run(command).stdout == "1\n"


def test_a_start_without_gits_settings(user, other, workspace):
    git(repository(workspace), "config", "core.excludesFile", other / "sub/file")
    user.succeeds_by_following("git check-ignore text", "would go without its settings")


def test_a_flag_for_a_hidden_path(user, home):
    file = script(home / ".aws/credentials", "dummy")
    refused = execbroker("run", "--read", file.parent, "-c", "true", cwd=user.workspace)
    assert b"grant(read=" in refused.stderr
    user.add_rule(f'rule("cat", action="escalate", grant=grant(read=[{string(file.parent)}]))')
    assert user.run(f"cat {file}").returncode == 0


def test_the_home_folder_as_the_workspace(user, home, workspace):
    user.workspace = home
    assert "name it with --workspace" in user.run("true").stderr
    user.flags += ["--workspace", workspace]
    assert user.run("true").returncode == 0


def test_a_projects_rules_that_have_changed(user, workspace):
    def trust():
        assert b"pass --yes" in execbroker("trust", cwd=workspace).stderr
        assert execbroker("trust", "--yes", cwd=workspace).returncode == 0

    rules = script(workspace / ".execbroker/rules/a.rules", "# nothing yet", shebang=None)
    trust()
    rules.write_text('rule("wc", action="escalate")\n')
    failed = user.run(command := f"wc {string(script(workspace.parent / 'closed', ''))}")
    assert failed.returncode and "`execbroker trust`" in failed.stderr
    trust()
    assert user.run(command).returncode == 0


@isolated
def test_certificates(user, scratch, workspace):
    user.add_rule(opening := 'host("a.example", methods=["GET"])')
    user.set("[network]", 'resolve = { "a.example" = "127.0.0.1" }')
    with site(made := certificate(scratch, "a.example")):
        assert "name its file in SSL_CERT_FILE" in user.run("curl -f https://a.example").stderr
        os.environ["SSL_CERT_FILE"] = str(made.path)
        assert user.run("curl -f https://a.example").returncode == 0

        shutil.copy(made.path, workspace / "pinned")
        command = "curl -f --cacert pinned --capath /nonexistent https://a.example"
        line = user.run(command).stderr.splitlines()[-1]
        assert "remove that and name it only in" in line
        user.rules.write_text(user.rules.read_text().replace(opening, ""))
        assert user.follow(line)
        assert user.run(command).returncode == 0


@isolated
def test_a_login_for_git(user, scratch, home):
    def answer(got, sock):
        if got.headers.get("authorization") == "Basic bWU6ZHVtbXk=":  # me:dummy
            return response(b"")
        return response(b"", 401, WWW_Authenticate="Basic")

    user.approves = True
    user.set("[network]", 'resolve = { "a.example" = "127.0.0.1" }')
    (home / ".gitconfig").write_text('[credential]\nhelper = "!f() { echo password=dummy; }; f"\n')
    with site(trusted(scratch), answer):
        failed = user.run(command := "git ls-remote https://a.example/app.git")
        advised = re.search("run this outside: (.*)", failed.stderr)
        assert failed.returncode and advised, failed.stderr
        subprocess.run(advised[1].replace("NAME", "me").split(), check=True)
        done = user.run(command)
        assert done.returncode == 0, done.stderr


def test_a_flag_that_leads_through_a_link(user, other, workspace):
    (workspace / "lib").symlink_to(other)
    user.flags = ["--read", "lib"]
    assert "name the real path" in user.run("cat lib/sub/file").stderr
    user.flags = ["--read", other]
    assert user.run("cat lib/sub/file").returncode == 0


def test_a_second_default_for_hosts(user):
    user.add_rule('default_host(action="deny")')
    advised = re.search(r"write (starter\(.*\))", user.run("true").stderr)
    user.rules.write_text(re.sub(r"(?m)^starter\(\)", advised[1], user.rules.read_text()))
    assert user.run("true").returncode == 0


def test_a_protected_path_under_landlock(user, workspace):
    script(workspace / "deploy/run", "")
    user.flags += ["--sandbox", "landlock"]
    user.set("[paths]", line := 'protect = ["deploy"]')
    assert "take it out of paths.protect" in user.run("true").stderr
    user.settings.write_text(user.settings.read_text().replace(line, ""))
    assert user.run("true").returncode == 0


@isolated
def test_a_token_in_a_folder_that_is_open(user, scratch, outside):
    file = script(outside / "keys/token", "dummy-t0ken-of-some-length", shebang=None)
    user.add_rule(f'credential("TOKEN", hosts=["a.example"], file={string(file)})')
    user.add_rule('host("a.example")')
    user.set("[network]", 'resolve = { "a.example" = "127.0.0.1" }')
    command = 'curl -f -H "Authorization: Bearer $TOKEN" https://a.example'
    with site(trusted(scratch)) as server:
        assert "list its folder in paths.hide" in user.run(command).stderr
        user.set("[paths]", f"hide = [{string(file.parent)}]")
        assert user.run(command).returncode == 0
    assert server.got[-1].headers["authorization"] == "Bearer dummy-t0ken-of-some-length"
