"""The plugin inside the real Hermes, driven as its agent loop drives tools, with no model."""

import contextvars
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import SimpleNamespace

import pytest

from execbroker.audit.files import logs_dir
from execbroker.audit.views import wording
from support import ROOT, records, script, tagged, wait_until
from support.greeter import greeter  # noqa: F401

RULES = """
rule("touch", action="escalate", ask=True)
rule("mkfifo", action="deny", reason="No pipes.")
"""


class Hermes:
    def __init__(self, home, workspace):
        self.home, self.workspace = home, workspace
        self.config = home / ".config/execbroker"
        (self.config / "rules").mkdir(parents=True)
        (self.config / "rules/test.rules").write_text(RULES)
        self.pool = ThreadPoolExecutor()
        self.shown = {}
        self.configure()

    def configure(self, extra=(), **options):
        config = {
            "approvals": {"mode": "manual"},
            "security": {"tirith_enabled": False, "allow_lazy_installs": False},
            "plugins": {"enabled": ["execbroker"], "entries": {"execbroker": options}},
            **dict(extra),
        }
        with open(f"{os.environ['HERMES_HOME']}/config.yaml", "w") as file:
            json.dump(config, file)

    def load(self):
        self.tools = import_module("model_tools")
        self.approval = import_module("tools.approval")
        self.plugins = import_module("hermes_cli.plugins")
        self.plugins.discover_plugins(force=True)

    def start(self, tool, chat=None, prepare=lambda: None, **args):
        """A tool call in a thread of its own: from a gateway chat, if one is named."""
        if chat and chat not in self.shown:
            self.approval.register_gateway_notify(chat, self.shown.setdefault(chat, []).append)
            # Hermes has a question of its own about every script.
            self.approval.approve_session(chat, "execute_code")

        def call():
            if chat:
                context = import_module("gateway.session_context")
                context.set_session_vars(platform="telegram", session_key=chat)
            prepare()
            return json.loads(self.tools.handle_function_call(tool, args, session_id=chat))

        return self.pool.submit(contextvars.Context().run, call)

    def run(self, tool, chat=None, **args):
        return self.start(tool, chat, **args).result(60)

    def question(self, chat, number=1):
        wait_until(lambda: len(self.shown[chat]) >= number)
        return self.shown[chat][number - 1]

    def answer(self, chat, choice, **options):
        assert self.approval.resolve_gateway_approval(chat, choice, **options) == 1

    def logged(self, event=None):
        logs = logs_dir().glob("*.jsonl")
        return [record for log in logs for record in records(log, event)]


@pytest.fixture(scope="session")
def hermes_home(tmp_path_factory):
    """One for the run, since Hermes reads the variable as it is imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HERMES_HOME", str(tmp_path_factory.mktemp("hermes")))
        yield


@pytest.fixture
def hermes(hermes_home, home, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("TERMINAL_CWD", str(workspace))
    monkeypatch.setenv("TERMINAL_ENV", "local")
    hermes = Hermes(home, workspace)
    hermes.load()
    yield hermes
    for chat in hermes.shown:
        hermes.approval.unregister_gateway_notify(chat)
    import_module("execbroker.integrations.hermes.chats").close_all()
    hermes.pool.shutdown()
    terminal = import_module("tools.terminal_tool")
    terminal.cleanup_vm("default")
    for key in ("default", *hermes.shown):
        terminal.clear_session_cwd(key)


@pytest.fixture
def marker(outside):
    return outside / "marker"


def touching(marker):
    return f"import subprocess\nprint(subprocess.run(['touch', '{marker}']).returncode)"


@pytest.mark.promise(
    "Hermes: only the chat that caused a question answers it.", under="needs approval"
)
@pytest.mark.parametrize("choice", ["deny", "once"])
def test_a_subprocess_of_execute_code_asks_in_its_own_chat(hermes, marker, choice):
    assert hermes.run("terminal", "bob", command="echo hi")["output"] == "hi"
    call = hermes.start("execute_code", "alice", code=touching(marker))
    assert f"touch {marker}" in hermes.question("alice")["command"]
    assert hermes.shown["bob"] == []
    assert hermes.approval.resolve_gateway_approval("bob", "once") == 0
    assert not marker.exists()
    hermes.answer("alice", choice)
    assert (call.result(60)["output"].split()[-1] == "0") == (choice == "once")
    assert marker.exists() == (choice == "once")


@pytest.mark.promise(
    "Hermes: commands, scripts and file tools are sandboxed.", under="write only the workspace"
)
@pytest.mark.parametrize("mode", ["project", "strict"])
def test_a_script_is_sandboxed_and_still_calls_hermes_tools(hermes, marker, mode):
    hermes.configure({"code_execution": {"mode": mode}})
    code = f"""from hermes_tools import terminal
