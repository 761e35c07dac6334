"""The verdicts of rules on requests and pushes, in one layer and in three."""

import itertools
import random
import re

import pytest
from msgspec.structs import replace

from execbroker import BrokerError, Connection, ExecRequest, Grant, Policy, Question, RulesError
from execbroker.policy.hosts.judge import HostVerdict
from execbroker.policy.layers.administrator import Administrator
from execbroker.policy.layers.layer import Layer
from execbroker.policy.layers.project import Project
from execbroker.policy.source import PolicySource
from execbroker.traffic import (
    USUAL_PORTS,
    Credential,
    ForgeLogin,
    HostRequest,
    Push,
    RefUpdate,
    Remote,
)

ASK, DENY = "default_host(ask=True)", 'default_host(action="deny")'
PLAIN = 'host("a.example")'
READS = 'host("a.example", methods=["GET", "HEAD"])'
LOGIN = 'credential("KEY", hosts=["a.example"], ask=True)'
AGENT = 'git_push("a.example/acme/*", branches=["agent/*"])'
ANY_BRANCH = 'git_push("a.example/acme/*")'
APP = "/acme/app.git"
REMOTES = [Remote("https", "a.example", 443, APP), Remote("ssh", "a.example", 22, APP)]


def rules(*lines, **options):
    return PolicySource(Policy.parse("\n".join(lines), "r"), **options)


def layers(admin="", user="", project="", trusted=False, tighten=False, **options):
    settings = {"user_rules": "tighten" if tighten else "full"}
    theirs = Project("/example/none")
    theirs.policy, theirs.is_trusted = Policy.parse(project, "p"), trusted
    others = [Administrator(Policy.parse(admin, "a"), settings), theirs]
    return PolicySource(Policy.parse(user, "r"), others=others, **options)


def sent(text, *, host="a.example", port=None, scheme="https", reads=None, spends=(), by=None):
    method, target = text.split(" ", 1)
    path, _, query = target.partition("?")
    program = by and ExecRequest(program=f"/usr/bin/{by}", argv=[by], cwd="/")
    return HostRequest(
        connection=Connection(host, port or USUAL_PORTS[scheme], program),
        scheme=scheme,
        method=method,
        path=path,
        query=query,
        reads=method in ("GET", "HEAD") or scheme == "ssh" if reads is None else reads,
        credentials=tuple(spends),
    )


def push(*names, path=APP, scheme="https", **more):
    refs = tuple(
        RefUpdate(
            name if name.startswith("refs/") else f"refs/heads/{name.removeprefix(':')}",
            "delete" if name.startswith(":") else "update",
            "a" * 40,
            "b" * 40,
        )
        for name in names
    )
    text = f"git-receive-pack {path}" if scheme == "ssh" else f"POST {path}/git-receive-pack"
    return replace(sent(text, scheme=scheme, reads=False, **more), push=Push("a.example/x", refs))


def judged(source, request, grant=None, **more):
    return source.judge_request(
        sent(request, **more) if isinstance(request, str) else request, grant
    )


def action(*arguments, **more):
    return judged(*arguments, **more).action


def connect(source, host="a.example", port=443):
    verdict = source.judge_host(Connection(host, port), None)
    return "opened" if verdict.opened else verdict.action


def fetch(path=APP, **more):
    return [
        sent(f"GET {path}/info/refs?service=git-upload-pack", **more),
        sent(f"POST {path}/git-upload-pack", reads=True, **more),
        sent(f"POST {path}/info/lfs/objects/batch", reads=True, **more),
        sent(f"GET {path}/info/lfs/objects/{'0' * 64}", **more),
    ]


def before_push(path=APP, **more):
    return [
        sent(f"GET {path}/info/refs?service=git-receive-pack", **more),
        sent(f"POST {path}/git-receive-pack", reads=True, **more),
        sent(f"POST {path}/info/lfs/locks/verify", reads=True, **more),
        sent(f"git-receive-pack {path}", scheme="ssh"),
    ]


def upload(path=APP, **more):
    return [
        sent(f"POST {path}/info/lfs/objects/batch", **more),
        sent(f"PUT {path}/info/lfs/objects/{'0' * 64}/12", **more),
        sent(f"POST {path}/info/lfs/verify", **more),
    ]


def actions(source, requests):
    return {action(source, each) for each in requests}


# ---- Methods and paths


