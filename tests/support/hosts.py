"""Sessions whose made-up hosts lead to loopback, for use in an `isolated` test."""

import shlex

import anyio
import pytest

from execbroker import Settings
from support import PYTHON, SLOWDOWN, records

NAMES = ("a.example", "b.example")
traced = pytest.mark.parametrize("gate", ["trace"])


@pytest.fixture
def notices():
    return []


@pytest.fixture
def serve(make_server, scratch, notices):
    def make(rules="", network="", names=NAMES, **options):
        pins = ", ".join(f'"{name}" = "127.0.0.1"' for name in names)
        (path := scratch / "config.toml").write_text(
            f"[network]\nresolve = {{ {pins} }}\n{network}"
        )
        return make_server(rules, settings=Settings.load(path), on_notice=notices.append, **options)

    return make


def python(source):
    return f"{PYTHON} -IS -c {shlex.quote('import socket, sys' + chr(10) + source)}"


def connects(logs):
    return [(each["host"], each["port"], each["action"]) for each in records(logs, "connect")]


def said(result, notices):
    return "\n".join([result.stderr.decode(), result.hint or "", *notices])


async def until(condition):
    with anyio.fail_after(20 * SLOWDOWN):
        while not condition():
            await anyio.sleep(0.01)
