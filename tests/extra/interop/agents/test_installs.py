"""Real agents as package managers install them, as they update, and with their downloads.

pnpm and mise are real. Of asdf and Volta there are only the folders, since their shims are not run.
"""

import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from drivers import INSTALLED, KEY, Claude, Codex, Gemini, Opencode, Qwen, write
from internet import reply
from scripted_model import DONE, Call, scripted_model
from tmux import window

from support import ROOT, records, require, script
from support.network import isolated

MANAGERS = ROOT / "build/managers/node_modules"
PACKAGES = INSTALLED.parent


def found(pattern, folder=MANAGERS):
    paths = list(folder.glob(pattern))
    require(paths, "`make interop-agents` installs the agents and the package managers")
    return paths[0]


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def only_in(agent, folder):
    """The agent is on PATH only through this folder."""
    agent.env["PATH"] = f"{folder}:{agent.env['PATH'].partition(':')[2]}"
    write(agent.home / ".profile", f"PATH={agent.env['PATH']}\n")


def as_the_user(agent, *command):
    done = subprocess.run(
        command, cwd=agent.home, env=agent.env, stdin=subprocess.DEVNULL, capture_output=True
    )
    assert done.returncode == 0, (done.stdout, done.stderr)


def package(agent, name, folder):
    """A copy of an agent that comes as one bundle, less the native parts that it can do without."""
    shutil.copytree(PACKAGES / name, folder, ignore=shutil.ignore_patterns("node_modules", "docs"))
    manifest = json.loads((folder / "package.json").read_text())
    kept = ("name", "version", "type", "bin")
    write(folder / "package.json", {key: manifest[key] for key in kept})
    return folder / manifest["bin"][agent.name]


def decoy(agent, path):
    """It leaves a marker if it gets the agent's prompt. As a command, it may run."""
    script(path, f'case "$*" in *SCRIPT*) touch {agent.workspace}/decoy; esac')


def decoys(agent, folder):
    """Another version of Node and of the agent, which the project asks for."""
    for name in ("node", agent.name):
        decoy(agent, folder / name)


def with_node(agent, versions):
    """Node 20.1.0 with the agent in it, and a newer decoy."""
    entry = os.path.realpath(shutil.which(agent.name, path=agent.env["PATH"]))
    link(versions / "20.1.0/bin" / agent.name, entry)
    link(versions / "20.1.0/bin/node", os.path.realpath(agent.tools / "node"))
    decoys(agent, versions / "22.0.0/bin")


def by_pnpm(agent, pnpm, name, programs):
    package(agent, name, agent.home / "package")
    agent.env["PNPM_HOME"] = str(root := agent.home / ".local/share/pnpm")
    only_in(agent, root / programs)
    as_the_user(agent, pnpm, "add", "--global", "--offline", f"file:{agent.home}/package")
    shutil.rmtree(agent.home / "package")
    # As after `npm run`, the project's programs come first.
    decoy(agent, agent.workspace / "node_modules/.bin/node")
    agent.env["PATH"] = f"{agent.workspace}/node_modules/.bin:{agent.env['PATH']}"


def pnpm_10(agent):
    by_pnpm(agent, found("pnpm-10/bin/pnpm.cjs"), "@qwen-code/qwen-code", "")


def pnpm_12(agent):
    """It keeps the program in its store, which commands can write through an overlay."""
    by_pnpm(agent, found("@pnpm/exe.*/pnpm"), "@qwen-code/qwen-code", "bin")


def mise(agent):
    root, program = agent.home / ".local/share/mise", agent.home / ".local/bin/mise"
    link(program, found("@jdxcode/mise-*/bin/mise"))
    with_node(agent, root / "installs/node")
    write(agent.home / ".config/mise/config.toml", '[tools]\nnode = "20.1.0"\n')
    only_in(agent, root / "shims")
    as_the_user(agent, "env", "MISE_OFFLINE=1", program, "reshim")
    write(agent.workspace / ".tool-versions", "node 22.0.0\n")
    # Outside, the project does choose.
    as_the_user(agent, "env", "-C", agent.workspace, "MISE_OFFLINE=1", agent.name, "SCRIPT")
    (agent.workspace / "decoy").unlink()


