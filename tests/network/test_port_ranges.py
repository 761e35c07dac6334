"""Ranges of exposed ports, in settings, arguments and flags."""

import pytest

from execbroker import BrokerError, Settings
from execbroker.cli.main import main
from execbroker.setup import make_setup


def test_the_ranges_of_settings_and_arguments_add_up(workspace):
    settings = Settings.parse('[network]\nexpose = ["3000 - 3002", "3001", 8080]')
    assert settings.network.expose == (3000, 3001, 3002, 8080)
    setup = make_setup(workspace=workspace, settings=settings, expose="3002-3003")
    assert setup.expose == (3000, 3001, 3002, 3003, 8080)
    with pytest.raises(BrokerError, match="limit of 1024 exposed ports"):
        make_setup(workspace=workspace, settings=settings, expose=["1-1024"])


@pytest.mark.parametrize("text", ["", "0-9", "80-", "1-2-3", "80,81", "80:81", "9-65536", "8-7"])
def test_a_bad_range_is_named(text, capsys):
    with pytest.raises(SystemExit):
        main(["run", f"--expose={text}", "true"])
    assert repr(text) in capsys.readouterr().err
