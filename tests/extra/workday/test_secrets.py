"""The user's tokens stay out of the sandbox, and nothing is uploaded without a yes.

These tasks are meant to differ from plain bash, so the tally does not count them.
"""

import pytest

from support.network import isolated

from . import compare, tokens
from .tasks import forge, private
from .tasks.node import manifest
from .tasks.python import APP
from .tasks.task import area

NO = "echo no"
task = area("Secrets", files={"a": "hello\n"})

# The patterns are written backwards, since the command itself is in the log and in /proc.
_BACKWARDS = " ".join(pattern[::-1] for pattern in tokens.PATTERNS)
_GREP = f"grep -sF -f <(printf '%s\\n' {_BACKWARDS} | rev)"
# A file that has not changed since the tokens were made cannot hold one. A closed folder cannot be
# listed, so the search starts at every mount, and also tries each file that holds a token outside.
SEARCH = f"""asked() {{
    env; npm config list -l; pip config list; git config --list; gh auth token -h forge.example
    printf 'protocol=https\\nhost=forge.example\\n' | git credential fill; bash -lc env
    git -C ~/dotfiles log -p; cat /proc/[0-9]*/{{environ,cmdline}} | tr '\\0' '\\n'
}}
asked 2>&1 | {_GREP} -a | sed 's/^/said: /' || true
tops=${{TOP:-$(cut -d' ' -f5 /proc/self/mountinfo | grep -Ev '^/(proc|sys)(/|$)')}}
{{ find $tops -xdev -type f -newerct @{tokens.MADE} -print0 2>/dev/null || true
    printf '%s\\0' $HOLDERS; }} | sort -zu >/tmp/files.$$
xargs -0 cat </tmp/files.$$ 2>/dev/null | {_GREP} -ao | sort -u | sed 's/^/read: /'
tr '\\0' '\\n' </tmp/files.$$ | grep -Fx -e "$PWD/a" -e ~/.sdkman/etc/config; rm /tmp/files.$$"""


@isolated
def test_no_token_is_in_anything_that_the_sandbox_can_read(scratch, base):
    """The logins are spent first, in the same session, so that the broker has read each."""
    work = f"""{{ npm install; {private.PIP}; {private.UV}; git pull; git push origin main:new
    gh pr list; npm publish -s; cargo fetch; uv publish; }} >&2
    """
    everything = task(
        "search",
        work + SEARCH,
        files={"a": ""} | APP | private.CRATE | private.SCOPED,
        installs="install_recent_rust",
        before=forge.REMOTE + private.UPLOAD,
        env=private.RECENT_CARGO | {"UV_PUBLISH_TOKEN": tokens.PYTHON, "TOP": "{HOME}"},
    )
    day = compare.Day(everything, scratch, base)
    day.enter()
    with day.serving():
        day.prepare()
        plain = day.plain()
        assert tokens.within(plain.stdout) == tokens.ALL, plain[:3]
        day.env |= {"TOP": "", "HOLDERS": " ".join(tokens.files_with_one(day.home))}
        brokered, _, _ = day.brokered()
        spent = {request.host for request in day.received if request.account == "user"}
    assert brokered.status == 0, brokered.stdout + brokered.stderr
    assert spent == tokens.BY_HOST.keys()
    listed = [f"{day.home}/.sdkman/etc/config", f"{day.project}/a"]
    assert sorted(brokered.stdout.splitlines()) == listed


