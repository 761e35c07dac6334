"""What an agent has of its history, and which of its changes reach the user's files."""

import json
import os
import sqlite3
from contextlib import closing

import pytest

from execbroker.agents import profile
from execbroker.agents.flags import Flags
from execbroker.agents.history import History
from execbroker.agents.history_profile import Layout
from execbroker.errors import BrokerError
from support import execbroker, script
from support.repositories import git, repository

DASHED = Layout(dashes="[^A-Za-z0-9]", ids=(r"^(id-\d+)",))
BY_CWD = Layout(cwd="cwd")


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text, default=str) + "\n")
    return path


def names(folder):
    return sorted(os.listdir(folder))


def dashed(path):
    return "".join(each if each.isalnum() else "-" for each in str(path))


@pytest.fixture
def history(tmp_path):
    def start(closed=()):
        return History(str(tmp_path / "app"), str(tmp_path / "kept"), list(map(str, closed)))

    repository(tmp_path / "app")
    (tmp_path / "real").mkdir()
    return start


def test_a_folder_is_the_projects_by_a_name_that_no_other_folder_has(history, tmp_path):
    app, real = tmp_path / "app", tmp_path / "real"
    git(app, "worktree", "add", "../topic")
    for folder in ("app/src", "app/v2", "app-v2", "app-v3"):
        (tmp_path / folder).mkdir()
    for number, name in enumerate(("app", "topic", "app/src", "app-v2", "app-deleted", "other")):
        put(real / dashed(tmp_path / name) / f"id-{number}.jsonl")
        put(tmp_path / f"backups/id-{number}/file")
    session = history()
    part = session.add_folder("projects", str(real), DASHED)
    assert names(part.own) == sorted(dashed(tmp_path / x) for x in ("app", "topic", "app/src"))
    backups = session.add_folder("backups", str(tmp_path / "backups"), Layout())
    assert names(backups.own) == ["id-0", "id-1", "id-2"]

    for name in ("app/gone", "app-v2", "app-v3", "app-deleted", "other", "unused"):
        put(tmp_path / part.own / dashed(tmp_path / name) / "memory/note")
    for name in ("id-5", "id-9"):
        put(tmp_path / backups.own / name / "note")
    notices = session.finish()
    assert list(real.rglob("note")) == [real / dashed(app / "gone") / "memory/note"]
    assert list(tmp_path.glob("backups/*/note")) == [tmp_path / "backups/id-9/note"]
    assert ["did not fit" in each for each in notices] == [True, True]
    assert len(list(tmp_path.glob("kept/unsaved-*/**/note"))) == 8


def test_an_id_that_the_agent_writes_brings_no_other_projects_files(history, tmp_path):
    real, backups = tmp_path / "real", tmp_path / "backups"
    ours, theirs = "a" * 8 + "-" + "a" * 27, "b" * 8 + "-" + "b" * 27
    slugs = ("b", theirs[:8], theirs, f"{theirs}-agent", "calm", "own-plan")
    forged = "".join(f'"slug":"{each}"' for each in slugs)
    put(real / dashed(tmp_path / "app") / f"{ours}.jsonl", forged)
    put(real / dashed(tmp_path / "app") / f"{theirs}.jsonl")
    put(real / dashed(tmp_path / "other") / f"{theirs}.jsonl")
    shown = [ours, f"{ours}-agent.json", "own-plan.md"]
    for name in (*shown, theirs, f"{theirs}-agent.json", "calm-red-fox.md"):
        put(backups / name)
    session = history()
    session.add_folder(
        "projects", str(real), profile.load("claude")[0].folder[0].history["projects/"]
    )
    assert names(session.add_folder("backups", str(backups), Layout()).own) == shown
    session.finish()


def test_a_marker_cannot_claim_a_folder_for_or_from_another_project(history, tmp_path):
    real = tmp_path / "real"
    put(real / "other/.root", str(tmp_path / "other"))
    put(real / "other/chat")
    session = history()
    own = tmp_path / session.add_folder("tmp", str(real), Layout(marker=".root")).own
    assert names(own / "other") == [".root"]
    for name, owner in (("app", "app"), ("other", "app"), ("planted", "elsewhere")):
        put(own / name / ".root", str(tmp_path / owner))
        put(own / name / "note")
    session.save()
    put(own / "app/.root", str(tmp_path / "elsewhere"))
    assert session.finish()
    assert list(real.rglob("note")) == [real / "app/note"]
    assert [(x.parent.name, x.read_text()) for x in sorted(real.rglob(".root"))] == [
        (name, str(tmp_path / name)) for name in ("app", "other")
    ]


@pytest.mark.parametrize("can_link", [True, False])
def test_transcripts_pass_both_ways_by_their_folder(history, tmp_path, monkeypatch, can_link):
    def across_file_systems(*_, **__):
        raise OSError(18, "Invalid cross-device link")

    if not can_link:
        monkeypatch.setattr(os, "link", across_file_systems)
    real, ours = tmp_path / "real", {"cwd": tmp_path / "app/src"}
    for name in ("kept", "deleted", "hidden"):
        put(real / "1" / name, ours)
    put(real / "1/other", {"cwd": tmp_path / "app/../other"})
    put(real / "compressed", "no folder")
    session = history(closed=[real / "1/hidden"])
    own = tmp_path / session.add_folder("sessions", str(real), BY_CWD).own
    assert names(own / "1") == ["deleted", "kept"]
    assert "will not find 1 of the files" in session.take_notices()[0]
    with (own / "1/kept").open("a") as file:
        file.write("more")
    (own / "1/deleted").unlink()
    put(own / "2/new", ours)
    assert session.finish() == []
    assert names(real / "1") == ["hidden", "kept", "other"] and names(real / "2") == ["new"]
    assert (real / "1/kept").read_text().endswith("more")
    assert names(tmp_path / "kept") == []


