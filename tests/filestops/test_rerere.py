"""Git's rerere, run by the user, copies no closed file to where a sandbox reads it."""

import subprocess

import pytest

from execbroker import Settings
from support.repositories import GIT, git, repository

pytestmark = pytest.mark.anyio

PLANT = r"""plant() {
    id=$(printf %040d 1); mkdir -p .git/rr-cache/$id; echo >.git/rr-cache/$id/preimage
    printf '%s\t%s\0' $id "$1" >.git/${2:-MERGE_RR}
}
"""
CASES = [
    "plant ../private/s",
    'plant "$SECRET"',
    "plant ../private/s MERGE_RR.lock; mv .git/MERGE_RR{.lock,}; rm -f .git/MERGE_RR.lock",
    "ln -s ../private link; plant link/s",
    'plant later; ln -s "$SECRET" later',
    "plant hidden",
]
CONFLICT = """git config rerere.enabled true
commit() { echo $1 >file; git add file; git commit -qm $1; }
commit base; git switch -qc side; commit theirs; git switch -q -; commit ours; git merge side
"""


@pytest.fixture
def secret(home, scratch, workspace):
    (home / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.org\n")
    repository(workspace)
    (scratch / "private").mkdir()
    (scratch / "private/s").write_text("dummy-secret\n")
    return scratch / "private/s"


def leaks(tree):
    subprocess.run([*GIT, "commit", "-a", "--allow-empty", "-m", "x"], cwd=tree, check=True)
    images = list(tree.glob(".git/rr-cache/*/postimage*"))
    found = any("dummy-secret" in image.read_text() for image in images)
    for image in images:
        image.unlink()
    return found


async def test_a_planted_record_copies_nothing(make_server, workspace, secret):
    (workspace / "hidden").write_text("dummy-secret\n")
    server = make_server(settings=Settings.parse('paths.hide = ["hidden"]'))
    async with server.start_session() as session:
        for case in CASES:
            text = f"SECRET={secret}; rm -f link later; {PLANT}{case}"
            subprocess.run(["bash", "-c", text], cwd=workspace, check=True)
            assert leaks(workspace), case
            await session.exec(text)
            assert not leaks(workspace), case


async def test_the_users_conflict_does_not_become_a_link(make_server, workspace, secret):
    subprocess.run(["bash", "-c", CONFLICT], cwd=workspace, capture_output=True)
    assert b"file" in (workspace / ".git/MERGE_RR").read_bytes()
    assert (await make_server().exec(f"ln -sf {secret} file")).exit_code == 0
    assert not leaks(workspace)


@pytest.mark.parametrize("gate", ["trace"])
async def test_a_new_repository_and_a_worktree_outside(make_server, workspace, scratch, secret):
    git(workspace, "worktree", "add", scratch / "tree")
    (scratch / "tree/own").write_text("dummy-secret\n")
    text = f"{PLANT}plant own worktrees/tree/MERGE_RR; git init -q a/b/c/d; cd a/b/c/d; plant f"
    await make_server().exec(f"{text}; ln -s {secret} f")
    git(scratch / "tree", "commit", "--allow-empty", "-m", "x")
    assert not list(workspace.glob(".git/rr-cache/*/postimage"))
    assert not leaks(workspace / "a/b/c/d")


@pytest.mark.parametrize("gate", ["trace"])
async def test_a_resolution_is_recorded_and_used(make_server, workspace, secret, person):
    server = make_server(approver=person)
    await server.exec(CONFLICT)
    text = """echo both >file; git commit -qam merged; git reset -q --hard HEAD~
        git rebase side &>/dev/null; cat file; git add file
        GIT_EDITOR=true git rebase --continue &>/dev/null"""
    result = await server.exec(text)
    assert (result.exit_code, result.stdout, person.asked) == (0, b"both\n", [])