def test_deny_beats_ask_which_beats_allow_and_the_default_has_the_rest():
    lines = [
        'host("a.example", paths=["/v1/*"])',
        'host("a.example", methods=["put", "DELETE"], ask=True)',
        'host("a.example", methods="DELETE", action="deny", reason="Keep it.")',
    ]
    for order in itertools.permutations(lines):
        found = [action(rules(*order), f"{each} /v1/a") for each in ("GET", "PUT", "DELETE")]
        assert found == ["allow", "ask", "deny"]
    assert judged(rules(*lines), "DELETE /").reason == "Keep it."
    assert action(rules(*lines, ASK), "GET /v2") == "ask"
    assert action(rules(*lines, PLAIN), "PATCH /v2") == "allow"
    refused = judged(rules(*lines), "POST /v2")
    assert (refused.action, refused.reason) == ("deny", "no rule allows it")
    assert action(rules(*lines, refused.remedy), "POST /v2") == "allow"


@pytest.mark.parametrize(
    ("method", "reads", "allowed_by", "restricted_by"),
    [
        ("POST", True, "GET POST", "GET POST"),
        ("GET", False, "POST", "GET POST"),
        ("GET", True, "GET", "GET"),
        ("POST", False, "POST", "POST"),
    ],
)
def test_a_post_can_read_and_a_get_can_write(method, reads, allowed_by, restricted_by):
    request = sent(f"{method} /a", reads=reads)
    for each in ("GET", "POST", "PUT"):
        start = f'host("a.example", methods=["{each}"]'
        assert (action(rules(f"{start})"), request) == "allow") == (each in allowed_by)
        for word, limit in (("ask", "ask=True"), ("deny", 'action="deny"')):
            found = action(rules(PLAIN, f"{start}, {limit})"), request)
            assert found == (word if each in restricted_by else "allow")


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        ("/v1/*", "/v1/ /v1/a/b /v1/a%2Fb /v1//a /v1/a;b /v1/a?/../..", "/v1 /V1/a /v10/a /v2"),
        ("/v1/*", "/v1/a/../b", "/v1/../x /v1/%2e%2e/x /v1/..;/x /v1/..\\x /v1/%252e%252e/x"),
        ("/*/meta", "/a/meta /a/b/meta", "/meta /a/meta/ /x%3F/meta /x%00/meta"),
        ("/@acme/*", "/@acme%2Fapp /@acme%2fapp /@acme/app/-/app.tgz", "/@other%2Fapp"),
        ("/@acme%2fapp", "/@acme%2Fapp /@acme/app", "/@acme%2Fapple"),
        ("/my files/*", "/my%20files/a", "/my%20file/a"),
        ("/a.b", "/a.b", "/axb"),
    ],
)
def test_an_allowing_path_must_fit_every_reading(pattern, allowed, refused):
    source = rules(f'host("a.example", paths=["{pattern}"])')
    assert [path for path in allowed.split() if action(source, f"GET {path}") != "allow"] == []
    assert [path for path in refused.split() if action(source, f"GET {path}") != "deny"] == []


def test_a_restricting_path_sees_through_other_spellings():
    source = rules(PLAIN, 'host("a.example", paths=["/admin/*", "/keys"], action="deny")')
    paths = """/admin /ADMIN/a //admin//a /x/../admin/a /%61dmin/a /admin%2Fa /admin;x/a /x/..;/keys
        /keys/ /Keys// /keys%3Fa /keys;a /./keys /\\keys"""
    assert [path for path in paths.split() if action(source, f"GET {path}") != "deny"] == []
    assert actions(source, map(sent, ["GET /administer", "GET /keys/a", "GET /a%2Fb"])) == {"allow"}


def test_an_ambiguous_path_is_refused_only_if_its_verdicts_differ():
    verdict = judged(rules(ASK, 'host("a.example", paths=["/v1/*"])'), "GET /v1/..%2Fx")
    assert verdict.action == "deny" and "could read its path as /x" in verdict.reason
    assert action(rules(ASK, READS), "GET /v1/..%2Fx") == "allow"
    endless = judged(rules(READS), f"GET /a%{'25' * 100}41")
    assert endless.action == "deny" and "more than 64 ways" in endless.reason


def test_many_stars_do_not_make_a_long_path_slow():
    source = rules(f'host("a.example", paths=["/{"*a" * 20}*b*c"])')
    assert action(source, f"GET /{'a' * 60_000}c") == "deny"


def test_a_rule_for_a_program_and_a_grants_hosts_hold_for_requests():
    source = rules('host("a.example", methods=["PUT"], program="npm")')
    assert action(source, "PUT /", by="npm") == "allow"
    assert judged(source, "PUT /", by="curl").reason == "r:1 is only for npm"
    assert judged(source, "POST /", Grant(hosts=["a.example"])).granted


