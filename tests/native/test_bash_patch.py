"""The patched shell against a stub wrapper, and against the unpatched shell of the same source."""

import json
import shutil
import subprocess
import sys

import pytest

from support import ROOT, require, script

PATCHED = ROOT / "build" / "bash"
UNPATCHED = ROOT / "build" / "bash-source" / "unpatched" / "bash"

# Unlike a script, it sees its own argv[0]. It reports on one line what it was started with.
STUB = r"""
#include <stdio.h>
extern char **environ;
static void list(char **words) {
    for (printf("["); *words; words++) {
        printf("\"");
        for (unsigned char *c = (unsigned char *)*words; *c; c++) printf("\\u%04x", *c);
        printf(words[1] ? "\"," : "\"");
    }
    printf("]");
}
int main(int argc, char **argv) {
    printf("["); list(argv); printf(","); list(environ); printf("]\n");
    return argc < 3;
}
"""


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    require(PATCHED.exists() and UNPATCHED.exists(), "run `make bash`")
    path = tmp_path_factory.mktemp("stub") / "wrapper"
    subprocess.run(["cc", "-xc", "-", "-o", path], input=STUB.encode(), check=True)
    return path


@pytest.fixture
def bash(stub, workspace):
    def run(code, shell=PATCHED, **overlay):
        env = {"PATH": "/usr/bin:/bin", "EXEC_WRAPPER": str(stub), "ESCALATE_SOCKET": "101"}
        done = subprocess.run(
            ["bash", "-c", code],
            executable=shell,
            cwd=workspace,
            env={name: value for name, value in (env | overlay).items() if value is not None},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.fixture
def marker(workspace):
    """A file that appears if `./mark` is ever really executed."""
    script(workspace / "mark", f": >{workspace}/marker")
    return workspace / "marker"


def reported(result):
    """The argv and environment with which the stub was started, once."""
    status, out, err = result
    assert (status, err) == (0, "")
    return json.loads(out)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 7, 40])
@pytest.mark.parametrize("form", ["/bin/true {}; :", "exec /bin/true {}"])
def test_the_wrapper_gets_the_socket_the_path_and_every_argument(bash, form, count):
    words = [str(number) for number in range(count)]
    argv, _ = reported(bash(form.format(" ".join(words))))
    assert argv == ["ESCALATE_SOCKET=101", "/bin/true", "/bin/true", *words]


def test_argv0_and_odd_arguments_arrive_intact(bash):
    argv, _ = reported(bash(r"exec -a foo /bin/true '' $'\xff\n' 'a b'"))
    assert argv[1:] == ["/bin/true", "foo", "", "\xff\n", "a b"]


@pytest.mark.parametrize("code", ["X=$'\\xfe' {}; :", "exec -c {}", "unset EXEC_WRAPPER; {}"])
def test_the_environment_is_what_plain_bash_gives(bash, stub, code):
    code = code.format(f"{stub} a b")
    assert reported(bash(code))[1] == reported(bash(code, UNPATCHED))[1]


def test_a_missing_socket_variable_is_passed_as_empty(bash):
    assert reported(bash("/bin/true", ESCALATE_SOCKET=None))[0][0] == "ESCALATE_SOCKET="


@pytest.mark.parametrize(
    "code",
    [
        "./mark",
        "exec ./mark",
        "exec -c ./mark",
        "command ./mark",
        "./mark & wait",
        ": | ./mark",
        'echo "$(./mark)"',
        "read -r line < <(./mark); echo -E $line",
        "trap ./mark EXIT",
        "hash -p ./mark other; other",
        "unset EXEC_WRAPPER ESCALATE_SOCKET; ./mark",
        "EXEC_WRAPPER= ESCALATE_SOCKET=7 ./mark",
        "export EXEC_WRAPPER=./mark; ./mark",
        "./bare",
        "unset EXEC_WRAPPER ESCALATE_SOCKET; ./bare",
        "EXEC_WRAPPER=./mark ESCALATE_SOCKET=7 ./bare",
        "exec -c ./bare",
        "exec -c ./calls-bare",
    ],
)
def test_no_way_of_starting_a_program_avoids_the_wrapper(bash, workspace, marker, code):
    script(workspace / "bare", "./mark", shebang=None)
    script(workspace / "calls-bare", "./bare", shebang=None)
    argv, _ = reported(bash(code))
    assert argv[0] == "ESCALATE_SOCKET=101"
    assert argv[1].endswith("/mark")
    assert not marker.exists()


@pytest.mark.parametrize("value", [None, ""])
def test_with_no_wrapper_at_start_up_it_is_plain_bash(bash, stub, marker, value):
    assert bash(f"export EXEC_WRAPPER={stub}; ./mark", EXEC_WRAPPER=value) == (0, "", "")
    assert marker.exists()


def test_a_relative_wrapper_is_fixed_at_start_up(bash, stub, workspace, marker):
    shutil.copy(stub, workspace / "wrapper")
    script(workspace / "sub" / "wrapper", f": >{marker}")
    assert reported(bash("cd sub; /bin/true", EXEC_WRAPPER="wrapper"))[0][1] == "/bin/true"
    assert not marker.exists()


