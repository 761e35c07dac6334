import os
import shutil
import tempfile
from pathlib import Path

import pytest

from support import EXECBROKER, require
from support.network import isolated

from . import compare, machine, servers


@pytest.fixture(scope="session")
def starter():
    """What `execbroker init` writes on the test's machine."""
    require(os.getuid() != 0, "needs an ordinary user: run `make test-workday`")
    require((machine.FETCHED / "installed").exists(), "needs the tools of `make test-workday`")
    scratch = Path(tempfile.mkdtemp(prefix="execbroker-test-", dir="/var/tmp")).resolve()
    folder = scratch / "user/home/.config/execbroker"

    @isolated
    def init():
        machine.enter(scratch)
        env = machine.furnish(scratch)
        with servers.serving(scratch):
            print(compare.must(f"{' '.join(EXECBROKER)} init", env["HOME"], env))

    try:
        init()
        yield folder
    finally:
        shutil.rmtree(scratch)
