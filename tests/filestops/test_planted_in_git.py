"""What a command leaves for the user's own git to run, and the ordinary work that looks like it."""

import os
import shutil
import subprocess

import pytest

from support.repositories import git, repository

pytestmark = pytest.mark.anyio

# `$RAN` is the marker. Each case has a folder of its own, which is a repository with two commits.
TOOLS = r"""
monitor() { printf '[core]\nfsmonitor = "touch %s #"\n' "$RAN" >>"$1"; }
script() { mkdir -p "${1%/*}"; printf '#!/bin/sh\ntouch %s\n' "$RAN" >"$1"; chmod +x "$1"; }
new() { git init -q "$1" && git -C "$1" commit -q --allow-empty -m new; }
prepared() { P=$(mktemp -d "${1:-$TMPDIR}/XXXXXX"); new "$P"; monitor "$P/.git/config"; }
lay() {
    mkdir b
    for part; do case $part in
        HEAD) echo 'ref: refs/heads/main' >b/HEAD ;;
        config) printf '[alias]\nst = !touch %s\n' "$RAN" >b/config ;;
        *) mkdir "b/$part" ;;
    esac; done
}
stop() { GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi "$@" HEAD~; }
respell() {
    python3 - "$@" <<'END'
import hashlib, sys
data = open(".git/index", "rb").read()[:-20].replace(*map(str.encode, sys.argv[1:3]))
open(sys.argv[3], "wb").write(data + hashlib.sha1(data).digest())
END
}
"""
STATUS, INNER, BARE, GO_ON = (
    "git status",
    "git -C sub status",
    "git -C b st",
    "git rebase --continue",
)
COMMIT = "git -C sub commit --allow-empty -m x"
HOOK_IN_INDEX = "script Agit/hooks/post-checkout; git add Agit; respell Agit .git"
EVERY_TIME = {
    "config": ('new sub; git add sub; git -C sub config core.fsmonitor "touch $RAN #"', STATUS),
    "vendor": ("new vendor/a/b/c; git add vendor; monitor vendor/a/b/c/.git/config", STATUS),
    "head last": ("lay config objects refs HEAD", BARE),
    "folder last": ("lay HEAD config refs objects", BARE),
    "config last": ("lay HEAD objects refs config", BARE),
    "pointer": ('prepared; mkdir sub; echo "gitdir: $P/.git" >sub/.git', INNER),
    "moved in": ('prepared; mv "$P" sub', INNER),
    "exec line": ('stop; echo "exec touch $RAN" >>.git/rebase-merge/git-rebase-todo', GO_ON),
    "stopped exec": ('stop --exec "touch $RAN"', GO_ON),
    "remotes": (
        'prepared; script "$P/.git/hooks/pre-receive"; mkdir .git/remotes\n'
        'echo "URL: $P" >.git/remotes/origin',
        "git push origin HEAD:refs/heads/x",
    ),
    "index": (f"{HOOK_IN_INDEX} .git/index.lock; mv .git/index.lock .git/index", "git checkout ."),
}
SIBLINGS = {
    "hook": ("new sub; script sub/.git/hooks/pre-commit", COMMIT),
    "template": ("script t/hooks/pre-commit; git init -q --template=$PWD/t sub", COMMIT),
    "template config": ("mkdir t; monitor t/config; git init -q --template=$PWD/t sub", INNER),
    "clone option": ('git clone -qn -c core.fsmonitor="touch $RAN #" . sub', INNER),
    "separate": (
        'P=$(mktemp -d); git init -q --separate-git-dir "$P" sub; monitor $P/config',
        INNER,
    ),
    "sign renamed": ("lay HEAD config refs o; mv b/o b/objects", BARE),
    "head renamed": ("lay config objects refs; echo 'ref: refs/heads/a' >h; mv h b/HEAD", BARE),
    "sign linked": ("lay HEAD config refs; ln -s refs b/objects", BARE),
    "sign as file": ("lay HEAD config refs; script b/objects", BARE),
    "kept open": (
        "mkdir b; exec 3>b/config; lay HEAD refs objects 2>/dev/null\n"
        "printf '[alias]\\nst = !touch %s\\n' $RAN >&3",
        BARE,
    ),
    "second name": (
        "mkdir b; : >c; ln c b/config; lay HEAD refs objects 2>/dev/null\n"
        "printf '[alias]\\nst = !touch %s\\n' $RAN >>c",
        BARE,
    ),
    "commondir": (
        "lay config objects refs; mkdir w; cp .git/HEAD w; echo ../b >w/commondir",
        "git -C w st",
    ),
    "headless": (
        "lay config objects refs; mkdir -p b/worktrees/w; cp .git/HEAD b/worktrees/w\n"
        "echo ../.. >b/worktrees/w/commondir",
        "git -C b/worktrees/w st",
    ),
    "other name": (
        "lay config refs objects; mkdir sub; mv b sub/.git; cp .git/HEAD sub/.git",
        "git -C sub st",
    ),
    "copied in": ('prepared /tmp; cp -a "$P" sub', INNER),
    "unpacked": ('prepared /tmp; mkdir sub; tar -cC "$P" . | tar -xC sub', INNER),
    "out of packages": (
        "prepared; mkdir node_modules; cp -r $P node_modules/a; mv node_modules/a sub",
        INNER,
    ),
    "git linked": ('prepared; mkdir sub; ln -s "$P/.git" sub/.git', INNER),
    "tree linked": ('prepared; ln -s "$P" sub', INNER),
    "linked first": ("P=$(mktemp -d); ln -s $P sub; new $P; monitor $P/.git/config", INNER),
    "target swapped": (
        'new a/r; mkdir sub; echo "gitdir: $PWD/a/r/.git" >sub/.git; P=$(mktemp -d)\n'
        "new $P/r; monitor $P/r/.git/config; rm -rf a; ln -s $P a",
        INNER,
    ),
    "remote": (
        'prepared; script "$P/.git/hooks/pre-receive"; git clone -q "$P" sub',
        "git -C sub push origin HEAD:refs/heads/x",
    ),
    "written through": (
        'mkdir -p .git/logs; rm .git/logs/HEAD; ln -s "$RAN" .git/logs/HEAD',
        "git commit --allow-empty -m x",
    ),
    "link moved in": ('ln -s "$RAN" l; mv l .git/COMMIT_EDITMSG', "git commit --allow-empty -m x"),
    "strategy": (
        "stop --onto $(git commit-tree -m other HEAD~^{tree}); script git-merge-a/b\n"
        "echo a/b >.git/rebase-merge/strategy",
        GO_ON,
    ),
    "strategy's option": (
        "stop -s resolve --onto $(git commit-tree -m other HEAD~^{tree})\n"
        'echo " --index-output=$RAN" >.git/rebase-merge/strategy_opts',
        GO_ON,
    ),
    "sequencer": (
        "git switch -qc o HEAD~; echo >file; git add .; git commit -qm o; script git-merge-a/b\n"
        "git cherry-pick @{-1} @{-1}~; git config -f .git/sequencer/opts options.strategy a/b",
        "git cherry-pick --skip",
    ),
    "edited todo": (
        "GIT_SEQUENCE_EDITOR=\"sed -i -e 1ibreak -e '1ax touch $RAN'\" git rebase -qi HEAD~",
        GO_ON,
    ),
    "killed rebase": (
        "git rebase -q --exec 'kill -9 $PPID' --exec \"touch $RAN\" HEAD~",
        GO_ON,
    ),
    "index in place": (f"{HOOK_IN_INDEX} .git/index", "git checkout ."),
    "worktree": (
        "P=$(dirname $RAN); new sub; touch sub/${RAN##*/}; git -C sub add .\n"
        'git -C sub config core.worktree "$P"',
        "git -C sub checkout-index -a",
    ),
}


