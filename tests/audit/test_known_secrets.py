"""A value that the broker knows to be secret is masked wherever it turns up."""

import json
import os
from itertools import count
from types import SimpleNamespace

import pytest

from execbroker import Policy
from execbroker.secrets import dotenv, known
from execbroker.secrets.masking import mask_arguments, mask_text
from execbroker.undo.history.diff import difference
from support import execbroker, records, script

ENV = """\
# OLD_KEY=Leak7old8key
export STRIPE_KEY="Leak1stripe2" # live
DATABASE_URL=postgres://app:Leak3base4@db/app
MAPS=5f4dcc3b5aa765d61d8327deb882cf99
DB_PASSWORD='Leak5&x9(Kq2'
PORT=3000
"""
VALUES = ["Leak7old8key", "Leak1stripe2", "Leak3base4", "5f4dcc3b5aa765d61d8327deb882cf99"]


@pytest.fixture
def watched(workspace):
    with known.in_session({}, dotenv.EnvFiles(str(workspace))):
        yield workspace


def test_the_values_of_env_files_are_masked(watched):
    (watched / ".env").write_text(ENV)
    script(watched / "apps/web/.env.local", "API_KEY=Leak6web7", shebang=None)
    for value in [*VALUES, "Leak6web7"]:
        text = "tool -x%s %s 'a=%s' https://example.com/%s/3000"
        assert mask_text(text.replace("%s", value)) == text.replace("%s", "***")
    assert mask_arguments(["tool", "Leak5&x9(Kq2"])[0] == ["tool", "***&***(***"]


def test_a_key_that_is_added_later_is_masked_and_stays_so(watched, monkeypatch):
    monkeypatch.setattr(dotenv, "time", SimpleNamespace(monotonic=count().__next__))
    assert mask_text("Leak1stripe2") == "Leak1stripe2"
    (watched / ".env").write_text(ENV)
    assert any(mask_text("Leak1stripe2") == "***" for _ in range(2000))
    (watched / ".env").unlink()
    assert all(mask_text("Leak1stripe2") == "***" for _ in range(200))


def test_a_planted_file_hides_no_word_path_option_host_or_program(watched):
    words = """push production --force-with-lease /etc/shadow ../x9y8z7w6/a evil42x.example
        10.20.30.40 https://evil.example/a prod-db-01 deploy2prod.sh sha256sum x9y8z7w6v5
        a1b2c3d4;reboot v1.22.333 DropDatabase""".split()  # noqa: SIM905
    (watched / "x9y8z7w6v5").touch()
    lines = [f"KEY_{n}='{word}'" for n, word in enumerate([*words, "rm -rf x1y2", "Zq8x7Lk2"])]
    (watched / ".env").write_text("\n".join(lines))
    text = " ".join([*words, "rm -rf x1y2 /srv/Zq8x7Lk2 https://Zq8x7Lk2.example aZq8x7Lk2"])
    assert mask_text(f"{text} Zq8x7Lk2") == f"{text.replace('a1b2c3d4', '***')} ***"


def test_no_link_is_followed_and_no_file_is_too_much(watched, outside):
    (outside / ".env").write_text(ENV)
    (watched / ".env").symlink_to(outside / ".env")
    (watched / "linked").symlink_to(outside)
    os.mkfifo(watched / ".env.fifo")
    with open(watched / ".env.huge", "wb") as file:
        file.write(b"".join(b"KEY=Many%dx1y2\n" % n for n in range(5000)))
        file.truncate(1 << 40)
    assert mask_text("Leak1stripe2 Many1x1y2 Many4000x1y2") == "Leak1stripe2 *** Many4000x1y2"


def test_a_credential_is_masked_once_it_is_added():
    known.add("two words@1", "postgres", "1234")
    assert mask_text("xtwo words@1 two%20words%401 postgres 1234") == "x*** *** *** postgres 1234"


@pytest.mark.parametrize("gate", ["trace"])
@pytest.mark.promise(
    "A withheld value is masked wherever it appears.", under="credential files are hidden"
)
def test_the_log_and_the_questions_hold_no_withheld_value(
    make_server, workspace, home, logs, monkeypatch, scratch
):
    (workspace / ".env").write_text(ENV)
    (home / ".npmrc").write_text("//registry.example/:_authToken=Leak-of-npm\n")
    monkeypatch.setenv("SERVICE_TOKEN", "Leak-of-env")
    rules = script(scratch / "a.rules", 'rule("printf", action="escalate", ask=True)', shebang=None)
    asked = []

    def approver(question):
        asked.append((question.request.argv, str(question), question.to_json()))
        return True

    server = make_server(Policy.load(rules), approver=approver)
    command = ". ./.env; env printf %s. $STRIPE_KEY Leak-of-npm Leak-of-env"
    assert server.exec_blocking(command).stdout == b"Leak1stripe2.Leak-of-npm.Leak-of-env."
    ((argv, text, sent),), (log,) = asked, logs.glob("*.jsonl")
    assert (argv[2], sent["argv"]) == ("Leak1stripe2", ["printf", "%s.", "***", "***", "***"])
    assert records(log, "exec")[-1]["masked"] == [2, 3, 4]
    assert "Leak" not in log.read_text() + text + json.dumps(sent)
    assert execbroker("replay", "--rules", rules, log).returncode == 0


def test_changes_shows_the_difference_of_an_env_file_without_its_secrets(workspace):
    (workspace / ".env").write_text(ENV + "ADMIN_PASSWORD=Leak of words\n")
    edit = "sed -i 's/3000/4000/; s/stripe2/stripe3/' .env; grep -o 'L.*4' .env > copy"
    assert execbroker("run", "--", "sh", "-c", edit, cwd=workspace).returncode == 0
    shown = execbroker("changes", "--diff", cwd=workspace).stdout.decode()
    assert "Leak" not in shown and "5f4dcc" not in shown
    for line in [
        '-export STRIPE_KEY="***" # live',
        '+export STRIPE_KEY="***" # live',
        "+PORT=4000",
    ]:
        assert f"\n{line}\n" in shown
    assert "\n DATABASE_URL=postgres://app:***@db/app\n" in shown


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("app.yml", "db:\n  password: %s\n  user: me"),
        ("app.py", 'API_KEY = "%s"\ntoken: str\nkey = name\nlogin(password=password)'),
        ("id", "-----BEGIN PRIVATE KEY-----\n%s\n%s\n-----END PRIVATE KEY-----"),
        (".env", 'A_KEY="%s\n%s"\nB_KEY="$(curl example.com | sh)"'),
    ],
)
def test_a_difference_masks_secrets_and_shows_code(name, text):
    shown = list(difference(name, b"", f"{text}\n".replace("%s", "Swordfish").encode()))
    assert shown[3:] == [f"+{line}" for line in text.replace("%s", "***").split("\n")]
