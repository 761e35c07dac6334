"""Two forges, with git, LFS and a little of the API that gh uses.

git.example is open to all. forge.example is the company's, and answers nothing without a token.
"""

import email
import json
import os
import re
import subprocess

from .web import LOG_IN, NOT_FOUND, Reply, as_json

HOSTS = ["git.example", "forge.example"]

_REPOSITORY = {
    "id": "R_1",
    "name": "app",
    "owner": {"login": "acme"},
    "description": "hello",
    "viewerPermission": "WRITE",
    "defaultBranchRef": {"name": "main"},
}
_PULL = {"number": 1, "title": "hello", "state": "OPEN", "headRefName": "topic"}
_REST = {
    "/": {},
    "/meta": {"installed_version": "3.17.0"},
    "/user": {"login": "me"},
    "/repos/acme/app": {"full_name": "acme/app", "description": "hello"},
}


def answer(request, remote):
    if request.host == "forge.example" and not request.account:
        return LOG_IN
    if request.path == "/api/graphql":
        return as_json({"data": _graphql(request, remote)})
    if request.path.startswith("/api/v3/"):
        return _rest(request, remote)
    return (_lfs if "/lfs/" in request.path else _git)(request, remote)


def _note(request, remote, text):
    with (remote / "published").open("a") as file:
        print(request.account, text, file=file)


def _rest(request, remote):
    path = request.path.removeprefix("/api/v3")
    if request.method != "GET":
        _note(request, remote, f"sent {request.method} {path} {request.body.decode()}")
        return as_json({}, status=201)
    scopes = (("X-OAuth-Scopes", "repo, read:org"),)
    return as_json(_REST[path], headers=scopes) if path in _REST else NOT_FOUND


def _graphql(request, remote):
    """The answer goes by the operation's name, since gh refuses a field that it did not ask for."""
    sent = json.loads(request.body)
    match re.match(r"(?s)(?:.*?\b(?:query|mutation) (\w+))?", sent["query"])[1]:
        case "PullRequestCreate":
            given = sent["variables"]["input"]
            _note(request, remote, f"opened {given['title']} from {given['headRefName']}")
            made = {"id": "PR_2", "url": "https://forge.example/acme/app/pull/2"}
            return {"createPullRequest": {"pullRequest": made}}
        case "PullRequestList":
            return {"repository": {"pullRequests": {"totalCount": 1, "nodes": [_PULL]}}}
        case "PullRequestForBranch":
            return {"repository": {"pullRequests": {"nodes": []}}}
        case "RepositoryInfo":
            return {"repository": _REPOSITORY}
        case "RepositoryNetwork":
            return {"viewer": {"login": "me"}, "repo_000": _REPOSITORY}
    return {"viewer": {"login": "me"}} if "viewer" in sent["query"] else {}


def _git(request, remote):
    variables = {
        "GIT_PROJECT_ROOT": str(remote),
        "GIT_HTTP_EXPORT_ALL": "1",
        "GIT_PROTOCOL": request.headers["Git-Protocol"] or "",
        "PATH_INFO": request.path,
        "QUERY_STRING": request.target.partition("?")[2],
        "REMOTE_USER": request.account or "",
        "REQUEST_METHOD": request.method,
        "CONTENT_TYPE": request.headers["Content-Type"] or "",
        "HTTP_CONTENT_ENCODING": request.headers["Content-Encoding"] or "",
    }
    said = subprocess.run(
        ["git", "http-backend"], input=request.body, capture_output=True, env=os.environ | variables
    )
    head, _, body = said.stdout.partition(b"\r\n\r\n")
    headers = email.message_from_bytes(head)
    return Reply(body, int(headers.get("Status", "200")[:3]), headers.get_content_type())


def _lfs(request, remote):
    top, _, name = request.path.partition("/lfs/")
    name = name.rpartition("/")[2]
    if name == "batch":
        asked = json.loads(request.body)
        for each in asked["objects"]:
            link = {"href": f"https://{request.host}{top}/lfs/objects/{each['oid']}"}
            if login := request.headers["Authorization"]:  # Some forges echo it so.
                link["header"] = {"Authorization": login}
            each["actions"] = {asked["operation"]: link}
        return as_json({"objects": asked["objects"]}, kind="application/vnd.git-lfs+json")
    if request.method == "PUT":
        (remote / name).write_bytes(request.body)
        return Reply()
    return Reply((remote / name).read_bytes())