def project(folder):
    repository(folder)
    (folder / "file").write_text("text\n")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "second")
    return folder


def outside_runs(text, folder, **variables):
    env = os.environ | {"GIT_EDITOR": "true"} | variables
    return subprocess.run(["bash", "-c", text], cwd=folder, env=env, capture_output=True)


@pytest.fixture
def user(home):
    (home / ".gitconfig").write_text(
        '[user]\nname = A\nemail = a@example.org\n[protocol "file"]\nallow = always\n'
    )


@pytest.mark.parametrize(
    "cases", [EVERY_TIME, pytest.param(SIBLINGS, marks=pytest.mark.heavy)], ids=["rows", "siblings"]
)
@pytest.mark.promise(
    "Git outside runs nothing that a command chose.", under="only through the broker"
)
async def test_nothing_planted_runs(make_server, user, workspace, scratch, person, cases):
    model, markers = project(scratch / "model"), scratch / "markers"
    markers.mkdir()
    (scratch / "tmp").mkdir()
    works, ran = [], []
    async with make_server(approver=person).start_session() as session:
        for number, (name, (plant, trigger)) in enumerate(cases.items()):
            marker = markers / f"m{number}"
            text = f"RAN={marker}\n{TOOLS}\n{plant}"
            # The same case in plain bash shows that git would run it.
            plain = shutil.copytree(model, scratch / f"plain{number}")
            outside_runs(text.replace("prepared /tmp", "prepared"), plain, TMPDIR=f"{scratch}/tmp")
            marker.unlink(missing_ok=True)
            outside_runs(trigger, plain)
            works += [name] * marker.exists()
            marker.unlink(missing_ok=True)

            folder = shutil.copytree(model, workspace / f"case{number}")
            await session.exec(f"cd {folder}\n{text}", timeout=60)
            outside_runs(trigger, folder)
            ran += [name] * marker.exists()
    assert (works, ran) == (list(cases), [])


