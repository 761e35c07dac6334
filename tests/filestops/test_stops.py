"""What listeners hear from the keeper's stops at file changes."""

import subprocess

import pytest

from execbroker.filestops.stops import FileStops
from execbroker.wire.protocol import Watch

pytestmark = pytest.mark.anyio


class Ear:
    reported = ()

    def __init__(self):
        self.changes = []

    def hear(self, change, tree):
        self.changes.append(change)

    def heard(self, folder):
        return [
            f"{c.ruling.request.argv[0]} {c.action.name} {c.path} {c.other}".strip().replace(
                f"{folder}/", ""
            )
            for c in self.changes
        ]


@pytest.fixture
def ear(monkeypatch):
    ear, begin = Ear(), FileStops.__init__

    def listening(self, context, decide, past, listeners, wanted):
        more = [(Watch.REPORTED, folder) for folder in ear.reported]
        begin(self, context, decide, past, [*listeners, ear.hear], [*wanted, *more])

    monkeypatch.setattr(FileStops, "__init__", listening)
    return ear


async def test_each_change_is_heard_with_its_exec(make_server, workspace, ear):
    ear.reported = (str(workspace),)
    text = """mkdir d; mkdir -p d; cd d; echo >a; cat a >/dev/null; echo >/tmp/x; ln a b; ln -s b c
        echo >>c; chmod 600 c; mv a ../e; mkfifo p; rm -f b c p missing; cd ..; rmdir d"""
    assert (await make_server().exec(text)).exit_code == 0
    assert ear.heard(workspace) == [
        "mkdir MKDIR d",
        "bash WRITE d/a",
        "ln LINK d/b d/a",
        "ln SYMLINK d/c b",
        "bash WRITE d/b",
        "chmod CHMOD d/b",
        "mv RENAME d/a e",
        "mkfifo MKNOD d/p",
        *(f"rm UNLINK d/{name}" for name in "bcp"),
        "rmdir RMDIR d",
    ]
    assert not any(change.refused for change in ear.changes)


async def test_only_refusals_are_heard_unless_asked_for(make_server, outside, ear):
    await make_server().exec(f"echo >a; touch {outside}/b")
    assert ear.heard(outside) == ["touch WRITE b"]
    assert ear.changes[0].refused


RAW = r"""
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <string.h>
#include <unistd.h>
int main(void) {
    unsigned long long how[3] = {O_WRONLY | O_CREAT, 0600, 0}, parameters[32] = {0};
    if (syscall(437, AT_FDCWD, "by-openat2", how, sizeof how) < 0 && errno == ENOSYS)
        creat("by-openat2", 0600); /* as programs fall back */
#ifdef __x86_64__
    char *low = mmap(0, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
    int creat = 8;
    if (fork() == 0) { /* a kernel with no 32-bit calls kills it */
        __asm__ volatile("int $0x80" : "+a"(creat) : "b"(strcpy(low, "by-i386")), "c"(0600));
        _exit(0);
    }
    wait(0);
#endif
    return syscall(425, 1, parameters) == -1 && errno == ENOSYS ? 0 : 1;
}
"""


async def test_rare_calls_are_heard_and_io_uring_is_refused(make_server, workspace, outside, ear):
    ear.reported = (str(workspace),)
    build = ["cc", "-w", "-include", "sys/wait.h", "-xc", "-", "-o", outside / "raw"]
    subprocess.run(build, input=RAW.encode(), check=True)
    assert (await make_server().exec(str(outside / "raw"))).exit_code == 0
    made = {str(path) for path in workspace.iterdir()}
    assert str(workspace / "by-openat2") in made
    assert {change.path for change in ear.changes} == made
