"""The administrator's, the user's and the project's rules together."""

import json
import os
import shutil
import subprocess

import anyio
import pytest

from execbroker import (
    BrokerError,
    CommandExecutor,
    Connection,
    EscalateServer,
    Grant,
    Policy,
    RulesError,
    Settings,
    Verdict,
)
from execbroker.base.application_call import ApplicationCall
from execbroker.cli.main import main
from execbroker.decision.judge import judge_host
from support import EXECBROKER, records, require, script
from support.network import http_server, isolated

pytestmark = pytest.mark.anyio

DENY, ASK = 'rule("touch", action="deny")', 'rule("touch", ask=True)'
OUT = 'rule("touch", action="escalate")'
GRANT = 'rule("touch", action="escalate", grant=grant(hosts=["a.example"]))'
NETWORK = 'rule("touch", action="escalate", grant=grant(network=True))'
UNWATCHED = 'rule("touch", watch=False)'
HOST, ASK_HOST = 'host("a.example")', 'host("a.example", ask=True)'
DENY_HOST = 'host("a.example", action="deny")'
TIGHTEN = 'user_rules = "tighten"'


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def person(answer):
    def approver(question):
        approver.asked.append(question)
        return answer

    approver.asked, approver.decided_by = [], "person"
    return approver


@pytest.fixture
def notices():
    return []


@pytest.fixture
def layered(etc, workspace, logs, notices, monkeypatch):
    """A server under these layers. `trusted` is the text of a project that is trusted."""
    monkeypatch.chdir(workspace)

    def make(admin="", user="", project="", trusted="", config="", **options):
        if admin:
            write(etc / "rules/a.rules", admin)
        if config:
            write(etc / "config.toml", config)
        if project or trusted:
            write(workspace / ".execbroker/rules/p.rules", project or trusted)
        if trusted:
            assert main(["trust", "--yes"]) == 0
        policy = Policy.parse(user) if isinstance(user, str) else user
        return EscalateServer(policy, audit=logs, on_notice=notices.append, **options)

    return make


def escalate(_):
    return Verdict.escalate()


@pytest.mark.promise(
    "No lower layer, flag or argument lifts the administrator's denials and questions.",
    under="lift what the administrator",
)
@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ({"user": OUT}, "escalate None"),
        ({"admin": DENY, "user": OUT}, "deny administrator"),
        ({"admin": DENY, "user": escalate}, "deny administrator"),
        ({"admin": 'default(action="deny")', "trusted": OUT, "user": OUT}, "deny administrator"),
        ({"admin": ASK, "user": OUT}, "escalate ask administrator"),
        ({"admin": ASK, "user": DENY}, "deny user"),
        ({"admin": OUT}, "escalate administrator"),
        ({"admin": OUT, "project": DENY}, "deny project"),
        ({"admin": 'rule("nc", ask=True)', "user": UNWATCHED}, "deny administrator"),
        ({"admin": DENY_HOST, "user": NETWORK}, "deny administrator"),
        ({"admin": DENY_HOST, "user": OUT}, "deny administrator"),
        ({"admin": DENY_HOST, "user": escalate}, "deny administrator"),
        ({"admin": DENY_HOST, "user": GRANT}, "escalate user"),
        ({"admin": f"{DENY_HOST}\n{NETWORK}"}, "escalate administrator"),
        ({"config": TIGHTEN, "user": GRANT}, "run administrator"),
        ({"config": TIGHTEN, "user": escalate}, "run administrator"),
        ({"config": TIGHTEN, "trusted": UNWATCHED}, "run administrator"),
        ({"config": TIGHTEN, "admin": OUT, "user": ASK}, "escalate ask user"),
        ({"project": OUT}, "run project"),
        ({"project": UNWATCHED}, "run project"),
        ({"project": 'rule("touch", action="escalate", ask=True)'}, "run ask project"),
        ({"project": ASK, "user": 'default(action="deny")'}, "deny user"),
        ({"trusted": OUT}, "escalate project"),
        ({"trusted": OUT, "user": DENY}, "deny user"),
        ({"trusted": OUT, "user": lambda _: Verdict.run()}, "run project"),
    ],
)
def test_execs(layered, layers, expected):
    verdict = layered(**layers).check(["touch", "x"])[1]
    assert f"{verdict.action}{' ask' * verdict.ask} {verdict.layer}" == expected
    assert verdict.watch


