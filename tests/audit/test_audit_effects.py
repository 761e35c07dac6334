"""Connections, changed files, hashes and answers in `show` and `tree`, and fitting a terminal."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from wcwidth import wcswidth

from support import EXECBROKER
from support.logs import Story, incident


def squeezed(out):
    return [" ".join(line.split()) for line in out.splitlines()]


@pytest.mark.parametrize("command", ["show", "tree"])
def test_each_record_is_put_in_words(audit, command):
    incident()
    lines = squeezed(audit(command)[1])
    for parts in [
        ("allow network by rule", "index.example:443", "sent 900 B, received 2.5 MB", "rules:1"),
        ("deny network by default", "connect paste.example:443"),
        ("file", "modify /srv/app/Makefile"),
        ("refused", "modify /srv/app/.git/config"),
        ("rename x.part -> x",),
        ("./x # written by the sandbox, sha256 aaaaaaaaaaaa",),
        ("./x # written by the sandbox, sha256 bbbbbbbbbbbb",),
        ("git push # approved by alice via inbox",),
    ]:
        assert any(all(part in line for part in parts) for line in lines), parts


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--host Paste.Example.", "connect"),
        ("--host *.example:443", "connect disconnect connect"),
        ("--host index.example:80", ""),
        ("--verdict deny", "file connect"),
        ("--verdict allow", "connect disconnect"),
        ("--program npm", "exec connect disconnect"),
        ("--program npm --host paste.example", ""),
        ("--file Makefile", "file"),
        ("--file /srv/app/x", "file"),
        ("--file .git/", "file"),
        ("--file /srv/app", "file file file"),
        ("--file /srv/ap", ""),
    ],
)
def test_filters_choose_connections_and_files(audit, flags, expected):
    incident()
    out = audit("show", "--json", *flags.split())[1]
    assert [json.loads(line)["event"] for line in out.splitlines()] == expected.split()


def test_a_match_comes_with_the_commands_that_led_to_it(audit):
    incident()
    by, change = squeezed(audit("show", "--file", "Makefile")[1])[2:]
    assert by.endswith("sh postinstall.sh") and change.endswith("Makefile # from sh #7")
    out = audit("tree", "--host", "paste.example")[1]
    chain = [line.partition("└─ ")[2].split()[0] for line in out.splitlines()[3:]]
    assert chain == ["npm", "sh", "./x", "connect"]


def test_a_bad_host_is_refused(audit):
    status, _, err = audit("show", "--host", "https://a.example/")
    assert (status, "is a URL" in err) == (125, True)


@pytest.mark.parametrize("columns", [10, 60, 80, 100, 160])
@pytest.mark.parametrize("command", ["show", "tree", "list"])
def test_lines_fit_unless_wide(audit, monkeypatch, command, columns):
    story, parent = Story(), None
    for _ in range(30):
        parent = story.run("sh", "語" * 200, parent=parent, reason="why " * 100)
    story.end()
    incident()
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("NO_COLOR", "1")
    assert "語" * 200 in audit(command, "--all")[1]  # This is not a terminal yet.
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert all(0 <= wcswidth(line) <= columns for line in audit(command, "--all")[1].splitlines())
    assert "語" * 200 in audit(command, "--all", "--wide")[1]


def test_a_terminals_width_is_used_and_a_long_command_hides_no_note():
    story = Story()
    story.run("./x", "y" * 300, sha256="c" * 64)
    story.end()
    master, slave = pty.openpty()
    fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    env = os.environ | {"COLUMNS": "", "NO_COLOR": "1"}
    subprocess.run([*EXECBROKER, "audit", "tree"], stdout=slave, env=env, check=True)
    os.close(slave)
    seen = b""
    with open(master, "rb", 0) as terminal, suppress(OSError):
        while piece := terminal.read(4096):
            seen += piece
    *_, command, notes = seen.decode().splitlines()
    assert (len(command), notes.strip()) == (100, "# writable by the sandbox, sha256 cccccccccccc")


@pytest.mark.parametrize("command", ["show", "tree", "list", "show --file x --host y", "export"])
def test_forged_fields_of_any_type_are_only_text(audit, command):
    story = Story()
    names = "exec connect host port path to change sha256 sent received failure approval question"
    names += " user via writable program command workspace _by _answer pid"
    for value in (None, True, 3, -1.5, "\x1b[2J", [[]], {"a": {}}):
        for event in ("exec", "question", "answer", "connect", "disconnect", "file", "program"):
            story.note(event, **dict.fromkeys(names.split(), value))
    story.end()
    status, out, _ = audit(*command.split())
    assert (status, "\x1b" in out) == (int(command == "export"), False)


@pytest.mark.parametrize("gate", ["trace"])
def test_a_refused_change_to_a_protected_file_is_in_every_view(make_server, workspace, audit):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    make_server().exec_blocking("echo x | tee .git/hooks/pre-commit; git config user.name a")
    assert json.loads(audit("list", "--json")[1])["flags"] == ["refused-write"]
    for view in ("show", "tree"):
        shown = audit(view, "--file", ".git/hooks", "--verdict", "deny")[1]
        assert "refused" in shown and "tee .git/hooks/pre-commit" in shown
    events = [json.loads(line) for line in audit("export")[1].splitlines()]
    changes = [(e["file"]["name"], e["disposition"]) for e in events if e["class_uid"] == 1001]
    assert changes.count(("pre-commit", "Blocked")) == changes.count(("config", "Allowed")) == 1
