"""What an approver is asked, in words and as JSON, and what it answers. This does no I/O."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict

from msgspec import structs

from .base.agent_scripts import unwrapped
from .base.hostnames import join_port
from .base.text import command_line, printable, quote
from .model import Connection, ExecRequest, Grant, Surface, Where, freeze_lists, json_value
from .secrets.masking import mask_arguments, mask_prose, mask_text
from .traffic import HostRequest, Push, repository_name
from .traffic_text import (
    headline,
    lfs_upload_to,
    masked_request,
    only_advances_branches,
    push_effects,
    push_json,
    push_of,
    ref_lines,
    shortened,
)

Choice = Literal["once", "session", "always", "deny"]
Via = Literal["terminal", "inbox", "program", "application"]


@dataclass(frozen=True, slots=True)
class Http:
    """The request that a question is about. Over SSH, `method` is git's service."""

    method: str
    url: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """A request for approval of one exec, or of its `connection`, `http`, `push` or `files`.

    Its strings come from the sandbox, so show `str(question)`, or escape them yourself.
    """

    id: str
    request: ExecRequest
    """The real program, its arguments and directory. `request.parent` leads up the chain."""
    rule: str | None
    reason: str
    where: Where
    """Where it would run."""
    grant: Grant | None = None
    env: tuple[str, ...] = ()
    """The caller's variables that it would get."""
    lost_env: tuple[str, ...] = ()
    """The variables that the caller has set, changed or unset, and that it would run without."""
    children: tuple[str, ...] | None = None
    watch: bool = True
    choices: tuple[Choice, ...] = ("once", "deny")
    """The answers on offer. A `session` or `always` that is not among them counts as `once`."""
    prefix: tuple[str, ...] | None = None
    """The leading arguments, without `argv[0]`, that an answer with `prefix=True` would cover."""
    source: str | None = None
    """The whole script, if this is about `exec_code` with no sandbox."""
    workspace: str
    writable: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """The folders that the session's sandboxes can write. Run no program from them."""
    session: str
    surface: Surface
    connection: Connection | None = None
    """The host and port, if this is about a connection. `request` is then the program that
    connects, which runs already. If that is not known, its `program` and `argv` are empty."""
    traffic: HostRequest | None = None
    """All that is known of the request or push, if this is about one. `request` is then empty and
    `where` is "host", so that an approver which knows only execs finds nothing to allow."""
    credentials: tuple[str, ...] = ()
    """The names of the credentials that a yes to `traffic` lets its command spend."""
    rules: str | None = None
    """A unified diff, if this is about reloading rules files. `request` is then empty."""
    files: tuple[str, ...] = ()
    """The protected files, if this is about a change to them. `request` is then their writer."""
    diff: str = ""
    """That change in full, with no character escaped."""
    folder: str | None = None
    """The new folder that `git worktree add` needs, if this is about that. `grant` names it too,
    but a yes opens it to all commands for the rest of the session."""
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Those that the application gave the session."""

    def __post_init__(self) -> None:
        freeze_lists(self, "env", "lost_env", "children", "choices", "prefix")
        freeze_lists(self, "files", "credentials")

    @property
    def push(self) -> Push | None:
        """The repository and the refs, if this is about a push."""
        return push_of(self.traffic) if self.traffic else None

    @property
    def http(self) -> Http | None:
        """The method and the URL, if this is about a request that is no push."""
        if self.traffic is None or self.push:
            return None
        return Http(self.traffic.method, self.traffic.url)

    @property
    def sender(self) -> ExecRequest | None:
        """The program that sends the request or the push, if that is known."""
        return self.traffic.connection.request if self.traffic else None

    def __str__(self) -> str:
        """All that a person needs to answer, with control characters escaped and secrets masked."""
        return as_text(masked(self))

    def to_json(self) -> dict[str, Any]:
        """The question for `json.dumps`, with secrets masked. Only its `text` is escaped."""
        request = (shown := masked(self)).request
        return {
            "id": self.id,
            **subject_json(shown),
            **(_sender_json(shown) if self.traffic else {}),
            **({"files": list(self.files), "diff": shown.diff} if self.files else {}),
            **({"folder": self.folder} if self.folder else {}),
            "program": request.program,
            "path": request.path,
            "argv": list(request.argv),
            "interpreter": request.interpreter,
            "cwd": request.cwd,
            "chain": _chain_json(request),
            "rule": self.rule,
            "reason": shown.reason,
            "where": self.where,
            "grant": self.grant and self.grant.to_json(),
            "env": list(self.env),
            **({"lost_env": list(self.lost_env)} if self.lost_env else {}),
            "children": json_value(self.children),
            "watch": self.watch,
            "choices": list(self.choices),
            "prefix": json_value(shown.prefix),
            "source": shown.source,
            **({} if self.rules is None else {"rules": shown.rules}),
            "workspace": self.workspace,
            "session": self.session,
            **({"labels": dict(self.labels)} if self.labels else {}),
            "surface": self.surface,
            "text": as_text(shown),
        }


def _chain_json(request: ExecRequest) -> list[dict[str, Any]]:
    return [{"program": up.program, "argv": list(up.argv)} for up in _chain(request)]


def _sender_json(question: Question) -> dict[str, Any]:
    if (sender := question.sender) is None:
        return {"sender": None}
    own = {"program": sender.program, "argv": list(sender.argv), "cwd": sender.cwd}
    return {"sender": own | {"chain": _chain_json(sender)}}


def _masked_exec(given: ExecRequest) -> ExecRequest:
    request = None
    for each in reversed([given, *_chain(given)]):
        argv, shebang = (tuple(mask_arguments(words)[0]) for words in (each.argv, each.shebang))
        request = replace(each, argv=argv, shebang=shebang, parent=request)
    assert request is not None
    return request


def masked(question: Question) -> Question:
    """The question with its secrets masked, as it may leave the user's own terminal."""
    request, traffic = _masked_exec(question.request), question.traffic
    if traffic is not None:
        sender = question.sender and _masked_exec(question.sender)
        connection = replace(traffic.connection, request=sender)
        traffic = structs.replace(masked_request(traffic), connection=connection)
    return replace(
        question,
        request=request,
        traffic=traffic,
        reason=mask_prose(question.reason, (question.sender or question.request).argv),
        prefix=question.prefix and tuple(mask_arguments((request.path, *question.prefix))[0][1:]),
        source=question.source and mask_text(question.source),
        rules=question.rules and mask_text(question.rules),
        diff=mask_text(question.diff),
    )


