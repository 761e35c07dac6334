"""`session.open_terminal`."""

import anyio
import pytest

from execbroker import BrokerError
from support import open_fds, script

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def read_until(terminal, text=None):
    seen = b""
    with anyio.fail_after(15):
        while (text is None or text not in seen) and (more := await terminal.read()):
            seen += more
    assert text is None or text in seen
    return seen


async def test_a_host_drives_a_shell(make_server, outside):
    stub = script(outside / "escalated", f"stty size; read x; echo $x >{outside}/typed")
    async with make_server('rule("escalated", action="escalate")').start_session() as session:
        terminal = await session.open_terminal(rows=31, columns=90)
        await terminal.write(b"stty size\n")
        await read_until(terminal, b"31 90")
        terminal.resize(40, 120)
        await terminal.write(f"{stub}; exit 3\n".encode())
        await read_until(terminal, b"40 120")
        await terminal.write(b"hello\n")
        await read_until(terminal)
        assert await terminal.wait() == 3
        with pytest.raises(BrokerError, match="ended"):
            await terminal.write(b"more")
    assert (outside / "typed").read_text() == "hello\n"


async def test_output_ends_with_the_command_despite_a_background_job(make_server):
    async with make_server().start_session() as session:
        terminal = await session.open_terminal("sleep 600 & echo last")
        assert await terminal.wait() == 0
        assert await read_until(terminal) == b"last\r\n"


async def test_closing_hangs_up_and_wakes_a_reader(make_server):
    async with make_server().start_session() as session, anyio.create_task_group() as group:
        async with await session.open_terminal("echo ready; exec sleep 600") as terminal:
            await read_until(terminal, b"ready")
            group.start_soon(read_until, terminal)
            await anyio.sleep(0.02)
        assert await terminal.wait() == 129


async def test_the_session_closes_a_forgotten_terminal(make_server):
    before = open_fds()
    async with make_server().start_session() as session:
        terminal = await session.open_terminal()
        with pytest.raises(BrokerError, match="0 rows"):
            terminal.resize(0, 80)
        timed = await session.open_terminal(["sleep", "600"], timeout=0.1)
        assert await timed.wait() == 124
    assert open_fds() == before
    assert await terminal.read() == b""
    await terminal.aclose()
