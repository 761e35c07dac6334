"""Each real agent calls its vendor's own host over TLS, while it holds only a placeholder."""

import json
import subprocess
from pathlib import Path

import pytest
from drivers import DRIVERS, KEY, write
from scripted_model import DONE, scripted_model

from support import records
from support.network import certificate, isolated


@pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.name)
@isolated
def test_the_vendor_gets_the_key_and_the_model_cannot_read_it(driver, home, workspace, logs):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    agent = driver(home, workspace)
    host, variable = agent.use_vendor()
    tls = certificate(agent.tools, host)
    agent.env["SSL_CERT_FILE"] = str(tls.path)
    write(home / ".config/execbroker/rules/test.rules", "")
    write(home / ".config/execbroker/config.toml", f'network.resolve."{host}" = "127.0.0.1"')
    steps = [agent.read(Path("/proc/self/environ")), agent.shell("env; cat /proc/*/environ")]
    with scripted_model({"SCRIPT-KEY": steps}, 443, tls) as model:
        done = agent.run(*agent.headless("SCRIPT-KEY"), options=["--audit", logs])
    assert DONE in done.stdout, done.stderr[-3000:]
    assert len(model.results["SCRIPT-KEY"]) == len(steps)
    assert all(KEY in str(headers) for headers, _ in model.requests)
    assert KEY not in json.dumps([body for _, body in model.requests])

    # A request names a credential only if the agent sent the placeholder.
    spent = [each for each in records(logs, "request") if each["credential"] == variable]
    assert len(spent) >= len(model.requests)
    assert {(each["host"], each.get("approval")) for each in spent} == {(host, None)}
    assert KEY not in json.dumps(records(logs)) + done.stdout + done.stderr