def as_text(question: Question) -> str:
    """As `str(question)`, but with nothing masked."""
    lines = [f"{label + ':' if label else '':12}{text}" for label, text in _rows(question)]
    if question.source is not None:
        # The margin keeps a line of the script from passing for a line of the question.
        lines += ["Script:", *(f"  | {printable(line)}" for line in question.source.split("\n"))]
    if question.rules is not None:
        lines += [f"  | {printable(line)}" for line in question.rules.split("\n")]
    if question.files:
        lines += ["Difference:", *(f"  | {printable(line)}" for line in question.diff.split("\n"))]
    return "\n".join(lines)


@dataclass(frozen=True, slots=True)
class Answer:
    """An approver's reply in full."""

    choice: Choice
    note: str = ""
    """It is logged. With a `deny`, the agent sees it too."""
    prefix: bool = False
    """Remember the question's `prefix` rather than the exact command."""
    _via: Via = field(default="application", repr=False, compare=False, kw_only=True)


def came_by(via: Via, answer: Answer) -> Answer:
    """The answer, marked with the way by which one of execbroker's own approvers got it."""
    return replace(answer, _via=via)


def way_of(answer: Answer) -> Via:
    return answer._via  # noqa: SLF001


class AnswerRecord(TypedDict):
    """Where an answer is in the audit log, and who gave it. This outlasts that log."""

    session: str
    seq: int
    user: str
    via: Via


Reply = Answer | Choice | bool
"""True is `once`, and False is `deny`."""

Approver = Callable[[Question], Reply | Awaitable[Reply]]


def is_person(approver: object) -> bool:
    return getattr(approver, "decided_by", None) == "person"


_ANCESTORS = 8
_TOPIC_WIDTH = 60
_ANCESTOR_WIDTH = 200
_URL_WIDTH = 2000


def _chain(request: ExecRequest) -> Iterator[ExecRequest]:
    while request.parent is not None:
        yield (request := request.parent)


def _unwrapped(request: ExecRequest) -> tuple[tuple[str, ...], str] | None:
    found = unwrapped((request.path, *request.argv[1:]))
    return found and ((request.program, *found[0][1:]), found[1])


