"""Comparing a suite's results in plain bash with those under execbroker, test by test."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

RERUNS = 3
_MISSING = "missing", ""


class Comparison(NamedTuple):
    faults: list
    summary: str


def on_both(function, *arguments):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(function, *arguments))


def compare(project, sides):
    """`sides` are the plain one and the brokered one.

    A test can fail by chance on a busy machine. So one that is not as expected runs again on each
    side where it has not passed. A pass in plain bash is final, so that such a failure cannot hide
    a difference. A test that expects a timeout can also pass by chance, so one that passes only
    under execbroker runs again there too.
    """
    plain, brokered = results = on_both(lambda side: side.test(project.command), sides)
    doubtful = first = sorted(
        name for name in {*plain, *brokered, *project.known} if _fault(name, project, *results)
    )

    def rerun(side, found, names):
        if names:
            again = side.test(project.command, names)
            found.update({name: again[name] for name in names if name in again})

    def not_passed(found):
        return [name for name in doubtful if found.get(name, _MISSING)[0] != "passed"]

    for _ in range(RERUNS):
        on_both(rerun, sides, results, [not_passed(plain), not_passed(brokered)])
        doubtful = [name for name in doubtful if _fault(name, project, *results)]
    rerun(sides[1], brokered, sorted({*not_passed(plain)} - {*not_passed(brokered)}))
    doubtful = [name for name in doubtful if _fault(name, project, *results)]
    faults = [f"{name}: {_fault(name, project, *results)}" for name in doubtful]
    passed = sum(outcome == "passed" for outcome, _ in plain.values())
    if passed < project.minimum:
        faults.append(f"only {passed} tests pass in plain bash, and {project.minimum} must")
    summary = f"{project.pin}: {len(plain)} tests, {passed} pass in plain bash, "
    summary += f"{len(project.known)} are known to differ"
    summary += "".join(f"\nneeded a rerun: {name}" for name in first if name not in doubtful)
    return Comparison(faults, summary)


def _fault(name, project, plain, brokered):
    (expected, plain_words), (outcome, words) = (s.get(name, _MISSING) for s in (plain, brokered))
    seen = f"{expected} in plain bash, {outcome} under execbroker\n{(plain_words + words)[-1500:]}"
    if known := project.known.get(name):
        holds = (expected, outcome) == ("passed", known.outcome) and known.says in words
        return None if holds else f"is listed as {known.outcome} with {known.says!r}, but {seen}"
    return None if outcome == expected else seen
