"""Released copies of the starter's files become calls to the package, and lose no edit."""

import ast
import dataclasses
import os
import random
import re
import shlex
import subprocess
import sys

import pytest

from execbroker import Connection, ExecRequest, Policy, Question, RulesError, starter
from execbroker.base import atomic, locations
from execbroker.policy.loading.migration import released
from execbroker.policy.source import PolicySource
from execbroker.traffic import HostRequest
from support import EXECBROKER, ROOT

RELEASED = ROOT / "tests/fixtures/released"
FIRST = (RELEASED / "f1210e2/starter.rules").read_text()
SECOND = (RELEASED / "dc835af/init/starter.rules").read_text()
REGISTRIES = (RELEASED / "dc835af/init/registries.rules").read_text()
SHORT = f"{starter.STARTER_COMMENT}starter()\n"
COMMANDS = """ls; make; git status; git push; git push --force; git fetch; git pull; git-lfs push
    gh pr list; gh help; ssh a.example; ssh -V; gpg --status-fd=2 -bsau ada; gpg --verify a; gpg -k
    ssh-keygen -Y sign -n git; npm publish; npm ci; uv publish; cargo publish; gdb a; strace a
    docker ps; docker run a; docker -v; helm push"""
BY_LOGINS = ("git", "git-lfs", "gh", "ssh", "npm", "uv", "cargo")
HOSTS = ("python.example", "npm.example", "maven.example", "mine.example", "other.example")


@pytest.fixture
def folder():
    (folder := locations.config_dir() / "rules").mkdir(parents=True)
    return folder


def request(command):
    argv = shlex.split(command)
    git = ExecRequest(program="/usr/bin/git", argv=["git"], cwd="/")
    return ExecRequest(program=f"/usr/bin/{argv[0]}", argv=argv, cwd="/", parent=git)


def question(asked, verdict, **more):
    fields = {"id": "1", "workspace": "/", "session": "1", "surface": "cli", "where": "grant"}
    return Question(request=asked, rule=verdict.rule, reason=verdict.reason, **fields, **more)


def verdicts(policy):
    """All of each verdict but the line that it cites, and the key of a remembered approval."""
    source, found = PolicySource(policy), {}
    for command in re.split(r"\s*[;\n]\s*", COMMANDS):
        verdict = policy(asked := request(command))
        key = source.key(question(asked, verdict))
        reason = re.sub(r"\.rules:\d+", "", verdict.reason)
        verdict = dataclasses.replace(verdict, rule=None, reason=reason, reads_git=False)
        found[command] = verdict, verdict.ask and key
    return found | {host: to_host(source, "GET", host) for host in HOSTS}


def to_host(source, method, host, port=443):
    verdict = source.judge_host(connection := Connection(host, port), None)
    if verdict.opened:
        sent = {"scheme": "https", "method": method, "path": "/a", "reads": method == "GET"}
        verdict = source.judge_request(HostRequest(connection=connection, **sent), None)
    return verdict.action


def check_nothing_is_gained(before, after, text):
    """A tool that the starter escalated for its login may now run in the sandbox, and a debugger
    may now be traced. Any other verdict is the same, and so is the key of its approvals."""
    for name, now in after.items():
        if name in ("gdb a", "strace a") and now[0].watch and not before[name][0].watch:
            assert now[0] == dataclasses.replace(before[name][0], watch=True, reason=now[0].reason)
            continue
        if name.split()[0] not in BY_LOGINS or now == before[name]:
            assert now == before[name], (name, text)
            continue
        old, new = before[name][0], now[0]
        assert (old.action == "deny") == (new.action == "deny"), (name, text)
        if new.action == "escalate" and not name.startswith("ssh "):
            assert new.grant is not None and (new.ask or not old.ask), (name, text)


def migrated(folder, text, name="starter.rules"):
    (folder / name).write_bytes(text.encode())
    Policy.load_user()
    return (folder / name).read_bytes().decode()


