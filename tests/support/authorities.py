"""One server that answers with the broker's certificate for a.example, and a company's for b."""

import os
import ssl

import pytest

from execbroker.credentials.authority import server_context
from execbroker.credentials.certificates import roots, upstream
from support.network import http_server

RULES = 'host(["a.example", "b.example"])\nhost("opened.example", methods=["GET"])\n'
"""Both are passed through, so that only the sandbox's own trust is tried."""


@pytest.fixture(autouse=True)
def no_authorities_of_the_machine(monkeypatch):
    for name in (*roots.FILE_VARIABLES, "SSL_CERT_DIR", "GIT_SSL_CAPATH"):
        monkeypatch.delenv(name, raising=False)
    for name in [name for name in os.environ if name.startswith(("JAVA_", "MAVEN_", "GRADLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(upstream, "_writable", set())
    monkeypatch.setattr(upstream, "_from_settings", set())


def both_hosts(company, pages=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*company)

    def choose(sock, name, _):
        if name == "a.example":
            sock.context = server_context((name,))

    context.sni_callback = choose
    return http_server(pages, port=443, tls=context)
