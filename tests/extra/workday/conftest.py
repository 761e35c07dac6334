import os
import tempfile
from pathlib import Path

import pytest

from support import EXECBROKER, require
from support.network import isolated

from . import company, compare, machine, servers
from .home import CACHES, Saved, create, terminal


@pytest.fixture(scope="session")
def base():
    """The home folder, after `execbroker init`."""
    require(os.getuid() != 0, "needs an ordinary user: run `make test-workday`")
    require((machine.FETCHED / "installed").exists(), "needs the tools of `make test-workday`")
    scratch = Path(tempfile.mkdtemp(prefix="execbroker-test-", dir="/var/tmp")).resolve()
    folder = scratch / "user/home"
    authority = company.Authority(scratch / "authority", servers.HOSTS)

    @isolated
    def init(env):
        machine.enter(scratch, folder, authority.bundle)
        with servers.serving(scratch, authority):
            print(compare.must(f"{' '.join(EXECBROKER)} init", folder, env))
        # The tools that it asked have made caches, which some tasks must do without.
        compare.must(f"rm -rf {' '.join(CACHES)} .cache/[!t]* go", folder, env)

    try:
        create(folder, authority)
        init(env := terminal(folder, folder))
        yield compare.Base(Saved(scratch / "user", scratch / "saved"), env, authority)
    finally:
        machine.remove(scratch)
