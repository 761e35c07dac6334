"""Generated rules and commands, put to both execbroker and the real `codex execpolicy check`.

Every expectation is an answer from Codex. Each difference that docs/reference/codex-rules.md lists
is a function here, which asks Codex a changed question and returns the rules that it adds, or for
one of them takes away.
"""

import json
import os
import random
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
from codex_cli_bin import bundled_codex_path

from execbroker import ExecRequest, Policy, RulesError

CASES = 1000
DECISIONS = [None, "allow", "prompt", "forbidden"]  # in order of strictness
NAMES = ["git", "tool", "Tool"]
FOLDERS = ["/opt/one", "/opt/two"]
WORDS = [
    "push",
    "PUSH",
    "pull",
    "a b",
    "",
    "*",
    "caf\u00e9",
    "cafe\u0301",
    "stra\u00dfe",
    "STRASSE",
]


@dataclass(frozen=True)
class Case:
    rules: dict
    """Arguments of `prefix_rule`, by justification, which is how Codex's answer names a rule."""
    hosts: list
    path: str
    options: list
    args: list

    @property
    def command(self):
        return [self.path, *self.options, *self.args]

    @property
    def text(self):
        calls = [("prefix_rule", rule | {"justification": key}) for key, rule in self.rules.items()]
        calls += [("host_executable", host) for host in self.hosts]
        return "".join(
            f"{name}({', '.join(f'{key}={value!r}' for key, value in named.items())})\n"
            for name, named in calls
        )

    def decision(self, key):
        return self.rules[key].get("decision", "allow")

    def only(self, keys):
        return replace(self, rules={key: self.rules[key] for key in keys})

    def restricting(self):
        return self.only(key for key in self.rules if self.decision(key) != "allow")


def generate(seed):
    rng = random.Random(seed)
    name, args = rng.choice(NAMES), rng.choices(WORDS, k=rng.randint(0, 3))

    def token(likely, others):
        word = likely if rng.random() < 0.7 else rng.choice(others)
        return word if rng.random() < 0.7 else [*rng.sample(others, rng.randint(0, 2)), word]

    rules = {}
    for number in range(rng.randint(1, 6)):
        head = name if rng.random() < 0.8 else f"{rng.choice(FOLDERS)}/{name}"
        words = [*args, rng.choice(WORDS)][: rng.randint(0, 3)]
        rule = {"pattern": [token(head, NAMES), *(token(word, WORDS) for word in words)]}
        if decision := rng.choice(DECISIONS):
            rule["decision"] = decision
        if rng.random() < 0.3:
            rule["canonical_matching"] = rng.random() < 0.8
        rules[f"rule {number}"] = rule
    hosts = [
        {"name": each, "paths": [f"{at}/{each}" for at in rng.sample(FOLDERS, rng.randint(0, 2))]}
        for each in rng.choices(NAMES, k=rng.randint(0, 2))
    ]
    options = rng.choice([[], [], ["-C", "app"], ["-c", "a=b"]]) if name == "git" else []
    return Case(rules, hosts, f"{rng.choice(FOLDERS)}/{name}", options, args)


@pytest.fixture
def codex(scratch, home):
    def check(text, command):
        return subprocess.run(
            [
                *(bundled_codex_path(), "execpolicy", "check", "--resolve-host-executables"),
                *("--rules", "/dev/stdin", "--", *command),
            ],
            input=text.encode(),
            env={"HOME": str(home), "CODEX_HOME": str(home)},
            cwd=scratch,
            capture_output=True,
            timeout=60,
        )

    return check


def a_path_rule_hides_no_name_rule(case, ask):
    """Codex looks at names only if no rule for the path matches, so ask without those that do."""
    by_path = {key for key, match in ask(case)[0].items() if "resolvedProgram" not in match}
    return set(ask(case.only(case.rules.keys() - by_path))[0]) if by_path else set()


def host_executable_limits_only_escalation(case, ask):
    return every_match(replace(case.restricting(), hosts=[]), ask) if case.hosts else set()


def restrictions_see_past_global_options(case, ask):
    plain = replace(case.restricting(), hosts=[], options=[])
    return every_match(plain, ask) if case.options else set()


def an_option_that_changes_what_runs_stops_allow(case, keys):
    return {key for key in keys if case.decision(key) == "allow" and "-c" in case.options}


def every_match(case, ask):
    return set(ask(case)[0]) | a_path_rule_hides_no_name_rule(case, ask)


DIFFERENCES = [
    a_path_rule_hides_no_name_rule,
    host_executable_limits_only_escalation,
    restrictions_see_past_global_options,
]


