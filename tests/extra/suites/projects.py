"""The projects whose test suites are compared, and the tests that are known to differ."""

import os
import platform
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple


class Known(NamedTuple):
    """A test that passes in plain bash and cannot pass unattended under the starter."""

    reason: str
    says: str
    """Words from its report, which tie the outcome to that reason."""
    outcome: str = "failed"


class Project(NamedTuple):
    name: str
    version: str
    leans_on: str
    minimum: int
    """At least this many tests must pass in plain bash, or agreement would mean little."""
    command: str = "python -m pytest tests"
    needs: tuple = ()
    """Packages that are too large to copy for the other projects."""
    known: Mapping = MappingProxyType({})

    @property
    def pin(self):
        return f"{self.name}=={self.version}"


_CHROMIUM = {
    f"tests/test_process.py::{name}[headless=True-gpu=False-extension=False-sandbox=True]": Known(
        "Chromium's own sandbox needs a user namespace, which a command may not make.",
        says="The browser seemed to close immediately after starting",
    )
    for name in ("test_context", "test_no_context")
    if "ubuntu" not in platform.version().lower()  # There they skip on both sides.
}
_ROOT_DEVICE = {
    f"tests/test_linux.py::TestRootFsDeviceFinder::{name}": Known(
        "A sandbox's root folder is a tmpfs, which has no device.", says
    )
    for name, says in {
        "test_against_findmnt": "None == 'tmpfs'",
        "test_comparisons": "None is not None",
        "test_disk_partitions_mocked": "'/dev/root' != '/dev/root'",
    }.items()
    if os.major(os.stat("/").st_dev)  # Nor has a container's, and there they fail on both sides.
}
_PSUTIL = _ROOT_DEVICE | {
    "tests/test_linux.py::TestProcess::test_readlink_path_deleted_mocked": Known(
        "/home is closed, so a sandbox does not say which names are absent from it.",
        says="Permission denied: '/home/foo (deleted)'",
    ),
    "tests/test_linux.py::TestSystemNetIfAddrs::test_ips": Known(
        "The made-up addresses of hosts are on loopback, where the test expects only one address.",
        says="'28.198.0.1' == '127.0.0.1'",
    ),
    "tests/test_process.py::TestProcess::test_children_duplicates": Known(
        "It needs a process that has several children, and a sandbox sees only its own few.",
        says="Skipped: PID 0",
        outcome="skipped",
    ),
}
# These visit each mounted disk, and so fail in plain bash if one is out of reach, as Podman's is.
_EVERY_DISK = (
    "tests/test_linux.py::TestSystemDiskPartitions::test_against_df",
    "tests/test_posix.py::TestSystemAPIs::test_disk_usage",
    "tests/test_scripts.py::TestExampleScripts::test_disk_usage",
    "tests/test_system.py::TestDiskAPIs::test_disk_partitions",
)
_MOUNTS = [line.split()[:2] for line in Path("/proc/mounts").read_text().splitlines()]
_OUT_OF_REACH = any(disk.startswith("/dev/") and not os.path.exists(at) for disk, at in _MOUNTS)

PROJECTS = [
    Project("pexpect", "4.9.0", "Terminals", 220),
    Project(
        "choreographer",
        "1.4.0",
        "Chromium",
        40,
        # With no network, these two pass only if Chromium's error page takes half a second.
        "python -m pytest tests -p choreographer_fixtures"
        " -k 'not test_create_and_wait and not test_navigate_and_wait'",
        needs=("numpy==2.4.6",),
        known=_CHROMIUM,
    ),
    Project("watchdog", "7.1.1", "File watching", 500),
    Project("sh", "2.4.0", "Processes", 175),
    Project(
        "psutil",
        "7.2.2",
        "Processes",
        390,
        "PYTHONPATH=$PWD python -m pytest tests -o verbosity_subtests=0"
        + "".join(f" --deselect {name}" for name in _EVERY_DISK if _OUT_OF_REACH),
        known=_PSUTIL,
    ),
    Project(
        "vcs-versioning",
        "2.6.0",
        "git",
        640,
        "python -m pytest testing_vcs -p no:asyncio",
    ),
    Project("waitress", "3.0.2", "Sockets", 750, "python -m pytest tests --no-cov"),
]
