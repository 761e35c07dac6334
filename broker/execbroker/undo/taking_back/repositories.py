"""Git folders: which files go together with each, and whether it is safe to rewind."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from ...base.paths import ancestors, within, within_any
from ...sandbox.gitfiles import read_pointer
from ...sandbox.gitindex import index_entries
from ...sandbox.protect.gitoutside import is_worktree_of
from ..gitfiles import is_packed, referred_to
from ..obstacle import Kind, Reason
from ..records import Step
from .model import Entry, is_dirty, steps_of
from .plan import Obstacle, Plan
from .span import Span

_INSIDE = r"(?:^|/)"
_REFERS = re.compile(_INSIDE + r"(?:refs/.+|logs/HEAD|HEAD|packed-refs)$")
_HISTORY = re.compile(
    _INSIDE + r"(?:(?:refs|reftable|commit-graphs)/.+|(?!FETCH)[A-Z_]*HEAD|packed-refs|shallow"
    r"|commit-graph|multi-pack-index|pack-\w+\.idx)$"
)
_FETCHED = re.compile(_INSIDE + r"(?:refs/(?:remotes|tags|prefetch)/.+|pack-\w+\.idx)$")
_LOOSE = re.compile(r"/objects/[0-9a-f]{2}$")
_LONGEST_POINTER = 4200

_MOVED_ON = Reason("git has changed it since, and may need what the undo would remove")
_PRUNED = Reason("it would refer to an object that git has removed since")
_ORPHANED = Reason("this worktree would lose its git folder: use `git worktree remove`")
_LOCKED = Reason("git is at work, or was killed and left this lock", Kind.PASSING)
_NEEDED = Reason("git may need it for what was fetched or staged since", Kind.NAMED, follows=True)


class Repositories:
    """A *unit* is an outermost git folder, with those of the submodules and worktrees in it."""

    def __init__(self, span: Span) -> None:
        self._span, self._beneath = span, span.beneath
        self.unit_of = cache(self._unit_of)
        self._git_folder = cache(self._find_git_folder)
        self._tracked = cache(self._read_tracked)

    def _unit_of(self, path: str) -> str:
        """The unit that holds `path`, or ""."""
        folders = self._beneath.folders
        if path in folders or path == "/":
            return path if path in folders[1:] or self._is_bare(path) else ""
        if above := self.unit_of(os.path.dirname(path)):
            return above
        is_named = path.endswith("/.git") and self._span.is_folder(path)
        return path if is_named or self._is_bare(path) else ""

    def _is_bare(self, path: str) -> bool:
        span = self._span
        return all(span.exists(f"{path}/{name}") for name in ("HEAD", "objects", "refs"))

    def _find_git_folder(self, tree: str) -> str:
        """That of the working tree at `tree`, or ""."""
        path = f"{tree}/.git"
        if not self._span.exists(path):
            return ""
        if self._span.is_folder(path):
            return path
        for text in self._span.versions(path, _LONGEST_POINTER):
            if text.startswith(b"gitdir: "):
                return os.path.normpath(os.path.join(tree, os.fsdecode(text[8:].rstrip(b"\r\n"))))
        return ""

    def _width(self, git: str) -> int:
        configs = (f"{folder}/config" for folder in (git, self.unit_of(git)))
        texts = (text for path in configs for text in self._span.versions(path, 1 << 20))
        return 32 if any(re.search(rb"(?i)objectformat\s*=\s*sha256", x) for x in texts) else 20

    def _read_tracked(self, git: str) -> set[str] | None:
        """The names that any version of its index has. None stands for all names."""
        shared = (name for name in self._span.names(git) if name.startswith("sharedindex."))
        found: set[str] = set()
        width = self._width(git)
        try:
            for name in ("index", *shared):
                for data in filter(None, self._span.versions(f"{git}/{name}")):
                    found.update(os.fsdecode(x).rstrip("/") for x, _ in index_entries(data, width))
        except ValueError:
            return None
        return found

    def units(self, step: Step, among: set[str]) -> set[str]:
        """Those of `among` that the step goes together with."""
        found, by_git = set(), self._span.program(step) == "git"
        for path in filter(None, (step.path, step.to)):
            found.add(self.unit_of(path))
            names = [path]
            for tree in ancestors(path):
                git = self._git_folder(tree)
                if git and (unit := self.unit_of(git)) in among and unit not in found:
                    tracked, start = self._tracked(git), len(tree) + 1
                    is_pointer = path == f"{tree}/.git"
                    is_tracked = tracked is None or any(x[start:] in tracked for x in names)
                    if is_tracked or is_pointer or by_git:  # A stash can hold any file.
                        found.add(unit)
                names.append(tree)
        return found & among

    def obstacles(self, plan: Plan, unit: str) -> Iterator[Obstacle]:
        """What others have done in the unit that the plan would break, or that would break it."""
        files = dict(_files(plan, unit))
        fetched, theirs = False, _of_other_worktrees(plan, unit, files)
        yield from self._orphaned(plan, unit)
        for path, entry in files.items():
            name = path[len(unit) + 1 :]
            assert entry.now is not None
            if name.endswith(".lock") and entry.now.disk and not steps_of(entry):
                # `git status` takes the index's lock for a moment.
                if self._span.lasts(path):
                    yield path, (), _LOCKED
            elif _HISTORY.search(name) and self._span.is_foreign(plan, path):
                if _FETCHED.search(name) or within_any(path, theirs):
                    fetched = True
                else:
                    yield path, (), _MOVED_ON
        removed = {
            path: entry
            for path, entry, _ in plan.losses()
            if entry.now is None and within(path, unit) and "/objects/" in path[len(unit) :]
        }
        # An index that someone else has changed can name an object that the command made.
        needed = fetched
        for path, entry in files.items():
            is_theirs = path.endswith("/index") and not is_dirty(entry)
            if (is_theirs and removed) or is_dirty(entry):
                with suppress(OSError, ValueError):
                    if self._lacks_objects(plan, unit, path, entry, files):
                        needed |= is_theirs
                        if not is_theirs and self._beneath.state(f"{unit}/objects"):
                            yield path, (), _PRUNED
        if needed:
            yield from (("", steps_of(entry), _NEEDED) for entry in removed.values())

    def _orphaned(self, plan: Plan, unit: str) -> Iterator[Obstacle]:
        """The worktrees that would stay on disk, with their work, and lose their git folder."""
        for path, entry, _ in plan.losses():
            is_link = re.fullmatch(r"/worktrees/[^/]+/gitdir", path.removeprefix(unit))
            pointer = read_pointer(path) if is_link and entry.now is None else None
            is_beyond = pointer and not within_any(pointer, self._beneath.folders)
            if pointer and is_beyond and is_worktree_of(pointer, os.path.dirname(path)):
                yield os.path.dirname(pointer), (), _ORPHANED

    def _lacks_objects(
        self, plan: Plan, unit: str, path: str, entry: Entry, files: dict[str, Entry]
    ) -> bool:
        """Whether the file would name an object that will not be there."""
        folders = [each for each in ancestors(path) if within(each, unit)]
        git = next((x for x in folders if _is_there(plan, f"{x}/objects")), None)
        assert entry.now is not None
        if git is None or f"{git}/objects/info/alternates" in files:
            return False
        if path.endswith("/index") and f"{os.path.dirname(path)}/HEAD" in files:
            data = plan.model.content(entry.now)
            ids = {each for _, each in index_entries(data, self._width(git)) if any(each)}
        elif _REFERS.search(path[len(git) :]):
            ids = referred_to(plan.model.content(entry.now))
        else:
            return False
        ids = {x for x in ids if not _is_there(plan, f"{git}/objects/{x[:1].hex()}/{x[1:].hex()}")}
        packs = plan.model.find(f"{git}/objects/pack") if ids else None
        for name, each in packs.now.entries.items() if packs and packs.now else ():
            if each.now and name.endswith(".promisor"):  # Git fetches what a partial clone lacks.
                return False
            if each.now and name.endswith(".idx"):
                index = self._span.pack_index(plan, each.now)
                ids = {wanted for wanted in ids if not is_packed(index, wanted)}
        return bool(ids)


def _of_other_worktrees(plan: Plan, unit: str, files: dict[str, Entry]) -> list[str]:
    """The HEAD, branch and logs of each worktree of which the plan changes none of these.

    As after a fetch, the plan can go ahead if it leaves the objects.
    """
    found = []
    for head, entry in files.items():
        if not (entry.now and re.fullmatch(r"(/worktrees/[^/]+)?/HEAD", head[len(unit) :])):
            continue
        git = os.path.dirname(head)
        names = [f"{git}/{name}" for name in ("HEAD", "ORIG_HEAD", "logs/HEAD")]
        needs = [f"{git}/gitdir", f"{git}/index", f"{unit}/HEAD", f"{unit}/packed-refs"]
        with suppress(OSError):
            text = os.fsdecode(plan.model.content(entry.now))
            if ref := re.fullmatch(r"ref: (refs/heads/\S+)\n", text):
                names += [f"{unit}/{ref[1]}", f"{unit}/logs/{ref[1]}"]
            entries = filter(None, map(plan.model.find, (*names, *needs)))
            if not any(map(is_dirty, entries)):
                found += names
    return found


def _is_there(plan: Plan, path: str) -> bool:
    entry = plan.model.find(path)
    return entry is not None and entry.now is not None


def _files(plan: Plan, unit: str) -> Iterator[tuple[str, Entry]]:
    """The files that the unit will hold, without loose objects."""
    top = plan.model.find(unit)
    pending = [(unit, top)] if top else []
    while pending:
        path, entry = pending.pop()
        if (node := entry.now) is None or _LOOSE.search(path):
            continue
        if not node.state.is_folder:
            yield path, entry
            continue
        with suppress(OSError):
            pending += ((f"{path}/{x}", node.entries[x]) for x in plan.model.names(node))
