"""execbroker reads git's files as git does. What it misreads there, it would fail to protect."""

import os
import random
import subprocess

import pytest

from execbroker.sandbox.gitfiles import configured_tree, git_dir_of, is_set, read_config
from support.repositories import git, repository

HEADERS = [
    *("[core]", "[CoRe]", '[core "sub"]', "[core.sub]", "[include]", "[user]", "[user][core]"),
    *('[includeIf "gitdir:a]b"]', '[submodule\t"a\\"b"]', "[submodule.Old]"),
    '[core "hookspath\0"]',
]
NAMES = ["hooksPath", "HOOKSPATH", "path", "worktree", "a-1"]
PIECES = [
    *("a", "b/c", "=", "[core]", "\u00e9", "\udcff", " ", "  ", "\t", "\r", "\f", "\u00a0", "\0"),
    *('""', '" q "', '"#;"', '"\\\n"', '\\"', "\\\\", "\\n", "\\t", "\\b", "\\\n", "\\\r\n"),
]
ENDS = ["\n", "\n", "\r\n", "\n\n", " # note \\\n", '; "\n', "#\0\n", "# [core]\n"]


def random_config(rng):
    text = rng.choice(["", "\ufeff", "# first\n"])
    for _ in range(rng.randint(1, 4)):
        text += rng.choice(HEADERS) + rng.choice(["", " ", "\r", *ENDS])
        for _ in range(rng.randint(0, 3)):
            text += rng.choice(["", "\t", "\r"]) + rng.choice(NAMES)
            if rng.random() < 0.9:
                text += rng.choice(["=", " = ", "\t="])
                text += "".join(rng.choices(PIECES, k=rng.randint(0, 5))) + rng.choice(ENDS)
            else:
                text += "\n"
    return text.removesuffix(rng.choice(["", "\n"]))


def read_by_git(path):
    """In the shape of `read_config`, which runs the subsections of two sections together."""
    listed = subprocess.check_output(["git", "config", "--file", path, "--null", "--list"])
    config = {}
    for entry in os.fsdecode(listed).split("\0")[:-1]:
        key, has_value, value = entry.partition("\n")
        section, *_, name = key.split(".")
        if section in ("includeif", "submodule"):
            key = f"{section}.{name}"
        config.setdefault(key, []).append(value if has_value else "true")
    return config


def without_tabs(values):
    """Versions of git differ on whether a tab or a carriage return in a value is a space."""
    return {value.translate({9: " ", 13: " "}) for value in values}


@pytest.mark.parametrize("seed", range(4))
def test_a_random_config_is_read_as_git_reads_it(workspace, seed):
    rng, path = random.Random(seed), workspace / "config"
    for _ in range(100):
        path.write_bytes(os.fsencode(text := random_config(rng)))
        theirs, ours = read_by_git(path), read_config(str(path))
        assert ours.keys() == theirs.keys(), text
        for key, values in theirs.items():
            assert set(values) <= set(ours[key]), text
            assert without_tabs(values) == without_tabs(ours[key]), text
            assert without_tabs(values[-1:]) == without_tabs(ours[key][-1:]), text


@pytest.mark.parametrize(
    "text",
    [
        "[core]\n\thooksPath = a b  # note\n",
        '[core]\nx = y # note \\\nhookspath = "a#\\\nb"\n',
        '[CORE] HOOKSPATH="a ;b " ; note\r\n',
        '\ufeff[x "a]b"]\nhookspath = no\n[core]\nhookspath = a\\\nb\\"c\\\\\n',
    ],
)
def test_an_odd_config_is_read_as_git_reads_it(workspace, text):
    (workspace / "config").write_text(text)
    expected = git(workspace, "config", "-f", "config", "core.hookspath").stdout[:-1]
    assert read_config(str(workspace / "config"))["core.hookspath"] == [expected]


def test_a_long_config_is_read_whole(workspace):
    (path := workspace / "config").write_text(f"#{' ' * (1 << 20)}\n[core]\nhooksPath = late\n")
    assert read_by_git(path) == {"core.hookspath": ["late"]}
    assert read_config(str(path)) == {"core.hookspath": ["late"]}


@pytest.mark.parametrize(
    "rest",
    [
        *("", "=", "= TRUE", "= yes", "= On", "= 2", "= 1k", "= False", "= no", "= off", "= 0"),
        *("= true\nbare = false", "= false\nbare", '= true\n[core "other"]\nbare = false'),
    ],
)
def test_a_switch_is_read_as_git_reads_it(workspace, rest):
    (path := workspace / "config").write_text(f"[core]\nbare {rest}\n")
    theirs = git(workspace, "config", "--file", path, "--type=bool", "core.bare").stdout
    assert is_set(read_config(str(path)), "core.bare") == (theirs == "true\n")


@pytest.mark.parametrize("end", ["", "\n", "\r\n", "\n\n", "\0more\n"])
def test_a_pointer_leads_where_git_goes(workspace, outside, end):
    (repository(outside) / ".git").rename(outside / "a b ")
    (outside / "deep/er").mkdir(parents=True)
    (workspace / "link").symlink_to(outside / "deep/er")
    for target in (f"{outside}/a b ", "../outside/a b ", "link/../../a b "):
        (workspace / ".git").write_text(f"gitdir: {target}{end}")
        theirs = git(workspace, "rev-parse", "--absolute-git-dir").stdout[:-1]
        assert git_dir_of(str(workspace)) == theirs


@pytest.mark.parametrize("own_file", [False, True])
def test_a_configured_tree_is_the_one_that_git_uses(workspace, outside, own_file):
    git(repository(workspace), "config", "core.worktree", "../../outside")
    if own_file:
        (outside / "inner").mkdir()
        git(workspace, "config", "extensions.worktreeConfig", "true")
        git(workspace, "config", "--worktree", "core.worktree", "../../outside/inner")
    theirs = git(workspace, "rev-parse", "--show-toplevel").stdout[:-1]
    assert configured_tree(f"{workspace}/.git") == theirs


@pytest.mark.parametrize("gate", ["trace"])
@pytest.mark.parametrize(
    "setting",
    [
        "[user][core]\\nhooksPath = my hooks",
        "#\\0\\n[core]\\nhooksPath = my hooks",
        '[core]\\nhooksPath = "" my hooks',
    ],
)
def test_respelling_the_config_does_not_uncover_the_hooks(make_server, workspace, setting):
    """To git, the new text only adds a user's name, so the change needs no yes."""
    before = (repository(workspace) / ".git/config").read_text()
    git(workspace, "config", "core.hooksPath", "my hooks")
    (workspace / "my hooks").mkdir()
    server = make_server()
    text = f"{before}[user]\\nname = Ada\\n{setting}\\n"
    assert server.exec_blocking(f"printf '{text}' >.git/config").exit_code == 0
    assert git(workspace, "config", "core.hooksPath").stdout == "my hooks\n"
    assert server.exec_blocking("echo : >'my hooks/pre-commit'").exit_code != 0
    assert not (workspace / "my hooks/pre-commit").exists()
