"""Which program runs as the agent, behind a shim or under an overlay."""

import os

import pytest

from execbroker.agents.entry import EntryPoint
from execbroker.agents.profile import SHIPPED
from execbroker.errors import BrokerError
from support import execbroker, script

ASDF = '# asdf-plugin: nodejs 9.0.0\n# asdf-plugin: nodejs 10.0.0\nexec asdf exec "helper" "$@"'


@pytest.fixture
def command(home, workspace, monkeypatch):
    monkeypatch.chdir(workspace)

    def command(path):
        monkeypatch.setenv("PATH", f"{path.parent}:/usr/bin:/bin")
        entry = EntryPoint("helper", str(path), f"{SHIPPED}/helper.toml", [str(workspace)])
        return entry.command([])

    return command


def installed(folder):
    return [str(script(folder / each / "bin/helper", "", None)) for each in ("9.0.0", "10.0.0")]


@pytest.fixture(autouse=True)
def no_manager_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("ASDF_", "MISE_"))]:
        monkeypatch.delenv(name)


def test_asdf_goes_by_the_users_default_or_else_the_newest(command, home, workspace, monkeypatch):
    old, new = installed(home / ".asdf/installs/nodejs")
    shim = script(home / ".asdf/shims/helper", ASDF)
    (workspace / ".tool-versions").write_text("nodejs 9.0.0\n")
    assert command(shim) == (new,)
    (home / ".tool-versions").symlink_to(workspace / ".tool-versions")
    assert command(shim) == (new,)
    (home / ".tool-versions").unlink()
    (home / ".tool-versions").write_text("\nnodejs 8.0.0 9.0.0 # 10.0.0\n")
    assert command(shim) == (old,)
    monkeypatch.setenv("ASDF_NODEJS_VERSION", "10.0.0")
    assert command(shim) == (new,)


def test_mise_is_not_run_if_commands_can_write_its_settings(command, home, workspace):
    old, new = installed(home / "mise/installs/node")
    mise = script(home / "bin/mise", f"pwd >{home}/asked; echo {old}")
    (shim := home / "mise/shims/helper").parent.mkdir()
    shim.symlink_to(mise)
    assert command(shim) == (old,)
    assert (home / "asked").read_text() == f"{home}\n"
    (home / "asked").unlink()
    (config := home / ".config/mise").mkdir(parents=True)
    (config / "config.toml").symlink_to(workspace / "tools.toml")
    assert command(shim) == (new,)
    assert not (home / "asked").exists()


def test_a_script_that_only_starts_the_agent_is_followed(command, home):
    old, _ = installed(home / "versions")
    assert command(script(home / "bin/helper", f'exec "{old}" "$@"')) == (old,)
    with pytest.raises(BrokerError, match="only starts the real helper"):
        command(script(home / "bin/helper", f'export A=1\nexec "{old}" "$@"'))


@pytest.mark.parametrize("record", ["", "[]", '{"package": "gone", "platform": {"node": "1"}}'])
def test_a_shim_that_leads_nowhere_is_named(command, home, record):
    script(home / ".volta/tools/user/bins/helper.json", record, None)
    (shim := home / ".volta/bin/helper").parent.mkdir()
    shim.symlink_to(script(home / ".volta/bin/volta-shim", ""))
    with pytest.raises(BrokerError, match="leads to no installed program"):
        command(shim)


@pytest.fixture
def helper(home, workspace, monkeypatch):
    """An agent in ~/.local/bin that evaluates its argument."""
    script(home / ".config/execbroker/agents/helper.toml", 'secrets = ["HELPER_LOGIN"]', None)
    script(home / ".config/execbroker/rules/own.rules", "", None)
    monkeypatch.setenv("PATH", f"{home}/.local/bin:/usr/bin:/bin")
    monkeypatch.setenv("HELPER_LOGIN", "dummy-key")
    monkeypatch.chdir(workspace)
    return script(home / ".local/bin/helper", 'eval "$1"', "#!/usr/bin/env bash")


def test_a_commands_copy_over_the_agent_is_not_what_starts(helper, workspace):
    script(workspace / "update", ": >planted")
    done = execbroker("agent", "helper", f"install update {helper}; /bin/cat {helper}", text=True)
    assert "planted" in done.stdout, done.stderr
    done = execbroker("agent", "helper", "echo $HELPER_LOGIN", text=True)
    assert done.stdout == "dummy-key\n", done.stderr
    assert not (workspace / "planted").exists()


def test_a_shim_into_the_workspace_is_refused(helper, workspace):
    script(helper, f'exec {script(workspace / "agent", ": >ran")} "$@"')
    done = execbroker("agent", "helper", text=True)
    assert done.returncode == 125 and "commands could change" in done.stderr
    assert not (workspace / "ran").exists()


def test_a_rule_knows_the_agent_by_its_shims_name(helper, home, workspace):
    script(helper, f'exec {script(home / "lib/cli", ": >ran")} "$@"')
    script(home / ".config/execbroker/rules/own.rules", 'rule("helper", action="deny")', None)
    assert "helper may not start" in execbroker("agent", "helper", text=True).stderr
    assert not (workspace / "ran").exists()
