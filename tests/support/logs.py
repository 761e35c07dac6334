"""Audit logs written record by record, for tests of the commands that read them."""

from execbroker.audit import AuditLog, exec_fields
from execbroker.audit.fields import request_fields
from execbroker.model import ExecRequest, Verdict


class Story:
    """One session's log. Each method returns the `seq` of the record that it is named for."""

    def __init__(self, target=None, sandbox="bwrap"):
        self.log = AuditLog.create(target, workspace="/srv/app", surface="cli", approvals="ask")
        self.note("sandbox", sandbox=sandbox, gate="trace")

    def note(self, event, **fields):
        return self.log.write(event, fields)

    def run(self, *argv, parent=None, **fields):
        program = f"/srv/app/{argv[0][2:]}" if argv[0][:2] == "./" else f"/usr/bin/{argv[0]}"
        request = ExecRequest(program=program, argv=argv, cwd="/srv/app", pid=7)
        verdict = Verdict(action="run", decided_by="default")
        known = exec_fields(request, verdict, parent=parent, where="sandbox")
        return self.note("exec", **known | {"writable": argv[0][:2] == "./"} | fields)

    def connect(self, by, host, port=443, action="allow", failure=None, **fields):
        known = {"rule": None, "decided_by": "rule", "approval": None, "reason": ""} | fields
        seq = self.note("connect", exec=by, pid=7, host=host, port=port, action=action, **known)
        if action == "allow":
            end = {"received": 0, "failure": failure} if failure else {"received": 2_500_000}
            self.note("disconnect", connect=seq, sent=900, duration=0.25, **end)
        return seq

    def open(self, by, host, port=443):
        """A connection to an opened host, which is left open."""
        known = {"rule": "a.rules:1", "decided_by": "rule", "approval": None, "opened": True}
        return self.note("connect", exec=by, pid=7, host=host, port=port, action="allow", **known)

    def request(self, by, request, action="allow", connect=None, **fields):
        known = {"rule": None, "decided_by": "rule", "approval": None} | fields
        sent = request_fields(request, "")
        return self.note("request", connect=connect, exec=by, action=action, **sent | known)

    def end(self):
        self.log.seal()
        return self.log.path


def incident():
    """An install script changes a build file, drops two binaries and tries a host."""
    story = Story()
    shell = story.run("bash", "-c", "npm install && git push # " + "long " * 250)
    npm = story.run("npm", "install", parent=shell)
    story.connect(npm, "index.example", rule="team.rules:1")
    script = story.run("sh", "postinstall.sh", parent=npm)
    story.note("file", exec=script, path="/srv/app/Makefile", change="modify")
    story.note("file", exec=script, path="/srv/app/.git/config", change="modify", refused=True)
    story.note("file", exec=script, path="x.part", change="rename", to="x")
    first = story.run("./x", parent=script, sha256="a" * 64)
    story.connect(first, "paste.example", action="deny", decided_by="default")
    second = story.run("./x", parent=script, sha256=None)
    story.note("exit", exec=second, status=0, duration=0.1)
    story.note("program", exec=second, program="/srv/app/x", sha256="b" * 64)
    story.note("policy", layer="project", files=["/srv/app/.execbroker/rules/a.rules"])
    story.note("question", question="q", pid=7, where="host")
    story.note("answer", question="q", approval="approved", user="alice", via="inbox")
    terms = {"action": "escalate", "where": "host", "approval": "approved", "decided_by": "person"}
    story.run("git", "push", parent=shell, **terms)
    story.end()
    return story
