"""The guide to an incident is run as written, and prints what it says."""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

from support import ROOT
from support.network import isolated

PAGE = (ROOT / "docs/guides/audit.md").read_text()
GUIDE = PAGE.partition("\n## Look into an incident\n")[2].partition("\n## ")[0]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def shell(commands, cwd):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONUTF8": "1"}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "encoding": "utf-8"}
    done = subprocess.run(["bash", "-ec", commands], cwd=cwd, env=env, timeout=100, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@isolated
def test_each_question_takes_one_command(workspace):
    (staging,), (transcript,) = blocks(GUIDE, "sh"), blocks(GUIDE, "console")
    shell(staging, workspace)
    printed = ""
    for question in transcript.split("\n\n"):
        _title, command, *expected = question.splitlines()
        assert re.fullmatch(r"\$ execbroker audit [^|;&]*", command)
        printed += (output := shell(command.removeprefix("$ "), workspace / "app"))
        for line in expected:
            assert re.search(".*".join(map(re.escape, line.split("…"))), output), (line, output)
    digest = hashlib.sha256(Path("/bin/true").read_bytes()).hexdigest()
    assert f"sha256 {digest[:12]}" in printed
    assert digest in (workspace / "incident.html").read_text()