def ours(case):
    """execbroker's decision in Codex's words, and the justification of the rule that made it."""
    request = ExecRequest(program=case.path, argv=tuple(case.command), cwd="/srv/app")
    verdict = Policy.parse(case.text)(request)
    if verdict.decided_by == "default":
        return None, None
    key = list(case.rules)[int(verdict.rule.rpartition(":")[2]) - 1]
    if verdict.action == "deny":
        return "forbidden", key
    return "prompt" if verdict.ask else {"escalate": "allow"}[verdict.action], key


def test_matching_rules_and_decisions_agree_with_codex(codex):
    def expect(case):
        answers = {}

        def ask(case):
            if not case.rules:
                return {}, None
            if (question := (case.text, tuple(case.command))) not in answers:
                done = codex(*question)
                assert done.returncode == 0, done.stderr
                answers[question] = json.loads(done.stdout)
            matches = [each["prefixRuleMatch"] for each in answers[question]["matchedRules"]]
            by_key = {match["justification"]: match for match in matches}
            return by_key, answers[question].get("decision")

        matches, decision = ask(case)
        keys, named = set(matches), []
        for difference in DIFFERENCES:
            if added := difference(case, ask) - keys:
                keys |= added
                decision = max(decision, *map(case.decision, added), key=DECISIONS.index)
                named.append(difference.__name__)
        if lost := an_option_that_changes_what_runs_stops_allow(case, keys):
            keys -= lost
            decision = decision if keys else None
            named.append(an_option_that_changes_what_runs_stops_allow.__name__)
        return keys, decision, named

    cases = [generate(seed) for seed in range(CASES)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        expected = list(pool.map(expect, cases))
    seen = Counter()
    for case, (keys, decision, named) in zip(cases, expected, strict=True):
        shown = f"{case.text}{case.command}"
        assert {key for key in case.rules if ours(case.only([key]))[0]} == keys, shown
        decided, key = ours(case)
        assert decided == decision, shown
        assert key in keys or not keys, shown
        seen.update([decision, *(named or ["identical"])])
    print(dict(seen))
    # The generator must reach every decision and every difference.
    differences = [*DIFFERENCES, an_option_that_changes_what_runs_stops_allow]
    assert all(seen[each] >= 5 for each in [*DECISIONS, *(d.__name__ for d in differences)])


@pytest.mark.parametrize(
    "text",
    """
prefix_rule(["x"], "prompt", ["x"], ["y"], "why", True)
prefix_rule([""]); prefix_rule(["./x"]); prefix_rule(["a b"]); prefix_rule(["*"])
prefix_rule(["x", "a"], match=["x a # c", "./x a", ["/bin/x", "a"]], not_match=["x #a"])
prefix_rule(["x", "a#b"], match=["x a#b", "x 'a#b' c"])
prefix_rule(["git", "push"], "forbidden", not_match=["git -C app push"])
prefix_rule(["git", "push"], "forbidden", match=["git -C app push"])
prefix_rule(["x"], not_match=["/b/x"], match=["x", "/a/x"]); host_executable("x", ["/a/x"])
prefix_rule(["x"], match=["/b/x"]); host_executable("x", ["/a/x"])
prefix_rule(["x"], match=["X"], canonical_matching=True)
prefix_rule(["x"], match=["X"])
prefix_rule(["x"], not_match=["x y"])
prefix_rule(["x"], match=["x 'y"])
prefix_rule(["x"], match=[""])
prefix_rule(["x"], match=[[]])
prefix_rule([])
prefix_rule("x")
prefix_rule(["x", []])
prefix_rule(["x", 1])
prefix_rule(["x"], "deny")
prefix_rule(["x"], justification=" ")
prefix_rule(["x"], justification=None)
prefix_rule(["x"], canonical_matching="yes")
prefix_rule(["x"], colour="red")
[prefix_rule([name, f"{name}-x"]) for name in ["a", "b"]]
rule = ["x"]; default = "prompt"; grant = 1; prefix_rule(rule, default)
host_executable("x", []); host_executable(name="x", paths=["/a/../b/x"])
host_executable("a/x", [])
host_executable("", [])
host_executable("x", ["x"])
host_executable("x", ["/bin/y"])
network_rule("a.example", "https_connect", "deny"); network_rule("[::1]:80", "http", "prompt", "j")
network_rule("a.example", "ftp", "allow")
network_rule("a.example", "http", "maybe")
network_rule("*.example", "http", "allow")
network_rule("a.example/x", "http", "allow")
network_rule("a.example")
""".strip().splitlines(),
)
def test_a_file_loads_if_and_only_if_codex_loads_it(text, codex):
    done = codex(text, ["x"])
    if done.returncode == 0:
        Policy.parse(text)
    else:
        assert b"failed to parse policy" in done.stderr
        with pytest.raises(RulesError):
            Policy.parse(text)
