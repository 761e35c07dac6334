"""The fixtures that choreographer's tests use, which its source archive leaves out."""

import choreographer
import pytest
import pytest_asyncio

pytest.default_timeout = 60


def pytest_generate_tests(metafunc):
    choices = {"headless": [True], "gpu": [False], "extension": [False], "sandbox": [False, True]}
    for name, values in choices.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, values, ids=[f"{name}={value}" for value in values])


@pytest_asyncio.fixture
async def browser():
    async with choreographer.Browser(headless=True) as opened:
        yield opened
