"""Hosts and exposed ports, on a real Podman.

Rootless Podman cannot start from a user namespace of the test's, so these tests stay in the
machine's network. Both names are pinned to loopback, where the server is the test's own.
"""

import socket
import threading

import anyio
import pytest

from execbroker import EscalateServer, Policy, Settings
from support import records

CLIENT = """
import socket
print(socket.create_connection(("a.example", {port})).recv(9).decode())
try:
    socket.create_connection(("b.example", 443)).recv(9)
except OSError:
    print("refused")
with socket.create_server(("", {exposed})).accept()[0] as browser:
    browser.sendall(b"dev")
"""


@pytest.mark.anyio
async def test_hosts_and_an_exposed_port(image, gate, scratch, workspace, logs):
    (config := scratch / "config.toml").write_text(
        f'sandbox = "container"\nimage = "{image}"\nengine = "podman"\n[network]\nproxy = ""\n'
        'resolve = { "a.example" = "127.0.0.1", "b.example" = "127.0.0.1" }'
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        exposed = free.getsockname()[1]
    seen = []

    def greet():
        with listener.accept()[0] as client:
            client.sendall(b"hello")

    async def browse():
        while not records(logs, "expose"):
            await anyio.sleep(0.02)
        async with await anyio.connect_tcp("127.0.0.1", exposed) as stream:
            seen.append(await stream.receive())

    with socket.create_server(("127.0.0.1", 0)) as listener, anyio.fail_after(100):
        port = listener.getsockname()[1]
        threading.Thread(target=greet, daemon=True).start()
        server = EscalateServer(
            Policy.parse(f'host("a.example", port={port})'),
            workspace=workspace,
            audit=logs,
            gate=gate,
            settings=Settings.load(config),
            expose=[exposed],
        )
        async with server.start_session() as session, anyio.create_task_group() as group:
            group.start_soon(browse)
            result = await session.exec(
                ["python3", "-c", CLIENT.format(port=port, exposed=exposed)]
            )
            assert result.stdout == b"hello\nrefused\n", result.stderr
    assert seen == [b"dev"]
    verdicts = [(each["host"], each["action"]) for each in records(logs, "connect")]
    assert verdicts == [("a.example", "allow"), ("b.example", "deny")]
