import os
import re

import pytest

from support import hosts

notices, serve = hosts.notices, hosts.serve


@pytest.fixture(autouse=True)
def no_settings_of_the_machine(monkeypatch):
    for name in list(os.environ):
        if re.match(r"(?i)(PIP|UV|NPM|JAVA_TOOL|SSH|SSL|GIT)_|PG|.*_CA_BUNDLE", name):
            monkeypatch.delenv(name)
