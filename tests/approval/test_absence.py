"""What happens while nobody answers, on a clock that jumps, and the store of missed questions."""

import os
from functools import partial

import anyio
import pytest
import trio
from msgspec.structs import replace
from trio.testing import MockClock

from execbroker import ExecRequest, Question
from execbroker.approval import missed, notifier
from execbroker.approval.open_questions import OpenQuestions
from execbroker.approval.presence import Presence
from execbroker.approval.prompt import Prompt
from execbroker.cli.stdio.keys import Keys
from execbroker.sandbox.project import Project


def question(id):
    request = ExecRequest(program="/bin/x", argv=("x", id), cwd="/")
    fields = {"rule": None, "reason": "", "where": "sandbox", "workspace": "/w", "surface": "cli"}
    return Question(id=id, request=request, session="s", **fields)


def on_a_jumping_clock(main):
    async def run():
        async with anyio.create_task_group() as group:
            await main(group.start_soon)

    trio.run(run, clock=MockClock(autojump_threshold=0))


class Nobody:
    presence = Presence()

    async def __call__(self, question):
        await anyio.sleep_forever()


def waits(*tries):
    """Each try starts at one time, and gives up after another. Returns how and when each ended."""
    ended = []

    async def attempt(questions, at, patience):
        await anyio.sleep(at)
        with anyio.move_on_after(patience):
            outcome = await questions.put(question(str(at)), at, lambda f, *args: f(*args))
            ended.append((outcome.approval, anyio.current_time()))

    async def main(start):
        questions = OpenQuestions(Nobody(), 300, start, lambda _: 1, lambda *_: None)
        for each in tries:
            start(attempt, questions, *each)

    on_a_jumping_clock(main)
    return ended


def test_questions_in_a_queue_end_with_the_first():
    assert waits((0, 999), (200, 999), (400, 999)) == [*[("timeout", 300)] * 2, ("missed", 400)]


def test_waits_that_were_given_up_count_as_one_timeout():
    assert waits((0, 120), (130, 999)) == [("missed", 130)]
    assert waits((0, 25), (30, 25), (60, 25), (90, 999)) == [("missed", 90)]
    assert waits((0, 25), (1, 25), (2, 25), (90, 999)) == [("timeout", 390)]


@pytest.mark.parametrize(
    ("named", "desktop", "times"),
    [(None, "x", [0, 1, 2, 60]), ("own", "", [0, 1, 2, 60]), ("", "x", []), (None, "", [])],
)
def test_a_flood_of_questions_shares_its_notifications(monkeypatch, named, desktop, times):
    sent = []

    async def send(self, question, others):
        sent.append(anyio.current_time())

    async def main(start):
        desk = notifier.Notifier(named, tuple, start, print)
        for number in range(30):
            desk.opened(question(str(number)))
            await anyio.sleep(1)

    monkeypatch.setenv("WAYLAND_DISPLAY", desktop)
    monkeypatch.setattr(notifier.Notifier, "_send", send)
    on_a_jumping_clock(main)
    assert sent == times


REPLIES = b"\x1b[I\x1b[O\x1b[3;9R\x1b[?62;4c\x1b[?1u\x1b]11;rgb:0/0/0\x1b\\\x1bP>|xterm\x1b\\"
MOUSE = b"\x1b[<35;1;2M\x1b[M#ab"


@pytest.mark.parametrize("step", [1, 3, 999])
@pytest.mark.parametrize("key", [b"a", b"\r", b"\x1b[A", b"\x1bOA", b"\x1b[97;1u", b"\x1b]a\r"])
def test_a_terminals_own_input_is_no_key(key, step):
    keys, data = Keys(), REPLIES + MOUSE + b"\x1b]52;c;" + b"A" * 600 + b"\x07"
    for start in range(0, len(data), step):
        keys.follow(data[start : start + step])
    assert not keys.count
    keys.follow(key)
    assert keys.count


def item(id, workspace="/w", session="s"):
    asked = question(id)
    return missed.Missed(
        question=asked.to_json(),
        prompt=Prompt.of(asked),
        topic="",
        fingerprint=id,
        workspace=workspace,
        belongs_to=Project(workspace, None, "key"),
        sessions={session: 1},
        seq=1,
    )


def test_a_repeat_keeps_the_first_text_and_id():
    missed.keep(item("a"))
    missed.keep(replace(item("b", session="later"), fingerprint="a"))
    (kept,) = missed.missed("s")
    assert (kept.id, kept.aliases, kept.count, kept.session) == ("a", ("b",), 2, "later")
    assert kept.question["argv"] == ["x", "a"]


def test_the_store_is_bounded_and_expires(monkeypatch, home):
    monkeypatch.setattr(missed, "MOST_FILES", 4)
    missed.keep(item("early", "/other"))
    for each in map(partial(item, workspace="/flood"), "abcdefgh"):
        missed.keep(each)
    assert len(missed.missed()) == 4 and "early" in [each.id for each in missed.missed()]
    damaged, *others = (folder := home / ".local/state/execbroker/missed").iterdir()
    damaged.write_text("{")
    for path in others:
        os.utime(path, (0, 0))
    assert missed.missed() == []
    missed.keep(item("new"))
    assert len(list(folder.iterdir())) == 2
