"""A real client spends a placeholder at a real server."""

import json

import pytest

from execbroker import Credential, EscalateServer, Policy, Settings
from support import records, script
from support.network import certificate, http_server, isolated

HOSTS = ("api.example", "other.example")
SETTINGS = "\n".join(f'network.resolve."{host}" = "127.0.0.1"' for host in HOSTS)
CURL = 'curl -fsS -m 20 -H "Authorization: Bearer {}" https://{}/'


def pages(accepted, seen):
    """The page echoes a token that it accepts."""

    def page(handler):
        token = handler.headers["Authorization"].removeprefix("Bearer ")
        seen.append(token)
        handler.send_response(200 if token in accepted else 401)
        handler.send_header("Content-Length", str(len(token)))
        handler.end_headers()
        handler.wfile.write(token.encode())

    return {"/": page}


@pytest.fixture
def tls(scratch, monkeypatch):
    made = certificate(scratch, *HOSTS)
    monkeypatch.setenv("SSL_CERT_FILE", str(made.path))
    return made


@pytest.fixture
def serve(workspace, logs):
    def serve(policy):
        options = {"workspace": workspace, "audit": logs, "allow_hosts": HOSTS}
        return EscalateServer(policy, settings=Settings.parse(SETTINGS), **options)

    return serve


@isolated
async def test_each_chat_spends_only_its_own_token(serve, tls, logs):
    server, seen = serve(Policy()), []
    tokens = [f"dummy-token-of-chat-{number}" for number in (1, 2)]
    own = ([Credential("TOKEN", ["api.example"], value=token)] for token in tokens)
    with http_server(pages(tokens, seen), 443, tls=tls):
        async with (
            server.start_session(credentials=next(own)) as one,
            server.start_session(credentials=next(own)) as two,
        ):
            held = (await one.exec("printf $TOKEN")).stdout.decode()
            echoed = await one.exec(CURL.format("$TOKEN", "api.example"))
            await two.exec(CURL.format("$TOKEN", "api.example"))
            await two.exec(CURL.format(held, "api.example"))
            misplaced = await one.exec(CURL.replace("Bearer ", "k=").format(held, "api.example"))
            await one.exec(CURL.format("$TOKEN", "other.example"))
    assert seen == [*tokens, held, f"k={held}", held]
    assert echoed.stdout.decode() == held
    assert "only the placeholder of TOKEN" in misplaced.hint
    assert "dummy-token" not in json.dumps(records(logs))


@isolated
async def test_an_expired_token_is_renewed_and_a_removed_one_is_not_sent(serve, tls, home):
    mint = script(home / "mint", 'echo >>~/runs; echo "dummy-minted-$(wc -l <~/runs)"')
    rules = f'credential("TOKEN", hosts=["api.example"], command=["{mint}"])\n'
    rules += 'credential("FILED", hosts=["api.example"], file="~/token")'
    file, seen = script(home / "own.rules", rules, None), []
    with http_server(pages(["dummy-minted-2"], seen), 443, tls=tls):
        async with serve(Policy.load(file)).start_session() as session:
            held = (await session.exec("printf $TOKEN")).stdout.decode()
            fetch = CURL.format(held, "api.example")
            assert [(await session.exec(fetch)).exit_code for _ in range(3)] == [22, 0, 0]
            missing = await session.exec(CURL.format("$FILED", "api.example"))
            script(home / "token", "dummy-in-a-file", None)
            await session.exec(CURL.format("$FILED", "api.example"))
            file.write_text("")
            await session.reload_rules()
            await session.exec(fetch)
    assert seen == ["dummy-minted-1", "dummy-minted-2", "dummy-minted-2", "dummy-in-a-file", held]
    assert "the credential FILED (own.rules:2) cannot be used" in missing.hint


@isolated
async def test_a_file_in_an_open_folder_is_refused(serve, tls, outside):
    file, seen = script(outside / "token", "dummy-in-a-file", None), []
    rules = Policy.parse(f'credential("FILED", hosts=["api.example"], file="{file}")')
    with http_server(pages([], seen), 443, tls=tls):
        result = await serve(rules).exec(CURL.format("$FILED", "api.example"))
    assert "the sandbox can read the folder of its file" in result.hint and seen == []
