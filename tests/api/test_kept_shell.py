"""With `keep_shell`, a series of scripts behaves like one shell."""

import subprocess

import pytest

STEPS = [
    "mkdir -p 'a b/c'; cd 'a b'; export ONE=$'x\\ny\\'\\xff'; two=2; list=(1 '2 3'); unset HOME",
    "declare -A map=([k]=v); readonly fixed=1; greet() { echo hi $1; }; export -f greet; cd c",
    'pwd; printenv ONE two; echo "$two ${list[1]} ${map[k]} ${HOME-unset} $fixed $#"; greet you',
    "cd -; bash -c 'greet child'; unset two; IFS=:; declare -n ref=list; declare -i n=1",
    'echo "${two-gone} ${list[*]} ${ref[0]} ${BASH_ENV-none}"; n+=1; echo $n',
]


@pytest.fixture
def session(make_server):
    with make_server().start_blocking_session(keep_shell=True) as session:
        yield session


def test_it_prints_what_one_bash_prints(session, workspace):
    results = [session.exec(step) for step in STEPS]
    plain = subprocess.run(["bash", "-c", "\n".join(STEPS)], cwd=workspace, capture_output=True)
    assert b"".join(result.stdout for result in results) == plain.stdout
    assert b"".join(result.stderr for result in results) == plain.stderr == b""
    assert not list(session.tmpdir.glob(".shell-*"))


def test_an_exit_keeps_the_state_and_its_status(session):
    result = session.exec("set -eux; kept=1; exit 7")
    assert (result.exit_code, result.stderr) == (7, b"+ kept=1\n+ exit 7\n")
    assert session.exec("false; echo $kept").output == b"1\n"


def test_a_calls_own_env_and_cwd_are_for_that_call(session, workspace, home):
    assert session.exec("echo $HOME", env={"HOME": "/x"}, cwd="/usr").stdout == b"/x\n"
    assert session.exec("echo $HOME $PWD; A=kept; cd /etc").stdout.decode().split() == [
        str(home),
        str(workspace),
    ]
    once = session.exec("echo $A $B $PWD", env={"A": "a", "B": "b"}, cwd="/usr")
    assert once.stdout == b"a b /usr\n"
    assert session.exec("echo $A ${B-no} $PWD").stdout == b"kept no /etc\n"


def test_state_that_is_lost_is_reported(session):
    session.exec("A=1")
    assert b"not kept" in session.exec("A=2; exec true").stderr
    assert session.exec("echo $A").output == b"1\n"


def test_nothing_runs_once_the_directory_is_gone(session, workspace):
    session.exec("A=1; mkdir gone; cd gone; rmdir ../gone")
    result = session.exec(": >marker")
    assert result.exit_code == 126 and b"cannot enter" in result.stderr
    assert not (workspace / "marker").exists()
    assert session.exec("echo $A $PWD").stdout.decode() == f"1 {workspace}\n"