print(terminal("echo nested; mkfifo pipe")["output"])
import os
open("result", "w")
print("staged:", os.access(os.path.dirname(__file__), os.W_OK))
open("{marker}", "w")"""
    result = hermes.run("execute_code", "alice", code=code)
    assert "nested\nExecution denied: No pipes." in result["output"]
    assert "staged: False" in result["output"]
    assert re.search(rf"Error: \[Errno \d+\] [\w -]+: '{marker}'", result["error"])
    assert not marker.exists()


@pytest.mark.promise(
    "Hermes: commands, scripts and file tools are sandboxed.", under="write only the workspace"
)
def test_terminal_is_sandboxed_and_keeps_its_state_for_each_chat(hermes, gate, marker):
    (hermes.config / "config.toml").write_text(f'gate = "{gate}"')
    result = hermes.run("terminal", "alice", command=f"export MINE=1; mkfifo a; echo >{marker}")
    assert "No pipes." in result["output"]
    assert not marker.exists() and not (hermes.workspace / "a").exists()
    assert hermes.run("terminal", "alice", command="/bin/echo x$MINE")["output"] == "x1"
    assert hermes.run("terminal", "bob", command="/bin/echo x$MINE")["output"] == "x"


def test_chats_cannot_read_each_other_even_after_a_restart(hermes):
    note = hermes.workspace / "note"
    hermes.run("terminal", "alice", command="echo hers >note")
    for _ in range(2):
        own = hermes.run("terminal", "bob", command="echo his >note && pwd")["output"]
        assert note.read_text() == "hers\n" and os.listdir(own) == ["note"]
        assert "his" in hermes.run("read_file", "bob", path="note")["content"]
        code = "print(open('note').read())"
        assert hermes.run("execute_code", "bob", code=code)["output"].strip() == "his"
        assert "hers" not in str(hermes.run("read_file", "bob", path=str(note)))
        assert hermes.run("terminal", "bob", command=f"cat {note}")["exit_code"] == 1
        assert hermes.run("terminal", "alice", command=f"cat {own}/note")["exit_code"] == 1
        import_module("execbroker.integrations.hermes.chats").close_all()


def test_chats_share_the_workspace_if_told_to(hermes):
    (hermes.config / "config.toml").write_text("[surface.gateway]\nisolate = false")
    hermes.run("terminal", "alice", command="echo ours >note")
    assert hermes.run("terminal", "bob", command="cat note")["output"] == "ours"


def test_the_tui_is_not_isolated(hermes, monkeypatch):
    hermes.run("terminal", "alice", command="echo hers >note")
    monkeypatch.setenv("HERMES_GATEWAY_SESSION", "1")
    assert hermes.run("terminal", command="cat note")["output"] == "hers"
    starts = sorted((r["surface"], "isolated" in r) for r in hermes.logged("start"))
    assert starts == [("gateway", False), ("gateway", True)]


def test_the_log_shows_the_models_command(hermes):
    hermes.run("terminal", "alice", command="/bin/echo $HOME")
    shown = [wording.command(record) for record in hermes.logged("exec")]
    assert any("; /bin/echo $HOME' (in a script like Hermes's, which reads" in s for s in shown)


@pytest.mark.parametrize("pty", [False, True])
def test_a_background_command_asks_after_its_call_has_returned(hermes, marker, pty):
    command = f"until [ -e go ]; do sleep 0.05; done; [ -t 1 ] && echo >tty; touch {marker}"
    hermes.run("terminal", "alice", command=command, background=True, pty=pty)
    (hermes.workspace / "go").touch()
    hermes.question("alice")
    assert not marker.exists()
    hermes.answer("alice", "once")
    wait_until(marker.exists)
    assert (hermes.workspace / "tty").exists() == pty


def test_a_background_command_runs_though_it_starts_after_its_call(hermes, monkeypatch):
    class Late(subprocess.Popen):
        def __init__(self, argv, **options):
            wait = f"timeout 60 sh -c 'until [ -e {hermes.workspace}/go ]; do sleep 0.05; done'"
            super().__init__(["sh", "-c", f'{wait}; exec "$@"', "sh", *argv], **options)

    hermes.run("terminal", "alice", command="true")
    late = SimpleNamespace(**{**vars(subprocess), "Popen": Late})
    monkeypatch.setattr(import_module("tools.process_registry"), "subprocess", late)
    hermes.run("terminal", "alice", command="echo >ran", background=True)
    assert not (hermes.workspace / "ran").exists()
    (hermes.workspace / "go").touch()
    wait_until((hermes.workspace / "ran").exists)


@pytest.mark.promise(
    "Hermes: commands, scripts and file tools are sandboxed.", under="write only the workspace"
)
def test_file_tools_write_only_the_workspace(hermes, marker):
    note = str(hermes.workspace / "note")
    hermes.run("write_file", path=note, content="first\n")
    hermes.run("patch", path=note, old_string="first", new_string="second")
    assert "second" in hermes.run("read_file", path=note)["content"]
    found = hermes.run("search_files", pattern="second", path=str(hermes.workspace))
    assert found["total_count"] == 1, found
    assert "Read-only" in hermes.run("write_file", path=str(marker), content="x")["error"]
    assert not marker.exists()


@pytest.mark.promise(
    "Hermes: commands, scripts and file tools start neither the project's Python nor a language"
    " server outside the sandbox, and get no sudo password.",
    under="that a rule names",
)
def test_the_workspaces_python_is_never_tried_on_the_host(hermes, marker, monkeypatch):
    (hermes.workspace / "venv/bin").mkdir(parents=True)
    script(hermes.workspace / "venv/bin/python", f"echo >{marker}; echo planted")
    monkeypatch.setenv("VIRTUAL_ENV", str(hermes.workspace / "venv"))
    hermes.configure({"code_execution": {"mode": "project"}})
    assert "planted" in hermes.run("execute_code", "alice", code="pass")["output"]
    assert not marker.exists()


@pytest.mark.promise(
    "Hermes: commands, scripts and file tools start neither the project's Python nor a language"
    " server outside the sandbox, and get no sudo password.",
    under="that a rule names",
)
def test_the_sudo_password_does_not_enter_the_sandbox(hermes, monkeypatch):
    monkeypatch.setenv("SUDO_PASSWORD", "made-up")
    hermes.run("terminal", "alice", command="cat >got; false && sudo true")
    assert (hermes.workspace / "got").read_text() == ""


@pytest.mark.promise(
    "Hermes: commands, scripts and file tools start neither the project's Python nor a language"
    " server outside the sandbox, and get no sudo password.",
    under="that a rule names",
)
def test_an_edit_starts_no_language_server_on_the_host(hermes, monkeypatch):
    wanted = []
    monkeypatch.setattr(import_module("agent.lsp"), "get_service", lambda: wanted.append(1))
    hermes.run("write_file", path=str(hermes.workspace / "a.py"), content="x = 1\n")
    assert (hermes.workspace / "a.py").exists()
    assert not wanted


def test_questions_come_one_at_a_time(hermes, outside):
    command = f"(touch {outside}/a) | (touch {outside}/b)"
    call = hermes.start("terminal", "alice", command=command)
    first = hermes.question("alice")["command"][-1]
    wait_until(lambda: len(hermes.logged("question")) == 2)
    assert len(hermes.shown["alice"]) == 1
    hermes.answer("alice", "once")
    hermes.question("alice", 2)
    hermes.answer("alice", "deny", reason="Not that one.")
    assert "Not that one." in call.result(60)["output"]
    assert os.listdir(outside) == [first]


def test_a_question_leaves_the_queue_when_hermes_times_its_command_out(hermes, marker):
    call = hermes.start("terminal", "alice", command=f"touch {marker}", timeout=3)
    hermes.question("alice")
    assert call.result(60)["exit_code"] == 124
    wait_until(lambda: not hermes.approval.has_blocking_approval("alice"))
    assert not marker.exists()


def test_a_session_answer_holds_for_one_chat_until_its_conversation_ends(hermes, marker):
    def ask(chat, number, choice):
        call = hermes.start("terminal", chat, command=f"touch {marker}")
        hermes.question(chat, number)
        hermes.answer(chat, choice)
        call.result(60)

    ask("alice", 1, "session")
    marker.unlink()
    ask("bob", 1, "deny")
    assert not marker.exists()
    hermes.run("terminal", "alice", command=f"touch {marker}")
    marker.unlink()
    hermes.plugins.invoke_hook("on_session_finalize", session_id="alice")
    ask("alice", 2, "deny")
    assert not marker.exists()


def test_the_watchdog_is_fed_during_a_question(hermes, marker):
    beats = []
    base = import_module("tools.environments.base")
    call = hermes.start(
        "terminal",
        "alice",
        prepare=lambda: base.set_activity_callback(beats.append),
        command=f"touch {marker}",
    )
    wait_until(lambda: beats.count("waiting for an approval") >= 2)
    hermes.answer("alice", "deny")
    call.result(60)


@pytest.mark.parametrize("choice", ["deny", "once"])
def test_the_cli_asks_through_its_prompt(hermes, marker, choice):
    asked = []

    def prompt(command, description, **_):
        asked.append(command)
        return choice

    terminal = import_module("tools.terminal_tool")
    hermes.run(
        "terminal",
        prepare=lambda: terminal.set_approval_callback(prompt),
        command=f"touch {marker}",
    )
    assert len(asked) == 1 and str(marker) in asked[0]
    assert marker.exists() == (choice == "once")
    assert endings(hermes) == [("approved" if choice == "once" else "denied", "person")]


def endings(hermes):
    asked = [record for record in hermes.logged("exec") if record.get("approval")]
    return [(record["approval"], record["decided_by"]) for record in asked]


@pytest.mark.parametrize("chat", ["alice", None], ids=["gateway", "cli"])
def test_an_unanswered_prompt_is_logged_as_a_timeout(hermes, marker, monkeypatch, chat):
    hermes.configure({"approvals": {"mode": "manual", "timeout": 1}})
    monkeypatch.setenv("HERMES_INTERACTIVE", "1")
    reading, writing = os.pipe()
    with open(reading) as keyboard, open(writing, "w"):
        monkeypatch.setattr(sys, "stdin", keyboard)
        result = hermes.run("terminal", chat, command=f"touch {marker}")
    assert "nobody answered" in result["output"] and not marker.exists()
    assert endings(hermes) == [("timeout", "broker")]


def test_with_nobody_to_ask_a_question_denies(hermes, marker):
    assert "nobody is in" in hermes.run("terminal", command=f"touch {marker}")["output"]
    assert not marker.exists()


def test_each_surface_gets_its_own_settings(hermes, monkeypatch):
    names = ("cli", "gateway", "cron")
    tables = [f'[surface.{name}.env]\npassthrough = ["{name}_SECRET"]\n' for name in names]
    (hermes.config / "config.toml").write_text("".join(tables))
    for name in names:
        monkeypatch.setenv(f"{name}_SECRET", name)
    command = "echo $cli_SECRET$gateway_SECRET$cron_SECRET"
    assert hermes.run("terminal", command=command)["output"] == "cli"
    monkeypatch.setenv("HERMES_CRON_SESSION", "1")
    assert hermes.run("terminal", command=command)["output"] == "cron"
    assert hermes.run("terminal", "alice", command=command)["output"] == "gateway"


@pytest.mark.promise(
    "Hermes: only the chat that caused a question answers it.", under="needs approval"
)
def test_neither_cron_mode_nor_yolo_answers_for_the_person(hermes, marker, monkeypatch):
    hermes.configure({"approvals": {"mode": "manual", "cron_mode": "approve"}})
    monkeypatch.setenv("HERMES_CRON_SESSION", "1")
    monkeypatch.setattr(hermes.approval, "_YOLO_MODE_FROZEN", True)
    assert "Execution denied" in hermes.run("terminal", command=f"touch {marker}")["output"]
    call = hermes.start("terminal", "alice", command=f"touch {marker}")
    hermes.question("alice")
    hermes.answer("alice", "deny")
    call.result(60)
    assert not marker.exists()


def test_it_can_be_limited_to_the_gateway(hermes, marker):
    hermes.configure(surfaces=["gateway"])
    hermes.run("terminal", "alice", command=f"echo >{marker}")
    assert not marker.exists()
    hermes.run("terminal", command=f"echo >{marker}")
    assert marker.exists()


def test_the_workspace_can_be_named(hermes, outside, marker):
    hermes.configure(workspace=str(outside))
    hermes.run("terminal", command=f"echo >{marker}; echo >{hermes.workspace}/other")
    assert marker.exists() and not (hermes.workspace / "other").exists()


def assert_blocked(hermes, cause):
    made = hermes.workspace / "made"
    for tool, args in {
        "terminal": {"command": f"echo >{made}"},
        "execute_code": {"code": f"open('{made}', 'w')"},
        "write_file": {"path": str(made), "content": "x"},
    }.items():
        error = hermes.run(tool, **args)["error"]
        assert "execbroker blocked" in error and cause in error
    assert not made.exists()


@pytest.mark.promise(
    "Hermes: a plugin that cannot do its job blocks the tools.", under="the log fails"
)
@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("tools.environments.local", "_find_bash"),
        ("tools.process_registry", "_find_shell"),
        ("tools.code_execution_tool", "_resolve_child_python"),
    ],
)
def test_a_missing_resolver_blocks(hermes, monkeypatch, path, name):
    monkeypatch.delattr(import_module(path), name)
    hermes.load()
    assert_blocked(hermes, name)


@pytest.mark.promise(
    "Hermes: a plugin that cannot do its job blocks the tools.", under="the log fails"
)
def test_a_failed_register_blocks(hermes, monkeypatch):
    monkeypatch.delattr(hermes.plugins.PluginContext, "register_middleware")
    hermes.load()
    assert_blocked(hermes, "register_middleware")


@pytest.mark.promise(
    "Hermes: a plugin that cannot do its job blocks the tools.", under="the log fails"
)
def test_a_bad_rules_file_blocks_until_it_is_mended(hermes):
    (hermes.config / "rules/bad.rules").write_text("rule(")
    assert_blocked(hermes, "bad.rules")
    (hermes.config / "rules/bad.rules").unlink()
    assert hermes.run("terminal", command="echo hi")["output"] == "hi"


def test_a_missing_dependency_blocks(hermes):
    code = """import sys