@pytest.mark.parametrize("code", ["./mark", "./mark; exit", "exec ./mark"])
@pytest.mark.parametrize("wrapper", ["{}/missing", "missing", "{}", "{}/no-bit", "{}/bare"])
def test_a_wrapper_that_cannot_start_denies(bash, workspace, marker, wrapper, code):
    script(workspace / "no-bit", "./mark").chmod(0o644)
    script(workspace / "bare", f": >{marker}", shebang=None)
    status, out, err = bash(code, EXEC_WRAPPER=wrapper.format(workspace))
    assert (status, out) == (1, "")
    assert err.startswith("Execution denied: cannot start EXEC_WRAPPER ")
    assert not marker.exists()


def chain(folder, length, last):
    """`length` scripts, each the interpreter of the one before; returns the first."""
    for number in range(length):
        script(folder / f"chain{number}", "", f"#!{last}")
        last = f"./chain{number}"
    return last


CONTENTS = {
    "empty": "",
    "no #! line": 'echo "$0" "$@"; exit 7',
    "no #! line, NUL further on": "echo ran; exit\n\0\0",
    "#! and no name": "#!  \necho ran",
    "missing interpreter": "#!/missing -x\n",
    "missing interpreter after blanks": "#! \t/missing\n",
    "missing interpreter, no newline": "#!/missing",
    "interpreter is not sought on PATH": "#!sh\n",
    "CRLF": "#!/bin/sh\r\necho ran\r\n",
    "interpreter is a folder": "#!./folder\n",
    "interpreter lacks the execute bit": "#!./no-bit\n",
    "interpreter has no #! line": "#!./bare\necho outer",
    "interpreter has a missing interpreter": "#!./broken\n",
    "its own interpreter": "#!./case\n",
    "interpreter's name is cut short": "#!" + "/" * 300 + "bin/sh\necho ran",
}
PATHS = ["./missing", "./folder", "./no-bit", "./no-bit/x", "/dev/null", "./loop", "./dangling"]
FORMS = ["{} a; echo $?", "exec {} a", "shopt -s execfail; exec {} a; echo $?"]


@pytest.fixture
def oddities(workspace):
    (workspace / "folder").mkdir()
    script(workspace / "no-bit", "echo ran").chmod(0o644)
    script(workspace / "bare", "echo inner", shebang=None)
    script(workspace / "broken", "", "#!/missing")
    (workspace / "loop").symlink_to("loop")
    (workspace / "dangling").symlink_to("missing")


@pytest.mark.parametrize("path", [*PATHS, pytest.param("./" + "x" * 300, id="long")])
def test_a_path_that_cannot_run_gets_the_message_and_status_of_plain_bash(bash, oddities, path):
    for form in FORMS:
        plain = bash(form.format(path), UNPATCHED)
        assert plain[2]
        assert bash(form.format(path)) == plain


@pytest.mark.parametrize("case", CONTENTS)
def test_a_file_that_the_kernel_refuses_is_handled_as_by_plain_bash(
    bash, workspace, oddities, case
):
    (workspace / "case").write_bytes(CONTENTS[case].encode())
    (workspace / "case").chmod(0o755)
    for form in FORMS:
        assert bash(form.format("./case")) == bash(form.format("./case"), UNPATCHED)


@pytest.mark.parametrize("length", range(1, 8))
def test_nested_interpreters_reach_the_wrapper_just_when_the_kernel_takes_them(
    bash, workspace, length
):
    first = chain(workspace, length, "/bin/true")
    plain = bash(first, UNPATCHED)
    if plain[0] == 0:
        assert reported(bash(first))[0][1] == first
    else:
        assert bash(first) == plain


def test_arguments_that_are_too_long_get_the_message_of_plain_bash(bash):
    code = 'printf -v long %7000000s; /bin/true "$long"'
    assert bash(code) == bash(code, UNPATCHED)
    assert bash(code)[0] == 126


def test_a_binary_of_unknown_format_goes_to_the_wrapper(bash, workspace):
    script(workspace / "foreign", "MZ\0\0", shebang=None)
    assert reported(bash("./foreign"))[0][1] == "./foreign"


def test_a_program_that_cannot_be_read_goes_to_the_wrapper(bash, workspace):
    shutil.copy("/bin/true", workspace / "secret")
    (workspace / "secret").chmod(0o111)
    assert reported(bash("./secret"))[0][1] == "./secret"


def test_proc_self_exe_still_means_the_shell(bash):
    assert reported(bash("/proc/self/exe"))[0][1] == str(PATCHED.resolve())


def test_a_file_that_changes_under_the_shell_is_never_executed_directly(bash, workspace, marker):
    script(workspace / "bare", "echo bare", shebang=None)
    swap = """import os
while True:
    for target in ("mark", "bare", "missing"):
        os.symlink(target, "next")
        os.rename("next", "racer")"""
    # Run as shell text, which losing the race may cause, this program leaves no marker.
    script(workspace / "mark", "", f"#!{script(workspace / 'interpreter', f': >{marker}')}")
    with subprocess.Popen([sys.executable, "-c", swap], cwd=workspace) as swapper:
        try:
            _, out, _ = bash("until [ -L racer ]; do :; done; for i in {1..300}; do ./racer; done")
        finally:
            swapper.kill()
    assert out
    assert not marker.exists()