def statements(text):
    lines = text.split("\n")
    return ["\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in ast.parse(text).body]


def statement(text, start):
    return next(each for each in statements(text) if each.startswith(start))


def less(text, start):
    return text.replace(statement(text, start), "")


# ---- What becomes of the text


@pytest.mark.parametrize("text", [FIRST, SECOND], ids=["f1210e2", "dc835af"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: text.replace("\n", "  \n"),
        lambda text: text.rstrip(),
        lambda text: ast.unparse(ast.parse(text)),
    ],
    ids=["as written", "trailing spaces", "no final newline", "reformatted"],
)
def test_an_unedited_copy_becomes_what_init_writes(folder, capfd, text, saved):
    assert migrated(folder, saved(text)) == SHORT
    assert (folder / "starter.rules.old").read_text() == saved(text)
    (line,) = capfd.readouterr().err.splitlines()
    assert "starter.rules.old" in line and ("init --update" in line) == (text == FIRST)
    Policy.load_user()
    assert capfd.readouterr().err == "" and len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_line_endings_and_a_byte_order_mark_stay(folder, ending):
    def saved(text):
        return "\ufeff" + text.replace("\n", ending)

    assert migrated(folder, saved(SECOND)) == saved(SHORT)
    assert (folder / "starter.rules.old").read_bytes() == saved(SECOND).encode()
    new = migrated(folder, saved(REGISTRIES), "registries.rules")
    assert new.startswith(saved(starter.REGISTRIES_COMMENT)) and "host(" not in new


def test_what_the_user_wrote_stays_with_the_variables_that_it_uses(folder):
    mine = '# For charts.\nrule("helm", ["push"], **NPM)  # since May\n'
    gh = statement(SECOND, 'rule("gh"').replace("Acts on", "Works on")
    text = less(SECOND, 'rule("docker"').replace("Acts on GitHub", "Works on GitHub") + mine
    text = text.replace("REMOTES = False", "REMOTES = True  # for work")
    new = migrated(folder, text.replace('rule("git", ["push"]', '# rule("git", ["push"]'))
    assert 'starter(without=["git", "gh", "docker"])' in new
    for kept in (mine, gh, "# for work", '# rule("git", ["push"]', statement(SECOND, "NPM = ")):
        assert kept in new
    assert "GPG" not in new and "cargo" not in new and "Starter revision" not in new


def test_only_the_registries_that_init_wrote_are_migrated(folder):
    mine = 'host("mine.example", port=443)\nhost("api.example", port=443)  # go away\n'
    text = REGISTRIES.replace('"npm.example", port=443', '"npm.example", port=443, ask=True')
    new = migrated(folder, text + mine, "registries.rules")
    assert re.findall(r'(?m)^registry\("(\w+)', new) == ["python", "wheels", "npm", "maven"]
    assert new.endswith(mine) and 'registry("npm.example", port=443, ask=True)' in new
    again = new + 'host("upload.example", port=443)  # npm\n'
    assert migrated(folder, again, "registries.rules") == again


def test_released_registries_become_download_only(folder, capfd):
    (folder / "starter.rules").write_text(SECOND)
    text = REGISTRIES.replace('"npm.example", port=443', '"npm.example", port=443, ask=True')
    (folder / "registries.rules").write_text(text + 'host("mine.example")\n')
    source = PolicySource(Policy.load_user())
    assert "Your registries now allow only downloads." in capfd.readouterr().err
    for host, port, expected in [
        ("python.example", 443, ["allow", "ask"]),
        ("wheels.example", 8443, ["allow", "ask"]),
        ("npm.example", 443, ["ask", "ask"]),
        ("mine.example", 443, ["allow", "allow"]),
    ]:
        assert [to_host(source, method, host, port) for method in ("GET", "PUT")] == expected
    assert source.opens("npm.example", 443) and not source.opens("mine.example", 443)


# ---- Verdicts

ADDITIONS = [
    'rule("git", ["push"], has="--force", action="deny")',
    'rule("git", ["push"], has="--force", ask=True, reason="Forces.")',
    'rule("docker", ["ps"], action="escalate", env=["A"], grant=grant(read=["~/a"]))',
    'rule(["gpg", "npm"], ask=True, reason="Mine.")',
    'rule("helm", ["push"], **GIT)',
    'rule("git", ["push"], action="escalate", env=["A"])',
    'def mine(name):\n    rule(name, reason="By a function.", **ASK)\nmine("make")\nmine("ssh")',
    'prefix_rule(["cargo", "publish"], "prompt")',
    'GIT["children"].remove("sh")',
    'ALIAS = NPM\nALIAS["env"] = []',
    'SSH["sockets"] = []',
    'default(action="deny")',
    'host("mine.example", ask=PRIVATE_NPM_REGISTRY)',
    "PRIVATE_HTTPS_REMOTES = not PRIVATE_NPM_REGISTRY",
    'NOTE = """\n\n\n# ---- Docker\n"""',
    "# A note.",
]
CHANGES = [
    ("REMOTES = False", "REMOTES = True"),
    ("REGISTRY = False", "REGISTRY = True"),
    ("default_host(ask=True)", 'default_host(action="deny")'),
    ('"escalate", ask=True', '"escalate", ask=False'),
    ('read=["~/.ssh", ', "read=["),
    ("SSH = dict(network=True", "SSH = dict(network=False"),
    ('"keyboxd", ', ""),
    ("# ---- Signing", "PRIVATE_NPM_REGISTRY = True\n# ---- Signing"),
    ('"gdb", ', ""),
    ('["push"], reason', '["push"], exact=True, reason'),
    ("Signs with your GPG key.", "Signs."),
]


def edited(rng):
    text = SECOND
    for _ in range(rng.randint(1, 5)):
        # Most files that lose a variable do not load, so few edits touch one.
        some = [each for each in statements(text) if " = " not in each or rng.random() < 0.1]
        chosen, kind = rng.choice(some), rng.randrange(7)
        if kind == 0:
            text = text.replace(*rng.choice(CHANGES))
            continue
        new = [
            "",
            re.sub(r"(?m)^", "# ", chosen),
            f"if {rng.random() < 0.5}:\n" + re.sub(r"(?m)^", "    ", chosen),
            f"{chosen}\n{chosen}",
            f"{chosen}\n{rng.choice(ADDITIONS)}",
            f"{rng.choice(ADDITIONS)}\n{chosen}",
        ][kind - 1]
        text = text.replace(f"\n{chosen}\n", f"\n{new}\n", 1)
    return text


def check_same(folder, text, registries=REGISTRIES):
    """Return whether the copy was migrated, or None if it does not load."""
    (folder / "registries.rules").write_text(registries)
    (folder / "starter.rules").write_text(text)
    try:
        before = Policy.load(folder / "registries.rules", folder / "starter.rules")
    except RulesError as error:
        with pytest.raises(RulesError, match=re.escape(str(error))):
            Policy.load_user()
        assert (folder / "starter.rules").read_text() == text
        return None
    check_nothing_is_gained(verdicts(before), verdicts(Policy.load_user()), text)
    new = (folder / "starter.rules").read_text()
    assert all(each in new for each in ADDITIONS if f"\n{each}\n" in text), text
    return new != text


@pytest.fixture
def untried(monkeypatch):
    """These files compute little, and a child process for each would take most of the time."""
    monkeypatch.setattr("execbroker.policy.loading.limits.excess", lambda *_: None)


@pytest.mark.heavy
@pytest.mark.usefixtures("untried")
def test_no_single_edit_is_lost(folder):
    texts = [SECOND.replace(*change) for change in CHANGES]
    texts += [SECOND.replace('**GIT)\nrule("git-lfs"', '**GIT); rule("git-lfs"')]
    texts += [f"{SECOND}{addition}\n" for addition in ADDITIONS]
    texts += [SECOND.replace(each, "") for each in statements(SECOND) if " = " not in each]
    for text in texts:
        assert text != SECOND and check_same(folder, text), text


@pytest.mark.heavy
@pytest.mark.usefixtures("untried")
def test_no_mix_of_edits_is_lost(folder):
    rng = random.Random(1)
    lines = [REGISTRIES.replace("443)", "443, ask=True)", 1), REGISTRIES.replace("host", "#", 1)]
    done = [check_same(folder, edited(rng), rng.choice(lines)) for _ in range(60)]
    assert done.count(True) > 40 and done.count(False) < 3


@pytest.mark.parametrize(
    "prelude",
    ["starter = 1", "def starter(**_):\n    pass", "def rule(*_, **__):\n    pass"],
)
def test_a_copy_that_redefines_a_builtin_is_left_alone(folder, prelude):
    assert check_same(folder, f"{prelude}\n{SECOND}") is False


def test_registries_that_redefine_host_are_left_alone(folder):
    text = f"def host(name, port):\n    pass\n{REGISTRIES}"
    assert migrated(folder, text, "registries.rules") == text


@pytest.mark.heavy_after(4)
@pytest.mark.parametrize(
    ("text", "unchanged"),
    [
        (less(FIRST, 'rule("docker"'), ["docker ps", "docker run a"]),
        (less(FIRST, "for args in GH_READS"), ["gh pr list"]),
        (
            less(FIRST, 'rule("git", ["push"], action'),
            ["git push", "git-lfs push", "ssh a.example"],
        ),
        (
            FIRST.replace('"~/.ssh", ', ""),
            ["git push", "ssh a.example", "ssh-keygen -Y sign -n git"],
        ),
        (less(FIRST, 'rule("npm", [["install"'), ["npm ci", "other.example"]),
        (FIRST + 'rule("git", ["push"], action="deny")', ["git-lfs push", "ssh a.example"]),
        (FIRST + 'rule("gpg", ask=True)', ["gpg --status-fd=2 -bsau ada"]),
        (FIRST + 'rule("git", ["fetch"], action="escalate")', ["git fetch"]),
        (FIRST + 'default_host(action="deny")', ["other.example"]),
        (FIRST + 'default(action="deny")', ["gdb a", "gpg --verify a", "npm ci", "other.example"]),
    ],
    ids=range(10),
)
def test_a_first_release_copy_gains_nothing_where_it_was_narrowed(folder, text, unchanged):
    before = verdicts(Policy.parse(text, "starter.rules"))
    assert starter.is_called_in(migrated(folder, text))
    after = verdicts(Policy.load_user())
    assert [after[each] for each in unchanged] == [before[each] for each in unchanged]


@pytest.mark.parametrize(
    "mine", ['rule("git", ["push"], action="escalate", env=["A"])', 'default(action="deny")']
)
def test_a_released_rule_stays_if_the_users_rules_count_on_it(folder, mine):
    before = verdicts(Policy.parse(SECOND + mine, "starter.rules"))["git push"]
    assert starter.is_called_in(migrated(folder, SECOND + mine))
    assert verdicts(Policy.load_user())["git push"] == before and before[0].ask


@pytest.mark.parametrize("text", [FIRST, SECOND], ids=["f1210e2", "dc835af"])
def test_a_switch_that_was_on_is_not_needed(folder, text):
    assert migrated(folder, text.replace(" = False", " = True")) == SHORT


def test_every_released_part_and_switch_still_loads():
    switched = Policy.parse("starter(private_https_remotes=True, private_npm_registry=True)")
    assert verdicts(switched) == verdicts(Policy.parse("starter()"))
    parts = [group for group in released()["dc835af"] if group != "retired"]
    assert not Policy.parse(f"starter(without={parts})").grants


# ---- The files


def test_a_link_stays_a_link_and_the_mode_stays(folder, outside):
    (outside / "dotfile").write_text(SECOND)
    (outside / "dotfile").chmod(0o640)
    (folder / "starter.rules").symlink_to(outside / "dotfile")
    Policy.load_user()
    assert (folder / "starter.rules").is_symlink() and os.listdir(outside) == ["dotfile"]
    assert (outside / "dotfile").read_text() == SHORT
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}


