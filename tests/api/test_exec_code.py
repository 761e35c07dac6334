"""`exec_code`: an agent's Python behind the gates, and its calls to the host's tools."""

import contextvars
import hashlib
import os
import sys
import threading
from contextlib import contextmanager
from textwrap import dedent

import anyio
import pytest

from execbroker import BrokerError, Verdict
from support import open_fds, records, script

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def gate():
    return "trace"


def touch_gets(verdict):
    return lambda request: verdict if request.path.endswith("/touch") else Verdict.run()


async def printed(server, source, **options):
    result = await server.exec_code(dedent(source), timeout=60, **options)
    assert (result.exit_code, result.stderr) == (0, b"")
    return result.stdout.decode().splitlines()


async def test_a_script_is_main_with_empty_stdin_and_leaves_no_file(make_server, workspace):
    (workspace / "mine.py").write_text("value = 'é'")
    source = """
        import mine, os, sys
        print(__name__, repr(sys.stdin.read()), mine.value, os.listdir(os.environ["TMPDIR"]))
    """
    assert await printed(make_server(), source) == ["__main__ '' é []"]
    assert os.listdir(workspace) == ["mine.py"]


async def test_a_large_script_runs(make_server):
    assert await printed(make_server(), f"print(len('{'x' * 3_000_000}'))") == ["3000000"]


@pytest.mark.parametrize("line", ["1 / 0", "def broken(:"])
async def test_a_traceback_shows_only_the_scripts_lines(make_server, line):
    result = await make_server().exec_code(f"x = 1\n\f\n{line}\n")
    assert result.exit_code == 1
    assert b'File "<script>", line 3' in result.stderr
    assert line.encode() in result.stderr
    assert result.stderr.count(b"File ") == 1


async def test_a_timeout_keeps_what_was_printed(make_server):
    result = await make_server().exec_code(
        "print('so far'); __import__('time').sleep(99)", timeout=2
    )
    assert (result.exit_code, result.timed_out, result.stdout) == (124, True, b"so far\n")


async def test_the_script_is_confined(make_server, outside):
    result = await make_server().exec_code(f"open('{outside}/marker', 'w')")
    assert b"Read-only" in result.stderr
    assert not (outside / "marker").exists()


@pytest.mark.parametrize(
    "call",
    ["subprocess.run(['touch', M])", "os.system('touch ' + M)", "os.execlp('touch', 'touch', M)"],
)
@pytest.mark.parametrize("yes", [True, False])
async def test_what_a_script_starts_is_judged_and_may_ask(make_server, outside, call, yes):
    asked = []
    server = make_server(
        touch_gets(Verdict.escalate(ask=True)), approver=lambda q: asked.append(q) or yes
    )
    await server.exec_code(f"import os, subprocess\nM = '{outside}/marker'\n{call}")
    assert [question.request.argv[0] for question in asked] == ["touch"]
    assert (outside / "marker").exists() == yes


async def test_the_interpreter_is_logged_and_not_judged(make_server, logs):
    assert await printed(make_server(lambda _: Verdict.deny()), "print(1)") == ["1"]
    digest = hashlib.sha256(b"print(1)").hexdigest()
    assert [record["sha256"] for record in records(logs, "script")] == [digest]
    assert [digest in record["reason"] for record in records(logs, "exec")] == [True]


async def test_the_workspace_cannot_supply_the_interpreter(make_server, workspace, monkeypatch):
    planted = script(workspace / "bin/python3", f": > {workspace}/marker")
    (workspace / "json.py").write_text("open('marker', 'w')")
    monkeypatch.setattr(sys, "executable", str(planted))
    monkeypatch.setenv("PATH", f"{planted.parent}:/usr/bin:/bin")
    server = make_server(lambda _: Verdict.deny("judged"))
    assert await printed(server, "print(1)") == ["1"]
    assert await printed(server, "print(1)", python="python3") == ["1"]
    assert b"judged" in (await server.exec_code("print(1)", python=planted)).stderr
    assert not (workspace / "marker").exists()


async def test_only_allowlisted_variables_arrive(make_server, monkeypatch):
    monkeypatch.setenv("COLOUR", "teal")
    source = "import os; print(os.getenv('COLOUR'), os.getenv('GIVEN'))"
    async with make_server(surface="cli").start_session() as session:
        assert await printed(session, source, env={"GIVEN": "yes"}) == ["None yes"]
        assert (await session.exec("echo $COLOUR")).stdout == b"teal\n"


async def test_a_child_sent_back_to_the_sandbox_gets_the_allowlist(make_server, monkeypatch):
    monkeypatch.setenv("COLOUR", "teal")
    server = make_server(lambda r: Verdict.escalate() if r.argv[0] == "nice" else Verdict.run())
    source = "import subprocess; subprocess.run(['nice', 'sh', '-c', 'echo [$COLOUR]'])"
    assert await printed(server, source) == ["[]"]


async def test_the_shell_gate_is_refused(make_server, workspace):
    with pytest.raises(BrokerError, match="needs the trace gate"):
        await make_server(gate="shell").exec_code("open('marker', 'w')")
    assert not (workspace / "marker").exists()


@pytest.mark.promise(
    "A script with no sandbox is asked about each time, before anything starts.",
    under="needs approval",
)
async def test_with_no_sandbox_every_run_is_asked_about_first(make_server, workspace, logs):
    source, asked = "open('marker', 'a').write('x')", []

    def approver(question):
        asked.append((question.source, len(records(logs, "sandbox"))))
        return "always"

    async with make_server(sandbox="none", approver=approver).start_session() as session:
        await session.exec_code(source)
        await session.exec_code(source)
    assert asked == [(source, 0), (source, 1)]
    assert (workspace / "marker").read_text() == "xx"


