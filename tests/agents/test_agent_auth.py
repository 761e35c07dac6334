"""What a chosen provider adds to a profile."""

import subprocess

import pytest

from execbroker.agents import profile
from execbroker.agents.auth import Chosen
from execbroker.errors import BrokerError
from support import EXECBROKER, script, wait_until

CONFIG = """\
[default]
region = us-west-2
[profile models]
source_profile = base
region = eu-west-1
[profile base]
source_profile = models
"""
PROFILE = """
variables = ["HELPER_*"]
[[auth]]
when = ["USE_CLOUD"]
aws = true
"""


def test_only_a_chosen_provider_opens_hosts_and_a_label_is_one_word(home, monkeypatch):
    shipped, _ = profile.load("claude")
    monkeypatch.setenv("ANTHROPIC_FOUNDRY_RESOURCE", "shop")
    monkeypatch.setenv("CLAUDE_CODE_USE_FOUNDRY", "0")

    def added():
        return Chosen(shipped, [], str(home), []).profile.hosts[len(shipped.hosts) :]

    assert "shop.services.ai.azure.com:443" not in added()
    monkeypatch.setenv("CLAUDE_CODE_USE_FOUNDRY", "1")
    assert "shop.services.ai.azure.com:443" in added()
    monkeypatch.setenv("ANTHROPIC_FOUNDRY_RESOURCE", "*")
    assert not [host for host in added() if "azure" in host]


def test_the_agent_alone_reads_its_one_aws_profile_as_it_is_by_now(
    home, outside, workspace, monkeypatch
):
    program = script(outside / "helper", 'eval "$1"', "#!/bin/bash")
    script(home / ".config/execbroker/agents/helper.toml", f'program = "{program}"{PROFILE}', None)
    script(home / ".config/execbroker/rules/own.rules", "", None)
    script(home / ".aws/config", CONFIG, None)
    keys = "[default]\nkey = dummy-other\n[base]\nkey = dummy-{}\n"
    credentials = script(home / ".aws/credentials", keys.format("first"), None)
    for name, value in {"USE_CLOUD": "1", "AWS_PROFILE": "models", "HELPER_TOKEN": "dummy"}.items():
        monkeypatch.setenv(name, value)
    commands = """
        echo "$HELPER_TOKEN $(<~/.aws/credentials)" >before
        for i in {1..600}; do [[ $(<~/.aws/credentials) = *second* ]] && break; sleep 0.1; done
        echo "$(<~/.aws/credentials)" >after; cat ~/.aws/credentials >child; env >>child
        """
    with subprocess.Popen([*EXECBROKER, "agent", "helper", commands], cwd=workspace):
        before = workspace / "before"
        wait_until(lambda: before.exists() and before.read_text(), 60)
        script(home / "new", keys.format("second"), None).rename(credentials)
    assert before.read_text() == "dummy [base]\nkey = dummy-first\n"
    assert (workspace / "after").read_text() == "[base]\nkey = dummy-second\n"
    assert "dummy" not in (workspace / "child").read_text()


def test_a_link_in_the_workspace_lends_no_file_from_outside(home, workspace, monkeypatch):
    key = script(workspace / "keys/key.json", "dummy-own", None)
    monkeypatch.setenv("CLAUDE_CODE_USE_VERTEX", "1")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
    chosen = Chosen(profile.load("claude")[0], [], str(home), [str(workspace)])
    script(home / "private/key.json", "dummy-secret", None)
    key.parent.rename(workspace / "moved")
    key.parent.symlink_to(home / "private")
    chosen._renew()
    with open(chosen.lent[str(key)]) as lent:
        assert lent.read().strip() == "dummy-own"


def test_a_file_in_the_workspace_chooses_no_aws_account(home, workspace, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", "1")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(workspace / "aws-config"))
    with pytest.raises(BrokerError, match=r"commands could write .*aws-config"):
        Chosen(profile.load("claude")[0], [], str(home), [str(workspace)])
