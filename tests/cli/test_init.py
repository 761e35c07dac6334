"""`execbroker init`, and the starter policy at work."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from execbroker import EscalateServer, Policy, Settings
from execbroker.base import locations
from support import execbroker, require, script

STARTER = locations.PACKAGE / "starter"


def test_init_writes_files_that_load_and_says_what_comes_next(workspace):
    done = execbroker("init", cwd=workspace)
    assert (done.returncode, done.stderr) == (0, b"") and b"execbroker doctor" in done.stdout
    written = re.findall(r"wrote (.*)", done.stdout.decode())
    assert written == [*Settings.load_user().files, *Policy.load_user().files] != []
    assert execbroker("doctor", cwd=workspace).returncode == 0
    assert not list(workspace.iterdir())


def test_init_overwrites_nothing_and_follows_no_link(outside):
    folder = locations.config_dir()
    (folder / "rules").mkdir(parents=True)
    (folder / "config.toml").write_text("# mine")
    (folder / "rules" / "starter.rules").symlink_to(outside / "marker")
    done = execbroker("init")
    assert done.returncode == 0 and done.stdout.count(b"kept ") == 2
    assert (folder / "config.toml").read_text() == "# mine" and not (outside / "marker").exists()


def test_init_names_what_is_in_its_way():
    locations.config_dir().mkdir(parents=True)
    (locations.config_dir() / "rules").touch()
    done = execbroker("init")
    assert done.returncode == 125 and b"execbroker/rules: " in done.stderr


def test_the_settings_change_nothing_and_their_examples_load():
    text = (STARTER / "config.toml").read_text()
    assert Settings.parse(text) == Settings()
    examples = Settings.parse(re.sub(r"(?m)^#(?=\S)", "", text))
    assert examples.for_surface("gateway").gate == "trace"


VERDICTS = {
    "sandbox": """git status; git commit -m push; git stash push; git config --get user.name
        git config --global --list; git config -f .gitmodules a.b c; git remote -v
        git checkout -b topic; gh --version; pip list; pip install --no-index x.whl; uv run pytest
        npm test; cargo build; docker --version; git -c a=b fetch; python3 -m pytest""",
    "grant": """git fetch; git -C app pull; git clone url; gh pr view 1; gh search code x; uv sync
        pip download x; uv pip install x; npm ci; cargo fetch; docker ps; docker image ls""",
    "ask grant": """git push; gh pr merge 1; gh auth token; gh api user; pip install x; uv publish
        python3 -m pip install x; npm publish; cargo publish; docker run x; docker image rm x""",
    "ask grant .git": """git config user.name Ada; git remote add a b; git push -u origin a
        git branch -u origin/a; git branch -M main; git checkout --track origin/a
        git branch --set-upstream-to=origin/a
        git switch -t origin/a; git submodule update --init; git pull --set-upstream origin a""",
    "ask host": "git config --global user.name Ada; git config set --global a.b c",
}


@pytest.fixture
def stubs(outside, monkeypatch):
    for name in ("git", "gh", "pip", "python3", "uv", "npm", "cargo", "docker"):
        script(outside / name, "exit 1")
    monkeypatch.setenv("PATH", f"{outside}:{os.environ['PATH']}")


def summary(server, command):
    _, verdict = server.check(shlex.split(command))
    place = "sandbox" if verdict.action == "run" else "grant" if verdict.grant else "host"
    config = verdict.grant is not None and ".git" in verdict.grant.write
    assert verdict.action != "deny" and (verdict.reason or not verdict.ask)
    return "ask " * verdict.ask + place + " .git" * config


@pytest.mark.parametrize("expected", VERDICTS)
def test_reads_are_free_and_what_publishes_or_configures_asks(stubs, workspace, expected):
    server = EscalateServer(Policy.load(STARTER / "starter.rules"), workspace=workspace)
    commands = re.split(r"\s*[;\n]\s*", VERDICTS[expected])
    assert {each: summary(server, each) for each in commands} == dict.fromkeys(commands, expected)


def test_the_switches_for_private_sources_bring_a_question(stubs, workspace):
    text = (STARTER / "starter.rules").read_text().replace(" = False", " = True")
    server = EscalateServer(Policy.parse(text), workspace=workspace)
    assert summary(server, "git fetch") == summary(server, "npm ci") == "ask grant"
    assert "~/.ssh" in server.check(["git", "fetch"])[1].grant.read


@pytest.fixture
def url(outside):
    """`outside`, served on the host's loopback, which the sandbox cannot reach."""
    handler = partial(SimpleHTTPRequestHandler, directory=outside)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


