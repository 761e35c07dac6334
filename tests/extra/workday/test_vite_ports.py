"""Several Vite servers at once, under the settings that `init` writes."""

import re
import socket
import subprocess
from contextlib import ExitStack
from urllib.request import urlopen

from execbroker.cli.init import initialize
from support import EXECBROKER, SLOWDOWN, require
from support.network import isolated

from .machine import FETCHED


@isolated
def test_each_vite_announces_a_url_of_its_own(scratch, home):
    require((FETCHED / "installed").exists(), "needs the tools of `make test-workday`")
    initialize(ask_tools=False, say=lambda line: None)
    modules = (FETCHED / "npm/node_modules").resolve()
    vite = ["env", "NO_COLOR=1", "node", modules / "vite/bin/vite.js"]
    with ExitStack() as stack:
        stack.enter_context(socket.create_server(("::1", 5173), family=socket.AF_INET6))
        servers, ports = {}, []
        for name in ("one", "two", "three"):
            (folder := scratch / name).mkdir()
            (folder / "index.html").write_text(f"<p>{name}</p>")
            argv = [*EXECBROKER, "run", "--read", modules, "--", *vite]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            servers[name] = stack.enter_context(subprocess.Popen(argv, cwd=folder, **pipes))
            stack.callback(servers[name].terminate)
        for name, server in servers.items():
            found = (re.search(rb"Local: +http://localhost:(\d+)/", line) for line in server.stdout)
            ports.append(int(next(filter(None, found))[1]))
            for host in ("127.0.0.1", "[::1]"):
                with urlopen(f"http://{host}:{ports[-1]}/", timeout=60 * SLOWDOWN) as page:
                    assert f"<p>{name}</p>" in page.read().decode()
    assert sorted(ports) == [5174, 5175, 5176]
