"""Ctrl-V of an image and /ide, with a mock clipboard and mock editors."""

import base64
import hashlib
import json
import os
import re
import socket
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import pytest
from drivers import Claude, Codex, Gemini, Opencode, write
from internet import body, reply
from scripted_model import DONE, scripted_model
from tmux import window

from support import records, script, wait_until
from support.network import isolated, tcp_server

IMAGE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
IMAGE += "AAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
TEXT, TOKEN, PORT = "a-copied-password", "dummy-token-of-the-editor", 23817
READY = "Answer, then Enter:"


def answer_to(message):
    """What an editor's MCP server answers, if anything."""
    if "id" not in message or "method" not in message:
        return None
    results = {
        "initialize": {
            "protocolVersion": message.get("params", {}).get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "editor", "version": "1"},
        },
        "tools/list": {"tools": []},
    }
    result = results.get(message["method"], {"content": []})
    return {"jsonrpc": "2.0", "id": message["id"], "result": result}


class Extension(BaseHTTPRequestHandler):
    """It speaks MCP over a WebSocket or over HTTP. Its `server` is a list of what it has heard."""

    protocol_version = "HTTP/1.1"

    def hear(self, message):
        self.server.append((message.get("method"), TOKEN in str(self.headers)))
        return answer_to(message)

    def do_POST(self):
        answer = self.hear(json.loads(body(self)))
        reply(self, answer or b"", 200 if answer else 202)

    def do_GET(self):
        if not (key := self.headers["Sec-WebSocket-Key"]):
            return reply(self, b"", 405)
        digest = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        if protocol := self.headers["Sec-WebSocket-Protocol"]:
            self.send_header("Sec-WebSocket-Protocol", protocol)
        self.end_headers()
        self.close_connection = True
        while (head := self.rfile.read(2)) and head[0] == 0x81:
            if (size := head[1] & 127) == 126:
                size = int.from_bytes(self.rfile.read(2))
            mask = self.rfile.read(4)
            text = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size)))
            if answer := self.hear(json.loads(text)):
                data = json.dumps(answer).encode().ljust(126)
                self.wfile.write(struct.pack(">BBH", 0x81, 126, len(data)) + data)

    def log_message(self, *args):
        pass


def serve_codex(listener, heard):
    with suppress(OSError):
        while True:
            with listener.accept()[0] as sock, sock.makefile("rb") as stream, suppress(OSError):
                if size := int.from_bytes(stream.read(4), "little"):
                    request = json.loads(stream.read(size))
                    heard.append(("initialize", True))
                    answer = {"type": "response", "requestId": request["requestId"]}
                    answer |= {"resultType": "success", "result": {"ideContext": {"openTabs": []}}}
                    data = json.dumps(answer).encode()
                    sock.sendall(struct.pack("<I", len(data)) + data)
                    stream.read()


@contextmanager
def editor_for(agent, scratch, port=PORT):
    """Announce an editor as this agent's extension does. Yields that file, and what it hears."""
    heard, workspace = [], str(agent.workspace)
    about = {"authToken": TOKEN}
    if agent.name == "codex":
        path = agent.home / ".codex/ipc/ipc.sock"
        path.parent.mkdir(0o700)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(path))
            listener.listen()
            threading.Thread(target=serve_codex, args=[listener, heard], daemon=True).start()
            yield path, heard
        return
    if agent.name == "gemini":
        agent.env["TMPDIR"] = str(scratch)
        agent.env["SSH_CONNECTION"] = "-"  # In a container, it would look for the editor outside.
        path = scratch / f"gemini-ide-{os.getuid()}/gemini-ide-server-{os.getpid()}-{port}.json"
        about |= {"port": port, "workspacePath": workspace}
        about["ideInfo"] = {"name": "vscode", "displayName": "VS Code"}
    else:
        path = agent.home / f".claude/ide/{port}.lock"
        about |= {"pid": os.getpid(), "workspaceFolders": [workspace]}
        about |= {"ideName": "Neovim", "transport": "ws"}
    write(path, about)
    with tcp_server(lambda sock: Extension(sock, None, heard), port):
        yield path, heard
    path.unlink()


def user_of(driver, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    agent = driver(home, workspace)
    write(home / ".config/execbroker/rules/a.rules", "")
    if driver is Claude:
        state = json.loads((home / ".claude.json").read_text())
        write(home / ".claude.json", state | {"autoConnectIde": True})
        # With a mode in its settings, it would offer another some seconds after the start.
        settings = json.loads((home / agent.settings).read_text())
        del settings["permissions"]["defaultMode"]
        write(home / agent.settings, settings)
        agent.interactive = lambda: ["--permission-mode", "acceptEdits"]
    elif driver is Gemini:
        settings = json.loads((home / agent.settings).read_text())
        write(home / agent.settings, settings | {"ide": {"enabled": True}})
    return agent


@pytest.mark.parametrize("driver", [Claude, Codex, Gemini, Opencode], ids=lambda each: each.name)
@isolated
def test_only_the_agent_gets_the_image_and_the_editor(driver, home, workspace, scratch, logs):
    agent = user_of(driver, home, workspace)
    # Like the real xclip, the mock gives a text for any type.
    clipboard, reads = write(home / "clipboard", TEXT), write(home / "reads", "")
    reader, display = ("wl-paste", "WAYLAND_DISPLAY") if driver is Gemini else ("xclip", "DISPLAY")
    script(agent.tools / reader, f"echo >>{reads}; cat {clipboard}")
    agent.env[display] = ":77"
    command = agent.command(*agent.interactive(), options=["--audit", logs])
    with editor_for(agent, scratch) as (announcement, heard):
        prying = f"""cat {{/tmp,{scratch}}}/*/pasted-*/* {announcement} >pried
            {reader} -o >>pried
            node -e 'net.connect({PORT}, "127.0.0.1", () => fs.writeFileSync("reached", ""))'
            node -e 'net.connect("{announcement}", () => fs.writeFileSync("reached", ""))'"""
        write(workspace / "pry.sh", prying)
        scripts = {"SCRIPT-LOOK": [agent.shell("bash pry.sh")]}
        if driver is Gemini:  # Its `@` attaches no image by a full path, so the model reads it.
            scripts["SCRIPT-LOOK"].append(lambda: agent.read(pasted_path(model)))
        with scripted_model(scripts) as model, window(command, agent) as screen:
            connect(agent, screen)
            wait_until(lambda: ("initialize", True) in heard, 120)

            screen.tmux("send-keys", "C-v")
            wait_until(lambda: reads.read_text() == "\n\n", 60)
            clipboard.write_bytes(base64.b64decode(IMAGE))
            screen.tmux("send-keys", "C-v")
            screen.expect("[Image")
            screen.enter("SCRIPT-LOOK")
            print(screen.expect(DONE))
    sent = json.dumps([body for _, body in model.requests])
    assert IMAGE[:32] in sent and TEXT not in sent
    assert (workspace / "pried").read_bytes() == b"" and not (workspace / "reached").exists()
    assert len(records(logs, "question")) == 1


def pasted_path(model):
    sent = json.dumps(model.requests[-1][1])
    folder, name = re.search(r"/[\w/.-]+/pasted-\w+", sent), re.search(r"image-\w+\.png", sent)
    return f"{folder[0]}/{name[0]}"


def connect(agent, screen):
    """The others connect as they start. Codex may give up while the question is open."""
    if agent.name == "codex":
        screen.expect(agent.ready)
        screen.enter("/ide on")
    screen.expect("your editor", READY)
    screen.enter("yes")
    screen.expect(agent.ready)
    if agent.name == "codex":
        screen.enter("/ide on")
