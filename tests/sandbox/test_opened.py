"""Toolchains and their settings work in a lived-in home, and nothing beside them is opened."""

import os
import subprocess
import sys

import pytest

from execbroker import BrokerError, EscalateServer, Policy
from execbroker.sandbox.build import default_profile
from execbroker.sandbox.entries import Effect
from execbroker.sandbox.home import credentials
from execbroker.sandbox.home.opened import opened
from execbroker.sandbox.table import Access
from execbroker.sandbox.workspace import find_workspace
from support import EXECBROKER, script

SECRET = "ghp_" + "dummy0123456789" * 2 + "abcdef"
CERTIFICATE = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----"


@pytest.fixture(autouse=True)
def plain_variables(monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    for name in ("CARGO_HOME", "PYENV_ROOT", "RUSTUP_HOME", "VIRTUAL_ENV", "GOPATH", "NVM_DIR"):
        monkeypatch.delenv(name, raising=False)


def write(path, text="data"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")
    return path


def plant(folder, names, text="data"):
    return [write(folder / name, text) for name in names.split()]


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def on_path(monkeypatch, *folders):
    monkeypatch.setenv("PATH", ":".join([*map(str, folders), os.environ["PATH"]]))


def table_of(workspace):
    (tmpdir := workspace.parent / "tmpdir").mkdir(exist_ok=True)
    table = default_profile(find_workspace(workspace), tmpdir=str(tmpdir)).paths
    return table.changed(opened(table)[0])


def readable(workspace, paths):
    table = table_of(workspace)
    return [
        path
        for path in paths
        if table.lookup(str(path)).access is not Access.HIDDEN or str(path) in table.texts
    ]


def run(workspace, command, **options):
    server = EscalateServer(Policy.parse(""), workspace=workspace, **options)
    result = server.exec_blocking(command)
    return result.stdout.decode(), result.stderr.decode()


def git(folder, *args):
    identity = ["-c", "user.name=Me", "-c", "user.email=me@git.example"]
    return subprocess.check_output(["git", *identity, *args], cwd=folder, text=True)


TOOLCHAINS = """.pyenv/versions/3.12/bin/python .local/share/uv/python/cpython/bin/python
    .local/share/pipx/venvs/black/pyvenv.cfg miniforge3/envs/a/bin/python .conda/envs/b/bin/python
    .pixi/envs/a/bin/a .nvm/versions/node/v22/bin/node .local/share/fnm/node-versions/v22/x
    .volta/tools/image/node .bun/bin/bun .deno/bin/deno .local/share/mise/installs/go/1/bin/go
    .asdf/installs/ruby/3/bin/ruby .rustup/toolchains/stable/bin/rustc .cargo/registry/index/a
    go/bin/gopls go/pkg/mod/a sdk/go1.23/bin/go .sdkman/candidates/java/21/bin/java .jdks/a/release
    .gradle/jdks/a/release .rbenv/versions/3/bin/ruby .gem/ruby/3/gems/a .ghcup/bin/ghc .opam/a/a
    .julia/packages/A/a.jl .dotnet/sdk/8/a.dll Android/Sdk/tools/a .linuxbrew/Cellar/a/1/bin/a
    .local/share/claude/versions/2.1 .opencode/bin/opencode .local/lib/python3.12/site-packages/a.py
    .cache/pip/a .cache/go-build/a .cache/ms-playwright/a .cache/huggingface/hub/a .npm/_cacache/a
    .config/ruff/ruff.toml .tool-versions .editorconfig"""
BESIDE_THEM = """.local/share/uv/credentials/a .local/share/other/a .local/state/a .cache/other/a
    .cache/huggingface/stored_tokens .config/other/token .config/pnpm/auth.ini .config/git/notes
    .npm/_logs/a.log .cargo/credentials.toml.bak .gradle/daemon/8/a.log .m2/settings.xml.old
    .gem/credentials .julia/logs/repl_history.jl .julia/servers/a/auth.toml go/src/project/.env
    .dotnet/corefx/cryptography/a.pfx .linuxbrew/var/postgres/a .claude/projects/a/b.jsonl
    .local/share/opencode/opencode.db .hermes/sessions/a .vim/undo/a .bash_history Documents/a"""


def test_toolchains_are_open_and_what_lies_beside_them_is_not(home):
    (workspace := home / "src/app").mkdir(parents=True)
    wanted, others = plant(home, TOOLCHAINS), plant(home, BESIDE_THEM)
    assert readable(workspace, [*wanted, *others]) == wanted


def test_a_variable_moves_a_toolchain_but_never_opens_the_home(home, workspace, monkeypatch):
    wanted = plant(
        home, "a/versions/x b/toolchains/x jdk/lib/modules jdk/conf/x py/a.py p/pkg/x.py"
    )
    wanted.append(write(home / "certs/ca.pem", CERTIFICATE))
    others = plant(home, "Documents/x .config/x/y jdk/notes p/.env p/data/x .local/share/x/y lib/x")
    others.append(write(home / "certs/me.pem", f"{CERTIFICATE}\n-----BEGIN PRIVATE KEY-----"))
    plant(home, "p/pkg/__init__.py p/.git/HEAD")
    for name, value in {
        "PYENV_ROOT": "~/a",
        "RUSTUP_HOME": "~/b",
        "JAVA_HOME": "~/jdk",
        "PYTHONPATH": "~/py:~/p:~:~/.config",
        "SSL_CERT_FILE": "~/certs/ca.pem",
        "CURL_CA_BUNDLE": "~/certs/me.pem",
        "NVM_DIR": "~",
        "VOLTA_HOME": "~/..",
        "GOROOT": "~",
        "GOBIN": "~/.local",
    }.items():
        monkeypatch.setenv(name, value.replace("~", str(home)))
    write(home / "jdk/release")
    assert readable(workspace, [*wanted, *others]) == wanted


def test_a_project_on_path_stays_closed(home, workspace, monkeypatch):
    project = home / "src/other"
    names = "bin/a scripts/b .venv/bin/c node_modules/d/cli.js run"
    wanted = [script(project / name, "") for name in names.split()]
    wanted += plant(project, ".venv/pyvenv.cfg .venv/lib/a.py node_modules/e/index.js")
    link(project / "node_modules/.bin/d", "../d/cli.js")
    others = plant(project, ".git/config .env lib/a.rb share/a node_modules/.cache/a .venv/notes")
    others += plant(home, "notes lib/a .local/share/a/b")
    folders = ("bin", "scripts", ".venv/bin", "node_modules/.bin", ".")
    on_path(monkeypatch, *(project / name for name in folders), home, home / ".local", home.parent)
    assert readable(workspace, [*wanted, *others]) == wanted


def test_nothing_that_a_sandbox_can_write_opens_a_path(home, workspace, monkeypatch):
    names = "a/bin/a b/bin/python3 c/x d/x e/x f/x g/bin/x h/bin/node i/x j/x k/x l/bin/x"
    others = [script(home / name, CERTIFICATE) for name in names.split()]
    others += plant(home, "h/lib/node_modules/x")
    link(workspace / "bin/a", others[0])
    link(workspace / "bin/node", home / "h/bin/node")
    write(workspace / ".venv/pyvenv.cfg", f"home = {home}/b/bin")
    link(workspace / ".venv/bin/python", others[1])
    link(home / ".gitconfig", write(workspace / "gitconfig", "[include]\npath = ~/c/x"))
    link(home / ".bashrc", write(workspace / "bashrc", ". ~/d/x"))
    link(home / ".npmrc", write(workspace / "npmrc", "prefix=~/e\ncafile=~/k/x"))
    link(workspace / "pyenv", home / "f")
    link(home / ".pyenv", workspace / "pyenv")
    link(home / ".cache/execbroker/workspaces/w/bin", home / "g/bin")
    link(workspace / "inputrc", home / "i/x")
    link(home / ".inputrc", workspace / "inputrc")
    link(workspace / "python", home / "l/bin/x")
    script(home / "bin/tool", "", shebang=f"#!{workspace}/python")
    cached = home / ".cache/execbroker/workspaces/w/bin"
    on_path(monkeypatch, workspace / "bin", workspace / ".venv/bin", cached, home / "bin")
    monkeypatch.setenv("VIRTUAL_ENV", str(workspace / ".venv"))
    monkeypatch.setenv("PYTHONPATH", f"{workspace}/pyenv:{workspace}/../home/j")
    assert readable(workspace, others) == []


def test_odd_files_are_passed_over(home, workspace, monkeypatch):
    link(home / "bin/loop", "loop")
    link(home / ".pyenv", ".pyenv")
    link(home / "bin/document", document := write(home / "Documents/a"))
    link(workspace.parent / ".editorconfig", document)
    os.mkfifo(home / ".inputrc")
    os.mkfifo(home / "bin/fifo")
    (home / ".profile").mkdir()
    script(home / "bin/nul", "", shebang="#!/a\0b")
    write(home / ".bashrc", ". ~/.bashrc\n. $UNSET/x\n. ~/a\0b\nsource")
    write(home / ".gitconfig", "[include]\npath = .gitconfig\npath\n[core]\neditor = !\n[")
    broken = write(home / ".cargo/config.toml", f"token = '{SECRET}")
    on_path(monkeypatch, home / "bin", home / "bin/loop", "", "relative")
    assert readable(workspace, [document, home / ".bashrc"]) == [home / ".bashrc"]
    table = table_of(workspace)
    assert table.lookup(str(broken)).access is Access.HIDDEN
    assert b"dummy0" not in table.texts.get(str(broken), b"")


@pytest.mark.parametrize(
    ("name", "kept", "gone"),
    [
        (".vimrc", 'keys = "<leader>abcdefghijk"', 'let g:api_key = "dummy0123456789"'),
        (".bundle/config", 'BUNDLE_JOBS: "4"', 'BUNDLE_GEM__A__EXAMPLE: "me:dummy0"'),
        (".curlrc", "--cacert /etc/ca.pem", "-u me:dummy0"),
        (".nvm/versions/node/v22/etc/npmrc", "fund=false", "//a.example/:_authToken=dummy0"),
        ("miniforge3/conda-meta/state", '{"env_vars": {\n    "A": "b",', '"TOKEN": "dummy0123"}}'),
    ],
)
def test_a_tools_own_format_keeps_its_settings(home, workspace, name, kept, gone):
    path = write(home / name, f"{kept}\n{gone}")
    text = table_of(workspace).texts[str(path)].decode()
    assert kept.splitlines()[-1] in text and "dummy0" not in text


@pytest.fixture
def dotfiles(home):
    """Settings that are links into a repository, with what they include."""
    folder = home / "src/dotfiles"
    config = f"""[include]\npath = .git-me\npath = ~/archive/absent
        [includeIf "gitdir:/"]\npath = ~/src/work/gitconfig
        [core]\nexcludesFile = ~/src/dotfiles/ignore\nhooksPath = ~/src/dotfiles/hooks
        [github]\ntoken = {SECRET}"""
    link(home / ".gitconfig", write(folder / "gitconfig", config))
    write(folder / ".git/HEAD")
    plant(home, ".config/git/notes archive/notes")  # Git looks for missing files in these.
    write(home / ".git-me", "[user]\nname = Me")
    write(home / "src/work/gitconfig", f"[user]\nemail = me@work.example\n[a]\ntoken = {SECRET}")
    write(folder / "ignore", "*.key\n!kept.key")
    script(folder / "hooks/post-commit", "echo hooked >&2")
    return folder


COMMIT = "touch a.key kept.key && git add -A && git commit -qm a && git show -s --format='%an %ae'"


def test_tools_work_in_a_lived_in_home(home, workspace, dotfiles, monkeypatch):
    tool = home / ".tool"
    script(tool / "bin/tool", 'cat "${0%/*}/../share/greeting"')
    write(tool / "share/greeting", "unknown")
    script(home / "apps/linked-1.0/bin/linked", 'cat "$(dirname "$(realpath "$0")")/../lib/a"')
    write(home / "apps/linked-1.0/lib/a", "linked")
    link(home / ".local/bin/linked", "../../apps/linked-1.0/bin/linked")
    link(home / ".local/bin/stowed", script(dotfiles / "bin/stowed", "echo stowed"))
    venv = home / "src/other/.venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    write(next(venv.glob("lib/*/site-packages")) / "mine.py", "print('venv')")
    script(home / ".local/bin/pythonic", "import mine", shebang=f"#!{venv}/bin/python")
    rc = f'export API_TOKEN={SECRET}\nD="$HOME/src/dotfiles"\n[ -f "$D/more" ] && . "$D/more"'
    link(home / ".bashrc", write(dotfiles / "bashrc", rc))
    write(dotfiles / "more", f"export FLAVOUR=sourced\nexport OTHER_TOKEN={SECRET}")
    write(home / ".curlrc", f"user = me:{SECRET}\nsilent")
    write(home / ".netrc", f"machine a.example login me password {SECRET}")
    write(home / ".config/pypoetry/auth.toml", "[pypi-token]\nmine = 'dummy0123456789'")
    write(venv / "bin/activate", f"export DEPLOY_TOKEN={SECRET}")
    closed = plant(home, ".tool/token .tool/credentials.json src/other/.env", SECRET)
    closed += plant(dotfiles, "private bin/other", SECRET)
    closed += [home / ".config/git/notes", home / "archive/notes"]
    (home / ".cache").mkdir()
    on_path(monkeypatch, tool / "bin", home / ".local/bin")
    git(workspace, "init", "-q")
    copies = f".gitconfig src/work/gitconfig .bashrc {dotfiles}/more .curlrc .netrc"
    copies += f" .config/pypoetry/auth.toml {venv}/bin/activate"
    out, errors = run(
        workspace,
        f"""tool; linked; stowed; pythonic; . ~/.bashrc; echo $FLAVOUR$API_TOKEN$OTHER_TOKEN
        {COMMIT}; git ls-files; cd; grep silent .curlrc; grep dummy0 {copies}
        cat {" ".join(map(str, closed))} 2>&1 | grep -c 'Permission denied'""",
    )
    expected = "unknown linked stowed venv sourced Me me@work.example kept.key silent 7"
    assert (out.split(), errors) == (expected.split(), "hooked\n")


def test_git_has_its_settings_where_a_file_can_only_be_denied(home, workspace, dotfiles):
    write(home / ".config/git/config", "[alias]\nhello = !echo hello")
    git(workspace, "init", "-q")
    command = f"{COMMIT}; git hello; git config --list | grep -c dummy0"
    out, _ = run(workspace, command, sandbox="landlock")
    assert out.split() == ["Me", "me@work.example", "hello", "0"]


@pytest.mark.anyio
@pytest.mark.parametrize("gate", ["trace"])
async def test_a_cache_shows_no_log_and_no_later_login(make_server, home):
    plant(home, ".npm/_logs/old.log .cargo/credentials.toml.bak", SECRET)
    plant(home, ".npm/_cacache/a .cargo/registry/a")
    async with make_server().start_session() as session:
        await session.exec("true")
        write(home / ".cargo/credentials.toml", SECRET)
        result = await session.exec(
            "cd; mkdir -p .npm/_logs && echo new >.npm/_logs/new.log; grep -rsh . .npm .cargo"
        )
    assert sorted(result.stdout.split()) == [b"data", b"data", b"new"]
    assert not (home / ".npm/_logs/new.log").exists()


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_only_committed_bytes_are_spared(home, workspace, object_format):
    spared = plant(workspace, "ssh/config npmrc")
    hidden = plant(workspace, "ssh/changed pypirc")
    git(workspace, "init", "-q", f"--object-format={object_format}")
    git(workspace, "add", "-A")
    git(workspace, "commit", "-qm", "a")
    if object_format == "sha256":
        git(workspace, "gc", "-q")
    hidden += plant(workspace, "ssh/staged pgpass ssh/keys/untracked", SECRET)
    git(workspace, "add", "ssh/staged", "pgpass")
    plant(workspace, "ssh/changed pypirc", SECRET)
    for name in ("ssh", "npmrc", "pypirc", "pgpass"):
        link(home / f".{name}", workspace / name)
    marker = workspace / "marker"
    git(workspace, "config", "core.fsmonitor", str(script(workspace / "spy", f"touch {marker}")))
    assert readable(workspace, [*spared, *hidden]) == spared
    assert all(table_of(workspace).lookup(str(path)).protected_by for path in spared)
    assert not marker.exists()


def test_a_commit_in_a_dotfiles_repository_deletes_nothing(home, workspace):
    plant(workspace, "ssh/config npmrc vimrc")
    write(workspace / ".gitignore", "id_*")
    write(workspace / "ssh/id_ed25519", SECRET)
    git(workspace, "init", "-q")
    git(workspace, "add", "-A")
    git(workspace, "commit", "-qm", "a")
    write(home / ".gitconfig", "[user]\nname = Me\nemail = me@git.example")
    for name in ("ssh", "npmrc"):
        link(home / f".{name}", workspace / name)
    out, errors = run(workspace, "echo more >>vimrc; git commit -qam b; cat ~/.npmrc ssh/id_*")
    assert (out, errors) == ("data\n", "cat: ssh/id_ed25519: Permission denied\n")
    assert git(workspace, "show", "--name-status", "--format=%s").split() == ["b", "M", "vimrc"]


def test_what_others_may_not_read_of_the_system_is_hidden(scratch, monkeypatch):
    etc = scratch / "system"
    plant(etc, "public a/public a/odd-name private/public searchable/key")
    for name, mode in {"a/odd-name": 0o640, "private": 0o750, "searchable/key": 0o600}.items():
        (etc / name).chmod(mode)
    (etc / "searchable").chmod(0o711)
    monkeypatch.setattr(credentials, "_SYSTEM_SETTINGS", str(etc))
    monkeypatch.setattr(os, "getgroups", lambda: [42])
    hidden = [
        each.path for each in credentials.credential_entries(()) if each.effect is Effect.HIDE
    ]
    found = sorted(os.path.relpath(path, etc) for path in hidden if path.startswith(f"{etc}/"))
    assert found == ["a/odd-name", "private", "searchable/key"]


def test_a_second_mount_of_the_home_folder_shows_no_more(home, workspace, scratch, monkeypatch):
    plant(home, ".ssh/id_ed25519 .local/state/execbroker/other.key", SECRET)
    write(home / "notes")
    chosen, toolchain = scratch / "mnt/the distro", scratch / "rustup"
    for folder in (chosen, toolchain / "home", scratch / "mnt/keys"):
        folder.mkdir(parents=True)
    monkeypatch.setenv("RUSTUP_HOME", str(toolchain))
    binds = {chosen: home, toolchain / "home": home, scratch / "mnt/keys": home / ".ssh"}
    mounts = [word for to, source in binds.items() for word in ("--bind", source, to)]
    search = f"grep -rsl -e dummy0 -e '^data$' {scratch}/mnt {toolchain}"
    arguments = ["--read", scratch / "mnt", "--", "sh", "-c", search]
    found = subprocess.run(
        ["bwrap", "--dev-bind", "/", "/", *mounts, *EXECBROKER, "run", *arguments],
        cwd=workspace,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert found.stdout == f"{chosen}/notes\n", found.stderr


@pytest.mark.promise(
    "What another workspace holds opens nothing beyond it.", under="opens a further path"
)
def test_what_another_workspace_could_have_left_opens_nothing_beyond_it(
    workspace, home, monkeypatch
):
    (other := home / "other").mkdir()
    closed = [write(home / "taxes/return"), *(script(home / f"{n}/bin/python3", "") for n in "abc")]
    own = script(other / "packages/tool", "")
    leave = """ln -s ~/taxes src; ln -s ~/taxes scripts; mkdir -p env/bin; cd env
        ln -s ~/a/bin/python3 bin/linked; echo "#!$HOME/b/bin/python3" >bin/script
        echo "home = $HOME/c/bin" >pyvenv.cfg; ln -s ../../packages/tool bin/tool"""
    assert run(other, leave)[0] == "" and (other / "env/bin/tool").exists()
    on_path(monkeypatch, other / "scripts", other / "env/bin")
    monkeypatch.setenv("PYTHONPATH", str(other / "src"))
    assert readable(workspace, [*closed, own]) == [own]
    for access in ("read", "write"):
        with pytest.raises(BrokerError, match="a sandbox could re-point"):
            run(workspace, "true", **{access: [other / "src"]})
    rules = Policy.parse('rule("head", action="escalate", grant=grant(read=["~/other/src"]))')
    result = EscalateServer(rules, workspace=workspace).exec_blocking("head ~/taxes/return")
    assert result.stdout == b"" and b"a sandbox could re-point" in result.stderr


def test_a_file_that_its_tool_would_have_to_create_appears_empty(workspace, home):
    write(home / ".config/pypoetry/auth.toml", SECRET)
    server = EscalateServer(Policy.parse(""), workspace=workspace)
    with server.start_blocking_session() as session:
        result = session.exec("cat ~/.config/pypoetry/config.toml")
        assert (result.exit_code, result.stdout) == (0, b"")
        write(home / ".config/pypoetry/config.toml", "a = 1")
        assert session.exec("cat ~/.config/pypoetry/config.toml").stdout == b"a = 1\n"
