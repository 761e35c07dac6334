"""The other tools that do such work. Each gives a contender, or says why it cannot run here."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import Bench, Contender, InvalidRun, clocked, read_clock

CODEX = "codex-shell-tool-mcp"  # the program of the npm package @openai/codex-shell-tool-mcp


def strace(bench: Bench, script: str) -> Contender | str:
    if not shutil.which("strace"):
        return "not installed"
    argv = ["strace", "-f", "--seccomp-bpf", "-e", "trace=execve", "-o", "/dev/null"]
    return lambda: bench.bash(script, *argv)


def sudo(bench: Bench, script: str) -> Contender | str:
    """Only where the sudoers file has `Defaults intercept` already, and wants no password."""
    if not shutil.which("sudo"):
        return "not installed"
    try:
        listing = bench.run(["sudo", "-n", "-l"])
    except InvalidRun:
        return "not configured"
    if not re.search(r"(?<![!\w])intercept\b", listing):
        return "not configured"
    return lambda: bench.bash(script, "sudo", "-n", "--")


def sandbox_runtime(
    bench: Bench, script: str, host: str, *, opened: bool = False
) -> Contender | str:
    """`srt`, of the npm package @anthropic-ai/sandbox-runtime, with `host` allowed.

    `script` times itself. If the host is `opened`, srt ends TLS as execbroker does.
    """
    if missing := [name for name in ("srt", "socat", "rg") if not shutil.which(name)]:
        return f"not measured, for lack of {' and '.join(missing)}"
    settings, file = bench.folder / "srt.json", bench.workspace / "srt.sh"
    network: dict[str, object] = {"allowedDomains": [host], "deniedDomains": []}
    network |= {"tlsTerminate": {}} if opened else {}
    filesystem = {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
    settings.write_text(json.dumps({"network": network, "filesystem": filesystem}))
    # Its proxy's port opens a moment after the command starts.
    file.write_text(f"sleep 0.2; {script}\n")
    return lambda: read_clock(bench.run(["srt", "--settings", settings, "bash", file]))


def codex_sandbox(bench: Bench) -> Contender | str:
    """`codex`, of the npm package @openai/codex, as npm installs it."""
    if not shutil.which("codex"):
        return "not installed"
    argv = ["codex", "sandbox", "--", "true"]
    try:
        bench.run(argv)
    except InvalidRun:
        return "does not run here"
    return lambda: bench.wall(argv)


class Codex:
    """A client of Codex's shell server, which speaks MCP: a JSON message to a line."""

    def __init__(self, server: subprocess.Popen[str], workspace: Path, sandbox: Path) -> None:
        assert server.stdin
        assert server.stdout
        self._to, self._from, self._workspace, self._id = server.stdin, server.stdout, workspace, 0
        client = {"name": "bench", "version": "0"}
        self._call("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self._send(method="notifications/initialized")
        self._call(
            "codex/sandbox-state/update",
            sandboxPolicy={"type": "read-only"},
            codexLinuxSandboxExe=str(sandbox),
            sandboxCwd=str(workspace),
        )

    def _send(self, **message: object) -> None:
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self._to, flush=True)

    def _call(self, method: str, **params: object) -> Any:
        self._id += 1
        self._send(id=self._id, method=method, params=params)
        for reply in map(json.loads, self._from):
            if reply.get("id") == self._id:
                if "result" not in reply:
                    raise InvalidRun(f"{CODEX} answered {reply}")
                return reply["result"]
        raise InvalidRun(f"{CODEX} ended without an answer")

    def shell(self, script: str) -> str:
        arguments = {"command": script, "workdir": str(self._workspace), "login": False}
        reply = self._call("tools/call", name="shell", arguments=arguments | {"timeout_ms": 600000})
        result = json.loads(reply["content"][0]["text"])
        if result["exit_code"]:
            raise InvalidRun(f"a command failed under {CODEX}: {result}")
        return str(result["output"])

    def bash(self, script: str) -> float:
        return read_clock(self.shell(clocked(script)))

    def wall(self, script: str) -> float:
        start = time.perf_counter()
        self.shell(script)
        return time.perf_counter() - start


@contextmanager
def codex(bench: Bench, *, escalate: bool = False) -> Iterator[Codex | None]:
    """It borrows its sandbox from the native program of the npm package @openai/codex."""
    launcher = shutil.which("codex")
    pattern = f"vendor/{os.uname().machine}-*-linux-*/codex/codex"
    native = launcher and next(Path(launcher).resolve().parent.parent.glob(pattern), None)
    if not (native and shutil.which(CODEX)):
        yield None
        return
    home = Path(tempfile.mkdtemp(dir=bench.folder))
    sandbox = home / "codex-linux-sandbox"  # it goes by the name that it is called by
    sandbox.symlink_to(native)
    if escalate:
        (home / "rules").mkdir()
        names = [
            folder + name for folder in ("", "/bin/", "/usr/bin/") for name in ("true", "touch")
        ]
        rule = f'prefix_rule(pattern=[{json.dumps(names)}], decision="allow")\n'
        (home / "rules/default.rules").write_text(rule)
    env = bench.env | {"CODEX_HOME": str(home)}
    with bench.start([CODEX], env=env, stderr=subprocess.DEVNULL) as server:
        client = Codex(server, bench.workspace, sandbox)
        # It keeps no log. Its sandbox is read-only, so a marker shows where commands run.
        client.shell(f"/bin/touch {home}/marker || :")
        if (home / "marker").exists() != escalate:
            raise InvalidRun(f"{CODEX} does not {'escalate' if escalate else 'confine'} commands")
        yield client
