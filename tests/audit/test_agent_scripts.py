"""An agent's script gives way to the model's command, and nothing that it runs is hidden."""

import shlex

import pytest

from execbroker import ExecRequest, Question
from execbroker.audit.views import wording
from execbroker.base.agent_scripts import shown, unwrapped
from execbroker.runtime import glance

SCRIPTS = {
    "claude": "source /s/a.sh 2>/dev/null || true && shopt -u extglob 2>/dev/null || true && "
    r'{{ {{ \builtin test -x /s/rm-guard/1b/rm && PATH="/bin:${{PATH-}}" /s/rm-guard/1b/rm -f'
    r" >/dev/null && \builtin test -x /bin/sh && \builtin export PATH=/s/rm-guard/1b"
    r'"${{PATH:+:$PATH}}" && \builtin shopt -s checkhash; }} 2>/dev/null || :; }} && '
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
    words, left_out, unknown = unwrapped(argv(agent, command))
    assert words == ("/bin/bash", "-c", "cd /app; " * (agent == "hermes") + command)
    assert not unknown
    assert ("reads /s/a.sh" in left_out) == (agent in ("claude", "codex"))


@pytest.mark.parametrize("agent", SCRIPTS)
@pytest.mark.parametrize("extra", [";EVIL;", "$(EVIL)", "`EVIL`", "\nEVIL\n", "'$(EVIL)'", ">EVIL"])
def test_nothing_that_is_slipped_into_a_script_is_hidden(agent, extra):
    *shell, script = argv(agent)
    for at in range(len(script) + 1):
        record = {"program": "/bin/bash", "argv": [*shell, script[:at] + extra + script[at:]]}
        assert "EVIL" in wording.command(record), at


@pytest.mark.parametrize(
    ("agent", "old", "new", "unknown"),
    [
        ("claude", "eval ", "{ 'eval' 'rm x' 2>/dev/null || :; } && eval ", "'eval' 'rm x'"),
        ("claude", "source", "eval 'rm x' && source", "eval 'rm x'"),
        ("claude", "checkhash", "cmdhist", "shopt -s cmdhist"),
        ("claude", "PATH=/s/rm-guard/1b", "PATH=/app/rm-guard/1b", "PATH=/app/rm-guard/1b"),
        ("claude", "/tmp/claude-4b5c-cwd", "/app/Makefile", ">| /app/Makefile"),
        ("claude", " && pwd", " && env >/app/env && pwd", "env >/app/env"),
        ("gemini", "/tmp/gemini-shell-zJ7t99/bgpids.tmp", "/app/Makefile", "=/app/Makefile"),
        ("gemini", "__code=$?", "wait; __code=$?", "wait;"),
        ("codex", "\nexec", "\numask 0\nexec", "umask 0"),
    ],
)
def test_a_changed_script_shows_the_command_and_then_what_is_new(agent, old, new, unknown):
    *shell, script = argv(agent)
    changed = [*shell, script.replace(old, new)]
    assert shown(changed).startswith("/bin/bash -c 'make test' (in a script like ")
    assert unknown in shown(changed) and "extglob" not in shown(changed)
    assert glance._shown(changed).startswith("make test (") and unknown in glance._shown(changed)


def test_the_files_that_a_known_step_runs_are_named():
    assert shown(argv("claude")).endswith("which reads /s/a.sh and takes rm from /s/rm-guard/1b)")
    *shell, script = argv("codex")
    step = 'if [ -n "${PATH:-}" ]; then export PATH=%s:"$PATH"; else export PATH=%s; fi\n'
    ours, other = "'/app/codex-path'", "'/b/codex-path'"
    assert "puts /app/codex-path on PATH" in shown([*shell, step % (ours, ours) + script])
    assert other in shown([*shell, step % (ours, other) + script])


@pytest.mark.parametrize(
    "script",
    [
        argv("codex")[2].replace("'/bin/bash'", "'/app/bash'"),
        "true; " * 400 + argv("claude")[2],
        "cd a && pwd -P >| b; eval ls",
    ],
    ids=["another shell", "much that is unknown", "no known step"],
)
def test_a_script_that_is_too_different_is_shown_whole(script):
    assert unwrapped(["/bin/bash", "-c", script]) is None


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
