import re

import pytest


@pytest.fixture
def gate():
    return "trace"


class Person:
    decided_by = "person"

    def __init__(self):
        self.says, self.asked = False, []

    async def __call__(self, question):
        self.asked.append(question)
        return self.says


@pytest.fixture
def person():
    return Person()


@pytest.fixture
def notices():
    return []


@pytest.fixture
def run(make_server, person, notices, home):
    """Run a script in a new session that has no rules."""
    (home / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.org\n")

    async def run(text, policy="", **options):
        options = {"approver": person} | options
        result = await make_server(policy, **options).exec(text, timeout=120)
        notices.extend(re.findall("execbroker: (.*)", result.stderr.decode()))
        return result

    return run
