"""The keyring by itself: placeholders, the swap, and where values come from."""

import base64
import os
import time

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from execbroker import BrokerError, Connection, Credential, Grant, Policy
from execbroker.credentials import values
from execbroker.credentials.headers import swapped, tokens_in
from execbroker.credentials.keyring import Keyring
from execbroker.credentials.login import Login, Secret
from execbroker.credentials.placeholders import placeholder_for
from execbroker.secrets import known
from execbroker.setup import make_setup
from execbroker.traffic import HostRequest
from support import script

pytestmark = pytest.mark.anyio

REAL = "ghp_" + "Dummy0Token1" * 3


@pytest.fixture
def make(workspace):
    def make(rules="", hosts=("api.example",), **fields):
        own = [Credential("TOKEN", hosts, **fields)] if fields else []
        setup = make_setup(Policy.parse(rules), workspace=workspace, credentials=own).for_session()
        keyring = Keyring(setup, setup.session_writable())
        keyring.discover()
        return keyring

    return make


def basic(text):
    return "Basic " + base64.b64encode(text.encode()).decode()


def judged(keyring, value, url="https://api.example:443/", header="Authorization"):
    scheme, _, authority, path = url.split("/", 3)
    host, _, port = authority.partition(":")
    connection = Connection(host, int(port))
    request = HostRequest(
        connection=connection, scheme=scheme[:-1], method="GET", path=f"/{path}", reads=True
    )
    headers = [(header.encode(), value.encode())]
    return replace(request, credentials=keyring.spent_by(request, headers, None)), headers


async def sent(keyring, value=None, *where, **header):
    request, headers = judged(keyring, value or held(keyring), *where, **header)
    headers, _ = await keyring.swap(request, headers, request.path.encode())
    return headers[0][1].decode()


def held(keyring):
    return keyring.variables(None)["TOKEN"]


@pytest.mark.parametrize(
    ("value", "prefix"),
    [
        (REAL, "ghp_"),
        ("github_pat_11" + "Ab3" * 20, "github_pat_"),
        ("sk-ant-api03-" + "Ab3_" * 20, "sk-ant-api03-"),
        ("sk-proj-" + "Ab3" * 20, "sk-proj-"),
        ("acme_live_" + "Ab3" * 10, "acme_live_"),
        ("correct_horse_battery-staple", ""),
        ("0123456789abcdef" * 2, ""),
    ],
)
def test_a_placeholder_keeps_only_the_kind_and_the_length(value, prefix):
    made = {placeholder_for(value) for _ in range(20)}
    assert len(made) == 20
    assert os.path.commonprefix(list(made)) == prefix  # noqa: RUF071
    assert all(len(each) == len(value) and each.removeprefix(prefix).isalnum() for each in made)


@pytest.mark.parametrize(
    "form",
    [
        str,
        "Bearer {}".format,
        "token  {}".format,
        lambda t: basic(f"me:{t}"),
        lambda t: basic(f"{t}:"),
    ],
)
async def test_a_whole_value_is_swapped_and_its_echo_is_known(make, form):
    keyring = make(value=REAL)
    assert keyring.revealed("api.example") == {}
    assert await sent(keyring, form(held(keyring)), header="authorization") == form(REAL)
    echo = form(REAL).encode()
    for real, stand_in in keyring.revealed("api.example").items():
        assert len(real) == len(stand_in)
        echo = echo.replace(real, stand_in)
    assert echo.decode() == form(held(keyring))
    assert keyring.revealed("other.example") == {}
    assert list(known.places(f"a {REAL}"))


@pytest.mark.parametrize(
    ("form", "url", "header", "cause"),
    [
        ("{}", "https://other.example:443/", "Authorization", "only for api.example:443, *.cdn"),
        ("{}", "https://api.example:8443/", "Authorization", "only for api.example:443"),
        ("{}", "https://cdn.example:443/", "Authorization", "only for"),
        ("{}", "https://notcdn.example:443/", "Authorization", "only for"),
        ("{}", "http://a.cdn.example:80/", "Authorization", "plain HTTP"),
        ("{}", "https://api.example:443/", "X-Key", "in the header X-Key, and is swapped only in"),
        ("Bearer x{}", "https://api.example:443/", "Authorization", "whole value"),
        ("a=b, c={}", "https://api.example:443/", "Authorization", "whole value"),
    ],
)
async def test_anywhere_else_it_is_text_and_a_401_is_explained(make, form, url, header, cause):
    keyring = make(hosts=["api.example:443", "*.cdn.example"], value=REAL)
    value = form.format(held(keyring))
    request, headers = judged(keyring, value, url, header)
    assert request.credentials == ()
    assert await keyring.swap(replace(request, credentials=("TOKEN",)), headers, b"/") == (
        headers,
        b"/",
    )
    assert cause in keyring.unauthorized(request, headers)
    assert keyring.unauthorized(*judged(keyring, "Bearer another", url, header)) is None


