"""The user's arguments for an agent, some of which bear on its sandbox."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec.structs import replace

from ..base import textfile
from ..base.text import printable, quote
from ..errors import BrokerError
from ..model import Grant
from ..sandbox.patterns import with_readable
from ..setup import Setup
from . import documents
from .profile import AgentProfile, Flag, expand
from .state import State

_MAX_BYTES = 2 << 20


class Flags:
    def __init__(self, profile: AgentProfile, arguments: Sequence[str]) -> None:
        self.profile = profile
        """The profile, with the settings files that the arguments choose."""
        self.folders: list[str] = []
        """What the arguments open, as `--write` would."""
        self.in_background: list[str] | None = None
        """If a flag asks to run in the background, the arguments without it."""
        self._words: list[str] = []
        self._given: list[Flag] = []
        self._settings: dict[int, str] = {}
        parsed = list(_parsed(profile.flag, list(arguments)))
        if any(flag and flag.detaches for flag, _, _ in parsed):
            others = (words for flag, words, _ in parsed if not (flag and flag.detaches))
            self.in_background = [word for words in others for word in words]
        own: list[str] = []
        for flag, words, values in _parsed(profile.flag, list(profile.args)):
            if flag and flag.merge:  # The merged one comes later, and would replace it.
                self._take(flag, words, values)
            else:
                own += words
        self.profile = replace(profile, args=tuple(own))
        for flag, words, values in parsed:
            if flag is None:
                self._words += words
            else:
                self._take(flag, words, values)

    def _take(self, flag: Flag, words: list[str], values: list[str]) -> None:
        if flag.refuse:
            raise BrokerError(f"{printable(' '.join(words))} is refused: {printable(flag.refuse)}")
        if flag.merge:
            self._settings[self.profile.flag.index(flag)] = values[0]  # The last one counts.
            return
        self._words += words if flag.becomes is None else flag.becomes
        if flag not in self._given:
            self._given.append(flag)
        if flag.opens:
            parts = (value.split(",") if flag.takes == "list" else [value] for value in values)
            self.folders += (path for paths in parts for path in paths if path)
        if flag.file and "/" not in values[0]:
            folders = (
                replace(x, files={flag.file.replace("{}", values[0]): like} | x.files)
                if (like := x.files.get(flag.like))
                else x
                for x in self.profile.folder
            )
            self.profile = replace(self.profile, folder=tuple(folders))

    def arguments(self, setup: Setup, state: State) -> list[str]:
        """The user's, as the agent gets them. This also changes its copies of settings."""
        words: list[str] = []
        root = setup.workspace.root
        for flag in self._given:
            for copy in state.copies:
                if more := flag.sets.get(os.path.basename(copy.path)):
                    copy.impose(_expanded(more, root))
        for index, flag in enumerate(self.profile.flag):
            if not flag.merge or any(each.cancels in flag.names for each in self._given):
                continue
            merged = _expanded(flag.merge, root)
            if (given := self._settings.get(index)) is not None:
                documents.extend(merged, _settings(flag, given, setup))
            text = json.dumps(merged)
            # The user's may hold a secret, and arguments are logged.
            if given is not None and self.profile.folder:
                path = f"{expand(self.profile.folder[0].path)}/execbroker-{index}.json"
                state.add_file(path, text)
                text = path
            words += (flag.names[0], text)
        return [*words, *self._words]


def _parsed(
    flags: Sequence[Flag], rest: list[str]
) -> Iterator[tuple[Flag | None, list[str], list[str]]]:
    """Each of the profile's flags with its words and values, and the words between them."""
    while rest and rest[0] != "--":
        flag, count, values = next(_matches(flags, rest), (None, 1, []))
        yield flag, rest[:count], values
        del rest[:count]
    yield None, rest, []


def _matches(flags: Sequence[Flag], rest: list[str]) -> Iterator[tuple[Flag, int, list[str]]]:
    word = rest[0]
    for flag, name in [(each, name) for each in flags for name in each.names]:
        if flag.takes == "nothing":
            if word == name:
                yield flag, 1, []
            continue
        if word == name:
            count = next((at for at, x in enumerate(rest) if at and x[:1] == "-"), len(rest))
            values = rest[1 : count if flag.takes == "many" else min(count, 2)]
            count = 1 + len(values)
        elif word.startswith(f"{name}=") or (len(name) == 2 and word.startswith(name)):
            count, values = 1, [word[len(name) :].removeprefix("=")]
        else:
            continue
        if values and fnmatchcase(values[0], flag.value):
            yield flag, count, values


def _settings(flag: Flag, given: str, setup: Setup) -> documents.Document:
    """`given` is JSON, or the path of a file with it."""
    if not given.lstrip().startswith("{"):
        # This refuses a link that a sandbox could point at another tool's secrets.
        with_readable(setup.workspace, (), [given], setup.notify)
        path = os.path.expanduser(given)
        setup.administrator.require_grantable(Grant(read=[os.path.abspath(path)]), flag.names[0])
        given = textfile.read(path, kind="settings", limit=_MAX_BYTES, error=BrokerError)
    try:
        return documents.parse(".json", os.fsencode(given))
    except ValueError as error:
        raise BrokerError(f"{quote(flag.names[0])} is not JSON: {printable(str(error))}") from None


def _expanded(value: Any, workspace: str) -> Any:
    if isinstance(value, dict):
        return {key: _expanded(each, workspace) for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each, workspace) for each in value]
    return expand(value).replace("{workspace}", workspace) if isinstance(value, str) else value
