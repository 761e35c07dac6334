"""git, with SSH, LFS and signing."""

from .task import area

REMOTE = """git switch -qc topic; echo two >b; git add b; git commit -qm two; git switch -q main
for name in app lib; do git clone -q --bare . ../remote/$name.git; done; git branch -qD topic
git remote add origin https://git.example/app.git; git fetch -q; git branch -qu origin/main
"""
KEY = "mkdir -m 700 ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519\n"
SSH = f"""{REMOTE}{KEY}ssh-keygen -q -t ed25519 -N '' -f ../remote/key
cp ~/.ssh/id_ed25519.pub ../remote/users
echo "git.example $(cat ../remote/key.pub)" >~/.ssh/known_hosts
git remote set-url origin git@git.example:app.git
"""
AHEAD = "git -C ../remote/app.git branch -f main topic\n"
LFS = """git config lfs.url https://git.example/lfs; git lfs install; git lfs track '*.bin'
git add .; git commit -qm track
"""
LARGE = "echo hello >a.bin; git add .; git commit -qm large\n"
GPG = "gpg -q --batch --passphrase '' --quick-gen-key 'Test <test@git.example>' ed25519"
SIGNERS = """git config gpg.format ssh; git config user.signingKey ~/.ssh/id_ed25519.pub
echo "test@git.example $(cat ~/.ssh/id_ed25519.pub)" >~/signers
git config {} gpg.ssh.allowedSignersFile ~/signers"""
TOPIC = "git switch -qc topic; echo two >a; git commit -qam two; git switch -q main\n"
HISTORY = "for n in 1 2 3 4; do echo $n >a; git commit -qam $n; done\n"
# A fetch from the workspace's own remote asks nothing. This is another repository on its host.
LIBRARY = ["GET git.example/lib.git/info/refs"]
LFS_BATCH = "POST git.example/lfs/objects/batch"
OBJECT = "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03"

task = area("git", files={"a": "hello\n"})

