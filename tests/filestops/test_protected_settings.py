"""Changing the project settings of agents, editors and direnv."""

import json
import os
import subprocess

import anyio
import pytest

from execbroker import Policy, Settings, Verdict
from support import records
from support.repositories import repository

pytestmark = pytest.mark.anyio

NAMES = [".claude/settings.local.json", ".mcp.json", ".envrc", "app/.envrc", ".execbroker/x"]


def snapshot(folder):
    files = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return {
        str(path.relative_to(folder)): (
            os.readlink(path) if path.is_symlink() else (path.read_text(), path.stat().st_mode)
        )
        for path in files
    }


@pytest.mark.parametrize("present", [False, True])
async def test_a_write_needs_a_yes(run, workspace, person, present):
    for name in NAMES:
        (workspace / name).parent.mkdir(exist_ok=True)
        if present:
            (workspace / name).write_text("old\n")
    before = snapshot(workspace)
    text = "\n".join(f"(echo new >{name}); echo $?" for name in NAMES)
    assert (await run(text)).stdout == b"1\n" * len(NAMES)
    assert snapshot(workspace) == before
    person.says = True
    assert (await run(text)).stdout == b"0\n" * len(NAMES)
    assert {(workspace / name).read_text() for name in NAMES} == {"new\n"}
    assert (await run(text)).stdout == b"0\n" * len(NAMES)  # The same bytes need no question.
    assert len(person.asked) == 2 * len(NAMES)


WAYS = [
    "echo 'echo new' >.envrc; . ./.envrc; cat .envrc",
    "cat >.mcp.json <<<new",
    "{ echo a; /bin/echo b; echo c; } >>.envrc",
    "exec 3>.mcp.json; exec sh -c 'echo new >&3'",
    "cp source .mcp.json",
    "mv source .mcp.json",
    "ln source .mcp.json",
    "ln -s source .mcp.json",
    "ln -s folder .claude",
    "ln -s .mcp.json alias; echo new >alias",
    "mv folder .claude",
    "mkdir -p node_modules/x; cp -r folder node_modules/x/.claude; mv node_modules/x up",
    "rm .envrc",
    "chmod +x .envrc",
    "truncate -s 1 .envrc",
    "tar c --transform s/folder/.claude/ folder | tar x",
    """node -e 'const f = fs.promises; f.writeFile(".mcp.json", "x").then(async () =>
        console.log((await f.stat(".mcp.json")).size, await f.readFile(".mcp.json", "utf8")))'""",
]


def furnish(folder):
    (folder / "folder").mkdir(parents=True)
    for name in (".envrc", "source", "folder/settings.json"):
        (folder / name).write_text(f"{name}\n")
    return folder


@pytest.mark.promise(
    "Under the trace gate, an ordinary write to a protected file needs a yes unless it is"
    " harmless, and no yes opens execbroker's own files or `[paths] protect`.",
    under="only through the broker",
)
@pytest.mark.parametrize("text", WAYS)
async def test_each_way_to_change_one(run, scratch, workspace, person, notices, text):
    before = snapshot(furnish(workspace))
    assert (await run(text)).exit_code != 0
    after = snapshot(workspace)
    assert {name: after[name] for name in before} == before
    assert not any(name.startswith((".mcp", ".claude", "up")) for name in after)
    assert len(person.asked) == len(notices) == 1

    person.says, plain, second = True, furnish(scratch / "plain"), furnish(scratch / "second")
    expected = subprocess.run(["bash", "-c", text], cwd=plain, capture_output=True, check=True)
    result = await run(text, workspace=second)
    assert (result.exit_code, result.stdout, result.stderr) == (0, expected.stdout, b"")
    assert (snapshot(second), len(person.asked), len(notices)) == (snapshot(plain), 2, 1)


async def test_a_write_after_the_opener_has_gone_is_not_lost(run, workspace, person):
    person.says = True
    text = "mkfifo go; (exec 3>.envrc; { read <go; echo late >&3; } &) | { echo >go; cat; }"
    assert (await run(text)).exit_code == 0
    assert (workspace / ".envrc").read_text() == "late\n"


