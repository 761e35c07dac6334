"""Real clients reach real servers by name, with no proxy variable and no change to either."""

import glob
import io
import json
import os
import pwd
import shutil
import socket
import subprocess
import tarfile
import threading
import zipfile
from contextlib import contextmanager

import pytest

from support import PYTHON, ROOT, records, require, wait_until
from support.hosts import connects, python, traced
from support.network import certificate, http_server, isolated, read_all, tcp_server

TOOLS = ROOT / "build/real_clients"
WEB = 'host("a.example")'


@pytest.fixture
def cert(outside):
    return certificate(outside, "a.example", "b.example")


def program(name):
    folders = [*os.get_exec_path(), "/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")]
    found = shutil.which(name, path=os.pathsep.join(folders))
    require(found, f"{name} is not installed")
    return found


def tool(name, folder):
    """A copy in `folder`, since the checkout may be where a sandbox cannot see it."""
    require((TOOLS / name).exists(), f"`make test-hosts` installs {name}")
    copy = shutil.copytree if (TOOLS / name).is_dir() else shutil.copy
    return copy(TOOLS / name, folder / os.path.basename(name))


@contextmanager
def listening(argv, port, **options):
    def accepts():
        assert process.poll() is None, f"{argv} has ended"
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(argv, **options) as process:
        try:
            wait_until(accepts, 60)
            yield
        finally:
            process.terminate()


async def output(server, command):
    result = await server.exec(command, timeout=100)
    assert result.exit_code == 0, result.output.decode()
    return result.stdout.decode()


def assert_carried(logs, *targets):
    """Only `targets` were tried, and each connection has an end with no failure."""
    assert set(connects(logs)) == {(host, port, "allow") for host, port in targets}
    ends = records(logs, "disconnect")
    assert len(ends) == len(connects(logs)) and not [end for end in ends if "failure" in end]


