"""From the connections of a real session to its views, to rules, and back to a session."""

import json

from support import execbroker
from support.network import http_server, isolated


@isolated
def test_rules_learned_from_real_connections_allow_those_and_no_others(scratch, workspace, gate):
    config, rules = scratch / "config.toml", scratch / "learned.rules"
    config.write_text('[network.resolve]\n"a.example" = "127.0.0.1"\n"b.example" = "127.0.0.1"')

    def run(*options):
        script = "curl -s http://a.example/; curl -s http://b.example/; true"
        flags = "--config", config, "--gate", gate, *options
        return execbroker("run", *flags, "-c", script, cwd=workspace).stdout

    with http_server(port=80) as server:
        assert run("--allow-host", "a.example") == b"hello\n"
        tree = execbroker("audit", "tree", "--host", "a.example").stdout.decode()
        assert "connect a.example:80  # sent " in tree
        assert ("curl -s http://a.example/" in tree) == (gate == "trace")
        assert "refused-host" in json.loads(execbroker("audit", "list", "--json").stdout)["flags"]
        export = execbroker("audit", "export")
        assert (export.returncode, b'"Network Activity: Close"' in export.stdout) == (0, True)

        rules.write_bytes(execbroker("learn").stdout)
        assert 'host("a.example", port=80)' in rules.read_text()
        assert execbroker("replay", "--rules", rules).returncode == 0
        assert run("--rules", rules) == b"hello\n"
    assert server.requests == [("a.example", "/")] * 2
