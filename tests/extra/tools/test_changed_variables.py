"""Real tools, whose variables change on the way into the sandbox or out of it."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from support import script
from support.hints import User
from support.network import http_server, isolated
from support.repositories import git, repository

SUITE = """
import os, unittest

class Tests(unittest.TestCase):
    @unittest.skipUnless(os.environ.get("DATABASE_URL"), "no database")
    def test_it(self):
        self.fail(os.environ["DATABASE_URL"])
"""


@pytest.fixture
def user(scratch, home, workspace):
    return User(scratch, home, workspace)


def test_settings_that_only_sound_secret_are_kept(user, monkeypatch):
    given = {"MAX_TOKENS": "4096", "AUTH_ENABLED": "true", "AUTH_MODE": "oidc"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    done = user.run(f"printenv {' '.join(given)}")
    assert (done.stdout.split(), done.stderr) == (list(given.values()), "")


def test_a_failing_suite_does_not_turn_green(user, workspace, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://me:dummy-pa55word@db.example/app")
    (workspace / "test_db.py").write_text(SUITE)
    done = user.run("/usr/bin/python3 -m unittest")
    assert done.returncode == 1 and "AssertionError: postgres://me@db.example/app" in done.stderr


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://me:dummy1@localhost:1,localhost:2/app?connect_timeout=5",
        "postgresql:///app?host=localhost&password=dummy1&port=2",
        r"host=localhost password='dummy1 \' x' port=2",
    ],
)
@isolated
def test_psql_goes_to_the_same_server(user, monkeypatch, address):
    monkeypatch.setenv("PG_DSN", address)
    done = user.run('echo "$PG_DSN"; psql -w "$PG_DSN"')
    assert "dummy1" not in done.stdout
    assert re.search(r'server at "localhost".*port 2 failed', done.stderr), done.stderr


def test_the_drop_in_shell_names_what_its_caller_loses(make_server, workspace):
    notices = []
    env = {**os.environ, "DATABASE_URL": "mysql://me:dummy1@db/app", "A_TOKEN": "dummy2"}
    with make_server(on_notice=notices.append).start_blocking_session() as session:
        command = [session.open_shell().path, "-c", "echo $DATABASE_URL$A_TOKEN"]
        first, second = (
            subprocess.run(command, cwd=workspace, env=env, capture_output=True, input=b"")
            for _ in "12"
        )
    assert first.stdout == second.stdout == b"mysql://me@db/app\n"
    assert first.stderr == second.stderr == b""
    assert sum("DATABASE_URL" in each and "A_TOKEN" in each for each in notices) == 1


@pytest.fixture
def aws(fetched, outside, home, monkeypatch):
    """Gives each profile an endpoint of its own on this port. Call it in a private network."""
    python = shlex.quote(sys.executable)
    script(outside / "aws", f'PYTHONPATH={fetched} exec {python} -B {fetched}/bin/aws "$@"')
    monkeypatch.setenv("PATH", f"{outside}:{os.environ['PATH']}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")

    def configure(port):
        keys = "aws_access_key_id=dummy\naws_secret_access_key=dummy\nregion=us-east-1"
        text = "".join(
            f"[profile {name}]\n{keys}\nendpoint_url=http://127.0.0.1:{port}/{name}\n"
            for name in ("default", "staging")
        )
        script(home / ".aws/config", text, None)

    return configure


LIST = "AWS_PROFILE=staging aws lambda list-functions"


@isolated
def test_aws_is_refused_until_the_hint_is_followed(user, aws):
    user.add_rule('rule("aws", action="escalate", children=["*"])')
    with http_server() as server:
        aws(server.port)
        refused = user.run(LIST)
        assert refused.returncode and not server.requests
        setting = re.search(r"set (env=\[.*\]) in the rule at", refused.stderr)[1]
        user.rules.write_text(user.rules.read_text().replace('"aws", ', f'"aws", {setting}, '))
        assert user.run(LIST).returncode == 0
    assert [path.split("/")[1] for _, path in server.requests] == ["staging"]


@isolated
def test_the_question_about_aws_shows_the_loss(user, aws, scratch):
    user.add_rule('rule("aws", action="escalate", ask=True, children=["*"])')
    approver = script(scratch / "approver/no", f"cat >{scratch}/asked; echo deny")
    user.approves, user.flags = True, ["--approve-with", approver]  # The last one counts.
    with http_server() as server:
        aws(server.port)
        assert user.run(LIST).returncode and not server.requests
    assert json.loads((scratch / "asked").read_text())["lost_env"] == ["AWS_PROFILE"]


def test_git_does_not_act_on_another_repository(user, workspace):
    repository(workspace), repository(workspace / "other")
    user.add_rule('rule("git", ["tag"], action="escalate")')
    assert "changes to GIT_DIR," in user.run("GIT_DIR=other/.git git tag one").stderr
    assert user.run("git tag two").returncode == 0
    assert git(workspace, "tag").stdout.split() == ["two"]


def test_what_git_and_make_set_for_a_script_refuses_nothing(user, workspace, outside):
    script(outside / "deploy", "echo deployed")
    script(repository(workspace) / ".git/hooks/pre-commit", "make -s")
    (workspace / "Makefile").write_text("all:\n\tdeploy\n")
    user.add_rule('rule("deploy", action="escalate")')
    done = user.run("git -c user.name=a -c user.email=a@a.example commit --allow-empty -m a")
    assert done.returncode == 0 and "deployed" in done.stderr, done.stderr
    assert "changes to STAGE," in user.run("make STAGE=test").stderr


def test_what_a_merge_and_a_rebase_set_refuses_nothing(user, workspace, outside):
    script(outside / "deploy", "echo $1 >>deployed")
    hooks = repository(workspace) / ".git/hooks"
    script(hooks / "post-merge", "deploy merge")
    script(hooks / "post-commit", "git ls-remote . HEAD >listed")
    user.add_rule('rule("deploy", action="escalate")')
    user.add_rule('rule("git", ["ls-remote"], action="escalate", children=["*"])')
    git(workspace, "config", "user.name", "a")
    git(workspace, "config", "user.email", "a@a.example")
    done = user.run(
        "git checkout -qb topic && git commit -q --allow-empty -m a && git checkout -q - &&"
        " git merge -q --no-ff -m b topic && git rebase -q -x 'deploy rebase' HEAD~"
    )
    assert (workspace / "deployed").read_text() == "merge\nrebase\n", done.stderr
    assert "HEAD" in (workspace / "listed").read_text() and "denied" not in done.stderr


def test_what_bun_sets_refuses_nothing(user, workspace, outside, fetched):
    script(outside / "deploy", "echo deployed")
    (workspace / "package.json").write_text('{"scripts": {"go": "deploy"}}')
    user.add_rule('rule("deploy", action="escalate")')
    user.flags += ["--read", fetched]
    done = user.run(f"{fetched}/node_modules/.bin/bun run go")
    assert done.stdout == "deployed\n", done.stderr