@pytest.mark.promise(
    "A script with no sandbox is asked about each time, before anything starts.",
    under="needs approval",
)
@pytest.mark.parametrize("approver", [None, lambda _: "deny", lambda _: 1 / 0])
async def test_with_no_sandbox_a_refusal_starts_nothing(make_server, workspace, logs, approver):
    result = await make_server(sandbox="none", approver=approver).exec_code("open('marker', 'w')")
    assert result.exit_code == 1
    assert b"the script was not run" in result.stderr
    assert not (workspace / "marker").exists()
    assert records(logs, "sandbox") == []
    assert [record["action"] for record in records(logs, "exec")] == ["deny"]


async def test_tools_keep_the_context_and_are_logged_by_name(make_server, logs):
    user = contextvars.ContextVar("user")

    async def later(value, *, times):
        return [user.get(), value * times]

    tools = {"now": lambda: user.get(), "later": later}
    source = "from execbroker_tools import *; print(now(), later('é', times=2))"
    async with make_server().start_session() as session:
        user.set("ada")
        assert await printed(session, source, tools=tools) == ["ada ['ada', 'éé']"]
    assert [record["name"] for record in records(logs, "tool")] == ["now", "later"]


async def test_threads_call_tools_at_the_same_time(make_server):
    barrier = threading.Barrier(4, timeout=30)

    def meet(text):
        barrier.wait()
        return text

    source = """
        from concurrent.futures import ThreadPoolExecutor
        from execbroker_tools import meet
        texts = [str(n) * 100_000 for n in range(24)]
        print(list(ThreadPoolExecutor(4).map(meet, texts)) == texts)
    """
    assert await printed(make_server(), source, tools={"meet": meet}) == ["True"]


async def test_a_failed_call_raises_in_the_script_and_the_next_works(make_server):
    tools = {"missing": lambda: {}["k"], "odd": object, "text": lambda n, *_: "x" * n}
    source = """
        from execbroker_tools import *
        try:
            missing()
        except KeyError as error:
            print(isinstance(error, ToolError), error)
        for call in odd, lambda: text(9 << 20), lambda: text(1, "x" * (9 << 20)):
            try:
                call()
            except ToolError as error:
                print(str(error).partition(":")[0])
        print(text(2))
    """
    assert await printed(make_server(), source, tools=tools) == [
        "True 'k'",
        "the result of odd is not JSON",
        "the result of text is over 8388608 bytes",
        "the call to text is over 8388608 bytes",
        "xx",
    ]


async def test_children_do_not_get_the_socket(make_server):
    source = """
        import os
        print(os.path.exists("/proc/self/fd/100"))
        os.system("test -e /proc/self/fd/100 || echo exec")
        if os.fork() == 0:
            os.path.exists("/proc/self/fd/100") or print("fork")
            os._exit(0)
        os.wait()
    """
    assert await printed(make_server(), source, tools={"t": int}) == ["True", "exec", "fork"]


@pytest.mark.parametrize("garbage", [r"b'\xff\n'", r"b'[1]\n'", "b'x' * (9 << 20)"])
async def test_garbage_closes_only_that_socket(make_server, logs, garbage):
    source = f"""
        import contextlib, os
        from execbroker_tools import *
        with contextlib.suppress(ConnectionError):
            os.write(100, {garbage})
        try:
            zero()
        except ToolError as error:
            print(error)
    """
    tools = {"zero": int}
    async with make_server().start_session() as session:
        assert "closed" in (await printed(session, source, tools=tools))[0]
        again = "from execbroker_tools import zero; print(zero())"
        assert await printed(session, again, tools=tools) == ["0"]
    assert len(records(logs, "fault")) == 1


async def test_a_call_ends_with_its_script(make_server):
    cancelled = anyio.Event()

    async def hang():
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    source = "import signal, execbroker_tools; signal.alarm(1); execbroker_tools.hang()"
    before = open_fds()
    async with make_server().start_session() as session:
        assert (await session.exec_code(source, tools={"hang": hang})).exit_code == 142
        with anyio.fail_after(20):
            await cancelled.wait()
    assert open_fds() <= before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": b"1"}, "must be text"),
        ({"tools": {"a-b": int}}, "name of a tool"),
        ({"tools": {"a": 1}}, "not callable"),
        ({"python": "no-such-python"}, "found no"),
    ],
)
async def test_bad_input_is_named(make_server, options, message):
    with pytest.raises(BrokerError, match=message):
        await make_server().exec_code(**{"source": "1"} | options)


def test_the_blocking_form_keeps_the_context(make_server):
    user = contextvars.ContextVar("user")
    user.set("ada")
    source = "from execbroker_tools import who; print(who())"
    assert make_server().exec_code_blocking(source, tools={"who": user.get}).stdout == b"ada\n"


def test_tools_get_the_thread_locals_that_the_host_carries(make_server):
    local = threading.local()

    def carry():
        user = local.user

        @contextmanager
        def carried():
            local.user = user
            yield
            del local.user

        return carried

    async def later():
        return local.user

    local.user = "ada"
    source = "from execbroker_tools import *; print(now(), later())"
    tools = {"now": lambda: local.user, "later": later}
    assert make_server(carry=carry).exec_code_blocking(source, tools=tools).stdout == b"ada ada\n"
