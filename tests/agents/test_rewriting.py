"""Changing keys in a settings file's text, and merging two changes of one file."""

import json
import stat

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from execbroker.agents import documents
from execbroker.agents.merging import merged_file, values_of
from execbroker.agents.rewriting import rewritten
from execbroker.base.content import Content
from execbroker.filestops.edits import Edit

TOML = """# top
model = "a#b"  # why
tui.theme = "x"
inline = { a = 1 }
text = '''
[not.a.table]
'''

[servers.old]  # going
command = "old"
[servers.old.env]
A = "1"

# about hooks
[[hooks.Stop]]
command = "one"

[servers.kept]
command = "kept"
"""
NAMES = st.sampled_from(["a", "b", "/c.d"])
LEAVES = st.sampled_from([1, True, "#", "}", 'x"\n', [], [1, 2], [{"a": 1}]])
TABLES = st.dictionaries(
    NAMES, st.recursive(LEAVES, lambda inner: st.dictionaries(NAMES, inner, min_size=1))
)


def test_toml_keeps_its_comments_and_layout():
    values = {
        ("model",): '"c"',
        ("tui", "vim"): "true",
        ("inline", "b"): "2",
        ("servers", "old", "command"): "",
        ("servers", "old", "env", "A"): "",
        ("projects", "/my.app", "trust"): '"yes"',
    }
    expected = (
        TOML.replace('"a#b"', '"c"')
        .replace('"x"\n', '"x"\ntui.vim = true\n')
        .replace("a = 1", "a = 1, b = 2")
        .replace(TOML[TOML.index("[servers.old]") : TOML.index("\n# about")], "")
    ) + '\n[projects."/my.app"]\ntrust = "yes"\n'
    assert rewritten(".toml", TOML.encode(), values).decode() == expected


def test_json_keeps_its_comments():
    text = b'{ // mine\n  "a": {"b": 1, /* two */ "c": 2},\n}'
    assert rewritten(".json", text, {("a", "b"): "3"}) == text.replace(b"1", b"3")


@pytest.mark.parametrize("syntax", [".toml", ".jsonc"])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(before=TABLES, after=TABLES)
def test_any_document_can_become_any_other(syntax, before, after):
    text = (
        f"# mine\n{tomli_w.dumps(before)}"
        if syntax == ".toml"
        else f"// mine\n{json.dumps(before)}"
    )
    old, new = values_of(before), values_of(after)
    changed = {key: new.get(key, "") for key in old | new if old.get(key) != new.get(key)}
    result = rewritten(syntax, text.encode(), changed)
    assert values_of(documents.parse(syntax, result)) == new
    assert b" mine\n" in result


@pytest.mark.parametrize(
    ("before", "agents", "users", "merged"),
    [
        (b"a", b"a\nb", b"a\nc", b"a\nc\nb"),
        (b"a\nb\n", b"x\nb\n", b"a\ny\n", b"x\ny\n"),
        (b"a\nb\n", b"x\nb\n", b"y\nb\n", None),
        (b"a\nb\nc\n", b"c\n", b"a\nnew\nb\nc\n", None),
    ],
)
def test_two_changes_of_a_text_merge_unless_they_overlap(before, agents, users, merged):
    old, new, now = (Content(stat.S_IFREG, 0o644, data) for data in (before, agents, users))
    result = merged_file(Edit("notes.md", old, new), now)
    assert (result and result.data) == merged
