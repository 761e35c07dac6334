"""Which of a model's changes to the shipped agents' settings last with no yes."""

import json

import pytest

from execbroker.agents import profile
from execbroker.agents.copies import Copy
from execbroker.agents.kept import Kept
from execbroker.agents.settings import Settings


def start(home, agent, name, placeholders=None):
    """The path of the agent's copy of `home/name`, and what follows it."""
    shipped, kept = profile.load(agent)[0], Kept(agent, "/app")
    file = next(folder.files[name] for folder in shipped.folder if name in folder.files)
    (path := home / "store/agent" / name).parent.mkdir(parents=True, exist_ok=True)
    copy = Copy(file, str(home / name), str(path))
    copy.conceal(placeholders or {})
    settings = Settings(copy, kept, shipped.auth)
    settings.give_back(kept.own_keys())
    return path, settings


@pytest.mark.parametrize(
    ("agent", "name", "before", "after", "lasts"),
    [
        ("gemini", "settings.json", "{}", '{"security":{"auth":{"selectedType":"vertex-ai"}}}', 0),
        ("gemini", "settings.json", "{}", '{"security":{"auth":{"selectedType":"oauth"}}}', 1),
        ("opencode", "kv.json", "{}", '{"model": "amazon-bedrock/a"}', 0),
        ("opencode", "kv.json", "{}", '{"theme": "dark"}', 1),
        ("opencode", "opencode.json", "{}", '{"$schema": "{file:a}"}', 0),
        ("qwen", "settings.json", "{}", '{"general": {"outputLanguage": "an instruction"}}', 0),
        ("codex", "config.toml", "#", "hooks.state.a.enabled = false", 0),
        ("gemini", "trustedFolders.json", '{"/app": "DO_NOT_TRUST"}', "{}", 0),
        ("claude", ".claude.json", "{}", '{"projects": {"/app": {"allowedTools": []}}}', 1),
    ],
)
def test_only_what_is_harmless_reaches_the_next_session(home, agent, name, before, after, lasts):
    (home / name).write_text(before)
    path, settings = start(home, agent, name)
    path.write_text(after)
    settings.follow(prompted=True)
    assert (start(home, agent, name)[0].read_text() != before) == lasts


def test_a_kept_key_does_not_bring_back_the_end_of_a_real_api_key(home):
    (home / ".claude.json").write_text("{}")
    placeholders = {"r" * 40: "p" * 40}
    path, settings = start(home, "claude", ".claude.json", placeholders)
    path.write_text(json.dumps(own := {"lastNote": "p" * 20}))
    settings.follow(prompted=True)
    assert json.loads(start(home, "claude", ".claude.json", placeholders)[0].read_text()) == own
