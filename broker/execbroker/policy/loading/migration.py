"""Turning a user's released starter.rules and registries.rules into calls to the package.

A statement is unchanged if it reads as it was released, apart from its layout, and also makes the
same calls. So a rule counts as changed when a variable that it uses was changed, in whatever way.
"""

from __future__ import annotations

import ast
import hashlib
import io
import json
import os
import re
import tokenize
import tomllib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from ... import starter
from ...base import locations, textfile
from ...base.atomic import replace_keeping_old
from ...base.locks import locked_folder
from ...base.paths import within
from ...base.text import quote
from ...errors import RulesError
from ..called_as import basename
from ..execs.rules import Draft, Rule
from . import files, language
from .builtins import Call
from .files import RulesFile

_LOCK_SECONDS = 5
_HOST_AND_PORT = r"""\(\s*["'][^"'\n]+["']\s*,\s*port *= *\d+\s*(?:,\s*ask *= *\w+\s*)?,?\s*\)"""

# These groups escalated a tool to give it a login. The starter now leaves the tool in the sandbox.
_BY_LOGINS = ("git", "git-lfs", "gh", "ssh", "npm", "uv", "cargo", "retired")

_NO_REGISTRIES = " Installs now need your registries, so run `execbroker init --update`."
_DOWNLOADS_ONLY = " Your registries now allow only downloads."


@dataclass(eq=False)
class Statement:
    """One top-level statement."""

    lines: range
    names: set[str]
    defines: str | None
    calls: list[Call]
    digest: str


class Rewrite(NamedTuple):
    text: str
    replaced: list[Call]
    """The calls that the new text leaves to `starter()`."""
    advice: str


def migrate(folder: str, names: Sequence[str], say: Callable[[str], object]) -> None:
    """Migrate these files of the user's rules folder. One that cannot be is left as it is."""
    done: list[tuple[str, str, str]] = []
    with suppress(OSError), locked_folder(folder, _LOCK_SECONDS):
        for name in names:
            # Python's parser refuses a little of what Starlark's accepts.
            with suppress(OSError, RulesError, SyntaxError, RecursionError):
                done += _migrate(folder, name)
    if done:
        new, old, advice = zip(*done, strict=True)
        say(
            f"migrated {' and '.join(new)} in {quote(folder)}, so that fixes to the starter policy "
            f"reach you. Your edits stay, and the old text is in {' and '.join(old)}."
            + "".join(advice)
        )


def _migrate(folder: str, name: str) -> list[tuple[str, str, str]]:
    # The files are read again under the lock, since another session may have been here first.
    loaded = files.read_folder(folder).files
    file = next((each for each in loaded if each.label == name), None)
    if file is None or not files.needs_migration(file) or _is_anothers(file):
        return []
    bom = "\ufeff" * file.text.startswith("\ufeff")
    ending = found[0] if (found := re.search(r"\r\n?|\n", file.text)) else "\n"
    text = textfile.plain(file.text)
    draft, calls = calls_of(loaded)
    rewrite = rewrite_starter(text, draft, calls) if name == starter.RULES else _registries(text)
    if rewrite is None:
        return []
    text, replaced, advice = rewrite
    new = replace(file, text=bom + text.replace("\n", ending))
    _, after = calls_of([new if each is file else each for each in loaded])
    # A file can do anything, such as define `host` itself. So check what the new one really says.
    expected = [call for call in calls if call not in replaced]
    added = [c for c in after if c.name == "starter" and c.source.rpartition(":")[0] == name]
    if _said([call for call in after if call not in added]) != _said(expected):
        return []
    if bool(added) != bool(replaced) or files.read(file.path) != file.text:
        return []
    return [(name, replace_keeping_old(file.path, file.text, new.text).name, advice)]


def _is_anothers(file: RulesFile) -> bool:
    """Whether a link leads to the administrator's rules or a project's."""
    real = os.path.realpath(file.path)
    return within(real, os.path.realpath(locations.ADMINISTRATOR)) or "/.execbroker/rules/" in real


