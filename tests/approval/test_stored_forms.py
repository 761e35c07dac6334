"""A field that is added later changes no key and no stored file until it is set."""

import json
from dataclasses import dataclass, replace

import msgspec
import pytest

from execbroker import ExecRequest, Grant, Policy, Question
from execbroker.approval import store
from execbroker.policy.execs.rules import Draft, Rule
from execbroker.policy.rule_key import rule_key


@dataclass(frozen=True, kw_only=True)
class LaterGrant(Grant):
    later: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class LaterRemembered(store.Remembered):
    later: str | None = None


class LaterRule(Rule, frozen=True, kw_only=True, eq=False):
    later: int = 0
    later_table: dict = msgspec.field(default_factory=dict)


TERMS = {"rule": None, "program": "/bin/x", "args": (), "workspace": "/srv/app", "where": "grant"}


def key(kind=Rule, **terms):
    rule = kind(programs=("x",), source="a.rules:1", action="escalate", ask=True, **terms)
    question = Question(
        id="",
        request=ExecRequest(program="/bin/x", argv=("x",), cwd="/"),
        rule=rule.source,
        reason="",
        where="grant",
        workspace="/srv/app",
        session="",
        surface="cli",
    )
    return rule_key(Policy._of(Draft(rules=[rule])), question)


def test_a_later_field_of_a_rule_counts_only_when_set():
    assert key(LaterRule) == key()
    assert len({key(), key(LaterRule, later=1), key(LaterRule, later_table={"a": 1})}) == 3


def test_a_later_field_of_a_grant_counts_only_when_set():
    plain, wider = Grant(write="/a"), LaterGrant(write="/a", later=("b",))
    assert LaterGrant(write="/a").to_json() == plain.to_json()
    assert wider.to_json() == plain.to_json() | {"later": ["b"]}
    assert key(grant=LaterGrant(write="/a")) == key(grant=plain) != key(grant=wider)


def test_a_later_field_of_an_entry_is_stored_only_when_set(monkeypatch):
    approvals = store.Store("/srv/app")
    approvals.add(store.Remembered(**TERMS))
    monkeypatch.setattr(store, "Remembered", LaterRemembered)
    plain = LaterRemembered(**TERMS)
    assert approvals.entries() == [plain]
    approvals.add(other := replace(plain, later="set"))
    assert approvals.entries() == [plain, other]
    first, second = json.loads(approvals.path.read_text())["approvals"]
    assert "later" not in first and second["later"] == "set"


def test_a_grant_with_an_unknown_key_approves_nothing():
    approvals = store.Store("/srv/app")
    approvals.add(store.Remembered(**TERMS, grant=LaterGrant(later=("b",))))
    with pytest.raises(store.StoreError, match=r"grant\.later"):
        approvals.entries()
