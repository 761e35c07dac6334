"""Reading a command's arguments past its options. No I/O.

Rules that restrict use the wide reading, in which a doubt counts as a match. Rules that permit use
the narrow reading, in which a doubt counts as a miss.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from .aliases import Phrase
from .known_options import TOOLS, Tool
from .spellings import Option, Reader


def tool_of(*names: str) -> Tool | None:
    """The table's entry for the first name that has one. `pip3.11` is `pip`."""
    for name in names:
        if tool := TOOLS.get(name.rstrip("0123456789.")):
            return tool
    return None


def _is_option(word: str) -> bool:
    return len(word) > 1 and word[0] in "-+"  # a plus as in `cargo +nightly`


class Arguments:
    """One program's arguments, without `argv[0]`."""

    def __init__(self, words: Sequence[str], tool: Tool | None) -> None:
        self.words = words
        self.tool = tool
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
        """The position of each known global option, and lastly of the word after them."""
        found = [0]
        while found[-1] < len(self.words) and (width := self._width(self.words[found[-1]])):
            found.append(found[-1] + width)
        return found

    @property
    def global_positions(self) -> list[int]:
        return self._globals[:-1]

    @property
    def subcommand_position(self) -> int:
        return self._globals[-1]

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self._tool, self._word(self.subcommand_position))

    @cached_property
    def _options(self) -> list[Option]:
        return list(self._reader.options(self.words))

    @cached_property
    def _changing(self) -> set[int]:
        """The positions of the options that change what runs."""
        found = {each.position for each in self._options if each.name in self._reader.changing}
        return found | {
            position
            for position in self._globals
            if self._word(position).partition("=")[0] in self._tool.changing
        }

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
        return any(
            self._could_follow(ends, prefix[len(phrase) :], exact)
            for phrase, ends in self.subcommands.items()
            if len(phrase) <= len(prefix) and all(map(frozenset.__contains__, prefix, phrase))
        )

    def _could_follow(
        self, positions: set[int], prefix: Sequence[frozenset[str]], exact: bool
    ) -> bool:
        for choices in prefix:
            positions = {p + 1 for p in self.past_options(positions) if self.words[p] in choices}
        return len(self.words) in positions if exact else bool(positions)

    @cached_property
    def subcommands(self) -> dict[Phrase, set[int]]:
        """Each name that the subcommand could have, with the positions that could follow it.

        The empty name stands for the words as they are.
        """
        found: dict[Phrase, set[int]] = {(): {0}}
        if (names := self._tool.names) is None:
            return found
        firsts = self.past_options({0})
        firsts |= self.past_options(p + 1 for p in firsts if self.words[p] in names.skips)
        reached: dict[Phrase, set[int]] = {}
        for position in firsts:
            for word in names.first_words(self.words[position]):
                reached.setdefault((word,), set()).add(position + 1)
        while reached:
            longer: dict[Phrase, set[int]] = {}
            for phrase, ends in reached.items():
                for same in names.same.get(phrase, (phrase,)):
                    found.setdefault(same, set()).update(ends)
                    for at in self.past_options(ends) if same in names.starts else ():
                        if (more := (*same, self.words[at])) in names.same or more in names.starts:
                            longer.setdefault(more, set()).add(at + 1)
            reached = longer
        return found

    def respelled(self) -> Iterator[Arguments]:
        """The same command under each other name that its subcommand surely has."""
        start, names = self.subcommand_position, self._tool.names
        if names is None or len(firsts := list(names.first_words(self._word(start)))) != 1:
            return
        words = (*firsts, *self.words[start + 1 :])
        for size in (1, 2):
            for same in names.same.get(words[:size], (words[:size],)):
                yield Arguments([*self.words[:start], *same, *words[size:]], self.tool)

    def starts(self, prefix: Sequence[frozenset[str]], at: int = 0) -> bool:
        """Whether the prefix stands word for word at a position."""
        words = self.words[at : at + len(prefix)]
        return len(words) == len(prefix) and all(map(frozenset.__contains__, prefix, words))

    def surely_starts(self, prefix: Sequence[frozenset[str]]) -> bool:
        """The narrow reading: only known options that change nothing may stand before it."""
        for position in self._globals:
            if self.starts(prefix, position):
                return True
            if position in self._changing:
                break
        return False

    def obstacle(self, spelled_out: int = 0) -> str | None:
        """Why the command may not escalate. A rule vouches for its first `spelled_out` words."""
        if self.tool is None or not self.tool.flags:
            return None
        *leading, end = self._globals
        if changing := [position for position in self._changing if position >= spelled_out]:
            option = self.words[min(changing)].partition("=")[0]
            return f"the option {option} changes what runs, or who receives credentials"
        if self.tool is TOOLS["git"] and any(
            word.startswith("ext::") for word in self.words[spelled_out:]
        ):
            return "an ext:: address is a command for git to run"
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
        for position, name, value, _ in self._options:
            # After the subcommand, -C means something else to every tool but npm.
            same_meaning = name.startswith("--") or self._tool.syntax == "nopt"
            if position >= self.subcommand_position and name in self._tool.chdir and same_meaning:
                found.append(value)
        return found

    def destinations(self) -> Iterator[tuple[int, str, str | None]]:
        """Yield the position, the name and any path of each argument that says where to write."""
        for position, name, value, width in self._options:
            if name in self._reader.writes:
                yield position + width - 1, name, value
            elif name in self._tool.installs:
                yield position, name, None
        subcommand = self._word(self.subcommand_position)
        if self.tool is TOOLS["git"] and subcommand == "clone":
            for position in self._operands()[1:]:
                yield position, "the folder given to git clone", self.words[position]
        elif self.tool is TOOLS["cargo"] and subcommand == "vendor":
            # The default folder counts too, because the sandbox can make `vendor` a link.
            for position in self._operands() or [len(self.words)]:
                yield position, "the folder of cargo vendor", self._word(position) or "vendor"

    def _operands(self) -> list[int]:
        """The positions after the subcommand that hold neither an option nor its value."""
        valued = self._reader.valued
        widths = {each.position: each.width for each in self._options if each.name in valued}
        found: list[int] = []
        position = self.subcommand_position + 1
        while position < len(self.words):
            if (word := self.words[position]) == "--":
                return [*found, *range(position + 1, len(self.words))]
            if word == "-" or not word.startswith("-"):
                found.append(position)
            position += widths.get(position, 1)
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