@pytest.mark.parametrize("place", ["etc/rules", "app/.execbroker/rules"])
def test_the_rules_of_others_are_not_rewritten_through_a_link(folder, outside, monkeypatch, place):
    monkeypatch.setattr(locations, "ADMINISTRATOR", str(outside / "etc"))
    (outside / place).mkdir(parents=True)
    (folder / "starter.rules").symlink_to(outside / place / "starter.rules")
    assert migrated(folder, SECOND) == SECOND


def test_a_named_file_is_not_rewritten(folder):
    (folder / "starter.rules").write_text(SECOND)
    Policy.load(folder / "starter.rules")
    assert (folder / "starter.rules").read_text() == SECOND


def test_a_read_only_folder_loads_as_it_is(folder, workspace):
    (folder / "starter.rules").write_text(SECOND)
    folder.chmod(0o555)
    # Without its capabilities, root too obeys a folder's mode.
    plain = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    check = [*plain, *EXECBROKER, "check", "--", "git", "push"]
    done = subprocess.run(check, cwd=workspace, capture_output=True, text=True, check=True)
    assert "rule     starter.rules:31\n" in done.stdout and done.stderr == ""
    assert (folder / "starter.rules").read_text() == SECOND


def test_a_failed_write_leaves_everything_as_it_was(folder, monkeypatch):
    def write(path, data, real=atomic.write, **options):
        if str(path).endswith(".rules"):
            raise OSError("the disk is full")
        real(path, data, **options)

    monkeypatch.setattr(atomic, "write", write)
    assert migrated(folder, SECOND) == SECOND and os.listdir(folder) == ["starter.rules"]


LOAD = """import sys, execbroker
assert execbroker.Policy.load_user().grants
print("execbroker.policy.loading.migration" in sys.modules)"""


@pytest.mark.heavy
def test_sessions_that_start_together_migrate_once_and_later_ones_import_nothing(folder):
    (folder / "starter.rules").write_text(SECOND)
    (folder / "registries.rules").write_text(REGISTRIES)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    children = [subprocess.Popen([sys.executable, "-c", LOAD], **pipes) for _ in range(4)]
    said = b"".join(child.communicate(timeout=60)[1] for child in children)
    assert [child.returncode for child in children] == [0] * 4 and said.count(b"\n") == 1
    assert (folder / "starter.rules.old").read_text() == SECOND and len(os.listdir(folder)) == 4
    assert subprocess.check_output([sys.executable, "-c", LOAD]) == b"False\n"