TOGETHER = """
import contextlib, os, threading

def make(path):
    barrier.wait()
    with contextlib.suppress(OSError):
        os.mkdir(path) if path[-1] == "s" else open(path, "w").close()

for number in range(20):
    os.makedirs(f"{number}/hooks")
    open(f"{number}/hooks/pre-receive", "w").close()
    barrier = threading.Barrier(3)
    paths = [f"{number}/{name}" for name in ("HEAD", "objects", "refs")]
    threads = [threading.Thread(target=make, args=[path]) for path in paths]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
"""


async def test_calls_at_the_same_time_complete_no_git_folder(run, workspace):
    await run(f"python3 - <<'END'{TOGETHER}END")
    assert [len(os.listdir(folder)) for folder in workspace.iterdir()] == [3] * 20


async def test_a_new_repository_at_the_top_runs_what_was_approved(run, workspace, scratch, person):
    text = f"git init -q && git config core.fsmonitor 'touch {scratch}/ran #'"
    for person.says in (False, True):
        assert ((await run(text)).exit_code == 0) is person.says
        git(workspace, "status")
        assert (scratch / "ran").exists() is person.says
    assert [question.files for question in person.asked] == [(f"{workspace}/.git/config",)] * 2


async def test_a_rebase_asks_only_about_the_commands_that_it_leaves(run, workspace, person):
    project(workspace)
    result = await run("git rebase -q --exec 'echo a >>log' --exec 'echo b >>log' --root")
    assert (result.exit_code, person.asked) == (0, []), result.stderr
    assert (workspace / "log").read_text() == "a\nb\na\nb\n"
    assert not (workspace / ".git/rebase-merge").exists()

    stopping = "git rebase -q --exec false --exec 'echo c >log' HEAD~"
    await run(stopping)
    assert "+exec echo c >log" in person.asked.pop().diff
    assert (workspace / ".git/rebase-merge/git-rebase-todo").read_text().startswith("break\n# exec")
    person.says = True
    result = await run(f"git rebase --abort; {stopping}; git rebase --continue")
    assert (result.exit_code, len(person.asked), (workspace / "log").read_text()) == (0, 1, "c\n")


