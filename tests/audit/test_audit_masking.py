import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execbroker.audit import exec_fields
from execbroker.model import ExecRequest, Verdict
from execbroker.secrets.files import mask_file
from execbroker.secrets.masking import mask_arguments, mask_text


@pytest.mark.promise("Recognised secrets in arguments are masked.", page="reference/audit-log.md")
@pytest.mark.parametrize(
    "command",
    [
        "git clone https://me:%s@example.com/a.git",
        "psql postgres://:%s@db/x",
        "tool --token=%s go",
        "tool --password %s go",
        "tool --api-key '%s' go",
        "tool -Ddb.password=%s",
        "env GITHUB_TOKEN=%s PGPASSWORD=%s DB_PASS=%s AWS_SECRET_ACCESS_KEY=%s make",
        "curl -H 'Authorization: Bearer %s' -H 'X-Api-Key: %s' example.com",
        "git -c 'http.extraHeader=AUTHORIZATION: basic %s' fetch",
        "curl -u me:%s 'https://example.com/?access_token=%s&page=2'",
        """curl -d '{"password": "%s", "user": "me"}' example.com""",
        "mysql -u root -p%s shop",
        "/usr/bin/mysqldump -h db -p'%s' shop",
        "docker exec db mysql -e 'select 1; select 2' -p%s",
        "sshpass -p %s ssh -p 2222 me@example.com",
        "sshpass -v -p%s mysql -p%s",
        "sshpass -P assword -p %s ssh example.com",
        "mysql -h zip -p%s",
        "curl -x me:%s@proxy:3128 example.com",
        "docker login -u me -p %s example.com",
        "redis-cli -h cache -a %s ping",
        "unzip -P %s a.zip",
        "7z x -p%s a.7z",
        "ldapsearch -D cn=me -w %s",
        "openssl rsa -passin pass:%s",
        "keytool -storepass %s -list",
        "http -a me:%s example.com",
        "curl -d 'a=1&b=2' -sSu me:%s example.com",
        "env STRIPE_KEY=%s GH_PAT=%s SENTRY_DSN=%s SECRET_KEY_BASE=%s DB_PW=%s make",
        "tool --stripe-key %s --signing-key=%s",
        "curl -H 'Cookie: id=%s; theme=%s' -b 'id=%s' example.com",
        "aws configure set aws_secret_access_key %s",
        "npm config set //registry.example/:_authToken %s",
        "git config --global github.token %s",
        "gh secret set DEPLOY --body %s",
        "kubectl create secret generic db --from-literal=password=%s",
        """python -c 'connect(password = "%s")'""" + " x",
    ],
)
def test_a_secret_is_masked_as_an_argument_and_inside_a_script(command):
    plain, masked = command.replace("%s", "hunter2+X"), command.replace("%s", "***")
    assert mask_arguments(shlex.split(plain))[0] == shlex.split(masked)
    script = ["bash", "-c", f"cd x; {plain}|cat"]
    assert mask_arguments(script) == (["bash", "-c", f"cd x; {masked}|cat"], [2])


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        (r'''bash -c "mysql -p\"%s\" shop"''', "hunter2"),
        ("sshpass -p '%s' ssh example.com", "pa$$w,rd"),
        ("DB_PASSWORD=%s make", "@dmin123"),
        ("curl -H 'Cookie: a=%s; b=%s'", "GS2.1$o1,x"),
    ],
)
def test_an_unusual_password_is_masked_whole(text, secret):
    assert mask_text(text.replace("%s", secret)) == text.replace("%s", "***")


@pytest.mark.parametrize(
    "prefix",
    "ghp_ gho_ ghs_ github_pat_ glpat- sk- sk_live_ rk_test_ AIza npm_ hf_".split(),  # noqa: SIM905
)
def test_a_well_known_token_keeps_only_its_prefix(prefix):
    assert mask_text(f"echo {prefix}{'aB3' * 12}; ls") == f"echo {prefix}***; ls"


def test_other_well_known_shapes_are_masked():
    text = f"AKIA{'A1' * 8} xoxb-{'1' * 20} eyJ{'a' * 9}.eyJ{'b' * 9}.{'c' * 9}"
    assert mask_text(text) == "AKIA*** xoxb-*** eyJ***"


RANDOM = "q7Zk2VbN9xTf4LmW8cRj3HsD6yGp1AeU"


@pytest.mark.parametrize(
    "text",
    [
        "curl https://hooks.example/services/T01/B02/%s",
        "curl 'https://api.example/v2/%s/items?sig=%s'",
        "git clone https://%s@git.example/a",
        "echo '-----BEGIN PRIVATE KEY-----\n%s\n%s\n-----END PRIVATE KEY-----'",
        "echo Bearer %s",
    ],
)
def test_a_random_word_is_masked_where_a_secret_is_expected(text):
    assert mask_text(text.replace("%s", RANDOM)) == text.replace("%s", "***")


