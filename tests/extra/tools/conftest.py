"""Real tools, used where a sandbox could mislead them. `make test-tools` fetches them."""

import os
import re

import pytest

from support import ROOT, require


@pytest.fixture(autouse=True)
def no_settings_of_the_machine(monkeypatch):
    for name in list(os.environ):
        if re.match(r"(?i)(PIP|UV|NPM|SSH|SSL|GIT|AWS|CCACHE|BUN)_|PG|.*_(CA_BUNDLE|PROXY)", name):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def fetched():
    """The folder with the packages of requirements.txt, and a node_modules for package.json."""
    folder = ROOT / "build/tools"
    require((folder / "installed").exists(), "needs the tools of `make test-tools`")
    return folder
