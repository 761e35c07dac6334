"""A failed command hears what it was refused, and a successful one hears nothing."""

import anyio
import pytest

from execbroker import Settings
from support import execbroker, records, script
from support.network import isolated

pytestmark = pytest.mark.anyio


@pytest.fixture
def gate():
    return "trace"


@isolated
async def test_each_cause_is_one_line_and_only_for_a_failure(make_server, outside, logs):
    tries = f"touch {outside}/a {outside}/b; mkdir {outside}/c; curl -s a.example a.example"
    async with make_server().start_session() as session:
        fine, failed = [await session.exec(f"({tries}) 2>/dev/null; exit {n}") for n in (0, 3)]
        misleading = await session.exec("echo Read-only file system >&2; exit 1")
    assert (fine.output, fine.hint, failed.output, misleading.hint) == (b"", None, b"", None)
    write, connect = failed.hint.splitlines()
    assert write.startswith(f"touch may not write {outside}/a") and f"--write {outside}`" in write
    assert connect.startswith("curl may not connect") and 'host("a.example"' in connect
    refused = [(r["path"], r["change"]) for r in records(logs, "file") if r.get("refused")]
    assert refused == [(f"{outside}/{name}", "create") for name in "abc"] * 2


def test_the_remedies_work(make_server, home, outside):
    (home / ".aws").mkdir()
    (home / ".aws/key").write_text("dummy")
    rule = make_server().exec_blocking("cat ~/.aws/key").hint.partition("to allow it: ")[2]
    server = make_server(rule, approver=lambda question: "once")
    assert server.exec_blocking("cat ~/.aws/key").stdout == b"dummy"

    (home / ".toolrc").touch()
    command = "echo x >>~/.toolrc"
    setting = make_server().exec_blocking(command).hint.partition(", or ")[2]
    assert setting == 'write = ["~/.toolrc"] under [paths]'
    settings = Settings.parse("paths." + setting.removesuffix(" under [paths]"))
    assert make_server(settings=settings).exec_blocking(command).exit_code == 0


async def test_refusals_are_kept_at_any_depth(make_server, outside):
    rules = 'rule("id", action="deny")\nrule("xargs", action="escalate", grant=grant())'
    async with make_server(rules).start_session() as session:
        process = await session.spawn(f"echo | xargs id; echo {outside}/a | xargs touch; true")
        assert await process.wait() == 0
    kept = [(each.kind, each.program, each.rule) for each in process._job.tree.refusals.all]
    assert kept == [("exec", "id", "<rules>:1"), ("write", "touch", None)]


async def test_in_a_long_lived_shell_each_program_is_a_command(make_server, outside, workspace):
    notices = []
    script(workspace / "copes", f"touch {outside}/quiet; exit 0")
    async with make_server(on_notice=notices.append).start_session() as session:
        terminal = await session.open_terminal(["bash", "--norc"])
        await terminal.write(f"./copes; touch {outside}/a; touch {outside}/b\n".encode())
        with anyio.fail_after(30):
            while len(notices) < 2:
                await anyio.sleep(0.01)
        await terminal.write(b"exit 1\n")
        await terminal.wait()
    assert [line.split()[4] for line in notices] == [f"{outside}/a:", f"{outside}/b:"]


async def test_the_drop_in_shell_explains_before_it_exits(make_server, outside, workspace):
    async with make_server().start_session() as session:
        shell = await session.open_shell()
        for status in (0, 1):
            argv = [shell.path, "-c", f"touch {outside}/a 2>/dev/null; exit {status}"]
            done = await anyio.run_process(argv, cwd=workspace, check=False)
            assert done.stderr.count(b"execbroker: touch may not write") == status


def test_a_path_stays_text_and_a_flood_stays_short(workspace, outside):
    for number in range(20):
        (outside / f"{number:02}\x1b[2J\n").mkdir()
    command = f'for each in {outside}/*; do touch "$each/a"; done 2>/dev/null'
    said = execbroker("run", "-c", command, cwd=workspace).stderr
    assert b"\x1b" not in said and len(said.splitlines()) == 9 and b"12 earlier" in said
