"""Secrets in the broker's environment stay out of the sandbox."""

# ruff: noqa: SIM905

import subprocess

import pytest

from execbroker import Settings
from execbroker.sandbox import scrub

SECRET = """AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID GITHUB_TOKEN PGPASSWORD APIKEY OPENAIAPIKEY
    API_KEYS MY_SECRETS GOOGLE_APPLICATION_CREDENTIALS SENTRY_DSN SLACK_WEBHOOK_URL SSH_AUTH_SOCK
    npm_config__authToken apiKey stripeKeyLive myAPIKey PassWord db.password api-key KEY2 SSHPASS
    MYSQL_PWD DB_PASS GH_PAT NGROK_AUTHTOKEN SECRETKEY TOKENFILE OAUTH BW_SESSION OP_SESSION_me
    AZURE_STORAGE_CONNECTION_STRING ConnectionStrings__Default HTTP_AUTHORIZATION
    OTEL_EXPORTER_OTLP_HEADERS OTEL_EXPORTER_OTLP_TRACES_HEADERS""".split()
ORDINARY = """GIT_AUTHOR_NAME TOKENIZERS_PARALLELISM PWD OLDPWD PATH KEYBOARD MONKEY KEYMAP BYPASS
    COMPASS_HOME PASSENGER_ENV GIT_ASKPASS AUTHORS SECRETARY XDG_SESSION_TYPE PYTHONPATH
    AWS_PROFILE PYTHON_KEYRING_BACKEND OTEL_EXPORTER_OTLP_ENDPOINT C_HEADERS""".split()


def stays(name, value="x", *, allowlist=False, passthrough=()):
    return scrub({name: value}, allowlist=allowlist, passthrough=passthrough) == {name: value}


@pytest.mark.promise(
    "A variable whose name looks secret, or a password in any variable, does not enter a"
    " sandbox unless it is passed through or granted.",
    under="credential files are hidden",
)
def test_names_are_judged_by_whole_word():
    assert [name for name in SECRET if stays(name)] == []
    assert [name for name in ORDINARY if not stays(name)] == []


@pytest.mark.promise(
    "A variable whose name looks secret, or a password in any variable, does not enter a"
    " sandbox unless it is passed through or granted.",
    under="credential files are hidden",
)
@pytest.mark.parametrize("allowlist", [False, True])
@pytest.mark.parametrize(
    ("value", "kept"),
    [
        ("postgres://app:hunter2@db/app", False),
        ("redis://:hunter2@cache", False),
        ("https://a.example https://me@corp.example:pw@b.example", False),
        (f"https://{'t' * 40}@git.example/r", False),
        ("jdbc:mysql://db/app?user=a&password=b", False),
        ("Server=db;Password=b", False),
        ("-----BEGIN RSA PRIVATE KEY-----\n", False),
        ("Authorization=Bearer x", False),
        ("a=b,Authorization=Basic%20eA==", False),
        ('{"Authorization":"x"}', False),
        ("X-Api-Key: x", False),
        ("PRIVATE-TOKEN: x", False),
        ("Cookie: id=x", False),
        ("Bearer 0123456789abcdef", False),
        ("Accept: text/plain", True),
        ("/opt/authorization:/opt/cookie:/usr/bin", True),
        ("postgres://app@db:5432/app", True),
        ("http://localhost:4873/@scope/name", True),
        ("ssh://git@git.example:22/r", True),
    ],
)
def test_a_value_with_a_password_is_dropped_under_any_name(allowlist, value, kept):
    assert stays("PATH", value, allowlist=allowlist) == kept


RANDOM = "q7Zk2VbN9xTf4LmW8cRj3HsD6yGp1AeU"
COMMIT = "0b96d86aa5c1e9a05ac4a5ae219e5b15111b240a"


def test_a_secret_is_dropped_under_an_ordinary_name():
    entries = f"""GH=ghp_{RANDOM} AI=sk-ant-api03-{RANDOM} MAPS={RANDOM} AUTH_MODE={RANDOM}
        ALERTS=https://hooks.example/services/T01/{RANDOM} RPC=https://rpc.example/v3/{COMMIT[:32]}
        JAVA_OPTS=-Ddb.password=x DB_PASSWORD=1234 AWS_SECRET_ACCESS_KEY=/{RANDOM}/Ab3d5F
        CHANNEL=https://conda.example/t/ab-{COMMIT[:30]}/main DB=Server=db;Pwd=x9
        http_proxy=me:x@proxy:80 PASSWORD_USER=x DB_PASSWORD=/a/b TOKEN_NAME=abc123def456
        URL=postgres://me:a#b;c@db/x CONNECT=Server=db;Password=@dm1n2024x""".split()
    assert [entry for entry in entries if stays(*entry.split("=", 1))] == []


