"""Learning rules from requests and pushes, and replaying them against other rules."""

import json

import pytest

from execbroker.audit.fields import logins_fields
from execbroker.cli.main import main
from execbroker.traffic import Credential, Remote
from support.logs import Story
from support.traffic import http, over_ssh, push

ASKED = {"approval": "approved", "decided_by": "person"}


@pytest.fixture
def story():
    return Story()


@pytest.fixture
def learn(story, capfd):
    def rules():
        story.end()
        assert main(["learn"]) == 0
        text, warnings = capfd.readouterr()
        assert not warnings  # The rules change no logged verdict.
        return text.replace(",\n     ", ", ").splitlines()

    return rules


@pytest.fixture
def replay(story, capfd, outside):
    def changes(rules, *options):
        story.end()
        (outside / "new.rules").write_text(rules)
        main(["replay", "--rules", str(outside / "new.rules"), *options])
        text = capfd.readouterr().out
        return [json.loads(line) for line in text.splitlines()] if options else text

    return changes


def test_learned_rules_are_narrow_and_change_nothing(story, learn):
    by = story.run("job")
    for host in ("index.example", "api.example", "forge.example", "unused.example"):
        story.open(by, host)
    for n in range(30):
        story.request(by, http("GET", f"/@scope%2fp{n}", "index.example", login=["NPM"]))
        story.request(by, http("GET", f"/simple/p{n}/", "files.example"))
        story.request(by, http("PUT", f"/v1/blobs/{n}"))
    story.request(by, http("GET", "/v1/me"))
    story.request(by, http("POST", "/graphql", reads=True))
    story.request(by, http("GET", "/stream", reads=False), **ASKED)
    story.request(by, http("DELETE", "/v1/me"), "deny")
    story.request(
        by, http("GET", "/acme/lib.git/info/refs?service=git-upload-pack", "forge.example")
    )
    story.request(by, http("POST", "/acme/lib.git/git-upload-pack", "forge.example", reads=True))
    story.request(
        by, http("GET", "/acme/app.git/info/refs?service=git-receive-pack", "forge.example")
    )
    story.request(by, push("+agent/a", "agent/b"))
    story.request(by, push("main", "+tags/v1"), **ASKED)
    story.request(by, over_ssh("-old", repository="acme/site"), **ASKED)
    rules = learn()
    assert [line for line in rules if line.startswith(("host", "git_push"))] == [
        'host("api.example", port=443, methods=["GET", "HEAD"], paths=["/graphql", "/v1/me"])',
        'host("api.example", port=443, methods=["PUT"], paths=["/v1/blobs/*"])',
        'host("api.example", port=443, methods=["POST"], paths=["/stream"], ask=True)',
        'host("files.example", port=443, methods=["GET", "HEAD"], paths=["/simple/*"])',
        'host("forge.example", port=443, methods=["GET", "HEAD"], paths=["/acme/lib.git/*"])',
        'host("index.example", port=443, methods=["GET", "HEAD"])',
        'git_push("forge.example/acme/app", branches=["agent/a", "agent/b"])',
        'git_push("forge.example/acme/site", ask=True)',
    ]
    assert {"# NPM", "# refused: send DELETE https://api.example/v1/me"} <= set(rules)


def test_a_sandbox_cannot_write_a_wildcard_or_a_plain_rule(story, capfd):
    story.connect(None, "api.example")
    story.open(None, "api.example")
    for path in ("/*", "/a/../b", '/a")'):
        story.request(None, http("PUT", path))
    story.request(None, push("a", repository="acme/*"))
    failed = story.open(None, "inner.example")
    story.request(None, http("GET", "/", "inner.example"), connect=failed)
    story.note("disconnect", connect=failed, sent=0, received=0, duration=0, failure="private")
    story.end()
    assert main(["learn"]) == 0
    rules = capfd.readouterr().out.splitlines()
    assert not [line for line in rules if line.startswith(("host", "git_push"))]
    assert "# never reached: read from inner.example:443" in rules


def test_requests_and_pushes_are_judged_again(story, replay):
    by = story.run("job")
    story.open(by, "api.example")
    for sent in (http("GET", "/a"), http("PUT", "/a"), push("agent/a"), push("main")):
        story.request(by, sent)
    story.request(by, http("TRACE", "/"), "deny", decided_by="broker")
    rules = 'host("api.example", methods=["GET", "TRACE"])\n'
    rules += 'git_push("forge.example/acme/*", branches=["agent/*"])'
    put, pushed = replay(rules, "--json")
    assert (put["method"], put["path"], put["after"]["action"]) == ("PUT", "/a", "deny")
    assert pushed["after"]["ask"] and pushed["push"]["refs"][0]["name"] == "refs/heads/main"
    assert "push main to forge.example/acme/app" in replay(rules)


def test_the_sessions_logins_and_remotes_count(story, replay):
    found = [Credential("git", ["forge.example"], value="secret", ask=True)]
    story.note(
        "logins", **logins_fields(found, [Remote("https", "forge.example", 443, "/a/b.git")])
    )
    fetch = "/info/refs?service=git-upload-pack"
    story.request(None, http("GET", f"/a/b.git{fetch}", "forge.example", login=["git"]))
    story.request(None, http("GET", f"/c/d.git{fetch}", "forge.example", login=["git"]), **ASKED)
    assert replay('login("git")\nhost("forge.example")', "--json") == []
    assert len(replay('host("forge.example")', "--json")) == 1
    assert b"secret" not in story.log.path.read_bytes()


def test_an_old_connection_to_a_host_that_is_now_limited_is_a_change(story, replay):
    story.connect(None, "index.example")
    story.connect(None, "api.example")
    rules = 'host("index.example", methods=["GET"])\nhost("api.example")\n'
    rules += 'credential("KEY", hosts=["api.example"])'
    (change,) = replay(rules, "--json")
    assert (change["host"], change["after"]["action"]) == ("index.example", "open")
    assert "allow -> judge each request" in replay(rules)