async def test_plain_http_needs_the_loopback_or_the_users_word(make):
    keyring = make(hosts=["http://old.example", "localhost:8000"], value=REAL)
    for url in ("http://old.example:80/", "https://old.example:443/", "http://127.0.0.1:8000/"):
        assert await sent(keyring, None, url) == REAL
    assert REAL.encode() in keyring.revealed("localhost")


async def test_only_this_sessions_placeholder_and_only_what_was_judged_is_spent(make):
    one, other = make(value=REAL), make(value=REAL)
    assert await sent(one, held(other)) == held(other)
    request, headers = judged(one, held(one))
    assert await one.swap(replace(request, credentials=("OTHER",)), headers, b"/") == (
        headers,
        b"/",
    )


async def test_a_common_word_is_not_taken_out_of_responses(make):
    keyring = make(value="admin")
    assert await sent(keyring, basic(f"me:{held(keyring)}")) == basic("me:admin")
    assert list(keyring.revealed("api.example")) == [base64.b64encode(b"me:admin").rstrip(b"=")]


@given(st.binary(), st.binary(), st.sampled_from([b"", b"Basic ", b"basic\t", b"Bearer "]))
def test_whatever_holds_a_placeholder_can_be_swapped(before, after, scheme):
    plain = before + b"PLACEHOLDER" + after
    for value in (scheme + plain, scheme + base64.b64encode(plain)):
        if b"PLACEHOLDER" in tokens_in(value):
            assert b"real" in tokens_in(swapped(value, b"PLACEHOLDER", Secret("real"))[0])


async def test_a_missing_variable_is_unset_and_named(make, monkeypatch):
    monkeypatch.setenv("BLANK", " ")
    keyring = make('credential("TOKEN", ["api.example"])\ncredential("BLANK", ["b.example"])')
    assert keyring.environment({"BLANK": " "}, None) == {}
    assert "TOKEN" in keyring.unauthorized(*judged(keyring, "Bearer"))
    keyring.tell_missing((told := []).append)
    keyring.tell_missing(told.append)
    assert [line.rpartition(" is ")[2] for line in told] == ["not set", "empty"]


async def test_a_file_is_read_as_people_save_it_and_again_when_it_changes(make, home):
    file = home / "token"
    file.write_text(REAL)
    keyring = make(file="~/token")
    assert held(keyring).startswith("ghp_") and len(held(keyring)) == len(REAL)
    saved = ["one-1\n", "\ufefftwo-2\r\n", "two-3\r\n\r\n"]
    for data in (*(text.encode() for text in saved), "two-4\r\n".encode("utf-16")):
        file.write_bytes(data)
        assert (await sent(keyring)).encode() in data.replace(b"\0", b"")
    time.sleep(0.06)
    assert await sent(keyring) == await sent(keyring) == "two-4"
    problems = {
        b"\n": "is empty",
        b"dummy-a\nX-Other: b\n": "more than one line",
        b"dummy-a\0b": "no header can hold",
        b"dummy-\xff": "is not text",
        b"dummy-" * 9000: "longer than 16 KiB",
    }
    for data, problem in problems.items():
        file.write_bytes(data)
        with pytest.raises(BrokerError, match=f"credential TOKEN .*{problem}") as error:
            await sent(keyring)
        assert "dummy" not in str(error.value)
    file.unlink()
    with pytest.raises(BrokerError, match="No such file"):
        await sent(keyring)
    os.mkfifo(file)
    with pytest.raises(BrokerError, match="not a regular file"):
        await sent(keyring)


