"""Serving the requests that other processes leave in a session's entry (`live/entry.py`)."""

from __future__ import annotations

import importlib
from typing import Any

import anyio

from ..base.tasks import Starter
from ..errors import BrokerError
from ..live.entry import Entry

HANDLERS = {
    "allow": "allow",
    "status": "glance",
    "stop": "stop",
}
"""The module in this folder for each kind of request. It is imported at the first one, and has
`async def handle(owner, **arguments)`, which returns JSON's values or raises `BrokerError`."""


async def serve(entry: Entry, start: Starter, owner: object) -> None:
    while True:
        await anyio.wait_readable(entry.bell.fileno())
        for number, request in entry.take_requests():
            start(_answer, entry, owner, number, request)


async def _answer(entry: Entry, owner: object, number: str, request: dict[str, Any]) -> None:
    try:
        if (name := HANDLERS.get(request["kind"])) is None:
            raise BrokerError("the session runs another version of execbroker, which lacks that")
        handler = importlib.import_module(f".{name}", __package__)
        entry.reply(number, {"result": await handler.handle(owner, **request["arguments"])})
    except BrokerError as error:
        entry.reply(number, {"error": str(error)})
    except Exception as error:
        entry.reply(number, {"error": f"the session failed: {type(error).__name__}: {error}"})