@pytest.mark.promise(
    "Only a person, or an approver that opts in, allows a change to a protected file.",
    under="only through the broker",
)
async def test_only_a_person_or_an_approver_that_opts_in_answers(run, workspace, scratch):
    async def yes(question):
        return True

    def settings(text):
        (scratch / "config.toml").write_text(f"[approvals]\n{text}")
        return Settings.load(scratch / "config.toml")

    for options in ({"approver": yes}, {"approver": None, "settings": settings('mode = "off"')}):
        assert (await run("echo >.envrc", **options)).exit_code == 1
        assert not (workspace / ".envrc").exists()
    await run("echo >.envrc", approver=yes, settings=settings("review_files = true"))
    assert (workspace / ".envrc").exists()


@pytest.mark.promise(
    "Under the trace gate, an ordinary write to a protected file needs a yes unless it is"
    " harmless, and no yes opens execbroker's own files or `[paths] protect`.",
    under="only through the broker",
)
async def test_our_own_files_never_change(run, workspace, person):
    (workspace / ".execbroker").mkdir()
    (own := workspace / ".execbroker/config.toml").write_text("# mine\n")
    person.says = True
    text = f"echo >>{own}; rm {own}; echo >x; mv x {own}; rm -r .execbroker; mv .execbroker y"
    await run(text, settings=Settings.load(own))
    assert (own.read_text(), person.asked) == ("# mine\n", [])


async def test_one_that_appears_anyway_is_left_and_reported(run, workspace, notices):
    def policy(request):
        return Verdict.escalate() if request.argv[0] == "touch" else Verdict.run()

    result = await run("touch .envrc; test -w .envrc", policy)
    assert (result.exit_code, (workspace / ".envrc").exists()) == (1, True)
    assert [notice.partition(",")[0] for notice in notices] == [".envrc has appeared"]


@pytest.mark.promise(
    "A question escapes the new text, and the log leaves it out.", page="guides/protected-files.md"
)
async def test_the_log_has_the_change_and_not_its_text(run, logs, person):
    person.says = True
    await run("printf '%s\\033[2J' $((6 * 7))secret >.envrc")
    text = "".join(path.read_text() for path in logs.rglob("*.jsonl"))
    records = {record["event"]: record for record in map(json.loads, text.splitlines())}
    fields = [records["protected"][name] for name in ("exec", "change", "action", "decided_by")]
    assert fields == [records["exec"]["seq"], "create", "allow", "person"]
    assert "42secret" not in text
    assert "+42secret" in str(person.asked[0])
    assert "\x1b" not in str(person.asked[0])


async def test_a_package_may_ship_settings(run, workspace, person):
    await run("mkdir -p node_modules/x/.vscode; echo >node_modules/x/.vscode/settings.json")
    assert (list(snapshot(workspace)), person.asked) == (
        ["node_modules/x/.vscode/settings.json"],
        [],
    )


@pytest.mark.parametrize("gate", ["shell"])
async def test_the_shell_gate_keeps_those_that_exist_read_only(run, workspace, person):
    (workspace / ".envrc").write_text("old")
    hook = repository(workspace / "inner") / ".git/hooks/pre-commit"
    await run(f"echo new >.envrc; echo new >{hook}")
    assert ((workspace / ".envrc").read_text(), hook.exists(), person.asked) == ("old", False, [])


