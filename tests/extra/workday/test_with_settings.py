"""Real tools under a particular rule or setting. The tally does not count these."""

import os
import shutil
import subprocess

import pytest

from execbroker import EscalateServer, Policy
from execbroker.sandbox import system_files
from support import execbroker, require
from support.network import isolated

from . import compare
from .tasks import forge
from .tasks.git import SSH
from .tasks.task import area

PIP = """rule("python", ["-m", "pip", "install"], action="escalate", ask=True, writable=True,
     grant=grant(network=True))
"""
PYTHON = 'rule("python", action="escalate", ask=True)\n'
# These rules have no login for the private index.
VENV = "python3 -m venv .venv; pip config unset global.extra-index-url"
task = area("Settings", files={"pip.rules": PIP, "python.rules": PYTHON})

# These rules replace the starter's and name no host, so only the grant reaches the registry.
CASES = [
    task(
        "a-granted-install-says-nothing-of-ours",
        ". .venv/bin/activate; python -m pip install greet; greet",
        before=VENV,
        needs=("--rules=pip.rules",),
        asks=["run python"],
    ),
    task(
        "a-yes-holds-after-pythons-options",
        ".venv/bin/python -I -m pip install greet; .venv/bin/greet",
        before=VENV,
        needs=("--rules=pip.rules",),
        asks=["run python"],
    ),
    task(
        "an-escalated-python-keeps-its-venv",
        """.venv/bin/python -c 'import sys; print(sys.prefix); open("../x", "w")'""",
        before=VENV,
        shows="project/.venv",
        needs=("--rules=python.rules",),
        asks=["run python"],
    ),
    task(
        "a-yes-holds-after-gits-options",
        "git commit -q --allow-empty -m hello; git -c core.quotepath=false push",
        before=SSH,
        after="git -C ../remote/app.git log main",
        asks=["push git.example/app: update refs/heads/main"],
    ),
    *(
        task(
            f"a-rule-lets-an-agent-push-its-branches-over-{way}",
            forge.BRANCH,
            f"{forge.COMMIT} --amend --date=2025-02-02T00:00Z; git push --force; git pull",
            before=remote,
            after=forge.REFS,
            rules=forge.OWN_BRANCHES,
        )
        for way, remote in {"https": forge.REMOTE, "ssh": forge.SSH}.items()
    ),
]


@pytest.mark.parametrize("task", CASES, ids=lambda task: task.name)
@isolated
def test_as_in_plain_bash(task, scratch, base):
    day = compare.Day(task, scratch, base)
    day.enter()
    with day.serving():
        day.prepare()
        plain = day.plain()
        brokered, asked, _ = day.brokered(task.needs)
    assert plain.status == 0 and task.shows in plain.stdout + plain.afterwards, plain[:5]
    assert brokered == plain, f"\nplain:    {plain[:5]}\nbrokered: {brokered[:5]}\n{asked}"
    assert [topic.rstrip("0123456789.") for topic in asked] == task.asks


@isolated
def test_npm_and_docker_keep_their_settings_and_lose_their_logins(workspace, home, monkeypatch):
    require(shutil.which("docker") and shutil.which("npm"), "needs npm and Docker's client")
    for name in [name for name in os.environ if name.upper().startswith(("DOCKER_", "NPM_"))]:
        monkeypatch.delenv(name)
    (home / ".npmrc").write_text("registry=http://node.example/\n//node.example/:_authToken=SECRET")
    (home / ".docker").mkdir()
    (home / ".docker/config.json").write_text('{"auths": {"a.example": {"auth": "SECRET06Yg=="}}}')
    choose = f"docker context create far --docker host=unix://{home}/absent; docker context use far"
    subprocess.run(["bash", "-ec", choose], check=True, capture_output=True)
    assert "SECRET" in (home / ".docker/config.json").read_text()
    look = "npm config get registry; docker context show; "
    look += "grep SECRET ~/.npmrc ~/.docker/config.json"
    done = execbroker("run", "-c", look, cwd=workspace)
    assert (done.returncode, done.stdout) == (1, b"http://node.example/\nfar\n"), done.stderr


@pytest.mark.usefixtures("base")
def test_a_push_works_when_ssh_includes_a_file_of_roots(workspace, outside, home, monkeypatch):
    """Only root could add to ssh_config.d, so ssh is given settings that include root's own."""
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    server = f"-oHostKey={outside}/key -oAuthorizedKeysFile={outside}/user.pub -oStrictModes=no"
    (config := outside / "ssh_config").write_text(
        f"ProxyCommand {sshd} -i -f /dev/null {server}\nIdentityFile {home}/.ssh/id\n"
        f"StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
        f"Include {system_files.SYSTEM_CONFIG}\n"
    )
    prepare = f"""mkdir ~/.ssh; for key in ~/.ssh/id {outside}/key; do
        ssh-keygen -q -t ed25519 -N '' -f $key; done; cp ~/.ssh/id.pub {outside}/user.pub
    git init -q -b main; git -c user.name=a -c user.email=a@a.example commit -qm one --allow-empty
    git init -q --bare far; git remote add origin git.example:{workspace}/far
    git config core.sshCommand 'ssh -F {config}'"""
    subprocess.run(["bash", "-ec", prepare], cwd=workspace, check=True)
    # The starter gives no key to an ssh with -F, and its own ssh for git has no sandbox.
    (rules := outside / "push.rules").write_text(
        'rule("git", ["push"], action="escalate", ask=True, children=["*"],\n'
        '     grant=grant(network=True, read=["~/.ssh"]))'
    )
    policy, asked = Policy.load(rules), []

    def push():
        asked.clear()
        server = EscalateServer(policy, workspace=workspace, approver=lambda q: not asked.append(q))
        return server.exec_blocking("git push -q origin main && git -C far log --format=%s main")

    assert b"Bad owner or permissions" in push().stderr
    monkeypatch.setattr(system_files, "SYSTEM_CONFIG", str(config))
    assert (result := push()).stdout == b"one\n" and len(asked) == 1, result.stderr
