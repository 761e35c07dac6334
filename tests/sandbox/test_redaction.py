"""A settings file that also holds a token keeps its settings."""

import json
import tomllib
from xml.etree import ElementTree

import pytest

from execbroker.sandbox.home.credentials import credential_entries
from execbroker.sandbox.home.redaction import gitconfig, holds_more, lines, toml
from support import script

FILES = {
    ".npmrc": "@auth:registry=https://kept.example/\n//kept.example/:_authToken=SECRET\n"
    "_auth = SECRET\n; //old.example/:_password=SECRET\nproxy=http://me:SECRET@kept.example:1\n",
    ".yarnrc": 'registry "https://kept.example"\n"//kept.example/:_authToken" "SECRET"\n',
    ".yarnrc.yml": "npmScopes:\n  a:\n    npmAuthToken: >-\n      SECRET\n"
    '    npmRegistryServer: "https://kept.example"\n  b: {npmAuthIdent: "me:SECRET"}\n',
    ".config/pip/pip.conf": "[global]\nextra-index-url =\n  https://SECRET@kept.example/simple\n",
    ".cargo/config.toml": '[registries.auth]\nindex = "https://kept.example/"\ntoken = "SECRET"\n',
    ".docker/config.json": '{"auths": {"a": {"auth": "SECRET"}}, "currentContext": "kept.example"}',
    ".gradle/gradle.properties": "repo=https\\://kept.example\nmaps=SECRET\nsigning.key=a\\\nSECRET\n",
    ".m2/settings.xml": '<settings xmlns="urn:x"><!-- SECRET --><servers><server><id>SECRET</id>'
    "</server></servers><mirrors><mirror><url>https://kept.example</url></mirror></mirrors>"
    "<profiles><profile><properties><odd>SECRET</odd></properties></profile></profiles></settings>",
    ".nuget/NuGet/NuGet.Config": '<configuration><packageSources><add key="a" value="https://kept.'
    'example"/></packageSources><packageSourceCredentials><a><add key="x" value="SECRET"/></a>'
    "</packageSourceCredentials></configuration>",
}


@pytest.fixture(autouse=True)
def usual_places(monkeypatch):
    monkeypatch.delenv("CARGO_HOME", raising=False)


@pytest.mark.parametrize("as_on_windows", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_the_settings_stay_and_the_secrets_go(home, name, as_on_windows):
    text = "\ufeff" + FILES[name].replace("\n", "\r\n") if as_on_windows else FILES[name]
    path = str(script(home / name, text, shebang=None))
    shown = {entry.path: entry.text for entry in credential_entries(())}[path]
    assert b"kept.example" in shown and b"SECRET" not in shown and holds_more(path, shown)
    parse = {"toml": tomllib.loads, "json": json.loads, "xml": ElementTree.XML}
    parse.get(name.rpartition(".")[2], str)(shown.decode())


def test_a_file_with_no_secret_is_left_alone(home):
    text = '# mine\n[net]\nretry = 2 # tries\n\n[source.a]\ngit = "ssh://git@a.example/b"'
    path = str(script(home / ".cargo/config.toml", text, shebang=None))
    assert path not in [entry.path for entry in credential_entries(())]


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        (".config/pip/pip.conf", "[global]\nindex-url = https://kept.example/"),
        (".config/uv/uv.toml", 'index-url = "https://kept.example/#a"'),
        (".npmrc", "registry=https://kept.example/"),
        (".yarnrc.yml", 'npmRegistryServer: "https://kept.example/"'),
    ],
)
@pytest.mark.parametrize(
    "comment",
    [
        "\n# password: swordfish",
        " # the password is swordfish",
        "\t# me / swordfish42",
        "\n#swordfish42",
    ],
)
def test_a_password_in_a_comment_goes(home, name, setting, comment):
    path = str(script(home / name, setting + comment, shebang=None))
    shown = {entry.path: entry.text for entry in credential_entries(())}[path]
    assert shown.decode().strip() == setting


def test_harmless_settings_mean_what_they_did():
    text = 'a = """\n# no comment\n""" # one\nb = \'#\'\n[keyring]\nkey-file = "a"\nauth = false\n'
    text += '[alias]\npass = "test"\n'
    assert tomllib.loads(toml(text)) == tomllib.loads(text)
    text = (
        "always-auth=true\nauth-type=web\nkeyfile=/a/b.pem\ncolor = #1a2b3c\nurl=a#egg=b2c3d4e5\n"
    )
    assert lines(text) == text


def test_a_random_value_goes_under_any_name():
    entry = 'maps = "q7Zk2VbN9xTf4LmW8cRj3HsD6yGp1AeU"\n'
    assert [clean(entry).strip() for clean in (lines, toml, gitconfig)] == ["", "", ""]


@pytest.mark.parametrize("rest", ["/ghp_{}/npm/", "/simple?token={}"])
def test_a_registry_with_a_token_in_its_address_keeps_its_host(rest):
    entry = f'registry = "https://kept.example{rest}"\n'.format("q7Zk2VbN9xTf4LmW8c" * 2)
    assert lines(entry) == toml(entry) == 'registry = "https://kept.example/hidden/"\n'


def test_a_file_that_does_not_parse_still_loses_its_secret():
    assert toml('a = {\n b = 1,\n}\ntoken = "SECRET"\n') == "a = {\n b = 1,\n}\n"


def test_a_password_with_a_slash_goes_and_a_port_before_a_scope_stays():
    assert lines("url = https://me:SE/CRET@kept.example/a") == "url = https://kept.example/a\n"
    for url in ("https://a.example:8/@b", "https://[::1]:8/@b", "ssh://git@a.example:b/c@v1"):
        assert lines(f"url = {url}") == f"url = {url}\n"


@pytest.mark.anyio
@pytest.mark.parametrize("gate", ["trace"])
async def test_the_sandbox_keeps_the_settings_when_the_file_is_replaced(make_server, home):
    for name, text in FILES.items():
        script(home / name, text, shebang=None)
    async with make_server().start_session() as session:
        for _ in range(2):
            shown = await session.exec(
                f"cd; grep -L kept.example {' '.join(FILES)}; grep -r SECRET"
            )
            assert shown.stdout == b""
            script(home / "new", FILES[".npmrc"], shebang=None).replace(home / ".npmrc")