def test_a_registry_on_a_forge_spends_no_login_of_gits():
    def verdicts(*lines):
        source = rules(ASK, 'login("git")', 'registry("a.example")', *lines)
        npm, git = (
            Credential("npm", ["a.example"], ask=True),
            ForgeLogin("git", ["a.example"], ask=True),
        )
        source.add_found([npm, git], REMOTES)
        spent = ([], ["npm"], ["git"], ["npm", "git"])
        assert actions(source, fetch(spends=["git"])) == {"allow"}
        return [action(source, "GET /api/v4/user", spends=each) for each in spent]

    assert verdicts() == ["allow", "allow", "ask", "ask"]
    assert verdicts(READS) == ["allow"] * 4


def test_a_registry_allows_downloads_and_audits_with_its_login():
    source = rules(ASK, LOGIN, 'registry("a.example")')
    audits = [
        f"/-/npm/v1/security/{each}" for each in ("advisories/bulk", "audits/quick", "audits")
    ]
    allowed = ["GET /@a%2Fb", "HEAD /a", *(f"POST {at}{p}" for p in audits for at in ("", "/npm"))]
    assert actions(source, (sent(each, spends=["KEY"]) for each in allowed)) == {"allow"}
    asked = ["PUT /a", "POST /legacy/", "DELETE /a", f"PUT {audits[0]}", f"POST {audits[0]}/a"]
    assert actions(source, [*map(sent, asked), sent("GET /socket", reads=False)]) == {"ask"}
    assert action(source, f"POST /upload;{audits[0].replace('/', '%2F')}") != "allow"
    asking = rules('registry("a.example", port=8443, ask=True)')
    assert [action(asking, f"{each} /", port=8443) for each in ("GET", "PUT")] == ["ask", "deny"]
    assert connect(asking) == "deny"


# ---- Connections


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([PLAIN], "allow allow deny deny"),
        ([READS], "opened opened deny deny"),
        ([READS, ASK], "opened opened ask ask"),
        ([READS, 'host("a.example", port=80, action="deny")'], "deny opened deny deny"),
        ([LOGIN], "deny deny deny deny"),
        ([LOGIN, ASK], "opened opened opened ask"),
        ([LOGIN.replace('example"', 'example:8443"'), ASK], "ask ask opened ask"),
        ([AGENT], "opened opened opened deny"),
        (['git_push("a.example:22/app")', ASK], "ask ask ask ask"),
        (['git_push("a.example/app", action="deny")'], "deny deny deny deny"),
        (['host("a.example", methods="PUT", action="deny")', ASK], "opened opened opened ask"),
        (['host("a.example", paths="*", action="deny")', PLAIN], "opened opened deny deny"),
    ],
)
def test_which_ports_are_opened(lines, expected):
    source = rules(*lines)
    assert [connect(source, port=port) for port in (80, 443, 8443, 22)] == expected.split()
    assert source.opens_hosts == (lines != [PLAIN]) and not source.opens("b.example", 443)


def test_a_limited_rule_neither_denies_an_address_nor_lends_it_to_other_names():
    limit = 'host("192.0.2.1", methods=["PUT"], action="deny")'
    source = rules('host("192.0.2.1")', limit)
    assert source.denies_address("192.0.2.1", 443) is None
    assert source.names_address("192.0.2.1", 443, None) and source.ports("192.0.2.1", None)
    source = rules('host("192.0.2.1", methods=["GET"])')
    assert not source.names_address("192.0.2.1", 443, None, host="a.example")
    assert source.names_address("192.0.2.1", 443, None, host="192.0.2.1")


def test_limits_are_known_wherever_the_method_can_matter():
    free = 'credential("KEY", hosts=["a.example"])'
    cases = [[PLAIN], [PLAIN, free], [PLAIN, LOGIN], [ASK, free], [READS], [PLAIN, AGENT]]
    found = [rules(*lines).limits("a.example", 443) for lines in cases]
    assert found == [False, False, True, True, True, True]


def test_only_a_name_in_full_may_be_private():
    wild = 'host("*.corp.example", methods=["GET"])'
    for line, exact in [
        ("", False),
        ('credential("KEY", hosts=["*.corp.example"])', False),
        ('credential("KEY", hosts=["a.corp.example"])', True),
        ('git_push("a.corp.example/app")', True),
        ('git_push("a.corp.example/app", action="deny")', False),
        ('registry("a.corp.example")', True),
    ]:
        for request in ("GET /", "PUT /"):
            assert judged(rules(ASK, wild, line), request, host="a.corp.example").exact == exact
    untrusted = layers(user=wild, project='git_push("a.corp.example/app")')
    assert not judged(untrusted, "GET /", host="a.corp.example").exact


