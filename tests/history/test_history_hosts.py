"""Learning host rules from connections, and replaying connections against other rules."""

import json

import pytest

from execbroker import Grant
from execbroker.cli.main import main
from support.logs import Story

GRANT = Grant(hosts=["api.example:443"]).to_json()


@pytest.fixture
def log():
    story = Story()
    npm = story.run("npm", "install")
    story.connect(npm, "index.example")
    story.connect(None, "files.example")
    story.connect(npm, "localhost", 5432)
    story.connect(npm, "2001:db8::1", 22, approval="approved", decided_by="person")
    story.connect(npm, "paste.example", action="deny")
    story.connect(npm, "no.example", action="deny", approval="denied", decided_by="person")
    deploy = story.run("deploy", action="escalate", where="grant", grant=GRANT)
    story.connect(deploy, "api.example", grant=GRANT)
    story.connect(None, "api.example", grant=GRANT)
    return story


@pytest.fixture
def learn(capfd):
    return lambda: (main(["learn"]), *capfd.readouterr())


@pytest.fixture
def replay(capfd, outside):
    def changes(rules, *options):
        (outside / "new.rules").write_text(rules)
        status = main(["replay", "--rules", str(outside / "new.rules"), "--json", *options])
        found = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
        assert status == int(bool(found))
        after = ((each["host"], each["after"]) for each in found if "host" in each)
        return [f"{host} {'ask' if it['ask'] else it['action']}" for host, it in after]

    return changes


def test_learned_host_rules_load_and_change_nothing(log, learn, replay):
    log.end()
    status, rules, err = learn()
    assert (status, err) == (0, "")
    assert [line for line in rules.splitlines() if "host(" in line] == [
        'host(["files.example", "index.example"], port=443)',
        'host("localhost", port=5432)',
        'host("2001:db8::1", port=22, ask=True)',
        '# host("no.example")  # denied',
        '# host("paste.example")  # refused',
    ]
    assert 'grant(hosts=["api.example:443"])' in rules
    assert replay(rules) == []


def test_a_host_that_was_never_reached_is_not_proposed(log, learn):
    log.connect(None, "inner.example", failure="it resolves to a private address")
    log.end()
    assert '# host("inner.example")  # never reached' in learn()[1]


@pytest.mark.parametrize(("host", "port"), [("*.corp.example", 443), ('a")', 443), ("a.b", 0)])
def test_a_record_with_no_real_host_is_refused(log, learn, host, port):
    log.connect(None, host, port)
    log.end()
    status, rules, err = learn()
    assert (status, rules, "is not a connect record" in err) == (125, "", True)


def test_replay_judges_by_name_program_and_grant(log, learn, replay):
    log.end()
    rules = learn()[1]
    assert replay(rules + 'host("index.example", action="deny")') == ["index.example deny"]
    assert replay(rules + "default_host(ask=True)") == ["paste.example ask"]
    assert replay(rules + 'host("paste.example", program="pip")') == []
    assert replay(rules + 'host("paste.example", program="npm")') == ["paste.example allow"]
    assert replay(rules, "--allow-host", "no.example") == ["no.example allow"]
    assert replay(rules.replace("api.example", "other.example")) == ["api.example deny"] * 2
    assert replay(rules.replace('hosts=["api.example:443"]', "network=True")) == []


def test_replay_groups_connections_by_host(log, capfd, outside):
    log.end()
    (outside / "empty.rules").touch()
    assert main(["replay", "--rules", str(outside / "empty.rules")]) == 1
    assert "2 x connect api.example:443: allow -> deny (default)" in capfd.readouterr().out
