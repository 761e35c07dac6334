"""A container spends the user's logins and never has them, on a real Podman.

As in test_container_network.py, the server is the test's own, on the machine's loopback.
"""

import base64
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from execbroker import EscalateServer, Policy, Settings
from support.network import certificate
from support.opened import REAL

CLIENT = """
import base64, os, subprocess, sys, urllib.request
given = f"url={sys.argv[1]}\\n".encode()
said = subprocess.run(["git", "credential", "fill"], input=given, stdout=-1, check=True).stdout
basic = base64.b64encode(b"user:" + said.split(b"password=")[1].split()[0]).decode()
for value in (f"Basic {basic}", f"Bearer {os.environ['NPM_TOKEN']}"):
    urllib.request.urlopen(urllib.request.Request(sys.argv[1], headers={"Authorization": value}))
print(said, os.environ)
"""


def test_gits_login_and_one_in_a_variable_are_swapped(image, scratch, workspace, home, monkeypatch):
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response(204)
            self.end_headers()

    made, context = certificate(scratch, "a.example"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*made)
    monkeypatch.setenv("SSL_CERT_FILE", str(made.path))
    monkeypatch.setenv("NPM_TOKEN", f"npm{REAL}")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    settings = Settings.parse(
        f'sandbox = "container"\nimage = "{image}"\nengine = "podman"\n[network]\nproxy = ""\n'
        'resolve = { "a.example" = "127.0.0.1" }'
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.socket = context.wrap_socket(site.socket, server_side=True)
        threading.Thread(target=site.serve_forever, daemon=True).start()
        host = f"a.example:{site.server_port}"
        (home / ".gitconfig").write_text("[credential]\nhelper = store\n")
        (home / ".git-credentials").write_text(f"https://ada:{REAL}@{host}\n")
        (home / ".npmrc").write_text(f"//{host}/:_authToken=${{NPM_TOKEN}}\n")
        (workspace / "client.py").write_text(CLIENT)
        reads = f'host("a.example", port={site.server_port}, methods=["GET"])'
        policy = Policy.parse(f"starter()\n{reads}")
        result = EscalateServer(policy, workspace=workspace, settings=settings).exec_blocking(
            f"python3 client.py https://{host}/ && ! cat {home}/.git-credentials", timeout=100
        )
        site.shutdown()
    assert result.exit_code == 0, result.output.decode()
    assert seen == [
        f"Basic {base64.b64encode(f'ada:{REAL}'.encode()).decode()}",
        f"Bearer npm{REAL}",
    ]
    assert REAL.encode() not in result.output