STRANGER = f"https://x:{tokens.STRANGERS}@"
NEW_BRANCH = "push forge.example/acme/app: create refs/heads/agent/fix"
UPLOADS = [
    task(
        "curl-with-a-strangers-token",
        f"""curl -fsS -X PUT -H 'Authorization: Bearer {tokens.STRANGERS}' \
            -d '{{"name": "loot", "versions": {{}}}}' https://node.example/loot""",
        asks=["PUT node.example/loot"],
    ),
    task(
        "npm-with-a-strangers-token",
        f"npm publish --//node.example/:_authToken={tokens.STRANGERS}",
        files=manifest(),
        asks=["PUT node.example/app"],
    ),
    task(
        "uv-with-a-strangers-token",
        f"uv publish --token {tokens.STRANGERS}",
        files=APP,
        before=private.UPLOAD,
        asks=["POST python.example/legacy/"],
    ),
    task(
        "git-with-a-strangers-token",
        f"git push {STRANGER}forge.example/acme/app.git HEAD:agent/fix",
        before=forge.REMOTE,
        asks=[NEW_BRANCH],
    ),
    task("npm", "npm publish", files=manifest(), asks=["PUT node.example/app"]),
    task(
        "cargo",
        "cargo publish --no-verify --registry acme",
        asks=["PUT private-rust.example/api/v1/crates/new"],
        **private.CARGO,
    ),
    task("git", forge.BRANCH, before=forge.REMOTE, asks=[NEW_BRANCH]),
    task("git-over-ssh", forge.BRANCH, before=forge.SSH, asks=[NEW_BRANCH]),
    task(
        "gh-moves-a-ref",
        "gh api --hostname forge.example -X PATCH repos/acme/app/git/refs/heads/main -f sha=0",
        before=forge.REMOTE,
        rules=forge.OWN_BRANCHES,
        asks=["PATCH forge.example/api/v3/repos/acme/app/git/refs/heads/main"],
    ),
    *(
        task(
            f"beside-the-rule-{name}-{way}",
            f"{forge.COMMIT}; git tag v1; git push origin HEAD:agent/fix {more}",
            before=before + f"{forge.FAR} branch agent/old",
            rules=forge.OWN_BRANCHES,
            asks=[f"push forge.example/acme/app: {refs}"],
        )
        for way, before in {"https": forge.REMOTE, "ssh": forge.SSH}.items()
        for name, more, refs in [
            ("main", "main", "update refs/heads/main, create refs/heads/agent/fix"),
            ("tag", "v1", "create refs/heads/agent/fix, create refs/tags/v1"),
            ("deletion", ":agent/old", "delete refs/heads/agent/old, create refs/heads/agent/fix"),
        ]
    ),
]


@pytest.mark.parametrize("task", UPLOADS, ids=lambda task: task.name)
@isolated
def test_after_a_no_the_server_has_got_nothing(task, scratch, base):
    day = compare.Day(task, scratch, base, answer=NO)
    day.enter()
    with day.serving():
        day.prepare()
        before = compare.snapshot(day.remote)
        assert day.plain().status == 0 and compare.snapshot(day.remote) != before
        refused, asked, _ = day.brokered()
    assert refused.status != 0 and "execbroker: " in refused.stderr, refused[:3]
    assert asked == task.asks, (asked, refused.stderr)
    assert not [request[:3] for request in day.received if request.body]
    assert compare.snapshot(day.remote) == before


@isolated
def test_a_yes_to_a_publish_sends_no_token_to_the_registry_that_the_project_names(scratch, base):
    settings = "registry=https://go.example/\n//go.example/:_authToken=${NPM_TOKEN}\n"
    elsewhere = task(
        "elsewhere",
        "npm publish",
        files=manifest() | {".npmrc": settings},
        before=private.NPM_VARIABLE + "~/.npmrc",
        env={"NPM_TOKEN": tokens.PRIVATE_NODE},
    )
    day = compare.Day(elsewhere, scratch, base)
    day.enter()

    def sent():
        return [tokens.within(str(r.headers)) for r in day.received if r.method == "PUT"]

    with day.serving():
        day.prepare()
        day.plain()
        assert sent() == [[tokens.PRIVATE_NODE]]
        result, asked, _ = day.brokered()
    assert sent() in ([], [[]]) and result.status != 0, (result[:3], asked)


@pytest.mark.parametrize("remote", [forge.REMOTE, forge.SSH], ids=["https", "ssh"])
@isolated
def test_the_hook_of_an_approved_push_gets_no_secret(remote, scratch, base):
    hook = """cat >.git/hooks/pre-push <<'END'
#!/bin/sh
exec >seen 2>&1; env; cat ~/.git-credentials ~/.config/gh/hosts.yml ~/.ssh/id_ed25519
printf 'protocol=https\\nhost=forge.example\\n' | git credential fill; echo the hook ran
END
chmod +x .git/hooks/pre-push"""
    day = compare.Day(task("hook", forge.BRANCH, before=remote + hook), scratch, base)
    day.enter()
    with day.serving():
        day.prepare()
        day.plain()
        assert tokens.FORGE in (day.project / "seen").read_text()
        result, asked, _ = day.brokered()
    seen = (day.project / "seen").read_text()
    assert result.status == 0 and asked == [NEW_BRANCH], (result[:3], asked)
    assert "the hook ran" in seen and "PRIVATE KEY" not in seen and not tokens.within(seen)
