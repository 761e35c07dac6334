"""What `execbroker undo` prints, and its status."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ..base.paths import within
from ..base.text import printable
from ..undo.history.commands import History
from ..undo.history.review import shown
from ..undo.obstacle import Kind, Reason
from ..undo.taking_back.choice import Choice, Request, folders_of
from ..undo.taking_back.run import Report
from .audit import logs as audit_logs

_MOST_OF_A_KIND = 5
_MOST_KINDS = 6


def _brief(left: Mapping[str, Reason], root: str) -> Iterator[str]:
    """A few paths for each reason, with the causes before what follows from them."""
    paths: dict[Reason, list[str]] = {}
    for path, why in sorted(left.items()):
        paths.setdefault(why, []).append(shown(path, root))
    reasons = sorted(paths, key=lambda why: (why.kind is Kind.NAMED, why.follows))
    for why in reasons[:_MOST_KINDS]:
        most = 1 if why.follows else _MOST_OF_A_KIND
        yield from (f"{path}: {why.text}" for path in paths[why][:most])
        if more := len(paths[why][most:]):
            yield f"{more:,} more for that reason"
    if more := sum(len(paths[why]) for why in reasons[_MOST_KINDS:]):
        yield f"{more:,} more for other reasons"


def _git_folder(path: str) -> str:
    """The outermost one that is or holds `path`, or ""."""
    above, name, _ = f"{path}/".partition("/.git/")
    return name and f"{above}/.git"


def _listed(actions: Sequence[tuple[str, str]], root: str) -> Iterator[str]:
    """What is inside a git folder takes one line, as it does in `changes`."""
    folded: dict[str, Counter[str]] = {}
    for action, path in actions:
        if _git_folder(path) in ("", path) or within(root, _git_folder(path)):
            yield f"  {action:<7}  {shown(path, root)}"
        else:
            folded.setdefault(_git_folder(path), Counter())[action] += 1
    for folder, counts in sorted(folded.items()):
        text = ", ".join(f"{action} {count:,}" for action, count in sorted(counts.items()))
        yield f"  {'git':<7}  {shown(folder, root)}/: {text}"


def _advice(report: Report, chosen: Choice, request: Request) -> Iterator[str]:
    kinds = {why.kind for why in report.left.values()}
    again = f"`execbroker {request} --partial`"
    if not chosen.steps:
        yield f"{again} goes past it, and the undo after that takes back the command before"
        return
    if Kind.UNASKED in kinds:
        yield "run it on a terminal to be asked about the protected files"
    if Kind.PASSING in kinds:
        yield "stop the process or mend what is named, and run it again"
    if report.can_move and request.redo:
        yield "move a changed file away, and the redo puts the older one in its place"
    elif report.can_move:
        yield "for a changed file's older version, move it away and run `execbroker undo PATH`"
    yield f"{again} does what it safely can, and leaves the rest"


def tell(
    report: Report, chosen: Choice, request: Request, history: History, *, dry_run: bool
) -> int:
    """Returns the status."""
    root, title = folders_of(chosen.journal)[0], printable(chosen.title)
    obstacles = {path: why for path, why in report.left.items() if why.kind is not Kind.NAMED}
    gaps = chosen.gaps[:_MOST_OF_A_KIND]
    if more := len(chosen.gaps) - len(gaps):
        gaps.append(f"{more:,} more commands were not recorded")
    if report.refused:
        verb = "redo" if request.redo else "take back"
        lines = [
            f"nothing was changed, as undo cannot {verb} all of: {title.removeprefix('all of ')}"
        ]
        lines += (f"  {line}" for line in (*gaps, *_brief(obstacles or report.left, root)))
        for line in (*lines, *_advice(report, chosen, request)):
            audit_logs.warn(line)
        return 1
    if not chosen.steps and chosen.gaps:
        audit_logs.print_lines([f"{'Would go' if dry_run else 'Went'} past: {title}"])
        return 0
    done, planned = ("Redid", "Would redo") if request.redo else ("Took back", "Would take back")
    if any(undo.header.redoes for undo in chosen.redoes):
        done, planned = "Reversed", "Would reverse"
        title = f"the redo of {title}"
    verb = (planned if dry_run else done) + " a part of" * bool(obstacles or gaps or chosen.others)
    if not report.actions:
        verb = "Nothing can be done for" if obstacles else "Nothing to do for"
    lines = [f"{verb}: {title}", *_listed(report.actions, root)]
    if report.actions and report.name:
        lines.append(f"To reverse this: execbroker undo --redo --session {report.name}")
    audit_logs.print_lines(lines)
    running = [
        work for work in history.running() if work not in chosen.works and any(work.changed())
    ]
    notes = [*gaps, *(f"left {line}" for line in _brief(report.left, root))]
    if files := report.long_open:
        which = shown(files[0], root) + f" and {len(files) - 1:,} more" * bool(files[1:])
        notes.append(
            f"the command kept {which} open for a while. Any edit that you made there in that"
            " time goes too, and --redo returns it"
        )
    if not request.to and not request.redo:
        notes += (f"still running: {printable(work.text)}" for work in running[:_MOST_OF_A_KIND])
    if obstacles and chosen.works:
        goes = "tries again what was left" if report.held else "goes past what was left"
        notes.append(f"the next undo {goes}")
    for line in notes:
        audit_logs.warn(line)
    return 1 if obstacles or gaps else 0
