"""A server on this machine's loopback, for tests of questions about connections."""

import socketserver
import threading

import pytest


class Greeter(socketserver.TCPServer):
    """Says hello to each client, and counts them."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.visits = 0
        port = self.server_address[1]
        self.target = f"localhost:{port}"
        self.rule = f'host("localhost", port={port}, ask=True)\n'
        self.command = f"cat </dev/tcp/127.0.0.1/{port}"

    def finish_request(self, request, _address):
        self.visits += 1
        request.sendall(b"hello\n")


@pytest.fixture
def greeter():
    with Greeter() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
