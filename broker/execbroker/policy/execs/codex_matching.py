"""Matching Codex's prefix rules, where that differs from matching `rule()`."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from unicodedata import normalize

from msgspec.structs import replace

from ...base.programs import is_shell
from ...model import ExecRequest
from ..arguments.argv import Arguments, tool_of
from ..called_as import basename, is_own_interpreter, views
from .conditions import narrow_miss, wide_miss
from .links import spellings
from .rules import Named, Rule

# These commands of git's start the local ones below to do their work. No alias can replace them.
_GIT_COMPOUND = frozenset(
    {"stash", "rebase", "merge", "pull", "cherry-pick", "revert", "am", "worktree", "commit"}
)
_GIT_STEPS = frozenset(
    {"reset", "clean", "checkout", "stash", "apply", "add", "commit", "merge", "rebase", "branch"}
    | {"update-index", "update-ref", "read-tree"}
)
_ADD_ARGUMENTS = ("xargs", "find")


def _fold(word: str) -> str:
    """The form that Unicode's canonical caseless match compares."""
    return word.lower() if word.isascii() else normalize("NFD", normalize("NFD", word).casefold())


class PrefixRule(Rule, frozen=True, kw_only=True, eq=False):
    """One call of `prefix_rule()`, checked."""

    heads: tuple[str, ...]
    """The programs as written, where `programs` has only the name of a relative path."""
    canonical: bool
    host_executables: Mapping[str, Sequence[str]]
    """Shared by all files, and complete once the last is read."""

    def _same(self, one: str, other: str) -> bool:
        return one == other or (self.canonical and _fold(one) == _fold(other))

    def spelled_as(self, words: Sequence[str]) -> Rule:
        """The rule with the spellings that `words` use, so that plain comparison will do."""
        if not self.canonical:
            return self
        folded = {word: _fold(word) for word in words}
        wanted = [set(map(_fold, choices)) for choices in self.args]
        args = (frozenset(word for word in folded if folded[word] in each) for each in wanted)
        return replace(self, args=tuple(map(frozenset.union, self.args, args)))

    def _stands_for(self, name: str, path: str) -> bool:
        """Whether a bare name in the pattern covers the file, as `host_executable` has it."""
        return self._same(name, basename(path)) and all(
            any(path in spellings(listed) for listed in self.host_executables[each])
            for each in {name, basename(path)} & self.host_executables.keys()
        )

    def _starts(self, words: Sequence[str]) -> bool:
        return Arguments(words, None).starts(self.spelled_as(words).args)

    def matches_example(self, example: Sequence[str]) -> bool:
        """As Codex would, so that what loads there loads here."""
        program = example[0]
        return self._starts(example[1:]) and any(
            self._same(head, program) or self._stands_for(head, os.path.normpath(program))
            for head in self.heads
        )

    def _covers(self, head: str, path: str, cwd: str) -> bool:
        if "/" not in head:
            return self._stands_for(head, path)
        meant = os.path.normpath(os.path.join(cwd, head))
        return any(self._same(each, path) for each in spellings(meant))

    def file_name(self, request: ExecRequest) -> str | None:
        """The name under which the rule may escalate the file, if it may."""
        for path in (request.path, request.program):
            if any(self._covers(head, path, request.cwd) for head in self.heads):
                return basename(path)
        return None

    def escalation_miss(self, request: ExecRequest) -> str | None:
        """Why the rule does not escalate. It never gives more than it would in Codex."""
        words = request.argv[1:]
        rule = self.spelled_as(words)
        args = Arguments(words, tool_of(basename(request.program), basename(request.path)))
        if why := narrow_miss(rule, args, request):
            return why
        if not args.starts(rule.args):
            return "a prefix_rule escalates only if no option comes before its pattern"
        if self.file_name(request) is None:
            return "the file is not one that the pattern or host_executable names"
        if not self.ask and (starter := started_by(request, through_scripts=True)):
            return f"{basename(starter.path)} started it, which Codex would not see"
        return None

    def permitting(self, request: ExecRequest, name: str) -> Rule | None:
        """The rule as it permits the exec, if it does. What Codex would not see stays inside."""
        if not self.ask and started_by(request, through_scripts=True):
            misses = self.escalation_miss(dataclasses.replace(request, parent=None))
            return None if misses else replace(self, action="run", children=None)
        misses = self.escalation_miss(request)
        return None if misses or unseen_by_codex(request, self, name) else self


