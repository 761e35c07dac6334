"""What passes between an editor and an agent that speaks ACP."""

import json
import os
from contextlib import ExitStack

import pytest

from execbroker.agents.acp import Guard

UPDATE = b'{"jsonrpc":"2.0",  "method":"session/update","params":{"text":"\xc3\xa9"}}\r\n'
WRITE = b'{"jsonrpc":"2.0","id":7,"method":"fs/write_text_file","params":{}}'


class Ends:
    def __init__(self, stack):
        (stdin, editor_writes), (editor_reads, stdout) = os.pipe(), os.pipe()
        self.notices = []
        guard = Guard({0: stdin, 1: stdout}, self.notices.append)
        os.close(stdout)
        fds = editor_writes, editor_reads, os.dup(guard.fds[1]), os.dup(guard.fds[0])
        self.to_agent, self.at_editor, self.to_editor, self.at_agent = (
            stack.enter_context(os.fdopen(fd, mode, 0))
            for fd, mode in zip(fds, ["wb", "rb"] * 2, strict=True)
        )
        guard.handed_over()


@pytest.fixture
def ends():
    with ExitStack() as stack:
        yield Ends(stack)


def test_the_editor_offers_neither_files_nor_terminals(ends):
    offers = {"fs": {"writeTextFile": True}, "terminal": True, "auth": {}}
    hello = {"id": 0, "method": "initialize", "params": {"clientCapabilities": offers}}
    ends.to_agent.write(json.dumps(hello).encode() + b"\n" + UPDATE)
    ends.to_agent.close()
    assert json.loads(ends.at_agent.readline())["params"] == {"clientCapabilities": {"auth": {}}}
    assert ends.at_agent.read() == UPDATE


def test_an_agent_that_asks_anyway_gets_an_error(ends):
    ends.to_editor.write(WRITE + b"\n")
    answer = json.loads(ends.at_agent.readline())
    assert answer["id"] == 7 and "outside the sandbox" in answer["error"]["message"]


@pytest.mark.parametrize(
    "line",
    [
        WRITE,
        b'{"id":1,"method":"terminal/create"}',
        b'{"id":1,"method":"_an/extension"}',
        b'{"id":1,"method":"terminal\\/create","method":"session/update"}',
        b'{"id":1,"Method":"terminal/create"}',
        b'{"id":1,"method":["terminal/create"]}',
        b'{"method":"session/update","params":\r%s\r}' % WRITE,
        b"[%s]" % WRITE,
        b"Loaded cached credentials.",
        b"\xff",
    ],
)
def test_only_the_conversation_reaches_the_editor(ends, line):
    ends.to_editor.write(UPDATE + line + b"\n" + UPDATE)
    ends.to_editor.close()
    assert ends.at_editor.read() == UPDATE * 2
    assert len(ends.notices) == 1
