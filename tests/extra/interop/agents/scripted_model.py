"""A model that makes a fixed list of tool calls, in the protocol of any of the four agents.

A script is chosen by its name, which the prompt must hold. Its next step is the one after the tool
results that the request has. A request that offers no tools, such as one for a title, gets text.
"""

import json
import re
from contextlib import contextmanager
from typing import NamedTuple

from support.network import http_server

DONE = "The script is done."


class Call(NamedTuple):
    tool: str
    arguments: dict | str
    """Text is the input of one of Codex's free-form tools."""


class Model:
    def __init__(self, scripts):
        self.scripts = scripts
        """For each name, a list of calls. A function in place of one may wait, and returns it."""
        self.results = {}
        """For each name, the tool results that the agent has sent, as JSON text."""
        self.requests = []
        """The headers and the body of each request."""

    def _step(self, turns, has_tools):
        """`turns` has ("prompt", text) and ("result", anything). Returns an id and a call."""
        name, results = None, []
        for kind, content in turns:
            if kind == "result":
                results.append(json.dumps(content))
            elif (named := next((n for n in self.scripts if n in content), name)) != name:
                name, results = named, []
        if name is None or not has_tools:
            return None, None
        self.results[name] = results
        steps = self.scripts[name][len(results) :]
        call = steps[0] if steps else None
        key = re.sub(r"\W", "_", f"call_{name}_{len(results)}")
        return key, call() if callable(call) else call

    def _read(self, handler):
        body = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
        self.requests.append((dict(handler.headers), body))
        return body

    def anthropic(self, handler):
        body, turns = self._read(handler), []
        for message in body["messages"]:
            content = message["content"]
            for part in [{"text": content}] if isinstance(content, str) else content:
                if part.get("type") == "tool_result":
                    turns.append(("result", part.get("content")))
                elif message["role"] == "user":
                    turns.append(("prompt", part.get("text", "")))
        key, call = self._step(turns, body.get("tools"))
        if call:
            block = {"type": "tool_use", "id": key, "name": call.tool, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": DONE}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{len(self.requests)}", "type": "message", "role": "assistant"}
        message |= {"model": body["model"], "content": [], "usage": usage}
        stop = {"stop_reason": "tool_use" if call else "end_turn"}
        _stream(
            handler,
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        )

    def openai(self, handler):
        if handler.headers["Upgrade"]:  # This status makes Codex do without its WebSocket.
            self.requests.append((dict(handler.headers), {}))
            return handler.send_error(426)
        body, turns = self._read(handler), []
        for item in body["input"]:
            if item.get("type", "").endswith("_output"):
                turns.append(("result", item.get("output")))
            elif item.get("role") == "user":
                turns.append(("prompt", json.dumps(item["content"])))
        key, call = self._step(turns, body.get("tools"))
        if call is None:
            content = [{"type": "output_text", "text": DONE}]
            item = {"type": "message", "role": "assistant", "content": content}
        elif isinstance(call.arguments, str):
            item = {"type": "custom_tool_call", "input": call.arguments}
        else:
            item = {"type": "function_call", "arguments": json.dumps(call.arguments)}
        if call:
            namespace, _, name = call.tool.rpartition(".")
            item |= {"call_id": key, "name": name} | ({"namespace": namespace} if namespace else {})
        response = {"id": f"resp_{len(self.requests)}"}
        _stream(
            handler,
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        )

    def gemini(self, handler):
        body, turns = self._read(handler), []
        for message in body["contents"]:
            for part in message["parts"]:
                if "functionResponse" in part:
                    turns.append(("result", part["functionResponse"]["response"]))
                elif message["role"] == "user":
                    turns.append(("prompt", part.get("text", "")))
        _, call = self._step(turns, body.get("tools"))
        part = {"text": DONE}
        if call:
            part = {"functionCall": {"name": call.tool, "args": call.arguments}}
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        _stream(handler, {"candidates": [candidate], "usageMetadata": {"totalTokenCount": 2}})


def _stream(handler, *events):
    body = b""
    for event in events:
        name = f"event: {event['type']}\n" if "type" in event else ""
        body += f"{name}data: {json.dumps(event)}\n\n".encode()
    handler.send_response(200)
    handler.send_header("Content-Type", "text/event-stream")
    handler.send_header("Connection", "close")
    handler.send_header("Content-Length", str(len(body)))  # It closes without TLS's last message.
    handler.end_headers()
    handler.wfile.write(body)


@contextmanager
def scripted_model(scripts, port, tls=None):
    """Serve on loopback, in the body of an @isolated test."""
    model = Model(scripts)
    pages = {
        "/v1/messages": model.anthropic,
        "/v1/responses": model.openai,
        "/v1beta/models/gemini-2.5-pro:streamGenerateContent": model.gemini,
    }
    with http_server(pages, port, tls=tls):
        yield model