@pytest.mark.parametrize(
    "command",
    [
        "docker login --password-stdin example.com",
        "docker run -u 1000:1000 curlimages/curl",
        "docker build --secret id=a,src=/home/me/.netrc .",
        "psql --no-password mydb",
        "sort --key=2 --max-tokens=100 tokenizer.py",
        "git commit -m 'Fix the token parser; bad password: retry'",
        "git clone ssh://git@example.com:22/a@b https://example.com:80#@example.org",
        "env USE_TOKEN=true PWD=x BYPASS=on TOKEN_FILE=t API_TOKEN=$OTHER make",
        "tool --token --force --password /etc/shadow --secret=https://example.com",
        "pip install sk-learn-with-a-rather-long-name-of-a-package",
        "python -c 'token=os.system(1)'",
        "mysql -p shop",
        "docker pull app:v1@sha256:0b96d86a",
        "mkdir -p mysql data; cp -p a b",
        "sshpass -e ssh -p 2222 example.com",
        "docker run --name mongo -p 27017:27017 mongo",
        "curl -b cookies.txt -c cookies.txt example.com",
        "env MAX_TOKENS=4096 AUTH_ENABLED=true AUTH_MODE=oidc SSH_KEY=~/.ssh/id CACHE_KEY=v2 make",
        "jq --arg key name --sort-keys .key",
        "gh auth token --hostname example.com",
        "git checkout 0b96d86aa5c1e9a05ac4a5ae219e5b15111b240a",
        "curl https://example.com/a/commit/0b96d86aa5c1e9a05ac4a5ae219e5b15111b240a",
        "curl https://example.com/docs/GettingStartedWithTheApiGateway2024",
        "npm run npm_config_registry_of_a_rather_long_name",
        "python -c 'login(token=args.token, key=name)'",
        "sh -c 'A_TOKEN=$(cat x) B_TOKEN=`id` tool --password\nreboot'",
    ],
)
def test_ordinary_things_and_code_are_left_alone(command):
    assert mask_arguments(shlex.split(command))[1] == []
    assert mask_text(command) == command


@pytest.mark.parametrize("rest", [";id", " id", "|id", "$(id)", "`id`", ">f", "${IFS}id", "\nid"])
def test_a_mask_stops_where_a_command_could_start(rest):
    assert mask_arguments(["ssh", "--password", f"x{rest}"])[0][2] == f"***{rest}"
    assert mask_arguments(["sh", "-c", f"A_TOKEN=x{rest}"])[0][2] == f"A_TOKEN=***{rest}"


PIECES = [
    "--token",
    "A_TOKEN=",
    "Authorization:",
    "Bearer",
    "://",
    "curl ",
    "-u",
    *"x:@ \n;|&'\"`()<>",
]


@given(st.lists(st.lists(st.sampled_from(PIECES)).map("".join), min_size=1))
def test_masking_never_changes_a_commands_shape(argv):
    def shape(words):
        return [re.findall(r"""[\s;|&'"`()<>]""", word) for word in words]

    masked, _ = mask_arguments(argv)
    assert (masked[0], shape(masked)) == (argv[0], shape(argv))


@pytest.mark.parametrize("unit", ["token=/", "://a:", "eyJ-", "sk-", "key ", "curl -u a", "-pass"])
def test_a_long_repetitive_argument_is_handled(unit):
    text = unit * (300_000 // len(unit))  # quadratic work would take many minutes
    assert mask_arguments(["curl", text, text])[1] == []


@pytest.mark.heavy
@pytest.mark.parametrize(
    "unit",
    [
        *(
            "mysql ' ",
            "mysql -p/",
            "sshpass -v ",
            "cookie:a=/; ",
            "cookie:",
            "key=key=",
            "a.",
            "://",
        ),
        *(
            "set -x key ",
            "PRIVATE KEY-----",
            "hf_.",
            "://a/aaaaaaaaaaaaaaaaaaaaaaaaa",
            'a="',
            "a: ",
        ),
        *("KEY='\n", "aaB", "<token>", "a\n", " ", "TOKEN=a$"),
    ],
)
def test_hostile_text_takes_linear_time(unit):
    text = "KEY=" + unit * (100_000 // len(unit))  # quadratic work would take many minutes
    assert len(mask_arguments(["x", text])[0]) == 2
    assert mask_file(".env", text).count("\n") == text.count("\n")


def test_a_reason_that_quotes_a_secret_is_masked():
    request = ExecRequest(program="/x", argv=("x", "--password", "hunter2"), cwd="/")
    verdict = Verdict.deny("'hunter2' and https://a:b@example.com")
    fields = exec_fields(request, verdict, parent=None, where="sandbox")
    assert (fields["reason"], fields["masked"]) == ("'***' and https://a:***@example.com", [2])


def test_a_variable_in_a_url_password_stays_visible_only_in_a_script():
    assert mask_text("https://a:x$y@example.com") == "https://a:***@example.com"
    assert mask_text("wget https://a:x$y@example.com") == "wget https://a:***$y@example.com"
