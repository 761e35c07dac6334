"""What a session changed, in words: the net result, and then each command by turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from ...base.paths import ancestors
from ...base.text import cells, printable, quote
from ..obstacle import SHARED
from ..records import PERMISSIONS, UNKNOWN_SIZE, UNRECORDED, UNSAVED, Launcher
from ..store.journal import Journal
from .diff import Contents, count_lines, difference
from .folding import Fold, Folding
from .launchers import describe
from .stack import Stack
from .summary import Outcome, Work, net_result, turns

_MOST_FILES = 12  # A command lists so many, since the net result has them all.
_MOST_PLACES = 4
_WIDEST = 56
_CUT = "Recording stopped for lack of room or descriptors. Later changes cannot be undone."
_PAST = {"delete": "deleted", "modify": "modified", "rename": "renamed", "create": "created"}


def shown(path: str, root: str) -> str:
    return quote("." if path == root else path.removeprefix(f"{root}/"))


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _is_folder(outcome: Outcome) -> bool:
    state = outcome.after or outcome.before
    return state is not None and state.is_folder


def _is_shared(outcome: Outcome) -> bool:
    return outcome.after is not None and outcome.after.size == UNKNOWN_SIZE


def _obstacle(outcome: Outcome, is_running: bool) -> str:
    if outcome.unsaved:
        return f"cannot be undone: {UNSAVED.get(outcome.unsaved, 'it was not saved')}"
    if _is_shared(outcome):
        return f"cannot be undone: {SHARED.text}"
    if outcome.known or outcome.change == "delete":
        return ""
    return "still being changed" if is_running else "cannot be undone: its result is not on record"


class Review:
    """Of one session. With `whole`, nothing is folded or left out."""

    def __init__(
        self, journal: Journal, stack: Stack, contents: Contents, folding: Folding, *, whole: bool
    ) -> None:
        self._journal, self._stack, self._contents = journal, stack, contents
        self._folding, self._whole = folding, whole
        self._root = folding.root

    def lines(self, works: Sequence[Work], *, diff: bool) -> Iterator[str]:
        """`works` are the commands to show, in the order in which they started."""
        state = " (still running)" if self._journal.is_live else ""
        yield f"Session {self._journal.session} in {quote(self._root)}{state}"
        yield ""
        times = {step.time for work in works for step in work.steps} - self._stack.taken
        net = list(net_result(self._journal, times).changed())
        yield from (f"  {line}" for line in describe(self._launchers(works, net), self._root))
        listed, folded = self._split(net)
        listed = _without_implied_folders(listed)
        yield from self._net(works, listed, folded)
        labels = turns(self._journal)
        for number, group in groupby(works, lambda work: work.turn):
            members = list(group)
            yield ""
            if labels:
                label = printable(labels[number].label) if number in labels else ""
                title = f"Turn {number}{': ' * bool(label)}{label}"
                gone = all(map(self._stack.is_taken_back, members))
                yield (title if number else "Before the first turn") + "  (taken back)" * gone
            for work in members:
                yield from self._command(work)
        if self._journal.end and self._journal.end.cut:
            yield ""
            yield _CUT
        for outcome in listed if diff else ():
            if versions := self._versions(outcome):
                old = shown(outcome.moved_from or outcome.path, self._root)
                name = shown(outcome.path, self._root)
                if None in versions or b"\0" in b"".join(filter(None, versions)):
                    yield from ("", f"{name}: {next(difference(name, *versions))}")
                elif lines := list(difference(name, *versions, old_name=old)):
                    yield from ("", *lines)

    def names(self) -> list[str]:
        """The files of the whole session's net result, without those that are folded."""
        times = {event.time for event in self._journal.events} - self._stack.taken
        listed, _ = self._split(list(net_result(self._journal, times).changed()))
        return list(map(self._name, _without_implied_folders(listed)))

    def _launchers(self, works: Sequence[Work], net: list[Outcome]) -> dict[str, str]:
        """Those that these commands changed, less what is known to be as it was."""
        commands, texts = {work.command for work in works}, self._journal.texts
        lines = [
            x for x in self._journal.lines if isinstance(x, Launcher) and x.command in commands
        ]
        if not lines:
            return {}
        restored = {step.to or step.path for work in works for step in work.steps}
        restored -= {x for outcome in net for x in (outcome.path, *ancestors(outcome.path))}
        return {x.path: texts.get(x.exec, "a program") for x in lines if x.path not in restored}

    def _split(self, outcomes: list[Outcome]) -> tuple[list[Outcome], dict[Fold, list[Outcome]]]:
        listed: list[Outcome] = []
        folded: dict[Fold, list[Outcome]] = {}
        for outcome in outcomes:
            if not self._whole and (fold := self._folding.fold_of(outcome)):
                folded.setdefault(fold, []).append(outcome)
            else:
                listed.append(outcome)
        return listed, folded

    def _net(
        self, works: Sequence[Work], listed: list[Outcome], folded: dict[Fold, list[Outcome]]
    ) -> Iterator[str]:
        names = [self._name(outcome) for outcome in listed]
        width, added, removed = min(max(map(cells, names), default=0), _WIDEST), 0, 0
        for outcome, name in zip(listed, names, strict=True):
            size, plus, minus = self._size(outcome)
            added, removed = added + plus, removed + minus
            padding = " " * (width - cells(name))
            size = f"{padding} | {size}" if size else ""
            yield f"  {outcome.change:<6}  {name}{size}{self._notes(outcome)}"
        for fold in sorted(folded):
            yield f"  {self._folded(fold, folded[fold])}"
        skipped = Counter[str]()
        for work in works:
            for each in work.skipped:
                skipped[each.path] += each.count
        for path, count in sorted(skipped.items()):
            yield f"  {self._skipped(path, count)}"
        if listed:
            totals = f"{_many(added, 'insertion')}(+), {_many(removed, 'deletion')}(-)"
            yield f"  {_many(len(listed), 'file')} changed, {totals}"
        elif not folded and not skipped:
            yield "  No recorded change remains."
        if unseen := sum(bool(work.unrecorded) for work in works):
            yield f"  This lacks what {_many(unseen, 'command')} changed unrecorded."

    def _versions(self, outcome: Outcome) -> tuple[bytes | None, bytes | None] | None:
        """The content before and after, unless that has not changed."""
        before = outcome.original if outcome.moved_from else outcome.before
        after = outcome.after
        if outcome.change == "mode" or not any(x and x.has_content for x in (before, after)):
            return None
        if outcome.moved_from and before and (after is None or before.stamp[2:] == after.stamp[2:]):
            return None
        known = outcome.known or outcome.change == "delete"
        old, new = (self._contents.get(outcome.path, state) for state in (before, after))
        return old, new if known else None

    def _size(self, outcome: Outcome) -> tuple[str, int, int]:
        """How much changed in words, and the numbers of lines that were added and removed."""
        if _is_shared(outcome) or (versions := self._versions(outcome)) is None:
            return "", 0, 0
        old, new = versions
        if old is not None and new is not None and b"\0" not in old and b"\0" not in new:
            plus, minus = count_lines(old, new)
            words = [f"+{plus}"] * bool(plus) + [f"-{minus}"] * bool(minus)
            return " ".join(words) or "0", plus, minus
        sizes = [state.size if state else 0 for state in (outcome.before, outcome.after)]
        known = outcome.known or outcome.change == "delete"
        return f"{sizes[0]:,} -> {sizes[1]:,} bytes" * known, 0, 0

    def _name(self, outcome: Outcome) -> str:
        name = shown(outcome.path, self._root) + "/" * _is_folder(outcome)
        return f"{shown(outcome.moved_from, self._root)} -> {name}" if outcome.moved_from else name

    def _notes(self, outcome: Outcome) -> str:
        before, after, notes = outcome.before, outcome.after, []
        if before and outcome.moved_from:
            notes.append("in place of another")
        elif before and after and (before.mode ^ after.mode) & PERMISSIONS:
            notes.append(f"{before.mode & PERMISSIONS:o} -> {after.mode & PERMISSIONS:o}")
        notes += self._folding.warning(outcome), _obstacle(outcome, self._journal.is_live)
        return "".join(f"  ({note})" for note in notes if note)

    def _folded(self, fold: Fold, outcomes: list[Outcome]) -> str:
        files = [each for each in outcomes if not _is_folder(each)] or outcomes
        counts = Counter("modify" if x.change == "mode" else str(x.change) for x in files)
        text = ", ".join(f"{counts[key]:,} {word}" for key, word in _PAST.items() if counts[key])
        # What was lost comes first, so that a build does not crowd out a deleted `.env`.
        ordered = sorted(files, key=lambda each: (each.before is None, each.path))
        places = list(dict.fromkeys(fold.folder or self._folding.place(x) for x in ordered))
        names = [shown(x.rstrip("/"), self._root) + "/" * x.endswith("/") for x in places]
        more = len(names) - _MOST_PLACES
        where = ", ".join(names[:_MOST_PLACES]) + f" and {more:,} more" * (more > 0)
        text = f"{'git' if fold.kind == 'git' else 'ignored':<7} {where}: {text}"
        if fold.kind == "new":
            text += "  (by a rule that this session wrote)"
        if lost := sum(bool(each.unsaved) for each in files):
            text += f"  ({lost:,} cannot be undone)"
        return text

    def _skipped(self, path: str, count: int) -> str:
        what = f"{_many(count, 'change')} in {shown(path, self._root)}/"
        return f"skipped {what}  (cannot be undone: {UNSAVED['skipped']})"

    def _command(self, work: Work) -> Iterator[str]:
        gone = self._stack.is_taken_back(work)
        notes = ["taken back"] * gone + ["still running"] * (not work.ended)
        if work.unrecorded:
            notes.append(f"not recorded: {UNRECORDED.get(work.unrecorded, 'it was not watched')}")
        yield f"{work.seq or '':>6}  {printable(work.text)}" + "".join(f"  ({x})" for x in notes)
        listed, folded = self._split(sorted(work.changed(), key=lambda each: each.first.time))
        kept = listed
        if not self._whole and len(listed) > _MOST_FILES + 1:
            kept = listed[:_MOST_FILES]
            kept += (x for x in listed[_MOST_FILES:] if self._folding.warning(x))
        program = work.seq
        for outcome in kept:
            step = outcome.first  # `undo --to` with its number takes back the whole line.
            text = work.journal.texts.get(step.exec, "")
            if (by := work.seq if text == work.text else step.exec) != program:
                program = by
                name = "the command itself" if by == work.seq else printable(text)
                yield f"{by or '':>6}    {name}"
            mark = ""
            if (later := work.journal.texts.get(outcome.step.exec, text)) != text:
                mark = f"  (then by {printable(later.partition(' ')[0])})"
            mark += "  (taken back)" * (not gone and outcome.step.time in self._stack.taken)
            what = f"{outcome.change:<6}  {self._name(outcome)}{self._notes(outcome)}{mark}"
            yield f"{step.seq or '':>6}      {what}"
        if len(kept) < len(listed):
            yield f"{'':>6}    and {len(listed) - len(kept):,} more, which --all lists"
        for fold, outcomes in folded.items():
            yield f"{outcomes[0].first.seq or '':>6}    {self._folded(fold, outcomes)}"
        for each in work.skipped:
            yield f"{each.seq:>6}    {self._skipped(each.path, each.count)}"


def _without_implied_folders(outcomes: list[Outcome]) -> list[Outcome]:
    """In the order of their paths, without the folders that came or went with a listed file."""
    parents = {(each.path.rpartition("/")[0], each.change) for each in outcomes}
    kept = (
        each
        for each in outcomes
        if each.change not in ("create", "delete")
        or not _is_folder(each)
        or (each.path, each.change) not in parents
    )
    return sorted(kept, key=lambda each: each.path)
