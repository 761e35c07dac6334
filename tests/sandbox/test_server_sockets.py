"""`EscalateServer(sockets=)`."""

import socket
import tempfile
from pathlib import Path

import pytest

from execbroker import BrokerError

CONNECT = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"


def test_only_the_named_folder_takes_connections_and_it_stays_read_only(make_server):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as named,
        tempfile.TemporaryDirectory(dir="/tmp") as other,
        make_server(sockets=[named]).start_blocking_session() as session,
    ):
        for folder, status in ((named, 0), (other, 1)):
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(f"{folder}/socket")
                listener.listen()
                result = session.exec(["python3", "-c", CONNECT, f"{folder}/socket"])
                assert result.exit_code == status, result.stderr
        session.exec(f"echo >{named}/marker")
        assert not Path(named, "marker").exists()


def test_a_missing_path_is_refused(make_server, outside):
    with pytest.raises(BrokerError, match="does not exist"):
        make_server(sockets=outside / "missing")
