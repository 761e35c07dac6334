"""The rows. Each takes the bench and a number of rounds, and yields lines of the table."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import audit_scale
import peers
from harness import (
    EXECBROKER,
    Bench,
    Contender,
    InvalidRun,
    Line,
    Ratio,
    duration,
    processor_ratios,
    race,
    records,
    require_logged,
)

from execbroker import ExecRequest, Policy
from execbroker.base.locations import native

BASH_SOURCE = Path(__file__).resolve().parent.parent / "build/bash-source"
LOOP = "for ((i = 0; i < {}; i++)); do /bin/true; done"
EMPTY_LOOP = "import anyio\nasync def main(): pass\nanyio.run(main)"
MAX_MEGABYTES = 60
MAX_GROWTH = 1  # megabytes over the last nine tenths: about 30 bytes an exec


def compare(
    work: str,
    limit: float | None,
    rounds: int,
    ours: Contender,
    base: tuple[str, Contender],
    others: Mapping[str, Contender | str],
    *,
    aim: float | None = None,
    ahead_of: str | None = None,
    processor_limit: float | None = None,
    warm_up: bool = True,
) -> Line:
    """`limit` and `aim` are multiples of the base, and `processor_limit` of the peer `ahead_of`."""
    present = {name: other for name, other in others.items() if not isinstance(other, str)}
    contenders = {"base": base[1], "ours": ours, **present}
    if warm_up:
        race(contenders, 1)
    times = race(contenders, rounds)
    ratios = {name: Ratio.of(each, times["base"]) for name, each in times.items()}
    beside = [f"{base[0]} {duration(times['base'])}"]
    beside += [f"{name} {ratios.get(name, other)}" for name, other in others.items()]
    processor = processor_ratios(times, "base")
    targets = {} if limit is None else {f"{limit:.2f}x": ratios["ours"].median <= limit}
    if ahead_of in present:
        targets[f"ahead of {ahead_of}"] = Ratio.of(times["ours"], times[ahead_of]).median < 1
        if processor_limit is not None:
            used = times["ours"].processor_over(times[ahead_of])
            targets[f"{processor_limit:.2f}x its processor time"] = used <= processor_limit
            processor += f"; so {used:.2f}x {ahead_of}'s"
    return Line(
        work,
        f"{ratios['ours']}, {duration(times['ours'])}",
        " and ".join(targets) or "its peer is missing",
        bool(targets) and all(targets.values()),
        "; ".join(beside),
        "" if aim is None else f"{aim:.2f}x",
        processor,
    )


def _loop(
    bench: Bench, rounds: int, gate: str, action: str, limit: float | None, aim: float | None = None
) -> Line:
    count = bench.sized(2000)
    script, escalate = LOOP.format(count), action == "escalate"
    options: list[str | Path] = ["--gate", gate]
    if escalate:
        extra = bench.folder / "true.rules"
        extra.write_text('rule("true", action="escalate")\n')
        options += ["--rules", bench.starter, "--rules", bench.hosts, "--rules", extra]

    def ours() -> float:
        log = bench.new_log()
        seconds = bench.brokered(script, log, *options)
        require_logged(log, count, action=action)
        return seconds

    work = f"{count:,} x `/bin/true`, {gate} gate{', escalated' if escalate else ''}"
    row = partial(compare, work, limit, rounds, ours, ("plain bash", partial(bench.bash, script)))
    if gate == "trace" and not escalate:
        tracers = {"strace": peers.strace(bench, script), "sudo": peers.sudo(bench, script)}
        return row(tracers, aim=aim, ahead_of="strace", processor_limit=1.15)
    with peers.codex(bench, escalate=escalate) as codex:
        return row(
            {"Codex": partial(codex.bash, script) if codex else "not installed"},
            aim=aim,
            warm_up=False,
        )


def trace(bench: Bench, rounds: int) -> Iterator[Line]:
    yield _loop(bench, rounds, "trace", "run", None, 1.10)


def shell(bench: Bench, rounds: int) -> Iterator[Line]:
    yield _loop(bench, rounds, "shell", "run", 1.9)


def escalate(bench: Bench, rounds: int) -> Iterator[Line]:
    yield _loop(bench, rounds, "trace", "escalate", 3.5, 2.5)
    yield _loop(bench, rounds, "shell", "escalate", 4.5)


def build(bench: Bench, rounds: int) -> Iterator[Line]:
    if not (BASH_SOURCE / "configure").exists():
        raise InvalidRun(f"{BASH_SOURCE} is missing: remove build/bash and run `make bash`")
    clean, tree = bench.folder / "bash-source", bench.workspace / "bash"
    shutil.copytree(BASH_SOURCE, clean, symlinks=True)
    if (clean / "Makefile").exists():
        bench.run(["make", "-C", clean, "distclean"])
        for parser in BASH_SOURCE.glob("y.tab.[ch]"):  # or the build would need bison
            shutil.copy2(parser, clean)
    script = "cd bash; ./configure >configure.out 2>&1; make -j2 >make.out 2>&1"

    def afresh(contender: Contender) -> float:
        shutil.rmtree(tree, ignore_errors=True)
        shutil.copytree(clean, tree, symlinks=True)
        os.sync()
        return contender()

    def ours() -> float:
        log = bench.new_log()
        seconds = bench.brokered(script, log, "--gate", "trace")
        execs = (record["argv"] for record in records(log) if record["event"] == "exec")
        judged = sum("-c" in argv and any(word.endswith(".c") for word in argv) for argv in execs)
        if not 0 < (objects := len(list(tree.rglob("*.o")))) <= judged:
            raise InvalidRun(f"the log shows {judged} compilations for {objects} object files")
        files = (record for record in records(log) if record["event"] == "file")
        if (made := sum(record["path"].endswith(".o") for record in files)) < objects:
            raise InvalidRun(f"the log shows {made} changes to {objects} object files")
        require_logged(log, 1, "configure")
        return seconds

    strace = peers.strace(bench, script)  # It is a string if strace is not installed.
    yield compare(
        "bash's `configure && make -j2`, trace gate",
        1.10,
        rounds,
        partial(afresh, ours),
        ("plain bash", partial(afresh, partial(bench.bash, script))),
        {
            "undo off": partial(afresh, partial(bench.without_undo, script)),
            "strace": strace if isinstance(strace, str) else partial(afresh, strace),
        },
        aim=1.02,
        warm_up=False,
    )


def dropin(bench: Bench, rounds: int) -> Iterator[Line]:
    log = bench.new_log()
    env = bench.env | {"EXECBROKER_SOCKET": str(bench.folder / "socket")}
    client = [native("execbroker-bash"), "-c", "/bin/true"]
    bwrap = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev /bin/true"
    serve = [EXECBROKER, "serve", "--audit", str(log)]
    with peers.codex(bench) as codex, bench.start(serve, env=env, stderr=subprocess.PIPE) as server:
        try:
            assert server.stderr
            if "serving" not in (said := server.stderr.readline()):
                raise InvalidRun(said)
            line = compare(
                "One `true` through `execbroker-bash`",
                2.5,
                rounds,
                partial(bench.wall, client, env=env),
                ("bubblewrap alone", partial(bench.wall, bwrap.split())),
                {"Codex": partial(codex.wall, "/bin/true") if codex else "not installed"},
            )
        finally:
            server.terminate()
    require_logged(log, rounds + 1)
    yield line


def cold(bench: Bench, rounds: int) -> Iterator[Line]:
    def ours() -> float:
        log = bench.new_log()
        seconds = bench.wall([EXECBROKER, "run", "--audit", log, "--", "true"])
        require_logged(log, 1)
        return seconds

    ours()  # the first run ever makes the audit key, and the second notes that the rules are safe
    work, codex = "One cold `execbroker run -- true`", peers.codex_sandbox(bench)
    loop = "an empty anyio loop", partial(bench.wall, [sys.executable, "-c", EMPTY_LOOP])
    if isinstance(codex, str):
        yield compare(work, None, rounds, ours, loop, {"Codex": codex})
    else:
        base = "`codex sandbox -- true`", codex
        yield compare(work, 1, rounds, ours, base, dict([loop]), aim=0.6)


def rules(bench: Bench, rounds: int) -> Iterator[Line]:
    calls = bench.sized(5000)

    def contender(count: int, program: str) -> Contender:
        rule = 'rule("{}", ["task{}"], action="escalate")\n'
        policy = Policy.parse("".join(rule.format(program.format(n), n) for n in range(count)))
        name, task = program.format(count - 1), f"task{count - 1}"
        # No two alike, so that a cache of verdicts could not stand in for the search.
        requests = (
            ExecRequest(program=f"/usr/bin/{name}", argv=(name, task, str(n)), cwd="/")
            for n in range(sys.maxsize)
        )

        def judge() -> float:
            batch = [next(requests) for _ in range(calls)]
            start = time.perf_counter()
            actions = {policy(request).action for request in batch}
            seconds = time.perf_counter() - start
            if actions != {"escalate"}:
                raise InvalidRun(f"the last of {count} rules did not decide")
            return seconds / calls

        return judge

    for shape, program in (("1,000 programs", "tool{}"), ("one program", "tool")):
        work = f"A verdict among 1,000 rules for {shape}"
        base = "among 10", contender(10, program)
        line = compare(work, 1.5, rounds, contender(1000, program), base, {})
        yield replace(line, processor="")  # the work is in this process, which is not counted


def resident_megabytes(pid: int) -> float:
    found = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    if not found:
        raise InvalidRun("the broker has ended")
    return int(found[1]) * 1024 / 1e6


def memory(bench: Bench, rounds: int) -> Iterator[Line]:
    """One run, whatever `rounds` is. Each exec has a process and arguments of its own."""
    tenth, log = bench.sized(4000), bench.new_log()
    script = (
        f"set -e; for ((i = 0; i < 10; i++)); do seq -f $i.%.0f {tenth} |"
        f" xargs -n 1 -P {2 * (os.cpu_count() or 1)} /bin/true; echo; read; done"
    )
    sizes = []
    with bench.start([EXECBROKER, "run", "--gate=trace", "--audit", log, "-c", script]) as broker:
        assert broker.stdout
        for _ in broker.stdout:
            sizes.append(resident_megabytes(broker.pid))
            print(file=broker.stdin, flush=True)
    require_logged(log, 10 * tenth)
    log.unlink()
    growth = sizes[-1] - sizes[0]
    yield Line(
        f"The broker's memory after {10 * tenth:,} execs",
        f"{sizes[-1]:.1f} MB, {growth:+.1f} MB since exec {tenth:,}",
        f"{MAX_MEGABYTES} MB, and at most +{MAX_GROWTH} MB",
        max(sizes) <= MAX_MEGABYTES and growth <= MAX_GROWTH,
        "",
    )


def sessions(bench: Bench, rounds: int) -> Iterator[Line]:
    count = max(10, bench.sized(10_000))
    pairs = audit_scale.measure_list(count, rounds)
    few, many = ([pair[side].seconds for pair in pairs] for side in (0, 1))
    ratio = Ratio.of(many, few)
    yield Line(
        f"`audit list` of {count:,} sessions of 20 records, processor time",
        f"{ratio}, {duration(many)} in all, {max(cost.megabytes for _, cost in pairs):.0f} MB",
        f"{audit_scale.MAX_LIST_RATIO:.2f}x",
        ratio.median <= audit_scale.MAX_LIST_RATIO,
        f"{count // 10:,} sessions {duration(few)}",
    )


def audit(bench: Bench, rounds: int) -> Iterator[Line]:
    large = max(40, bench.sized(200_000))
    limits = f"{audit_scale.MAX_SLOWDOWN:.2f}x and {audit_scale.MAX_MEGABYTES} MB"
    for name, pairs in audit_scale.measure_all(large, rounds):
        quarters = [4 * small.seconds for small, _ in pairs]
        wholes = [whole.seconds for _, whole in pairs]
        ratio, peak = Ratio.of(wholes, quarters), max(whole.megabytes for _, whole in pairs)
        yield Line(
            f"`audit {name}` of {large:,} records, processor time per record",
            f"{ratio}, {duration(wholes)} in all, {peak:.0f} MB",
            limits,
            ratio.median <= audit_scale.MAX_SLOWDOWN and peak < audit_scale.MAX_MEGABYTES,
            f"a quarter as many {duration([small.seconds for small, _ in pairs])}",
        )
