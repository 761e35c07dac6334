"""The conformance suite, on the backends that need no engine."""

import pytest

from support.conformance import *  # noqa: F403


@pytest.fixture(params=["bwrap", "landlock", "none"])
def backend(request):
    return request.param