async def test_a_file_that_the_sandbox_could_choose_is_refused(make, home, workspace):
    for folder in (home, workspace, home / "granted"):
        script(folder / "token", REAL, None)
    (workspace / "link").symlink_to(home / "token")
    (home / "link").symlink_to(workspace / "link")
    rules = 'rule("tool", action="escalate", grant=grant(write=["~/granted"]))'
    for file in (workspace / "token", workspace / "link", "~/link", "~/granted/token"):
        with pytest.raises(BrokerError, match="the sandbox could change or re-point"):
            await sent(make(rules, file=file))


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_command_runs_late_once_at_a_time_and_again_after_a_401(
    make, home, workspace, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", f"/usr/lib:{workspace}/src")
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    monkeypatch.chdir(workspace)
    script(workspace / "bin/wc", "echo chosen")
    body = 'echo "$PWD$PYTHONPATH" >>~/runs; sleep 0.05; echo "$1-$(wc -l <~/runs)"'
    keyring = make(command=[script(home / "mint", body), "minted"])
    assert not (home / "runs").exists()
    results = []

    async def use():
        results.append(await sent(keyring))

    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(use)
    assert keyring.unauthorized(*judged(keyring, held(keyring))) is None
    await use()
    assert results == ["minted-1"] * 3 + ["minted-2"]
    assert (home / "runs").read_text() == "/\n/\n"


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (f"echo {REAL}; echo {REAL} >&2; exit 3", "ended with status 3"),
        ("true", "is empty"),
        ("yes", "printed more than 16 KiB"),
        ("sleep 30", "did not end within"),
    ],
)
async def test_a_commands_failure_is_named(make, home, monkeypatch, capfd, body, problem):
    if "sleep" in body:
        monkeypatch.setattr(values, "COMMAND_SECONDS", 0.1)
    with pytest.raises(BrokerError, match=problem) as error:
        await sent(make(command=[script(home / "mint", body)]))
    assert REAL not in f"{error.value} {capfd.readouterr()}"


async def test_a_command_that_the_sandbox_could_choose_never_runs(
    make, home, workspace, monkeypatch
):
    mint = script(workspace / "mint", f"touch {home}/ran; echo {REAL}")
    (home / "link").symlink_to(mint)
    monkeypatch.setenv("PATH", f"{workspace}:{os.environ['PATH']}")
    commands = [["mint"], [mint], ["~/link"], ["sh", mint], ["sh", "-c", f"true; . '{mint}'"]]
    commands += [["sh", "-c", "$HOME/link"], [script(home / "by-shebang", "", f"#!{mint}")]]
    for command in commands:
        with pytest.raises(BrokerError, match=r"sandbox (could change|can write)"):
            await sent(make(command=command))
    assert not (home / "ran").exists()


def test_no_variable_has_a_real_value(make):
    keyring = make(value=REAL)
    env = {"TOKEN": "stale", "COPY": REAL, "URL": f"https://me:{REAL}@a.example", "PLAIN": "x"}
    token = held(keyring)
    assert keyring.environment(env, Grant(hosts=["a.example"])) == {
        name: text.replace(REAL, token) for name, text in (env | {"TOKEN": REAL}).items()
    }
    assert keyring.environment(env, Grant(network=True)) == {"PLAIN": "x"}


def test_a_short_value_does_not_spoil_other_variables(make):
    keyring = make(value="my-app1")
    env = keyring.environment({"PATH": "/opt/my-app1/bin", "DSN": "password=my-app1"}, None)
    assert (env["PATH"], env["DSN"]) == ("/opt/my-app1/bin", f"password={held(keyring)}")


async def test_logins_keep_to_their_paths(make):
    async def from_helper():
        return Secret("password-1", "ada")

    def login(name, placeholder, value, **fields):
        credential = Credential(name, ["api.example:443"], ask=True)
        return Login(credential=credential, placeholder=placeholder, value=value, **fields)

    found = (
        login("wide", "SHARED", "wide-token", prefix="/npm/"),
        login("near", "SHARED", "near-token", prefix="/npm/a%2Fb/"),
        login("git", "LAZY", from_helper),
        login("path", "INPATH0123", "path-token", prefix="/t/INPATH0123/", in_path=True),
    )
    keyring = make()
    keyring.add_logins(found)
    paths = {"npm": "wide-token", "npm/x": "wide-token", "npm/a%2Fb/x": "near-token"}
    paths |= dict.fromkeys(("npmx", "npm/../x", "npm/%2e%2e/x", "npm/..;/x"), "SHARED")
    for path, expected in paths.items():
        assert await sent(keyring, "SHARED", f"https://api.example:443/{path}") == expected, path
    assert await sent(keyring, basic("anyone:LAZY")) == basic("ada:password-1")

    request, headers = judged(
        keyring, "INPATH0123", "https://api.example:443/t/INPATH0123/INPATH0123"
    )
    swapped = await keyring.swap(request, headers, f"{request.path}?INPATH0123".encode())
    assert swapped == (headers, b"/t/path-token/INPATH0123?INPATH0123")
    assert keyring.revealed("api.example")[b"path-token"] == b"INPATH0123"
    for path in ("x/INPATH0123", "t/INPATH0123/../../x"):
        assert judged(keyring, "x", f"https://api.example:443/{path}")[0].credentials == ()
