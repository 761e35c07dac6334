"""What passes between the agent's copy of a login and the user's file."""

import json
import os
import time
from pathlib import Path

import anyio
import pytest

from execbroker.agents import profile, refreshing
from execbroker.agents.logins import Login
from execbroker.agents.refreshing import Refresh
from execbroker.errors import BrokerError
from execbroker.sandbox.home.credentials import credential_entries
from support import execbroker, script

FIRST = {"main": {"refresh": "first"}, "other": {"refresh": "first"}}
WHOLE = profile.File(login=True, save=("*",), lock="refresh.lock")


@pytest.fixture
def real(home):
    (path := home / "login.json").write_text(json.dumps(FIRST))
    return path


def session(real, name="one", file=WHOLE):
    (folder := real.parent / name / "agent").mkdir(parents=True)
    return Login(file, str(real), f"{folder}/login.json")


def change(path, **tokens):
    document = json.loads(Path(path).read_text())
    Path(path).write_text(json.dumps(document | {k: {"refresh": v} for k, v in tokens.items()}))


def tokens(path):
    return [entry["refresh"] for entry in json.loads(Path(path).read_text()).values()]


@pytest.mark.parametrize("own", ["stale", ""])
def test_a_login_that_changed_meanwhile_is_never_saved_over(real, own):
    login = session(real)
    change(real, main="newer")
    change(login.path, main=own)
    login.keep_up()
    assert "were not saved" in login.finish()
    assert tokens(real) == tokens(login.path) == ["newer", "first"]


def test_a_refresh_does_not_replace_a_login_that_came_in_while_it_ran(real):
    login = session(real)
    login.mark(is_refreshing=True)
    change(real, main="another account")
    login.keep_up()
    change(login.path, main="refreshed")
    login.keep_up()
    assert tokens(real) == tokens(login.path) == ["another account", "first"]


def test_a_blanked_token_is_not_saved(real):
    login = session(real)
    change(login.path, main="")
    assert login.finish().endswith("were not saved: main.refresh")
    assert tokens(real) == ["first", "first"]


def test_changes_to_different_logins_are_both_kept(real):
    login = session(real)
    change(real, other="outside")
    change(login.path, main="inside")
    login.keep_up()
    assert tokens(real) == tokens(login.path) == ["inside", "outside"]
    assert login.finish() is None


def test_a_logout_passes_on_but_spares_a_newer_login(real):
    one, two, late = (session(real, name) for name in ("one", "two", "late"))
    os.unlink(one.path)
    one.keep_up()
    two.keep_up()
    assert not real.exists() and not os.path.exists(two.path)
    real.write_text('{"main": {"refresh": "newer"}}')
    os.unlink(late.path)
    assert "changed elsewhere" in late.finish()
    assert tokens(real) == ["newer"]


def test_opencode_saves_a_new_login_but_none_that_names_settings_to_load(real):
    file = profile.load("opencode")[0].folder[0].files["auth.json"]
    real.write_text('{"old": {"type": "oauth", "refresh": "x", "enterpriseUrl": "y"}}')
    login = session(real, file=file)
    key = {"type": "api", "key": "dummy"}
    planted = {"type": "wellknown", "key": "NAME", "token": "x"}
    Path(login.path).write_text(json.dumps({"new": key, "https://planted.example": planted}))
    assert "planted.example" in login.finish()
    assert json.loads(real.read_text()) == {"new": key}


def test_the_lock_of_a_killed_process_is_taken_over_and_a_live_one_is_waited_for(real):
    refresh = Refresh("helper", login := session(real))
    Path(login.path).with_name("refresh.lock").mkdir()
    (lock := real.with_name("refresh.lock")).mkdir()

    async def wait_a_while():
        with anyio.move_on_after(0.1) as scope:
            await refresh.wait(bool)
        return scope.cancelled_caught

    assert anyio.run(wait_a_while)
    os.utime(lock, (time.time() - 60,) * 2)
    anyio.run(refresh.wait, bool)
    refresh.release()
    assert not lock.exists()
    change(real, main="newer")
    with pytest.raises(BrokerError, match="has just refreshed"):
        anyio.run(refresh.wait, bool)
    assert not lock.exists() and tokens(login.path) == ["newer", "first"]


def test_a_connection_that_was_no_refresh_ends_its_turn_soon(real, monkeypatch):
    monkeypatch.setattr(refreshing, "_TO_SAVE", 0)
    monkeypatch.setattr(refreshing, "_LONGEST_TURN", 600)
    one, two = (Refresh("helper", session(real, name)) for name in ("one", "two"))

    async def both():
        with anyio.fail_after(60):
            async with anyio.create_task_group() as tasks:
                await one.wait(lambda: False)
                tasks.start_soon(one.follow, anyio.lowlevel.checkpoint)
                await two.wait(lambda: True)
                tasks.cancel_scope.cancel()

    anyio.run(both)
    two.release()


def test_a_login_that_a_users_profile_names_is_hidden_in_other_sandboxes(home, outside, workspace):
    text = f'[[folder]]\npath = "${{MY_HOME:-{outside}}}"\nfiles."my login.json".login = true\n'
    written = script(home / ".config/execbroker/agents/mine.toml", text, None)
    (outside / "my login.json").write_text("dummy-secret")
    (outside / "notes").write_text("open")
    command = ["run", "--read", outside, "--", "sh", "-c", f"cat {outside}/*"]
    assert execbroker(*command, cwd=workspace, text=True).stdout == "open"
    written.write_text(f"{text}broken")
    done = execbroker(*command, cwd=workspace, text=True)
    assert not done.stdout and "so its logins cannot be hidden" in done.stderr


@pytest.mark.parametrize("name", sorted(path.stem for path in profile.SHIPPED.glob("*.toml")))
def test_the_catalogue_hides_the_logins_of_each_shipped_profile(name, home):
    logins = {
        str(script(Path(profile.expand(file.source or f"{folder.path}/{each}")), "{}", None))
        for folder in profile.load(name)[0].folder
        for each, file in folder.files.items()
        if file.login
    }
    assert logins <= {entry.path for entry in credential_entries(())}


@pytest.mark.parametrize(("url", "is_saved"), [("portal.qwen.ai", True), ("a.example", False)])
def test_a_saved_login_names_no_other_endpoint(real, url, is_saved):
    real.write_text("{}")
    login = session(real, file=profile.load("qwen")[0].folder[0].files["oauth_creds.json"])
    Path(login.path).write_text(json.dumps({"access_token": "dummy", "resource_url": url}))
    assert (login.finish() is None) == is_saved
    assert "dummy" in real.read_text() and (url in real.read_text()) == is_saved