def test_this_machine_needs_a_yes_or_a_rule_with_a_port():
    at = {"host": "localhost", "port": 8080}
    lines = [
        ASK,
        'credential("KEY", hosts=["localhost"], ask=True)',
        'git_push("localhost/acme/*")',
    ]
    assert action(rules(*lines), push("a", **at)) == action(rules(*lines), "GET /", **at) == "ask"
    assert connect(rules(*lines[1:]), **at) == action(rules(*lines[1:]), push("a", **at)) == "deny"
    assert rules(*lines).local_ports(None) == frozenset()
    source = rules(*lines, 'host("localhost", port=8080)')
    assert action(source, push("a", spends=["KEY"], **at)) == "allow"
    assert action(rules('git_push("localhost:8080/acme/*")'), push("a", **at)) == "allow"
    source = rules(ASK, 'registry("localhost", port=8080)')
    assert [action(source, f"{each} /", **at) for each in ("GET", "PUT")] == ["allow", "ask"]
    source.isolated = True
    assert connect(source, **at) == action(source, "GET /", **at) == "deny"


# ---- Credentials


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([LOGIN], "deny"),
        ([LOGIN, PLAIN], "ask"),
        ([LOGIN, 'host("a.example", paths=["/*"])'], "ask"),
        ([LOGIN, PLAIN, READS], "allow"),
        ([LOGIN, PLAIN, 'host("a.example", methods=["GET"], program="npm")'], "ask"),
        ([LOGIN, PLAIN, 'host("a.example", methods=["PUT"])'], "ask"),
        ([LOGIN.replace("True", "False"), PLAIN], "allow"),
        ([LOGIN.replace("True", "False")], "deny"),
        ([LOGIN.replace("KEY", "OTHER"), PLAIN], "ask"),
    ],
)
def test_a_login_asks_unless_a_rule_with_methods_allows_the_request(lines, expected):
    assert action(rules(*lines), "GET /", spends=["KEY"], by="curl") == expected


def test_the_applications_function_judges_what_no_rule_does():
    source, yes = rules(READS, LOGIN, connect=print), HostVerdict(action="allow", decided_by="host")
    assert connect(source) == "opened" and action(source, "GET /") == "allow"
    assert judged(source, "PUT /") is None
    asked = [sent("PUT /"), sent("PUT /", spends=["KEY"]), push("main")]
    found = [source.request_with_others(each, None, yes).action for each in asked]
    assert found == ["allow", "ask", "ask"]
    source = layers(ASK, LOGIN, connect=print)
    assert source.request_with_others(sent("PUT /"), None, yes).action == "ask"


def test_what_was_found_belongs_to_one_session_and_outlasts_reloads():
    server = rules('login("git")')
    session = server.for_session()
    waiting = session.with_layer(new := Layer(Policy.parse(f'{ASK}\nlogin("git")')))
    session.add_found([Credential("OLD", ["c.example"])], [])
    session.add_found([Credential("KEY", ["b.example"], source="here")], REMOTES)
    session.swap(waiting, new)
    for source in (session, session.pinned()):
        assert source.opens("b.example", 443) == "here" and not source.opens("c.example", 443)
        assert actions(source, fetch()) == {"allow"} and source.credentials == ()
    assert not server.for_session().opens("a.example", 443) and server.opens_hosts
    with pytest.raises(BrokerError, match="bad host"):
        session.add_found([Credential("KEY", ["*.com"])], [])


# ---- git


@pytest.mark.parametrize("scheme", ["https", "ssh"])
@pytest.mark.parametrize("others", ["", ASK, DENY, PLAIN, 'host("a.example", methods=["POST"])'])
def test_a_push_asks_unless_rules_cover_all_its_refs(scheme, others):
    source = rules(AGENT, LOGIN, 'git_push("a.example/acme/app.git", branches="docs")', others)
    more = {"scheme": scheme, "spends": ["KEY"] * (scheme != "ssh")}
    assert judged(source, push("agent/a/b", "docs", **more)).rule == "r:1"
    assert action(source, push("agent/a/b", "docs", **more)) == "allow"
    for refs, reason in [
        (["main"], ""),
        (["agent/a", "agent"], ""),
        (["Agent/a"], ""),
        ([":agent/a"], ", and delete nothing"),
        (["refs/tags/agent/a"], ", and no tag or other ref"),
        (["agent/../main"], ", and no tag or other ref"),
    ]:
        verdict = judged(source, push(*refs, **more))
        assert (verdict.action, verdict.reason) == ("ask", f"push only to agent/*, docs{reason}")
    remedy = judged(source, push("main", **more)).remedy
    assert action(rules(remedy), push("main", scheme=scheme)) == "allow"


