"""`execbroker check` on requests and pushes."""

import json
import subprocess

import pytest

from execbroker.cli.main import main

RULES = """default_host(ask=True)
registry("index.example")
host("index.example", methods=["DELETE"], action="deny", reason="Keep it.")
host(["api.example", "plain.example"])
credential("KEY", hosts=["api.example"], ask=True)
git_push("forge.example/acme/*", branches=["agent/*"])
login("git")
"""


@pytest.fixture
def check(outside, workspace, monkeypatch, capfd):
    (outside / "r").write_text(RULES)
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("KEY", "dummy-secret-value")

    def run(*words, status=0):
        assert main(["check", "--rules", str(outside / "r"), *words]) == status
        out, err = capfd.readouterr()
        return err if status else json.loads(out) if "--json" in words else out

    return run


def test_a_request(check):
    assert check("--request", "put https://me:secret@INDEX.example/app?token=secret") == (
        "verdict  allow\n"
        "ask      a person must approve first\n"
        "request  PUT https://index.example/app\n"
        "rule     none matches; the default is at r:1\n"
        'to allow host("index.example", methods=["PUT"], paths=["/app"])\n'
        "miss     r:2 (allow GET, HEAD) does not match: it is for another method\n"
        "miss     r:3 (deny DELETE) does not match: it is for another method\n"
    )
    found = check("--json", "--request", "DELETE https://index.example/a")
    assert (found["action"], found["reason"], found["matches"]) == ("deny", "Keep it.", ["r:3"])
    assert not check("--json", "--request", "https://index.example/@a%2Fb")["ask"]
    assert check("--json", "--request", "wss://index.example/")["ask"]
    assert "opened   no: only the connection" in check("--request", "PUT http://plain.example")
    spending = check("--request", "GET https://api.example/")
    assert "spends   KEY, if the client sends it; without it, the verdict is allow" in spending
    assert "requests r:3 (deny DELETE)" in check("--host", "index.example")


@pytest.mark.parametrize(
    "repository",
    ["forge.example/acme/app", "https://forge.example/acme/app.git/", "git@forge.example:acme/app"],
)
def test_a_push(check, repository):
    found = check("--json", "--push", f"{repository} HEAD:agent/a")
    assert (found["action"], found["ask"], found["rule"]) == ("allow", False, "r:6")
    out = check("--push", f"{repository} agent/a :agent/b")
    assert "update refs/heads/agent/a, delete refs/heads/agent/b\n" in out
    assert "does not match: it does not let a push delete refs/heads/agent/b\n" in out
    assert "reason   push only to agent/*, and delete nothing\n" in out


def test_the_workspaces_remotes_count(check, workspace):
    for words in (["init", "-q"], ["remote", "add", "origin", "https://git.example/team/app.git"]):
        subprocess.run(["git", *words], cwd=workspace, check=True)
    found = check("--json", "--request", "POST https://git.example/team/app.git/git-upload-pack")
    assert (found["action"], found["ask"], found["rule"]) == ("allow", False, "r:7")


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("--request", "", "takes a method and a URL"),
        ("--request", "PUT index.example/a", "takes a method and a URL"),
        ("--request", "GET https://a.example:0/", "is not a port"),
        ("--request", "POST https://a.example/a/git-receive-pack", "use --push"),
        ("--push", "forge.example/acme/app", "takes a repository and refs"),
        ("--push", "origin main", "takes a repository and refs"),
        ("--push", "forge.example/acme/app --force main", "is no ref"),
    ],
)
def test_bad_text_is_refused(check, flag, text, message):
    assert message in check(flag, text, status=125)
