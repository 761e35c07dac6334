"""Making a session's changes to the agent's settings and folders last."""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial

import anyio

from ..base.paths import within_any
from ..base.text import printable, quote
from ..base.threads import off_loop
from ..filestops.edits import Edit
from ..model import ExecRequest
from .documents import is_among
from .kept import UNKNOWN, Batch, Kept
from .merging import KeyChange
from .profile import Auth
from .settings import Settings
from .state import State

_MOST_NAMED = 8
_SECONDS = 1

Serve = Callable[..., Awaitable[None]]
Intercept = Callable[[ExecRequest], Serve | None]


class Lasting:
    """Make it once the copies are as the agent is to find them."""

    def __init__(self, name: str, state: State, workspace: str, auths: Sequence[Auth]) -> None:
        self._name, self._state, self._kept = name, state, Kept(name, workspace)
        self._prompted = False
        self._turn = threading.Lock()
        self._notices: list[str] = []
        self.to_ask: str | None = None
        """The name of the batch that `finish` has stored for a question."""
        self._settings: list[Settings] = []
        for copy in state.copies:
            if not copy.file.login:
                with self._reporting(copy.real, "read"):
                    self._settings.append(settings := Settings(copy, self._kept, auths))
                    settings.give_back(self._kept.own_keys())

    @contextmanager
    def _reporting(self, path: str, verb: str = "saved") -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RecursionError) as error:
            cause = printable(getattr(error, "strerror", None) or str(error))
            self._notices.append(
                f"the agent's changes to {quote(path)} could not be {verb}: {cause}"
            )

    async def keep_up(self) -> None:
        """Follow the copies, so that a session that is killed loses no harmless key."""
        while self._settings:
            await anyio.sleep(_SECONDS)
            await off_loop(self._follow)

    def _follow(self) -> None:
        with self._turn:
            for settings in self._settings:
                with suppress(OSError, ValueError, RecursionError):  # `finish` reports what lasts.
                    settings.follow(self._prompted)

    def before_prompts(self, intercept: Intercept) -> Intercept:
        """Wrap the test for the agent's hook. Before a prompt, only the user can trust a folder."""

        async def serve_later(serve: Serve, *arguments: object) -> None:
            await off_loop(self._follow)
            self._prompted = True
            await serve(*arguments)

        def wrapped(request: ExecRequest) -> Serve | None:
            serve = intercept(request)
            return partial(serve_later, serve) if serve and not self._prompted else serve

        return wrapped

    def finish(self) -> list[str]:
        """The agent has ended. Store all that needs a yes, and return the notices."""
        changes: list[tuple[KeyChange | Edit, bool]] = []  # each with whether the profile knows it
        for settings in self._settings:
            file = settings.file
            with self._reporting(settings.real):
                settings.follow(self._prompted)
            known = (*file.ask, *file.trust, *file.save)
            changes += ((each, is_among(each.key, known)) for each in settings.waiting_keys())
            with self._reporting(settings.real):
                if edit := settings.waiting_text():
                    changes.append((edit, "*" in file.ask))
        for folder, tree, skip in self._state.trees:
            names = (*folder.ask, *folder.ask_new)
            with self._reporting(tree.source_of("")):
                for name, found in tree.edits(skip).items():
                    with self._reporting(tree.source_of(name)):
                        if isinstance(found, OSError):
                            raise found
                        top = name.partition("/")[0]
                        changes.append((found, any(fnmatchcase(top, each) for each in names)))
        protected = {each.path for each, _ in changes if self._is_protected(each.path)}
        for path in sorted(protected):
            self._notices.append(
                f"the agent's changes to {quote(path)} were not saved: it is in paths.protect"
            )
        changes = [pair for pair in changes if pair[0].path not in protected]
        asked = _batch([each for each, is_known in changes if is_known])
        unknown = _batch([each for each, is_known in changes if not is_known])
        if asked or unknown:
            with self._reporting(str(self._kept.folder)), self._kept.locked():
                self.to_ask = self._kept.add(asked) if asked else None
                if unknown:
                    self._kept.extend(UNKNOWN, unknown.keys, unknown.files)
                    self._notices.append(waiting(self._name, unknown, "its profile does not know"))
        return self._notices

    def _is_protected(self, path: str) -> bool:
        return within_any(path, self._state.protected)


def _batch(changes: Sequence[KeyChange | Edit]) -> Batch:
    keys = tuple(each for each in changes if isinstance(each, KeyChange))
    return Batch(keys, tuple(each for each in changes if isinstance(each, Edit)))


def waiting(agent: str, batch: Batch, which: str) -> str:
    """The line that says what is kept, and how to settle it."""
    return (
        f"changes by {agent} that {which} are kept for this workspace, and take effect after a yes"
        f" in `execbroker agent --review {quote(agent)}`: {summary(batch)}"
    )


def summary(batch: Batch) -> str:
    keys: dict[str, list[str]] = {}
    for change in batch.keys:  # A part that is a path would crowd out the rest.
        parts = ["*" if "/" in part else part for part in change.key]
        keys.setdefault(change.path, []).append(".".join(parts[: 2 + ("*" in parts[:2])]))
    names = [f"{_listed(each)} in {_short(path)}" for path, each in keys.items()]
    files = [_listed(_short(edit.path) for edit in batch.files)] if batch.files else []
    return "; ".join([*names, *files])


def _short(path: str) -> str:
    home = os.path.realpath(os.path.expanduser("~"))
    return f"~/{quote(path[len(home) + 1 :])}" if path.startswith(f"{home}/") else quote(path)


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _MOST_NAMED} more" if len(unique) > _MOST_NAMED else ""
    return ", ".join(printable(name[:200]) for name in unique[:_MOST_NAMED]) + more
