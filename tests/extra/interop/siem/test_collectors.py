"""Real collectors, each in a network and with files of its own."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import ROOT, execbroker, records, require, wait_until
from support.network import certificate, isolated

RSYSLOGD = shutil.which("rsyslogd", path="/usr/sbin:/sbin:/usr/bin")
JOURNALD = shutil.which("systemd-journald", path="/usr/lib/systemd:/lib/systemd")


@contextmanager
def running(command):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def lines(path):
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run(outside, workspace, settings, *command):
    (config := outside / "config.toml").write_text(f"[audit]\n{settings}")
    done = execbroker("run", "--config", config, "--", *command, cwd=workspace)
    assert done.returncode == 0, done.stderr
    return done.stderr.decode()


@isolated
def test_the_rsyslog_recipe(outside, workspace, home):
    require(RSYSLOGD, "rsyslog is not installed")
    server, client = certificate(outside, "localhost"), certificate(outside, "laptop.example")
    for made, name in ((client.path, "ca.pem"), (server.path, "collector.pem")):
        shutil.copy(made, outside / name)
    shutil.copy(server.key, outside / "collector.key")
    recipe = (ROOT / "examples/siem/rsyslog.conf").read_text()
    for folder in ("/etc/rsyslog.d/tls", "/var/log/execbroker"):
        recipe = recipe.replace(folder, str(outside))
    (outside / "rsyslog.conf").write_text(recipe)
    settings = 'syslog = "tls://localhost:6514"\nocsf_syslog = "tls://localhost:6515"\n'
    settings += f'tls_ca = "{server.path}"\n'
    copy, events = outside / "records.jsonl", outside / "events.jsonl"

    with running([RSYSLOGD, "-n", "-f", outside / "rsyslog.conf", "-i", outside / "pid"]):
        wait_until(lambda: listening(6514) and listening(6515))
        assert "lacks records from 1 on" in run(outside, workspace, settings, "uname")
        assert not lines(copy) and not lines(events)

        settings += f'tls_cert = "{client.path}"\ntls_key = "{client.key}"'
        run(outside, workspace, settings, "sh", "-c", "sleep 3", "é" * 60_000)
        written = home / ".local/state/execbroker/logs"
        wait_until(lambda: len(set(lines(copy))) == len(records(written)))
        exported = execbroker("audit", "export", "--all").stdout.splitlines()
        wait_until(lambda: set(lines(events)) == set(exported))
    done = execbroker("audit", "verify", "--all", "--copy", copy)
    assert (done.returncode, done.stdout.count(b"the collector's copy agrees")) == (0, 2)


@pytest.mark.parametrize("name", ["dev-log", "socket"])
@isolated
def test_journalctl_finds_the_records(outside, workspace, name):
    require(JOURNALD and shutil.which("bwrap"), "systemd or bubblewrap is not installed")
    (outside / "run").mkdir()
    (outside / "etc/systemd").mkdir(parents=True)
    (outside / "etc/machine-id").write_text("5" * 32 + "\n")
    (outside / "etc/systemd/journald.conf").write_text("[Journal]\nAudit=\nReadKMsg=no\n")
    # It gets a /run, a /dev and an /etc of its own, so that it cannot meet the machine's journal.
    command = ["bwrap", "--unshare-all", "--uid", "0", "--die-with-parent", "--ro-bind", "/", "/"]
    command += ["--dev", "/dev", "--proc", "/proc", "--bind", outside / "run", "/run"]
    command += ["--ro-bind", outside / "etc", "/etc"]
    sockets = outside / "run/systemd/journal"
    (link := outside / "log").symlink_to(sockets / name)

    def journal():
        query = ["journalctl", "-D", outside / "run/log/journal", "-t", "execbroker", "-o", "cat"]
        return subprocess.run(query, capture_output=True).stdout

    with running([*command, JOURNALD]):
        wait_until(link.exists)
        run(outside, workspace, f'syslog = "{link}"', "sleep", "1")
        log = Path(json.loads(execbroker("audit", "list", "--json").stdout)["log"])
        wait_until(lambda: journal() == log.read_bytes())
    (outside / "copy").write_bytes(journal())
    assert execbroker("audit", "verify", "--copy", outside / "copy").returncode == 0
