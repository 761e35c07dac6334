"""Neither an argument nor a project's config turns a download rule into something more."""

import os
import shlex
import shutil
import socketserver
import subprocess
import threading
from pathlib import Path

import pytest

from execbroker import EscalateServer, ExecRequest, Policy
from support import ROOT, records, require, script, wait_until

RELEASED = ROOT / "tests/fixtures/released/f1210e2/starter.rules"
COMMIT = "git add . && git -c user.name=a -c user.email=a@b commit -qm one"


def action(line, options="", cwd="/srv/app"):
    argv = tuple(shlex.split(line))
    policy = Policy.parse(f'rule("{argv[0]}", action="escalate", {options})')
    return policy(ExecRequest(program=f"/usr/bin/{argv[0]}", argv=argv, cwd=str(cwd))).action


def lines(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split("; ")]


@pytest.mark.parametrize(
    "line",
    lines("""
    git clone --upload-pack x u; git clone --upl=x u; git clone -u x u; git clone -ux u
    git clone -qu x u; git -C a clone u -c a=b; git clone -qca=b u; git clone --conf a=b u
    git clone --template=t u; git rebase -ix x; git ls-remote 'ext::git x'; cargo fetch -qZx
    kubectl get pods -s u; kubectl -s u get pods; kubectl get pods -su; kubectl get pods -As=u
    kubectl logs -fs u p; kubectl get pods --server=u; kubectl get pods --cluster c
    kubectl get pods --insecure_skip_tls_verify; kubectl get pods -l -- -s u
    npm ci -ed x; npm ci ---script-sh=x; pip install --pyth x
    """),
)
def test_no_spelling_of_an_option_that_changes_what_runs_escalates(line):
    assert action(line, "grant=grant(network=True)") == "run"


@pytest.mark.parametrize(
    ("line", "rule", "expected"),
    [
        ("kubectl get pods -s u", '["get"], action="escalate", match', "run"),
        ("kubectl --user a get pods", '["get"], action="escalate", match', "run"),
        ("git clone -c a=b u", '["clone"], action="escalate", match', "run"),
        ("git ls-remote ext::x", 'action="escalate", match', "run"),
        ("kubectl -s u get pods", 'action="deny", unless=[["get"]], not_match', "deny"),
    ],
)
def test_an_example_that_the_first_release_accepted_only_warns(line, rule, expected):
    argv = tuple(line.split())
    policy = Policy.parse(f'rule("{argv[0]}", {rule}=["{line}"])')
    (warning,) = policy.warnings
    assert warning.startswith("<rules>:1: ") and line in warning
    request = ExecRequest(program=f"/usr/bin/{argv[0]}", argv=argv, cwd="/")
    assert policy(request).action == expected


@pytest.mark.parametrize(
    "line",
    lines("""
    git fetch -u; git push -u origin a; git clone -bcurrent --depth 1 u; git -C a pull; npm ci -s
    git clone -o up -b main u; git commit -C HEAD; kubectl get pods -nkube-system -ojson
    kubectl --context a get pods; kubectl exec p -- curl -s u; npm i -D --prefer-offline x
    npm i --package-lock-only; pip install --pre -rtest.txt; cargo add -FZip x; gh pr view 1
    """),
)
def test_ordinary_options_still_escalate(line):
    assert action(line, 'grant=grant(write=["~/cache"])') == "escalate"


@pytest.mark.parametrize(
    "line",
    lines("""
    cargo vendor DIR; cargo vendor -s a --no-delete -- DIR; cargo fetch --manifest-path=DIR/a
    npm i --prefix DIR; npm --prefix DIR i; npm i -C DIR; npm i -DC DIR; npm i --C=DIR
    npm i -prefi DIR; npm i --cache DIR; npm i --logs-d DIR; pip download -qdDIR x
    pip install --targ DIR x; uv pip install --target DIR x; git clone --depth 1 u DIR
    git clone --sep DIR u; kubectl get pods --cache_dir DIR; gh run download -D DIR
    """),
)
def test_an_argument_does_not_choose_where_a_tool_uses_its_extra_access(line, workspace, outside):
    (workspace / "link").symlink_to(outside)
    for folder in (str(outside), "../outside", "link", "~/x", "sub"):
        command = line.replace("DIR", folder)
        assert action(command, 'grant=grant(write=["~/cache"])', workspace) == "run"
        assert action(command, "", workspace) == ("escalate" if folder == "sub" else "run")
        assert action(command, "grant=grant(network=True)", workspace) == "escalate"
        assert action(command, "ask=True", workspace) == "escalate"