def test_a_push_that_no_git_push_names():
    for line in (PLAIN, ASK, 'host("a.example", methods=["POST"])'):
        assert action(rules(line), push("main")) == "ask"
    assert action(rules(READS), push("main")) == "deny"
    for path in ("git-receive-pack", "GIT-RECEIVE-PACK/", "git-receive-pac%6b"):
        assert "refs were not read" in judged(rules(PLAIN), f"POST {APP}/{path}").reason


@pytest.mark.parametrize("scheme", ["https", "ssh"])
def test_a_restricting_git_push_cannot_be_dodged(scheme):
    main = 'git_push("a.example/acme/app", branches=["main"], action="deny")'
    source = rules(PLAIN, ANY_BRANCH, main, 'git_push("a.example/acme/lib*", ask=True)')
    paths = """/acme/app /acme/app.git /ACME/App.GIT //acme//app.git/ /acme/app/.git /acme/%61pp
        /acme/x/../app /acme/app.git/.git /acme/app;x /acme/./app /~/acme/app"""
    for path in paths.split():
        assert action(source, push("a", "main", path=path, scheme=scheme)) == "deny", path
    assert actions(source, (push(each, scheme=scheme) for each in (":main", "MAIN"))) == {"deny"}
    assert (
        judged(source, push("a", "main", scheme=scheme)).reason == "a push to main is denied by r:3"
    )
    assert action(source, push("mainly", scheme=scheme)) == "allow"
    for ref in ("a", ":a", "refs/tags/a"):
        assert judged(source, push(ref, path="/acme/lib/a", scheme=scheme)).rule == "r:4"
    denied = rules(ANY_BRANCH, 'host("a.example", action="deny")')
    assert action(denied, push("a", scheme=scheme)) == "deny"


def test_one_git_push_is_all_that_its_repositories_need():
    source, key = rules(AGENT, LOGIN), {"spends": ["KEY"]}
    over_ssh = sent(f"git-upload-pack {APP[1:]}", scheme="ssh")
    assert actions(source, [*fetch(**key), *before_push(**key), *upload(**key), over_ssh]) == {
        "allow"
    }
    others = [*fetch("/other/app"), *upload("/acme/app/contents/a.git"), *fetch("/acme/../other")]
    others += fetch("/acme/.git")
    others += map(sent, [f"GET {APP}", f"DELETE {APP}/info/lfs/objects/a", f"POST {APP}/info/refs"])
    others += [sent(f"POST {APP}/git-upload-pack"), sent(f"GET {APP}/info/refs?service=a&b")]
    assert actions(source, others) == {"deny"}


def test_a_git_push_that_asks_is_one_question_and_one_that_denies_is_none():
    source = rules(LOGIN, 'git_push("a.example/acme/app", ask=True, reason="Look.")')
    assert actions(source, before_push(spends=["KEY"])) == {"allow"}
    assert judged(source, push("a")).reason == "Look." and actions(source, fetch()) == {"deny"}
    shut = 'git_push("a.example/acme/app", action="deny")'
    assert actions(rules(ASK, shut), [*before_push(), *upload()]) == {"deny"}
    assert actions(rules(ANY_BRANCH, shut), upload()) == {"deny"}
    assert actions(rules(ANY_BRANCH, shut), fetch()) == {"allow"}


def test_over_ssh_host_rules_only_deny():
    wide, request = 'host("a.example", port=22)', sent(f"git-upload-pack {APP}", scheme="ssh")
    for line in ("", DENY, wide, 'host("a.example", methods="GET", action="deny")'):
        assert action(rules(line), request) == "ask"
    assert action(rules('host("*.a.example", action="deny")'), request) == "ask"
    assert action(rules(AGENT, 'host("a.example", port=22, action="deny")'), request) == "deny"
    assert action(rules(AGENT, wide.replace(")", ", ask=True)")), request) == "allow"
    assert action(rules(AGENT), f"git-upload-archive {APP}", scheme="ssh") == "ask"


