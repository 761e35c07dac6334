import pytest

from execbroker.cli.main import main


@pytest.fixture
def audit(capfd):
    """Run `execbroker audit`, and return its status, its output and its errors."""
    return lambda *words: (main(["audit", *map(str, words)]), *capfd.readouterr())
