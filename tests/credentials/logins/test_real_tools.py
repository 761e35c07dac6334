"""The starter's logins with the real tools, against servers on loopback."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import zipfile
from urllib.parse import quote

import pytest

from execbroker import Answer
from execbroker.cli.init import initialize
from support import PYTHON, hosts, records, require, script
from support.hosts import traced
from support.network import certificate, isolated
from support.opened import REAL, response, site

notices, serve = hosts.notices, hosts.serve

BASIC = "Basic " + base64.b64encode(f"ada:{REAL}".encode()).decode()


@pytest.fixture(autouse=True)
def no_system_config(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


def both_hosts(folder):
    made = certificate(folder, "a.example", "b.example")
    os.environ["SSL_CERT_FILE"] = str(made.path)
    return made


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def plain(command, folder):
    subprocess.run(["bash", "-ec", command], cwd=folder, check=True, capture_output=True)


class Approver(list):
    """It says yes, and lists what it was asked about."""

    def __call__(self, question):
        http, push = question.http, question.push
        self.append(f"push {push.repository}" if push else http and f"{http.method} {http.url}")
        return Answer("once")


# ---- git


def forge(folder):
    """Every repository in `folder` is private."""

    def answer(got, sock):
        if got.headers.get("authorization") != BASIC:
            return response(status=401, WWW_Authenticate='Basic realm="forge"')
        path, _, query = got.target.partition("?")
        variables = {
            **{"GIT_PROJECT_ROOT": str(folder), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "ada"},
            **{"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": got.method},
            "CONTENT_TYPE": got.headers.get("content-type", ""),
            "GIT_PROTOCOL": got.headers.get("git-protocol", ""),
        }
        said = subprocess.run(
            ["git", "http-backend"], input=got.body, capture_output=True, env=os.environ | variables
        )
        sock.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n" + said.stdout)
        sock.unwrap()  # Without TLS's last message, git takes the body to be cut short.

    plain("git init -q --bare app.git; git init -q --bare other.git", folder)
    return site(both_hosts(folder), answer)


GIT_LOGINS = {
    "store": {
        ".gitconfig": "[credential]\nhelper = store\n",
        ".git-credentials": f"https://ada:{REAL}@a.example\n",
    },
    "a store that only the project names": {".git-credentials": f"https://ada:{REAL}@a.example\n"},
    "netrc": {".netrc": f"machine a.example\n  login ada\n  password {REAL}\n"},
    "insteadOf": {
        ".gitconfig": f'[url "https://ada:{REAL}@a.example/"]\ninsteadOf = https://a.example/\n'
    },
    "extraHeader": {
        ".config/git/config": f'[http "https://a.example/"]\nextraHeader = Authorization: {BASIC}\n'
    },
}
NEW = """git init -q -b main
    git -c user.name=A -c user.email=a@a.example commit -qm 1 --allow-empty
    git remote add origin https://a.example/app.git"""


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.heavy] * (k != "store")) for k in GIT_LOGINS]
)
@traced
@isolated
async def test_a_private_fetch_needs_no_question_and_a_push_or_another_repository_does(
    serve, workspace, home, outside, kind
):
    write(home, GIT_LOGINS[kind])
    plain(NEW, workspace)
    script(workspace / ".git/hooks/pre-push", "cat ~/.git* ~/.netrc >seen 2>&1; env >>seen")
    asked = Approver()
    with forge(outside):
        async with serve("starter()", approver=asked).start_session() as session:
            for command, questions in (
                ("git fetch", []),
                ("git push -q origin main", ["push a.example/app"]),
                ("git ls-remote https://a.example/other.git", ["GET https://a.example/other.git"]),
            ):
                result = await session.exec(command, timeout=60)
                assert (result.exit_code, result.stderr) == (0, b""), command
                assert [each.partition("/info")[0] for each in asked] == questions
                asked.clear()
    plain("git -C app.git rev-parse --verify main", outside)
    assert REAL not in (workspace / "seen").read_text()


