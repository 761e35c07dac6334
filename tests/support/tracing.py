"""Fixtures for tests of the trace gate."""

import shutil
import subprocess

import pytest

from support import ROOT, require

MARK = "#include <sys/stat.h>\nint main(int c, char **v) { mkdir(v[c - 1], 0755); return 7; }"


def build(path, source, *flags, language="c"):
    command = ["cc", "-x", language, "-", "-o", path, *flags]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    require(done.returncode == 0, f"cannot build {path.name}: {done.stderr}")
    return path


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trace")
    build(folder / "stub", (ROOT / "tests/support/trace_stub.c").read_text(), "-pthread")
    build(folder / "mark", MARK, "-static")
    return folder


@pytest.fixture
def stub(built, outside):
    return shutil.copy(built / "stub", outside)


@pytest.fixture
def mark(built, outside):
    return shutil.copy(built / "mark", outside)