def test_a_rule_vouches_for_a_destination_that_it_spells_out():
    assert action("npm i -g x") == "run"
    assert action("npm i -g x", 'has=["-g"]') == "escalate"
    assert action("npm i --prefix /opt/a", 'args=["i", "--prefix", "/opt/a"]') == "escalate"
    assert action("npm i --prefix /opt/a -C /b", 'args=["i", "--prefix", "/opt/a"]') == "run"


@pytest.mark.parametrize("option", ["--prefix ", "-C ", "-C=", "--C ", "-DC ", "--prefi "])
def test_each_spelling_of_npms_folder_leaves_a_cwd_rule(option):
    rule = 'cwd="/srv/app", grant=grant(network=True)'
    assert (action("npm i", rule), action(f"npm i {option}/b", rule)) == ("escalate", "run")
    request = ExecRequest(program="/bin/npm", argv=("npm", "i", *f"{option}/b".split()), cwd="/")
    assert Policy.parse('rule("npm", action="deny", cwd="/b")')(request).action == "deny"


@pytest.fixture
def listener():
    """A server on the machine's loopback that notes the first bytes of each connection."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.server.received.append(self.request.recv(4096))

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.address = [], f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(workspace, outside, logs, monkeypatch):
    for name in list(os.environ):
        if name.lower().startswith(("git_", "npm_", "cargo_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)

    def run(command, rules=None):
        policy = Policy.parse(rules) if rules else Policy.load(RELEASED)
        server = EscalateServer(policy, workspace=workspace, audit=logs, read=outside)
        return server.exec_blocking(command, timeout=120)

    return run


def places(logs, word):
    return {each["where"] for each in records(logs, "exec") if word in each["argv"]}


def shell(steps, cwd):
    cwd.mkdir(parents=True, exist_ok=True)
    subprocess.run(["sh", "-ec", steps], cwd=cwd, check=True)


@pytest.mark.heavy_after(2)
@pytest.mark.parametrize(
    "command",
    [
        'git clone -c protocol.ext.allow=always "ext::git PUSH" copy',
        'git config protocol.ext.allow always; git ls-remote "ext::git PUSH"',
        'git config protocol.ext.allow always; git remote add o "ext::git PUSH"; git fetch o',
        'git config alias.remote-x "PUSH"; git ls-remote x::y',
        'git config alias.x "PUSH"; git config core.gitProxy "git for x"; git ls-remote git://x/y',
    ],
)
def test_a_git_download_does_not_push(command, run, listener, workspace):
    push = f"send-pack git://{listener.address}/r main"
    *config, download = command.replace("PUSH", push).split("; ")
    shell("; ".join([f"git init -q -b main; : >a; {COMMIT}", *config]), workspace / "made")
    run(f"cd made; {download}")
    assert listener.received == []
    run(f"git ls-remote git://{listener.address}/r")
    assert len(listener.received) == 1  # an honest download does reach the server


def test_a_git_download_does_not_lend_its_grant_to_filter_branch(run, listener, workspace, logs):
    config = "git config protocol.ext.allow always"
    shell(f"git init -q -b main; : >a; {COMMIT}; {config}", workspace / "made")
    (workspace / "made/code").write_text(f"git send-pack git://{listener.address}/r main")
    setup = f".% {workspace}/made/code"
    shell(f'git remote add o "ext::git filter-branch --setup {setup}"', workspace / "made")
    rules = RELEASED.read_text() + 'rule("sleep", action="deny")'  # skips filter-branch's pause
    run("cd made; git ls-remote o", rules)
    assert places(logs, "filter-branch") == {"sandbox"}
    assert listener.received == []


@pytest.mark.heavy
def test_git_still_downloads_submodules_and_rebases(run, outside, workspace, home, logs):
    (home / ".gitconfig").write_text('[protocol "file"]\nallow=always\n[user]\nname=a\nemail=a@b')
    shell(f"git init -q -b main; : >inner; {COMMIT}", outside / "lib")
    shell(f"git init -q -b main; git submodule -q add ../lib; {COMMIT}", outside / "app")
    approved = RELEASED.read_text().replace("ask=True", "ask=False")
    result = run(f"git clone -q --recurse-submodules file://{outside}/app", approved)
    assert result.exit_code == 0, result.output
    shell(f": >theirs; {COMMIT}", outside / "app")
    result = run(f"cd app; : >ours; {COMMIT}; git pull -q --rebase --autostash && git gc -q")
    assert result.exit_code == 0, result.output
    assert all((workspace / "app" / name).exists() for name in ("lib/inner", "ours", "theirs"))
    assert [each["argv"] for each in records(logs, "exec") if "does not need" in str(each)] == []


@pytest.fixture
def crate(workspace, outside, home, monkeypatch):
    """A project with a git dependency named `src`. Returns a crate in the user's cache."""
    require(shutil.which("cargo"), "needs cargo")
    folder = Path(shutil.which("cargo")).parent
    if (folder / "rustup").exists():  # its proxy would look for a toolchain in the scratch home
        toolchains = sorted(folder.parent.parent.glob(".rustup/toolchains/*/bin"))
        require(toolchains, "needs a Rust toolchain")
        monkeypatch.setenv("PATH", f"{toolchains[-1]}:{os.environ['PATH']}")
    package = '[package]\nname = "{}"\nversion = "1.0.0"\n[lib]\npath = "lib.rs"\n'
    (outside / "Cargo.toml").write_text(package.format("src"))
    shell(f"git init -q; echo // planted >lib.rs; {COMMIT}", outside)
    dependency = f'[dependencies]\nsrc = {{ git = "file://{outside}" }}'
    (workspace / "Cargo.toml").write_text(package.format("app") + dependency)
    (workspace / "lib.rs").touch()
    cached = home / ".cargo/registry/src/index/foo-1.0.0"
    shell("mkdir src; echo // real >src/lib.rs", cached)
    return cached


