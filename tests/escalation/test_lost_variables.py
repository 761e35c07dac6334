"""An escalated command never runs unannounced without a change to its own variables."""

import subprocess
from types import SimpleNamespace

import pytest

from execbroker import Answer, Settings
from execbroker.escalation import losses, tool_variables
from support import script

RULE = 'rule("deploy", action="escalate"{})'
REFUSAL = b"deploy would run without your changes to STAGE,"


@pytest.fixture
def marker(outside, workspace):
    """`deploy` writes its stage here."""
    script(outside / "deploy", 'echo "${STAGE-none}" >>marker')
    return workspace / "marker"


def is_own(command, name, value="x", interpreter=None):
    argv = command.split()
    request = SimpleNamespace(argv=argv, program=argv[0], interpreter=interpreter, cwd="/w")
    return tool_variables.own(argv[0], request, {name: value}, [name]) == [name]


def test_which_variables_are_a_tools_own():
    own = """AWS_PROFILE aws, HOME aws, KUBECONFIG kubectl, AWS_PROFILE helm, GIT_DIR git,
        GIT_SSH_COMMAND git, DOCKER_HOST docker, PGHOST psql, TF_VAR_size terraform, GH_REPO gh,
        TAG docker compose up, TAG docker-compose up, TAG docker run -e TAG a, FLY_APP fly,
        TAG docker build --build-arg=TAG, DRY_RUN tool, DATABASE_URL tool, STAGE npm run deploy,
        STAGE make deploy, GIT_AUTHOR_NAME git commit, GIT_SEQUENCE_EDITOR git rebase"""
    others = """PGHOST aws, TAG docker ps, HOME ssh, GIT_INDEX_FILE gpg, GIT_ASKPASS git,
        CLAUDECODE make, npm_config_registry make, DOCKER_BUILDKIT docker, FLAVOUR tool"""
    for cases, expected in ((own, True), (others, False)):
        for name, command in (case.split(None, 1) for case in cases.split(",")):
            assert is_own(command, name) == expected, (name, command)
    assert not is_own("git push", "GIT_DIR", "/w/.git") and not is_own("aws", "HOME", None)
    assert not is_own("aws", "FLAVOUR", interpreter="python")


# What Claude Code and Gemini CLI give their shells.
AGENTS = """export CLAUDECODE=1 NoDefaultCurrentDirectoryInExePath=1 GEMINI_CLI=1 DISPLAY= \\
    GCM_INTERACTIVE=never GIT_CONFIG_SYSTEM=/dev/null GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_COUNT=2 \\
    GIT_CONFIG_KEY_0=credential.helper GIT_CONFIG_VALUE_0= DBUS_SESSION_BUS_ADDRESS= \\
    GIT_CONFIG_KEY_1=core.pager GIT_CONFIG_VALUE_1=cat
"""


def test_what_agents_set_for_every_command_refuses_nothing(make_server, marker):
    server = make_server(RULE.format("") + '\nrule("git", ["version"], action="escalate")')
    chosen = "GIT_CONFIG_KEY_1=remote.origin.url git version; unset GEMINI_CLI; deploy"
    result = server.exec_blocking(f"{AGENTS}deploy; git version; {chosen}")
    assert marker.read_text() == "none\n" and result.stdout.count(b"git version") == 1
    assert b"would run without your changes to GIT_CONFIG_KEY_1," in result.stderr


@pytest.mark.parametrize("more", ["", ", grant=grant()"])
def test_with_no_question_a_change_is_refused(make_server, marker, more):
    result = make_server(RULE.format(more)).exec_blocking("STAGE=test deploy; deploy")
    assert REFUSAL in result.stderr and marker.read_text() == "none\n"


@pytest.mark.parametrize("ask", [False, True])
def test_a_rule_that_skips_stubs_leaves_a_callers_own_folder_in_the_sandbox(
    make_server, marker, scratch, outside, monkeypatch, ask
):
    (stage := scratch / "stage").mkdir()
    monkeypatch.setenv("STAGE", str(stage))
    script(outside / "deploy", f'echo "$STAGE" >>marker; touch {stage}/escalated')
    rule = RULE.format(f', ask={ask}, skip_stubs=True, grant=grant(write=["$STAGE"])')
    server = make_server(rule, approver=lambda _: Answer("once"))
    server.exec_blocking("STAGE=/tmp/mine deploy")
    assert marker.read_text() == "/tmp/mine\n" and not (stage / "escalated").exists()
    server.exec_blocking("deploy")
    assert (stage / "escalated").exists()


def test_unsetting_is_a_change(make_server, marker, outside, monkeypatch):
    monkeypatch.setenv("DEPLOY_TO", "production")
    text = f"(unset DEPLOY_TO; deploy); (exec -c {outside}/deploy)"
    result = make_server(RULE.format("")).exec_blocking(text)
    assert result.stderr.count(b"changes to DEPLOY_TO,") == 2 and not marker.exists()


def test_an_applications_and_an_agents_changes_count(make_server, marker, workspace, monkeypatch):
    with make_server(RULE.format("")).start_blocking_session() as session:
        assert REFUSAL in session.exec("deploy", env={"STAGE": "test"}).stderr
        monkeypatch.setenv("DEPLOY_TO", "test")
        command = [session.open_shell().path, "-c", "deploy"]
        done = subprocess.run(command, cwd=workspace, capture_output=True, input=b"")
    assert b"changes to DEPLOY_TO," in done.stderr and not marker.exists()


def test_a_question_shows_it_even_after_a_remembered_yes(make_server, marker):
    asked = []

    def approver(question):
        asked.append(question.lost_env)
        assert ("without the caller's changes to STAGE" in str(question)) == bool(asked[-1])
        return Answer("deny" if question.lost_env else "session")

    server = make_server(RULE.format(", ask=True"), approver=approver)
    server.exec_blocking("deploy; deploy; STAGE=test deploy")
    assert asked == [(), ("STAGE",)] and marker.read_text() == "none\n" * 2


def test_with_approvals_off_it_is_refused(make_server, marker):
    settings = Settings.parse('approvals.mode = "off"')
    server = make_server(RULE.format(", ask=True"), settings=settings)
    assert REFUSAL in server.exec_blocking("STAGE=test deploy").stderr and not marker.exists()


def test_a_yes_does_not_cover_what_the_question_could_not_show(make_server, marker, monkeypatch):
    monkeypatch.setattr(losses, "callers_variables", lambda *_: None)  # as in a container
    server = make_server(RULE.format(", ask=True"), approver=lambda _: Answer("once"))
    assert REFUSAL in server.exec_blocking("STAGE=test deploy").stderr and not marker.exists()


def test_under_a_codex_rule_it_stays_in_the_sandbox(make_server, marker):
    server = make_server('prefix_rule(pattern=["deploy"], decision="allow")')
    assert server.exec_blocking("STAGE=test deploy").output == b""
    assert marker.read_text() == "test\n"


@pytest.mark.parametrize("grant", ["", ', grant=grant(secrets=["STAGE"])'])
def test_handing_on_an_address_does_not_cost_its_password(make_server, marker, monkeypatch, grant):
    monkeypatch.setenv("STAGE", "postgres://me:dummy1@db/app")
    make_server(RULE.format(f', env=["STAGE"]{grant}')).exec_blocking("deploy")
    assert marker.read_text() == "postgres://me:dummy1@db/app\n"
