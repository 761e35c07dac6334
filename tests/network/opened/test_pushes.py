"""Real git against a forge that the broker has opened."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from execbroker import Answer
from support import hosts, records
from support.hosts import traced
from support.network import isolated
from support.opened import REAL, response, site, trusted

notices, serve = hosts.notices, hosts.serve

URL = "https://a.example/acme/app.git"
RULES = """
host("a.example")
credential("TOKEN", hosts=["a.example"], ask=True)
git_push("a.example/acme/*", branches=["agent/*"])
"""
GIT = "git -c user.name=A -c user.email=a@a.example -c init.defaultBranch=main"
PUSH = f'{GIT} -c http.extraHeader="Authorization: Bearer $TOKEN" push'


@contextmanager
def forge(folder, *options):
    """It wants the token for every request. Gives a function that lists its refs."""
    os.environ["TOKEN"] = REAL
    bare = folder / "acme/app.git"
    subprocess.run(["git", "init", "-q", "--bare", *options, bare], check=True)
    subprocess.run(["git", "-C", bare, "config", "receive.advertisePushOptions", "1"], check=True)

    def answer(got, sock):
        if got.headers.get("authorization") != f"Bearer {REAL}":
            return response(status=401)
        path, _, query = got.target.partition("?")
        variables = {
            "GIT_PROJECT_ROOT": str(folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "me",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": got.method,
            "CONTENT_TYPE": got.headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": got.headers.get("content-encoding", ""),
            "GIT_PROTOCOL": got.headers.get("git-protocol", ""),
        }
        said = subprocess.run(
            ["git", "http-backend"], input=got.body, capture_output=True, env=os.environ | variables
        )
        sock.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n" + said.stdout)
        sock.unwrap()  # Without TLS's last message, git takes the body to be cut short.

    def refs():
        command = ["git", "-C", bare, "for-each-ref", "--format=%(refname)"]
        return subprocess.check_output(command, text=True).split()

    with site(trusted(folder), answer):
        yield refs


@pytest.mark.heavy
@pytest.mark.parametrize("ids", ["sha1", "sha256"])
@traced
@isolated
async def test_one_rule_lets_an_agent_push_its_own_branches_and_nothing_else(
    serve, workspace, outside, logs, ids
):
    (workspace / "large").write_bytes(os.urandom(3 << 20))  # git sends a probe before this.
    script = f"""
    {GIT} init -q --object-format={ids} . && git add large && {GIT} commit -qm one && git tag v1
    {PUSH} {URL} main; echo $?
    {PUSH} -q {URL} main:agent/fix; echo $?
    for refs in "main:agent/other main" :agent/fix v1 "-o merge main:agent/merged"; do
        {PUSH} {URL} $refs; echo $?
    done
    """
    with forge(outside, f"--object-format={ids}") as refs:
        result = await serve(RULES).exec(script, timeout=100)
        assert result.stdout.split() == [b"1", b"0", b"1", b"1", b"1", b"1"], result.stderr
        assert refs() == ["refs/heads/agent/fix"]
    assert b"! [remote rejected] main -> main (execbroker: " in result.stderr
    pushes = [each for each in records(logs, "request") if each.get("push")]
    assert [each["action"] for each in pushes] == ["deny", "allow", *["deny"] * 4]


@pytest.mark.promise(
    "A push asks, with the refs that the wire names, before any of it is sent.",
    under="judges each request",
)
@traced
@isolated
async def test_another_push_is_one_question_about_what_really_leaves(serve, outside):
    questions = []

    def approver(question):
        questions.append(question)
        assert refs() == []
        return Answer("once")

    script = f"""
    {GIT} init -q . && {GIT} commit -qm one --allow-empty
    export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=remote.{URL}.push
    GIT_CONFIG_VALUE_0=+HEAD:refs/heads/release {PUSH} -q {URL}
    """
    with forge(outside) as refs:
        result = await serve(RULES, approver=approver).exec(script, timeout=100)
        assert refs() == ["refs/heads/release"], result.stderr
    (push,) = [question.push for question in questions]
    assert push.repository == "a.example/acme/app"
    assert [(ref.name, ref.change) for ref in push.refs] == [("refs/heads/release", "create")]
