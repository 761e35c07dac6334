"""Each real agent's own login code, against a service whose refresh tokens work only once."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from accounts import ClaudeAccount, CodexAccount, GeminiAccount, OpencodeAccount
from drivers import Claude, Codex, Gemini, Opencode
from scripted_model import DONE, scripted_model

from support import wait_until
from support.network import isolated

ACCOUNTS = {
    Claude: ClaudeAccount,
    Codex: CodexAccount,
    Gemini: GeminiAccount,
    Opencode: OpencodeAccount,
}


def agents(*drivers):
    return pytest.mark.parametrize("agent", drivers, ids=lambda each: each.name, indirect=True)


@pytest.fixture
def agent(request, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    return request.param(home, workspace, witnesses=False)


def account_of(agent, model):
    return ACCOUNTS[type(agent)](agent, model)


def assert_answered(done):
    assert DONE in done.stdout, done.stdout + done.stderr[-3000:]
    assert "were not" not in done.stderr and "may not" not in done.stderr


@pytest.mark.parametrize(
    ("agent", "other"),
    [(Claude, "inside"), (Claude, "outside"), (Codex, "inside"), (Opencode, "inside")],
    indirect=["agent"],
)
@isolated
def test_two_sessions_with_one_expired_login_refresh_it_once(agent, other, home, logs):
    locked = []

    def until_both_want_it():
        """The agent that waits has a timeout, so after a slow start the test is only easier."""
        locked.append((home / ".claude/.oauth_refresh.lock").exists())
        for _ in range(80):
            waiting = [
                log for log in logs.glob("*.jsonl") if f'"{account.host}"' in log.read_text()
            ]
            if len(waiting) == 1 + (other == "inside"):
                break
            time.sleep(0.1)

    with scripted_model({}) as model, ThreadPoolExecutor() as pool:
        account = account_of(agent, model)
        account.log_in()
        account.on_refresh = until_both_want_it
        (home / ".config/execbroker/rules").mkdir(exist_ok=True)
        (home / ".config/execbroker/rules/own.rules").touch()
        runs = [
            pool.submit(agent.run, *agent.headless("Hi"), options=["--audit", logs], outside=each)
            for each in (False, other == "outside")
        ]
        for run in runs:
            assert_answered(run.result())
    assert (account.generation, account.refused) == (1, 0)
    assert account.is_saved()
    assert locked == [agent.name == "claude"]
    assert not (home / ".claude/.oauth_refresh.lock").exists()


@agents(Claude, Codex)
@isolated
def test_a_late_refusal_leaves_the_newer_login_and_the_agent_goes_on_with_it(agent):
    def refresh_with_no_lock():
        account.generation = 1
        account.log_in(1)

    with scripted_model({}) as model:
        account = account_of(agent, model)
        account.log_in()
        account.on_request = refresh_with_no_lock
        done = agent.run(*agent.headless("Hi"))
    assert account.refused and account.is_saved()
    assert_answered(done)


@agents(Claude, Gemini)
@isolated
def test_a_refreshed_login_outlives_a_broker_that_is_killed(agent):
    with scripted_model({"WAIT": [agent.shell("sleep 300")]}) as model:
        account = account_of(agent, model)
        account.log_in()
        command = agent.command(*agent.headless("WAIT"))
        with subprocess.Popen(command, cwd=agent.workspace, env=agent.env) as broker:
            try:
                wait_until(lambda: account.generation and account.is_saved(), 180)
            finally:
                broker.kill()
        before = account.generation
        assert_answered(agent.run(*agent.headless("Hi")))
    assert (account.generation, account.refused) == (before, 0)
