import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def scratch():
    """A folder that a sandbox can see, which one under /tmp is not."""
    path = Path(tempfile.mkdtemp(prefix="execbroker-test-", dir="/var/tmp")).resolve()
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture(autouse=True)
def home(scratch, monkeypatch):
    """No test sees the real home folder or its settings."""
    path = scratch / "home"
    path.mkdir()
    monkeypatch.setenv("HOME", str(path))
    for name in [name for name in os.environ if name.startswith("XDG_")]:
        monkeypatch.delenv(name)
    return path


@pytest.fixture
def workspace(scratch):
    path = scratch / "workspace"
    path.mkdir()
    return path


@pytest.fixture
def outside(scratch):
    """A folder that the sandbox can read and cannot write."""
    path = scratch / "outside"
    path.mkdir()
    return path