@pytest.mark.promise(
    "No lower layer, flag or argument lifts the administrator's denials and questions.",
    under="lift what the administrator",
)
@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ({"admin": DENY, "user": HOST}, "allow user"),
        ({"admin": HOST}, "allow administrator"),
        ({"admin": HOST, "user": "default_host(ask=True)"}, "allow administrator"),
        ({"admin": HOST, "user": 'default_host(action="deny")'}, "deny user"),
        ({"admin": DENY_HOST, "user": HOST}, "deny administrator"),
        ({"admin": DENY_HOST, "connect_policy": lambda _: Verdict.run()}, "deny administrator"),
        ({"admin": ASK_HOST, "connect_policy": lambda _: Verdict.run()}, "ask administrator"),
        ({"admin": 'default_host(action="deny")', "user": HOST}, "deny administrator"),
        ({"admin": "default_host(ask=True)", "user": HOST}, "ask administrator"),
        ({"admin": 'host("a.example", ask=True, program="x")', "user": HOST}, "ask administrator"),
        ({"config": TIGHTEN, "user": HOST}, "deny administrator"),
        ({"config": TIGHTEN, "user": "default_host(ask=True)"}, "deny administrator"),
        ({"config": TIGHTEN, "connect_policy": lambda _: Verdict.run()}, "deny administrator"),
        ({"config": TIGHTEN, "admin": HOST, "user": ASK_HOST}, "ask user"),
        ({"project": HOST}, "deny None"),
        ({"project": ASK_HOST}, "deny None"),
        ({"project": "default_host(ask=True)"}, "deny None"),
        ({"project": "default_host(ask=True)", "user": HOST}, "ask project"),
        ({"project": DENY_HOST, "allow_hosts": ["a.example"]}, "deny project"),
        ({"trusted": HOST, "user": "default_host(ask=True)"}, "allow project"),
        ({"trusted": ASK_HOST}, "ask project"),
    ],
)
def test_hosts(layered, layers, expected):
    policy = layered(**layers)._setup.policy

    async def judged():
        return await judge_host(policy, Connection("a.example", 443), None, ApplicationCall(None))

    verdict = anyio.run(judged)
    assert f"{verdict.action} {verdict.layer}" == expected


@pytest.mark.promise(
    "No lower layer, flag or argument lifts the administrator's denials and questions.",
    under="lift what the administrator",
)
@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"admin": DENY, "gate": "shell"}, "shell gate is refused"),
        ({"admin": DENY, "settings": Settings(gate="shell")}, "shell gate is refused"),
        ({"admin": DENY, "sandbox": "none"}, "sandbox none is refused"),
        ({"admin": DENY_HOST, "sandbox": "landlock"}, "sandbox landlock is refused"),
        ({"admin": DENY, "executor": type("Own", (CommandExecutor,), {})()}, "executor is refused"),
        ({"admin": ASK, "settings": Settings.parse('approvals.mode = "off"')}, '"off" is refused'),
        ({"admin": ASK_HOST, "approver": lambda _: True}, "only a person"),
        ({"admin": ASK, "settings": Settings.parse('approvals.approve_with="yes"')}, "a person"),
        ({"config": 'approvals.approve_with = "false"', "approver": lambda _: True}, "approver is"),
        ({"admin": DENY_HOST, "allow_hosts": ["A.example:22"]}, "denies it at .*a.rules:1"),
        ({"config": 'sandbox = "auto"', "sandbox": "none"}, "has set sandbox"),
        ({"config": "[surface.cli]\napprovals.timeout = 5", "approval_timeout": 9}, "has set"),
        ({"config": "network.expose = []", "expose": [3000]}, "has set network.expose"),
        ({"config": TIGHTEN, "allow_hosts": ["a.example"]}, "--allow-host is refused"),
        ({"config": TIGHTEN, "expose": [3000]}, "--expose is refused"),
        ({"config": TIGHTEN, "write": ["../outside"]}, "--write is refused"),
        ({"config": "paths.write = []", "write": ["../outside"]}, "has set paths.write"),
        ({"config": 'paths.protect = [".."]'}, "administrator's paths.protect"),
        ({"config": 'paths.hide = ["../out*"]', "write": ["../outside"]}, "paths.hide"),
        ({"config": TIGHTEN, "sockets": ["/usr"]}, "sockets is refused"),
        (
            {"admin": "default_host()", "settings": Settings.parse('network.proxy = "http://p"')},
            "network.proxy is refused",
        ),
        ({"admin": "rule("}, "a.rules:1"),
        ({"config": 'user_rules = "tigten"'}, "did you mean 'tighten'"),
        ({"settings": Settings.parse(TIGHTEN)}, "the administrator's key"),
    ],
)
def test_what_would_get_round_the_administrator_is_refused(layered, outside, layers, message):
    with pytest.raises(BrokerError, match=message):
        layered(**layers)


def test_an_administrator_who_only_gives_refuses_nothing(layered):
    server = layered(admin=HOST, user=NETWORK, gate="shell", approver=lambda _: True)
    assert server.check(["touch"])[1].grant.network


