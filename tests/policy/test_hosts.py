"""Host names, the rules about them, and their settings and flags. Nothing is dialled."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execbroker import (
    BrokerError,
    Connection,
    EscalateServer,
    ExecRequest,
    Grant,
    Policy,
    RulesError,
    Settings,
    SettingsError,
    Verdict,
)
from execbroker.base.hostnames import canonical, host_and_port, join_port
from execbroker.policy.hosts.rules import canonical_entry
from execbroker.policy.source import PolicySource
from support import execbroker

RULES = """\
host(["index.example", "Bücher.example."])
host("*.corp.example", port=[22, 443])
host("a.corp.example", port=443, action="deny")
host("b.corp.example", ask=True)
host("paste.corp.example", action="deny", reason="Keep the code here.")
host("localhost", port=5432)
host(["192.0.2.0/24", "2001:db8::/32"], port=6379)
host("packages.example", program=["npm", "pnpm"])
host("index.example", program="wget", action="deny")
rule("deploy", action="escalate", grant=grant(hosts=["API.example:8443", "paste.corp.example"]))
"""


def source(text=RULES, **options):
    return PolicySource(Policy.parse(text, "r"), **options)


def program(name, argv0=None, **more):
    return ExecRequest(program=f"/usr/bin/{name}", argv=(argv0 or name,), cwd="/", **more)


CURL = program("curl")


def judge(policy, target, request=CURL, grant=None):
    return policy.judge_host(Connection(*host_and_port(target), request), grant)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("INDEX.Example.", "index.example"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("faß.example", "xn--fa-hia.example"),
        ("\uff41\u3002example\u3002", "a.example"),
        ("_srv.bücher.example", "_srv.xn--bcher-kva.example"),
        ("[2001:DB8:0::1]", "2001:db8::1"),
        ("::ffff:7f00:1", "127.0.0.1"),
        ("\uff11\uff12\uff17.0.0.1", "127.0.0.1"),
    ],
)
def test_a_host_has_one_spelling(text, name):
    assert canonical(text) == name


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "a..example", "a.example..", " a.example", "a.example\n", "a.example/x"),
        *("evil.example\0.corp.example", "::1%x.corp.example", "fe80::1%eth0", "a@b.example"),
        *("127.1", "2130706433", "0x7f000001", "0177.0.0.1", "1.2.3.256", "[a.example]"),
        *("a\uff0fb.example", "\udcff.example", "a" * 64 + ".example", "a." * 127 + "example"),
    ],
)
def test_a_doubtful_host_is_refused(text):
    with pytest.raises(ValueError, match="is not a host name or an address"):
        canonical(text)


PIECES = st.sampled_from([*"aA.:[]*/%-_01ßü\0\u3002 ", "::", "0x", "ffff", "1.2.3.4", "*.a.b"])


@given(st.lists(PIECES, max_size=8).map("".join) | st.text(max_size=12))
def test_any_text_is_refused_or_has_a_spelling_that_stays(text):
    for parse in (canonical, canonical_entry, lambda text: join_port(*host_and_port(text))):
        found = None
        with suppress(ValueError):
            found = parse(text)
        assert found is None or (found.isascii() and found.isprintable() and parse(found) == found)


@pytest.mark.parametrize(
    ("target", "action", "line"),
    [
        ("index.example:80", "allow", 1),
        ("INDEX.example.:443", "allow", 1),
        ("index.example:22", "deny", None),
        ("www.index.example:443", "deny", None),
        ("xn--bcher-kva.example:443", "allow", 1),
        ("x.y.corp.example:22", "allow", 2),
        ("corp.example:443", "deny", None),
        ("evilcorp.example:443", "deny", None),
        ("x.corp.example.evil.example:443", "deny", None),
        ("a.corp.example:443", "deny", 3),
        ("a.corp.example:22", "allow", 2),
        ("b.corp.example:443", "ask", 4),
        ("paste.corp.example:22", "deny", 5),
        ("localhost:5432", "allow", 6),
        ("[::1]:5432", "allow", 6),
        ("127.0.0.2:5432", "deny", None),
        ("localhost:80", "deny", None),
        ("[::ffff:192.0.2.7]:6379", "allow", 7),
        ("[2001:db8::5]:6379", "allow", 7),
        ("192.0.3.7:6379", "deny", None),
        ("api.example:8443", "deny", None),
    ],
)
def test_verdicts_in_either_order_of_the_rules(target, action, line):
    verdict = judge(source(), target)
    assert (verdict.action, verdict.rule) == (action, line and f"r:{line}")
    assert judge(source("\n".join(reversed(RULES.splitlines()))), target).action == action
    if line is None:
        assert judge(source(RULES + verdict.remedy), target).action == "allow"


@pytest.mark.parametrize(
    "policy",
    [
        source(""),
        source("host([])"),
        source("default(ask=True)\nrule('curl', ask=True)"),
        source('network_rule("a.example", "https", "allow")'),
        source('network_rule("a.example", "https", "prompt")'),
        PolicySource(lambda request: Verdict.run()),
    ],
)
def test_with_no_new_rule_nothing_is_reachable_or_asked_about(policy):
    assert judge(policy, "a.example:443").action == "deny"
    assert not policy.gives_hosts and not policy.ports("a.example", None)


def test_a_grant_adds_hosts_and_lifts_no_denial():
    policy = source()
    (grant,) = policy.grants
    assert grant.hosts == ("api.example:8443", "paste.corp.example")
    verdict = judge(policy, "api.example:8443", grant=grant)
    assert (verdict.action, verdict.granted) == ("allow", True)
    assert judge(policy, "api.example:443", grant=grant).action == "deny"
    assert judge(policy, "index.example:443", grant=grant).action == "allow"
    assert judge(policy, "paste.corp.example:443", grant=grant).action == "deny"
    assert (Grant(hosts="b") | Grant(hosts=["a"])).hosts == ("a", "b")


def test_program_allows_narrowly_and_denies_widely():
    npm = program("npm", shebang=("/usr/bin/env", "node"), interpreter="/usr/bin/env")
    policy, node = source(), program("node", parent=npm)
    script = program("node", parent=program("sh", parent=node))
    allowed = [node, program("pnpm")]
    for request in [*allowed, script, CURL, program("curl", "npm"), None]:
        verdict = judge(policy, "packages.example:443", request)
        assert (verdict.action == "allow") == any(request is each for each in allowed)
    for request in (program("wget"), program("busybox", "wget"), None):
        assert judge(policy, "index.example:443", request).rule == "r:9"
    asking = source('host("a.example", program="npm", ask=True)')
    assert judge(asking, "a.example:443", program("curl", "npm")).action == "deny"


def test_what_the_resolver_and_the_guard_are_told():
    policy = source()
    assert judge(policy, "index.example:443").exact
    assert not judge(policy, "x.corp.example:443").exact
    assert policy.ports("a.corp.example", None) == {22}
    assert policy.ports("packages.example", None)
    assert not policy.ports("paste.corp.example", policy.grants[0])
    assert not policy.ports("secret.denied.example", None)
    assert policy.names_address("127.0.0.1", 5432, None)
    assert policy.names_address("192.0.2.9", 6379, None)
    assert not policy.names_address("127.0.0.1", 443, None)
    denying = source('host("192.0.2.0/24")\nhost("192.0.2.9", action="deny")')
    assert not denying.names_address("192.0.2.9", 443, None)
    assert denying.denies_address("::ffff:192.0.2.9", 443) == "r:2"


def test_the_default_asks_about_the_rest_and_about_localhost():
    policy = source(RULES + "default_host(ask=True)")
    verdict = judge(policy, "new.example:22")
    assert (verdict.action, verdict.exact) == ("ask", False)
    assert judge(policy, "paste.corp.example:443").action == "deny"
    assert judge(policy, "localhost:22").action == "ask"
    assert judge(policy, "127.0.0.2:22").action == "deny"
    assert Policy.parse("default_host(ask=True)").asks


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('host("*.com")', "too wide"),
        ('host("*.co.uk")', "too wide"),
        ('host("0.0.0.0/0")', "too wide"),
        ('host("*")', "no pattern"),
        ('host("a*.corp.example")', "no pattern"),
        ('host(".corp.example")', r"write '\*.corp.example'"),
        ('host("https://a.example")', "is a URL"),
        ('host("a.example/simple")', "cannot have a path"),
        ('host("a.example:22")', r'host\("a.example", port=22\)'),
        ('host("a.example", "b.example")', "one list"),
        ('host("a.example, b.example")', "holds ','"),
        ('host("192.0.2.7/24")', "192.0.2.0/24"),
        ('host("localhost")', "needs a port"),
        ('host("126.0.0.0/7")', "needs a port"),
        ('host("::/64")', "needs a port"),
        ('host("127.0.0.0/8", ask=True)', "needs a port"),
        ('host("a.example", port=0)', "not a port"),
        ('host("a.example", port=True)', "not a port"),
        ('host("a.example", port=[])', "empty list"),
        ('host("a.example", ports=[1])', "did you mean 'port'"),
        ('host("a.example", action="block")', "did you mean 'deny'"),
        ('host("a.example", action="deny", ask=True)', "does not apply"),
        ('default_host("allow")', "cannot allow"),
        ("default_host(); default_host()", "one default_host"),
        ('grant(hosts=["*.com:443"])', "too wide"),
        ('grant(hosts=["localhost"])', "needs a port"),
    ],
)
def test_a_bad_rule_is_refused_at_load(text, cause):
    with pytest.raises(RulesError, match=f"r:1: .*{cause}"):
        source(text)


def test_a_name_of_the_users_own_still_shadows_the_builtin():
    assert Policy.parse('host = "ssh"\nrule(host, action="deny")')(program("ssh")).action == "deny"


def test_codex_rules_deny_always_and_allow_only_with_the_setting():
    text = """\
