"""A working day's servers: registries, Node's releases, and forges over HTTPS and SSH."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from support.network import tcp_server

from . import forge, registries, web

HOSTS = [*registries.PUBLIC, *registries.PRIVATE, *registries.MIRRORS, *forge.HOSTS]


@contextmanager
def serving(remote, authority):
    """`remote` holds the git repositories and all uploads. This gives a list of the requests."""
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    options = [f"HostKey={remote}/key", f"AuthorizedKeysFile={remote}/users", "StrictModes=no"]
    options.append(f"SetEnv=PATH={remote}/bin:/usr/bin:/bin")
    received = []

    def login(sock):
        command = [sshd, "-i", "-f", "/dev/null", *(f"-o{option}" for option in options)]
        subprocess.run(command, stdin=sock, stdout=sock, stderr=subprocess.DEVNULL)

    @web.handler
    def site(request):
        received.append(request)
        if request.host not in HOSTS:
            return web.Reply(b"hello\n") if request.host == "localhost" else web.NOT_FOUND
        return (forge if request.host in forge.HOSTS else registries).answer(request, remote)

    with (
        tcp_server(site, port=443, tls=authority.server_context()),
        tcp_server(site, port=80),
        tcp_server(login, port=22),
    ):
        yield received
