"""However a command is started, each refusal is one line with the program, the cause and a fix."""

import anyio
import pytest

from execbroker import EscalateServer, Policy
from support import execbroker, script
from support.network import isolated

# For each kind: a command, and what its line must hold.
REFUSALS = {
    "write": ("touch ~/data/a", ["touch may not write", "/data/a", 'write = ["~/data"]']),
    "read": ("cat ~/.aws/key", ["cat may not read", "/.aws/key", 'read=["~/.aws/key"]']),
    "connect": ("curl -sS a.example", ["curl may not connect", 'host("a.example")']),
    "protected": (
        "cp /etc/passwd .envrc",
        ["cp could not change", ".envrc", "a person's approval"],
    ),
}


def by_run(command, rules, workspace, *options):
    arguments = ("--surface=cron", f"--rules={rules}", *options, "-c", command)
    return execbroker("run", *arguments, cwd=workspace).stderr.decode()


def by_landlock(command, rules, workspace):
    return by_run(command, rules, workspace, "--sandbox=landlock")


def by_shell_gate(command, rules, workspace):
    return by_run(command, rules, workspace, "--gate=shell")


def by_serve(command, rules, workspace):
    agent = ("--", "sh", "-c", 'exec "$SHELL" -c "$1"', "agent", command)
    done = execbroker("serve", "--surface=cron", f"--rules={rules}", *agent, cwd=workspace)
    return done.stderr.decode()


def by_exec(command, rules, workspace):
    result = EscalateServer(Policy.load(rules), workspace=workspace).exec_blocking(command)
    return f"{result.stderr.decode()}\n{result.hint or ''}"


def by_spawn(command, rules, workspace):
    said = []
    server = EscalateServer(Policy.load(rules), workspace=workspace, on_notice=said.append)

    async def spawn():
        async with server.start_session() as session:
            await (await session.spawn(command)).wait()

    anyio.run(spawn)
    return "\n".join(said)


# Where the keeper does not see the call, the line says less. The manual lists these.
UNSEEN = {
    (by_landlock, "connect"): ["under Landlock the sandbox has no network", "network=True"],
    (by_shell_gate, "write"): ["to let commands write in", "/data: --write /"],
    (by_shell_gate, "connect"): ["a program may not connect", 'host("a.example")'],
}
# The shell gate sees no read, and refuses no new file.
CASES = [
    (start, kind)
    for start in (by_run, by_serve, by_exec, by_spawn, by_landlock, by_shell_gate)
    for kind in REFUSALS
    if start is not by_shell_gate or (start, kind) in UNSEEN
]


@pytest.mark.parametrize(("start", "kind"), CASES)
@isolated
def test_a_refusal_is_one_line(start, kind, workspace, outside, home):
    (home / "data").mkdir()
    script(home / ".aws/key", "dummy", shebang=None)
    command, wanted = REFUSALS[kind]
    wanted = UNSEEN.get((start, kind), wanted)
    said = start(command, script(outside / "rules", "", shebang=None), workspace)
    lines = [line for line in said.splitlines() if all(text in line for text in wanted)]
    assert len(lines) == 1, said