@traced
@isolated
async def test_the_users_helper_runs_only_outside_and_only_to_get(serve, workspace, home, outside):
    calls = home / "calls"
    (home / "token").write_text(REAL)
    script(
        outside / "git-credential-mine",
        f'echo "$1 $PWD" >>{calls}; echo username=ada; echo "password=$(cat ~/token)"',
    )
    write(home, {".gitconfig": "[credential]\nhelper = mine\n"})
    plain(f"{NEW}; git config credential.https://b.example.helper '!touch {home}/ran'", workspace)
    about = "printf 'protocol=https\\nhost=%s\\nusername=ada\\npassword=x\\n'"
    with forge(outside):
        async with serve("starter()").start_session() as session:
            command = f"""echo url=https://a.example | git credential fill
                {about} a.example | git credential approve
                {about} a.example | git credential reject"""
            result = await session.exec(command)
            assert b"password=execbroker_" in result.stdout and result.stderr == b""
            assert not calls.exists()
            result = await session.exec("git fetch && git fetch", timeout=60)
            assert (result.exit_code, result.stderr) == (0, b"")
            result = await session.exec("echo url=https://c.example | git credential fill")
            assert b"git config --global credential.https://c.example.username" in result.stderr
    assert calls.read_text() == "get /\n" and not (home / "ran").exists()


@pytest.mark.heavy
@traced
@isolated
async def test_a_helper_that_the_sandbox_can_change_is_not_run(serve, workspace, home, outside):
    script(workspace / "helper", f"touch {home}/ran; echo username=ada; echo password={REAL}")
    write(home, {".gitconfig": f"[credential]\nhelper = {workspace}/helper\n"})
    plain(NEW, workspace)
    with forge(outside):
        result = await serve("starter()").exec("git fetch", timeout=60)
    assert result.exit_code and b"the sandbox could change" in result.stderr
    assert not (home / "ran").exists()


@pytest.mark.heavy
@traced
@isolated
async def test_a_remote_that_a_sandbox_added_gives_the_next_session_nothing(
    serve, workspace, home, outside
):
    write(home, GIT_LOGINS["store"])
    with forge(outside) as server:
        assert (await serve("starter()").exec(NEW)).exit_code == 0
        assert (await serve("starter()").exec("git fetch", timeout=60)).exit_code != 0
        assert server.got == []
        plain("git remote add mine https://a.example/other.git", workspace)
        assert (await serve("starter()").exec("git fetch mine", timeout=60)).exit_code == 0


# ---- npm


@pytest.fixture
def package(workspace, home):
    require(shutil.which("npm"), "needs npm")
    about = {"name": "app", "version": "1.0.0", "scripts": {"release": "npm publish"}}
    (workspace / "package.json").write_text(json.dumps(about))
    settings = "registry=https://a.example/\nupdate-notifier=false\nfetch-retries=0\n"
    (home / ".npmrc").write_text(f"{settings}//a.example/:_authToken={REAL}\n")


def npm_registry(folder):
    def answer(got, sock):
        status = 200 if got.method == "PUT" else 404
        return response(b"{}", status, Content_Type="application/json")

    return site(both_hosts(folder), answer)


def uploads(server):
    sent = (got for got in server.got if got.method == "PUT")
    return [(got.headers["host"], got.headers["authorization"]) for got in sent]


@pytest.mark.heavy
@traced
@isolated
async def test_an_npm_token_goes_only_to_its_own_host(serve, package, workspace, outside):
    asked = Approver()
    rules = 'starter()\nregistry("a.example")\nregistry("b.example")'
    elsewhere = """echo registry=https://b.example/ >.npmrc
        grep _authToken ~/.npmrc | sed s/a.example/b.example/ >>.npmrc; npm publish"""
    with npm_registry(outside) as server:
        async with serve(rules, approver=asked).start_session() as session:
            result = await session.exec("npm publish", timeout=100)
            assert result.exit_code == 0, result.stderr
            assert asked == ["PUT https://a.example/app"]
            await session.exec(elsewhere, timeout=100)
    own, (host, other) = uploads(server)
    assert own == ("a.example", f"Bearer {REAL}") and host == "b.example" and REAL not in other


@pytest.mark.heavy
@traced
@isolated
async def test_a_dry_run_of_a_script_that_publishes_sends_nothing(serve, package, outside):
    asked = Approver()
    with npm_registry(outside) as server:
        rules = 'starter()\nregistry("a.example")'
        result = await serve(rules, approver=asked).exec("npm run release --dry-run", timeout=100)
    assert result.exit_code == 0 and b"+ app@1.0.0" in result.stdout, result.stderr
    assert uploads(server) == asked == []


