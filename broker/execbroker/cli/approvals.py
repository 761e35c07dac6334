"""`execbroker approvals`: the open and the missed questions, and the answers of "always"."""

from __future__ import annotations

import argparse
import json
import signal
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import get_args

import anyio
from msgspec.structs import replace

from ..approval import inbox, late_answers
from ..approval.missed import Missed, last_change, missed
from ..approval.own_terminal import has_terminal
from ..approval.prompt import LATER, Prompt, ask
from ..approval.store import Remembered, Store
from ..base.hostnames import join_port
from ..base.tasks import race
from ..base.text import command_line, printable, quote, say
from ..errors import BrokerError
from ..question import Answer, Choice
from ..sandbox import find_workspace
from .options import path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(
        metavar="ACTION", help="with none, show each question as it comes"
    )
    add = partial(actions.add_parser, allow_abbrev=False)

    listing = add("list", help="open and missed questions, and this project's approvals")
    listing.add_argument("--json", action="store_true", help="as one JSON object")
    listing.set_defaults(main=_list)

    answer = add("answer", help="answer an open or a missed question")
    answer.add_argument("id", metavar="ID")
    answer.add_argument("choice", choices=get_args(Choice))
    answer.add_argument("--prefix", action="store_true", help="cover the prefix that it shows")
    answer.add_argument("--note", default="", help="for the log and, with deny, for the agent")
    answer.set_defaults(main=_answer)

    revoke = add("revoke", help="forget a remembered approval")
    which = revoke.add_mutually_exclusive_group(required=True)
    which.add_argument("id", nargs="?", metavar="ID")
    which.add_argument("--all", action="store_true", help="all of this project's")
    revoke.set_defaults(main=_revoke)

    for action in (listing, revoke):
        action.add_argument("--workspace", type=path, metavar="DIR", help="default: this repo")


def _traffic(entry: Remembered) -> str:
    server = f"{entry.scheme}://{join_port(entry.host or '', entry.port)}"
    if entry.traffic == "push":
        return f"push {', '.join(entry.branches)} to {entry.path} over {server}"
    if entry.traffic == "write":
        return f"send {entry.method} {server}{entry.path}"
    return f"read {entry.path} over {server}" if entry.path else f"read from {server}"


def _describe(entry: Remembered) -> str:
    command = command_line([entry.program, *entry.args]) + " ..." * entry.prefix
    file = (entry.rule or "").rpartition("#")[0]  # the rest is a hash, which tells a person nothing
    facts = [entry.where, f"asked by {file or 'the policy'}", entry.time]
    if entry.traffic is not None:
        command, facts = _traffic(entry), facts[1:]
        if entry.credentials:
            facts.insert(0, f"with {', '.join(entry.credentials)}")
    elif entry.host is not None:
        command, facts = f"connect to {join_port(entry.host, entry.port)}", facts[1:]
    for name, value in entry.grant.to_json().items() if entry.grant else ():
        if value:
            facts.insert(-2, name if value is True else f"{name} {command_line(value)}")
    if given := entry.answer:
        record = f"record {given['seq']} of session {given['session']}"
        facts.append(f"by {given['user']} via {given['via']}, {record}")
    return printable(f"{entry.id}  {command}  ({'; '.join(facts)})")


def _missed_text(item: Missed) -> str:
    when = datetime.fromisoformat(item.time).astimezone().strftime("%Y-%m-%d %H:%M")
    times = f"at {when}" if item.count == 1 else f"{item.count} times, last at {when}"
    place = quote(item.project)
    if item.workspace != item.project:
        place += f", in {quote(item.workspace)}"
    rows = {"Missed:": times, "Project:": place, "Session:": ", ".join([*item.sessions][-3:])}
    return "\n".join([*(f"{label:12}{text}" for label, text in rows.items()), item.prompt.text])


def _missed_prompt(item: Missed) -> Prompt:
    choices = late_answers.choices_now(item)
    late = f"{'Late:':12}nothing waits any more, so `once` covers the next try within a day"
    if choices != item.prompt.choices:
        late += f"\n{'':12}its session has ended, so `session` is not offered"
    return replace(
        item.prompt, text=f"{_missed_text(item)}\n{late}", choices=choices, can_wait=True
    )