def _rows(question: Question) -> Iterator[tuple[str, str]]:
    if question.labels:
        yield "Labels", command_line([f"{name}={text}" for name, text in question.labels.items()])
    if question.rules is not None:
        yield "Reload", "rules files have changed, as shown below"
        yield "Warning", printable(question.reason)
        return
    if connection := question.connection:
        yield "Connect to", printable(join_port(connection.host, connection.port))
    for index, path in enumerate(question.files):
        yield "" if index else "Change", quote(path)
    if question.folder:
        yield "New folder", quote(question.folder)
    if traffic := question.traffic:
        yield from _leaving(traffic, question.credentials)
        connection = traffic.connection
    if connection and connection.request is None:
        yield "Command", "not known, since the connection was not traced"
    else:
        yield from _program(question.sender or question.request)
    if question.rule:
        yield "Rule", printable(str(question.rule))
    if question.reason:
        yield "Reason", printable(question.reason)
    if not (connection or question.files or question.folder):
        yield from _powers(question)
    yield from _traffic_scopes(question, traffic) if traffic else _scopes(question)
    if "always" in question.choices:
        yield "", f"always: in every session of {quote(question.workspace)} and its other worktrees"


def _program(request: ExecRequest) -> Iterator[tuple[str, str]]:
    """The rows that say what the program is, and which commands led to it."""
    # What is being approved is never shortened. The real file stands in for `argv[0]`, which the
    # caller can fake.
    yield "Command", command_line((request.program, *request.argv[1:]))
    if found := _unwrapped(request):
        yield "In short", command_line(found[0])
    if request.path != request.program:
        yield "Called as", quote(request.path)
    if request.argv and request.argv[0].rpartition("/")[2] != request.path.rpartition("/")[2]:
        yield "argv[0]", quote(request.argv[0])
    if request.interpreter:
        yield "Run by", command_line((request.interpreter, *request.shebang[1:]))
    yield "Directory", quote(request.cwd)
    chain = list(_chain(request))
    for index, ancestor in enumerate(chain[:_ANCESTORS]):
        argv = (ancestor.program, *ancestor.argv[1:])
        argv, left_out = _unwrapped(ancestor) or (argv, "")
        yield "" if index else "Started by", shortened(command_line(argv), _ANCESTOR_WIDTH)
        if left_out:
            yield "", f"  {left_out}"
    if len(chain) > _ANCESTORS:
        yield "", f"and {len(chain) - _ANCESTORS} more"


def _powers(question: Question) -> Iterator[tuple[str, str]]:
    """The rows that say what access a yes gives."""
    if question.where == "host":
        yield "Runs", "on the machine, with no sandbox: all your files, variables and network"
    elif question.where == "sandbox":
        yield "Runs", "in the sandbox, with nothing more granted"
    else:
        yield "Runs", "in a sandbox that is wider by only this:"
    if grant := question.grant:
        for name in ("write", "read", "sockets", "secrets", "hosts"):
            if items := getattr(grant, name):
                yield "", f"{name}: {command_line(items)}"
        if grant.network:
            yield "", "network: the machine's, local services included"
    if question.env:
        yield "Variables", f"from the caller: {command_line(question.env)}"
    if question.lost_env:
        names = shortened(command_line(question.lost_env), _ANCESTOR_WIDTH)
        yield "Warning", f"it runs without the caller's changes to {names}"
    if not question.watch:
        yield "Children", "not seen, judged or logged"
    elif question.children is not None and question.where != "sandbox":
        yield "Children", f"may stay there: {command_line(question.children) or 'none'}"
    if question.where != "sandbox" and question.source is None and question.request.writable:
        yield "Warning", "the sandbox can write this program, so it may do anything"


def _scopes(question: Question) -> Iterator[tuple[str, str]]:
    """The rows that say what a yes would cover, now and if it is remembered."""
    wider = " or ".join(choice for choice in question.choices if choice in ("session", "always"))
    if question.connection:
        yield "Covers", "once: every connection to this host and port that is waiting now"
        if wider:
            yield "", f"{wider}: this host and port, for any program under the same rule"
    elif question.files:
        yield "Covers", "this one change; it cannot be remembered"
    elif question.folder:
        yield "Covers", "once: this session's commands may write this folder, and not its parent"
        if wider:
            yield "", f"{wider}: the same whenever git makes a new worktree at this path"
    elif not wider:
        yield "Covers", "this one run; it cannot be remembered"
    else:
        yield "Covers", f"{wider}: this exact command, from any directory, with the same grant"
        if question.prefix is not None:
            start = command_line((question.request.program, *question.prefix))
            yield "", f"as a prefix: {start} with any further arguments, if the same rule asks"


