import os
import time

import pytest

from execbroker.audit import AuditLog, files
from execbroker.audit.retention import prune
from execbroker.errors import AuditError, SettingsError
from execbroker.settings import Settings
from support import execbroker, records


def aged(path, days=10):
    os.utime(path, (time.time() - days * 86400,) * 2)
    return path


def finished(target=None, days=10):
    log = AuditLog.create(target, padding="x" * 10_000)
    log.seal()
    return aged(log.path, days)


@pytest.mark.parametrize(("setting", "removed"), [("", False), ("keep_days = 5", True)])
def test_a_session_removes_old_logs_only_if_told_to(scratch, workspace, setting, removed):
    old, young = finished(), finished(days=4)
    (config := scratch / "config.toml").write_text(f"[audit]\n{setting}")
    assert execbroker("run", "--config", config, "--", "true", cwd=workspace).returncode == 0
    assert (old.exists(), young.exists()) == (not removed, True)
    assert [r["file"] for r in records(files.latest(), "removal")] == [old.name] * removed


def test_the_oldest_go_until_the_rest_fit():
    paths = [finished() for _ in range(4)]
    prune(log := AuditLog.create(), 0, 0.025)
    assert [path.exists() for path in paths] == [False, False, True, True]
    assert [r["limit"] for r in records(log.path, "removal")] == ["keep_megabytes"] * 2


def test_running_named_and_foreign_files_stay(outside):
    running, folder = AuditLog.create(), files.logs_dir()
    aged(running.path)
    finished(outside / "named.jsonl")
    finished(folder / files.entry_name("0" * 16))
    (folder / files.entry_name("1" * 16)).write_text("notes\n")
    os.mkfifo(folder / files.entry_name("2" * 16))
    log = AuditLog.create()
    kept = set(folder.iterdir())
    finished()
    prune(log, 1e-9, 1e-9)
    assert set(folder.iterdir()) == kept and all(path.exists() for path in kept)


def test_a_removal_that_cannot_be_recorded_does_not_happen():
    old, log = finished(), AuditLog.create()
    log.seal()
    with pytest.raises(AuditError):
        prune(log, 1, 0)
    assert old.exists()


@pytest.mark.parametrize("value", ["-1", "nan", "true", '"7"'])
def test_a_bad_limit_is_refused(value):
    with pytest.raises(SettingsError, match="a number of days"):
        Settings.parse(f"audit.keep_days = {value}")
