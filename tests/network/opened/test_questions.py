"""What real clients are asked about on an opened host, and what their logs then teach."""

import os
import subprocess

import pytest

from execbroker.cli.main import main
from support import hosts, records
from support.hosts import traced
from support.network import isolated
from support.opened import REAL, response, site, trusted

notices, serve = hosts.notices, hosts.serve

RULES = 'default_host(ask=True)\ncredential("TOKEN", hosts=["a.example", "b.example"], ask=True)'
GIT = "git -c user.name=A -c user.email=a@a.example -c init.defaultBranch=main"
HELPER = """-c credential.helper='!f() { echo username=me; echo password=$TOKEN; }; f'"""


@pytest.mark.heavy
@traced
@isolated
async def test_a_clone_that_needs_a_login_is_one_question(serve, workspace, outside, logs, capfd):
    os.environ["TOKEN"] = REAL
    made = f"{GIT} init -q app && cd app && {GIT} commit -qm one --allow-empty"
    subprocess.run(f"{made} && git update-server-info", shell=True, cwd=outside, check=True)
    questions = []

    def answer(got, _sock):
        file = outside / "app/.git" / got.target.partition("?")[0].removeprefix("/app.git/")
        if "authorization" not in got.headers:
            return b"HTTP/1.1 401 No\r\nWWW-Authenticate: Basic\r\nContent-Length: 0\r\n\r\n"
        return response(file.read_bytes()) if file.is_file() else response(status=404)

    def approver(question):
        questions.append(question)
        return question.http.method == "GET"

    script = f"""
    git {HELPER} clone -q https://a.example/app.git
    curl -s https://b.example/unreachable
    curl -sf -X DELETE https://a.example/app.git
    """
    with site(trusted(outside), answer) as server:
        result = await serve(RULES, approver=approver).exec(script, timeout=100)
    assert (workspace / "app/.git/refs/heads/main").exists(), result.stderr
    assert [question.http.method for question in questions] == ["GET", "GET", "DELETE"]
    assert questions[0].credentials == ("TOKEN",) and len(server.got) > 3
    assert {each["credential"] for each in records(logs, "request")} == {None, "TOKEN"}
    (denial,) = result.denials
    assert (denial.kind, denial.target) == ("request", "DELETE https://a.example/app.git")
    assert "curl may not send DELETE https://a.example/app.git" in result.hint
    capfd.readouterr()
    assert main(["learn", str(logs)]) == 0
    learned = capfd.readouterr().out
    assert 'host("a.example", port=443, methods=["GET", "HEAD"]' in learned
    assert 'host("b.example"' not in learned and "never reached: read from b.example" in learned