@pytest.fixture
def run(workspace, monkeypatch):
    for name in list(os.environ):
        if re.match(r"(?i)pip_|npm_|git_|.*_proxy$", name):
            monkeypatch.delenv(name)

    def run(command, status=0):
        server = EscalateServer(Policy.load(STARTER / "starter.rules"), workspace=workspace)
        result = server.exec_blocking(command, timeout=90)
        assert result.exit_code == status, result.output.decode()
        return result.output.decode()

    return run


def test_git_clones_and_pulls_unasked_and_a_hook_gets_no_network(run, url, outside, workspace):
    def commit(name):
        steps = f"git init -q -b main; : >{name}; git add .; git -c user.name=a -c user.email=a@b"
        steps += f" commit -qm {name}; git update-server-info"
        subprocess.run(["sh", "-ec", steps], cwd=outside, check=True)

    commit("one")
    run(f"git clone -q {url}/.git . && git clone -q {outside} local && test -e one -a -e local/one")
    commit("two")
    connect = f"echo ran >hook; : </dev/tcp/127.0.0.1/{url.rpartition(':')[2]} && : >marker"
    script(workspace / ".git/hooks/post-merge", connect, "#!/bin/bash")
    run("git pull -q && test -e two -a -e hook -a ! -e marker")
    assert "Execution denied" in run("git remote add other url", status=1)
    assert "other" not in run("git remote && git config --get remote.origin.url")


def test_pip_downloads_unasked(run, url, outside, workspace, scratch, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", scratch / "venv"], check=True)
    monkeypatch.setenv("PATH", f"{scratch}/venv/bin:{os.environ['PATH']}")
    (outside / "tiny").mkdir()
    with zipfile.ZipFile(outside / "tiny" / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    run(f"pip download -i {url} tiny && pip install --no-index -f . --target lib tiny")
    assert (workspace / "lib" / "tiny.py").exists()


def test_npm_installs_unasked_and_its_scripts_get_no_grant(run, url, outside, workspace, home):
    require(shutil.which("npm"), "needs npm")
    scripts = {"postinstall": "touch ran; touch ~/.npm/_cacache/marker; true"}
    package = {"name": "tiny", "version": "1.0.0", "scripts": scripts}
    with tarfile.open(outside / "tiny.tgz", "w:gz") as archive:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(data := json.dumps(package).encode())
        archive.addfile(entry, io.BytesIO(data))
    versions = {"1.0.0": package | {"dist": {"tarball": f"{url}/tiny.tgz"}}}
    listing = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    (outside / "tiny").write_text(json.dumps(listing))
    (workspace / "package.json").write_text("{}")
    run(f"npm install --registry {url} --no-audit --no-update-notifier tiny")
    assert (workspace / "node_modules/tiny/ran").exists()
    assert (home / ".npm/_cacache/content-v2").is_dir()
    assert not (home / ".npm/_cacache/marker").exists()


def test_the_grants_behind_gits_questions_are_enough(workspace, home):
    subprocess.run(["git", "init", "-q", "-b", "main", workspace], check=True)
    approved = (STARTER / "starter.rules").read_text().replace("ask=True", "ask=False")
    result = EscalateServer(Policy.parse(approved), workspace=workspace).exec_blocking(
        """set -e; git config --global user.name Ada; git config user.email ada@example.org
        git commit -q --allow-empty -m one; git init -q --bare bare; git remote add origin bare
        git push -qu origin main; git checkout -q -b topic --track origin/main
        git branch -M last"""
    )
    assert result.exit_code == 0, result.output.decode()
    config = (workspace / ".git" / "config").read_text()
    assert all(part in config for part in ("ada@example.org", '[branch "main"]', '[branch "last"]'))
    assert "Ada" in (home / ".gitconfig").read_text()


def test_starter_rules_for_different_purposes_cite_different_lines(stubs, workspace):
    server = EscalateServer(Policy.load(STARTER / "starter.rules"), workspace=workspace)
    commands = ["git config a.b c", "git remote add a b", "git branch -M a", "git submodule init"]
    assert len({server.check(each.split())[1].rule for each in commands}) == len(commands)