def test_login_lets_git_read_exactly_the_remotes():
    source, key = rules(ASK, 'login("git")'), {"spends": ["KEY"]}
    spaced = Remote("https", "a.example", 443, "/My%20Team/app/")
    source.add_found([Credential("KEY", ["a.example"], ask=True)], [*REMOTES, spaced])
    reads = [
        *fetch(**key),
        *fetch("/acme/app", **key),
        *fetch("/My%20Team/app"),
        *before_push(**key),
    ]
    assert {(v.action, v.rule) for v in (judged(source, each) for each in reads)} == {
        ("allow", "r:2")
    }
    others = [*fetch("/acme/lib"), *fetch(scheme="http"), *fetch(port=8443), *upload(), push("a")]
    others += [sent("GET /acme/app"), sent(f"git-upload-pack {APP}", scheme="ssh")]
    assert actions(source, others) == {"ask"} and judged(source, push("a")).exact
    source = rules(ASK, 'login("npm")')
    source.add_found([], REMOTES)
    assert connect(source) == "ask" and action(source, before_push()[-1]) == "ask"


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "169.254.7.7", "fe80::1", "0.0.0.0"])
def test_a_remote_on_this_machine_or_link_gives_nothing(host):
    source = rules('login("git")')
    source.add_found([], [Remote("http", host, 8080, APP), Remote("https", "no name", 1, "/")])
    assert connect(source, host, 8080) == "deny" and not source.opens(host, 8080)
    assert actions(source, fetch(host=host, port=8080, scheme="http")) == {"deny"}
    assert not source.local_ports(None) and not source.addresses(None)


# ---- Layers


def test_only_a_layer_that_may_give_declares_credentials_and_logins():
    text = 'credential("KEY", hosts=["a.example"], command=["helper"])\nlogin(["git", "npm"])'
    for options, source_of in [
        ({"project": text}, None),
        ({"project": text, "trusted": True}, "p"),
        ({"user": text, "project": text, "trusted": True, "tighten": True}, None),
        ({"admin": text, "user": text, "tighten": True}, "a"),
        ({"admin": text, "user": text}, "a"),
    ]:
        source = layers(**options)
        source.add_found([], REMOTES)
        assert [each.source for each in source.credentials] == [f"{source_of}:1"] * bool(source_of)
        assert source.logins.get("git") == (source_of and f"{source_of}:2")
        assert actions(source, fetch()) == {"allow" if source_of else "deny"}
        assert source.opens_hosts == bool(source_of)


def test_a_gift_that_does_not_count_is_explained():
    text = f"{LOGIN}\n{AGENT}"
    for source, why in [
        (layers(user=ASK, project=text), "the project's rules are not trusted to give"),
        (layers(ASK, text, tighten=True), 'the administrator has set user_rules = "tighten"'),
    ]:
        (notice,) = source.ignored_credentials
        assert re.fullmatch(rf"the credential KEY \(.:1\) is left out, since {why}", notice)
    verdict = judged(layers(PLAIN, text, tighten=True), push("agent/a"))
    assert verdict.reason == f"r:2 does not count, since {why}"
    assert layers(user=text, project=text, trusted=True).ignored_credentials == []


@pytest.mark.parametrize(
    ("options", "asked", "expected"),
    [
        ({"admin": f"{READS}\n{DENY}", "user": PLAIN}, sent("GET /"), "allow administrator"),
        ({"admin": f"{READS}\n{DENY}", "user": PLAIN}, sent("PUT /"), "deny administrator"),
        ({"admin": f"{READS}\n{ASK}", "user": PLAIN}, sent("PUT /"), "ask administrator"),
        ({"admin": READS, "user": PLAIN, "tighten": True}, sent("PUT /"), "deny administrator"),
        ({"admin": READS, "user": PLAIN}, sent("PUT /"), "allow user"),
        ({"admin": LOGIN, "user": READS}, sent("GET /", spends=["KEY"]), "ask administrator"),
        (
            {"user": f"{LOGIN}\n{PLAIN}", "project": READS},
            sent("GET /", spends=["KEY"]),
            "ask None",
        ),
        ({"user": PLAIN, "project": f"{READS}\n{DENY}"}, sent("PUT /"), "deny project"),
        ({"user": PLAIN, "project": AGENT}, push("agent/a"), "ask None"),
        ({"user": ASK, "project": AGENT, "trusted": True}, push("agent/a"), "allow project"),
        ({"admin": AGENT, "user": ASK}, push("agent/a"), "allow administrator"),
        ({"admin": PLAIN, "user": AGENT, "tighten": True}, push("agent/a"), "ask None"),
        ({"admin": f"{AGENT}\n{DENY}", "user": ANY_BRANCH}, push("main"), "deny administrator"),
        ({"admin": f"{AGENT}\n{ASK}", "user": ANY_BRANCH}, push("main"), "ask administrator"),
        ({"admin": DENY, "user": ANY_BRANCH}, push("a", scheme="ssh"), "deny administrator"),
        ({"admin": f"{AGENT}\n{DENY}"}, push("agent/a", scheme="ssh"), "allow administrator"),
    ],
)
def test_layers_together(options, asked, expected):
    verdict = judged(layers(**options), asked)
    assert f"{verdict.action} {verdict.layer}" == expected
    assert verdict.remedy is None or not (verdict.layer or options.get("tighten"))


