"""`execbroker init`, with stubs for the package managers."""

import json
import os
import re
import shutil
import sys
import time

import pytest

from execbroker import Policy, Settings, starter
from execbroker.base import locations
from execbroker.cli.init import initialize
from execbroker.starter import indexes, registries
from support import ROOT, execbroker, require, script, tagged, wait_until
from support.network import http_server, isolated, tcp_server


@pytest.fixture
def tools(outside, workspace, monkeypatch):
    """The only folder on PATH."""
    monkeypatch.setenv("PATH", str(outside))
    monkeypatch.chdir(workspace)
    return outside


def rules(name):
    return locations.config_dir() / "rules" / name


def hosts():
    text = rules("registries.rules").read_text()
    Policy.parse(text)
    return {
        f"{name}:{port}" for name, port in re.findall(r'(?m)^registry\("(.*)", port=(\d+)', text)
    }


def test_init_writes_files_that_load_and_says_what_comes_next(workspace):
    done = execbroker("init", "--no-registries", cwd=workspace)
    assert (done.returncode, done.stderr) == (0, b"") and b"execbroker doctor" in done.stdout
    written = re.findall(r"wrote (.*)", done.stdout.decode())
    assert written == [*Settings.load_user().files, *Policy.load_user().files] != []
    assert execbroker("doctor", cwd=workspace).returncode == 0
    assert not list(workspace.iterdir())


def test_init_overwrites_nothing_and_follows_no_link(outside, tools):
    folder = locations.config_dir()
    (folder / "rules").mkdir(parents=True)
    (folder / "config.toml").write_text("# mine")
    (folder / "rules" / "starter.rules").symlink_to(outside / "marker")
    done = execbroker("init")
    assert done.returncode == 0 and done.stdout.count(b"kept ") == 2
    assert (folder / "config.toml").read_text() == "# mine" and not (outside / "marker").exists()


def test_init_names_what_is_in_its_way(tools):
    locations.config_dir().mkdir(parents=True)
    (locations.config_dir() / "rules").touch()
    done = execbroker("init")
    assert done.returncode == 125 and b"execbroker/rules: " in done.stderr


def test_the_settings_expose_dev_servers_and_their_examples_load():
    text = (starter.FOLDER / starter.SETTINGS).read_text()
    assert {3000, 5173, 8000} < set(Settings.parse(text).network.expose)
    assert Settings.parse(re.sub(r"(?m)^#(?=\S)", "", text)).audit.keep_days == 90


@pytest.mark.parametrize("edit", [("", ""), ("\n", "\r\n"), ("4000, ", "")])
def test_update_gives_the_ranges_only_for_the_list_that_init_once_wrote(tools, edit):
    old = (ROOT / "tests/fixtures/released/dc835af/init/config.toml").read_text()
    old = old.replace("#keep_days", "keep_days").replace(*edit).encode()
    initialize(ask_tools=False)
    (path := locations.config_dir() / starter.SETTINGS).write_bytes(old)
    initialize(ask_tools=False)
    assert path.read_bytes() == old
    initialize(update=True, ask_tools=False)
    settings = Settings.load_user()
    assert (5174 in settings.network.expose, settings.audit.keep_days) == (b"4000" in old, 90)