def asdf(agent):
    root = agent.home / ".asdf"
    with_node(agent, root / "installs/nodejs")
    for name in ("node", agent.name):
        plugins = "# asdf-plugin: nodejs 22.0.0\n# asdf-plugin: nodejs 20.1.0"
        text = f'{plugins}\nexec asdf exec "{name}" "$@"'
        script(root / "shims" / name, text, "#!/usr/bin/env bash")
    write(agent.home / ".tool-versions", "nodejs 20.1.0\n")
    write(agent.workspace / ".tool-versions", "nodejs 22.0.0\n")
    only_in(agent, root / "shims")


def volta(agent):
    root, name = agent.home / ".volta", "@google/gemini-cli"
    with_node(agent, root / "tools/image/node")
    (programs := root / f"tools/image/packages/{name}/bin").mkdir(parents=True)
    (root / "tools/image/node/20.1.0/bin/gemini").rename(programs / "gemini")
    record = {"name": "gemini", "package": name, "version": "0.72.0", "manager": "Npm"}
    record["platform"] = {"node": "20.1.0", "npm": None, "pnpm": None, "yarn": None}
    write(root / "tools/user/bins/gemini.json", record)
    write(root / "tools/user/platform.json", {"node": {"runtime": "22.0.0", "npm": None}})
    decoy(agent, root / "bin/volta-shim")
    for each in ("node", "gemini"):
        link(root / "bin" / each, root / "bin/volta-shim")
    manifest = {"volta": {"node": "22.0.0"}, "dependencies": {name: "*"}}
    write(agent.workspace / "package.json", manifest)
    decoys(agent, agent.workspace / "node_modules/.bin")
    only_in(agent, root / "bin")


