import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from execbroker import Grant
from execbroker.approval.store import Remembered, Store, StoreError
from execbroker.secrets.masking import mask_arguments
from support import ROOT, execbroker

V1 = (ROOT / "tests/fixtures/released/f1210e2/approvals.json").read_text()


def entry(*args, **fields):
    usual = {"rule": None, "program": "/usr/bin/git", "workspace": "/srv/app", "where": "host"}
    return Remembered(args=args, **usual | fields)


def holding(text):
    store = Store("/srv/app")
    store.path.parent.mkdir(parents=True)
    store.path.write_text(text)
    return store


def test_version_1_still_opens():
    store = holding(V1)
    store.path.rename(store.path.with_name("dae668e4084f07b6cb946fb2809f0f82.json"))
    first, second = store.entries()
    assert first.grant == Grant(write=["~/.npm"], network=True)
    assert first.matches(["push", os.fsdecode(b"caf\xe9"), "more"])
    assert second.covers(entry("--token=hunter22"))


def test_entries_come_back_whole_and_only_in_their_workspace():
    given = entry("\udcff\n", "é", grant=Grant(write=["/\udcfe"]), children=("ssh",))
    Store("/srv/app").add(given)
    Store("/srv/app").add(replace(given, id="again"))
    assert Store("/srv/app").entries() == [given]
    assert Store("/srv/app").path.stat().st_mode & 0o777 == 0o600
    assert Store("/srv/other").entries() == []


def test_an_entry_covers_only_its_own_terms():
    wide = entry("push", prefix=True)
    assert wide.covers(entry("push", "origin"))
    assert not entry("push").covers(entry("push", "origin"))
    assert not entry("push").covers(wide)
    for other in (entry("pull"), entry(), entry("push", grant=Grant()), entry("push", watch=False)):
        assert not wide.covers(other)


def test_a_secret_is_matched_and_not_stored():
    store = Store("/srv/app", mask_arguments)
    store.add(entry("--token=hunter22"))
    assert "hunter22" not in store.path.read_text()
    (kept,) = store.entries()
    assert kept.covers(entry("--token=hunter22"))
    assert not kept.covers(entry("--token=hunter23"))
    assert not kept.covers(entry("--token=***"))


def test_concurrent_writers_lose_nothing():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: Store("/srv/app").add(entry(str(n))), range(24)))
    assert sorted(int(each.args[0]) for each in Store("/srv/app").entries()) == list(range(24))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        V1[:200],
        V1.replace('"version": 1', '"version": 3'),
        V1.replace('"prefix": false', '"prefix": "no"'),
        V1.replace('"grant": null,', ""),
    ],
    ids=["empty", "list", "cut", "newer", "type", "key"],
)
def test_a_damaged_file_is_reported_and_kept(text):
    store = holding(text)
    for action in (store.entries, lambda: store.add(entry("x")), lambda: store.revoke("0a1b2c3d")):
        with pytest.raises(StoreError, match=store.path.name):
            action()
    assert store.path.read_text() == text


def test_the_command_line_lists_and_revokes(workspace):
    store = Store(workspace)
    for word in ("\x1b[2J", "b", "c"):
        store.add(entry(word, id=word[-1], grant=Grant(network=True)))
    assert b"J  /usr/bin/git $'\\e[2J'" in execbroker("approvals", "list", cwd=workspace).stdout
    assert execbroker("approvals", "revoke", "b", cwd=workspace).returncode == 0
    assert execbroker("approvals", "revoke", "b", cwd=workspace).returncode == 125
    listed = json.loads(execbroker("approvals", "list", "--json", cwd=workspace).stdout)
    assert [each["id"] for each in listed["remembered"]] == ["J", "c"]
    assert execbroker("approvals", "revoke", "--all", cwd=workspace).returncode == 0
    assert store.entries() == []