@pytest.mark.promise(
    "An administrator's policy that cannot be read stops the start.",
    under="lift what the administrator",
)
def test_a_policy_that_cannot_be_read_is_not_an_absent_one(layered, etc):
    etc.symlink_to("unmounted")
    with pytest.raises(BrokerError, match="cannot read"):
        layered()


def test_the_administrators_settings_win_key_by_key(layered):
    own = 'env.passthrough = ["A"]\naudit.keep_days = 3\n[surface.cli]\napprovals.mode = "off"'
    config = 'approvals.mode = "ask"\nenv.passthrough = ["B"]'
    settings = layered(config=config, settings=Settings.parse(own))._setup.settings
    assert (settings.approvals.mode, settings.env.passthrough) == ("ask", ("B",))
    settings = layered(config=TIGHTEN, settings=Settings.parse(own))._setup.settings
    assert (settings.env.passthrough, settings.audit.keep_days) == ((), 3)


def test_a_profiles_grant_is_checked(layered):
    administrator = layered(admin=DENY_HOST)._setup.administrator
    administrator.require_grantable(Grant(hosts=["b.example"], secrets=["KEY"]), "the profile")
    for grant in (Grant(network=True), Grant(hosts=["a.example"])):
        with pytest.raises(BrokerError, match="the profile is refused"):
            administrator.require_grantable(grant, "the profile")
    with pytest.raises(BrokerError, match="tighten"):
        layered(config=TIGHTEN)._setup.administrator.require_grantable(Grant(secrets=["KEY"]), "it")


async def test_a_denial_holds_in_a_session_and_is_logged(layered, workspace, outside, logs):
    # No default applies to a script's interpreter, which must not hide the administrator's rule.
    tool = script(outside / "tool", "echo > marker", shebang="#!/usr/bin/env dash")
    user = f'default(action="deny")\nrule("{tool}")\nrule("touch")'
    admin = f'{DENY}\nrule("dash", ask=True)'
    async with layered(admin=admin, user=user).start_session() as session:
        await session.exec(f"touch marker; {tool}")
        await session.exec_code("marker", python=shutil.which("touch"))
        with pytest.raises(BrokerError, match="spawns itself is refused"):
            _ = session.env
    assert not (workspace / "marker").exists()
    denied = [each.get("layer") for each in records(logs, "exec") if each["action"] == "deny"]
    assert denied == ["administrator"] * 3
    assert [file["layer"] for file in records(logs, "policy")[0]["files"]] == ["administrator"]


@pytest.mark.promise(
    "No grant or agent's profile lifts the administrator's `[paths]`.",
    under="lift what the administrator",
)
async def test_no_grant_lifts_the_administrators_paths(layered, workspace, outside):
    write(outside / "secret", "dummy"), write(workspace / "kept", ""), write(workspace / "own", "x")
    config = f'paths.hide = ["{outside}"]\npaths.protect = ["kept"]'
    user = f"""
rule("cat", action="escalate", grant=grant(read=["{outside}/secret"]))
rule("tee", action="escalate", grant=grant(write=["kept"]))
"""
    server = layered(config=config, user=user, settings=Settings.parse('paths.protect = ["own"]'))
    result = await server.exec(f"cat {outside}/secret; echo x | tee kept; : > own")
    assert (result.stdout, result.stderr.count(b"the administrator")) == (b"", 2)
    assert [(workspace / name).read_text() for name in ("kept", "own")] == ["", "x"]


@isolated
async def test_only_the_administrators_own_grant_passes_its_default(layered):
    rule = 'rule("curl", ["-s", "{}"], action="escalate", grant=grant(hosts=["a.example"]))'
    admin = "default_host()\n" + rule.format("a.example/admin")
    config = 'network.resolve = { "a.example" = "127.0.0.1" }'
    server = layered(admin=admin, user=rule.format("a.example/user"), config=config)
    with http_server(port=80) as site:
        await server.exec("curl -s a.example/user; curl -s a.example/admin; curl -s a.example/")
    assert site.requests == [("a.example", "/admin")]


async def test_stored_approvals_last_until_another_layer_asks(layered):
    approver = person("always")
    for admin, asked in (("", 1), ('rule("nc", action="deny")', 1), (ASK, 2), (ASK, 2)):
        result = await layered(admin=admin, user=ASK, approver=approver).exec("touch x")
        assert (result.exit_code, len(approver.asked)) == (0, asked)