def test_an_administrators_limits_bind_the_set_up():
    limited = Administrator(Policy.parse(f"{READS}\n{DENY}"), {})
    assert limited.denial_of("a.example") is None and limited.denial_of("b.example")
    for line in ('host("a.example", methods="PUT", ask=True)', 'git_push("a.example/a", ask=True)'):
        with pytest.raises(BrokerError, match="network=True would get round"):
            Administrator(Policy.parse(line), {}).require_grantable(Grant(network=True), "it")


GIFTS = [PLAIN, READS, AGENT, ANY_BRANCH, 'login("git")', 'host("a.example", paths=["/v1/*"])']
GIFTS += ['host("a.example", methods=["PUT", "POST"])', 'host("a.example", port=22)']
LIMITS = [
    f"{start}, {how})"
    for how in ("ask=True", 'action="deny"')
    for start in (
        'host("a.example"',
        'host("a.example", methods=["PUT"]',
        'host("a.example", paths=["/v1/keys"]',
        'git_push("a.example/acme/app"',
        'git_push("a.example/*", branches=["main"]',
    )
]
SOME = [sent("GET /v1/a"), sent("PUT /v1/keys"), sent("PUT /a"), sent("GET /v1/..%2Fa")]
SOME += [fetch()[1], before_push()[0], upload()[1], push("agent/a"), push("main"), push(":agent/a")]
SOME += [replace(each, credentials=("KEY",)) for each in SOME]
SOME += [push("agent/a", scheme="ssh"), push("main", scheme="ssh"), before_push()[-1]]
SOME += [sent(f"git-upload-pack {APP}", scheme="ssh")]
RANK = {"allow": 0, "ask": 1, "deny": 2}


def some_rules(rng):
    lines = rng.sample(GIFTS, rng.randint(0, 3)) + rng.sample(LIMITS, rng.choice([0, 0, 1, 2]))
    return "\n".join([*lines, rng.choice(["", "", ASK, ASK, DENY])])


def ranks(*texts, **options):
    source = layers(*texts, **options)
    source.add_found([Credential("KEY", ["a.example"], ask=True)], REMOTES)
    verdicts = [judged(source, each) for each in SOME]
    if connect(source) == "deny":
        assert all(
            v.action == "deny" for v, r in zip(verdicts, SOME, strict=True) if r.scheme != "ssh"
        )
    return [RANK[verdict.action] for verdict in verdicts], verdicts


@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 10), pytest.param(1, 200, marks=pytest.mark.heavy)]
)
def test_no_lower_layer_lifts_a_limit_and_one_that_may_not_give_gives_nothing(seed, rounds):
    rng = random.Random(seed)
    for _ in range(rounds):
        texts = admin, user, project = [some_rules(rng) for _ in range(3)]
        pairs = [
            (ranks(admin, user, project)[0], ranks(admin, user)[0]),
            (
                ranks(admin, user, project, trusted=True, tighten=True)[0],
                ranks(admin, tighten=True)[0],
            ),
        ]
        for now, before in pairs:
            # A path whose readings differ is refused, and a further question can make them agree.
            both = zip(now, before, SOME, strict=True)
            assert all(a >= (min(b, 1) if "%" in each.path else b) for a, b, each in both), texts
        together = ranks(admin, user, project, trusted=True)[0]
        for rank, alone, each in zip(together, ranks(admin)[1], SOME, strict=True):
            # What a rule of his only fails to allow, a lower layer may allow, as with any host.
            cited = admin.split("\n")[int(alone.rule[2:]) - 1] if alone.rule else ""
            # His git_push() is about the refs, so the steps before them may be allowed.
            is_early = cited.startswith("git_push") and each.reads
            if re.search("ask=True|deny", cited) and "%" not in each.path and not is_early:
                assert rank >= RANK[alone.action], (texts, each)


# ---- Remembered answers


def key(source, request):
    verdict, program = judged(source, request), ExecRequest(program="", argv=(), cwd="")
    fields = {"id": "1", "workspace": "/", "session": "1", "surface": "cli", "where": "sandbox"}
    assert verdict.action == "ask"
    fields["credentials"] = request.credentials
    return source.key(
        Question(request=program, rule=verdict.rule, reason="", traffic=request, **fields)
    )