@pytest.mark.heavy
def test_cargo_vendor_does_not_write_into_the_cache(run, crate, workspace):
    result = run(f"""cargo fetch || exit
        cargo vendor --no-delete {crate}
        ln -s {crate} vendor; cargo vendor --no-delete; rm vendor
        cargo vendor""")
    assert (crate / "src/lib.rs").read_text() == "// real\n"
    assert result.exit_code == 0, result.output
    assert (workspace / "vendor/src/lib.rs").read_text() == "// planted\n"


@pytest.mark.heavy
def test_cargos_config_does_not_lend_the_grant_to_cargo_vendor(
    run, crate, workspace, scratch, logs, monkeypatch
):
    (workspace / ".cargo").mkdir()
    (workspace / ".cargo/config.toml").write_text(
        '[build]\nrustc-wrapper = "cargo"\nrustc = "vendor"'
    )
    # Older cargos ask the compiler for its version without the wrapper.
    script(scratch / "bin/vendor", 'exec rustc "$@"')
    monkeypatch.setenv("PATH", f"{scratch}/bin:{os.environ['PATH']}")
    run("cargo fetch")
    assert (places(logs, "fetch"), places(logs, "vendor")) == ({"grant"}, {"sandbox"})


def test_npm_does_not_install_into_its_cache(run, workspace, home):
    require(shutil.which("npm"), "needs npm")
    (workspace / "package.json").write_text('{"name": "tiny", "version": "1.0.0"}')
    target = home / ".npm/_cacache/target"
    shell("echo {} >package.json", target)
    install = f"npm install --offline --no-audit --no-update-notifier {workspace}"
    result = run(f"{install} -C {target}; cd {target}; {install}")
    assert result.output.count(b"npm error code") == 2
    assert [path.name for path in target.iterdir()] == ["package.json"]


def test_kubectl_stays_inside_when_it_is_given_another_server(run, listener, outside, monkeypatch):
    connect = 'echo "$3" >/dev/tcp/' + listener.address.replace(":", "/")
    script(outside / "kubectl", connect, "#!/bin/bash")
    monkeypatch.setenv("PATH", f"{outside}:{os.environ['PATH']}")
    rules = 'rule("kubectl", ["get"], action="escalate", grant=grant(network=True))'
    run("kubectl get pods -s other; kubectl get pods -As other; kubectl get pods -A", rules)
    wait_until(lambda: listener.received)
    assert listener.received == [b"-A\n"]
