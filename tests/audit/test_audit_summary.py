"""`audit summary`. tests/extra/interop/agents/test_night.py reads that of real agents."""

import os
import shutil

from support import execbroker
from support.logs import Story
from support.repositories import git, repository


def session(*commands, stopped=False, **ending):
    story = Story()
    first, *_ = map(story.run, commands)
    story.note("exit", exec=story.run("child", parent=first), status=7)
    if stopped:
        story.note("stop")
    story.note("exit", exec=first, **{"status": 0, "signal": None} | ending)
    return story.end()


def endings(audit, *words):
    lines = audit("summary", *words)[1].splitlines()
    return [line.partition(": ")[2] for line in lines if line[:1].strip()]


def test_it_says_how_each_session_ended(audit):
    session("make", status=2)
    session("make", status=137, signal=9)
    session("make", status=143, signal=15, stopped=True)
    session("make", "ls")
    Story().log.close()
    running = Story()
    edited = session("make", status=2)
    edited.write_bytes(edited.read_bytes().replace(b'"status":2', b'"status":0'))
    session("make").unlink()
    *sound, tampered, missing = endings(audit)
    assert sound == [
        *("exited with 2", "killed by signal 9", "stopped with `execbroker stop`", "ended"),
        *("crashed, or its log was cut off", "running"),
    ]
    assert tampered.startswith("its log cannot be trusted (tampered")
    assert missing.startswith("its log cannot be trusted (missing")
    running.end()


def test_it_shows_the_last_day_unless_sessions_are_chosen(audit):
    old = session("make", status=1)
    os.utime(old, (0, old.stat().st_mtime - 30 * 3600))
    assert "no session has been active since 24h" in audit("summary")[2]
    session("make")
    assert endings(audit) == ["exited with 0"]
    for words in (["--since", "2d"], ["--all"], ["--last", "2"]):
        assert endings(audit, *words) == ["exited with 1", "exited with 0"]
    assert endings(audit, old) == ["exited with 1"]


def test_text_from_the_sandbox_stays_text(audit):
    story = Story()
    writer = story.run("\x1b[2J\npushed: main")
    story.note("file", exec=writer, path="/a\n\x1b[2J", change="read", refused=True)
    story.end()
    heading, _, refusal = audit("summary")[1].splitlines()
    assert (heading + refusal).isprintable() and refusal.startswith("  refused reads: ")


def test_it_lists_a_worktrees_net_changes_also_after_its_removal(audit, home, workspace):
    git(repository(workspace), "worktree", "add", topic := workspace.with_name("topic"))
    (topic / ".gitignore").write_text("*.log\n")
    work = "touch kept.txt brief.txt dev.log; rm brief.txt; git add kept.txt"
    assert execbroker("run", "-c", work, cwd=topic).returncode == 0
    assert "  changed: kept.txt" in audit("summary")[1].splitlines()
    git(workspace, "worktree", "remove", "--force", topic)
    assert f"in {topic}: exited with 0" in audit("summary")[1]
    assert "  changed: dev.log, kept.txt" in audit("summary")[1]  # Nothing ignores the log now.
    shutil.rmtree(home / ".local/state/execbroker/undo")
    assert "changed: the undo store has no record" in audit("summary")[1]
