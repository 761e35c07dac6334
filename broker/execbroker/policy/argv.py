"""Reading a command's arguments past its options, widely or narrowly. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from .known_options import TOOLS, Tool


def tool_of(*names: str) -> Tool | None:
    """The table's entry for the first name that has one. `pip3.11` is `pip`."""
    for name in names:
        if tool := TOOLS.get(name.rstrip("0123456789.")):
            return tool
    return None


def _is_option(word: str) -> bool:
    return len(word) > 1 and word[0] in "-+"  # the latter as in `cargo +nightly`


class Arguments:
    """One program's arguments, without `argv[0]`."""

    def __init__(self, words: Sequence[str], tool: Tool | None) -> None:
        self.words = words
        self._known = tool is not None
        self._tool = tool or Tool()

    def _width(self, word: str) -> int | None:
        """How many arguments a global option takes up, if the table has it."""
        if word in self._tool.flags:
            return 1
        if word in self._tool.valued:
            return 2
        return 1 if word.partition("=")[0] in self._tool.valued else None

    @cached_property
    def _globals(self) -> list[int]:
        """Where each of the known options at the start stands, then what follows the last."""
        found = [0]
        while found[-1] < len(self.words) and (width := self._width(self.words[found[-1]])):
            found.append(found[-1] + width)
        return found

    def past_options(self, positions: Iterable[int]) -> set[int]:
        """Wherever the next word could stand, if options at `positions` are skipped."""
        found: set[int] = set()
        pending = list(positions)
        if 0 in pending:
            pending.remove(0)
            found.update(self._globals[:-1])
            pending.append(self._globals[-1])
            # npm lets a flag take "true" or "false", and some, such as --yes, "null".
            if self._globals[-1] and self._word(self._globals[-1]) in ("true", "false", "null"):
                pending.append(self._globals[-1] + 1)
        seen: set[int] = set()
        while pending:
            position = pending.pop()
            if position >= len(self.words) or position in seen:
                continue
            seen.add(position)
            if _is_option(word := self.words[position]):
                pending.append(position + 1)
                if "=" not in word and word != "--":  # it may or may not take a value
                    pending.append(position + 2)
        return found | seen

    def _word(self, position: int) -> str:
        return self.words[position] if position < len(self.words) else ""

    def could_start(self, prefix: Sequence[frozenset[str]], *, exact: bool = False) -> bool:
        """The wide reading: any options may stand before each word of the prefix."""
        positions = {0}
        for choices in prefix:
            positions = {p + 1 for p in self.past_options(positions) if self.words[p] in choices}
        return len(self.words) in positions if exact else bool(positions)

    def starts(self, prefix: Sequence[frozenset[str]], at: int = 0) -> bool:
        """Whether the prefix stands word for word at a position."""
        words = self.words[at : at + len(prefix)]
        return len(words) == len(prefix) and all(map(frozenset.__contains__, prefix, words))

    def surely_starts(self, prefix: Sequence[frozenset[str]]) -> bool:
        """The narrow reading: only known options that change nothing may stand before it."""
        for position in self._globals:
            if self.starts(prefix, position):
                return True
            if self._changes(self._word(position), leading=True):
                break
        return False

    def _changes(self, word: str, *, leading: bool) -> bool:
        tool, name = self._tool, word.partition("=")[0]
        if name in tool.anywhere or (leading and name in tool.changing):
            return True
        if not name.startswith("-") or name in tool.flags or name in tool.valued:
            return False
        if not name.startswith("--") and name[:2] in tool.anywhere:  # a value attached: -Zflag
            return True
        # npm takes a long option after any number of dashes.
        stem = name.lstrip("-")
        if not tool.abbreviates or len(stem) < (1 if name.startswith("--") else 3):
            return False
        return any(option.startswith(f"--{stem}") for option in tool.anywhere)

    def obstacle(self, spelled_out: int = 0) -> str | None:
        """Why nothing may escalate, leaving aside the first arguments, which a rule spells out."""
        if not self._known:
            return None
        *leading, end = self._globals
        for position in range(spelled_out, len(self.words)):
            word = self.words[position]
            # Not stopping at "--", which may be the value of the option before it.
            if self._changes(word, leading=position == end or position in leading[:64]):
                return f"the option {word.partition('=')[0]} changes what runs"
        if len(leading) > 64:
            return "there are more than 64 options before the subcommand"
        # A rule vouches for an unknown option that it spells out, but not for one after it.
        if all(map(_is_option, self.words[end:spelled_out])):
            word = self._word(max(end, spelled_out))
            if _is_option(word):
                return f"the option {word.partition('=')[0]} is not known to be safe"
        return None

    @cached_property
    def folders(self) -> list[str]:
        """The values of the options that move the tool to another folder, in order."""
        found = []
        for position in self._globals[:-1]:
            name, equals, value = self.words[position].partition("=")
            if name in self._tool.chdir:
                found.append(value if equals else self._word(position + 1))
        for position in range(self._globals[-1], len(self.words)):
            name, equals, value = self.words[position].partition("=")
            if name in self._tool.chdir and name.startswith("--"):
                found.append(value if equals else self._word(position + 1))
        return found

    @cached_property
    def sure_spellings(self) -> set[str]:
        """Each argument, with `--name` for `--name=value`."""
        return {*self.words, *(w.partition("=")[0] for w in self.words if w.startswith("--"))}

    @cached_property
    def spellings(self) -> set[str]:
        """Each argument, with `--name` for `--name=value`, and `-r` and `-f` for `-rf`."""
        found = set(self.words)
        for word in self.words:
            if word.startswith("-"):
                found.add(word.partition("=")[0])
                if word[1:].isalnum():
                    found.update(f"-{letter}" for letter in word[1:])
        return found
