"""What commands find in a credential's variable, in each place where they can run."""

import anyio
import pytest

from execbroker import BrokerError, Credential, EscalateServer, Policy, Settings
from support import script

pytestmark = pytest.mark.anyio

REAL = "ghp_" + "Dummy0Token1" * 3
RULE = 'credential("DEPLOY", hosts=["api.example"])\n'


@pytest.fixture(autouse=True)
def variable(monkeypatch):
    """Its name does not look secret."""
    monkeypatch.setenv("DEPLOY", REAL)


async def words(session, command, **options):
    result = await session.exec(command, **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout.decode().split()


@pytest.mark.parametrize("surface", ["cli", "gateway"])
async def test_nothing_lets_the_real_value_in(make_server, monkeypatch, outside, surface):
    monkeypatch.setenv("COPY", f"Bearer:{REAL}")
    file = script(outside / "token", "dummy-in-a-file", None)
    rules = f'{RULE}credential("FILED", hosts=["api.example"], file="{file}")'
    settings = Settings.parse('env.passthrough = ["*"]')
    async with make_server(rules, settings=settings, surface=surface).start_session() as session:
        token, *others = await words(session, "echo $DEPLOY $COPY $GIVEN", env={"GIVEN": REAL})
        assert others == [f"Bearer:{token}", token]
        assert token.startswith("ghp_") and len(token) == len(REAL)
        seen = (await session.exec(f"env; cat {file} /proc/*/environ")).stdout.decode()
        assert "FILED=" in seen
        assert REAL not in seen and "dummy-in-a-file" not in seen


async def test_each_grant_has_the_placeholder_the_value_or_nothing(make_server, outside):
    grants = {
        "brokered": 'grant=grant(hosts=["a.example"], secrets=["DEPLOY", "OWN"])',
        "named": 'grant=grant(network=True, secrets=["DEPLOY", "OWN"])',
        "unnamed": "grant=grant(network=True)",
        "outside": "",
    }
    rules = RULE
    for name, grant in grants.items():
        script(outside / name, 'echo "${DEPLOY:--} ${OWN:--} ${ALIAS:--}"')
        rules += f'rule("{name}", action="escalate", env=["DEPLOY", "ALIAS"], {grant})\n'
    own = Credential("OWN", ["api.example"], value="dummy-of-the-chat")
    async with make_server(rules).start_session(credentials=[own]) as session:
        token, other = await words(session, "echo $DEPLOY $OWN")
        seen = {name: await words(session, f"ALIAS=$DEPLOY {name}") for name in grants}
    assert seen == {
        "brokered": [token, other, token],
        "named": [REAL, own.value, "-"],
        "unnamed": ["-", "-", "-"],
        "outside": [REAL, "-", "-"],
    }


@pytest.mark.parametrize("gate", ["trace"])
@pytest.mark.parametrize("secrets", ["[]", '["DEPLOY"]'])
async def test_a_child_that_returns_has_the_placeholder(make_server, outside, secrets):
    script(outside / "tool", "COPY=${DEPLOY:--} printenv DEPLOY COPY")
    grant = f"grant(network=True, secrets={secrets})"
    rules = f'{RULE}rule("tool", action="escalate", grant={grant}, children=[])'
    async with make_server(rules).start_session() as session:
        token, *seen = await words(session, "echo $DEPLOY; tool")
    assert seen == [token, "-" if secrets == "[]" else token]


@pytest.mark.parametrize("gate", ["trace"])
async def test_a_placeholder_outlasts_a_reload_and_a_removed_value_stays_out(
    make_server, home, monkeypatch
):
    monkeypatch.setenv("DEPLOY", "plain-words-here")
    file = script(home / "own.rules", RULE, None)
    async with make_server(Policy.load(file)).start_session() as session:
        before = await words(session, "echo $DEPLOY")
        seen = []
        for rules in (RULE.replace("api.", "other."), "", RULE):
            file.write_text(rules)
            assert await session.reload_rules()
            seen.append(await words(session, "echo $DEPLOY"))
    assert seen == [before, [], before] and before != ["plain-words-here"]


async def test_the_drop_in_shell_follows_a_reload(make_server, workspace, home):
    file, seen = script(home / "own.rules", "", None), []
    async with make_server(Policy.load(file)).start_session() as session:
        argv = [(await session.open_shell()).path, "-c", "echo ${DEPLOY:0:4}:$DENO_CERT; env"]
        for rules in ("", RULE, ""):
            file.write_text(rules)
            await session.reload_rules()
            said = (await anyio.run_process(argv, cwd=workspace)).stdout.decode()
            assert REAL not in said
            prefix, _, bundle = said.split()[0].partition(":")
            seen.append((prefix, bundle.startswith("/dev/execbroker/")))
    assert seen == [("", False), ("ghp_", True), ("", True)]


@pytest.mark.parametrize("sandbox", ["landlock", "none"])
async def test_with_no_relay_the_variable_is_withheld(workspace, sandbox):
    notices = []
    server = EscalateServer(
        Policy.parse(RULE),
        workspace=workspace,
        sandbox=sandbox,
        settings=Settings.parse('env.passthrough = ["DEPLOY"]'),
        on_notice=notices.append,
    )
    async with server.start_session() as session:
        assert [await words(session, "echo $DEPLOY") for _ in range(2)] == [[], []]
    assert len([each for each in notices if "commands do not get DEPLOY" in each]) == 1


def test_a_call_or_a_blocking_session_has_its_own(workspace):
    def own(size):
        return [Credential("KEY", "api.example", value="k" * size)]

    server, length = EscalateServer(workspace=workspace, credentials=own(20)), "echo ${#KEY}"
    assert server.exec_blocking(length, credentials=own(30)).stdout == b"30\n"
    with server.start_blocking_session(credentials=own(40)) as session:
        assert session.exec(length).stdout == b"40\n"
    assert server.exec_blocking(length).stdout == b"20\n"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (REAL, "credentials takes a list"),
        ({"KEY": REAL}, "credentials takes a list"),
        ([Credential(f"{REAL}-", ["a.example"])], "name is that of a variable"),
        ([Credential("KEY", [])], "KEY is refused: .*hosts"),
        ([Credential("KEY", None)], "needs a name and hosts"),
        ([Credential("KEY", ["https://a.example"])], "is a URL"),
        ([Credential("KEY", ["*.com"])], "too wide"),
        ([Credential("KEY", ["a.example"], header="Host")], "cannot carry"),
        ([Credential("KEY", ["a.example"], value="")], "is empty"),
        ([Credential("KEY", ["a.example"], value=REAL.encode())], "must be text"),
        ([Credential("KEY", ["a.example"], value=f"{REAL}\r\nA: b")], "more than one line"),
        ([Credential("KEY", ["a.example"], value=REAL, file="/a")], "only one of"),
        ([Credential("KEY", ["a.example"], command="gh auth token")], "command"),
        ([Credential("KEY", ["a.example"])] * 2, "twice"),
    ],
)
def test_a_mistake_is_named_without_the_value(workspace, given, cause):
    with pytest.raises(BrokerError, match=cause) as error:
        EscalateServer(workspace=workspace, credentials=given)
    assert REAL not in str(error.value)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("config.toml", 'user_rules = "tighten"', "tighten"),
        ("rules/a.rules", 'host("a.example", action="deny")', "administrator denies a.example"),
    ],
)
def test_the_administrator_binds_an_applications_credentials(workspace, etc, name, text, cause):
    script(etc / name, text, None).chmod(0o644)
    own = [Credential("KEY", ["a.example"], value=REAL)]
    with pytest.raises(BrokerError, match=cause):
        EscalateServer(workspace=workspace, credentials=own)
    with pytest.raises(BrokerError, match=cause):
        EscalateServer(workspace=workspace).start_session(credentials=own)
