"""A working day's servers: registries, Node's releases, and git over HTTP and SSH."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

from support.network import http_server, tcp_server

from . import packages
from .machine import TOKEN

REGISTRIES = [f"{name}.example" for name in ("python", "node", "rust", "go", "java")]
HOSTS = [*REGISTRIES, "conda.example", "git.example", "runtimes.example"]


def _send(request, page, kind="application/json", status=200):
    request.send_response(404 if page is None else status)
    request.send_header("Content-Type", kind)
    request.send_header("Content-Length", str(len(page or b"")))
    request.send_header("Connection", "close")
    request.end_headers()
    if request.command != "HEAD":
        request.wfile.write(page or b"")


class _Sites:
    """`remote` holds the git repositories, and all that is uploaded."""

    def __init__(self, remote):
        self.remote = remote
        names = ("python", "node", "rust", "go")
        self.pages = {f"{name}.example": dict(getattr(packages, name)()) for name in names}

    def get(self, path):
        return lambda request: self.answer(request, path)

    def answer(self, request, path):
        host = request.headers["Host"]
        body = request.rfile.read(int(request.headers["Content-Length"] or 0))
        if host in ("java.example", "conda.example", "runtimes.example"):
            page = getattr(packages, host.removesuffix(".example"))(path)
            _send(request, page, "application/octet-stream")
        elif host == "git.example":
            (self.lfs if "/lfs/" in path else self.git)(request, path, body)
        elif request.command != "PUT":
            kind = "text/html" if path.endswith("/") else "application/json"
            _send(request, self.pages.get(host, {}).get(path), kind)
        elif request.headers["Authorization"] == f"Bearer {TOKEN}":
            (self.remote / "published").write_text(f"{json.loads(body)['name']}\n")
            _send(request, b"{}")
        else:
            _send(request, b"{}", status=401)

    def git(self, request, path, body):
        variables = {
            "GIT_PROJECT_ROOT": str(self.remote),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": path,
            "QUERY_STRING": request.path.partition("?")[2],
            "REQUEST_METHOD": request.command,
            "CONTENT_TYPE": request.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": request.headers["Content-Encoding"] or "",
        }
        said = subprocess.run(
            ["git", "http-backend"], input=body, capture_output=True, env=os.environ | variables
        )
        request.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n" + said.stdout)

    def lfs(self, request, path, body):
        name = path.rpartition("/")[2]
        if name == "batch":
            asked = json.loads(body)
            for each in asked["objects"]:
                link = {"href": f"http://git.example/lfs/{each['oid']}"}
                each["actions"] = {asked["operation"]: link}
            page = json.dumps({"objects": asked["objects"]}).encode()
            _send(request, page, "application/vnd.git-lfs+json")
        elif request.command == "PUT":
            (self.remote / name).write_bytes(body)
            _send(request, b"")
        else:
            _send(request, (self.remote / name).read_bytes())


@contextmanager
def serving(remote):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    options = [f"HostKey={remote}/key", f"AuthorizedKeysFile={remote}/users", "StrictModes=no"]

    def login(sock):
        command = [sshd, "-i", "-f", "/dev/null", *(f"-o{option}" for option in options)]
        subprocess.run(command, stdin=sock, stdout=sock, stderr=subprocess.DEVNULL)

    with http_server(_Sites(remote), port=80), tcp_server(login, port=22):
        yield