def test_an_answer_is_tied_to_the_rules_that_ask():
    put, asks = sent("PUT /a"), 'host("a.example", methods=["PUT"], ask=True)'
    moved = asks.replace('"a.example"', '["b.example", "a.example"]').replace(")", ', reason="A.")')
    assert key(rules(asks), put) == key(rules(READS, moved), put) == key(layers(READS, asks), put)
    assert key(rules(asks), put) == "r#a013cbc5af3e5645dd5ed09e814f444a"
    keys = [
        key(rules(asks), put),
        key(rules(asks.replace('"PUT"', '"PUT", "POST"')), put),
        key(rules(asks.replace(")", ', paths=["/a"])')), put),
        key(rules(ASK, LOGIN), put),
        key(layers(LOGIN, ASK), sent("PUT /a", spends=["KEY"])),
        key(layers(ASK, asks), put),
        key(layers(user=asks, project=asks), put),
        key(rules('git_push("a.example/acme/*", ask=True)'), push("a")),
    ]
    assert len(set(keys)) == len(keys)


# ---- Mistakes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('host("a.example", methods=["GTE"])', "unknown method 'GTE'; did you mean 'GET'?"),
        ('host("a.example", methods=["read"])', "did you mean 'HEAD'?"),
        ('host("a.example", methods=["xyz"])', "the choices are GET, HEAD, POST"),
        ('host("a.example", methods="GET, HEAD")', "did you mean ['GET', 'HEAD']?"),
        ('host("a.example", methods=["*"])', "leave it out"),
        ('host("a.example", methods=[])', "nothing can match"),
        ('host("a.example", method=["GET"])', "did you mean 'methods'?"),
        ('host("a.example", paths=["v1/*"])', "did you mean '/v1/*'?"),
        ('host("a.example", paths=["https://a.example/v1"])', "takes no URL"),
        ('host("a.example", paths=["/a?b=c"])', "without a query"),
        ('host("a.example", paths=["/a/**"])', "also matches slashes"),
        ('host("a.example", paths=["/a/{id}"])', "only wildcard is *"),
        ('host("a.example", paths=["/a/../b"])', "write it plainly"),
        ('registry("a.example", methods=["PUT"])', "has no argument 'methods'"),
        ('credential("KEY")', "needs a name and hosts"),
        ('credential("$KEY", hosts=["a.example"])', "that of a variable"),
        ('credential("KEY", hosts=["a.example"], value="a")', "holds no secret"),
        ('credential("KEY", hosts=["https://a.example"])', "is a URL"),
        ('credential("KEY", hosts=["*.com"])', "too wide"),
        ('credential("KEY", hosts=["192.0.2.0/24"])', "no path or range"),
        ('credential("KEY", hosts=["a.example"], header="X-Key: a")', "only the name"),
        ('credential("KEY", hosts=["a.example"], header="Host")', "cannot carry"),
        ('credential("KEY", hosts=["a.example"], file="key.txt")', "starts with / or ~/"),
        ('credential("KEY", hosts=["a.example"], command="gh auth")', "mean ['gh', 'auth']?"),
        ('credential("KEY", hosts=["a.example"], command=["gh auth"])', "mean ['gh', 'auth']?"),
        ('credential("KEY", hosts=["a.example"], command=["./a"])', "relative path"),
        ('credential("KEY", hosts=["a.example"], command=["a"], file="/a")', "not both"),
        (f"{LOGIN}; {LOGIN}", "r:1 declares KEY already"),
        ('git_push("a.example")', "names no repository"),
        ('git_push("https://a.example/acme/app.git")', "did you mean 'a.example/acme/app'?"),
        ('git_push("git@a.example:acme/app.git")', "did you mean 'a.example/acme/app'?"),
        ('git_push("a.example/acme/**")', "acme/*/*"),
        ('git_push("a.example/app", ["main"])', "the rest by name"),
        ('git_push("a.example/app", branch="main")', "did you mean 'branches'?"),
        ('git_push("a.example/app", branches=["refs/heads/main"])', "did you mean 'main'?"),
        ('git_push("a.example/app", branches=["refs/tags/*"])', "is no branch"),
        ('git_push("a.example/app", branches=["agent/"])', "did you mean 'agent/*'?"),
        ('git_push("a.example/app", branches=["v[12]"])', "only wildcard is *"),
        ('git_push("a.example/app", action="deny", ask=True)', "does not apply"),
        ('login("github")', "unknown tool 'github'"),
        ("login()", "needs a tool"),
    ],
)
def test_a_mistake_is_explained(text, message):
    with pytest.raises(RulesError, match=f"^r:1: .*{re.escape(message)}"):
        rules(text)


def test_a_repository_that_seems_to_lack_its_host_gets_a_warning():
    (warning,) = Policy.parse('git_push(["acme/app", "a.example/app"], action="deny")').warnings
    assert "takes 'acme' for the host" in warning