def test_a_harmless_value_stays_under_any_name():
    entries = f"""MAX_TOKENS=4096 CLAUDE_CODE_MAX_OUTPUT_TOKENS=32000 AUTH_ENABLED=true USE_AUTH=1
        AUTH_MODE=oidc TOKEN_TTL=15m NEXTAUTH_URL=http://localhost:3000 SORT_KEY=name API_KEY=
        GIT_COMMIT={COMMIT} TOKEN_FILE=token.txt SSL_KEY=/etc/ssl/a.key KEYS=~/keys/dev
        PASSWORD_STORE_DIR=store SHEET_ID={RANDOM} NEXT_PUBLIC_MAPS={RANDOM} PUBLIC_KEY=abc
        SOURCE=https://git.example/a/archive/{COMMIT} LS_COLORS=*.key=01;33:*passwd=0;38
        BRANCH=feature/AddOAuth2SupportToTheLoginPage TOOL=/nix/store/{COMMIT[:32]}-go-1.22/bin
        RUN=123e4567-e89b-12d3-a456-426614174000 MODEL=Meta-Llama-3.1-70B-Instruct-GGUF-Q4_K_M
        A=http://localhost:4873/@scope/a@1/b B=ssh://git@host:a/b C=docker://hub/a:b@sha256:0
        D=mysql://root:@db/app E=https://me:$PW@host F=http://[::1]:80/?to=a@b G=git@host:a/b
        TEST=TestHTTPServerHandlesIPv6AndTLS13 OUT=/tmp/tmp.aB3xK9qLm2/Zk8Qw""".split()
    assert [entry for entry in entries if not stays(*entry.split("=", 1))] == []


ADDRESSES = {
    "postgres://app:hunter2@db:5432/app": "postgres://app@db:5432/app",
    "postgres://postgres:postgres@localhost/postgres": "postgres://postgres@localhost/postgres",
    "postgresql+asyncpg://app:a#b?c@d:e@[::1]:5/x": "postgresql+asyncpg://app@[::1]:5/x",
    "postgres://a:hunter2@h1:1,h2:2/x?sslmode=require": "postgres://a@h1:1,h2:2/x?sslmode=require",
    "postgres:///x?host=/run/pg&password=hunter2&pool=5": "postgres:///x?host=/run/pg&pool=5",
    "mongodb://a:hunter2@h1,h2/x?authSource=admin": "mongodb://a@h1,h2/x?authSource=admin",
    "redis://:hunter2@cache/0": "redis://cache/0",
    "redis://hunter2@cache/0": "redis://cache/0",
    "rediss://me:hunter2@cache/0": "rediss://me:@cache/0",
    "amqp://a:hunter2@h1/%2f,amqp://b:hunter3@h2": "amqp://a@h1/%2f,amqp://b@h2",
    "jdbc:mysql://db/app?password=hunter2&user=a": "jdbc:mysql://db/app?user=a",
    "jdbc:sqlserver://db:1;user=a;password={a;b}}c}": "jdbc:sqlserver://db:1;user=a",
    "app:hunter2@tcp(db:3306)/x?parseTime=true": "app@tcp(db:3306)/x?parseTime=true",
    "host=db password=hunter2 dbname=x": "host=db dbname=x",
    r"host=db password='a b;\' port=1' user=me": "host=db user=me",
    'Data Source=db;User Id=a;Password="a;b=1";': "Data Source=db;User Id=a",
    "Driver={ODBC 18};Server=db;Pwd=a b;Encrypt=yes": "Driver={ODBC 18};Server=db;Encrypt=yes",
}


@pytest.mark.parametrize("name", ["DATABASE_URL", "PG_DSN", "ConnectionStrings__Default"])
def test_an_address_stays_without_its_password(name):
    def inside(value):
        return scrub({name: value}, allowlist=False, passthrough=()).get(name)

    assert {value: inside(value) for value in ADDRESSES} == ADDRESSES
    assert [value for value in ADDRESSES.values() if inside(value) != value] == []


