"""The project's layer: `.execbroker/rules/*.rules` in the workspace.

Whoever wrote the repository wrote these files, so until they are trusted they give nothing, and no
fault in them stops a session.
"""

from __future__ import annotations

import os
import stat

from ...base import textfile
from ...base.text import printable
from ...errors import RulesError
from ...model import LayerName
from ..loading import files
from ..policy import evaluated
from . import trust
from .layer import Layer

FOLDER = ".execbroker"
UNTRUSTED = "the project's rules are not trusted to give"
_RULES = f"{FOLDER}/rules"
_MOST_FILES = 16  # Each may take seconds to try.
_NO_LINKS = "a project's rules cannot be reached through a link"


class Project(Layer):
    name: LayerName = "project"

    def __init__(self, workspace: str) -> None:
        self.workspace = workspace
        self.folder = os.path.join(workspace, _RULES)
        self.problems: list[str] = []
        """Why each file that is left out was left out."""
        stamp = self.stamp_now()
        origin = files.Origin(self._read(), self.folder, stamp)
        super().__init__(evaluated(origin, skip=lambda error: self.problems.append(str(error))))
        self.hashes = {file.label: file.sha256 for file in origin.files}
        pinned = trust.pinned(workspace) if origin.files else []
        self.is_trusted = self.hashes in pinned and not self.problems
        self.was_trusted = bool(pinned) and not self.is_trusted

    def _paths(self) -> list[str]:
        # An error quotes the faulty line, and a link could make that a line of any secret.
        for path in (os.path.dirname(self.folder), self.folder):
            if os.path.islink(path):
                raise RulesError(textfile.cite(path, _NO_LINKS))
        return files.listed(self.folder) if os.path.lexists(self.folder) else []

    def _read(self) -> tuple[files.RulesFile, ...]:
        try:
            paths = self._paths()
        except RulesError as error:
            self.problems.append(str(error))
            return ()
        if len(paths) > _MOST_FILES:
            problem = f"a project may have {_MOST_FILES} rules files, and this is one more"
            self.problems.append(textfile.cite(paths[_MOST_FILES], problem))
        found = []
        for path in paths[:_MOST_FILES]:
            try:
                text = _read_in_place(path)
            except RulesError as error:
                self.problems.append(str(error))
            else:
                label = f"{_RULES}/{os.path.basename(path)}"
                found.append(files.RulesFile(path, label, label, text, is_regular=True))
        return tuple(found)

    def stamp_now(self) -> files.Stamp:
        try:
            paths = self._paths()[: _MOST_FILES + 1]
        except RulesError as error:
            return (str(error),)
        return files.stamp_of([*paths, *trust.files_for(self.workspace)]) if paths else ()

    def again(self) -> Project:
        new = Project(self.workspace)
        for problem in new.problems:
            if problem not in self.problems:
                raise RulesError(problem)
        return new

    @property
    def protected(self) -> tuple[str, ...]:
        return (os.path.dirname(self.folder),) if self.origin.files else ()

    @property
    def notices(self) -> list[str]:
        notices = [f"a file of the project's rules is left out: {each}" for each in self.problems]
        if self.was_trusted:
            notices.append(
                "the project's rules have changed since you trusted them, so they only restrict: "
                "`execbroker trust` shows them"
            )
        return notices

    def describe(self) -> list[dict[str, object]]:
        return [file | {"trusted": self.is_trusted} for file in super().describe()]


def _read_in_place(path: str) -> str:
    """Read a regular file that is at this very path, even if a sandbox is swapping links in."""
    try:
        fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError as error:
        problem = f"cannot read the rules file: {error.strerror}"
        raise RulesError(textfile.cite(path, problem)) from None
    handle = f"/proc/self/fd/{fd}"
    try:
        mode = os.fstat(fd).st_mode
        if stat.S_ISLNK(mode) or os.readlink(handle) != path:
            raise RulesError(f"{handle}: {_NO_LINKS}")
        if not stat.S_ISREG(mode):
            raise RulesError(f"{handle}: this is not a regular file")
        return files.read(handle)
    except RulesError as error:
        raise RulesError(str(error).replace(handle, printable(path), 1)) from None
    finally:
        os.close(fd)
