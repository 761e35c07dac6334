"""Where an argument takes a list, a lone string is one item and not a list of characters."""

from functools import partial

import pytest

from execbroker import Command, EscalateServer, ExecRequest, Grant, Question, Verdict

request = partial(ExecRequest, program="/bin/x", argv=("x",), cwd="/")
question = partial(
    Question,
    id="",
    request=request(),
    rule=None,
    reason="",
    where="host",
    workspace="/",
    session="",
    surface="cli",
)
verdict = partial(Verdict, action="escalate")
command = partial(Command, program="/bin/x", cwd="/", env={})

FIELDS = [
    (Verdict.escalate, ["env", "children"]),
    (verdict, ["env", "children"]),
    (Grant, ["write", "read", "sockets", "secrets"]),
    (request, ["argv", "shebang"]),
    (command, ["argv"]),
    (question, ["env", "children", "choices", "prefix"]),
]


@pytest.mark.parametrize(("make", "name"), [(m, name) for m, names in FIELDS for name in names])
def test_a_string_is_one_item(make, name):
    for given in ("git-*", ["git-*"], iter(["git-*"])):
        assert getattr(make(**{name: given}), name) == ("git-*",)


@pytest.mark.parametrize(("children", "stays"), [("git-*", False), ("tou*", True)])
def test_one_pattern_lets_only_its_own_children_stay(workspace, outside, children, stays):
    def policy(request):
        return Verdict.escalate(children=children) if request.argv[0] == "env" else Verdict.run()

    server = EscalateServer(policy, workspace=workspace, gate="trace")
    server.exec_blocking(f"env touch ran {outside}/marker")
    assert (workspace / "ran").exists()
    assert (outside / "marker").exists() == stays