def _said(calls: list[Call]) -> list[tuple[str, str]]:
    return [("host" if call.name == "registry" else call.name, _arguments(call)) for call in calls]


def _registries(text: str) -> Rewrite | None:
    """A line with an added `ask` becomes a registry too, or one yes would allow uploads."""
    written = rf"(?m)^host(?={_HOST_AND_PORT} *{starter.TOOLS_COMMENT}$)"
    text, count = re.subn(written, "registry", text)
    comments = released()["comments"].split()
    kept = [line for line in text.split("\n") if digest(line) not in comments]
    new = starter.REGISTRIES_COMMENT + "\n".join(kept)
    return Rewrite(new, [], _DOWNLOADS_ONLY) if count else None


@cache
def released() -> dict[str, Any]:
    return tomllib.loads((starter.FOLDER / "released.toml").read_text(encoding="utf-8"))


def digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode()).hexdigest()[:10]


def calls_of(loaded: Iterable[RulesFile]) -> tuple[Draft, list[Call]]:
    """What these files say, and the calls that say it, in order. Raises `RulesError`."""
    draft, calls = Draft(), []
    for file in loaded:
        calls += language.evaluate(file.text, file.name, file.label, draft)
    # A grant counts as an argument of the rule that uses it.
    return draft, [call for call in calls if call.name != "grant"]


def _arguments(call: Call) -> str:
    return json.dumps([call.positional, call.named], sort_keys=True)


def statements_of(text: str, calls: list[Call]) -> Iterator[Statement]:
    with warnings.catch_warnings(action="ignore"):  # Python warns of escapes that Starlark allows.
        nodes = ast.parse(text).body
    spans = [range(node.lineno, (node.end_lineno or 0) + 1) for node in nodes]
    uses = Counter(line for span in spans for line in span)
    for node, span in zip(nodes, spans, strict=True):
        sources = {f"{starter.RULES}:{line}" for line in span}
        made = [call for call in calls if call.source in sources]
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        defines = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else None
        known = digest(" ".join([ast.unparse(node), *map(_arguments, made)]))
        # Whole lines are removed, so a statement that shares one stays.
        alone = all(uses[line] == 1 for line in span)
        yield Statement(span, names, defines, made, known if alone else "")


def rewrite_starter(text: str, draft: Draft, calls: list[Call]) -> Rewrite | None:
    """None if `starter()` would replace no rule. `draft` and `calls` are the whole folder's."""
    statements = list(statements_of(text, calls))
    switched = released()["switched"]
    by_digest = {switched.get(s.digest, s.digest): s for s in statements if s.digest}
    first, second = _groups("f1210e2", by_digest), _groups("dc835af", by_digest)
    is_first = len(_found(first.values())) > len(_found(second.values()))
    groups = first if is_first else second
    parts = [group for group in second if group != "retired"]
    intact = _found(groups.values())
    by_logins = _found(each for group, each in groups.items() if group in _BY_LOGINS)
    # A rule of the user's may count on a released one to ask, or to confine it with a grant.
    own = [rule for rule in _own_rules(calls, intact) if rule.privileged]
    changing = intact if is_first else by_logins
    needed = [s for s in changing if any(_overlap(c.rule, r) for c in s.calls for r in own)]
    # Under default(action="deny"), a rule with no successor is what lets its command run.
    denies = draft.default is not None and draft.default.action == "deny"
    needed += [statement for statement in by_logins if denies and statement.calls]
    intact = [statement for statement in intact if statement not in needed]
    retiring = not (is_first and denies)

    while True:
        whole = {group for group, each in groups.items() if all(s in intact for s in each)}
        chosen = [g for g in groups if (g in whole if g in parts else retiring)]
        replaced = [s for s in _found(groups[group] for group in chosen) if s in intact]
        if not any(call.rule for statement in replaced for call in statement.calls):
            return None
        place, displaced = _place(replaced, calls)
        if not displaced:
            break
        intact = [statement for statement in intact if statement not in displaced]

    if is_first and retiring:
        chosen += _new_parts(whole, _own_rules(calls, _found(groups.values())), draft)
    without = [part for part in parts if part not in chosen]
    arguments = f"without={json.dumps(without)}" if without else ""
    call = f"{starter.STARTER_COMMENT}starter({arguments})"
    new = "\n".join(_lines(text, _remaining(statements, replaced), statements, place, call))
    advice = _NO_REGISTRIES if is_first and not draft.hosts else ""
    return Rewrite(new.strip("\n") + "\n", [call for s in replaced for call in s.calls], advice)


