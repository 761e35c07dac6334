"""Git LFS on an SSH remote, whose server gives a token for HTTPS."""

import json
import shutil

import pytest

from execbroker import BrokerError
from execbroker.network.ssh.lfs import without_tokens
from support import hosts, records, require, script
from support.hosts import traced
from support.network import isolated
from support.opened import response, site, trusted
from support.repositories import git
from support.ssh import forge

notices, serve = hosts.notices, hosts.serve

TOKEN = "dummy0lfs0token0Zq8Xw7Vu6Ts5"
HEADER = {"Authorization": f"RemoteAuth {TOKEN}"}
ADDRESS = "https://a.example/acme/app.git/info/lfs"
RULES = 'starter()\ngit_push("a.example/acme/*", branches=["agent/*"])'


@pytest.mark.heavy
@traced
@isolated
async def test_files_go_up_and_down_and_the_token_stays_in_the_broker(
    serve, scratch, home, workspace, outside, logs
):
    require(shutil.which("git-lfs"), "needs git-lfs")
    stored = {}

    def answer(got, sock):
        name = got.target.rpartition("/")[2]
        if got.headers.get("authorization") != HEADER["Authorization"]:
            return response(status=401)
        if name == "batch":
            asked = json.loads(got.body)
            for each in asked["objects"]:
                link = {"href": f"{ADDRESS}/objects/{each['oid']}", "header": HEADER}
                each["actions"] = {asked["operation"]: link}
            body = json.dumps({"objects": asked["objects"]}).encode()
            head = b"HTTP/1.1 200 OK\r\nContent-Type: application/vnd.git-lfs+json\r\n"
            return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
        if got.method == "PUT":
            stored[name] = got.body
        return response(stored[name]) if name in stored else response(status=404)

    with forge(scratch, home, workspace) as server, site(trusted(outside), answer):
        printed = json.dumps({"href": ADDRESS, "header": HEADER, "expires_in": 600, "x": TOKEN})
        script(server.folder / "bin/git-lfs-authenticate", f"echo '{printed}'")
        script(server.folder / "bin/git-lfs-transfer", "touch ~/transferred")
        git(workspace, "remote", "set-url", "origin", "git@a.example:acme/app.git")
        server.configure("Host a.example\nProxyCommand ssh -W 127.0.0.1:22 git@jump.example")
        git(workspace, "lfs", "install")
        result = await serve(RULES).exec(
            """set -e; export GIT_TRACE=1 GIT_CURL_VERBOSE=1 LFS_DEBUG_HTTP=1
            git lfs track large; echo content >large; git add .; git commit -m large
            git push origin main:agent/fix
            git clone -b agent/fix git@a.example:acme/app.git again; cat again/large
            ssh git@a.example git-lfs-authenticate acme/app.git upload | cat""",
            timeout=100,
        )
        assert result.exit_code == 0, result.stderr.decode()[-3000:] + str(result.hint)
        assert not (server.folder / "transferred").exists()
    assert list(stored.values()) == [b"content\n"] and b"content\n{" in result.stdout
    assert b'"RemoteAuth ' in result.stdout
    seen = result.stdout + result.stderr + json.dumps(records(logs)).encode()
    assert TOKEN.encode() not in seen


@pytest.mark.parametrize(
    "answer",
    [
        TOKEN,
        {"header": HEADER},
        {"href": f"https://a:{TOKEN}@a.example/"},
        {"href": f"{ADDRESS}?token={TOKEN}"},
        {"href": ADDRESS, "header": {"A": f"{TOKEN}\r\nB: b"}},
        {"href": ADDRESS, "header": {"A": [TOKEN]}},
    ],
)
def test_an_answer_whose_token_cannot_be_kept_back_is_not_passed_on(answer):
    with pytest.raises(BrokerError) as failure:
        without_tokens(json.dumps(answer).encode(), None)
    assert TOKEN not in str(failure.value)