def wheel():
    metadata = "Metadata-Version: 2.1\nName: sample\nVersion: 1\n"
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("sample.py", "arrived")
        archive.writestr("sample-1.dist-info/METADATA", metadata)
        archive.writestr("sample-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("sample-1.dist-info/RECORD", "")
    return data.getvalue()


@pytest.mark.parametrize("client", ["pip", "uv"])
@isolated
async def test_a_python_package_is_installed(serve, logs, workspace, outside, cert, client):
    name = "sample-1-py3-none-any.whl"
    link = f'<!DOCTYPE html><a href="https://b.example/{name}">{name}</a>'
    if client == "pip":
        tool("pip", outside)
        command = f"PIP_CONFIG_FILE=/dev/null PYTHONPATH={outside} {PYTHON} -m pip install"
        command += f" --disable-pip-version-check --cert {cert.path}"
    else:
        # uv refuses a server whose own certificate is an authority's.
        cert = certificate(outside, "b.example", "a.example", authority=False)
        command = f"SSL_CERT_FILE={cert.path} {tool('bin/uv', outside)} pip install"
        command += f" --no-config --python {PYTHON}"
    command += " --no-cache-dir --target site --index-url https://a.example/simple/ sample"
    with http_server({"/simple/sample/": link.encode(), f"/{name}": wheel()}, 443, tls=cert):
        await output(serve('host(["a.example", "b.example"])'), command)
    assert (workspace / "site/sample.py").read_text() == "arrived"
    assert_carried(logs, ("a.example", 443), ("b.example", 443))


def registry(workspace, cert, **scripts):
    """The pages of a registry with one package, on which the workspace depends."""
    manifest = {"name": "sample", "version": "1.0.0", "scripts": scripts}
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        entry, text = tarfile.TarInfo("package/package.json"), json.dumps(manifest).encode()
        entry.size = len(text)
        archive.addfile(entry, io.BytesIO(text))
    version = manifest | {"dist": {"tarball": "https://a.example/sample.tgz"}}
    listing = {"name": "sample", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    (workspace / "package.json").write_text('{"dependencies": {"sample": "1.0.0"}}')
    (workspace / ".npmrc").write_text(
        f"registry=https://a.example/\ncafile={cert.path}\ncache={workspace}/cache\n"
        "audit=false\nfund=false\nupdate-notifier=false\nfetch-retries=0\n"
    )
    return {"/sample": json.dumps(listing).encode(), "/sample.tgz": data.getvalue()}


@isolated
async def test_npm_installs_a_package(serve, logs, workspace, cert):
    with http_server(registry(workspace, cert), 443, tls=cert):
        await output(serve(WEB), f"{program('npm')} install")
    assert (workspace / "node_modules/sample/package.json").exists()
    assert_carried(logs, ("a.example", 443))


@traced
@isolated
async def test_an_install_script_under_a_granted_npm_ci_has_none_of_the_grants_hosts(
    serve, logs, workspace, cert
):
    fetch = "node -e \"fetch('http://a.example/node').catch(() => {})\""
    own = "(echo GET /shell >/dev/tcp/a.example/80)"
    script = f"curl -s a.example/curl; {fetch}; bash -c '{own}'; touch {workspace}/script-ran"
    pages = registry(workspace, cert, postinstall=script)
    package = {"version": "1.0.0", "resolved": "https://a.example/sample.tgz"}
    packages = {"": {"dependencies": {"sample": "1.0.0"}}}
    packages["node_modules/sample"] = package | {"hasInstallScript": True}
    lock = {"lockfileVersion": 3, "packages": packages}
    (workspace / "package-lock.json").write_text(json.dumps(lock))
    rules = 'rule(["npm", "ci"], action="escalate", grant=grant(hosts=["a.example"]))'
    with http_server(pages, 443, tls=cert) as secure, http_server(port=80) as plain:
        await output(serve(rules), "npm ci")
    assert (workspace / "script-ran").exists() and ("a.example", "/sample.tgz") in secure.requests
    assert plain.connections == 0
    assert connects(logs).count(("a.example", 80, "deny")) == 3


@isolated
async def test_nodes_fetch(serve, logs, cert):
    source = "fetch('https://a.example/').then(r => r.text()).then(t => process.stdout.write(t))"
    command = f'NODE_EXTRA_CA_CERTS={cert.path} {program("node")} -e "{source}"'
    with http_server(port=443, tls=cert):
        assert await output(serve(WEB), command) == "hello\n"
    assert_carried(logs, ("a.example", 443))


@isolated
async def test_both_of_javas_clients(serve, logs, workspace):
    (workspace / "Get.java").write_text("""
        import java.net.URI;
        import java.net.http.*;
        class Get {
            public static void main(String[] args) throws Exception {
                var uri = URI.create("http://a.example/");
                System.out.write(uri.toURL().openStream().readAllBytes());
                var request = HttpRequest.newBuilder(uri).build();
                var text = HttpResponse.BodyHandlers.ofString();
                System.out.print(HttpClient.newHttpClient().send(request, text).body());
            }
        }""")
    command = f"{program('java')} -XX:TieredStopAtLevel=1 Get.java"
    with http_server(port=80):
        assert await output(serve(WEB), command) == "hello\nhello\n"
    assert_carried(logs, ("a.example", 80))


@isolated
async def test_git_clones_and_pushes_over_ssh(serve, logs, home, outside):
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", outside / "key"], check=True)
    subprocess.run(["git", "init", "-q", "--bare", outside / "origin"], check=True)
    (outside / "known").write_text("a.example " + (outside / "key.pub").read_text())
    (outside / "sshd_config").write_text(
        f"HostKey {outside}/key\nAuthorizedKeysFile {outside}/key.pub\nStrictModes no\n"
        f"PasswordAuthentication no\nPermitUserRC no\nSetEnv HOME={home}\n"
    )
    (outside / "ssh_config").write_text(
        f"IdentityFile {outside}/key\nUserKnownHostsFile {outside}/known\nBatchMode yes\n"
    )
    sshd = [program("sshd"), "-i", "-e", "-f", outside / "sshd_config"]
    if os.geteuid() == 0:  # It then needs a folder that only its service makes.
        sshd = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", "/run", "--dir", "/run/sshd", *sshd]
    url = f"{pwd.getpwuid(os.geteuid()).pw_name}@a.example:{outside}/origin"
    command = f"""set -e; export GIT_SSH_COMMAND='ssh -F {outside}/ssh_config'
        git clone -q {url} /tmp/clone; cd /tmp/clone
        git -c user.name=A -c user.email=a@a.example commit -q --allow-empty -m pushed
        git push -q origin HEAD:refs/heads/work"""
    with tcp_server(lambda sock: subprocess.run(sshd, stdin=sock, stdout=sock), 22):
        await output(serve('host("a.example", port=22)'), command)
    subject = ["git", "-C", outside / "origin", "log", "--format=%s", "work"]
    assert subprocess.check_output(subject) == b"pushed\n"
    assert_carried(logs, ("a.example", 22))


@isolated
async def test_psql_reaches_the_machines_database_and_one_by_name(serve, logs, outside, cert):
    # PostgreSQL refuses to run as root.
    user = ["unshare", "--user", "--map-user=65534"] if os.geteuid() == 0 else []
    data = outside / "data"
    initdb = [program("initdb"), "--no-sync", "--no-locale", "-A", "trust", "-U", "tests", data]
    subprocess.run([*user, *initdb], check=True)
    postgres = [*user, program("postgres"), "-D", data, "-k", "", "-h", "127.0.0.1", "-F", "-l"]
    postgres += [f"--ssl_cert_file={cert.path}", f"--ssl_key_file={cert.key}"]
    psql = f"{program('psql')} -XAt -U tests -d postgres -c 'select 6 * 7' -h"
    with listening(postgres, 5432):
        wait_until(lambda: subprocess.run(f"{psql} 127.0.0.1", shell=True).returncode == 0)
        server = serve('host(["localhost", "a.example"], port=5432)')
        command = f"{psql} localhost && PGSSLMODE=require {psql} a.example"
        assert await output(server, command) == "42\n42\n"
        assert_carried(logs, ("localhost", 5432), ("a.example", 5432))
        refused = await serve(WEB).exec(f"{psql} localhost")
    assert (refused.exit_code, refused.stdout) == (2, b"")


@isolated
async def test_a_websocket_takes_turns(serve, logs, outside):
    tool("websockets", outside)
    prelude = f"import sys; sys.path.append({str(outside)!r})\n"
    server = """
from websockets.sync.server import serve
serve(lambda peer: [peer.send(each.upper()) for each in peer], "127.0.0.1", 80).serve_forever()
"""
    client = """
from websockets.sync.client import connect
with connect("ws://a.example/", open_timeout=60) as peer:
    for word in ("one", "two" * 100_000, "three"):
        peer.send(word)
        print(peer.recv() == word.upper())
"""
    with listening([PYTHON, "-c", prelude + server], 80):
        assert await output(serve(WEB), python(prelude + client)) == "True\n" * 3
    assert_carried(logs, ("a.example", 80))


@isolated
async def test_http2_with_and_without_tls(serve, logs, cert):
    server = f"""
        const http2 = require("http2"), read = require("fs").readFileSync;
        const answer = (request, response) => response.end(request.httpVersion + "\\n");
        const tls = {{cert: read("{cert.path}"), key: read("{cert.key}")}};
        http2.createSecureServer(tls, answer).listen(443, "127.0.0.1", () =>
            http2.createServer(answer).listen(80, "127.0.0.1"));"""
    command = f"curl -sS --cacert {cert.path} 'https://a.example/[1-3]'"
    command += " && curl -sS --http2-prior-knowledge http://a.example/"
    with listening([program("node"), "-e", server], 80):
        assert await output(serve(WEB), command) == "2.0\n" * 4
    assert_carried(logs, ("a.example", 443), ("a.example", 80))
    assert len(connects(logs)) == 2


@isolated
async def test_each_event_of_a_slow_stream_arrives_before_the_next_is_sent(serve, workspace):
    def stream(handler):
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream")
        handler.end_headers()
        for number in range(3):
            handler.wfile.write(b"data: %d\n\n" % number)
            wait_until((workspace / f"got-{number}").exists)
        whole.set()

    whole = threading.Event()
    command = "curl -sSN a.example/events | while read -r _ number; do : >got-$number; done"
    with http_server({"/events": stream}, 80):
        await output(serve(WEB), command)
    assert whole.is_set()


@isolated
async def test_a_server_answers_after_the_client_has_closed_its_half(serve, logs):
    client = """
sock = socket.create_connection(("a.example", 80))
sock.sendall(bytes(1_000_000))
sock.shutdown(socket.SHUT_WR)
print(sock.makefile().read())
"""
    with tcp_server(lambda sock: sock.sendall(b"%d" % len(read_all(sock))), 80):
        assert await output(serve(WEB), python(client)) == "1000000\n"
    assert_carried(logs, ("a.example", 80))
