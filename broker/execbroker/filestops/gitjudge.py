"""Whether a change to one of git's files needs a question, in a new repository as in an old one."""

from __future__ import annotations

import os
import re
import shutil
import stat
from contextlib import suppress
from functools import cached_property, partial

from ..base import content
from ..base.content import LARGEST, MISSING, Content
from ..base.paths import within
from ..escalation.context import Context
from ..sandbox import gitfiles, gitnames
from ..sandbox.gitindex import stays_in_tree
from . import gitcontents, gitkeys, gitrerere
from .arrivals import Arrivals
from .edits import Edit
from .moves import git_files
from .scope import Scope


class GitJudge:
    def __init__(self, context: Context, scope: Scope, arrivals: Arrivals) -> None:
        self._context = context
        self._scope = scope
        self._arrivals = arrivals

    def is_harmless(self, edit: Edit) -> bool:
        """Whether it can make nothing run that did not before. This may run git."""
        before, after, scope = edit.before, edit.after, self._scope
        if after.mode & ~before.mode & stat.S_IWOTH:
            return False
        if os.path.basename(edit.path) == ".git":
            return after.kind == stat.S_IFREG and self._is_pointer(edit.path, after.data)
        folder = edit.git_folder or scope.git_folder_of(edit.path)
        name = edit.path.removeprefix(f"{folder}/")
        if not folder and before == MISSING and (original := scope.counterpart(edit.path)):
            found = content.read(original)  # A new worktree has the user's own hooks again.
            return (found.kind, found.data) == (after.kind, after.data)
        if not folder or (scope.has_entry(edit.path) and not gitnames.is_setting(name)):
            return False  # The config may include it.
        if after == MISSING:
            return scope.may_remove(folder, name)
        if before == MISSING and self._is_from_template(name, after):
            return True
        if not {before.kind, after.kind} <= {0, stat.S_IFREG}:
            return before == MISSING and after.kind == stat.S_IFDIR
        if name in gitnames.CONFIGS:
            return self._is_plain_config(edit, folder)
        return self.is_plain(folder, name, before.data, after.data)

    def is_plain(self, folder: str, name: str, old: bytes, new: bytes) -> bool:
        """Whether a file in a git folder, other than its config, may hold `new`."""
        if gitnames.is_index(name):
            return stays_in_tree(new, gitfiles.hash_width(folder))
        if name == gitrerere.MERGE_RR:
            return self._are_plain_conflicts(folder, new)
        if name in gitcontents.STATE:
            return gitcontents.is_plain_state(name, old, new)
        if name == "commondir":  # The folder that this names counts as a git folder: see SIGNS.
            return new == b"../..\n" and os.path.dirname(folder).endswith("/worktrees")
        if name == "gitdir":
            return re.fullmatch(rb"[^\0\n]*/\.git\n", new) is not None
        if name == "objects/info/alternates":
            return gitcontents.are_alternates(new, self._is_ours)
        return gitnames.is_free(name) or (not old and gitcontents.is_lfs_hook(name, new))

    def is_unreviewed(self, path: str) -> bool:
        """Whether `path` leads to a repository in TMPDIR or a cache that would need a question."""
        real = os.path.realpath(path)
        if not self._scope.is_unguarded(real):
            return False
        folder = gitfiles.git_dir_of(real) or real
        if not gitnames.is_git_folder(folder, gitnames.names_in(folder)):
            return False
        with suppress(OSError):
            return not all(map(self.is_harmless, git_files(folder, folder)))
        return True

    def _are_plain_conflicts(self, folder: str, data: bytes) -> bool:
        scope, table = self._scope, self._context.places.profile.paths
        tree = gitrerere.tree_of(folder, scope.root)

        def is_ordinary(path: str) -> bool:
            is_closed = scope.is_fixed(path) or scope.is_protected(path)
            return not (is_closed or scope.git_folder_of(path))

        if not gitrerere.names_only(data, tree, is_ordinary):
            return False
        path = f"{folder}/{gitrerere.MERGE_RR}"
        self._arrivals.doubt(path, "", lambda: gitrerere.has_strayed(folder, table.latest))
        return True

    def _is_ours(self, path: str) -> bool:
        """Whether it lies in the workspace, and is spelled with no link."""
        return self._scope.is_guarded(path) and os.path.realpath(path) == os.path.normpath(path)

    def _is_pointer(self, path: str, data: bytes) -> bool:
        """Whether a `.git` file leads to a folder in the workspace, and will after any move."""
        found = re.fullmatch(r"gitdir: (/|(?:\.\./)*)([^\0\r\n]+)\n?", os.fsdecode(data))
        if found is None or ".." in found[2].split("/"):
            return False
        target = os.path.normpath(os.path.join(os.path.dirname(path), found[1] + found[2]))
        # With other names, a move to another depth could make a relative path spell TMPDIR.
        is_anchored = found[1] == "/" or found[2].startswith(".git/")
        if not (self._is_ours(target) and (is_anchored or within(target, self._scope.common))):
            return False
        if self._scope.is_mounted(path) and gitfiles.read_pointer(path, "gitdir: ") not in (
            None,
            target,
        ):
            return False
        self._arrivals.doubt(path, "", partial(self._has_strayed, path))
        return True

    def _has_strayed(self, pointer: str) -> bool:
        return self._scope.is_unguarded(gitfiles.read_pointer(pointer, "gitdir: ") or "/")

    def _is_plain_config(self, edit: Edit, folder: str) -> bool:
        before, after = edit.before, edit.after
        if self._git is None or len(after.data) > gitfiles.SMALL:
            return False
        old, new = gitkeys.parse(self._git, before.data), gitkeys.parse(self._git, after.data)
        is_fresh = before == MISSING and edit.path.endswith("/config")
        if old is None or new is None or (old == new and before != MISSING):
            return False  # The list vouches for keys, and not for any other text.
        if before == MISSING and not is_fresh and os.path.dirname(folder).endswith("/worktrees"):
            shared = gitfiles.read_start(os.path.normpath(f"{folder}/../../config.worktree"))
            if after.data == shared:  # A new worktree begins with a copy of the main one's.
                return True
        if not (is_fresh or self._scope.is_made(folder)):
            return gitkeys.is_harmless(old, new)
        bases = [old]
        if is_fresh:
            bases += [
                gitkeys.parse(self._git, each.data) or [] for each in self._templates("config")
            ]
        check = partial(self._is_plain_value, edit.path, folder)
        return any(gitkeys.is_harmless(base, new, check) for base in bases)

    def _is_plain_value(self, config: str, folder: str, key: str, value: str) -> bool:
        """The check of a new repository's values that depend on what is on the disk."""
        value = os.fsdecode(value.encode("latin-1"))
        if key == "extensions.objectformat":  # It decides how the index reads.
            width = 32 if value == "sha256" else 20
            return not os.path.lexists(f"{folder}/index") or gitfiles.hash_width(folder) == width
        if key == "core.worktree":
            is_bad = partial(self._is_no_tree, folder, value)
        else:  # A push to a folder runs that folder's hooks.
            tree = folder.removesuffix("/.git")
            is_bad = partial(self.is_unreviewed, os.path.join(tree, value.removeprefix("file://")))
        if is_bad():
            return False
        if key == "core.worktree" or value.startswith(("/", ".", "file:")):
            self._arrivals.doubt(config, value, lambda: _sets(config, value) and is_bad())
        return True

    def _is_no_tree(self, folder: str, value: str) -> bool:
        """Whether a checkout into a submodule's `core.worktree` could leave its superproject."""
        tree, scope = os.path.join(folder, value), self._scope
        real, (above, inside, _) = os.path.realpath(tree), folder.partition("/.git/")
        is_within = within(folder, scope.common) or (inside and within(real, above))
        return not (is_within and self._is_ours(tree)) or scope.is_protected(f"{real}/file")

    def _is_from_template(self, name: str, new: Content) -> bool:
        return any((new.kind, new.data) == (old.kind, old.data) for old in self._templates(name))

    def _templates(self, name: str) -> list[Content]:
        """What the user's own templates have under this name, unless a sandbox could write it."""
        folders = gitfiles.paths_in(self._scope.user_config, "init.templatedir")
        folders += [os.environ.get("GIT_TEMPLATE_DIR", "")]
        if self._git:
            folders += [os.path.realpath(f"{self._git}/../../share/git-core/templates")]
        found = []
        for path in [f"{folder}/{name}" for folder in folders if os.path.isabs(folder)]:
            if os.path.lexists(path) and not self._context.places.writable.can_write(path):
                if os.path.islink(path):
                    found.append(Content(stat.S_IFLNK, 0, os.fsencode(os.readlink(path))))
                elif os.path.isfile(path):
                    found.append(Content(stat.S_IFREG, 0, gitfiles.read_start(path, LARGEST)))
        return found

    @cached_property
    def _git(self) -> str | None:
        can_write = self._context.places.writable.can_write
        git = shutil.which("git", path=self._context.variables.safe_path(can_write))
        return None if git is None or can_write(git) else git


def _sets(config: str, value: str) -> bool:
    return any(value in values for values in gitfiles.read_config(config).values())
