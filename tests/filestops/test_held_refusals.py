"""Which of the lines that wait for a command's failure are shown."""

from execbroker import ExecRequest
from execbroker.keeper.refusals import Refusals


def request(program):
    return ExecRequest(program=f"/usr/bin/{program}", argv=(program,), cwd="/")


def test_a_cause_replaces_its_programs_other_lines_however_they_are_worded():
    refusals, sudo = Refusals(), request("sudo")
    refusals.hold("the sandbox hides /etc/sudoers", sudo)
    refusals.hold("sudo may be the name of a file", request("cat"))
    refusals.hold_alone("sudo is setuid", sudo)
    assert refusals.explain() == ["sudo may be the name of a file", "sudo is setuid"]