@isolated
def test_each_tool_and_index_is_asked_and_no_login_is_kept(tools):
    links = ["https://files.example/p.whl#sha256=1", "http://127.0.0.1:22/p.whl", "../p.whl"]
    pages = {
        "/simple/pip/": "".join(f'<a href="{link}">' for link in links).encode(),
        "/npm/latest": b'{"dist": {"tarball": "https://tarballs.example:8443/npm.tgz"}}',
        "/config.json": b'{"dl": "https://crates.example/{crate}"}',
    }
    with http_server(pages) as index:
        url = f"http://ada:hunter2@127.0.0.1:{index.port}"
        npm = {
            "registry": url,
            "@a:registry": "https://scope.example",
            "proxy": "http://no.example",
        }
        for name, says in {
            "pip": f"Python Package Index (default {url}/simple). This should",
            "uv": "--index-url https://hunter2/x@uv.example/simple",
            "npm": json.dumps(npm, indent=1),
            "cargo": f"failed to download from `{url}/config.json`",
            "go": "https://go.example,direct\nsum.example+key",
            "mvn": "Cannot access mirror (https://maven.example/m2) in offline mode",
        }.items():
            script(tools / name, f"echo '{says}'")
        initialize(say=(said := []).append)
    names = ("files", "scope", "crates", "go", "sum", "maven")
    others = {f"127.0.0.1:{index.port}", "tarballs.example:8443"}
    assert hosts() == {f"{name}.example:443" for name in names} | others
    assert "hunter2" not in rules("registries.rules").read_text() + "".join(said)


@isolated
@pytest.mark.heavy
def test_the_real_pip_and_npm_name_the_users_mirrors_and_not_the_projects(
    outside, workspace, home, monkeypatch
):
    for name in ("npm", "node"):
        found = shutil.which(name, path=f"/usr/bin:{os.environ['PATH']}")
        require(found, f"needs {name}")
        (outside / name).symlink_to(found)
    wheel = "import ensurepip, glob; print(*glob.glob(ensurepip.__path__[0] + '/_bundled/pip*'))"
    bundled = f'$({sys.executable} -c "{wheel}")'
    debian = "$(echo /usr/share/python-wheels/pip-*)"
    script(outside / "pip", f'w={bundled}; exec {sys.executable} "${{w:-{debian}}}/pip" "$@"')
    for name in [name for name in os.environ if re.match(r"(?i)pip_|npm_", name)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(outside))
    monkeypatch.setattr(registries, "TOOL_SECONDS", 100)
    monkeypatch.chdir(workspace)
    for folder, port in ((home, 1000), (workspace, 2000)):
        (folder / ".npmrc").write_text(f"registry=http://127.0.0.1:{port + 1}/")
    (home / ".pip").mkdir()
    (home / ".pip/pip.conf").write_text("[global]\nindex-url = http://a:b@127.0.0.1:1003/simple")
    initialize()
    assert hosts() == {f"127.0.0.1:{port}" for port in (1001, 1003)}


def test_a_projects_own_programs_are_not_started(tools, workspace, scratch, monkeypatch):
    folders = [workspace / "bin", scratch / "venv/bin", scratch / "node_modules/.bin"]
    for folder in folders:
        script(folder / "pip", f": >{scratch}/marker")
    (scratch / "venv/pyvenv.cfg").touch()
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, ["bin", *folders, tools])))
    initialize()
    assert hosts() == set() and not (scratch / "marker").exists()


@isolated
def test_slow_and_broken_tools_and_indexes_hold_nothing_up(tools, monkeypatch):
    def dribble(sock):
        for _ in range(600):
            sock.send(b"H")
            time.sleep(0.1)

    monkeypatch.setattr(registries, "TOOL_SECONDS", 2)
    monkeypatch.setattr(indexes, "INDEX_SECONDS", 0.5)
    script(tools / "go", "/bin/sleep 61.4142 & wait")
    script(tools / "mvn", "", shebang="#!/missing")
    script(tools / "gem", r"printf '\377\033[2J'; exit 3")
    with tcp_server(dribble) as index:
        script(tools / "pnpm", f"echo http://127.0.0.1:{index.port}")
        initialize(say=(said := []).append)
    assert hosts() == {f"127.0.0.1:{index.port}"}
    assert sum("so its hosts will ask" in line for line in said) == 3
    wait_until(lambda: not tagged("61.4142"))


