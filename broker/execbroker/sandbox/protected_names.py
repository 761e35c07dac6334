"""The names of the files that tell a program outside the sandbox what to run.

A name has one or two parts, and stands for a file or for a folder with all that is in it. A `*`
fits any letters of one part. Names are in lower case and fit any case, as some drives ignore it.
`has_name` in csrc/keeper/files/watch.c matches them in the same way.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import lru_cache

from .gitfiles import git_dir_of, read_pointer, read_text
from .gitnames import is_protected_by_git

_AGENTS = """
    .agent .agents .aider.conf.yml .amazonq .amp .augment .claude .cline .clinerules/hooks .codex
    .continue .crush.json crush.json .cursor .devin .factory .gemini .goose .hermes .junie .kilo
    kilo.json kilo.jsonc .kilocode .kiro .mcp.json .openhands .pi .qwen .roo .roomodes .trae .vibe
    .windsurf .opencode opencode.json opencode.jsonc tui.json tui.jsonc
    .github/agents .github/copilot .github/extensions .github/hooks .github/lsp.json
    .github/mcp.json .github/skills
"""
_EDITORS = """
    .vscode *.code-workspace .theia .devcontainer .devcontainer.json .zed .helix
    .idea .fleet *.ipr *.iws *.run.xml .externaltoolbuilders
    .exrc _exrc .vimrc _vimrc .gvimrc .lvimrc .nvimrc .nvim.lua .lazy.lua .neoconf.json
    .vim/coc-settings.json .vimspector.json .ycm_extra_conf.py
    .dir-locals.el .dir-locals-2.el *.sublime-project *.sublime-workspace .kateproject
"""
# A shell's hook reads these at each `cd`. mise also runs the templates in `.tool-versions`.
_SHELLS = """
    .envrc .envrc.local .envrc.private .direnv/*.rc .autoenv*.zsh .rvmrc .shadowenv.d
    mise.toml mise.*.toml .mise*.toml .mise mise/config*.toml mise/conf.d .config/mise
    .config/mise*.toml .rtx*.toml .tool-versions
"""
_DEBUGGERS_AND_CONSOLES = """
    .gdbinit .lldbinit .pdbrc .pdbrc.py .perldb .byebugrc .irbrc .pryrc .rprofile .ghci .iex.exs
    .ocamlinit .octaverc
"""
_HOOKS = ".husky .lintstagedrc* lint-staged.config.*"
# Git's hooks read these only at the top of a repository, and many a source archive has one.
_HOOKS_AT_TOP = """
    .pre-commit-config.yaml .pre-commit-config.yml prek.toml .huskyrc* husky.config.*
    .lefthook* lefthook*.yml lefthook*.yaml lefthook*.toml lefthook*.json lefthook*.jsonc
    .config/lefthook* hk.pkl hk.local.pkl .config/hk*.pkl .overcommit.yml .local-overcommit.yml
    .git-hooks
""".split()  # noqa: SIM905

SETTINGS = (
    *f".execbroker {_AGENTS} {_EDITORS} {_SHELLS} {_DEBUGGERS_AND_CONSOLES} {_HOOKS}".split(),
    *_HOOKS_AT_TOP,
)
# These parts of protected folders hold only prose, state or a working tree. Names count anew there.
HARMLESS = (
    *(f".claude/{name}" for name in ("*.md", "rules", "plans", "output-styles", "agent-memory*")),
    # Claude Code drafts each file beside it, and the rename that follows is asked about.
    *(f".claude/{name}" for name in ("worktrees", "*.lock", "*.tmp.*", ".cc-writes")),
    *(".cursor/rules", ".cursor/plans", ".kiro/specs", ".kiro/steering", ".windsurf/rules"),
    *(".roo/rules*", ".junie/*.md", ".vscode/extensions.json", ".vscode/*.code-snippets"),
)
# A link with one of these names would lead to protected files that have other names.
PARENTS = tuple(dict.fromkeys(name.partition("/")[0] for name in SETTINGS if "/" in name))
# Packages ship their authors' settings, and nobody works in these folders.
DEPENDENCIES = (
    *("node_modules", "bower_components", "jspm_packages", "vendor", "Pods", "_deps"),
    *("site-packages", "dist-packages", "__pypackages__", ".eggs", ".pixi", ".terraform"),
)


def _fits(text: str, pattern: str) -> bool:
    start, star, rest = pattern.partition("*")
    if not star or not text.startswith(start):
        return text == pattern
    middle, star, end = rest.rpartition("*")  # No pattern has more than two.
    text = text[len(start) :]
    return text.endswith(end) and middle in text[: len(text) - len(end)]


class _Names:
    """Compiling a regular expression for so many names would delay each start."""

    def __init__(self, names: Iterable[str]) -> None:
        self.seconds: dict[str, list[str]] = {}
        for first, _, second in (name.partition("/") for name in names):
            self.seconds.setdefault(first, []).append(second)
        self._starred = [first for first in self.seconds if "*" in first]
        # A part can fit one of those only if it passes one of two quick tests.
        self._starts = tuple(x.partition("*")[0] for x in self._starred if x[0] != "*")
        self._ends = tuple(x[1:] for x in self._starred if x[0] == "*")

    def has(self, first: str, second: str = "") -> bool:
        if any(not each or _fits(second, each) for each in self.seconds.get(first, ())):
            return True
        may_fit = first.startswith(self._starts) or first.endswith(self._ends)
        return may_fit and any(_fits(first, each) for each in self._starred)


_SETTINGS, _AT_TOP, _HARMLESS = map(_Names, (SETTINGS, _HOOKS_AT_TOP, HARMLESS))


@lru_cache(4096)
def is_setting(name: str, inner: str = "") -> bool:
    """Whether `name` is protected, or with `inner`, that entry of the folder `name`."""
    return _SETTINGS.has(name.lower(), inner.lower()) and not _HARMLESS.has(name, inner)


def is_protected_in_part(name: str) -> bool:
    """Whether only some entries of a folder with this name are protected."""
    return name in _HARMLESS.seconds or name.lower() in PARENTS


def has_protected_name(path: str, root: str) -> bool:
    """Whether the part of `path` below the folder `root` makes it protected."""
    if is_protected_by_git(path, root):  # Git enters a repository among the packages too.
        return True
    parts = path[len(root) :].split("/")[1:]
    if not parts or not set(parts).isdisjoint(DEPENDENCIES):
        return False
    if parts[-1].lower() in PARENTS:
        return True
    for depth, (name, inner) in enumerate(zip(parts, [*parts[1:], ""], strict=True)):
        if is_setting(name, inner):
            anywhere = not depth or not _AT_TOP.has(name.lower(), inner.lower())
            if anywhere or _hooks_read("/".join([root, *parts[:depth]]), root):
                return True
    return False


def _hooks_read(folder: str, root: str) -> bool:
    """Whether git's hooks may take settings from this subfolder. prek looks in all of them."""
    if os.path.lexists(f"{folder}/.git"):
        return True
    if (git_dir := git_dir_of(root)) is None:
        return False
    hooks = f"{read_pointer(f'{git_dir}/commondir') or git_dir}/hooks"
    return any("prek" in read_text(f"{hooks}/{name}") for name in ("pre-commit", "pre-push"))