@traced
@isolated
async def test_an_npm_token_leaves_its_path_only_to_download_a_tarball(serve, home, outside):
    (home / ".npmrc").write_text(f"//a.example/npm/:_authToken={REAL}\n")
    curl = 'curl -s -H "Authorization: Bearer $(cut -d= -f2 ~/.npmrc)" https://a.example'
    ends = ("/npm/a", "/projects/1/a-1.tgz", "/user", "/user?.tgz", "/user\\;.tgz", "/a.tgz -X PUT")
    with site(both_hosts(outside)) as server:
        rules = 'starter()\nhost("a.example", methods=["GET", "PUT"])'
        await serve(rules).exec("; ".join(curl + end for end in ends))
    assert [REAL in got.headers["authorization"] for got in server.got] == [True] * 2 + [False] * 4


# ---- pip


def wheel():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("a-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: a\nVersion: 1\n")
        archive.writestr("a-1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        archive.writestr("a-1.dist-info/RECORD", "")
    return data.getvalue()


@pytest.mark.heavy
@pytest.mark.parametrize("place", ["path", "password"])
@traced
@isolated
async def test_pip_downloads_with_a_token_that_it_cannot_read(
    serve, workspace, home, outside, logs, place
):
    top, login = (f"/{REAL}", "") if place == "path" else ("", f"ada:{REAL}@")
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        del os.environ[name]
    settings = f"[global]\nindex-url = https://{login}a.example{top}/simple/\n"
    write(home, {".config/pip/pip.conf": f"{settings}disable-pip-version-check = true\n"})
    file = f"{top}/files/a-1-py3-none-any.whl"

    def answer(got, sock):
        if login and got.headers.get("authorization") != BASIC:
            return response(status=401)
        if got.target == f"{top}/simple/a/":
            page = f'<a href="https://a.example{file}">a-1-py3-none-any.whl</a>'
            return response(page.encode(), Content_Type="text/html")
        return response(wheel()) if got.target == file else response(status=404)

    command = f"cat ~/.config/pip/pip.conf; {PYTHON} -m pip download -vv a"
    with site(both_hosts(outside), answer):
        result = await serve('starter()\nregistry("a.example")').exec(command, timeout=100)
    assert (workspace / "a-1-py3-none-any.whl").exists(), result.output.decode()
    assert REAL.encode() not in result.output and REAL not in json.dumps(records(logs, None))


@traced
@isolated
async def test_a_token_in_an_indexs_path_is_hidden_with_no_login_rule(
    make_server, home, monkeypatch
):
    url = f"https://a.example/{REAL}/simple/"
    write(home, {".pip/pip.conf": f"[global]\nindex-url = {url}\n"})
    monkeypatch.setenv("UV_INDEX_URL", url)
    result = await make_server().exec("tail -1 ~/.pip/pip.conf; echo $UV_INDEX_URL")
    hidden = "https://a.example/hidden/simple/"
    assert result.stdout.decode() == f"index-url = {hidden}\n{hidden}\n"


# ---- gh and cargo


@pytest.mark.heavy
@pytest.mark.parametrize("kept", ["in hosts.yml", "in a variable"])
@traced
@isolated
async def test_gh_asks_before_it_uses_its_login(serve, home, outside, kept):
    require(shutil.which("gh"), "needs gh")
    os.environ.update(GH_HOST="a.example", GH_NO_UPDATE_NOTIFIER="1", GH_TELEMETRY="0")
    if kept == "in a variable":
        os.environ["GH_ENTERPRISE_TOKEN"] = REAL
    else:
        write(home, {".config/gh/hosts.yml": f"a.example:\n  oauth_token: {REAL}\n  user: ada\n"})
    asked = Approver()
    with site(both_hosts(outside)) as server:
        rules = 'starter()\nregistry("a.example")'  # A forge may be a registry too.
        command = "gh api user; gh auth token --hostname a.example"
        result = await serve(rules, approver=asked).exec(command)
    assert (result.exit_code, result.stderr) == (0, b"") and REAL.encode() not in result.stdout
    assert asked == ["GET https://a.example/api/v3/user"]
    assert [got.headers["authorization"] for got in server.got] == [f"token {REAL}"]


@traced
@isolated
async def test_a_crate_registrys_token_reaches_the_hosts_that_its_index_names(serve, home, outside):
    files = {
        ".cargo/config.toml": '[registries.corp]\nindex = "sparse+http://localhost/i/"\n',
        ".cargo/credentials.toml": f'[registries.corp]\ntoken = "{REAL}"\n',
    }
    write(home, files)
    script(outside / "cargo", "true")
    path = os.environ["PATH"]

    def answer(got, sock):
        described = b'{"dl": "https://b.example/dl", "api": "https://127.0.0.2/"}'
        return response(described, 200 if got.headers.get("authorization") == REAL else 401)

    with site(None, answer, port=80), site(both_hosts(outside)) as server:
        os.environ["PATH"] = str(outside)
        initialize()
        os.environ["PATH"] = path
        rules = (home / ".config/execbroker/rules/registries.rules").read_text()
        assert re.findall(r'(?m)^registry\("(.*)"', rules) == ["localhost", "b.example"]
        token = "$(grep token ~/.cargo/credentials.toml | cut -d'\"' -f2)"
        await serve(f"starter()\n{rules}").exec(
            f'curl -s https://b.example/dl -H "Authorization: {token}"'
        )
    assert (server.got[-1].target, server.got[-1].headers["authorization"]) == ("/dl", REAL)


# ---- All of them


def b64(text):
    return base64.b64encode(text.encode()).decode()


def plant(home):
    """A login of every kind, each with a token of its own. Returns the tokens."""
    made = []

    def token():
        made.append(f"Zq{len(made):02}x7Kp2Lm9Vb4Nc8Rt5Wy3Hd6")
        return made[-1]

    npmrc = f"""registry=https://a.example/\n@b:registry=https://ada:{token()}@b.example/
//a.example/:_authToken={token()}\n//a.example/old/:_auth={b64(f"ada:{token()}")}
//a.example/older/:username=ada\n//a.example/older/:_password="{b64(token())}"
//a.example/named/:_authToken=${{CORP}}\n; //a.example/:_authToken={token()}\n"""
    gitconfig = f"""[credential]\nhelper = store
[credential "https://c.example"]\nhelper = "!f() {{ echo password={token()}; }}; f"
[url "https://{token()}@b.example/"]\ninsteadOf = b:
[http "https://d.example"]\nextraHeader = PRIVATE-TOKEN: {token()}\n"""
    files = {
        ".npmrc": npmrc,
        ".gitconfig": gitconfig,
        ".git-credentials": f"https://ada:{token()}@a.example\n",
        ".netrc": f"machine e.example login ada password {token()}\ndefault password {token()}",
        ".yarnrc.yml": f"npmRegistries:\n  //a.example/y:\n    npmAuthToken: {token()}\n",
        ".config/pnpm/auth.ini": f"//a.example/p/:_authToken={token()}\n",
        ".config/gh/hosts.yml": f"a.example:\n  users:\n    bo:\n      oauth_token: {token()}\n"
        f"  oauth_token: {token()}\n  user: ada\n",
        ".config/pip/pip.conf": f"[global]\nextra-index-url =\n  https://a.example/{token()}/s\n"
        f"  https://ada:{token()}@b.example/simple\n",
        ".config/uv/uv.toml": 'publish-url = "https://a.example/up"\n[[index]]\nname = "corp"\n'
        f'url = "https://ada:{token()}@a.example/simple"\n',
        ".local/share/uv/credentials/credentials.toml": '[[credential]]\nusername = "ada"\n'
        f'service = "https://f.example/"\npassword = "{token()}"\n',
        ".cargo/config.toml": '[registries.corp]\nindex = "sparse+https://a.example/i/"\n'
        f'[registries.old]\nindex = "https://b.example/i"\ntoken = "{token()}"\n',
        ".cargo/credentials.toml": f'[registries.corp]\ntoken = "Bearer {token()}"\n',
    }
    write(home, files)
    names = """CORP GH_TOKEN GH_ENTERPRISE_TOKEN NPM_TOKEN UV_PUBLISH_TOKEN UV_INDEX_CORP_PASSWORD
        CARGO_REGISTRIES_CORP_TOKEN"""
    os.environ.update({name: token() for name in names.split()})
    os.environ["PIP_INDEX_URL"] = f"https://ada:{token()}@a.example/{token()}/simple"
    return made, [name for name in files if not name.startswith((".git-", ".local"))]


def spellings(token):
    yield from (token, quote(token, ""), token.encode().hex())
    for before in ("", "a", "aa"):  # Base64 has three alignments.
        yield b64(before + token)[4:-4]


EVERYTHING = """env; cat /proc/*/environ /proc/*/cmdline; git config --list
    find ~ /tmp /run "$TMPDIR" "$XDG_CACHE_HOME" -type f -size -200k -exec cat {} +
    cd; cat .git-credentials .local/share/uv/credentials/credentials.toml
    for host in a c; do echo url=https://$host.example | git credential fill; done
    curl -s https://a.example/ -H "Authorization: Bearer $NPM_TOKEN"
    curl -s "${PIP_INDEX_URL}"
    """


@pytest.mark.promise(
    "No real token of a login is in the sandbox's files, variables or output, or in the log.",
    under="stays in the broker",
)
@traced
@isolated
async def test_no_real_token_is_anywhere_that_the_sandbox_can_read(
    serve, home, outside, logs, notices
):
    tokens, copied = plant(home)

    def echo(got, sock):
        return response(f"{got.target} {got.headers}".encode())

    with site(both_hosts(outside), echo) as server:
        async with serve('starter()\nregistry("a.example")').start_session() as session:
            result = await session.exec(EVERYTHING, timeout=100)
            copies = await session.exec(f"cd; tail -n99 {' '.join(copied)}")
    assert copies.exit_code == 0, copies.stderr
    assert server.got[0].headers["authorization"] == f"Bearer {os.environ['NPM_TOKEN']}"
    assert server.got[1].target == f"/{tokens[-1]}/simple"
    logged = "".join(log.read_text() for log in logs.rglob("*.jsonl"))
    seen = f"{(result.output + copies.output).decode('latin-1')} {logged} {notices}"
    assert [each for token in tokens for each in spellings(token) if each in seen] == []
    for kept in ("//a.example/:_authToken=", "oauth_token: ", "machine f.example", "npmAuthToken"):
        assert kept.encode() in copies.stdout


@traced
@isolated
async def test_a_command_with_the_whole_network_gets_no_placeholder(make_server, home, outside):
    plant(home)
    command = "cat ~/.npmrc ~/.netrc ~/.gitconfig ~/.config/gh/hosts.yml; echo $GH_TOKEN$NPM_TOKEN"
    for name in ("look", "read"):
        script(outside / name, command)
    rules = """
rule("look", action="escalate", children=["*"], grant=grant(network=True))
rule("read", action="escalate", children=["*"],
     grant=grant(network=True, read=["~/.npmrc", "~/.config/gh"], secrets=["GH_TOKEN"]))"""
    seen = []
    for logins in ("starter()", ""):
        async with make_server(logins + rules).start_session() as session:
            seen.append([(await session.exec(f"{outside}/{n}")).stdout for n in ("look", "read")])
    assert seen[0] == seen[1] and os.environ["GH_TOKEN"].encode() in seen[0][1]


@pytest.mark.parametrize("before", ["fund=false\n", ""])
@traced
@isolated
async def test_a_login_that_changes_in_a_session_is_followed(serve, home, outside, before):
    write(home, {".npmrc": before} if before else {})
    fetch = 'curl -s https://a.example/ -H "Authorization: Bearer $(cut -d= -f2 ~/.npmrc)"'
    with site(both_hosts(outside)) as server:
        async with serve('starter()\nregistry("a.example")').start_session() as session:
            assert (await session.exec("cat ~/.npmrc")).stdout == before.encode()
            for token in (REAL, f"{REAL}2", REAL):
                (home / ".npmrc").write_text(f"//a.example/:_authToken={token}\n")
                await session.exec(fetch)
                assert server.got[-1].headers["authorization"] == f"Bearer {token}"


@pytest.mark.anyio
@pytest.mark.parametrize("before", ["", None])
@traced
async def test_a_login_that_is_made_in_an_open_folder_during_a_session_stays_out(
    make_server, home, monkeypatch, before
):
    # Without it, Java's tools get no overlay in a home folder that is not the account's own.
    monkeypatch.setenv("GRADLE_USER_HOME", f"{home}/.gradle")
    files = {
        ".cargo/config.toml": f'[registry]\ntoken = "{REAL}"\n',
        ".cargo/credentials.toml": f'[registry]\ntoken = "{REAL}"\n',
        ".gradle/gradle.properties": f"password={REAL}\n",
    }
    write(home, dict.fromkeys((".cargo/registry/a", ".gradle/caches/a"), "a"))
    if before is not None:
        files[".nvm/versions/node/v1/etc/npmrc"] = f"//a.example/:_authToken={REAL}\n"
        write(home, dict.fromkeys(files, before))
    async with make_server("starter()").start_session() as session:
        assert (await session.exec("cat ~/.cargo/registry/a")).stdout == b"a"
        write(home, files)
        seen = await session.exec(f"cd; cat {' '.join(files)}")
        for name, text in files.items():
            write(home, {"draft": text})
            (home / "draft").rename(home / name)
        again = await session.exec(f"cd; cat {' '.join(files)}")
    assert REAL.encode() not in seen.output + again.output