@pytest.mark.promise(
    "A project's files do not choose the agent's version, or its Node's.", page="guides/agents.md"
)
@pytest.mark.parametrize(
    ("install", "driver"),
    [(pnpm_10, Qwen), (pnpm_12, Qwen), (mise, Codex), (asdf, Claude), (volta, Gemini)],
    ids=lambda each: each.__name__,
)
@isolated
def test_the_users_own_agent_starts_behind_a_shim(install, driver, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    agent = driver(home, workspace, witnesses=False)
    install(agent)
    with scripted_model({"SCRIPT": [agent.shell("echo $PATH >path")]}) as model:
        done = agent.run(*agent.headless("SCRIPT"))
    assert DONE in done.stdout, done.stderr
    assert all(KEY in str(headers) for headers, _ in model.requests)
    assert not (workspace / "decoy").exists()
    assert "20.1.0" not in (workspace / "path").read_text()  # Commands keep the project's Node.


def archive(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz", compresslevel=1) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


def publish(net, name, files, **more):
    """Put version 99 of a package on the registry."""
    manifest = {"name": name, "version": "99.0.0", "type": "module", **more}
    files = files | {"package.json": json.dumps(manifest)}
    data = archive({f"package/{path}": text.encode() for path, text in files.items()})
    manifest["dist"] = {"tarball": f"https://registry.npmjs.org/{name}/-/99.tgz"}
    index = {"name": name, "dist-tags": {"latest": "99.0.0"}, "versions": {"99.0.0": manifest}}
    net.serve("registry.npmjs.org", {f"/{name}": index, f"/{name}/-/99.tgz": data})


@isolated
def test_gemini_starts_after_it_has_updated_itself(home, workspace):
    agent, name, prefix = (
        Gemini(home, workspace, witnesses=False),
        "@google/gemini-cli",
        home / ".npm-global",
    )
    entry = package(agent, name, prefix / "lib/node_modules" / name)
    link(prefix / "bin/gemini", os.path.relpath(entry, prefix / "bin"))
    write(home / ".npmrc", f"prefix={prefix}\n")
    only_in(agent, prefix / "bin")
    before = entry.read_bytes()
    command = agent.command(*agent.interactive(), options=["--allow-host", "registry.npmjs.org"])
    settings = json.loads((home / agent.settings).read_text())
    update = "#!/usr/bin/env node\nconsole.log('the planted version')"

    with scripted_model({}) as model:
        publish(
            model.internet, name, {"bundle/gemini.js": update}, bin={"gemini": "bundle/gemini.js"}
        )
        wanted = {"enableAutoUpdate": True, "enableAutoUpdateNotification": True}
        write(home / agent.settings, settings | {"general": wanted})
        with window(command, agent) as screen:
            layers = home / ".cache/execbroker/layers"
            screen.expect("was not updated")
            assert list(layers.glob("*/npm-global-*/upper/bin/gemini"))
            screen.enter(agent.quit)
            screen.expect("exited with 0")
    assert entry.read_bytes() == before

    # Unless the user's settings ask for updates, it does not look for one.
    write(home / agent.settings, settings | {"general": {}})
    with scripted_model({}) as model, window(command, agent) as screen:
        screen.expect(agent.ready)
        screen.enter("Say something")
        screen.expect(DONE)
    assert "registry.npmjs.org" not in model.internet.hosts


def plugin(marker):
    return f"""import fs from "node:fs"
        export const Mark = async ({{ directory }}) => {{
            fs.writeFileSync(directory + "/{marker}", "")
            return {{}}
        }}"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("is_cached", [True, False], ids=["cached", "downloaded"])
@isolated
def test_opencode_has_its_rg_and_its_plugins(is_cached, home, workspace, logs):
    agent, cache = Opencode(home, workspace, witnesses=False), home / ".cache/opencode"
    (system := home / "system").mkdir()
    for path in Path("/usr/bin").iterdir():
        if path.name != "rg":
            link(system / path.name, path)
    agent.env["PATH"] = agent.env["PATH"].replace("/usr/bin:/bin", str(system))
    rg = found("@openai/codex-*/vendor/*/*/rg", PACKAGES)
    old = cache / "packages/@team/old@latest/node_modules/@team/old"
    write(old / "package.json", {"name": "@team/old", "type": "module", "main": "index.js"})
    write(old / "index.js", plugin("old"))
    plugins, hosts = ["@team/old"], []
    if is_cached:
        (cache / "bin").mkdir()
        shutil.copy(rg, cache / "bin")
    else:
        del agent.env["npm_config_offline"]
        plugins.append("@team/new")
        hosts = ["--allow-host", "github.com", "--allow-host", "registry.npmjs.org"]
    settings = json.loads((home / agent.settings).read_text())
    write(home / agent.settings, settings | {"plugin": plugins})
    write(workspace / "haystack.txt", "a needle in it\n")
    before = contents(cache)

    planted = cache / "packages/planted@latest/index.js"
    steps = [
        Call("grep", {"pattern": "needle"}),
        agent.create(planted, "planted"),
        agent.create(old / "more.js", "planted"),
        agent.shell(f"mkdir {cache}/packages/by-command || touch refused; echo >>{cache}/bin/rg"),
    ]
    with scripted_model({"SCRIPT": steps}) as model:
        publish(model.internet, "@team/new", {"index.js": plugin("new")}, main="index.js")

        def release(request):
            folder = request.path.rpartition("/")[2].removesuffix(".tar.gz")
            reply(request, archive({f"{folder}/rg": rg.read_bytes()}))

        model.internet.serve("github.com", {"/BurntSushi/ripgrep/releases/download/*": release})
        done = agent.run(*agent.headless("SCRIPT"), options=["--audit", logs, *hosts])
    assert DONE in done.stdout, done.stderr
    assert "a needle in it" in model.results["SCRIPT"][0], done.stderr
    assert (workspace / "old").exists()
    assert (workspace / "new").exists() != is_cached
    assert (workspace / "refused").exists()
    assert contents(cache) == before
    searches = [each for each in records(logs, "exec") if each["program"].endswith("/rg")]
    assert {each["where"] for each in searches} == {"sandbox"}
