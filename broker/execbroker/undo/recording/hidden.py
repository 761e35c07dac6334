"""The hidden files in the workspace, whose contents must never reach the undo store."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.paths import within, within_any
from ...sandbox.entries import Effect
from ...sandbox.table import PathTable
from ...wire.protocol import Watch


class Hidden:
    """An escalated command can rename such a file, so its new names count as well."""

    def __init__(self, table: PathTable, folders: Sequence[str]) -> None:
        self.paths = [path for path in table.paths(Effect.HIDE) if within_any(path, folders)]
        self._patterns = tuple(table.hide)
        self._moved: set[str] = set()

    def __contains__(self, path: str) -> bool:
        if not path or within_any(path, self.paths):
            return bool(path)
        if is_new := any(pattern.covers(path) for pattern in self._patterns):
            self.paths.append(path)
        return is_new

    def watched(self) -> list[str]:
        """What a keeper must know, so that it holds each call that would copy one to its spool."""
        globs = [Watch.HIDDEN_MATCH + pattern.loosely() for pattern in self._patterns]
        return [*(Watch.HIDDEN + path for path in self.paths), *globs]

    def add(self, table: PathTable, folder: str) -> list[str]:
        """Changes in `folder` are saved too. Returns what the keepers must know besides."""
        new = [p for p in table.paths(Effect.HIDE) if within(p, folder) and p not in self.paths]
        self.paths += new
        return [Watch.HIDDEN + path for path in new]

    def follow(self, source: str, target: str) -> list[str]:
        """`source` is about to be renamed. Returns what the keepers must know besides."""
        below = [target + path[len(source) :] for path in self.paths if within(path, source)]
        new = [path for path in ([target] if source in self else below) if path not in self]
        self.paths += new
        self._moved.update(new)
        return [Watch.HIDDEN + path for path in new]

    def release(self, path: str) -> None:
        """Another file takes this name."""
        if path in self._moved:
            self._moved.remove(path)
            self.paths.remove(path)
