"""One record in words. Every value may come from the sandbox, or from a forger. No I/O."""

from __future__ import annotations

from typing import NamedTuple

from ...base.agent_scripts import shown
from ...base.text import printable, quote
from ...traffic import USUAL_PORTS, Push, RefUpdate
from ...traffic_text import push_headline
from ..chain import ENVELOPE
from ..reader import Record
from .context import JUDGED, link, refused

# These come first in a line, so that they survive when it is cut to fit.
_LEADING = {
    "start": ("workspace",),
    "question": ("http", "push"),
    "answer": ("approval", "user", "via", "connection", "http", "push"),
}


class Words(NamedTuple):
    what: str
    notes: str = ""


def cell(value: object) -> str:
    return "" if value is None else printable(str(value))


def duration(seconds: object) -> str:
    if not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
        return ""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def size(count: object) -> str:
    if not isinstance(count, int) or not 0 <= count < 1e18:
        return "?"
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"


def verdict(record: Record) -> str:
    """The verdict on an exec, a connection or a request, and a name for any other record."""
    if record["event"] in JUDGED:
        return cell(record.get("action"))
    if record["event"] == "file":
        return "refused" if refused(record) else "file"
    return cell(record["event"])


def place(record: Record) -> str:
    if record["event"] in ("connect", "request"):
        return "network"
    return cell(record.get("where")) if record["event"] == "exec" and not refused(record) else ""


def describe(record: Record) -> Words:
    """What happened, and what allowed or refused it."""
    if record["event"] == "exec":
        return Words(command(record), _why(record))
    if record["event"] == "connect":
        return Words(f"connect {endpoint(record)}", _why(record))
    if record["event"] == "request":
        more = link(record, "_more")
        return Words(request(record) + (f", and {more} more reads" if more else ""), _why(record))
    if record["event"] == "file":
        return Words(change(record), _why(record))
    if record["event"] == "allow":
        notes = ["reads only"] if record.get("reads_only") else []
        notes += [f"by {cell(record['user'])}"] if record.get("user") else []
        notes += [f"failed: {cell(record['failure'])}"] if record.get("failure") else []
        return Words(opening(record), ", ".join(notes))
    return Words(details(record))


def opening(record: Record) -> str:
    """The command behind an allow record."""
    return f"execbroker allow --{cell(record.get('kind'))} {quote(str(record.get('target')))}"


def command(record: Record) -> str:
    argv = record.get("argv")
    words = list(map(str, argv)) if isinstance(argv, list) else []
    program = str(record.get("program", ""))
    # The caller chooses argv[0] freely, so it must not stand in for another program.
    if words and words[0].rpartition("/")[2] == program.rpartition("/")[2]:
        return shown(words)
    return f"[{quote(program)}] {shown(words)}"


def endpoint(record: Record) -> str:
    host = quote(str(record.get("host")))
    return f"{f'[{host}]' if ':' in host else host}:{cell(record.get('port'))}"


def url(record: Record) -> str:
    """That of a request record, which has no query but git's."""
    scheme, path = cell(record.get("scheme")), cell(record.get("path")).removeprefix("/")
    query = f"?{cell(record['query'])}" if record.get("query") else ""
    return (
        f"{scheme}://{endpoint(record).removesuffix(f':{USUAL_PORTS.get(scheme)}')}/{path}{query}"
    )


def push(record: Record) -> Push | None:
    """The push that a request or a question is about."""
    try:
        given = record["push"]
        refs = (RefUpdate(str(ref["name"]), ref["change"], "", "") for ref in given["refs"])
        options = map(str, given.get("options", ()))
        found = Push(str(given["repository"]), tuple(refs), tuple(options))
    except (KeyError, TypeError):
        return None
    is_sound = all(ref.change in ("create", "update", "delete") for ref in found.refs)
    return found if is_sound else None


def request(record: Record) -> str:
    if found := push(record):
        return push_headline(found)
    return f"{quote(str(record.get('method')))} {url(record)}"


