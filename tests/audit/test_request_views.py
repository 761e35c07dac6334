"""Requests and pushes in the views of a log."""

import json

import pytest
from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from execbroker.audit.views import ocsf
from execbroker.audit.views.recap import recap
from execbroker.cli.main import main
from support import records
from support.logs import Story
from support.traffic import http, over_ssh, push


@pytest.fixture
def story():
    story = Story()
    npm = story.run("npm", "ci")
    connect = story.open(npm, "index.example")
    for n in range(1000):
        story.request(npm, http("GET", f"/p{n}", "index.example", login=["NPM"]), connect=connect)
    story.note("exit", exec=npm, status=0, duration=1)
    curl = story.run("curl")
    connect = story.open(curl, "paste.example")
    story.request(curl, http("PUT", "/\x1b[2J", "paste.example"), "deny", connect)
    story.request(curl, http("PATCH", "/notes"), connect=story.open(curl, "api.example"))
    git = story.run("git", "push")
    story.request(git, push("agent/fix"), connect=story.open(git, "forge.example"))
    pushed = {
        "repository": "forge.example/acme/app",
        "refs": [{"name": "refs/heads/old", "change": "delete"}],
    }
    story.note("question", question="q", pid=7, push=pushed)
    story.request(git, over_ssh("-old"), approval="approved", decided_by="person")
    return story


@pytest.fixture
def audit(capfd):
    def run(*words):
        assert main(["audit", *map(str, words)]) == 0
        return capfd.readouterr().out

    return run


@pytest.mark.parametrize("view", ["show", "tree"])
def test_downloads_are_folded_and_all_else_is_shown(story, audit, view):
    story.end()
    text = audit(view)
    assert text.count("GET https://index.example/") == 6 and "\x1b" not in text
    assert "/p999, and 994 more reads" in text and "with NPM" in text and "opened" in text
    assert "PUT https://paste.example/\\e[2J" in text
    assert "push agent/fix to forge.example/acme/app" in text
    assert "push to forge.example/acme/app (delete branch old)" in text
    assert audit(view, "--every-read").count("GET https://index.example/") == 1000
    chosen = audit(view, "--host", "forge.example:22")
    assert "git push" in chosen and "delete branch old" in chosen and "https" not in chosen
    denied = audit(view, "--verdict", "deny")
    assert "PUT" in denied and "GET" not in denied


def test_the_list_the_recap_and_the_report(story, audit, outside):
    log = story.end()
    listed = json.loads(audit("list", "--json"))
    assert (listed["requests"], listed["pushes"], listed["flags"]) == (1004, 2, ["refused-request"])
    assert len(audit("show", "--json", "--host", "index.example").splitlines()) == 1001
    assert list(recap(records(log)))[2:] == [
        "reached: index.example:443, api.example:443, forge.example:443, forge.example:22",
        "pushed: agent/fix to forge.example/acme/app, "
        "to forge.example/acme/app (delete branch old)",
        "sent: PATCH https://api.example/notes",
        "refused requests: PUT https://paste.example/\\e[2J",
    ]
    audit("report", "-o", outside / "page.html")
    page = (outside / "page.html").read_text()
    assert "and 994 more reads" in page and "delete refs/heads/old" in page


def test_events_are_valid_ocsf(story, audit):
    story.end()
    published = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=ocsf.SCHEMA_VERSION))
    events = [json.loads(line) for line in audit("export").splitlines()]
    *_, read, put, patch, pushed, ssh = (e for e in events if e["class_uid"] in (4002, 4007))
    for name, own in [("http_activity", [read, put, patch, pushed]), ("ssh_activity", [ssh])]:
        schema = Draft202012Validator(
            published.get_class_schema(name, ["host", "security_control"])
        )
        for event in own:
            schema.validate(event)
    assert (read["type_uid"], read["unmapped"]["credential"]) == (400203, "NPM")
    assert read["http_request"]["url"]["url_string"] == "https://index.example/p999"
    assert read["actor"]["process"]["name"] == "npm"
    assert (put["action"], put["http_response"]["code"]) == ("Denied", 403)
    assert (patch["activity_id"], patch["activity_name"]) == (99, "Patch")
    assert (pushed["severity"], ssh["disposition"]) == ("Low", "Approved")


@pytest.mark.parametrize(
    "value",
    [None, 7, "x", [1], {"refs": [1]}, {"refs": [{"name": 1, "change": []}], "repository": 1}],
)
def test_forged_fields_of_any_type_are_still_shown(audit, outside, value):
    story = Story()
    names = ("exec", "connect", "scheme", "host", "port", "method", "path", "push", "credentials")
    for event in ("request", "question"):
        story.note(event, reads=True, _more=value, http=value, **dict.fromkeys(names, value))
    log = story.end()
    assert "network" in audit("show") and "network" in audit("tree")
    audit("report", "-o", outside / "page.html")
    assert list(recap(records(log)))