def _print(prompt: Prompt) -> None:
    lines = [*prompt.text.split("\n"), f"answers: {', '.join(prompt.choices)}"]
    print(printable(prompt.id), *(f"    {printable(line)}" for line in lines), sep="\n")


def _list(args: argparse.Namespace) -> int:
    questions, unanswered = inbox.waiting(), missed()
    root, entries, problem = None, [], None
    try:
        store = Store(find_workspace(args.workspace).root)
        root = store.project.root
        entries = store.entries()
    except BrokerError as error:
        if root or args.workspace:  # questions are listed from anywhere, the home folder too
            problem = error
    if args.json:
        listed = {
            "questions": [each.question for each in questions],
            "missed": [each.to_json() for each in unanswered],
            "remembered": [entry.to_json() | {"answer": entry.answer} for entry in entries],
        }
        print(json.dumps(listed))
    else:
        print("Open questions:" if questions else "No open questions.")
        for each in questions:
            _print(each.prompt)
        if unanswered:
            print("Missed questions, for `execbroker approvals answer ID ANSWER`:")
        for item in unanswered:
            _print(_missed_prompt(item))
        if root is None:
            print("For remembered approvals, name a folder with --workspace.")
        elif entries:
            print(f"Remembered for {quote(root)}:", *map(_describe, entries), sep="\n")
        elif problem is None:
            print(f"Nothing is remembered for {quote(root)}.")
    if problem is not None:
        raise problem
    return 0


def _answer(args: argparse.Namespace) -> int:
    answer = Answer(args.choice, args.note, args.prefix)
    if found := [each for each in inbox.waiting() if each.id == args.id]:
        found[0].answer(answer)
    elif late := [each for each in missed() if args.id in (each.id, *each.aliases)]:
        say(late_answers.give(late[0], answer))
    else:
        raise BrokerError(
            f"no open or missed question is {quote(args.id)}: give a whole id from"
            " `execbroker approvals list`"
        )
    return 0


def _revoke(args: argparse.Namespace) -> int:
    root = find_workspace(args.workspace).root
    store = Store(root)
    if args.all:
        for entry in store.entries():
            store.revoke(entry.id)
    elif not store.revoke(args.id):
        raise BrokerError(f"no approval {quote(args.id)} is remembered for {quote(root)}")
    return 0


def main(_args: argparse.Namespace) -> int:
    """With no action, show each question as it comes."""
    if not has_terminal():
        raise BrokerError("there is no terminal: use `approvals list` and `approvals answer`")
    anyio.run(race, _answer_all, _until_signal)
    return 0


async def _until_signal() -> None:
    """Rather than die of it, with the terminal in a question's modes."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        await anext(signals)


async def _answer_all() -> None:
    """Open questions come first, since they have a timeout."""
    put_off: set[str] = set()
    goes_on, is_idle = True, False
    while goes_on:
        if questions := inbox.waiting():
            goes_on, is_idle = await _offer_open(questions[0]), False
        elif unanswered := [each for each in missed() if each.id not in put_off]:
            goes_on, is_idle = await _offer_missed(unanswered[0], put_off), False
        else:
            if not is_idle:
                say("waiting for questions; Ctrl-C ends")
            is_idle, changed = True, last_change()
            while not inbox.waiting() and changed == last_change():
                await anyio.sleep(inbox.POLL)


async def _offer_open(question: inbox.Waiting) -> bool:
    """Returns False after Ctrl-C, which is a no."""
    asking = partial(ask, question.prompt, is_answered=lambda: question.is_answered)
    answer = await race(asking, partial(_until, lambda: not question.is_open()))
    if question.is_open():
        try:
            question.answer(answer or Answer("deny"))
        except BrokerError as error:
            say(str(error))
        return answer is not None
    if answer is not None:
        say("that came too late: the question is no longer open")
    return True


async def _offer_missed(item: Missed, put_off: set[str]) -> bool:
    """Returns False after Ctrl-C, which leaves the question as it is."""
    answer = await ask(_missed_prompt(item))
    if answer is None:
        return False
    put_off.add(item.id)
    try:
        if answer is not LATER:
            say(late_answers.give(item, answer))
    except BrokerError as error:
        say(str(error))
    return True


async def _until(condition: Callable[[], bool]) -> Answer | None:
    while not condition():
        await anyio.sleep(inbox.POLL)
    return None