def test_update_replaces_rules_that_lack_the_starter_and_keeps_every_old_copy(tools, scratch):
    script(tools / "gem", "echo https://gems.example")
    (scratch / "dotfile").write_bytes(old := b'rule("make")\r\n')
    rules("").mkdir(parents=True)
    rules("starter.rules").symlink_to(scratch / "dotfile")
    rules("starter.rules.old").write_text("older")
    (settings := locations.config_dir() / "config.toml").write_text('gate = "trace"\n')
    assert execbroker("init").returncode == 0 and not rules("registries.rules").exists()

    shown = execbroker("init", "--update").stdout.decode().splitlines()
    assert {"+starter()", '-rule("make")', "+[network]"} < set(shown)
    assert rules("starter.rules.old.2").read_bytes() == old
    assert rules("starter.rules.old").read_text() == "older"
    assert (scratch / "dotfile").read_text().endswith("\nstarter()\n")
    assert settings.read_text() == 'gate = "trace"\n' and hosts() == {"gems.example:443"}
    assert len(Policy.load_user().files) == 2
    assert execbroker("init", "--update").stdout.count(b"is up to date") == 2


def test_update_migrates_and_undoes_no_edit(tools):
    names = ("python", "npm", "maven", "new")
    script(tools / "gem", "; ".join(f"echo https://{name}.example" for name in names))
    shutil.copytree(ROOT / "tests/fixtures/released/dc835af/init", rules(""))
    for name, old, new in [
        ("starter.rules", 'rule("git", ["push"]', '# rule("git", ["push"]'),
        ("registries.rules", '"python.example", port=443', '"python.example", port=443, ask=True'),
        ("registries.rules", 'host("npm', 'host("maven.example", port=22)\n# host("npm'),
    ]:
        rules(name).write_text(rules(name).read_text().replace(old, new))
    assert execbroker("init", "--update").returncode == 0
    assert 'starter(without=["git"])' in rules("starter.rules").read_text()
    assert hosts() == {"python.example:443", "maven.example:443", "new.example:443"}
    assert rules("registries.rules").read_text().count("ask=True") == 1


def test_update_leaves_rules_that_do_not_load(tools):
    rules("").mkdir(parents=True)
    rules("starter.rules").write_text("rule(")
    done = execbroker("init", "--update")
    assert done.returncode == 125 and b"starter.rules:1: " in done.stderr
    assert rules("starter.rules").read_text() == "rule("


def test_init_adds_no_second_call_of_the_starter(tools):
    rules("").mkdir(parents=True)
    rules("mine.rules").write_text('starter(without=["docker"])')
    assert execbroker("init").returncode == execbroker("init", "--update").returncode == 0
    assert not rules("starter.rules").exists()


@isolated
def test_the_private_registries_in_the_users_settings_are_listed(tools, home, workspace):
    for name in ("yarn", "uv", "cargo"):
        script(tools / name, "true")
    files = {
        ".yarnrc.yml": "npmScopes:\n  acme:\n    npmRegistryServer: https://yarn.example/a\n",
        ".config/uv/uv.toml": '[[index]]\nurl = "https://a:dummy@uv.example/a"\nexplicit = true',
        ".cargo/config.toml": '[registries.acme]\nindex = "sparse+https://cargo.example:8443/"',
        ".cargo/registry/index/cargo.example-1/config.json": '{"dl": "https://files.example/"}',
    }
    for name, text in files.items():
        for folder, written in ((home, text), (workspace, text.replace("example", "invalid"))):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(written)
    initialize()
    assert hosts() == {
        *("yarn.example:443", "uv.example:443", "cargo.example:8443", "files.example:443")
    }


def test_show_prints_the_line_that_check_cites_and_writes_nothing(workspace, scratch):
    shown = execbroker("init", "--show").stdout.decode().splitlines()
    assert not locations.config_dir().exists()
    (scratch / "mine.rules").write_text("starter()")
    check = ("check", "--rules", scratch / "mine.rules")
    cited = json.loads(execbroker(*check, "--json", "docker", "ps", cwd=workspace).stdout)["rule"]
    assert 'rule("docker"' in shown[int(cited.removeprefix("starter():")) - 1]
    said = execbroker(*check, "docker", "ps", cwd=workspace).stdout.decode()
    assert f"{cited} (`execbroker init --show`" in said