def credentials(record: Record) -> str:
    several = record.get("credentials")
    names = several if isinstance(several, list) else [record.get("credential")]
    return ", ".join(filter(None, map(cell, names)))


def in_brief(record: Record) -> Record:
    """The record, with any push or request that it is about put in words."""
    if found := push(record):
        return record | {"push": push_headline(found)}
    if isinstance(http := record.get("http"), dict):
        return record | {"http": f"{http.get('method')} {http.get('url')}"}
    return record


def change(record: Record) -> str:
    words = f"{cell(record.get('change'))} {quote(str(record.get('path')))}"
    return words if record.get("to") is None else f"{words} -> {quote(str(record['to']))}"


def author(record: Record) -> str:
    """The program that made a connection, sent a request or changed a file."""
    seq = link(record, "exec")
    if by := record.get("_by"):
        name = str(by.get("path") or by.get("program")).rpartition("/")[2]
        return f"{quote(name)} #{seq}"
    name = cell(record.get("program")).rpartition("/")[2]
    return "an unknown program" if seq is None else f"{name} #{seq}".lstrip()


def ending(end: Record) -> str:
    """What an `exit` or a `disconnect` record adds to the words of the record that it ends."""
    notes = [f"failed: {cell(end['failure'])}"] if end.get("failure") else []
    if end["event"] == "disconnect":
        notes.append(f"sent {size(end.get('sent'))}, received {size(end.get('received'))}")
    return ", ".join(notes)


def answerer(record: Record) -> str:
    """Who answered the question behind a verdict, and how."""
    answer = record.get("_answer", {})
    parts = (("by", answer.get("user")), ("via", answer.get("via")))
    words = " ".join(f"{word} {cell(value)}" for word, value in parts if value)
    if answer and record.get("approval") == "remembered":
        words += f" (answer #{cell(answer.get('seq'))} of {cell(answer.get('session'))[:8]})"
    return words


def origin(record: Record) -> str:
    if record.get("_written"):
        return "written by the sandbox"
    return "writable by the sandbox" if record.get("writable") and place(record) != "host" else ""


def _why(record: Record) -> str:
    notes = [origin(record)] if record["event"] == "exec" else []
    if any(notes) and record.get("sha256"):  # installed programs have theirs in the JSON
        notes.append(f"sha256 {cell(record['sha256'])[:12]}")
    if record["event"] == "connect" and record.get("opened"):
        notes.append("opened")
    if record["event"] == "request" and (names := credentials(record)):
        notes.append(f"with {names}")
    notes += cell(record.get("rule")), f"{cell(record.get('approval'))} {answerer(record)}".strip()
    if grant := record.get("grant"):
        notes.append(f"grant{_value(grant)}")
    if record.get("watch") is False:
        notes.append("unwatched")
    # The reason comes last, since it may quote the sandbox.
    return ": ".join(filter(None, [", ".join(filter(None, notes)), cell(record.get("reason"))]))


def details(record: Record) -> str:
    """The fields of an event that has no wording of its own."""
    fields = dict.fromkeys(_LEADING.get(record["event"], ())) | in_brief(record)
    words = [
        f"{printable(name)}={_value(value)}"
        for name, value in fields.items()
        if name not in ENVELOPE and value not in (None, "", [])
    ]
    if record["event"] == "start":
        words[:0] = cell(record.get("time"))[:10], f"session={cell(record.get('session'))}"
    return " ".join(words)


def _value(value: object) -> str:
    if isinstance(value, list):
        words = (_value(each) if isinstance(each, dict) else quote(str(each)) for each in value)
        return "[" + " ".join(words) + "]"
    if isinstance(value, dict):
        given = ((k, v) for k, v in value.items() if v)
        return "(" + " ".join(printable(k) + _amount(v) for k, v in given) + ")"
    return quote(value) if isinstance(value, str) else cell(value)


def _amount(value: object) -> str:
    if value is True:
        return ""
    return "=" + ",".join(quote(str(v)) for v in (value if isinstance(value, list) else [value]))
