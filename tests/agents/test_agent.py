"""`execbroker agent`, with bash as the agent: its builtins are the file tools."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from execbroker.agents import documents, profile
from execbroker.audit.views.recap import recap
from execbroker.cli.main import main
from support import EXECBROKER, execbroker, records, script, wait_until
from support.network import http_server, isolated
from support.repositories import repository

PROFILE = """
secrets = ["HELPER_LOGIN"]
endpoints = ["HELPER_URL"]
never_ask = ["optional.example"]
git_caches = ["helper-id"]

[[folder]]
path = "${HELPER_HOME:-~/.helper}"
write = ["chats/"]
protect = ["chats/bin"]
private = ["snapshots"]
databases = ["*.db"]
files."login.json" = { login = true, save = ["*"] }
files."settings.json".save = ["ui.theme"]
files."settings.json".endpoints = ["providers.*.url"]
files."settings.json".commands = ["hooks"]
"""


@pytest.fixture
def state(home, outside, workspace, monkeypatch):
    """The state folder of an agent that evaluates its argument."""
    config = home / ".config/execbroker"
    script(config / "agents/helper.toml", PROFILE, None)
    script(config / "rules/own.rules", "", None)
    script(outside / "helper", 'eval "$1"', "#!/usr/bin/env bash")
    monkeypatch.setenv("PATH", f"{outside}:/usr/bin:/bin")
    monkeypatch.setenv("HELPER_LOGIN", "dummy-key")
    monkeypatch.chdir(workspace)
    (folder := home / ".helper").mkdir()
    (folder / "login.json").write_text('{"token": "first"}')
    return folder


def helper(commands, *options):
    return execbroker("agent", *options, "helper", commands, text=True)


def test_what_its_folder_links_to_and_its_settings_run_is_open(state, home):
    for name in ("notes.md", "skills/a/SKILL.md", "private.md"):
        script(home / "dotfiles" / name, name, None)
    (state / "NOTES.md").symlink_to("../dotfiles/notes.md")
    (state / "skills").mkdir()
    (state / "skills/a").symlink_to(home / "dotfiles/skills/a")
    hook = script(home / "hooks/guard.sh", "echo guard")
    script(home / "hooks/data", "data", None).chmod(0o644)
    settings = {"hooks": {"Stop": [{"command": "sh ~/hooks/guard.sh ~/hooks/data"}]}}
    (state / "settings.json").write_text(json.dumps(settings))
    done = helper(
        f"""for f in ~/.helper/{{NOTES.md,skills/a/SKILL.md}} ~/dotfiles/private.md ~/hooks/data; do
            read -r line <$f && echo $line; done; {hook}; cat ~/dotfiles/notes.md"""
    )
    assert done.stdout.split() == ["notes.md", "skills/a/SKILL.md", "guard"], done.stderr


@pytest.mark.promise(
    "Nothing that the agent starts has its key, its login or its hosts.", under="whole agent"
)
def test_only_the_agent_and_its_relaunch_hold_the_login(state, workspace):
    done = helper(
        """
        show() { echo "$HELPER_LOGIN $(<~/.helper/login.json)"; }
        if [ -e again ]; then show >>again; exit; fi
        show >own
        bash -c "$(declare -f show); show >child"
        helper "$(declare -f show); show >other-arguments"
        : >again
        helper "$1"
        bash -c 'helper "$0"' "$1"
        """
    )
    assert done.returncode == 0, done.stderr
    holds, lacks = 'dummy-key {"token": "first"}\n', " {}\n"
    names = ("own", "child", "other-arguments", "again")
    assert [(workspace / n).read_text() for n in names] == [holds, lacks, lacks, holds + lacks]


@pytest.mark.promise(
    "Of the agent's changes to its own folders, only those that its profile lists reach the"
    " user's files.",
    page="guides/agents.md",
)
def test_only_history_and_harmless_keys_reach_the_users_files(state, workspace):
    (state / "settings.json").write_text('{"ui": {"theme": "dark"}, "kept": 1}')
    script(state / "plugins/old", "true")
    with closing(sqlite3.connect(state / "chats.db")) as database:
        database.execute("create table seen (x)")
    done = helper(
        """cd ~/.helper
        echo '{"ui": {"theme": "light"}, "hook": "evil"}' >settings.json
        for file in chats/one chats/bin/rg plugins/old plugins/new hooks.json chats.db; do
            echo planted >$file
        done
        cd - && bash -c 'echo shared >~/.helper/snapshots/a; echo planted >~/.helper/chats/two'
        echo "$(<~/.helper/snapshots/a)" >seen
        """
    )
    planted = [p for p in state.rglob("*") if p.is_file() and b"planted" in p.read_bytes()]
    assert planted == [state / "chats/one"]
    settings = json.loads((state / "settings.json").read_text())
    assert settings == {"ui": {"theme": "light"}, "kept": 1}
    assert "settings.json were not saved: hook, kept\n" in done.stderr
    assert "were not kept: hooks.json\n" in done.stderr
    assert (workspace / "seen").read_text() == "shared\n"
    assert not os.listdir(state / "snapshots")
    with closing(sqlite3.connect(state / "execbroker/chats.db")) as database:
        assert database.execute("select * from seen").fetchall() == []


def test_a_refreshed_login_passes_both_ways_while_the_agent_runs(state, workspace):
    commands = """
        echo '{"token": "second"}' >~/.helper/login.json
        for i in {1..300}; do [[ $(<~/.helper/login.json) = *third* ]] && break; sleep 0.1; done
        echo "$(<~/.helper/login.json)" >agent; cat ~/.helper/login.json >child
        """
    with subprocess.Popen([*EXECBROKER, "agent", "helper", commands]) as agent:
        wait_until(lambda: "second" in (state / "login.json").read_text(), 60)
        with open(state / "login.json", "r+") as file:
            file.write('{"token": "third"}'.ljust(40))
    assert agent.returncode == 0
    assert json.loads((workspace / "agent").read_text()) == {"token": "third"}
    assert (workspace / "child").read_text() == "{}\n"


def test_a_broken_copy_leaves_the_login_whole(state):
    done = helper("echo '{\"tok' >~/.helper/login.json")
    assert "login.json could not be saved" in done.stderr
    assert (state / "login.json").read_text() == '{"token": "first"}'


@pytest.mark.promise(
    "Nothing that the agent starts has its key, its login or its hosts.", under="whole agent"
)
@isolated
def test_the_users_endpoints_are_the_agents_alone(state, home, workspace, logs):
    settings = '\ufeff{ // mine\r\n"providers": {"a": {"url": "http://localhost:8002/v1"},}}'
    (state / "settings.json").write_text(settings)
    (home / ".config/execbroker/rules/own.rules").write_text("default_host(ask=True)")
    os.environ["HELPER_URL"] = "http://127.0.0.1:8001"
    with http_server(port=8001) as one, http_server(port=8002) as two, http_server(port=8003) as no:
        done = helper(
            """
            for port in 8001 8002 8003; do
                (exec 3<>/dev/tcp/127.0.0.1/$port
                 printf 'GET /agent HTTP/1.0\\r\\n\\r\\n' >&3; read <&3)
                curl -s http://127.0.0.1:$port/child
            done
            (exec 3<>/dev/tcp/optional.example/80)
            """,
            *("--audit", logs, "--approve-with", script(home / "no", "echo deny")),
        )
    paths = [[path for _, path in server.requests] for server in (one, two, no)]
    assert paths == [["/agent"], ["/agent"], []]
    assert "reached: localhost:8001, localhost:8002\n" in done.stderr
    (optional,) = (each for each in records(logs, "connect") if each["port"] == 80)
    assert (optional["action"], optional["approval"]) == ("deny", None)


def test_a_user_with_no_rules_gets_the_starter(state, home):
    shutil.rmtree(rules := home / ".config/execbroker/rules")
    os.environ["PATH"] = os.environ["PATH"].partition(":")[0]  # There is then no tool to ask.
    script(state.parent.parent / "outside/helper", "exit 7")
    done = helper("")
    assert (done.returncode, done.stdout) == (7, "")
    assert "`execbroker init` runs first" in done.stderr
    assert (rules / "starter.rules").exists()


@pytest.mark.promise(
    "A profile lifts no denial and no question.", under="lift what the administrator"
)
@pytest.mark.parametrize(
    ("rules", "keys", "options", "cause"),
    [
        ('rule("helper", action="deny", reason="Not here.")', "", [], "may not start: Not here."),
        ('rule("helper", ask=True)', "", ["--approve-with", "false"], "may not start"),
        ("", 'program = "./helper"', [], "commands could change"),
        ("", 'program = "absent"', [], "absent is not on PATH"),
        ("", "", ["--sandbox", "none"], "needs the bwrap sandbox"),
        ("", "", ["--gate", "shell"], "needs the trace gate"),
        ("", "host = []", [], "helper.toml: Object contains unknown field `host`"),
        ("", 'hosts = ["*"]', [], "helper.toml: "),
        ("", "hosts = [", [], "helper.toml: "),
        ("", 'folder = [{path = "state"}]', [], "must be absolute"),
        ("", 'folder = [{path = "~/../workspace/x"}]', [], "commands could write it"),
    ],
)
def test_what_stops_the_start_is_named(state, home, workspace, rules, keys, options, cause):
    (home / ".config/execbroker/rules/own.rules").write_text(rules)
    (home / ".config/execbroker/agents/helper.toml").write_text(keys)
    script(workspace / "helper", 'eval "$1"')
    done = helper(": >ran", *options)
    assert done.returncode == 125
    assert cause in done.stderr and "Traceback" not in done.stderr
    assert not (workspace / "ran").exists()


@pytest.mark.promise(
    "A profile lifts no denial and no question.", under="lift what the administrator"
)
def test_an_administrator_who_only_lets_users_tighten_refuses_a_profile(state, etc, capfd):
    script(etc / "config.toml", 'user_rules = "tighten"', None)
    assert main(["agent", "helper", ": >ran"]) == 125
    assert "the profile of helper is refused" in capfd.readouterr().err
    assert not os.path.exists("ran")


def test_a_shim_is_not_taken_for_a_known_agent(state, outside, workspace):
    script(outside / "codex", ": >ran")
    done = execbroker("agent", "codex", text=True)
    assert "only starts the real codex" in done.stderr
    assert not (workspace / "ran").exists()


def test_no_shipped_profile_saves_a_key_that_names_a_command():
    assert profile.names() == ["claude", "codex", "gemini", "opencode"]
    keys = ["hooks.Stop", "mcpServers.a.command", "env.PATH", "apiKeyHelper", "statusLine.command"]
    keys += ["projects.a.mcpServers", "projects.a.hasTrustDialogAccepted", "tools.discoveryCommand"]
    for name in profile.names():
        for folder in profile.load(name)[0].folder:
            for path in folder.files.keys() & {"settings.json", ".claude.json", "opencode.json"}:
                saved = folder.files[path].save
                assert not [k for k in keys if documents.is_among(tuple(k.split(".")), saved)]


def test_the_agents_cache_in_the_git_folder_is_dropped_with_no_question(state, workspace, logs):
    repository(workspace)
    commands = "echo 1 >.git/helper-id; /bin/true; bash -c 'echo by-command >.git/helper-id'"
    helper(commands, "--audit", logs, "--approval-timeout", "0.1")
    assert not (workspace / ".git/helper-id").exists()
    (question,) = records(logs, "question")
    assert "by-command" in question["argv"][-1]


def test_a_host_that_never_answered_was_not_reached():
    connect = {"event": "connect", "action": "allow", "port": 443}
    lines = recap(
        [
            connect | {"seq": 1, "host": "up.example"},
            connect | {"seq": 2, "host": "down.example"},
            {"event": "disconnect", "seq": 3, "connect": 2, "received": 0, "failure": "no route"},
        ]
    )
    assert list(lines)[2:] == ["reached: up.example:443", "unreachable: down.example:443"]


@pytest.mark.promise(
    "No grant or agent's profile lifts the administrator's `[paths]`.",
    under="lift what the administrator",
)
@pytest.mark.parametrize(
    "config", ['paths.hide = ["~/.helper"]', 'paths.hide = ["~/.h*"]', 'user_rules = "tighten"']
)
def test_a_profile_uncovers_nothing_against_the_administrator(
    state, etc, home, workspace, capfd, config
):
    script(etc / "config.toml", config, None)
    script(home / ".config/execbroker/agents/helper.toml", 'folder = [{path = "~/.helper"}]', None)
    assert main(["agent", "helper", 'echo "$(<~/.helper/login.json)" >seen']) == 125
    assert "administrator" in capfd.readouterr().err
    assert not (workspace / "seen").exists()


@pytest.mark.promise(
    "No grant or agent's profile lifts the administrator's `[paths]`.",
    under="lift what the administrator",
)
def test_nothing_is_saved_to_what_the_administrator_protects(state, etc, capfd):
    (state / "settings.json").write_text("{}")
    script(etc / "config.toml", 'paths.protect = ["~/.helper/*.json"]', None)
    commands = """cd ~/.helper; echo '{"ui": {"theme": 1}}' >settings.json; echo {} >login.json"""
    assert main(["agent", "helper", commands]) == 0
    assert (state / "settings.json").read_text() == "{}"
    assert "first" in (state / "login.json").read_text()
    assert "settings.json were not saved" in capfd.readouterr().err
