"""What an escalated command gets of its caller's variables, and what the caller is told."""

from execbroker.sandbox import environment


def test_the_prompts_that_a_script_shell_unsets_are_not_reported_as_lost():
    began = {"PS1": "$ ", "PS2": "> ", "A": "1", "B": "2", "C": "3"}
    assert environment.lost({"A": "1", "B": "2", "C": "changed"}, began, began) == ["C"]


def test_only_plain_locales_and_allowed_variables_arrive():
    caller = {"LANG": "C", "LC_ALL": "/x", "LC_TIME": "/y", "A": "1", "B": "2", "EXEC_WRAPPER": "w"}
    given = environment.from_caller(caller, ("LC_TIME", "A", "MISSING", "EXEC_WRAPPER"))
    assert given == {"LANG": "C", "LC_TIME": "/y", "A": "1"}
