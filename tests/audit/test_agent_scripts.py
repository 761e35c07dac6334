"""An agent's script gives way to the model's command, unless that would hide something."""

import shlex

import pytest

from execbroker import ExecRequest, Question
from execbroker.audit.views import wording
from execbroker.base.agent_scripts import unwrapped

SCRIPTS = {
    "claude": "source /s/a.sh 2>/dev/null || true && shopt -u extglob 2>/dev/null || true && "
    "eval {word} < /dev/null && pwd -P >| /tmp/claude-4b5c-cwd",
    "gemini": "shopt -u promptvars nullglob extglob nocaseglob dotglob; "
    "_bgpids_file=/tmp/gemini-shell-zJ7t99/bgpids.tmp\n(\n"
    "  trap 'jobs -p > \"$_bgpids_file\"' EXIT\n{text}\n)\n__code=$?\nexit $__code",
    "codex": '__CODEX_SNAPSHOT_OVERRIDE_0="${{A-}}"\n\n'
    "if . '/s/a.sh' >/dev/null 2>&1; then :; fi\n\nexec '/bin/bash' -c {word}",
    "hermes": "builtin cd -- /app || exit 126\neval {word}\n__hermes_ec=$?\numask 077\n"
    "printf '\\n__HERMES_CWD_1__%s__HERMES_CWD_1__\\n' \"$(pwd -P)\"\nexit $__hermes_ec",
}


def argv(agent, command="make test"):
    return ("/bin/bash", "-c", SCRIPTS[agent].format(word=shlex.quote(command), text=command))


@pytest.mark.parametrize("agent", SCRIPTS)
@pytest.mark.parametrize("command", ["ls", "", "echo 'a' \"$b\"\n)\nrm c # \\", argv("claude")[2]])
def test_the_whole_command_comes_out(agent, command):
    words, left_out = unwrapped(argv(agent, command))
    assert words == ("/bin/bash", "-c", "cd /app; " * (agent == "hermes") + command)
    assert ("reads /s/a.sh" in left_out) == (agent in ("claude", "codex"))


@pytest.mark.parametrize("agent", SCRIPTS)
@pytest.mark.parametrize("extra", [";EVIL;", "$(EVIL)", "`EVIL`", "\nEVIL\n", "'$(EVIL)'", ">EVIL"])
def test_nothing_that_is_slipped_into_a_script_is_hidden(agent, extra):
    *shell, script = argv(agent)
    for at in range(len(script) + 1):
        record = {"program": "/bin/bash", "argv": [*shell, script[:at] + extra + script[at:]]}
        assert "EVIL" in wording.command(record), at


@pytest.mark.parametrize(
    ("agent", "old", "new"),
    [
        ("claude", "eval ", "{ 'eval' 'rm x' 2>/dev/null || :; } && eval "),
        ("claude", "/tmp/claude-4b5c-cwd", "/app/Makefile"),
        ("gemini", "/tmp/gemini-shell-zJ7t99/bgpids.tmp", "/app/Makefile"),
        ("codex", "'/bin/bash'", "'/app/bash'"),
    ],
)
def test_a_script_that_does_something_else_is_shown_whole(agent, old, new):
    *shell, script = argv(agent)
    assert unwrapped([*shell, script.replace(old, new)]) is None


@pytest.mark.parametrize("start", [("python3", "-c"), ("bash", "-l"), ("bash", "-c", "rm x")])
def test_only_a_shells_own_script_counts(start):
    assert unwrapped([*start, argv("claude")[2]]) is None


def test_a_question_shortens_its_ancestors_but_not_what_it_approves():
    shell = ExecRequest(program="/bin/bash", argv=argv("claude"), cwd="/app")
    child = ExecRequest(program="/bin/make", argv=("make", "test"), cwd="/app", parent=shell)
    rest = {"rule": None, "reason": "", "where": "host", "workspace": "/app", "session": "s"}
    about_child, about_shell = (
        str(Question(id="1", request=each, surface="cli", **rest)) for each in (child, shell)
    )
    assert "Started by: /bin/bash -c 'make test'\n" in about_child and "pwd" not in about_child
    assert "In short:   /bin/bash -c 'make test'\n" in about_shell and "pwd -P" in about_shell
