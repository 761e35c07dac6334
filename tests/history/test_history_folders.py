"""learn and replay choose their logs as the other readers do."""

from support import execbroker


def test_a_state_folder_stands_for_all_of_its_logs(home, scratch, workspace):
    for program in ("uname", "id"):
        assert execbroker("run", "-c", program, cwd=workspace).returncode == 0
    state, rules = home / ".local/state/execbroker", scratch / "learned.rules"
    rules.write_bytes(execbroker("learn", state).stdout)
    assert '["id", "uname"]' in rules.read_text()
    done = execbroker("replay", state, "--rules", rules)
    assert (done.returncode, done.stdout) == (0, b"0 of 4 verdicts would change\n")


def test_a_folder_with_no_log_does_not_pass_a_replay(scratch, logs):
    (scratch / "empty.rules").touch()
    done = execbroker("replay", logs, "--rules", scratch / "empty.rules")
    assert done.returncode == 125
    assert b"holds no audit log" in done.stderr