def started_by(request: ExecRequest, *, through_scripts: bool = False) -> ExecRequest | None:
    """The program above this exec, such as make, that keeps it out of a command's text.

    A shell does not, and nor does a program such as `timeout` whose arguments name the next one.
    A shell's script file does, unless `through_scripts` is set.
    """
    if is_own_interpreter(request):
        return request.parent
    # The caller of an agent's command has a grant, and that command is the model's own text.
    while request.gate == "trace" and request.where != "grant" and (parent := request.parent):
        last = views(parent)[-1]
        if any(map(is_shell, (*last.called, basename(last.file)))):
            if not through_scripts and _runs_a_file(last.args):
                return parent
        elif not (is_own_interpreter(request) or _names(parent, request)):
            return parent
        request = parent
    return None


def _runs_a_file(args: Sequence[str]) -> bool:
    """Whether a shell with these arguments reads a script, and not `-c` or its input."""
    if any(re.fullmatch(r"-[a-zA-Z]*[cs][a-zA-Z]*", word) for word in args):
        return False
    return any(word[:1] != "-" for word in args)


def _names(parent: ExecRequest, child: ExecRequest) -> bool:
    """Whether the parent's arguments hold the child's name, and then its first argument if any."""
    words, name = parent.argv[1:], basename(child.path)
    places = (at for at, word in enumerate(words, 1) if basename(word) == name)
    launches = basename(parent.path) in _ADD_ARGUMENTS
    return any(launches or words[at : at + 1] == child.argv[1:2] for at in places)


def unseen_by_codex(request: ExecRequest, rule: Rule, name: str) -> bool:
    """Whether a prefix rule matched only a step that a program takes by itself.

    Codex reads a command's text, so its rules were not written with these steps in mind.
    """
    if not isinstance(rule, PrefixRule) or not rule.restricts:
        return False
    if name == "env" and request.shebang:
        return "env" not in (basename(request.path), basename(request.program))
    # A rule against `sh -c` is about commands that hide in a string, and each of those is judged.
    is_about_a_shell = is_shell(name) and all(
        word.startswith("-") for choices in rule.args for word in choices
    )
    parent = request.parent
    if is_about_a_shell:
        return bool(started_by(parent if parent and is_own_interpreter(request) else request))
    return (
        parent is not None
        and request.gate == "trace"
        and _git_subcommand(parent) in _GIT_COMPOUND
        and _git_subcommand(request) in _GIT_STEPS
        and not parent.writable
    )


def _git_subcommand(request: ExecRequest) -> str:
    words = request.argv[1:]
    if basename(request.program) != "git" or basename(request.argv[0] if words else "") != "git":
        return ""
    return "".join(words[Arguments(words, tool_of("git")).subcommand_position :][:1])


class Caseless(dict[str, dict[int, PrefixRule]]):
    """The rules with `canonical_matching`, by folded name, then by place."""

    def add(self, place: int, rule: Rule) -> None:
        if isinstance(rule, PrefixRule) and rule.canonical:
            for program in rule.programs:
                self.setdefault(_fold(basename(program)), {})[place] = rule

    def of(self, path: str) -> dict[int, PrefixRule]:
        return self.get(_fold(basename(path)), {})

    def find_widely(
        self, request: ExecRequest, programs: Iterable[tuple[str, Arguments]]
    ) -> Iterator[Named]:
        """`programs` adds the files behind links to those that the exec itself names."""
        seen = list(programs)
        for path, file, called, words in views(request):
            for program in (*called, basename(file), path, file):
                seen.append((program, Arguments(words, tool_of(_fold(basename(program))))))
        for program, args in seen:
            for place, rule in self.of(program).items():
                named = _fold(program) in map(_fold, rule.programs)
                if named and wide_miss(rule.spelled_as(args.words), args, request) is None:
                    yield place, rule, basename(program)
