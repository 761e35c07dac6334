"""A sandbox trusts the broker's authority besides all that it trusted, and never has the key."""

import shutil
import subprocess
import sys

import pytest

from execbroker import Policy, SandboxError
from execbroker.credentials.certificates import store, upstream
from support import PYTHON, authorities, execbroker, hosts, script
from support.authorities import RULES, both_hosts
from support.network import certificate, isolated

notices, serve = hosts.notices, hosts.serve
no_authorities_of_the_machine = authorities.no_authorities_of_the_machine

URLLIB = "import sys, urllib.request as r; r.urlopen(sys.argv[1])"
CURL = "curl -fsS -o /dev/null"
GIT = "git ls-remote"
PAGES = {"/": b"", "/info/refs": b"", "/HEAD": b"ref: refs/heads/main\n"}
RUN_NODE = "require('child_process').execSync('node fetch.js', {stdio: 'inherit'})"
OURS = "env | grep /dev/execbroker | cut -d= -f1 | sort | xargs"


def on_both(*clients):
    return (
        "set -e; for h in a b; do "
        + "".join(f"{client} https://$h.example/; " for client in clients)
        + "done"
    )


async def output(server, command):
    result = await server.exec(command, timeout=60)
    assert result.exit_code == 0, result.output.decode()
    return result.stdout.decode()


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def company(home):
    (folder := home / "certs").mkdir()
    return certificate(folder, "b.example")


