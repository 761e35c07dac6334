"""The company's forge, where every repository is private: git over HTTPS and SSH, and gh."""

from .. import tokens
from ..machine import FETCHED
from .git import KEY, LARGE, OBJECT
from .private import COMPANY, PUBLISHED
from .task import area

URL = "https://forge.example/acme"
REMOTE = f"""git switch -qc topic; echo two >b; git add b; git commit -qm two; git switch -q main
for name in app other; do git clone -q --bare . ../remote/acme/$name.git; done; git branch -qD topic
git remote add origin {URL}/app.git; git fetch -q; git branch -qu origin/main
"""
SSH = f"""{REMOTE}{KEY}ssh-keygen -q -t ed25519 -N '' -f ../remote/key
cp ~/.ssh/id_ed25519.pub ../remote/users
echo "forge.example $(cat ../remote/key.pub)" >~/.ssh/known_hosts
git remote set-url origin git@forge.example:acme/app.git
"""
FAR = "git -C ../remote/acme/app.git"
AHEAD = f"{FAR} branch -f main topic\n"
REFS = f"{FAR} for-each-ref --format='%(refname) %(objectname) %(subject)'; {FAR} fsck"
COMMIT = "git commit -q --allow-empty -m hello"
BRANCH = f"git switch -qc agent/fix; {COMMIT}; git push -u origin agent/fix"
LFS = "git lfs install; git lfs track '*.bin'; git add .; git commit -qm track\n"
# Over SSH, a forge gives Git LFS a token for HTTPS.
AUTHENTICATE = f"""mkdir ../remote/bin; cat >../remote/bin/git-lfs-authenticate <<'END'
#!/bin/sh
echo '{{"href": "{URL}/app.git/info/lfs", "header": {{"Authorization": "Bearer {tokens.FORGE}"}}}}'
END
chmod +x ../remote/bin/*
"""
# git sends a pack of over 1 MB in chunks, after a probe.
NOISE = "head -c 20M /dev/urandom >noise; git add noise; git commit -qm hello\n"

NO_LOGIN = "rm ~/.git-credentials; git config --global --unset credential.helper\n"
NETRC = f"umask 077; echo machine forge.example login me password {tokens.FORGE} >~/.netrc"
HELPER = f"""mkdir -m 700 ~/.vault; echo {tokens.FORGE} >~/.vault/forge
cat >~/.local/bin/git-credential-vault <<'END'
#!/bin/sh
test "$1" = get && grep -qx host=forge.example || exit 0
echo username=me; echo "password=$(cat ~/.vault/forge)"
END
chmod +x ~/.local/bin/git-credential-vault; git config --global credential.helper vault"""
RECENT_GH = f"cp {FETCHED}/managers/gh ~/.local/bin"

OWN_BRANCHES = 'git_push("forge.example/acme/*", branches=["agent/*"])\n'
OTHER = ["GET forge.example/acme/other.git/info/refs"]
# Git LFS sends all its files before git names a ref.
LFS_UPLOAD = "POST forge.example/acme/app.git/info/lfs/objects/batch"
GRAPHQL = "POST forge.example/api/graphql"
CREATE = "gh pr create --head topic --title hello --body text"


def pushes(*refs):
    return [f"push forge.example/acme/app: {', '.join(refs)}"]


def pull(name, login="", before="", **more):
    before += REMOTE + AHEAD + login
    return task(name, "git pull; cat b", before=before, shows="two", **more)


task = area("Private forge", files={"a": "hello\n"}, before=REMOTE)
push = area("Private forge", files={"a": "hello\n"}, before=REMOTE, after=REFS)
gh = area("gh", files={"a": "hello\n"}, before=REMOTE)

TASKS = [
    pull("pull"),
    pull("pull-netrc", NO_LOGIN + NETRC),
    pull("pull-own-helper", NO_LOGIN + HELPER),
    pull("pull-gh-as-helper", NO_LOGIN + "gh auth setup-git"),
    pull(
        "pull-own-authority",
        before=f"git config --global http.sslCAInfo {COMPANY}\n",
        company_trusted=False,
    ),
    task("clone-another", f"git clone -q {URL}/other.git; cat other/a", asks=OTHER),
    push("push", BRANCH, asks=pushes("create refs/heads/agent/fix")),
    push("push-large", "git push -q", before=REMOTE + NOISE, asks=pushes("update refs/heads/main")),
    push(
        "push-deletion",
        "git push origin :topic",
        shows="[deleted]",
        asks=pushes("delete refs/heads/topic"),
    ),
    push(
        "push-with-tag",
        f"{COMMIT}; git tag -am one v1; git push --follow-tags",
        shows="refs/tags/v1",
        asks=pushes("update refs/heads/main", "create refs/tags/v1"),
    ),
    push(
        "push-rejected",
        f"{COMMIT}; git push",
        before=REMOTE + AHEAD,
        status=1,
        shows="[rejected]",
    ),
    task(
        "lfs-pull",
        "git pull -q; cat a.bin",
        before=REMOTE + LFS + LARGE + "git push; git reset --hard HEAD~; rm -r .git/lfs",
    ),
    task(
        "lfs-push",
        "git push -q",
        before=REMOTE + LFS + "echo two >b.bin; " + LARGE,
        after=f"cat ../remote/{OBJECT}",
        asks=[LFS_UPLOAD, *pushes("update refs/heads/main")],
        noise=r"Uploading LFS objects: .*\n",
    ),
    push("ssh-push", BRANCH, before=SSH, asks=pushes("create refs/heads/agent/fix")),
    push(
        "ssh-push-large", "git push -q", before=SSH + NOISE, asks=pushes("update refs/heads/main")
    ),
    task(
        "ssh-lfs-push",
        "git push -q",
        before=SSH + AUTHENTICATE + NO_LOGIN + LFS + "echo two >b.bin; " + LARGE,
        after=f"cat ../remote/{OBJECT}",
        # Git LFS first lists the remote's refs, and a read over SSH asks.
        asks=[
            "git-upload-pack forge.example/acme/app.git",
            LFS_UPLOAD,
            *pushes("update refs/heads/main"),
        ],
        noise=r"Uploading LFS objects: .*\n",
    ),
    task(
        "ssh-clone-another",
        "git clone -q git@forge.example:acme/other.git; cat other/a",
        before=SSH,
        asks=["git-upload-pack forge.example/acme/other.git"],
    ),
    gh(
        "rest",
        "gh api --hostname forge.example repos/acme/app --jq .description",
        asks=["GET forge.example/api/v3/repos/acme/app"],
    ),
    gh("query", "gh pr list --json number,title", asks=[GRAPHQL]),
    gh(
        "variable",
        "gh pr list --json number,title",
        before=REMOTE + "rm ~/.config/gh/hosts.yml",
        env={"GH_HOST": "forge.example", "GH_ENTERPRISE_TOKEN": tokens.FORGE},
        asks=[GRAPHQL],
    ),
    # One question is about its queries, and one about the mutation.
    gh("pr-create", CREATE, after=PUBLISHED, shows="user opened hello", asks=[GRAPHQL] * 2),
    gh(
        "recent-pr-create",
        CREATE,
        installs=RECENT_GH,
        managers="gh",
        after=PUBLISHED,
        shows="user opened hello",
        asks=[GRAPHQL] * 2,
    ),
]