def _groups(release: str, by_digest: dict[str, Statement]) -> dict[str, list[Statement | None]]:
    """The statements of a release by group, with None for each that was changed or deleted."""
    return {
        group: [by_digest.get(each) for each in digests.split()]
        for group, digests in released()[release].items()
    }


def _found(groups: Iterable[list[Statement | None]]) -> list[Statement]:
    return sorted((s for group in groups for s in group if s), key=lambda s: s.lines[0])


def _own_rules(calls: list[Call], statements: list[Statement]) -> list[Rule]:
    others = {call for statement in statements for call in statement.calls}
    return [call.rule for call in calls if call.rule and call not in others]


def _programs(rule: Rule) -> set[str]:
    return set(map(basename, rule.programs))


def _overlap(one: Rule | None, other: Rule | None) -> bool:
    """Whether both rules could permit the same command."""
    if one is None or other is None or "deny" in (one.action, other.action):
        return False
    differ = any(map(frozenset.isdisjoint, one.args, other.args))
    return not differ and not _programs(one).isdisjoint(_programs(other))


def _place(replaced: list[Statement], calls: list[Call]) -> tuple[Statement, set[Statement]]:
    """Where `starter()` goes, and the statements that must stay since it cannot take their turn.

    Of two rules that match, the earlier gives the reason, and names the file of an approval.
    """
    turn = {call: number for number, call in enumerate(calls)}
    taken = {call: statement for statement in replaced for call in statement.calls}
    pairs = [(a, b) for a in taken for b in calls if b not in taken and _overlap(a.rule, b.rule)]

    def displaced(at: Call) -> set[Statement]:
        return {taken[a] for a, b in pairs if (turn[b] < turn[a]) != (turn[b] < turn[at])}

    best = min(taken, key=lambda call: len(displaced(call)))
    return taken[best], displaced(best)


def _new_parts(whole: set[str], own: list[Rule], draft: Draft) -> Iterator[str]:
    """The parts that the first release lacked, less those that would undo a choice of the user."""
    named = {program for rule in own for program in _programs(rule)}
    for part, terms in released()["new"].items():
        clashes = part == "default_host" and draft.default_host is not None
        if not clashes and whole >= set(terms["needs"]) and named.isdisjoint(terms["programs"]):
            yield part


def _remaining(statements: list[Statement], replaced: list[Statement]) -> list[Statement]:
    """The statements that stay: the user's, and the released variables that those use."""
    variables = released()["variables"].split()
    kept = [s for s in statements if s not in replaced and s.digest not in variables]
    for user in kept:  # The list grows, since a variable may use another.
        kept += [s for s in statements if s.defines in user.names and s not in kept]
    return kept


def _lines(
    text: str, kept: list[Statement], statements: list[Statement], place: Statement, call: str
) -> Iterator[str]:
    """The new file. A released comment stays only inside or just above a statement that stays."""
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    comments = {each.start[0]: each.string for each in tokens if each.type == tokenize.COMMENT}
    code = {number for statement in statements for number in statement.lines}
    staying = {number for statement in kept for number in statement.lines}
    for number in sorted(comments.keys() - code, reverse=True):
        if number + 1 in staying:
            staying.add(number)
    known = released()["comments"].split()
    after_blank = False
    for number, line in enumerate(text.split("\n"), 1):
        new = [call] if number == place.lines[0] else []
        if number in staying:
            new.append(line)
        elif not (line.strip() or number in code or after_blank):
            new.append("")
        elif number in comments and digest(comments[number]) not in known:
            new.append(comments[number] if number in code else line)
        yield from new
        after_blank = not new[-1].strip() if new else after_blank
