"""Which uses of ssh the starter tells apart."""

import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execbroker import ExecRequest, Policy, RulesError
from execbroker.approval.scopes import scope_of
from execbroker.base.ssh_command import SshCommand

PUSH = "\"git-receive-pack 'acme/app.git'\""
USES = {
    "git's own": [
        f"git@a.example {PUSH}",
        f"-o SendEnv=GIT_PROTOCOL -4 -p 2222 git@::1 {PUSH}",
        f"-6 -o ControlMaster=no -oBatchMode=yes -- work {PUSH}",
        "a \"git-upload-pack '~ada/My Project/v3%20x'\"",
        "a git-upload-archive /srv/app",
        "a 'git-lfs-authenticate acme/app.git upload'",
        "-oControlPath=/tmp/a a 'git-lfs-transfer acme/app.git upload'",
    ],
    "asks, and can be remembered": [
        f"-i key -o 'IdentitiesOnly yes' a {PUSH}",
        f"a -v {PUSH}",
        f"-o SendEnv=GIT_PROTOCOL -F /dev/null -J b:22 a {PUSH}",
        "a uptime",
        "a 'cd app && make test'",
        "-x -oPermitLocalCommand=no -oRemoteCommand=none '-oForwardX11 no' -- a scp -t .",
    ],
    "asks each time": [
        *(
            "a",
            "-T a",
            "-s a sftp",
            "-G a",
            "a sh",
            "a 'true; sh'",
            "a 'git-rece?ve-pac? app'",
            "a '$X app'",
        ),
        *("-N -L 1:b:22 a", "-M -S sock a true", "-A a true", "-oSetEnv=A=b a true"),
        "a \"git-upload-pack 'a'; id\"",
        "a \"git-upload-pack '../a'\"",
    ],
    "gets no key": [
        *(f"{option} a true" for option in ("-F config", "-I a.so", "-vFconfig", "-J 'a;b'")),
        *(f"a -o{name}=x true" for name in ("ProxyCommand", "LocalCommand", "pkcs11provider")),
        *(f"-o {name}=x a" for name in ("KnownHostsCommand", "SecurityKeyProvider", "Include")),
        "-o '\"ProxyCommand\" x' a",
        "-o 'User=a\nProxyCommand=x' a",
        "-o IdentityAgent=/run/a.sock a",
        "-o 'HostName=$(x)' a",
        f"'$(x)' {PUSH}",
        f"-- -oProxyCommand=x {PUSH}",
        *(f"{option} a {PUSH}" for option in ("-t", "-M", "-oSetEnv=A=b", "-oSendEnv=*")),
        *(
            f"a {shlex.quote(command)}"
            for command in (
                "/usr/bin/git-receive-pack 'app'",
                "git-receive''-pack 'app'",
                "git-receive-pack 'app'; id",
                "git-receive-pack 'app'\nid",
                "git-receive-pack 'a' 'b'",
                "git-receive-pack '--help'",
                "git-receive-pack '/-x'",
                "git-receive-pack 'a -x'",
                "git-receive-pack 'acme/../other'",
                "git-receive-pack 'acme/%2e%2e/other'",
                "git-receive-pack '$(id)'",
                "git-lfs-authenticate app upload more",
            )
        ),
    ],
}


def ssh(words, **more):
    return ExecRequest(program="/usr/bin/ssh", argv=["ssh", *shlex.split(words)], cwd="/", **more)


@pytest.fixture(scope="module")
def starter():
    return Policy.parse("starter()")


@pytest.mark.parametrize("use", USES)
def test_each_use_gets_its_own_verdict(starter, use):
    for words in USES[use]:
        verdict = starter(request := ssh(words))
        assert verdict.ask == (use != "git's own"), words
        assert (verdict.action == "escalate") == verdict.reads_git == (use != "gets no key"), words
        assert (verdict.grant is not None) == use.startswith("asks"), words
        if use.startswith("asks"):
            assert scope_of(request).exact == use.endswith("remembered"), words


def test_gits_probe_needs_no_key_and_the_sandboxs_own_ssh_is_never_gits(starter):
    git = ExecRequest(program="/usr/bin/git", argv=["git"], cwd="/")
    verdict = starter(ssh("-G -o SendEnv=GIT_PROTOCOL a", parent=git))
    assert (verdict.action, verdict.ask) == ("run", False)
    verdict = starter(ssh(f"a {PUSH}", _writable=lambda _: True))
    assert verdict.ask and verdict.grant is not None


def test_the_users_own_rules_still_ask_deny_and_confine():
    def verdict(terms):
        return Policy.parse(f'starter()\nrule("ssh", {terms})')(ssh(f"a {PUSH}"))

    assert verdict('action="deny"').action == "deny"
    assert verdict("ask=True").ask and verdict("ask=True").reads_git
    granted = 'action="escalate", grant=grant(read=["~/keys"])'
    assert verdict(granted).grant is None and verdict(granted).reads_git
    assert verdict(f'ssh_use="git", {granted}').grant.read == ("~/keys",)


@pytest.mark.parametrize(
    ("terms", "problem"),
    [
        ('"ssh", ssh_use="git"', 'applies only with action="escalate"'),
        ('"scp", ssh_use="git", action="escalate"', "only to a rule for ssh"),
        ('"ssh", ssh_use="gti", action="escalate"', "did you mean 'git'"),
    ],
)
def test_a_mistaken_rule_is_named(terms, problem):
    with pytest.raises(RulesError, match=problem):
        Policy.parse(f"rule({terms})")


WORDS = ["-p", "7", "-p8", "-4p9", "-l", "-lada", "--", "a", "b", "-oPort=5", "-o", "User b", "-v"]


@given(st.lists(st.sampled_from(WORDS), max_size=5))
def test_the_real_ssh_reads_the_same_destination_and_options(words):
    def settings(*words):
        done = subprocess.run(["ssh", "-GTFnone", *words], capture_output=True)
        return done.returncode or done.stdout

    command = SshCommand.read(words)
    if command.destination and not command.objection:
        options = [word for option in command.options for word in option.words]
        assert settings(*options, "--", command.destination) == settings(*words)
