"""Each real agent's own login code, against a service whose refresh tokens work only once."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl, urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest
from accounts import CODE, ClaudeAccount, CodexAccount, GeminiAccount, OpencodeAccount
from drivers import Claude, Codex, Gemini, Opencode, write
from scripted_model import DONE, scripted_model
from tmux import window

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
    write(home / ".config/execbroker/rules/own.rules", "")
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


@agents(Claude)
@isolated
def test_a_first_login_by_a_pasted_code_is_saved_at_once_and_a_logout_too(agent, home):
    with scripted_model({}) as model:
        account = account_of(agent, model)
        account.file.unlink()
        with window(agent.command(), agent) as screen:
            screen.expect("Not logged in")
            screen.enter("/login")
            screen.expect("Select login method")
            screen.tmux("send-keys", "Enter")
            screen.expect("Paste code here")
            screen.tmux("send-keys", "-l", f"{CODE}#state")
            screen.expect("***")
            screen.tmux("send-keys", "Enter")
            screen.expect("Login successful")
            wait_until(account.is_saved, 60)
            wait_until(lambda: "me@mail.example" in (home / ".claude.json").read_text(), 60)
            assert account.file.stat().st_mode & 0o777 == 0o600
        assert_answered(agent.run(*agent.headless("Hi")))
        assert agent.run("auth", "logout").returncode == 0
    assert not account.is_saved()


@agents(Gemini)
@isolated
def test_gemini_logs_in_by_a_pasted_code(agent):
    with scripted_model({}) as model:
        account = account_of(agent, model)
        account.file.unlink()
        with window(agent.command(), agent) as screen:
            screen.expect("Enter the authorization code")
            screen.enter(CODE)
            screen.expect(agent.ready)
            wait_until(account.is_saved, 60)


@agents(Codex)
@isolated
def test_codex_says_what_to_do_about_a_keyring_and_logs_in_by_the_browser(agent, home):
    settings = home / agent.settings
    settings.write_text(f'cli_auth_credentials_store = "keyring"\n{settings.read_text()}')
    with scripted_model({}) as model:
        account = account_of(agent, model)
        account.file.unlink()
        with window(agent.command("login"), agent) as screen:
            shown = screen.expect("`execbroker agent codex login`", "--device-auth")
            link = dict(parse_qsl(urlsplit(re.search(r"https://\S+", shown)[0]).query))
            browser = build_opener(ProxyHandler({}))
            browser.open(f"{link['redirect_uri']}?code={CODE}&state={link['state']}", timeout=100)
            screen.expect("exited with 0")
        assert account.is_saved()
        assert_answered(done := agent.run(*agent.headless("Hi")))
        assert "keyring" not in done.stderr
        assert agent.run("logout").returncode == 0
    assert not account.file.exists()


@agents(Codex)
@isolated
def test_codex_takes_an_access_token(agent):
    with scripted_model({}) as model:
        account = account_of(agent, model)
        account.file.unlink()
        account.generation, account.access = 1, lambda _: "at-dummy-access-token"
        agent.env["CODEX_ACCESS_TOKEN"] = account.access(1)
        ids = {"chatgpt_user_id": "dummy", "chatgpt_account_id": "dummy-account"}
        plan = {"chatgpt_plan_type": "pro", "chatgpt_account_is_fedramp": False}
        model.internet.serve(account.host, {"*/whoami": ids | plan | {"email": "me@mail.example"}})
        assert_answered(agent.run(*agent.headless("Hi")))
