"""`execbroker status` and `execbroker stop` on each real agent, in the middle of a command."""

import json
import subprocess
from pathlib import Path

import pytest
from drivers import DRIVERS, PORT, write
from scripted_model import scripted_model

from support import execbroker, records, sleeping, wait_until
from support.network import isolated


@pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.name)
@isolated
def test_status_shows_the_models_command_and_stop_ends_it_all(driver, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    write(home / ".config/execbroker/rules/own.rules", "")
    agent = driver(home, workspace)
    tag = f"90.{workspace.stat().st_ino}"
    command = f"echo 'a b' && sleep {tag}"

    def listed():
        return json.loads(execbroker("status", "--json").stdout)

    argv = agent.command(*agent.headless("SCRIPT-SLOW"))
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with (
        scripted_model({"SCRIPT-SLOW": [agent.shell(command)]}, PORT),
        subprocess.Popen(argv, cwd=workspace, env=agent.env, **streams) as run,
    ):
        wait_until(lambda: sleeping(tag), 120)
        wait_until(lambda: listed()[0]["command"] == command)
        (found,) = listed()
        assert found["agent"] == agent.name
        assert execbroker("stop", found["session"]).returncode == 0
        assert not sleeping(tag)
        assert "ended with `execbroker stop`" in run.communicate()[1]
    assert run.returncode == 143
    assert records(Path(found["log"]))[-1]["event"] == "seal"
