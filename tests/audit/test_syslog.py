import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from execbroker.audit import AuditLog
from execbroker.audit.syslog.collector import Destination
from execbroker.audit.syslog.forwarder import Forwarder
from execbroker.base import locations
from execbroker.errors import SettingsError
from execbroker.settings import Settings
from support import execbroker, records, require, wait_until

RSYSLOGD = shutil.which("rsyslogd", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
FIELDS = "%pri% %protocol-version% %app-name% %procid% %msgid% %msg%"


class Rsyslog:
    def __init__(self, folder, transport):
        self.folder, self.out = folder, folder / "received"
        self.out.touch()
        ready = folder / "ready"
        config = (
            'global(maxMessageSize="512k")\nmodule(load="imuxsock" SysSock.Use="off")\n'
            f'template(name="t" type="string" string="{FIELDS}\\n")\n'
            f'action(type="omfile" file="{self.out}" template="t")\n'
            f'input(type="imuxsock" Socket="{ready}" UseSpecialParser="off" ParseHostname="on")\n'
        )
        self.address = str(ready)
        if transport != "unix":
            kind = socket.SOCK_STREAM if transport == "tcp" else socket.SOCK_DGRAM
            # Bound throughout and never listening, so that the port stays this test's own.
            self._held = socket.socket(type=kind)
            self._held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._held.bind(("127.0.0.1", 0))
            port = self._held.getsockname()[1]
            if transport == "udp":
                self._held.connect(("127.0.0.1", port))  # it now takes nobody else's datagrams
            self.address = f"{transport}://127.0.0.1:{port}"
            config += f'module(load="im{transport}")\n'
            config += f'input(type="im{transport}" address="127.0.0.1" port="{port}")\n'
        (folder / "rsyslog.conf").write_text(config)

    @contextmanager
    def running(self):
        command = [RSYSLOGD, "-n", "-f", self.folder / "rsyslog.conf", "-i", self.folder / "pid"]
        with subprocess.Popen(command) as process:
            try:
                wait_until((self.folder / "ready").exists)
                yield
            finally:
                process.terminate()

    def messages(self):
        lines = self.out.read_bytes().split(b"\n")[:-1]
        return [m for line in lines if (m := line.split(b" ", 5))[2] == b"execbroker"]

    def has(self, log):
        return set(log.read_bytes().splitlines()) <= {m[5] for m in self.messages()}


@pytest.fixture(params=["unix", "tcp", "udp"])
def rsyslog(request, outside):
    require(RSYSLOGD, "rsyslog is not installed")
    collector = Rsyslog(outside, request.param)
    yield collector
    if request.param != "unix":
        collector._held.close()


@contextmanager
def forwarded(address):
    log = AuditLog.create()
    forwarder = Forwarder(log, [Destination(address)])
    try:
        yield log
    finally:
        forwarder.seal()


def states(log):
    return [record["state"] for record in records(log.path, "syslog")]


def test_rsyslog_gets_each_record_of_a_session_whole(rsyslog, scratch, workspace, logs):
    (config := scratch / "config.toml").write_text(f'audit.syslog = "{rsyslog.address}"')
    with rsyslog.running():
        command = ["true", "é\n<1>1 forged", "x" * 20_000]
        done = execbroker("run", "--config", config, "--audit", logs, "--", *command, cwd=workspace)
        assert (done.returncode, done.stderr) == (0, b"")
        wait_until(lambda: rsyslog.has(next(logs.iterdir())))
    session = records(logs)[0]["session"].encode()
    assert [b"86", b"1", b"execbroker", session, b"exec"] in [m[:5] for m in rsyslog.messages()]
    assert not list((locations.state_dir() / "unsent").iterdir())


def test_a_collector_that_returns_is_caught_up(rsyslog):
    with forwarded(rsyslog.address) as log:
        for outage in (1, 2):
            log.write("exec", {"action": "deny"})
            wait_until(lambda n=outage: states(log).count("lost") == n)
            with rsyslog.running():
                wait_until(lambda: states(log)[-1] == "resumed" and rsyslog.has(log.path))
    assert {m[0] for m in rsyslog.messages() if m[4] == b"exec"} == {b"84"}


def test_a_later_session_sends_what_an_earlier_one_could_not(rsyslog, capfd):
    with forwarded(rsyslog.address) as first:
        first.write("exec", {})
    assert (states(first), records(first.path, "syslog")[-1]["unsent"]) == (["lost", "behind"], 1)
    assert "lacks records from 1 on" in capfd.readouterr().err
    with rsyslog.running(), forwarded(rsyslog.address):
        wait_until(lambda: rsyslog.has(first.path))


@pytest.mark.parametrize("kind", [socket.SOCK_DGRAM, socket.SOCK_STREAM])
def test_a_collector_that_never_reads_holds_nothing_up(scratch, kind):
    with socket.socket(socket.AF_UNIX, kind) as stuck:
        stuck.bind(address := str(scratch / "stuck"))
        if kind == socket.SOCK_STREAM:
            stuck.listen()
        with forwarded(address) as log:
            for _ in range(2000):
                log.write("exec", {"argv": ["x" * 1000]})
    assert (len(records(log.path, "exec")), states(log)) == (2000, ["behind"])
    assert execbroker("audit", "verify", log.path).returncode == 0


def test_a_record_too_long_for_a_datagram_is_marked(scratch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as collector:
        collector.bind(address := str(scratch / "socket"))
        collector.settimeout(20)
        with forwarded(address) as log:
            log.write("exec", {"argv": ["é" * 3_000_000], "action": "run"})
            _, data = collector.recv(8192), collector.recv(8192)
    cut = json.loads(data.partition(b"] ")[2])
    assert (cut["cut"], cut["action"]) == (len(log.path.read_bytes().splitlines()[1]), "run")


@pytest.mark.parametrize("bad", ["log", "tcp://h", "udp://:1", "tcp://h:65536", "ssl://h:1"])
def test_a_bad_address_is_refused(bad):
    with pytest.raises(SettingsError, match="tcp://host:port"):
        Settings.parse(f'audit.syslog = "{bad}"')
