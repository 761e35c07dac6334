"""Which of a project's files need a yes, and which ordinary work goes on without one."""

import shlex
import subprocess

import pytest

from execbroker.sandbox.protected_names import has_protected_name
from support.repositories import git, repository

pytestmark = pytest.mark.anyio

RUN_BY_A_TOOL = """
    tui.json mise.toml .mise.local.toml mise.ci.toml .config/mise/conf.d/a.toml mise/config.toml
    .tool-versions .pre-commit-config.yaml lefthook-local.yml .config/lefthook.toml .husky/pre-push
    app.code-workspace .github/hooks/a.json .devcontainer/devcontainer.json .run/a.run.xml
    .helix/languages.toml .nvim.lua .exrc .dir-locals.el .gdbinit .Rprofile .claude/unheard-of.json
    .claude/workflows/a.js .cursor/environment.json .kiro/hooks/a .vscode/cmake-kits.json
    app/mise.toml nested/lefthook.yml .claude/worktrees/a/.claude/settings.json
"""
ORDINARY = """
    CLAUDE.md .claude/CLAUDE.md .claude/rules/style.md .claude/worktrees/a/main.c .cursor/rules/a
    .vscode/extensions.json .github/workflows/ci.yml .config/nextest.toml .envrc.example
    linux/.config bin/mise promise.toml docs/lefthook.md unpacked-1.0/.pre-commit-config.yaml
    node_modules/a/mise.toml build/_deps/a/.vscode/tasks.json /tmp/a/.claude/settings.json
"""


def writing(names):
    return f'for name in {shlex.join(names)}; do echo new >"$name"; done'


@pytest.mark.promise("What a tool outside runs needs a yes.", under="only through the broker")
async def test_only_what_a_tool_would_run_needs_a_yes(run, workspace, person):
    repository(workspace / "nested")
    asked, free = RUN_BY_A_TOOL.split(), ORDINARY.split()
    folders = {name.rpartition("/")[0] or "." for name in asked + free}
    result = await run(f"mkdir -p {shlex.join(folders)}; {writing(free)}; cat {shlex.join(free)}")
    assert (result.stdout, result.stderr, person.asked) == (b"new\n" * len(free), b"", [])
    await run(writing(asked))
    assert [name for name in asked if (workspace / name).exists()] == []
    person.says = True
    await run(writing(asked))
    assert {(workspace / name).read_text() for name in asked} == {"new\n"}


async def test_a_link_or_a_folder_brings_no_settings_in(run, workspace, person):
    (workspace / "other/hooks").mkdir(parents=True)
    (workspace / "other/hooks/a.json").write_text("{}")
    await run("ln -s other .github; ln -s other link; ln -P link .github; mv link .github")
    await run("mv other .github")
    assert (len(person.asked), (workspace / ".github").exists()) == (4, False)


async def test_what_a_linked_folder_leads_to_is_protected(run, workspace):
    (workspace / "shared").mkdir()
    (workspace / ".claude").symlink_to("shared")
    await run("echo new >shared/settings.json; echo new >plain")
    assert [(workspace / x).exists() for x in ("shared/settings.json", "plain")] == [False, True]


@pytest.mark.parametrize("gate", ["shell"])
@pytest.mark.parametrize("others", [0, 600])
async def test_those_at_the_top_have_mounts(run, workspace, others):
    kept = ["mise.toml", ".github/hooks/a.json", ".claude/new.json"]
    kept += [] if others else ["a.code-workspace"]
    free = [".claude/rules/a.md", ".github/workflows/ci.yml"]
    for name in (*kept, *free, *map(str, range(others))):
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text("old\n")
    await run(writing(kept + free))
    assert [name for name in kept + free if (workspace / name).read_text() == "new\n"] == free


async def test_cloning_and_installing_ask_nothing(run, workspace, person):
    origin = repository(workspace / "origin")
    for name in ("mise.toml", ".pre-commit-config.yaml", "a.code-workspace"):
        (origin / name).write_text("text\n")
    git(origin, "add", ".")
    git(origin, "commit", "-m", "settings")
    subprocess.run(["tar", "cf", "../a.tar", "--exclude=.git", "."], cwd=origin, check=True)
    result = await run(
        "set -e; git clone -q origin copy; git -C copy worktree add -q ../.claude/worktrees/a;"
        "mkdir -p lib/site-packages; tar xf a.tar --no-same-owner -C lib/site-packages;"
        "cat {copy,.claude/worktrees/a,lib/site-packages}/mise.toml; rm -rf copy"
    )
    assert (result.exit_code, result.stdout, person.asked) == (0, b"text\n" * 3, [])


def test_prek_reads_the_settings_of_subfolders_too(workspace):
    path = f"{repository(workspace)}/app/.pre-commit-config.yaml"
    assert not has_protected_name(path, str(workspace))
    (workspace / ".git/hooks/pre-commit").write_text("#!/bin/sh\nexec prek hook-impl\n")
    assert has_protected_name(path, str(workspace))
