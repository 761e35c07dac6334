import gc
import os
import shutil
import signal
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import settings

from execbroker import EscalateServer, Policy
from execbroker.sandbox import scrub
from support import GATES

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Under nohup, or in the background of a script, these are ignored, and commands inherit that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)

# With these, a make that a test runs takes itself for a part of `make test`, and says so.
for name in ("MAKEFLAGS", "MFLAGS", "GNUMAKEFLAGS", "MAKELEVEL", "MAKEOVERRIDES"):
    os.environ.pop(name, None)

# A session names the secrets that it keeps out, and those of whoever runs the tests would be noise.
for name in os.environ.keys() - scrub(os.environ, allowlist=False, passthrough=()).keys():
    del os.environ[name]

# With these, a question would send a notification to the desktop of whoever runs the tests.
for name in ("DISPLAY", "WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS"):
    os.environ.pop(name, None)


def pytest_addoption(parser):
    words = "where bubblewrap cannot start, run the tests that hold under Landlock"
    parser.addoption("--or-landlock", action="store_true", help=words)


def pytest_configure(config):
    if config.getoption("--or-landlock"):
        config.pluginmanager.import_plugin("support.without_namespaces")


@pytest.fixture(autouse=True, scope="session")
def _outside_ci():
    """No question waits where CI is set. It stays until now, for pytest's own workers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CI", raising=False)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is collected stays to the end, and searching it for garbage would slow every test."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as heavy the cases of a test that repeat its earlier ones."""
    light = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("heavy"):
            earlier = light[item.nodeid.partition("[")[0]]
            if earlier and _repeats(item, earlier):
                item.add_marker(pytest.mark.heavy)
            else:
                earlier.append(item)


def _repeats(item, earlier):
    if (limit := item.get_closest_marker("heavy_after")) and len(earlier) >= limit.args[0]:
        return True
    case, first = item.callspec.params, earlier[0].callspec.params
    varied = {name for name in case if case[name] != first.get(name)}
    if varied == {"gate"}:
        is_about_gates = item.path.parent.name in ("gates", "escalation")
        return not (is_about_gates or item.get_closest_marker("promise"))
    return len(varied) > 1 and not varied.isdisjoint({"gate", "anyio_backend"})


@pytest.fixture
def scratch():
    """A folder that is closed to a sandbox, where one under /tmp would be replaced."""
    path = Path(tempfile.mkdtemp(prefix="execbroker-test-", dir="/var/tmp")).resolve()
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture(autouse=True)
def home(scratch, monkeypatch):
    """No test sees the real home folder or its settings."""
    path = scratch / "home"
    path.mkdir()
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setattr("execbroker.secrets.known._values", set())  # nor another test's secrets
    for name in [name for name in os.environ if name.startswith("XDG_")]:
        monkeypatch.delenv(name)
    return path


@pytest.fixture(autouse=True)
def etc(scratch, monkeypatch):
    """Where the administrator's files are for this process. The folder does not exist yet."""
    path = scratch / "etc"
    monkeypatch.setattr("execbroker.base.locations.ADMINISTRATOR", str(path))
    return path


@pytest.fixture
def workspace(scratch):
    path = scratch / "workspace"
    path.mkdir()
    return path


@pytest.fixture
def outside(scratch, monkeypatch):
    """A folder that the sandbox can read, because it is on PATH, and cannot write."""
    path = scratch / "outside"
    path.mkdir()
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{path}")
    return path


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=GATES)
def gate(request):
    return request.param


@pytest.fixture
def logs(scratch):
    path = scratch / "logs"
    path.mkdir()
    return path


@pytest.fixture
def make_server(gate, workspace, logs):
    """A server for each gate in turn, from the text of a rules file or from a callable."""

    def make(policy="", **options):
        policy = Policy.parse(policy) if isinstance(policy, str) else policy
        options = {"workspace": workspace, "audit": logs, "gate": gate} | options
        return EscalateServer(policy, **options)

    return make
