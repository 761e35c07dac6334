"""Tools that keep a folder in the home folder work, whether or not the user has one already."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import PYTHON, execbroker, require, script
from support.network import isolated

pytestmark = pytest.mark.usefixtures("in_workspace")

ONLY_HERE = "only this workspace's sandboxed commands will see"


@pytest.fixture
def in_workspace(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("npm_config_update_notifier", "false")


def run(text):
    done = execbroker("run", "-c", text, text=True)
    assert done.returncode == 0, done.stderr
    return done


def plain(text):
    options = {"capture_output": True, "text": True, "check": True, "timeout": 100}
    return subprocess.run(["bash", "-c", text], **options).stdout


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("folder", [None, ".ccache", ".cache/ccache"])
def test_ccache_finds_the_users_results_and_leaves_them_alone(home, workspace, folder):
    require(shutil.which("ccache"), "needs ccache")
    (workspace / "a.c").write_text("int a;\n")
    (workspace / "b.c").write_text("int b;\n")
    if folder:
        (home / folder).mkdir(parents=True)
        settings = ".ccache" if folder == ".ccache" else ".config/ccache"
        script(home / settings / "ccache.conf", "max_files = 777", shebang=None)
        plain("ccache cc -c a.c")
    before = files(home / (folder or ".ccache"))
    said = run("for f in a b b; do ccache cc -c $f.c; done; ccache --print-stats; ccache -p").stdout
    assert f"direct_cache_hit\t{2 if folder else 1}\n" in said
    assert ("max_files = 777" in said) == bool(folder)
    assert files(home / (folder or ".ccache")) == before


@pytest.mark.parametrize("lived_in", [False, True])
def test_bun_installs(fetched, home, workspace, monkeypatch, lived_in):
    monkeypatch.setenv("PATH", f"{(fetched / 'node_modules/.bin').resolve()}:{os.environ['PATH']}")
    script(workspace / "dep/package.json", '{"name": "dep", "version": "1.0.0"}', shebang=None)
    script(workspace / "dep/index.js", "module.exports = 42", shebang=None)
    plain("tar czf dep.tgz dep")
    add = "mkdir {0} && cd {0} && echo {{}} >package.json && bun add ../dep.tgz"
    if lived_in:
        (home / ".bun/bin").mkdir(parents=True)
        monkeypatch.setenv("BUN_INSTALL", str(home / ".bun"))
        plain(add.format("earlier"))
    before = files(home / ".bun")
    assert run(add.format("app") + """ && bun -p 'require("dep")'""").stdout.endswith("42\n")
    assert files(home / ".bun") == before


@pytest.mark.parametrize("lived_in", [False, True])
@isolated
def test_chromium_renders_a_page(home, lived_in):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    require(browser, "needs Chromium")
    for name in [".config/chromium", ".config/chromium-headless", ".pki/nssdb", ".cache/chromium"]:
        if lived_in:
            script(home / name / "dummy", "dummy-secret", shebang=None)
    page = "data:text/html,<script>document.write(6*7)</script>"
    done = run(f"cat ~/.config/*/dummy; {browser} --headless --no-sandbox --dump-dom '{page}'")
    assert "42</body>" in done.stdout and "dummy-secret" not in done.stdout


def test_after_npm_upgrades_a_tool_outside_the_newer_one_runs(home, workspace, monkeypatch):
    require(shutil.which("npm"), "needs npm")
    (home / "npm/bin").mkdir(parents=True)
    (home / ".npmrc").write_text(f"prefix={home}/npm\noffline=true\naudit=false\nfund=false\n")
    monkeypatch.setenv("PATH", f"{home}/npm/bin:{os.environ['PATH']}")
    for name, version in (("tool", 1), ("tool", 2), ("other", 1)):
        folder = workspace / f"{name}{version}"
        script(folder / "main", f"echo {name} {version}")
        package = {"name": name, "version": f"{version}.0.0", "bin": {name: "main"}}
        (folder / "package.json").write_text(json.dumps(package))
        plain(f"tar czf {folder}.tgz {folder.name}")
    done = run("npm install -g ./tool1.tgz ./other1.tgz >&2 && tool")
    assert done.stdout == "tool 1\n" and done.stderr.count(ONLY_HERE) == 1
    plain("npm install -g ./tool2.tgz")
    done = run("tool; other")
    assert (done.stdout, done.stderr) == ("tool 2\nother 1\n", "")


def test_after_pip_upgrades_a_package_outside_nothing_of_the_old_one_is_left(home, workspace):
    for version, module in ((1, "old"), (2, "new")):
        with zipfile.ZipFile(workspace / f"tool-{version}-py3-none-any.whl", "w") as wheel:
            record = f"tool-{version}.dist-info"
            wheel.writestr("tool/__init__.py", f"print({version})")
            wheel.writestr(f"tool/{module}.py", "")
            wheel.writestr(
                f"{record}/METADATA", f"Metadata-Version: 2.1\nName: tool\nVersion: {version}\n"
            )
            wheel.writestr(f"{record}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{record}/RECORD", "")
    (home / ".local/lib").mkdir(parents=True)
    install = f"{sys.executable} -m pip install -q --no-index --prefix ~/.local"
    assert ONLY_HERE in run(f"{install} tool-1-*.whl").stderr
    plain(f"{install} tool-2-*.whl")
    done = run(f"cd ~/.local/lib/*/site-packages; {PYTHON} -Bc 'import tool'; echo * tool/*.py")
    assert done.stdout == "2\ntool tool-2.dist-info tool/__init__.py tool/new.py\n"


def test_npm_link_works_and_says_who_will_see_it(home, workspace, monkeypatch):
    require(shutil.which("npm"), "needs npm")
    (home / "npm/bin").mkdir(parents=True)
    (home / ".npmrc").write_text(f"prefix={home}/npm\noffline=true\naudit=false\n")
    monkeypatch.setenv("PATH", f"{home}/npm/bin:{os.environ['PATH']}")
    script(workspace / "main", "echo linked")
    (workspace / "package.json").write_text(json.dumps({"name": "tool", "bin": "main"}))
    done = run("npm link >&2 && tool")
    assert done.stdout == "linked\n" and ONLY_HERE in done.stderr
    assert os.listdir(home / "npm/bin") == []


@pytest.mark.parametrize("flags", [[], ["--read", "~"]])
def test_a_write_to_the_users_own_files_fails_and_says_so(home, flags):
    for name in (".bashrc", ".gitconfig", ".npmrc", ".config/pip/pip.conf", "Downloads/old"):
        script(home / name, "# the user's", shebang=None)
    (home / ".local/bin").mkdir(parents=True)
    commands = [
        "git config --global user.name x",
        "npm config set fund false --offline",
        f"{sys.executable} -m pip config --user set global.timeout 3",
        *(f"echo x >>~/{name}" for name in (".bashrc", ".zshrc", "report.txt", "Downloads/new")),
    ]
    text = "".join(f"{command} >&2 && echo {command!r}; " for command in commands)
    done = execbroker("run", *flags, "-c", f"{text}false", text=True)
    assert done.stdout == ""
    for name in (".gitconfig", "pip.conf", "report.txt", "Downloads"):
        assert re.search(rf"may not write \S*{name}", done.stderr), done.stderr