def test_no_link_and_no_other_projects_transcript_is_saved(history, tmp_path):
    real, ours, theirs = tmp_path / "real", {"cwd": tmp_path / "app"}, {"cwd": tmp_path / "other"}
    before = put(real / "other", theirs).read_text()
    (real / "left").symlink_to(put(tmp_path / "private/file", ours).parent)
    session = history()
    own = tmp_path / session.add_folder("sessions", str(real), BY_CWD).own
    put(own / "other", ours)
    put(own / "planted", theirs)
    put(own / "left/through", ours)
    (own / "file").symlink_to(tmp_path / "private/file")
    (own / "folder").symlink_to(tmp_path / "private")
    os.mkfifo(own / "fifo")
    (notice,) = session.finish()
    assert notice.endswith("fifo, file, left/through, other, planted")
    assert names(real) == ["left", "other"] and names(tmp_path / "private") == ["file"]
    assert (real / "other").read_text() == before


def test_only_conversations_pass_between_opencodes_databases(history, tmp_path):
    def run(folder, sql):
        with closing(sqlite3.connect(f"{folder}/opencode.db")) as database:
            database.executescript(sql)
            return database.execute("SELECT id, title, permission FROM session").fetchall()

    def session(name, project, folder, permission="NULL"):
        return f"""
            INSERT OR IGNORE INTO project (id, worktree, commands)
            VALUES ('{project}', '{tmp_path / folder}', {permission});
            INSERT INTO session (id, project_id, directory, title, permission, time_updated)
            VALUES ('{name}', '{project}', '{tmp_path / folder}', '{folder}', {permission}, 9e15);
            """

    times, real = "time_created, time_updated", tmp_path / "real"
    schema = f"""
        CREATE TABLE project (id PRIMARY KEY, worktree, vcs, sandboxes, commands, {times});
        CREATE TABLE session (id PRIMARY KEY, project_id, parent_id, slug, directory, path, title,
            version, agent, model, cost, tokens_input, tokens_output, permission, time_archived,
            {times});
        CREATE TABLE message (id PRIMARY KEY, session_id, data, {times});
        CREATE TABLE part (id PRIMARY KEY, message_id, session_id, data, {times});
        CREATE TABLE todo (session_id, content, status, priority, position, {times});
        """
    run(real, schema + session("ours", "a", "app") + session("theirs", "b", "other"))
    sql, agent = profile.load("opencode")[0].folder[0].database, history()
    planted = session("theirs", "a", "app") + session("x", "b", "app") + session("y", "c", "third")
    own = agent.add_databases(str(real), sql)
    assert run(own, "") == [("ours", "app", None)]
    run(own, planted + session("new", "a", "app", "'allow all'"))
    assert agent.finish() == []
    assert run(real, "") == [("ours", "app", None), ("theirs", "other", None), ("new", "app", None)]

    run(real, "ALTER TABLE session DROP COLUMN slug")  # as in a later version of the agent
    (agent := history()).add_databases(str(real), sql)
    assert "out of step" in agent.take_notices()[0]
    agent.finish()


def test_appends_are_kept_after_the_file_is_replaced_from_outside(home, outside, workspace):
    config = home / ".config/execbroker"
    script(config / "rules/own.rules", "", None)
    script(outside / "helper", 'eval "$1"', "#!/usr/bin/env bash")
    put(
        config / "agents/helper.toml",
        f"""
        program = "{outside}/helper"
        [[folder]]
        path = "~/.helper"
        write = ["whole.txt"]
        history."prompts.jsonl".cwd = "cwd"
        """,
    )
    replace = "cd ~/.helper; for f in *; do sed -i 1d $f; done"
    script(outside / "tidy", replace, "#!/bin/bash")
    put(config / "rules/tidy.rules", f'rule("{outside}/tidy", action="escalate")')
    ours, theirs = (json.dumps({"cwd": str(each)}) for each in (workspace, outside))
    later = json.dumps({"cwd": str(workspace), "text": "later"})
    whole = put(home / ".helper/whole.txt", "old\nkept\n")
    prompts = put(home / ".helper/prompts.jsonl", f"{ours}\n{theirs}\n")
    commands = f"""
        echo "$(<{prompts})"; echo early >>{whole}; {outside}/tidy
        echo late >>{whole}; echo '{later}' >>{prompts}
        """
    done = execbroker("agent", "helper", commands, cwd=workspace, text=True)
    assert done.stdout == f"{ours}\n", done.stderr
    assert whole.read_text() == "kept\nearly\nlate\n"
    assert prompts.read_text() == f"{theirs}\n{later}\n"


@pytest.mark.parametrize(
    ("agent", "arguments", "folders"),
    [
        ("claude", "--add-dir a b -p hello", ["a", "b"]),
        ("claude", "--add-dir=a hello -- --add-dir b", ["a"]),
        ("codex", "exec --add-dir a hello", ["a"]),
        ("gemini", "--include-directories a,b", ["a", "b"]),
    ],
)
def test_the_folders_that_flags_open(home, agent, arguments, folders):
    assert Flags(profile.load(agent)[0], arguments.split()).folders == folders


@pytest.mark.parametrize("arguments", ["-sread-only", "--sandbox=read-only", "--approve-for-me"])
def test_a_flag_that_needs_the_agents_own_sandbox_is_refused(home, arguments):
    with pytest.raises(BrokerError, match="own sandbox"):
        Flags(profile.load("codex")[0], ["exec", arguments])
