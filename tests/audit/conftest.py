import pytest

from execbroker.cli.main import main


@pytest.fixture
def audit(capfd, monkeypatch):
    """Run `execbroker audit`, and return its status, its output and its errors."""
    monkeypatch.delenv("COLUMNS", raising=False)
    return lambda *words: (main(["audit", *map(str, words)]), *capfd.readouterr())