@pytest.mark.parametrize("surface", ["cli", pytest.param("gateway", marks=pytest.mark.heavy)])
@isolated
async def test_clients_trust_the_broker_and_the_company(serve, company, monkeypatch, surface):
    (both := company.path.with_name("with-key.pem")).write_text(
        company.key.read_text() + company.path.read_text()
    )
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(both))
    node = "node -e 'fetch(process.argv[1]).then(r => r.text())'"
    clients = CURL, f"env -i {CURL}", GIT, node, f"{PYTHON} -IS -c '{URLLIB}'"
    with both_hosts(company, PAGES):
        command = f"{on_both(*clients)}; ! grep -rl PRIVATE /dev/execbroker && {OURS}"
        names = await output(serve(RULES, surface=surface, read=[sys.base_prefix]), command)
    always = {"DENO_CERT", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"}
    assert set(names.split()) - {"MAVEN_OPTS", "GRADLE_OPTS"} == always


@pytest.mark.parametrize("read", [[], ["~"]])
@isolated
async def test_a_file_in_the_users_settings_gains_the_authority(serve, company, home, read):
    (home / ".gitconfig").write_text(f'[http "https://b.example"]\n sslCAInfo = {company.path}\n')
    shutil.copy(company.path, other := home / "certs/npm.pem")
    (home / ".npmrc").write_text(f"cafile={other}\n")
    before = other.read_bytes()
    with both_hosts(company, PAGES):
        await output(serve(RULES, read=read), on_both(GIT, f"{CURL} --cacert {other}"))
    assert other.read_bytes() == before
    assert str(other) in upstream.named()
    assert str(company.path) not in upstream.named()  # It is for one host only.


@isolated
async def test_a_file_in_the_projects_settings_counts_for_its_tool_alone(serve, workspace):
    company = certificate(workspace, "b.example")
    subprocess.run(["git", "init", "-q", workspace], check=True)
    subprocess.run(["git", "-C", workspace, "config", "http.sslCAInfo", company.path], check=True)
    inline = company.path.read_text().replace("\n", "\\n")
    (workspace / ".npmrc").write_text(f'ca="{inline}"\n')
    clients = GIT, f'{CURL} --cacert "$npm_config_cafile"'
    with both_hosts(company, PAGES):
        await output(serve(RULES), f"{on_both(*clients)}; ! {CURL} https://b.example/")
    assert str(company.path) not in upstream.named()


@isolated
async def test_a_variable_keeps_a_file_that_the_sandbox_makes_later(serve, workspace, monkeypatch):
    monkeypatch.setenv("CURL_CA_BUNDLE", str(workspace / "b.example.pem"))
    monkeypatch.setenv("CONDA_SSL_VERIFY", "false")
    async with serve(RULES).start_session() as session:
        assert await output(session, "echo $CONDA_SSL_VERIFY") == "false\n"
        with both_hosts(certificate(workspace, "b.example"), PAGES):
            await output(session, on_both(CURL, f'{CURL} --cacert "$REQUESTS_CA_BUNDLE"'))


@pytest.mark.anyio
async def test_a_project_cannot_have_a_closed_file_copied(serve, company, workspace):
    (workspace / ".npmrc").write_text(f"cafile={company.path}\n")
    line = company.path.read_text().splitlines()[2]
    await output(serve(RULES), f"[ -f $npm_config_cafile ] && ! grep -rF '{line}' /dev/execbroker")


@pytest.mark.anyio
async def test_only_commands_that_connect_through_the_broker_get_it(serve, outside):
    line = store.authority().certificate.decode().splitlines()[2]
    look = f"echo $(grep -lF '{line}' /etc/ssl/certs/ca-certificates.crt $SSL_CERT_FILE | wc -l)"
    grants = {
        "relayed": 'grant(hosts=["c.example"])',
        "direct": "grant(network=True)",
        "unconfined": None,
    }
    rules = RULES
    for name, grant in grants.items():
        path = script(outside / name, f'{look} "${{SSL_CERT_FILE:+set}}"')
        rules += f'rule(["{path}"], action="escalate", grant={grant}, '
        rules += 'env=["SSL_CERT_FILE"])\n'
    assert await output(serve(rules), "relayed; direct; unconfined") == "2 set\n0 \n0 \n"
    child, parent = script(outside / "child", OURS), script(outside / "parent", "child")
    rules += f'rule("{parent}", action="escalate", grant=grant(network=True), children=[])\n'
    back, usual = (await output(serve(rules), f"parent; {child}")).splitlines()
    assert back == usual != ""
    assert await output(serve('host("a.example")'), f"{look}; {OURS}") == "0\n\n"
    assert await output(serve(RULES, sandbox="none"), f"{look}; {OURS}") == "0\n\n"


@pytest.mark.parametrize("watch", [False, True])
@isolated
async def test_a_reload_can_open_the_first_host(serve, company, scratch, watch):
    (rules := scratch / "my.rules").write_text('host("a.example")')
    with both_hosts(company, PAGES):
        async with serve(Policy.load(rules), watch_rules=watch).start_session() as session:
            assert bool((await output(session, OURS)).strip()) == watch
            rules.write_text(RULES)
            await session.reload_rules()
            await output(session, f"{CURL} https://a.example/ && {GIT} https://a.example/")


@pytest.mark.anyio
async def test_no_flag_or_grant_shows_the_key(serve, outside, home, monkeypatch):
    monkeypatch.setattr(store, "_held", [])
    store.authority()
    key = store.path()
    rules = RULES
    grants = {"reads": 'read=["~"]', "writes": 'write=["~/.local"]', "names": f'read=["{key}"]'}
    for name, grant in grants.items():
        path = script(outside / name, f"echo {name}; cat {key}")
        rules += f'rule(["{path}"], action="escalate", grant=grant({grant}))\n'
    result = await serve(rules, read=["/", home]).exec(
        f"cat {key}; reads; writes; names; cat /dev/execbroker/*.pem"
    )
    assert result.stdout.startswith(b"reads\nwrites\n") and b"CERTIFICATE" in result.stdout
    assert b"PRIVATE KEY" not in result.output
    with pytest.raises(SandboxError, match="belongs to execbroker"):
        serve(read=[key])


def test_doctor_names_opened_hosts_and_credentials_and_no_value(scratch, workspace, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "dummy-value-1234567890")
    monkeypatch.setenv("PIP_CERT", str(inside := certificate(workspace, "b.example").path))
    (rules := scratch / "my.rules").write_text(
        f'{RULES}credential("DEPLOY_TOKEN", hosts=["api.example:8443"])\n'
        'credential("UNSET", hosts=["api.example"])\n'
    )
    said = execbroker("doctor", "--rules", rules, cwd=workspace).stdout.decode()
    assert "opened.example to judge methods (my.rules:2)\n" in said
    assert "api.example:8443 for the credential DEPLOY_TOKEN\n" in said
    assert "DEPLOY_TOKEN, for api.example:8443\n" in said
    assert "warn  secrets    the credential UNSET" in said
    assert f"warn  opened     the broker does not check servers by {inside}" in said
    assert "dummy-value" not in said


@pytest.mark.heavy
@isolated
async def test_npms_cafile_serves_on_both_sides_of_an_opened_host(serve, company, home, workspace):
    (home / ".npmrc").write_text(f"cafile={company.path}\n")
    rules = 'host("b.example", methods=["GET"])'
    ping = "npm ping --fetch-retries 0 --no-update-notifier --registry https://b.example/"
    with both_hosts(company, {"/-/ping": b"{}"}) as web:
        await output(serve(rules), ping)
        (home / ".npmrc").write_text(f"cafile={shutil.copy(company.path, workspace)}\n")
        company.path.unlink()
        result = await serve(rules).exec(f"{ping}; curl -s https://b.example/")
    assert len(web.requests) == 1
    assert f"can write {workspace}/b.example.pem, so that does not" in result.hint


@pytest.mark.heavy
@isolated
def test_an_agent_and_its_commands_reach_an_opened_host(
    company, home, outside, workspace, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(company.path))
    fetch = "fetch('https://b.example/').then(answer => console.log(answer.status))"
    (workspace / "fetch.js").write_text(fetch)
    agent = script(outside / "agent", f"{fetch}\n{RUN_NODE}", f"#!{shutil.which('node')}")
    config = home / ".config/execbroker"
    script(config / "agents/own.toml", f'program = "{agent}"', None)
    script(config / "rules/own.rules", 'host("b.example", methods=["GET"])', None)
    script(config / "config.toml", 'network.resolve = { "b.example" = "127.0.0.1" }', None)
    with both_hosts(company):
        done = execbroker("agent", "own", cwd=workspace)
    assert done.stdout.split() == [b"200", b"200"], done.stderr
