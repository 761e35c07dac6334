"""A tool never takes what the sandbox keeps from it for missing or empty, and then succeeds."""

import json
import re
import shutil

import pytest

from execbroker import PathSettings, Settings
from support.repositories import git, repository

pytestmark = pytest.mark.anyio

TOKEN = "dummy-0123456789abcdef"


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def server(make_server, home):
    (home / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.org\n")

    def make(*hide, grant="", **options):
        rules = grant and f'rule("git", action="escalate", grant=grant({grant}))'
        return make_server(rules, settings=Settings(paths=PathSettings(hide=hide)), **options)

    return make


@pytest.fixture
def run(server):
    async def run(text, *hide, **options):
        result = await server(*hide, **options).exec(text, timeout=120)
        return result.exit_code, (result.stdout + result.stderr).decode()

    return run


def write(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def commit(folder, files):
    write(folder, files)
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "files")


def last_commit(folder):
    return git(folder, "show", "--name-status", "--format=%s").stdout.split()


def status(folder):
    return git(folder, "status", "--short").stdout.splitlines()


@pytest.fixture
def dotfiles(workspace, home):
    npmrc = f"fund=false\n//registry.example/:_authToken={TOKEN}\n"
    files = {"ssh/config": "Host a\n", "npmrc": npmrc, "notes": "old\n", ".gitignore": "id_*\n"}
    commit(repository(workspace), files)
    write(workspace, {"ssh/id_ed25519": TOKEN, "notes": "edited\n"})
    (home / ".npmrc").symlink_to(workspace / "npmrc")
    (home / ".ssh").symlink_to(workspace / "ssh")
    return workspace


@pytest.mark.parametrize(
    "text",
    [
        "git commit -am new",
        "git commit -m new .",
        "git stash && git clean -fd && git stash pop && git add -A && git commit -m new",
    ],
)
async def test_a_commit_of_dotfiles_has_only_the_edited_file(run, dotfiles, text):
    code, said = await run(text)
    assert (code, last_commit(dotfiles), status(dotfiles)) == (0, ["new", "M", "notes"], []), said
    assert (dotfiles / "ssh/id_ed25519").read_text() == TOKEN


@pytest.mark.parametrize("name", ["ssh/config", "npmrc"])
async def test_a_credential_that_has_changed_is_never_committed_as_gone(run, dotfiles, name):
    write(dotfiles, {name: f"# {TOKEN}\n"})
    attempts = ("commit -am new", "commit -m new .", "add -A", "stash")
    code, said = await run(" || ".join(f"git {words}" for words in attempts))
    assert (code != 0, name in said, TOKEN in said) == (True, True, False), said
    assert sorted(status(dotfiles)) == sorted([" M notes", f" M {name}"])
    assert (await run("git commit -m new notes"))[0] == 0
    assert (last_commit(dotfiles), status(dotfiles)) == (["new", "M", "notes"], [f" M {name}"])


async def test_a_grant_for_dotfiles_elsewhere_commits_no_redacted_copy(run, dotfiles, scratch):
    (other := scratch / "other").mkdir()
    text, grant = f"git -C {dotfiles} commit -m new .", f'write=["{dotfiles}"]'
    code, said = await run(text, grant=grant, workspace=other)
    assert (code != 0, status(dotfiles)) == (True, [" M notes"]), said
    remedy = re.search(r"read=\[.*\]", said)[0]
    code, said = await run(text, grant=f"{grant}, {remedy}", workspace=other)
    assert (code, last_commit(dotfiles), status(dotfiles)) == (0, ["new", "M", "notes"], []), said


@pytest.fixture
def project(workspace):
    commit(repository(workspace), {"app/keys/a.pem": TOKEN, "app/code": "old\n"})
    write(workspace, {"app/code": "edited\n"})
    return workspace


@pytest.mark.parametrize("form", ["--index-version=2", "--index-version=4", "--split-index"])
async def test_a_hidden_folder_is_not_committed_as_deleted(run, project, form):
    git(project, "update-index", form)
    attempts = ("commit -m new .", "-C app commit -m new keys code", "commit -m new '*.pem'")
    code, said = await run(" || ".join(f"git {words}" for words in attempts), "app/keys")
    assert (code != 0, "commit the deletion of" in said) == (True, True), said
    assert status(project) == [" M app/code"]
    text = "git commit -m first app/code && echo again >app/code && git add . && git commit -am new"
    code, said = await run(text, "app/keys")
    assert (code, last_commit(project), status(project)) == (0, ["new", "M", "app/code"], []), said


@pytest.mark.parametrize("grant", ["", 'write=[".git"]'])
async def test_a_patch_that_would_delete_a_hidden_folder_gets_a_notice(run, project, grant):
    told = ("diff HEAD >x.patch", "ls-files -d", "-C app diff -C @ .", "diff-index HEAD -- app")
    _, said = await run("; ".join(f"git {words}" for words in told), "app/keys", grant=grant)
    assert said.count("as deleted only because") == len(told), said
    hinted = "diff HEAD " + re.search(r"add the pathspec (.*)", said)[1]
    quiet = (hinted, "diff", "diff --cached @", "diff @ @", "diff @..@", "diff @ app/code")
    text = " && ".join(f"git {words}" for words in (*quiet, "ls-files"))
    code, said = await run(text, "app/keys", grant=grant)
    assert (code, "deleted" in said, "+edited" in said) == (0, False, True), said


async def test_a_change_in_a_hidden_folder_is_left_out_only_on_purpose(run, project):
    write(project, {"app/keys/a.pem": "changed"})
    refused = ("commit -qam new", "add -u", "add app", "-C app add .", "add '*.pem'", "ci")
    refused += ("commit -im new app",)
    text = " || ".join(f"git -c alias.ci='commit --all -m new' {words}" for words in refused)
    code, said = await run(text, "app/keys")
    assert (code != 0, "leave out a change to" in said) == (True, True), said
    assert status(project) == [" M app/code", " M app/keys/a.pem"]
    text = "git add app/code && git add -A ':!app/keys' && git commit -m all"
    code, said = await run(text, "app/keys")
    assert (code, last_commit(project)) == (0, ["all", "M", "app/code"]), said
    git(project, "update-index", "--skip-worktree", "app/keys/a.pem")
    assert (await run("git add -A", "app/keys"))[0] == 0


async def test_git_with_a_grant_commits_a_hidden_folder_only_if_it_may_read_it(run, project):
    write(project, {"app/keys/a.pem": "changed"})
    text = "git commit -m new . || git commit -am new"
    code, said = await run(text, "app/keys", grant='write=[".git"]')
    assert (code != 0, len(status(project))) == (True, 2), said
    code, said = await run("git commit -am new", "app/keys", grant='read=["app/keys"]')
    assert (code, last_commit(project)[1::2], status(project)) == (0, ["M", "M"], []), said


@pytest.mark.parametrize("hidden", ["app/keys", "app/keys/a.pem"])
async def test_git_and_copiers_fail_on_what_is_hidden(run, project, hidden):
    git(project, "commit", "-am", "edit")
    git(project, "switch", "-c", "other")
    commit(project, {"app/keys/a.pem": "other"})
    git(project, "switch", "-")
    write(project, {"copy/keys/a.pem": "earlier"})
    attempts = (
        "git switch other",
        "git merge other",
        "git restore -s other app",
        "tar cf /tmp/a.tar app",
        "cp -r app /tmp",
        "rsync -a --delete app/ copy",
    )
    _, said = await run("; ".join(f"{text} && echo passed {text}" for text in attempts), hidden)
    assert ("passed" in said, status(project)) == (False, ["?? copy/"]), said
    (project / "copy/keys").chmod(0o700)  # rsync has given it the mode of the hidden folder.
    assert (project / "copy/keys/a.pem").read_text() == "earlier"


async def test_npm_packs_no_hidden_file_as_empty(run, workspace):
    package = json.dumps({"name": "a", "version": "1.0.0"})
    write(workspace, {"package.json": package, "settings": TOKEN})
    code, said = await run("npm pack --offline --no-update-notifier", "settings")
    assert (code != 0, "EACCES" in said, list(workspace.glob("*.tgz"))) == (True, True, []), said


def worktree(repo, path):
    """It has a staged file, which only its git folder knows of."""
    git(repo, "worktree", "add", str(path))
    write(path, {"staged": "work\n"})
    git(path, "add", "staged")
    return path


PRUNE = "git worktree prune; git -c gc.worktreePruneExpire=now gc -q --prune=now"


def is_whole(tree):
    return (status(tree), git(tree, "show", ":staged").stdout) == (["A  staged"], "work\n")


async def test_pruning_takes_only_the_dead_worktree(run, workspace, scratch):
    live = worktree(repository(workspace), scratch / "closed/live")
    shutil.rmtree(worktree(workspace, scratch / "closed/dead"))
    code, said = await run(PRUNE)
    left = [path.name for path in (workspace / ".git/worktrees").iterdir()]
    assert (code, said, left, is_whole(live)) == (0, "", ["live"], True)


async def test_pruning_keeps_worktrees_that_are_out_of_sight(run, workspace, scratch):
    trees = [worktree(repository(workspace), workspace / "private/hidden")]
    trees.append(worktree(workspace, scratch / "closed/disk/linked"))
    (scratch / "closed/disk").rename(scratch / "bigger")
    (scratch / "closed/disk").symlink_to(scratch / "bigger")
    trees.append(worktree(repository(workspace / "nested"), scratch / "closed/of-nested"))
    _, said = await run(f"{PRUNE}; cd nested; {PRUNE}", "private")
    assert all(map(is_whole, trees)), said


async def test_pruning_keeps_a_worktree_that_is_newer_than_the_session(server, workspace, scratch):
    repository(workspace)
    async with server().start_session() as session:
        await session.exec("git status")
        tree = worktree(workspace, scratch / "closed/new")
        await session.exec(PRUNE)
    assert is_whole(tree)


async def test_a_worktree_that_cannot_be_removed_keeps_its_git_folder(run, workspace, scratch):
    tree = worktree(repository(workspace), scratch / "closed/live")
    code, said = await run(f"git worktree remove --force {tree}")
    assert (code != 0, is_whole(tree)) == (True, True), said


async def test_gc_drops_nothing_when_borrowed_objects_are_closed(run, workspace, scratch):
    git(scratch, "clone", "--shared", str(repository(scratch / "lender")), str(workspace))
    commit(workspace, {"mine": "work\n"})
    refs = git(workspace, "log", "--all", "--decorate").stdout
    assert (await run("git gc --prune=now"))[0] != 0
    assert git(workspace, "log", "--all", "--decorate").stdout == refs
    git(workspace, "fsck")


async def test_a_worktree_can_be_moved(run, workspace):
    worktree(repository(workspace), workspace / "a")
    moves = ("move a b", "add c", "move c a", "move b trees", "move trees/b b", "remove a")
    text = " && ".join(["mkdir trees", *(f"git worktree {words}" for words in moves)])
    code, said = await run(f"{text} && git -C b status")
    listed = git(workspace, "worktree", "list", "--porcelain").stdout
    trees = [line for line in listed.splitlines() if line.startswith(("worktree", "prunable"))]
    assert (code, trees) == (0, [f"worktree {workspace}", f"worktree {workspace}/b"]), said
    assert is_whole(workspace / "b")


async def test_a_moved_worktree_stays_protected(run, workspace):
    commit(repository(workspace), {"hooks/pre-commit": "true\n", ".envrc": "true\n"})
    git(workspace, "config", "core.hooksPath", "hooks")
    worktree(workspace, workspace / "a")
    writes = "; ".join(f"echo planted >b/{name}" for name in (".git", ".envrc", "hooks/pre-commit"))
    await run(f"git worktree move a b; {writes}")
    assert is_whole(workspace / "b")


@pytest.mark.promise("Moving a worktree plants no hook.", under="only through the broker")
@pytest.mark.parametrize("config", ["home", "b"])
async def test_a_worktree_is_not_moved_over_hooks(run, workspace, home, config):
    worktree(repository(workspace), workspace / "a")
    if config == "b":
        commit(repository(workspace / "b"), {"file": "text\n"})
        git(workspace, "add", "b")
    file = home / ".gitconfig" if config == "home" else workspace / "b/.git/config"
    git(workspace, "config", "--file", str(file), "core.hooksPath", "tools/hooks")
    plant = "mkdir a/hooks && echo '# planted' >a/hooks/pre-commit"
    _, said = await run(f"test -e b || git init -q b; {plant} && git worktree move a b/tools")
    assert not (workspace / "b/tools/hooks/pre-commit").exists()
    assert (workspace / "a/hooks/pre-commit").exists(), said


async def test_a_worktree_with_a_hidden_file_is_not_moved_into_view(run, workspace):
    write(worktree(repository(workspace), workspace / "a"), {"key": TOKEN})
    code, said = await run("git worktree move a b && cat b/key", "a/key")
    assert (code != 0, TOKEN in said, (workspace / "a/key").exists()) == (True, False, True), said


async def test_npm_does_not_overlook_a_workspace_above(run, workspace, scratch):
    """Its other member is closed. If npm missed the workspace, it would write a lock file here."""
    write(scratch, {"package.json": json.dumps({"workspaces": ["workspace", "other"]})})
    for name in ("workspace", "other"):
        write(scratch / name, {"package.json": json.dumps({"name": name})})
    code, said = await run("npm install --offline --no-update-notifier")
    assert (code != 0, "other/package.json" in said) == (True, True), said
    assert not (workspace / "package-lock.json").exists()
