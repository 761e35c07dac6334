"""`execbroker replay`: the logged verdicts that other rules would change."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..audit import sources, to_json
from ..base.text import command_line, printable, say
from ..errors import AuditError
from ..history.log import Log
from ..history.replay import Change, Effect, Replay
from ..policy import Policy

_EXAMPLES = 3
_LONGEST = 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", nargs="+", type=Path, metavar="LOG", help="a log, or a folder of logs")
    add("--rules", action="append", required=True, metavar="FILE", help="the new rules; repeatable")
    add("--key", type=Path, metavar="FILE", help="refuse a log that this key does not verify")
    add("--json", action="store_true", help="print each change as a line of JSON")


def main(args: argparse.Namespace) -> int:
    policy = Policy.load(*args.rules)
    for warning in policy.warnings:
        say(printable(warning))
    logs = [_open(path, args.key) for path in sources.find(args.logs)]
    replay = Replay(policy)
    changes = ((log, change) for log in logs for change in replay.changes(log))
    if args.json:
        return 1 if _print_json(changes) else 0
    count = _print_groups(changes)
    unreached = f"; {replay.unreached} more would not be reached" if replay.unreached else ""
    print(f"{count} of {replay.execs} verdicts would change{unreached}")
    return 1 if count else 0


def _open(path: Path, key: Path | None) -> Log:
    log = Log(path)
    finding = log.verify(key)
    if finding.state == "wrong key" and key is None:
        cut = "" if log.sealed else ", and it has no seal, so its end may be missing"
        say(printable(f"{path}: not verified, since its key is not here{cut}"))
    elif finding.state != "intact":
        problem = printable(f"{path} does not verify: {finding.state}: {finding.detail}")
        if key is not None or finding.state != "unsealed":
            raise AuditError(problem)
        say(problem)
    return log


def _print_json(changes: Iterable[tuple[Log, Change]]) -> int:
    count = 0
    for log, (seen, before, after, verdict) in changes:
        count += 1
        fields = {
            "log": log.path,
            **{name: getattr(seen, name) for name in ("seq", "program", "argv", "cwd")},
            "before": before.to_json() | {"rule": seen.rule, "reason": seen.reason},
            "after": after.to_json() | {"rule": verdict.rule, "reason": verdict.reason},
        }
        sys.stdout.buffer.write(to_json(fields) + b"\n")
    return count


def _print_groups(changes: Iterable[tuple[Log, Change]]) -> int:
    counts: Counter[str] = Counter()
    examples: dict[str, dict[str, str]] = {}
    for log, (seen, before, after, verdict) in changes:
        title = f"{seen.path}: {' '.join(_words(before))} -> {' '.join(_words(after))}"
        title += f" ({verdict.rule or verdict.decided_by})"
        counts[title] += 1
        if len(shown := examples.setdefault(title, {})) < _EXAMPLES:
            line = command_line(seen.argv)
            line = line if len(line) <= _LONGEST else line[:_LONGEST] + "..."
            shown.setdefault(line, f"{log.path.name}:{seen.seq}")
    for title, count in counts.most_common():
        print(printable(f"{count} x {title}"))
        for line, place in examples[title].items():
            print(printable(f"    {line}  # {place}"))
    return counts.total()


def _words(effect: Effect) -> Iterator[str]:
    if effect.ask:
        yield "ask, then"
    yield effect.action
    if effect.where == "host":
        yield "on the host"
    if effect.grant is not None:
        given = {name: value for name, value in effect.grant.to_json().items() if value}
        parts = (name if v is True else f"{name}={','.join(v)}" for name, v in given.items())
        yield f"with grant({' '.join(parts)})"
    if not effect.watch:
        yield "unwatched"
    if effect.env:
        yield f"env={','.join(effect.env)}"
