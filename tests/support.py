"""Small helpers that many tests share."""

import os
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def require(condition, why):
    """Skip on a machine that lacks a feature; in CI that is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def script(path, body, shebang="#!/bin/sh"):
    """Write an executable stub."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{shebang}\n{body}\n" if shebang else f"{body}\n")
    path.chmod(0o755)
    return path


def wait_until(condition, seconds=20):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value