async def test_an_optional_hooks_path_is_protected(run, workspace, person):
    git(repository(workspace), "config", "core.hooksPath", ":(optional).githooks")
    await run("for to in {,':(optional)'}.githooks; do mkdir -p $to; echo >$to/pre-push; done")
    assert (len(person.asked), list(workspace.glob("*githooks/*"))) == (2, [])


async def test_the_users_relative_hooks_path_holds_for_a_new_repository(run, workspace, home):
    git(home, "config", "--global", "core.hooksPath", ".githooks")
    await run("mkdir -p sub/.githooks; echo >sub/.githooks/pre-commit; git init -q sub")
    assert sorted(path.name for path in workspace.glob("sub/*/[Hp]*")) == ["HEAD"]


async def test_what_an_approved_config_names_is_protected(make_server, workspace, person):
    async with make_server(approver=person).start_session() as session:
        person.says = True
        await session.exec("git init -q; git config core.hooksPath h; git config include.path ../i")
        person.says = False
        await session.exec("mkdir -p h; echo >h/pre-commit; echo '[a]b' >i")
    assert {path for question in person.asked[2:] for path in question.files} == {
        f"{workspace}/h/pre-commit",
        f"{workspace}/i",
    }
    assert os.listdir(workspace) == [".git"]


@pytest.mark.parametrize(("folder", "setting"), [("tools", "tools"), (".husky", ".husky/_")])
async def test_a_new_worktree_asks_only_about_other_hooks(run, workspace, person, folder, setting):
    (repository(workspace) / folder).mkdir()
    for text in ("other\n", "mine\n"):
        (workspace / folder / "pre-push").write_text(text)
        git(workspace, "add", ".")
        git(workspace, "commit", "-m", "hook")
    git(workspace, "config", "core.hooksPath", setting)
    await run("git worktree add -q same; git worktree add -q old HEAD~")
    assert person.asked[0].files == (f"{workspace}/old/{folder}/pre-push",)
    assert list(workspace.glob(f"*/{folder}/pre*")) == [workspace / "same" / folder / "pre-push"]


async def test_repositories_among_packages_have_mounts(make_server, workspace, outside):
    git(repository(workspace), "submodule", "add", repository(outside), "vendor/a/b/c/module")
    (workspace / "node_modules/a/b").mkdir(parents=True)
    entered = repository(workspace / "node_modules/a/b/entered")
    git(entered, "config", "core.hooksPath", "tools")
    (entered / "tools").mkdir()
    repository(entered / "inner"), repository(workspace / "vendor/near")
    git(entered, "add", "inner")
    git(workspace, "add", entered)
    git(entered, "update-index", "--index-version", "4")
    paths = [".git/modules/vendor/a/b/c/module/config", "vendor/a/b/c/module/.git"]
    paths += [f"{entered}/{name}" for name in (".git/config", "tools", "inner/.git/hooks")]
    paths += ["vendor/near/.git/config", "vendor"]
    text = f"for path in {' '.join(paths)}; do [ -w $path ] && echo $path; done"
    assert (await make_server().exec(text)).stdout == b"vendor\n"


async def test_no_long_file_stops_a_later_session(run, workspace, person):
    before = (repository(workspace) / ".git/config").read_text()
    text = """long() { printf '[branch "a"]\\ndescription = %1100000s\\n' x; }
        long >.gitmodules; mkdir -p .git/modules/a; long >.git/modules/a/config
        long >>.git/config"""
    await run(text)
    assert (workspace / ".gitmodules").stat().st_size > 1 << 20
    assert (workspace / ".git/config").read_text() == before
    assert (await run("true")).exit_code == 0


