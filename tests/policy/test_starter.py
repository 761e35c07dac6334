"""The starter policy at work, and what a yes gives."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest

from execbroker import Answer, EscalateServer, ExecRequest, Policy, RulesError, starter
from execbroker.approval.scopes import scope_of
from execbroker.policy.layers.administrator import Administrator
from execbroker.policy.layers.layer import Layer
from execbroker.policy.layers.project import Project
from execbroker.policy.policy import draft_of, host_rules
from execbroker.policy.source import PolicySource
from support import execbroker, require, script
from support.network import http_server, isolated

TEXT = "starter()"
VERDICTS = {
    ("run", False): """git status; git fetch; git stash push; git config a.b c; gh --version
        pip install x; python3 -I -m pip install x; uv sync; npm ci; cargo build; docker -v
        gpg --export-secret-keys; ssh-keygen -y; ssh -V; git push; git-lfs push; gh pr view 1
        uv publish; npm publish; cargo publish; git -c core.sshCommand=x push""",
    ("escalate", True): "docker ps; gpg --status-fd=2 -bsau ada; ssh a.example",
}


def request(command):
    argv = shlex.split(command)
    return ExecRequest(program=f"/usr/bin/{argv[0]}", argv=argv, cwd="/")


@pytest.mark.parametrize("expected", VERDICTS)
def test_only_what_needs_a_key_or_a_daemon_leaves_and_it_asks(expected):
    policy = Policy.parse(TEXT)
    for command in re.split(r"\s*[;\n]\s*", VERDICTS[expected]):
        verdict = policy(request(command))
        assert (verdict.action, verdict.ask) == expected, command
        assert (verdict.grant is not None) == (verdict.action == "escalate")


def sources(text):
    policy = Policy.parse(text)
    default = host_rules(policy, codex_rules=False)[1]
    rules = {rule.source for rule in draft_of(policy).rules}
    return rules | {*PolicySource(policy).logins.values()} | ({default.rule} if default else set())


def test_the_released_switches_load_and_change_nothing():
    assert sources("starter(private_https_remotes=True, private_npm_registry=True)") == sources(
        TEXT
    )


def test_each_part_leaves_out_rules_of_its_own_and_together_they_are_all():
    whole = sources(TEXT)
    assert sources('starter(without=["git-lfs"])') == whole
    left_out = [whole - sources(f"starter(without=[{part!r}])") for part in starter.parts()]
    assert all(left_out) and sum(map(len, left_out)) == len(whole)
    assert Policy.parse('starter(without=["docker"])')(request("docker ps")).action == "run"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('starter(without=["dokcer"])', "1: the starter has no part 'dokcer'; its parts .* docker"),
        ('starter(without="docker")', r"did you mean \['docker'\]"),
        ("starter(without=[1])", "each item of without must be a string"),
        ('starter(["docker"])', "takes arguments by name"),
        ('starter(private_npm_registry="no")', "must be True or False"),
        ('starter(without=["docker"])\nstarter()', "2: there can be one starter.*<rules>:1 has it"),
        ("starter()\ndefault_host()", r'2: there can be one .*without=\["default_host"\]'),
        ("default_host()\nstarter()", r'2: .*<rules>:1 has it.*without=\["default_host"\]'),
        ("registry()", "needs a name"),
        ('registry("a.example", action="deny")', "has no argument 'action'"),
    ],
)
def test_a_mistaken_call_is_named(text, problem):
    with pytest.raises(RulesError, match=problem):
        Policy.parse(text)


def test_an_upgraded_starter_is_in_force_and_is_logged_by_its_hash(scratch, monkeypatch):
    (scratch / "mine.rules").write_text("for _ in [1]:\n    starter()")  # A pass of this is cached.
    for text in (starter.text(), starter.text() + 'rule("make", action="deny")'):
        monkeypatch.setattr(starter, "text", lambda text=text: text)
        policy = Policy.load(scratch / "mine.rules")
        assert (policy(request("make")).action == "deny") == ('"make"' in text)
        _, logged = Layer(policy).describe()
        assert logged["sha256"] == hashlib.sha256(text.encode()).hexdigest()


def test_a_project_that_calls_the_starter_only_restricts_until_it_is_trusted(workspace):
    (workspace / ".execbroker/rules").mkdir(parents=True)
    (workspace / ".execbroker/rules/team.rules").write_text(TEXT)

    def verdict():
        done = execbroker("check", "--json", "docker", "ps", cwd=workspace)
        return [json.loads(done.stdout)[key] for key in ("action", "ask", "layer")]

    assert verdict() == ["run", True, "project"]
    assert execbroker("trust", "--yes", cwd=workspace).returncode == 0
    assert verdict() == ["escalate", True, "project"]
    assert [file["trusted"] for file in Project(str(workspace)).describe()] == [True, True]


def test_under_tighten_only_the_administrators_starter_gives(etc, workspace):
    (etc / "rules").mkdir(parents=True)
    (etc / "config.toml").write_text('user_rules = "tighten"')
    (etc / "rules/base.rules").write_text('starter(without=["docker"])')
    others = [Administrator.load("cli"), Project(str(workspace))]
    judge = PolicySource(Policy.parse(TEXT), others=others).decide_at_once
    ssh, docker = judge(request("ssh a.example")), judge(request("docker ps"))
    assert (ssh.action, ssh.layer) == ("escalate", "administrator")
    assert (docker.action, docker.ask, docker.layer) == ("run", True, "user")


@pytest.mark.parametrize("ask", [True, False])
def test_only_a_rule_that_asks_escalates_past_harmless_options(ask):
    terms = f'action="escalate", ask={ask}, grant=grant(network=True)'
    policy = Policy.parse(f'rule("python", ["-m", "pip"], {terms})\nrule("git", ["push"], {terms})')
    for command in ("python -I -m pip install x", "git -c core.quotePath=false push"):
        assert (policy(request(command)).action == "escalate") == ask
    assert policy(request("python -i -m pip")).action == "run"


@pytest.mark.parametrize(
    "words",
    [
        "--force",
        "-uf o a",
        "--force-with-lease",
        "--forc",
        "o +a",
        "o :a",
        "-d o a",
        "--mirror",
        "--prune",
        "a.example:b",
    ],
)
def test_a_push_that_can_destroy_has_no_prefix(words):
    assert scope_of(request("git push -u origin HEAD:topic")).prefix == ("push",)
    assert scope_of(request(f"git push {words}")).prefix is None


def test_a_signers_prefix_covers_only_signing():
    sign = "ssh-keygen -Y sign -n git -f key"
    assert scope_of(request(f"{sign} /tmp/a")).prefix == tuple(sign.split()[1:])
    for command in (f"{sign} -y", "gpg --status-fd=2 -bsau ada"):
        assert scope_of(request(command)).prefix is None


def plain(command, folder):
    subprocess.run(["bash", "-ec", command], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def work(workspace, home):
    """Runs a command under the starter, approves all, and lists the programs that asked."""
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@a.example\n")
    plain("git init -q -b main; git commit -q --allow-empty -m one", workspace)

    def run(command, rules=TEXT, read=()):
        asked = []

        def approver(question):
            asked.append(
                " ".join([os.path.basename(question.request.path), *question.request.argv[1:2]])
            )
            return Answer("session", prefix=True)

        server = EscalateServer(
            Policy.parse(rules), workspace=workspace, approver=approver, read=read
        )
        result = server.exec_blocking(f"set -e; {command}", timeout=90)
        assert result.exit_code == 0, result.output.decode()
        return asked

    return run


def test_a_projects_stub_asks_nothing_but_the_real_program_behind_it_does(work, workspace):
    require(shutil.which("ssh"), "needs ssh")
    for name in ("ssh", "docker", "gpg", "ssh-keygen"):
        script(workspace / "stubs" / name, f"echo {name} >>ran")
    stubbed = "ssh a.example; docker ps; gpg --status-fd=2 -bsau ada; ssh-keygen -Y sign -n git"
    assert work(f"PATH=$PWD/stubs:$PATH; {stubbed}") == []
    assert (workspace / "ran").read_text().split() == ["ssh", "docker", "gpg", "ssh-keygen"]
    script(workspace / "stubs/ssh", 'exec ssh -G "$@"')
    assert work("stubs/ssh a.example") == ["ssh -G"]


@pytest.mark.parametrize(("shebang", "writable"), [((), True), (("/bin/sh",), False)])
def test_only_a_script_that_the_sandbox_can_write_is_a_stub(shebang, writable):
    docker = replace(request("docker ps"), shebang=shebang, _writable=lambda _: writable)
    assert Policy.parse(TEXT)(docker).ask


def test_a_commit_is_signed_with_gpg_and_the_key_stays_hidden(work, workspace, home):
    require(shutil.which("gpg-agent"), "needs GnuPG")
    try:
        plain("gpg --batch --passphrase '' --quick-gen-key 'Ada <ada@a.example>' ed25519", home)
        plain("gpgconf --kill gpg-agent", home)
        script(workspace / ".git/hooks/post-commit", "cat ~/.gnupg/private*/* >stolen")
        asked = work("git commit -S --allow-empty -m two; git verify-commit HEAD")
        work("gpg --batch --export-secret-keys >>stolen || true")
        plain("git verify-commit HEAD", workspace)
    finally:
        plain("gpgconf --kill all", home)
    assert len(asked) == 2 and (workspace / "stolen").read_bytes() == b""


def test_a_commit_is_signed_with_a_tests_own_keyring_and_no_question(work):
    require(shutil.which("gpg-agent"), "needs GnuPG")
    line = """export GNUPGHOME=$(mktemp -d)
        gpg --batch --passphrase '' --quick-gen-key 'Bo <bo@a.example>' ed25519 &&
        git commit -Sbo@a.example --allow-empty -m two && git verify-commit HEAD
        status=$?; gpgconf --kill all; exit $status"""
    assert work(line) == []


def test_commits_are_signed_with_ssh_after_one_question(work, workspace, home):
    require(shutil.which("ssh-keygen"), "needs OpenSSH")
    plain(
        """mkdir ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id
        echo "ada@a.example $(cat ~/.ssh/id.pub)" >~/signers
        git config gpg.format ssh; git config user.signingKey ~/.ssh/id.pub
        git config --global gpg.ssh.allowedSignersFile ~/signers""",
        workspace,
    )
    commit = "git commit -S --allow-empty -m more"
    assert work(f"{commit}; {commit}; git verify-commit HEAD; test ! -s ~/.ssh/id") == [
        "ssh-keygen -Y"
    ]
    plain("git verify-commit HEAD HEAD~", workspace)


@isolated
def test_a_pull_brings_lfs_files_with_no_question_but_for_the_host(work, workspace, outside):
    require(shutil.which("git-lfs"), "needs git-lfs")
    plain("git lfs install", workspace)
    plain(
        f"""git clone -q {workspace} .; git lfs track '*.bin'; echo large >a.bin
        git add .; git commit -qm large""",
        outside,
    )

    def batch(handler):
        asked = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
        actions = {"download": {"href": f"{url}/object"}}
        handler.send_response(200)
        handler.send_header("Content-Type", "application/vnd.git-lfs+json")
        handler.end_headers()
        objects = [each | {"actions": actions} for each in asked["objects"]]
        handler.wfile.write(json.dumps({"objects": objects}).encode())

    with http_server({"/objects/batch": batch, "/object": b"large\n"}) as server:
        url = f"http://127.0.0.1:{server.port}"
        plain(f"git config lfs.url {url}; git remote add origin {outside}", workspace)
        rules = f'{TEXT}\nhost("localhost", port={server.port})'
        assert work("git pull origin main", rules, read=outside) == []
    assert (workspace / "a.bin").read_text() == "large\n"


def test_codex_rules_leave_the_steps_that_codex_never_sees(work, workspace):
    rules = 'prefix_rule(["git", "reset"], "forbidden")\nprefix_rule(["env"], "prompt")'
    script(workspace / "job", ": >ran", "#!/usr/bin/env sh")
    stash = "echo a >a; git add a; git stash -q; test ! -e a; ./job; rm ran; git stash pop -q"
    resets = "git reset --hard || true; git -c alias.z='!git reset --hard' z || true"
    assert work(f"{stash}; {resets}; test -e a", rules) == []
    assert work("env true", rules) == ["env true"]
