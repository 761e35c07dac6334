"""`execbroker replay`: the logged verdicts that other rules would change."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..audit import to_json
from ..base.hostnames import join_port
from ..base.text import command_line, printable, say
from ..errors import AuditError
from ..history.log import Connect, Log, Request
from ..history.replay import Change, Effect, Replay
from ..policy import Policy
from ..traffic_text import headline, push_json
from .audit import logs as audit_logs

_EXAMPLES = 3
_LONGEST = 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    audit_logs.add_choice(parser)
    add = parser.add_argument
    add("--rules", action="append", required=True, metavar="FILE", help="the new rules; repeatable")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="allow this host too, as the flag of `run` does; repeatable",
    )
    add("--codex-rules", action="store_true", help="let Codex's network_rule() allow hosts")
    add("--key", type=Path, metavar="FILE", help="refuse a log that this key does not verify")
    add("--json", action="store_true", help="print each change as a line of JSON")


def main(args: argparse.Namespace) -> int:
    policy = Policy.load(*args.rules)
    for warning in policy.warnings:
        say(printable(warning))
    logs = [_open(path, args.key) for path in audit_logs.chosen(args)]
    replay = Replay(policy, allow_hosts=args.allow_host, codex_rules=args.codex_rules)
    changes = ((log, change) for log in logs for change in replay.changes(log))
    if args.json:
        return 1 if _print_json(changes) else 0
    reached, unreached = _Groups(), _Groups()
    for log, change in changes:
        (reached if change.reached else unreached).add(log, change)
    reached.show()
    if replay.unreached:
        print(
            "Below commands that would now be denied or unwatched, "
            f"{unreached.counts.total()} of {replay.unreached} verdicts would change if reached"
        )
        unreached.show()
    count = reached.counts.total()
    more = f"; {replay.unreached} more would not be reached" if replay.unreached else ""
    print(f"{count} of {replay.judged} verdicts would change{more}")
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
    for log, change in changes:
        seen, new = change.seen, change.verdict
        count += change.reached
        names: tuple[str, ...] = ("argv", "cwd")
        if isinstance(seen, Connect):
            names = ("exec", "host", "port")
        if isinstance(seen, Request):
            names += ("scheme", "method", "path", "credential")
        fields = {
            "log": log.path,
            **{name: getattr(seen, name) for name in ("seq", "program", *names)},
            "before": change.before.to_json() | {"rule": seen.rule, "reason": seen.reason},
            "after": change.after.to_json() | {"rule": new.rule, "reason": new.reason},
            "reached": change.reached,
        }
        if isinstance(seen, Request) and seen.push:
            fields["push"] = push_json(seen.push)
        sys.stdout.buffer.write(to_json(fields) + b"\n")
    return count


class _Groups:
    """Changes by their program or host, their kind and their rule, with a few examples of each."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._examples: dict[str, dict[str, str]] = {}

    def add(self, log: Log, change: Change) -> None:
        seen, new = change.seen, change.verdict
        if isinstance(seen, Request):
            kind = "push to" if seen.push else "read from" if seen.reads else f"{seen.method} to"
            subject, line = f"{kind} {join_port(seen.host, seen.port)}", headline(seen.sent())
        elif isinstance(seen, Connect):
            subject = f"connect {join_port(seen.host, seen.port)}"
            line = f"from {seen.program or 'an unknown program'}"
        else:
            subject, line = seen.path, command_line(seen.argv)
        before, after = (" ".join(_words(each)) for each in (change.before, change.after))
        title = f"{subject}: {before} -> {after} ({new.rule or new.decided_by})"
        self.counts[title] += 1
        if len(shown := self._examples.setdefault(title, {})) < _EXAMPLES:
            line = line if len(line) <= _LONGEST else line[:_LONGEST] + "..."
            shown.setdefault(line, f"{log.path.name}:{seen.seq}")

    def show(self) -> None:
        for title, count in self.counts.most_common():
            print(printable(f"{count} x {title}"))
            for line, place in self._examples[title].items():
                print(printable(f"    {line}  # {place}"))


def _words(effect: Effect) -> Iterator[str]:
    if effect.ask:
        yield "ask, then"
    yield "judge each request, which the log lacks" if effect.action == "open" else effect.action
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