async def test_each_layer_reloads_by_itself(layered, etc, outside, workspace):
    rules = write(outside / "u.rules", "")
    async with layered(user=Policy.load(rules), approver=lambda _: True).start_session() as session:
        rules.write_text("rule(")
        write(etc / "rules/a.rules", DENY)
        with pytest.raises(RulesError, match=r"u\.rules:1"):
            await session.reload_rules()
        write(etc / "rules/a.rules", ASK)
        with pytest.raises(RulesError, match="only a person"):
            await session.reload_rules()
        await session.exec("touch marker")
    assert not (workspace / "marker").exists()


async def test_a_project_is_protected_and_reloads_once_trusted(layered, workspace, outside):
    rules = workspace / ".execbroker/rules/p.rules"
    async with layered(project=DENY).start_session() as session:
        await session.exec(f": > {rules}; : > {rules.parent}/q.rules; mv .execbroker gone")
        assert (os.listdir(rules.parent), rules.read_text()) == (["p.rules"], DENY)
        rules.write_text(OUT)
        with pytest.raises(RulesError, match="no person"):
            await session.reload_rules()
        for flag, trusted in (("--yes", True), ("--revoke", False)):
            assert main(["trust", flag]) == 0
            assert await session.reload_rules()
            await session.exec(f"touch {outside}/{flag}")
            assert (outside / flag).exists() == trusted


@pytest.mark.promise(
    "A project's rules give only while those bytes are trusted in that workspace.",
    under="until you trust them",
)
@pytest.mark.parametrize("change", ["p.rules", "added.rules"])
def test_trust_is_for_those_bytes(layered, workspace, notices, change):
    layered(trusted=OUT)
    write(workspace / ".execbroker/rules" / change, f"{OUT}\n")
    assert layered().check(["touch"])[1].action == "run"
    assert "changed since you trusted them" in notices[0]


@pytest.mark.promise(
    "A project's rules give only while those bytes are trusted in that workspace.",
    under="until you trust them",
)
def test_trust_is_for_that_workspace(layered, workspace, outside):
    layered(trusted=OUT)
    shutil.copytree(workspace / ".execbroker", outside / ".execbroker")
    assert layered(workspace=outside).check(["touch"])[1].action == "run"


def test_bad_project_files_are_left_out(layered, workspace, outside, notices, capfd):
    folder = workspace / ".execbroker/rules"
    write(folder / "a.rules", 'rule("ls", action="deny")\nrule(1)')
    (folder / "b.rules").symlink_to(write(outside / "secret", "dummy secret"))
    os.mkfifo(folder / "c.rules")
    server = layered(project=DENY)
    assert [server.check([name])[1].action for name in ("touch", "ls")] == ["deny", "run"]
    assert len(notices) == 3
    assert "dummy" not in "".join(notices)
    assert main(["trust", "--yes"]) == 125
    assert "nothing was trusted" in capfd.readouterr().err


@pytest.mark.parametrize(("typed", "action"), [(b"y\n", "escalate"), (b"\n", "run"), (None, "run")])
def test_trust_shows_the_files_and_asks(layered, typed, action):
    layered(project=f"# \x1b[2J\r{OUT}")
    master, slave = os.openpty()
    with open(master, "wb", buffering=0) as keys, open(slave, "rb") as terminal:
        keys.write(typed or b"")
        stdin = terminal if typed else subprocess.DEVNULL
        done = subprocess.run([*EXECBROKER, "trust"], stdin=stdin, capture_output=True, timeout=60)
    assert f"\n  | {OUT}\n".encode() in done.stdout
    assert b"\x1b" not in done.stdout
    assert done.returncode == {b"y\n": 0, b"\n": 1, None: 125}[typed]
    assert layered().check(["touch"])[1].action == action


def test_doctor_shows_the_layers(layered, home, capsys):
    layered(admin=f"{DENY}\ndefault_host()", config=TIGHTEN, project=ASK)
    write(home / ".config/execbroker/config.toml", "network.expose = [3000]")
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    for part in ("decides: user_rules", "overrides your network.expose", "p.rules; they only"):
        assert part in said


def test_the_command_line_reads_etc_whatever_the_flags(layered, etc):
    """In a mount namespace, so that the machine's own /etc is not touched."""
    require(shutil.which("bwrap"), "needs bubblewrap")
    layered(admin=DENY)
    argv = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", "/etc", "--ro-bind", etc, "/etc/execbroker"]
    for name in ("/etc/ld.so.cache", "/etc/passwd"):
        argv += ["--ro-bind-try", name, name]
    argv += [*EXECBROKER, "check", "--json", "--rules", "/dev/null", "--config", "/dev/null"]
    found = json.loads(subprocess.check_output([*argv, "--", "touch"], timeout=60))
    assert (found["action"], found["layer"]) == ("deny", "administrator")
    assert found["matches"] == [found["rule"]] == ["/etc/execbroker/rules/a.rules:1"]