TASKS = [
    task(
        "commit", "echo more >>a; git status; git diff; git commit -am two; git commit --amend -m 2"
    ),
    task(
        "branches",
        "git switch -c x; git branch -m y; git switch -; git branch -d y; git tag -am v v1",
        shows="Deleted",
    ),
    task(
        "switch-to-a-remote-branch",
        "git switch topic; git status -sb",
        before=REMOTE,
        shows="...origin/topic",
    ),
    task("config", "git config user.name hello; git config user.name; git config pull.rebase true"),
    task(
        "config-that-runs",
        "git config core.fsmonitor ./hello; cat .git/config",
        asks=["change .git/config"],
    ),
    task(
        "config-global",
        "git config --global pull.rebase true; git config pull.rebase",
        before="mkdir ~/.config/git; cp ~/dotfiles/identity $_/config; rm ~/.gitconfig",
        shows="true",
        needs=("--write={HOME}/.config/git",),
        asks=["change ../../.config/git/config"],
        opens=(".config/git",),
    ),
    task("stash", "echo x >a; echo y >b; git stash -u; cat a; git stash pop; git clean -fd"),
    task(
        "merge-conflict",
        "echo three >a; git commit -qam three; git merge topic",
        before=TOPIC,
        status=1,
        shows="CONFLICT",
    ),
    task(
        "rebase",
        "GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/' git rebase -qi HEAD~3; git log --oneline",
        before=HISTORY,
        shows="start",
    ),
    task(
        "pick-and-revert",
        "git cherry-pick topic; git revert --no-edit HEAD; git reset --hard HEAD~2; cat a",
        before=TOPIC,
    ),
    task(
        "bisect",
        "git bisect start HEAD HEAD~4; git bisect run grep -q '[12]' a; git bisect reset",
        before=HISTORY,
        shows="first bad",
    ),
    task(
        "worktree",
        "git worktree add trees/x",
        "git -C trees/x commit --allow-empty -m hello; git worktree remove trees/x",
    ),
    task(
        "worktree-beside",
        "git worktree add ../trees/x; cat ../trees/x/a",
        before="mkdir ../trees",
        asks=["run git"],
        opens=("code/trees",),
    ),
    task(
        "gc",
        "git gc -q; git fsck; git count-objects -v; git rev-parse --git-common-dir",
        before=HISTORY,
        shows="packs: 1",
    ),
    task("init", "git init new; cd new; git commit --allow-empty -m hello"),
    task(
        "clone",
        "git clone -q https://git.example/lib.git copy; cat copy/a",
        before=REMOTE,
        asks=LIBRARY,
    ),
    task("clone-to-tmp", 'd=$(mktemp -d); git clone -q . "$d"; cat "$d/a"; rm -rf "$d"'),
    task("pull", "git pull; cat b", before=REMOTE + AHEAD, shows="two"),
    task(
        "remote-add",
        "git remote add up https://git.example/hello; git remote -v",
        asks=["change .git/config"],
    ),
    task(
        "submodule-update",
        "git submodule -q update --init; cat lib/a",
        before=REMOTE
        + """git submodule add https://git.example/lib.git lib; git commit -m lib
        git submodule deinit lib; rm -rf .git/modules""",
        asks=["change .git/config", *LIBRARY],
    ),
    task(
        "checkout-of-settings",
        "git switch other; cat .envrc .vscode/tasks.json",
        files={".envrc": "one\n", ".vscode/tasks.json": "{}\n"},
        before="git switch -c other; echo hello | tee .envrc .vscode/*; git commit -am 2; "
        "git switch main",
        asks=["change .envrc .vscode/tasks.json"],
    ),
    task(
        "ssh-push",
        "git switch -qc new; git commit -q --allow-empty -m hello; git push -u origin new",
        before=SSH,
        after="git -C ../remote/app.git log new",
        asks=["push git.example/app: create refs/heads/new"],
    ),
    task(
        "ssh-pull",
        "git pull; cat b",
        before=SSH + AHEAD,
        shows="two",
        asks=["git-upload-pack git.example/app.git"],
    ),
    task("lfs-commit", LARGE + "git lfs ls-files", before=LFS, shows="a.bin"),
    task(
        "lfs-pull",
        "git pull -q; cat a.bin",
        before=SSH
        + LFS
        + LARGE
        + """git push; git reset --hard HEAD~; rm -r .git/lfs
        git remote set-url origin https://git.example/app.git""",
        asks=[LFS_BATCH],
    ),
    task(
        "lfs-push",
        "git push -q",
        before=SSH + LFS + LARGE,
        after=f"cat ../remote/{OBJECT}",
        # Git LFS lists the remote's refs first, and this store is outside the repository's address.
        asks=[
            "git-upload-pack git.example/app.git",
            LFS_BATCH,
            f"PUT git.example/lfs/objects/{OBJECT}",
            "push git.example/app: update refs/heads/main",
        ],
        noise=r"Uploading LFS objects: .*\n",  # It comes and goes in plain bash too.
    ),
    task(
        "gpg-signing",
        "git commit -qS --allow-empty -m two",
        before=GPG,
        after="git log -1 --format=%G?%s",
        shows="Gtwo",
        asks=["run gpg"],
        opens=(".gnupg",),
        unstable=("*/logs/*", "*/heads/main"),
        skipped=(".git/objects",),
    ),
    task(
        "ssh-signing",
        "git commit -qS --allow-empty -m two; git log -1 --format=%G?%s",
        before=KEY + SIGNERS.format("--global"),
        shows="Gtwo",
        asks=["run ssh-keygen"],
    ),
    # A repository's config opens nothing.
    task(
        "ssh-signers-of-one-repository",
        "git log -1 --format=%G?%s; git verify-commit HEAD",
        before=KEY + SIGNERS.format("--local") + "; git commit -qS --allow-empty -m two",
        shows="Gtwo",
        needs=("--read={HOME}/signers",),
        hint="--read {HOME}/signers,",
    ),
    task(
        "sparse-checkout",
        "git sparse-checkout set x; ls; git sparse-checkout disable; ls",
        files={"x/a": "", "hello/a": ""},
    ),
    task(
        "patches",
        "git format-patch -1 topic; git am *.patch; git blame a",
        before=TOPIC,
        shows="two",
    ),
    task(
        "clean-everything",
        "mkdir -p x/y; touch x/y/z; git clean -ffdx; git status --ignored",
        shows="Removing x/",
    ),
    task("add-everything", "git mv a b; echo >c; git add -A; git commit -m hello; git ls-files"),
    task(
        "shallow-clone",
        "git clone -q --depth 1 https://git.example/lib.git copy; cd copy; "
        "git fetch -q --unshallow; cat a",
        before=REMOTE,
        asks=LIBRARY,
    ),
    task(
        "submodule-add",
        "git submodule -q add https://git.example/lib.git lib; cat lib/a",
        before=REMOTE,
        asks=[*LIBRARY, "change .git/config"],
    ),
    task(
        "copy-the-project",
        'd=$(mktemp -d); cp -a . "$d"; git -C "$d" commit --allow-empty -m hello; rm -rf "$d"',
    ),
]