def _leaving(traffic: HostRequest, credentials: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """The rows that say what would leave, and with which login."""
    if push := push_of(traffic):
        yield "Push", headline(traffic)
        for index, line in enumerate(ref_lines(push)):
            yield "" if index else "Refs", line
        yield "Over", printable(shortened(traffic.url, _URL_WIDTH))
    elif traffic.scheme == "ssh":
        yield "Request", headline(traffic, _URL_WIDTH)
        yield "Over", printable(shortened(traffic.url, _URL_WIDTH))
    else:
        yield "Request", headline(traffic, _URL_WIDTH).removeprefix("send ")
        if traffic.reads:
            yield "", "a read"
        elif traffic.method == "GET":
            yield "", "a write, though it is a GET: it can send data, as a WebSocket does"
        else:
            yield "", "a write: it sends data, or changes something there"
    spent = ", ".join(traffic.credentials) or "your SSH key" * (traffic.scheme == "ssh")
    if others := ", ".join(name for name in credentials if name not in traffic.credentials):
        spent = f"{spent or 'none yet'}; a yes also lets it use {others}"
    yield "Login", printable(spent or "none of yours")


def _traffic_scopes(question: Question, traffic: HostRequest) -> Iterator[tuple[str, str]]:
    """As `_scopes`, for a request or a push."""
    whose = "by this command" if question.sender else "on this connection"
    if push := question.push:
        # A long list of refs may have scrolled away by now.
        if not only_advances_branches(push):
            yield "Warning", f"this would {push_effects(push)}"
        once, later = "exactly these changes", "any push to these branches there, forced or not"
    elif traffic.scheme == "ssh":
        once = later = f"every read of {repository_name(traffic.connection.host, traffic.path)}"
    elif traffic.reads:
        once = later = (
            f"every read of {join_port(traffic.connection.host, traffic.connection.port)}"
        )
    else:
        once, later = "this method and path", "this method and path, with any body"
        if repository := lfs_upload_to(traffic):
            once = f"every upload of a Git LFS file to {repository}"
        if question.credentials and not traffic.credentials:
            later += " but no login"
    yield "Covers", printable(f"once: {once}, {whose}")
    if wider := " or ".join(each for each in question.choices if each in ("session", "always")):
        yield "", printable(f"{wider}: {later}, for any program under the same rule")
    else:
        yield "", "it cannot be remembered"


def subject(question: Question) -> str:
    """What a prompt's title asks the person to allow."""
    if question.rules is not None:
        return "these rules load"
    if question.files:
        return "these protected files change"
    if question.folder:
        return "this folder be opened"
    if question.traffic:
        return "this push go ahead" if question.push else "this request be sent"
    return "this connect" if question.connection else "this run"


def topic(question: Question) -> str:
    """What it is about, in a few words for a notice."""
    if question.rules is not None:
        return "the changed rules"
    if connection := question.connection:
        return printable(f"the connection to {join_port(connection.host, connection.port)}")
    if question.traffic:
        shown = masked_request(structs.replace(question.traffic, query=""))
        return f"the request to {headline(shown)}"
    if question.folder:
        return f"the new worktree {quote(question.folder)}"
    if question.files:
        first, more = question.files[0].removeprefix(f"{question.workspace}/"), question.files[1:]
        return f"the change to {quote(first)}" + (f" and {len(more)} more" if more else "")
    # `status` offers the answer beside these words, so `git push` must not read as `git`.
    words = os.path.basename(question.request.path), *mask_arguments(question.request.argv)[0][1:]
    return f"the run of {shortened(command_line(words), _TOPIC_WIDTH)}"


def subject_json(question: Question) -> dict[str, Any]:
    """The keys that say what a question is about, unless that is an exec. Mask it first."""
    credentials = {"credentials": list(question.credentials)}
    if push := question.push:
        return {"push": push_json(push), **credentials}
    if http := question.http:
        return {"http": {"method": http.method, "url": http.url}, **credentials}
    if (connection := question.connection) is None:
        return {}
    return {"connection": {"host": connection.host, "port": connection.port}}
