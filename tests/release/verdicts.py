"""Prints what `execbroker check` says of some commands and hosts, as JSON."""

import io
import json
import os
import shlex
from contextlib import redirect_stdout

from execbroker import Settings
from execbroker.cli.main import main

COMMANDS = """ls -l; git status; git fetch; git push origin main; git -C app push; git-lfs push;
git-lfs ls-files; gh pr list; gh --version; gh auth git-credential; ssh server.example; ssh -V;
gpg --status-fd=2 -bsau KEY; gpg --verify file; ssh-keygen -Y sign -n git; ssh-keygen -l;
npm publish; npm install; pip install app; uv publish; uv sync; cargo publish; cargo build;
gdb app; strace ls; docker ps; docker --version"""
HOSTS = """python.example:443 python.example:80 wheels.example:8443 wheels.example:443
npm.example:443 maven.example:443 other.example:443"""
# The rule's file and line are left out, since a rule may move.
FIELDS = ("action", "ask", "where", "grant", "children", "env", "watch", "reason")


def check(*words):
    with io.TextIOWrapper(io.BytesIO()) as output, redirect_stdout(output):
        assert main(["check", "--json", *words]) == 0
        output.seek(0)
        verdict = json.load(output)
    return {field: verdict[field] for field in FIELDS if field in verdict}


if __name__ == "__main__":
    os.environ["PATH"] = "/example/none"  # Each program is then judged by its name.
    found = {each.strip(): check("--", *shlex.split(each)) for each in COMMANDS.split(";")}
    found |= {host: check("--host", host) for host in HOSTS.split()}
    print(json.dumps(found | {"exposed ports": Settings.load_user().network.expose}))
