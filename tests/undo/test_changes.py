"""How `execbroker changes` reads, and the commands and turns that it is made of."""

import json
import subprocess

import pytest

from execbroker import BrokerError, Settings, TurnEvent
from execbroker.cli.main import main
from execbroker.undo.git_rules import IgnoreRules
from execbroker.undo.gitfiles import tracked_names
from execbroker.undo.history.summary import works
from execbroker.undo.store import layout
from execbroker.undo.store.journal import journals
from support import records, wait_until

WHO = "-c user.name=A -c user.email=a@example.com"


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def session(make_server):
    with make_server("").start_blocking_session() as session:
        yield session


@pytest.fixture
def changes(workspace, capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main(["changes", "--workspace", str(workspace), *words]) == status
        print(out := capsys.readouterr().out)
        return "\n".join(" ".join(line.split()) for line in out.splitlines())

    return run


def shell(workspace, script):
    return subprocess.check_output(["bash", "-ec", script], cwd=workspace, text=True)


@pytest.fixture
def repository(workspace):
    shell(
        workspace,
        f"""git init -q; mkdir src build; printf 'build/\\n*.o\\n.env\\n.envrc\\n' >.gitignore
        seq 3 >src/main.c; echo kept >build/tracked; echo dummy >.env
        git add .; git add -f build/tracked; git {WHO} commit -qm first""",
    )
    return workspace


def net(review):
    return review.split("\n\n")[1].splitlines()


def stored(workspace):
    return works(journals(str(workspace)))


def test_the_net_result_leads_and_git_and_ignored_files_are_folded(repository, session, changes):
    session.exec("echo draft >draft; sed -i s/2/two/ src/main.c; touch build/{a,b} src/main.o")
    session.exec(f"rm draft .env; seq 4 5 >>src/main.c; git {WHO} commit -qam second")
    modified, git, ignored, total = net(review := changes())
    assert modified == "modify src/main.c | +3 -1"
    assert git.startswith("git .git/: ") and "objects" not in review
    assert ignored == "ignored .env, build/, src/main.o: 1 deleted, 3 created"
    assert total == "1 file changed, 3 insertions(+), 1 deletion(-)"
    assert "sed -i s/2/two/ src/main.c\n" in review and "create draft" in review
    assert changes("--diff").endswith("1\n-2\n+two\n3\n+4\n+5")
    assert "create build/a" in changes("--all") and ".git/objects/" in changes("--all")


def test_no_edit_of_the_rules_folds_a_file_away_unnoticed(repository, session, changes):
    session.exec(
        "echo '*.py' >>.gitignore; echo '*.sh' >>.git/info/exclude; echo '*' >src/.gitignore;"
        "touch a.py b.sh src/c; mkdir cache; echo '*' >cache/.gitignore; touch cache/d;"
        "echo more | tee -a src/main.c build/tracked; git rm -q --cached build/tracked"
    )
    lines = net(changes())
    for name in ("a.py", "b.sh", "src/c"):
        assert f"create {name} | 0 (ignored by a rule that this session wrote)" in lines
    for name in (".gitignore", ".git/info/exclude", "src/main.c", "build/tracked"):
        assert f"modify {name} | +1" in lines
    assert "ignored cache/: 2 created (by a rule that this session wrote)" in lines


def test_a_protected_file_is_never_folded(repository, make_server, changes):
    server = make_server('rule("touch", action="escalate")')
    with server.start_blocking_session() as session:
        session.exec("touch .git/hooks/pre-commit .envrc .git/ORIG_HEAD")
    lines = net(changes())
    assert lines[:2] == [f"create {x} | 0 (protected)" for x in (".envrc", ".git/hooks/pre-commit")]
    assert lines[2] == "git .git/: 1 created"


def test_a_renamed_file_shows_its_edits_and_a_moved_folder_its_files(repository, session, changes):
    session.exec("mv src/main.c src/new.c; echo 4 >>src/new.c; mkdir d; echo x >d/f; mv d e")
    assert net(changes())[:2] == ["create e/f | +1", "rename src/main.c -> src/new.c | +1"]


def test_turns_group_the_review_and_only_the_store_has_the_prompt(
    make_server, workspace, logs, changes
):
    events = []
    with make_server("").start_blocking_session(on_event=events.append) as session:
        session.exec("echo 0 >before")
        assert session.begin_turn("\n Use \x1b[2J --token=dummy-0123456789 now\nsecond line") == 1
        session.exec("echo 1 >one")
        session.begin_turn("x" * 1000, ids={"message": "m2"})
        session.exec("echo 2 >two")
        session.begin_turn("only a question")
        with pytest.raises(BrokerError, match="must be text"):
            session.begin_turn(None)
    review = changes()
    assert "Before the first turn" in review and "Turn 1: Use \\e[2J --token=" in review
    assert f"Turn 2: {'x' * 200}...\n" in review
    kept = b"".join(path.read_bytes() for path in layout.store_dir().glob("*.jsonl"))
    assert not any(text in kept for text in (b"dummy-0123", b"second line", b"only a question"))
    assert "Use " not in json.dumps(records(logs))
    heard = [(event.turn, event.ids) for event in events if isinstance(event, TurnEvent)]
    assert heard == [(1, {}), (2, {"message": "m2"}), (3, {})]
    assert net(changes("--turn"))[:-1] == ["create two | +1"]

    assert main(["undo", "--workspace", str(workspace)]) == 0
    assert "... (taken back)" in changes() and "two" not in "".join(net(changes()))
    assert net(changes("--turn"))[:-1] == ["create one | +1"]


def test_a_session_with_no_turns_says_so(session, workspace, capfd):
    session.exec("touch a")
    assert main(["changes", "--workspace", str(workspace), "--turn"]) == 125
    assert "no turns on record" in capfd.readouterr().err


def test_every_live_session_is_shown(make_server, session, changes):
    with make_server("").start_blocking_session() as over:
        over.exec("touch old")
    session.exec("touch live")
    with make_server("").start_blocking_session() as last:
        last.exec("touch last")
    titles = [line.split() for line in changes().splitlines() if line.startswith("Session")]
    assert [(each[1], each[-1] == "running)") for each in titles] == [
        (last.id, False),
        (session.id, True),
    ]


def test_a_command_has_ended_while_its_background_job_lives(session, workspace):
    session.exec("true")
    assert not layout.store_dir().exists()
    shell_path = session.open_shell().path
    script = "touch first; read"
    with subprocess.Popen([shell_path, "-c", script], cwd=workspace, stdin=subprocess.PIPE):
        wait_until(lambda: stored(workspace))
        session.exec("touch second; sleep 60 &>/dev/null &")
        first, second = sorted(stored(workspace), key=lambda work: work.started)
        assert (first.ended, second.ended) == (False, True) and "second" in second.text
    assert all(work.ended for work in stored(workspace))


@pytest.mark.parametrize(
    ("gate", "rules", "settings", "why"),
    [
        ("shell", "", "", "shell"),
        ("trace", 'rule("touch", watch=False)', "", "unwatched"),
        ("trace", "", "undo.enabled = false", "off"),
    ],
)
def test_a_command_that_is_not_recorded_is_on_record(
    make_server, workspace, changes, rules, settings, why
):
    with make_server("", gate="trace").start_blocking_session() as session:
        session.exec("touch first")
    with make_server(rules, settings=Settings.parse(settings)).start_blocking_session() as session:
        session.exec("touch second; true")
    last = stored(workspace)[-1]
    assert (last.unrecorded, last.ended, last.text) == (why, True, "bash -c 'touch second; true'")
    assert "(not recorded: " in changes()


def test_the_ignore_rules_agree_with_git(workspace):
    rules = "*.o\n!keep.o\n/top\ndir/\na/**/z\nb/**\n!b/x\n**/deep/f\n\\#h\n[^a-c]q\nsp\\ \n# no\n"
    names = (
        "x.o keep.o d/keep.o d/y.o top d/top dir/f d/dir a/z a/1/2/z b/x b/y/x d/deep/f #h aq dq"
    )
    paths = [*names.split(), "sp ", "sp", "d/own", "own", "listed", "d/e/own"]
    for path in paths:
        (workspace / path).parent.mkdir(parents=True, exist_ok=True)
        (workspace / path).touch()
    (workspace / ".gitignore").write_text(rules)
    (workspace / "d/.gitignore").write_text("/own\r\n!y.o\n")
    shell(workspace, "git init -q; echo listed >.git/info/exclude")
    by_git = shell(workspace, "git ls-files -zoi --exclude-standard").split("\0")[:-1]
    files = {str(path): path.read_bytes() for path in workspace.rglob("*") if path.is_file()}
    own = IgnoreRules(str(workspace), f"{workspace}/.git/info/exclude", lambda x: files.get(x, b""))
    assert {x for x in paths if own.ignored_at(f"{workspace}/{x}", is_folder=False)} == set(by_git)


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 4])
def test_the_tracked_names_agree_with_git(workspace, algorithm, version):
    listed = shell(
        workspace,
        f"""git init -q --object-format={algorithm}; mkdir d; touch a ab d/{"x" * 200} d/y e late
        git add a ab d e; git add -N late; git update-index --index-version {version}
        git ls-files""",
    )
    assert tracked_names((workspace / ".git/index").read_bytes()) == listed.split()