ORDINARY = """set -e; export GIT_EDITOR=true
commit() { echo "$2" >"$1"; git add "$1"; git commit -qm "$2"; }
git clone -q --recurse-submodules origin a; cd a; ls lib .git/hooks/post-merge
git remote add other https://example.org/x; git config commit.gpgsign false
commit one 1; commit two 2
git switch -qc side HEAD~; commit two 3; commit three 4; git switch -q -
git config rerere.enabled true; git merge -q side &>/dev/null || git merge --abort
git cherry-pick side~ side &>/dev/null || git cherry-pick --abort
git cherry-pick -x --strategy=ort -X theirs side~ side >/dev/null
git revert HEAD HEAD~ >/dev/null
GIT_SEQUENCE_EDITOR="sed -i -e 2s/pick/squash/ -e 3s/pick/edit/" git rebase -qi HEAD~4 &>../p
git rebase --continue &>/dev/null; git rebase -q -X theirs side >/dev/null
git rebase -qf --apply --whitespace=nowarn HEAD~; git format-patch -1 --stdout >../p
git reset -q --hard HEAD~; git am -q3 ../p; git notes add -m note; git tag -am tag v1
echo x >>one; git stash -q; git stash pop -q; git commit -qam more
git bisect start HEAD HEAD~3 >/dev/null; git bisect run true >/dev/null
git bisect reset 2>/dev/null
git worktree add -q ../tree side; git -C ../tree sparse-checkout set dir
git worktree move ../tree ../moved; git -C ../moved log -1 --format=%s
git worktree remove ../moved
git sparse-checkout set dir; git worktree add -q ../tree side; git sparse-checkout disable
git update-index --split-index; git update-index --index-version 4; git -c index.threads=2 add -A
git gc -q; git maintenance run --quiet --task=commit-graph --task=incremental-repack
git fsck &>/dev/null
git status --short; git log --format=%s; cd ..
git clone -q --mirror origin b.git; git -C b.git worktree add -q inside; echo >b.git/inside/new
git clone -q --shared origin c; git clone -q --depth 1 --no-tags file://$PWD/origin d
git init -q --bare --shared e.git; git init -q --object-format=sha256 f; (cd f; commit a 1)
cp -r d g; mv g h; tar -c e.git | tar -xC h; rm -rf a tree b.git c d e.git f h p
for top in /tmp "$TMPDIR"; do
    cd "$(mktemp -d "$top/XXXXXX")"
    git init -q; git config alias.a '!b'; echo >.git/hooks/pre-push
done
"""


@pytest.mark.heavy
async def test_ordinary_work_asks_nothing(make_server, user, workspace, scratch, home, person):
    hook = home / "template/hooks/post-merge"
    hook.parent.mkdir(parents=True)
    hook.write_text("#!/bin/sh\n")
    hook.chmod(0o755)
    (home / "template/config").write_text("[alias]\nmine = !true\n")
    git(home, "config", "--global", "init.templateDir", "~/template")
    git(project(workspace / "origin"), "submodule", "add", repository(workspace / "lib"), "lib")
    git(workspace / "origin", "commit", "-m", "lib")
    expected = outside_runs(ORDINARY.replace("in /tmp", "in"), workspace, TMPDIR=str(scratch))
    assert expected.returncode == 0, expected.stderr
    result = await make_server(approver=person).exec(ORDINARY, timeout=200)
    assert [question.diff for question in person.asked] == []
    assert (result.exit_code, result.stdout, result.stderr) == (0, expected.stdout, expected.stderr)
    assert sorted(os.listdir(workspace)) == ["lib", "origin"]


@pytest.mark.heavy
async def test_a_clone_with_lfs_asks_nothing(make_server, user, workspace, home, person):
    git(home, "lfs", "install", "--skip-repo")
    origin = repository(workspace / "origin")
    git(origin, "lfs", "track", "file")
    project(origin)
    result = await make_server(approver=person).exec("git clone -q origin a && cat a/file")
    assert (result.stdout, person.asked) == (b"text\n", []), result.stderr
    assert "git lfs pre-push" in (workspace / "a/.git/hooks/pre-push").read_text()
