"""A workspace's caches: they show the user's, keep their own changes, and hide credentials."""

import os
import shutil
import subprocess

import pytest

from execbroker import EscalateServer, Policy
from support import require, script

pytestmark = pytest.mark.anyio


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture(autouse=True)
def caches(home, monkeypatch):
    for name in ("CARGO_HOME", "GRADLE_USER_HOME", "npm_config_cache", "NPM_CONFIG_CACHE"):
        monkeypatch.delenv(name, raising=False)
    for name, text in {
        ".cache/pip/small": "weights",
        ".cache/huggingface/token": "dummy-secret",
        ".cache/ms-playwright/chromium-1/chrome": "browser",
        ".npm/_cacache/entry": "package",
        ".cargo/credentials.toml": "dummy-secret",
        ".cargo/config.toml": "[build]",
    }.items():
        script(home / name, text, shebang=None)
    script(home / ".cargo/bin/tool", "echo real")


def real_files(home):
    own = (home / ".cache/execbroker", home / ".local")
    paths = [path for path in home.rglob("*") if not any(map(path.is_relative_to, own))]
    return {path: path.is_file() and path.read_bytes() for path in paths}


@pytest.mark.promise(
    "Without a grant, the user's caches never change, and their credentials stay hidden.",
    under="write only the workspace",
)
async def test_a_workspace_reads_the_real_caches_and_keeps_its_changes(make_server, home, outside):
    before = real_files(home)
    change = "cd; echo mine >>.cache/pip/small; rm -r .npm/_cacache; touch .cargo/new"
    assert (await make_server().exec(change)).stderr == b""
    look = "cd; cat .cache/pip/small; ls .npm; ls .cargo | grep new"
    assert (await make_server().exec(look)).stdout == b"weights\nmine\nnew\n"
    assert (await make_server(workspace=outside).exec(look)).stdout == b"weights\n_cacache\n"
    assert real_files(home) == before


@pytest.mark.promise(
    "Without a grant, the user's caches never change, and their credentials stay hidden.",
    under="write only the workspace",
)
@pytest.mark.parametrize(
    "rules", ["", 'rule("x", action="escalate", grant=grant(write=["~/.cache/x"]))']
)
async def test_credentials_stay_hidden_in_every_view(make_server, home, rules):
    look = "cd; grep -l -e dummy-secret -e weights .cache/{pip/small,huggingface/token} .cargo/*"
    assert (await make_server(rules).exec(look)).stdout == b".cache/pip/small\n"
    async with make_server(rules, read="~").start_session() as session:
        assert (await session.exec("touch ~/.cargo/new")).exit_code == 0
        found = await session.exec("grep -rl -e dummy-secret -e weights ~")
    assert found.stdout.decode() == f"{home}/.cache/pip/small\n"


async def test_programs_and_settings_beside_a_cache_are_no_part_of_it(make_server, home):
    server = make_server('rule("tool", action="escalate")')
    attempts = "mv -T bin old; echo >config.toml; cat bin/tool config.toml"
    assert (
        await server.exec(f"cd ~/.cargo; {attempts}")
    ).stdout == b"#!/bin/sh\necho real\n[build]\n"
    assert server.check([str(home / ".cargo/bin/tool")])[1].action == "escalate"
    assert server.check([str(script(home / ".cache/tool", ""))])[1].action == "run"


async def test_parallel_sessions_and_granted_commands_share_one_cache(make_server):
    server = make_server('rule("touch", action="escalate", grant=grant(network=True))')
    async with server.start_session() as second:
        async with server.start_session() as first:
            # A second overlay would go on remembering that the file is missing.
            assert (await first.exec("test -e ~/.npm/new")).exit_code == 1
            assert (await second.exec("touch ~/.npm/new")).exit_code == 0
            assert (await first.exec("test -e ~/.npm/new")).exit_code == 0
        assert (await server.exec("mv ~/.npm/new ~/.npm/newer")).exit_code == 0
        assert (await second.exec("ls ~/.npm")).stdout == b"_cacache\nnewer\n"


@pytest.mark.promise(
    "A command with a credential takes nothing from the workspace's caches.",
    under="credential files are hidden",
)
async def test_a_command_with_a_credential_takes_nothing_from_the_caches(make_server, outside):
    look = 'cat {~/.cache,"$XDG_CACHE_HOME"}/{pip,new}/planted "$CARGO_HOME/config.toml"'
    tool = script(
        outside / "tool", f'{look}; touch "$XDG_RUNTIME_DIR/s" && echo "$XDG_RUNTIME_DIR"'
    )
    server = make_server('rule("tool", action="escalate", grant=grant(secrets=["A_TOKEN"]))')
    async with server.start_session() as session:
        plant = "mkdir ~/.cache/new && echo planted | tee ~/.cache/{pip,new}/planted >/dev/null"
        result = await session.exec(f"{plant} && {tool}")
        settings, runtime = result.stdout.decode().split()
        assert settings == "[build]" and not runtime.startswith(str(session.tmpdir))
    assert not os.path.exists(runtime)


async def test_a_grant_that_names_a_real_cache_writes_it(make_server, home):
    rules = 'rule("touch", action="escalate", grant=grant(write=["~/.npm/_cacache"]))'
    result = await make_server(rules).exec('touch "${npm_config_cache-$HOME/.npm}/_cacache/new"')
    assert result.exit_code == 0 and (home / ".npm/_cacache/new").exists()


def test_without_overlays_npm_has_a_plain_cache_and_its_settings(workspace, logs, home, outside):
    require(shutil.which("npm"), "npm is not installed")
    (home / ".npmrc").write_text("registry=http://registry.example/\n_auth=dummy-secret\n")
    (outside / "package.json").write_text('{"name": "tiny", "version": "1.0.0"}')
    subprocess.run(["tar", "czf", workspace / "t.tgz", "-C", outside.parent, "outside"], check=True)
    before = real_files(home)
    server = EscalateServer(Policy.parse(""), workspace=workspace, audit=logs, sandbox="landlock")
    result = server.exec_blocking(
        'npm cache add t.tgz && cat "$npm_config_userconfig" "$CARGO_HOME/config.toml" '
        '"$XDG_CACHE_HOME"/ms-playwright/*/chrome'
    )
    assert result.stdout == b"registry=http://registry.example/\n[build]\nbrowser\n", result.stderr
    assert real_files(home) == before


async def test_mavens_repository_is_writable_wherever_its_wrapper_is_kept(
    make_server, home, outside, monkeypatch
):
    monkeypatch.setenv("MAVEN_USER_HOME", str(outside))
    monkeypatch.setattr("execbroker.sandbox.home.tools.homes", lambda: [str(home)])
    (home / ".m2/repository").mkdir(parents=True)
    assert (await make_server().exec("touch ~/.m2/repository/new")).stderr == b""
    assert not (home / ".m2/repository/new").exists()
