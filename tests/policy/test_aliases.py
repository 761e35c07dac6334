"""A rule that denies or asks covers each name that a known tool has for the subcommand."""

import json
import os
import shlex
import shutil
import subprocess
import time

import pytest

from execbroker import ExecRequest, Policy
from support import require


def judge(policy, line):
    argv = shlex.split(line) if isinstance(line, str) else line
    return policy(ExecRequest(program=f"/usr/bin/{argv[0]}", argv=argv, cwd="/"))


def escalating_all_but(words, terms='action="deny"'):
    tool, *args = words.split()
    return Policy.parse(f'rule("{tool}", action="escalate")\nrule("{tool}", {args}, {terms})')


@pytest.mark.parametrize(
    ("denied", "same", "different"),
    [
        ("npm publish", "pub; pu; publis; --tag a pub; -g pub", "pack; run pub; unpub; publisher"),
        ("npm install", "i; add; isnt; ad", "installTest; it; init"),
        ("npm i", "install", "ci"),
        ("npm install-test", "installTest; installT; it", "install"),
        ("npm start", "start", "star"),
        ("npm owner rm", "author remove; own --json remove; auth rm", "owner ls; remove"),
        ("npm config set", "c set; set; conf set", "c get"),
        ("pnpm publish", "recursive publish; m --silent publish", "pub; m install"),
        ("pnpm remove", "uni; multi rm", "run rm"),
        ("yarn upgrade-interactive", "upgradeInteractive", "upgrade"),
        ("gem push", "pu; pus", "pristine"),
        ("gem signin", "login; signi", "signout"),
        ("cargo run", "r; +nightly r", "rm; ru"),
        ("gh pr create", "pr new; pr -R a/b new", "issue new; pr ls"),
        ("gh extension remove", "ext uninstall; extensions remove", "ext list"),
        ("gh repo autolink create", "repo autolink new", "repo new"),
        ("docker push", "image push; --debug image push", "image pull"),
        ("docker container rm", "rm; container remove", "image rm; rmi"),
        ("uv cache clean", "clean; cache clear", "cache dir"),
        ("git add", "stage", "ad"),
        ("pip install", "install", "i"),
    ],
)
def test_each_name_is_denied_and_no_other_command(denied, same, different):
    policy, tool = escalating_all_but(denied), denied.split()[0]
    for words in same.split("; "):
        assert judge(policy, f"{tool} {words} a").action == "deny", words
    for words in different.split("; "):
        assert judge(policy, f"{tool} {words} a").action == "escalate", words


LIST_NAMES = """
const {commands, aliases, deref} = require(process.argv[1] + "/lib/utils/cmd-list.js")
const found = {}
for (const name of [...commands, ...Object.keys(aliases)])
  for (const whole of [name, name.replace(/-(.)/g, (_, letter) => letter.toUpperCase())])
    for (let end = 1; end <= whole.length; end++)
      found[whole.slice(0, end)] = deref(whole.slice(0, end))
console.log(JSON.stringify(found))
"""


def test_every_word_that_the_installed_npm_takes_for_a_command_is_denied_with_it():
    require(npm := shutil.which("npm"), "needs npm")
    root = os.path.dirname(os.path.dirname(os.path.realpath(npm)))
    require(os.path.exists(f"{root}/lib/utils/cmd-list.js"), "needs npm's own files")
    done = subprocess.run(["node", "-e", LIST_NAMES, root], capture_output=True, text=True)
    if "deref is not a function" in done.stderr:  # npm 9.2 and earlier keep it elsewhere.
        older = LIST_NAMES.replace("{commands, aliases, deref}", "{cmdList: commands, aliases}")
        older = "const deref = word => aliases[word] || commands.find(c => c == word)\n" + older
        done = subprocess.run(["node", "-e", older, root], capture_output=True, text=True)
    meant = json.loads(done.stdout)
    assert len(meant) > 100
    rules = [f'rule("npm", ["{name}"], action="deny")' for name in set(meant.values())]
    policy = Policy.parse("\n".join(rules))
    for word, name in meant.items():
        request = ExecRequest(program="/usr/bin/npm", argv=("npm", word), cwd="/")
        assert {name} in [rule.args[0] for rule in policy.explain(request).matches], word


def test_only_a_rule_that_asks_gives_to_another_name():
    giving = 'rule("npm", ["publish"], action="escalate", ask={})'
    verdict = judge(Policy.parse(giving.format(True)), "npm pub")
    assert (verdict.action, verdict.ask) == ("escalate", True)
    assert judge(Policy.parse(giving.format(False)), "npm pub").action == "run"
    assert judge(escalating_all_but("npm publish", "ask=True"), "npm pub").ask


def test_unless_keeps_another_name_from_escalating_and_from_a_denial_exempts_only_its_own():
    policy = Policy.parse('rule("npm", action="escalate", unless=[["publish"]])')
    assert [judge(policy, f"npm {word}").action for word in ("pub", "ci")] == ["run", "escalate"]
    policy = Policy.parse('rule("npm", action="deny", unless=[["i"]])')
    assert [judge(policy, f"npm {word}").action for word in ("i", "add")] == ["run", "deny"]


def test_an_option_of_a_tool_whose_options_are_not_known_stops_no_escalation():
    assert judge(escalating_all_but("pnpm publish"), "pnpm --filter a build").action == "escalate"


def test_many_words_that_could_be_the_subcommand_cost_little():
    began = time.process_time()
    argv = ["npm", *["--tag", "d"] * 10_000, "pub"]
    assert judge(escalating_all_but("npm publish"), argv).action == "deny"
    assert time.process_time() - began < 3


@pytest.mark.anyio
@pytest.mark.heavy
async def test_the_real_npm_is_denied(make_server):
    require(shutil.which("npm"), "needs npm")
    server = make_server('rule("npm", action="escalate")\nrule("npm", ["publish"], action="deny")')
    result = await server.exec("npm pub --dry-run --offline")
    assert result.exit_code and b"npm is denied by <rules>:2" in result.stderr