sys.modules["msgspec"] = None
import model_tools
print(model_tools.handle_function_call("terminal", dict(command="echo >made")))"""
    done = subprocess.run([sys.executable], input=code, text=True, capture_output=True, timeout=100)
    assert "execbroker blocked" in done.stdout and "msgspec" in done.stdout, done.stderr
    assert not (hermes.workspace / "made").exists()


@pytest.mark.parametrize("options", [{"surfaces": ["gatway"]}, {"surface": ["gateway"]}])
def test_a_bad_option_blocks(hermes, options):
    hermes.configure(**options)
    assert_blocked(hermes, "plugins.entries.execbroker")


@pytest.mark.promise(
    "Hermes: a plugin that cannot do its job blocks the tools.", under="the log fails"
)
def test_another_backend_blocks(hermes, monkeypatch):
    monkeypatch.setenv("TERMINAL_ENV", "ssh")  # with no host, so it could reach nothing
    assert_blocked(hermes, "'ssh' backend")


def test_when_hermes_exits_the_log_is_sealed_and_background_commands_end(hermes):
    tag = f"600.{os.getpid()}"
    code = f"""import model_tools
run = model_tools.handle_function_call
run("terminal", dict(command="echo >started; sleep {tag}", background=True))
run("terminal", dict(command="until [ -e started ]; do sleep 0.05; done"))"""
    done = subprocess.run([sys.executable], input=code, text=True, capture_output=True, timeout=60)
    assert done.returncode == 0 and "execbroker:" not in done.stderr, done.stderr
    assert (hermes.workspace / "started").exists()
    assert len(hermes.logged("seal")) == 1
    wait_until(lambda: not tagged(tag))


@pytest.mark.parametrize("choice", ["deny", "once"])
def test_a_connection_asks_in_its_own_chat(hermes, greeter, choice):  # noqa: F811
    (hermes.config / "rules/hosts.rules").write_text(greeter.rule)
    (hermes.config / "config.toml").write_text("isolate = false")  # The greeter is on loopback.
    hermes.run("terminal", "bob", command="true")
    call = hermes.start("terminal", "alice", command=greeter.command)
    assert hermes.question("alice")["command"] == f"connect to {greeter.target}"
    assert hermes.shown["bob"] == [] and not greeter.visits
    hermes.answer("alice", choice)
    assert call.result(60)["output"].count("hello") == greeter.visits == (choice == "once")


def change_a_protected_file(hermes, choice):
    call = hermes.start("terminal", "alice", command="echo 'export A=1' >.envrc")
    shown = hermes.question("alice")
    assert shown["command"].endswith(".envrc") and "+export A=1" in shown["description"]
    hermes.answer("alice", choice)
    result, path = call.result(60), hermes.workspace / ".envrc"
    assert (result["exit_code"] == 0) == (choice == "once"), result
    assert (path.exists() and path.read_text() == "export A=1\n") == (choice == "once")


@pytest.mark.parametrize("choice", ["deny", "once"])
def test_a_protected_file_asks_with_its_diff(hermes, choice):
    change_a_protected_file(hermes, choice)


def test_a_refusal_and_a_limit_are_explained(hermes, marker):
    (hermes.config / "config.toml").write_text("limits.processes = 10")
    output = hermes.run("terminal", command=f"echo >{marker}")["output"]
    assert str(marker) in output.partition("execbroker: ")[2]
    command = "bash -c '" + "sleep 9 | " * 20 + "true'"
    assert "limits.processes" in hermes.run("terminal", command=command)["output"]


def test_the_guides_sample_covers_the_command_line(hermes, marker):
    guide = (ROOT / "docs/guides/integrations.md").read_text()
    hermes.configure(import_module("yaml").safe_load(guide.split("```yaml")[1].split("```")[0]))
    hermes.load()
    assert "Read-only" in hermes.run("terminal", command=f"echo >{marker}")["output"]
    assert not marker.exists()


@pytest.fixture
def later(hermes, monkeypatch):
    """0.19, changed to look like the later releases that no package index has."""
    terminal = import_module("tools.terminal_tool")
    providers, built_in = {}, terminal._create_environment

    def register(_ctx, provider):
        providers[provider.name] = provider

    def create(env_type, **options):
        if env_type in providers:
            return providers[env_type].create_environment(**options)
        return built_in(env_type, **options)

    for name, contents in {
        "agent.terminal_env_provider": {"TerminalEnvironmentProvider": object},
        "tools.terminal_tool_lifecycle": {"cleanup_vm": terminal.cleanup_vm},
    }.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**contents))
    for owner, name, value in (
        (hermes.plugins.PluginContext, "register_terminal_environment_provider", register),
        (terminal, "_create_environment", create),
        (terminal, "_transform_sudo_command", terminal._transform_sudo_command.__wrapped__),
    ):
        monkeypatch.setattr(owner, name, value, raising=False)
    monkeypatch.setenv("TERMINAL_ENV", "execbroker")
    with monkeypatch.context() as moved:
        moved.delattr(terminal, "cleanup_vm")
        moved.delattr(import_module("tools.code_execution_tool"), "_is_usable_python")
        moved.delattr(import_module("tools.environments.local"), "_find_bash")
        hermes.load()
        yield hermes


def test_the_provider_sandboxes_the_terminal_and_the_file_tools(later, marker, monkeypatch):
    later.configure(surfaces=["cron"])
    test_terminal_is_sandboxed_and_keeps_its_state_for_each_chat(later, "trace", marker)
    test_file_tools_write_only_the_workspace(later, marker)
    test_the_sudo_password_does_not_enter_the_sandbox(later, monkeypatch)


def test_the_provider_asks_from_the_background(later, marker):
    test_a_background_command_asks_after_its_call_has_returned(later, marker, pty=False)


def test_the_provider_asks_from_a_script(later, marker):
    test_a_subprocess_of_execute_code_asks_in_its_own_chat(later, marker, "once")


def test_the_provider_asks_about_a_protected_file(later):
    change_a_protected_file(later, "once")


def test_the_provider_withdraws_a_question_at_a_timeout(later, marker):
    test_a_question_leaves_the_queue_when_hermes_times_its_command_out(later, marker)


def test_a_later_hermes_is_blocked_until_it_uses_the_provider(later, monkeypatch):
    monkeypatch.setenv("TERMINAL_ENV", "local")
    assert_blocked(later, "set terminal.backend to execbroker")


def test_a_provider_that_cannot_register_blocks(later, monkeypatch):
    context = later.plugins.PluginContext
    monkeypatch.setattr(context, "register_terminal_environment_provider", None)
    later.load()
    assert_blocked(later, "TypeError")


def test_without_its_middleware_the_provider_still_sandboxes(later, marker, monkeypatch):
    monkeypatch.setattr(later.plugins.get_plugin_manager(), "_middleware", {})
    assert "Read-only" in later.run("terminal", command=f"echo >{marker}")["output"]
    (later.config / "rules/bad.rules").write_text("rule(")
    assert "bad.rules" in later.run("terminal", "alice", command=f"echo >{marker}")["error"]
    assert not marker.exists()


def test_each_prompt_that_calls_a_tool_begins_a_turn(hermes):
    for turn, platform in [("t1", "cli"), ("t2", "subagent"), ("t3", "cli")]:
        prompt = {"turn_id": turn, "user_message": "Go on", "platform": platform}
        assert hermes.plugins.invoke_hook("pre_llm_call", **prompt) == []
        for _ in range(2):
            hermes.tools.handle_function_call("terminal", {"command": "true"}, turn_id=turn)
    assert [record["ids"]["turn_id"] for record in hermes.logged("turn")] == ["t1", "t3"]