@pytest.mark.promise(
    "A variable whose name looks secret, or a password in any variable, does not enter a"
    " sandbox unless it is passed through or granted.",
    under="credential files are hidden",
)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("URL", "https://hunter2:x@api.example/v1"),
        ("URL", "https://a:b@api.example/key/hunter2hunter2/v1"),
        ("URL", "https://a:b@api.example/?sig=hunter2"),
        ("URL", "postgres://a:x@hunter2/y@db/app"),
        ("URL", "postgres://a:x@hunter2 y@db/app"),
        ("URL", "postgres://a:hunter2@db/hunter2"),
        ("URL", "postgres://db/app?password=x&hunter2"),
        ("URL", "postgres://db/app?Pass%77ord=hunter2&password=x"),
        ("URL", "postgres://db/app?pass%77ord=hunter2"),
        ("URL", "postgres://a:x/hunter2@db/app"),
        ("URL", "postgres://a:12/hunter2@db/app"),
        ("URL", "postgres://a:x hunter2@db/app"),
        ("URL", "postgres://a:$hunter2@db/app"),
        ("URL", "postgres://a%3Ahunter2@db/app"),
        ("URL", "postgres://db/app?password=/hunter2"),
        ("URL", "https://hunter2:@api.example/v1"),
        ("URL", "https://files.example/a?sv=1&sig=hunter2%2B"),
        ("PIP_INDEX_URL", "https://a:x/hunter2@index.example/simple"),
        ("DB", "jdbc:oracle:thin:a/hunter2@db:1521/app"),
        ("DB", "a:x/hunter2@tcp(db:3306)/app"),
        ("DB", "a:hunter2@unix(/run/db)/app"),
        ("DB", "a:hunter2@/app"),
        ("DB", "host=db password=x hunter2"),
        ("DB", "host=db password=x\\ user=hunter2"),
        ("DB", "host=db password='x user=hunter2"),
        ("DB", "host=db password=hunter2 user=a;port=1"),
        ("DB", "Server=db;Password=x;hunter2"),
        ("DB", "Server=db;Password=x;AccountKey=hunter2"),
        ("DB_DSN", "postgres://a:hunter2/y@db/app"),
        ("DB_DSN", "postgres://a:hunter2"),
        ("DB_DSN", "host=db password = hunter2"),
        ("DB_DSN", "host=db;port=1 password= hunter2"),
        ("SENTRY_DSN", "https://hunter2@sentry.example/1"),
        ("HOOK_DSN", "https://hooks.example/hunter2"),
        ("MY_WEBHOOK", "https://a:b@hooks.example/hunter2"),
        ("MY_SECRET", "postgres://a:b@db/hunter2"),
    ],
)
def test_no_piece_of_a_secret_stays_in_an_address(name, value):
    assert "hunter2" not in str(scrub({name: value}, allowlist=False, passthrough=()))


@pytest.mark.promise("The allowlist admits no broad prefix.", under="credential files are hidden")
def test_the_allowlist_has_no_broad_prefix():
    assert all(stays(name, allowlist=True) for name in ("PATH", "LC_ALL", "PYTHONPATH", "TZ"))
    others = ["LC_MINE", "PYTHON_X", "XDG_X", "PATH_X", "GIT_X", "EXECBROKER_X", "path", *SECRET]
    assert [name for name in others if stays(name, allowlist=True)] == []


@pytest.mark.parametrize("allowlist", [False, True])
def test_passthrough_comes_first(allowlist):
    env = {"A_TOKEN": "x", "A_TOKEN2": "x", "DB_URL": "db://a:b@c", "db_key": "x"}
    kept = scrub(env, allowlist=allowlist, passthrough=["A_TOKEN", "DB_*"])
    assert kept.keys() == {"A_TOKEN", "DB_URL"}


def test_git_still_starts_when_its_configuration_held_a_secret():
    pairs = [("user.name", "Me"), ("http.extraHeader", "Authorization: Bearer hunter2")]
    pairs += [("url.https://me:hunter2@git.example/.insteadOf", "https://git.example/")]
    env = {"GIT_CONFIG_COUNT": "3"}
    for n, (key, value) in enumerate(pairs):
        env |= {f"GIT_CONFIG_KEY_{n}": key, f"GIT_CONFIG_VALUE_{n}": value}
    kept = scrub(env, allowlist=False, passthrough=())
    listed = subprocess.check_output(["git", "config", "--list"], env=kept, cwd="/")
    assert b"user.name=Me" in listed and b"hunter2" not in listed


@pytest.mark.promise(
    "A variable whose name looks secret, or a password in any variable, does not enter a"
    " sandbox unless it is passed through or granted.",
    under="credential files are hidden",
)
@pytest.mark.parametrize("surface", ["cli", "gateway", "cron"])
def test_no_process_in_a_sandbox_has_a_secret(make_server, monkeypatch, surface):
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer hunter2")
    monkeypatch.setenv("DATABASE_URL", "postgres://app:hunter2@db/app")
    monkeypatch.setenv("TEST_TOKEN", "passed")
    monkeypatch.setenv("FLAVOUR", "plain")
    server = make_server(surface=surface, settings=Settings.parse('env.passthrough = ["TEST_*"]'))
    script = "test -e /proc/1/environ && echo seen; cat /proc/[0-9]*/{environ,cmdline}"
    seen = server.exec_blocking(script).stdout
    assert seen.startswith(b"seen\n") and b"TEST_TOKEN=passed" in seen and b"hunter2" not in seen
    assert (b"FLAVOUR=plain" in seen) == (surface == "cli")