@pytest.mark.promise(
    "Under the trace gate, an ordinary write to a protected file needs a yes unless it is"
    " harmless, and no yes opens execbroker's own files or `[paths] protect`.",
    under="only through the broker",
)
async def test_what_the_user_protects_or_hides_is_out_of_reach(run, workspace, person):
    for name in (".envrc", ".env"):
        (workspace / name).write_text(name)
    person.says = True
    settings = Settings.parse('[paths]\nprotect = [".envrc"]\nhide = [".env"]')
    await run("echo >.envrc; rm .envrc; ln .env .mcp.json; mv .env .mcp.json", settings=settings)
    assert [(workspace / name).read_text() for name in (".envrc", ".env")] == [".envrc", ".env"]
    assert not any(".env" in question.diff for question in person.asked)


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("git config core.pager x", "modify"),
        ("echo >>.git/config", "modify"),
        ("rm .git/config", "delete"),
        ("chmod +x .git/config", "mode"),
        ("echo >.envrc", "create"),
    ],
)
async def test_a_refused_change_is_logged_as_what_it_was(run, workspace, logs, text, change):
    repository(workspace)
    await run(text)
    [log] = logs.rglob("*.jsonl")
    assert [each["change"] for each in records(log) if each.get("refused")] == [change]


@pytest.mark.promise("A refused move keeps its source.", page="guides/protected-files.md")
@pytest.mark.parametrize(
    ("move", "source"),
    [
        ("mv /tmp/a/.envrc .envrc", "/tmp/a/.envrc"),
        ("mv /tmp/a/.envrc .mcp.json", "/tmp/a/.envrc"),
        ("mv /tmp/a a", "/tmp/a/.envrc"),
        ("mv ../shared/a a", "../shared/a/.envrc"),
        ("""python3 -c 'import shutil; shutil.move("/tmp/a/.envrc", ".envrc")'""", "/tmp/a/.envrc"),
    ],
)
async def test_a_refused_move_keeps_its_source(run, scratch, workspace, person, move, source):
    (workspace / ".envrc").write_text("old\n")
    (scratch / "shared/a").mkdir(parents=True)
    (scratch / "shared/a/.envrc").write_text("new\n")
    text = f"cp -r ../shared/a /tmp; {move}; echo $?; cat {source}"
    before = snapshot(workspace)
    assert (await run(text, write=[scratch / "shared"])).stdout == b"1\nnew\n"
    assert (snapshot(workspace), len(person.asked)) == (before, 1)
    person.says = True
    assert (await run(f"rm -df a; {text}", write=[scratch / "shared"])).stdout == b"0\n"
    assert "new\n" in [text for text, _ in snapshot(workspace).values()]
    assert len(person.asked) == 2


RENAME = "perl -e 'open F, q(>.mcp.json); print F q(#planted); close F; rename q(.mcp.json), shift'"


@pytest.mark.promise(
    "The broker reads no hidden file for a command, and writes no rules file.",
    under="rules, settings and log",
)
async def test_the_broker_writes_no_rules_file_that_a_reload_brought(
    make_server, workspace, home, person
):
    (folder := home / ".config/execbroker/rules").mkdir(parents=True)
    policy, person.says = Policy.load_user(), True
    async with make_server(policy, approver=person).start_session() as session:
        await session.exec("true")
        (workspace / "own.rules").write_text("# mine")
        (folder / "own.rules").symlink_to(workspace / "own.rules")
        assert await session.reload_rules()
        await session.exec(f"{RENAME} own.rules")
    assert (workspace / "own.rules").read_text() == "# mine"


@pytest.mark.promise(
    "The broker reads no hidden file for a command, and writes no rules file.",
    under="rules, settings and log",
)
async def test_the_broker_reads_no_file_that_was_hidden_meanwhile(make_server, workspace, person):
    server = make_server(settings=Settings.parse('[paths]\nhide = [".env"]'), approver=person)
    waits = "(echo >.envrc); : >began; until [ -e go ]; do sleep 0.05; done"
    copies = "perl -e 'link q(.env), q(.mcp.json); open F, q(.mcp.json); print <F>' >seen"
    async with server.start_session() as session, anyio.create_task_group() as group:
        group.start_soon(session.exec, f"{waits}; cat .env >direct; {copies}")
        with anyio.fail_after(60):
            while not (workspace / "began").exists():
                await anyio.sleep(0.05)
        (workspace / ".env").write_text("dummy")
        await session.exec(": >go")
    assert [(workspace / name).read_text() for name in ("direct", "seen")] == ["", ""]
