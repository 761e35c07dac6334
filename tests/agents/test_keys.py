"""Which of an agent's secrets become placeholders, and what its copies of settings hold."""

import json

import pytest

from execbroker import SettingsError
from execbroker.agents import profile
from execbroker.agents.copies import Copy
from execbroker.agents.launch import Agent
from execbroker.setup import make_setup
from support import execbroker, script

KEY = "sk-ant-api03-" + "Dummy0Key1" * 4
OTHER = "dummy-key-of-a-provider"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in profile.names():
        shipped, _ = profile.load(name)
        for variable in (*shipped.secrets, *shipped.endpoints, "CLAUDE_CONFIG_DIR", "CODEX_HOME"):
            monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def keys(home, workspace):
    """For each variable and header, the hosts that a shipped profile lets the key go to."""

    def keys(name, own=""):
        script(home / f".config/execbroker/agents/{name}.toml", f'program = "true"\n{own}', None)
        agent = Agent(name, [])
        try:
            found = agent.fit(make_setup(workspace=workspace)).agent.keys
        finally:
            agent.finish()
        return {(key.name, key.header): list(key.hosts) for key, _ in found}

    return keys


def test_only_an_api_key_opens_a_host(keys, monkeypatch):
    for name in ("CLAUDE_CODE_OAUTH_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "ollama")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://models.example:4000/v1")
    assert keys("claude") == {}
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    use, own = ("ANTHROPIC_AUTH_TOKEN", "Authorization"), "http://models.example:4000"
    assert keys("claude") == {use: ["api.anthropic.com:443", own]}
    assert keys("claude", 'hosts = ["moved.example:443"]') == {use: ["moved.example:443", own]}
    assert keys("claude", 'real_keys = ["ANTHROPIC_AUTH_TOKEN"]') == {}
    assert keys("claude", "secrets = []") == {}
    with pytest.raises(SettingsError, match="header Host cannot carry"):
        keys("claude", 'keys.A.headers = ["Host"]')


def test_a_providers_key_goes_only_to_that_provider(keys, home, monkeypatch):
    for name in ("ONE", "TWO", "SIGNED"):
        monkeypatch.setenv(name, f"{OTHER}-{name}")
    settings = """
        model_providers.one = { base_url = "https://one.example/v1", env_key = "ONE" }
        model_providers.two = { base_url = "https://two.example", env_http_headers.api-key = "TWO" }
        model_providers.built_in = { env_key = "SIGNED" }
    """
    script(home / ".codex/config.toml", settings, None)
    assert keys("codex") == {
        ("ONE", "Authorization"): ["one.example:443"],
        ("TWO", "api-key"): ["two.example:443"],
    }


def test_a_placeholder_is_never_saved_as_a_login(home):
    (store := home / "store/agent").mkdir(parents=True)
    copy = Copy(profile.File(login=True, save=("*",)), f"{home}/auth.json", f"{store}/auth.json")
    copy.conceal({KEY: "the-placeholder"})
    (store / "auth.json").write_text('{"key": "the-placeholder"}')
    assert copy.finish() is None
    assert json.loads((home / "auth.json").read_text()) == {"key": KEY}


def test_the_agent_has_placeholders_and_an_approved_key_stays_approved(
    home, outside, workspace, monkeypatch
):
    program = script(outside / "fake", 'eval "${@: -1}"', "#!/bin/bash")
    script(home / ".config/execbroker/agents/claude.toml", f'program = "{program}"', None)
    script(home / ".config/execbroker/rules/own.rules", "", None)
    settings = {"env": {"ANTHROPIC_AUTH_TOKEN": OTHER}}
    script(home / ".claude/settings.json", json.dumps(settings), None)
    answers = {"approved": [KEY[-20:]]}
    script(home / ".claude.json", json.dumps({"customApiKeyResponses": answers}), None)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    commands = """
        cd ~/.claude; echo "$ANTHROPIC_API_KEY"; echo "$(<.claude.json)"; echo $(<settings.json)
        echo "$(<.claude.json)" | { read -r text; echo "${text/approved/rejected}" >.claude.json; }
        cd - >/dev/null; printenv ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN
    """
    done = execbroker("agent", "claude", commands, text=True, cwd=workspace)
    held, remembered, copied = done.stdout.splitlines()
    assert KEY[-20:] not in done.stdout and OTHER not in done.stdout
    assert held.startswith("sk-ant-api03-") and len(held) == len(KEY)
    assert json.loads(remembered)["customApiKeyResponses"] == {"approved": [held[-20:]]}
    assert len(json.loads(copied)["env"]["ANTHROPIC_AUTH_TOKEN"]) == len(OTHER)
    saved = json.loads((home / ".claude.json").read_text())
    assert saved["customApiKeyResponses"] == {"rejected": [KEY[-20:]]}
    assert json.loads((home / ".claude/settings.json").read_text()) == settings
