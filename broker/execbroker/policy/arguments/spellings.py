"""Finding the options in known_options.py under every spelling that a tool accepts. No I/O.

Each parser takes `--name=value`, `--name value` and clusters of letters, such as `-qu`. Besides:

- `getopt` lets a value follow its letter directly, as in `-uVALUE`.
- `getopt-abbreviated` also lets a long name be cut short.
- `pflag`, which Go programs use, is `getopt` with `_` accepted for `-`.
- `nopt`, which npm uses, abbreviates, ignores the number of dashes, and accepts a `no-` prefix.

Where a word has several readings, all of them are returned.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .known_options import Tool

_NPM_LETTERS = frozenset("acdfghlmnpqsvwyBCDEHLOPS?")


class Option(NamedTuple):
    position: int
    name: str
    """The name as the table has it."""
    value: str
    """The option's value, supposing that it takes one."""
    width: int
    """The number of arguments that the option and that value take up."""


class Reader:
    """Reads the options of one tool, under one subcommand."""

    def __init__(self, tool: Tool, subcommand: str) -> None:
        extra = tool.subcommands.get(subcommand, Tool())
        self._syntax = tool.syntax
        self.changing = tool.anywhere | extra.anywhere
        self.writes = tool.writes | extra.writes
        self.valued = tool.valued | tool.others | extra.others | self.changing | self.writes
        self._names = self.valued | tool.installs | tool.flags | tool.whole

    def options(self, words: Sequence[str]) -> Iterator[Option]:
        """Yield each known option that any of `words` could be."""
        for position, word in enumerate(words):
            # A `--` may be the value of the option before it, so in general it ends nothing.
            # After an operand it is certain, and `kubectl exec` puts a whole command there.
            if word == "--" and self._syntax == "pflag" and words[position - 1][:1] != "-":
                return
            if word.startswith("-"):
                following = words[position + 1] if position + 1 < len(words) else ""
                for name, value in self._readings(word):
                    if value is None:
                        yield Option(position, name, following, 2)
                    else:
                        yield Option(position, name, value, 1)

    def _readings(self, word: str) -> list[tuple[str, str | None]]:
        """The names that `word` could stand for, each with the value inside the word, if any."""
        name, equals, rest = word.partition("=")
        value = rest if equals else None
        if self._syntax == "nopt":
            return [(each, value) for each in self._npm_names(name.lstrip("-"))]
        if word.startswith("--"):
            name = name.replace("_", "-") if self._syntax == "pflag" else name
            return [(each, value) for each in self._long_names(name)]
        for end, letter in enumerate(word[1:], 2):
            if f"-{letter}" in self.valued:
                return [(f"-{letter}", word[end:].removeprefix("=") if word[end:] else None)]
        return []

    def _long_names(self, name: str) -> list[str]:
        if name in self._names:
            return [name]
        if name == "--" or self._syntax not in ("getopt-abbreviated", "nopt"):
            return []
        return sorted(each for each in self._names if each.startswith(name))

    def _npm_names(self, stem: str) -> list[str]:
        if f"--{stem}" not in self._names and _NPM_LETTERS.issuperset(stem):
            return [f"-{letter}" for letter in dict.fromkeys(stem)]
        return self._long_names("--" + re.sub(r"(?i)^(?:no-)+", "", stem))