network_rule("A.example", "https", "allow")
network_rule("b.example", "https", "prompt")
network_rule("c.example:80", "http", "forbidden"); host("c.example")
network_rule("localhost", "http", "allow"); network_rule("[::1]:81", "http", "allow")
network_rule("a!b", "http", "allow")
"""
    targets = ["a.example:8443", "b.example:443", "c.example:443", "localhost:80", "localhost:81"]
    on, off = source(text, codex_rules=True), source(text)
    assert [judge(on, each).action for each in targets] == ["allow", "ask", "deny", "deny", "allow"]
    assert {judge(off, each).action for each in targets} == {"deny"}
    assert on.asks and not off.asks


def test_network_settings():
    settings = Settings.parse(
        '[network]\nexpose = [3000]\nresolve = { "API.example." = "::ffff:127.0.0.1" }\n'
        '[surface.cron]\nnetwork.proxy = "http://u:p@proxy.example:3128"'
    )
    network = settings.for_surface("cron").network
    assert (network.expose, network.resolve) == ((3000,), {"api.example": "127.0.0.1"})
    assert (settings.network.proxy, network.proxy) == (None, "http://u:p@proxy.example:3128")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("expose = 3000", "a list of ports"),
        ("expose = [70000]", "70000 is not a port or a range"),
        ('expose = ["3000-"]', "'3000-' is not a port or a range"),
        ('expose = ["3010-3000"]', "backwards: write 3000-3010"),
        ('expose = ["1-1024", 2000]', "2000 goes over the limit of 1024"),
        ('resolve = { api.example = "127.0.0.1" }', "both in quotes"),
        ('resolve = { "a.example" = "b.example" }', "then an address"),
        ('resolve = { "a.example" = "::1", "A.example" = "::2" }', "two addresses"),
        ('resolve = { "*.a.example" = "::1" }', "not a host name"),
        ('proxy = "socks4://proxy.example:1080"', "a proxy, such as"),
        ('codex_rules = "true"', "true or false"),
    ],
)
def test_a_bad_network_setting_is_refused(line, cause):
    with pytest.raises(SettingsError, match=f":2: network.*{cause}"):
        Settings.parse(f"[network]\n{line}")


@pytest.mark.parametrize(
    "options",
    [{"allow_hosts": "*.com"}, {"allow_hosts": [5]}, {"expose": [0]}, {"connect_policy": "yes"}],
)
def test_a_bad_argument_is_refused(options, workspace):
    with pytest.raises(BrokerError, match=r"too wide|takes strings|not a port|must be callable"):
        EscalateServer(workspace=workspace, **options)


def test_check_gives_the_verdict_on_a_connection(outside, workspace):
    (rules := outside / "r").write_text(RULES)

    def check(*words):
        return execbroker("check", "--rules", str(rules), *words, cwd=workspace, text=True)

    assert 'to allow host("new.example", port=22)' in check("--host", "NEW.example:22").stdout
    found = json.loads(check("--json", "--allow-host=new.example", "--host=new.example").stdout)
    assert (found["action"], found["port"], found["rule"]) == ("allow", 443, "--allow-host")
    assert "verdict  allow" in check("--host", "api.example:8443", "--", "deploy").stdout
    refused = check("--allow-host", "https://a.example", "--host", "a.example")
    assert refused.returncode == 125 and "is a URL" in refused.stderr
