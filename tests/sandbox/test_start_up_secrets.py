"""Shell start-up files and git's config lose their secrets, and the real tools read the rest."""

import subprocess
from pathlib import Path

import pytest

from execbroker.sandbox.environment import lost
from execbroker.sandbox.home.redaction import gitconfig, shell

TOKEN = f"ghp_{'SECRET12' * 5}"

HARMLESS = r"""
# It's a comment with one quote.
export EDITOR=vi MAX_TOKENS=4096 AUTH_MODE=oidc SSH_KEY="$HOME/.ssh/id" A_TOKEN="$OTHER"
export HISTIGNORE='*password=*:*token*' PS1='\[\e[01;32m\]# user2024 \$ '
alias pass='gopass' token=whoami
ask() { local key=$1 token="${2:-}"; read -rp "Password: " word; echo "bad token: $key" "${#key}"; }
pick() { KEY=$(echo "$1" | cut -d= -f1); case $KEY in --token) echo "$((1<<2))";; esac; }
quit() { [ "$KEY" = "q" ] && echo "${KEY:0:3} ${A_TOKEN:+set}"; }
note=$(cat <<'END'
# it's no comment: key2024abc
END
)
cat <<END
# nor is this: key2024abc
END
"""

SECRETS = rf"""
export GITHUB_TOKEN=SECRET KEPT1=1
if true; then
  export DB_PASSWORD='SECRET; SECRET "x' # was SECRET, the old password
fi
if true; then API_KEY="SECRET
SECRET"; fi
declare -rx A_SECRET=$'SECRET\'SECRET' KEPT2=2
readonly B_SECRET=SECRET C_SECRET=SEC\
RET
export "QUOTED_TOKEN=SECRET" GH={TOKEN} URL=https://me:SECRET@example.com/
export CODED_TOKEN=$(echo SECRET | base64 -d)
MY_KEYS=(SECRET "SECRET")
: "${{LATE_TOKEN:=SECRET}}"
# export OLD={TOKEN}
alias db='mysql -u me -p"SECRET SECRET" shop' up="GH_TOKEN=SECRET gh"
call() {{
  local password="SECRET"
  PGPASSWORD=SECRET psql
  curl -H "Authorization: Bearer SECRET" -u me:SECRET "https://example.com/?token=SECRET"
}}
cat >/dev/null <<END
token=SECRET
END
export KEPT3=$LINENO
"""


def test_a_harmless_start_up_file_is_unchanged():
    assert shell(HARMLESS) == HARMLESS


@pytest.mark.promise(
    "A start-up file enters without its secrets.", under="credential files are hidden"
)
def test_bash_runs_a_start_up_file_without_its_secrets():
    cleaned = shell(HARMLESS + SECRETS)
    assert cleaned.startswith(HARMLESS) and "SECRET" not in cleaned and "RET" not in cleaned
    check = 'echo "$KEPT1 $KEPT2 $KEPT3 $GITHUB_TOKEN ${GH-unset}"; alias db; declare -F call'
    done = subprocess.run(
        ["bash", "-ec", cleaned + check],
        env={"GITHUB_TOKEN": "granted", "PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )
    last = (HARMLESS + SECRETS).count("\n")
    assert (done.stderr, done.stdout.splitlines()[1:]) == (
        "",
        [
            f"1 2 {last} granted unset",
            """alias db='mysql -u me -p"withheld withheld" shop'""",
            "call",
        ],
    )


@pytest.mark.parametrize(
    "line",
    [
        "set -gx API_KEY SECRET",
        "if true; set --export --universal DB_PASSWORD 'SECRET x' SECRET; end",
        f"test -d a; and set -x GH {TOKEN}",
        r"set -gx API_KEY 'it\'s SECRET'",
        "set -gx API_KEY (echo SECRET | rev)",
        "set DB_PASSWORD = SECRET",
        "setenv API_KEY SECRET",
        "SETUVAR --export API_KEY:SECRET",
        "typeset -gx API_KEY=SECRET",
        '$env.STRIPE_KEY = "SECRET"',
    ],
)
def test_the_assignments_of_other_shells_go(line):
    rest = "\nset -gx EDITOR vi\nset -l key $argv[1]\nset -o vi\n"
    cleaned = shell(line + rest)
    assert "SECRET" not in cleaned and cleaned.endswith(rest)


@pytest.mark.parametrize(
    "line",
    [f"GH={TOKEN}", "MAPS=q7Zk2VbN9xTf4LmW8cRj3HsD6SECRET1", "ls # SECRET42", "mysql -pSECRET"],
)
def test_a_secret_goes_when_nothing_else_in_the_file_hints_at_one(line):
    assert "SECRET" not in shell(line)


def test_what_replaces_an_assignment_causes_no_notice():
    name = shell("A_TOKEN=SECRET").partition("=")[0]
    assert lost({name: "", "MINE": "x"}, {}, {}) == ["MINE"]


def test_the_systems_own_start_up_files_mean_what_they_did():
    def parsed(text):
        return subprocess.check_output(["bash", "-c", f"f() {{\n{text}\n}}; declare -f f"])

    for path in filter(Path.exists, map(Path, ["/etc/profile", "/etc/skel/.bashrc"])):
        assert parsed(shell(path.read_text())) == parsed(path.read_text())


CONFIG = r"""
[user]
	name = "A # B" ; a comment
	signingKey = 3AA5C34371567BD2
[alias]
	pass = "!f() { git commit -m \"$1\"; \
		git push; }; f"
[credential]
	helper =
	helper = "!f() { echo \"password=$GH_TOKEN\"; }; f"
	credentialStore = gpg
[url "https://me@git.example/"] insteadOf = work:
[http]
	extraHeader = X-Team: tools
	sslKey = ~/keys/me.pem
	emptyAuth
[sendemail]
	smtpAuth = PLAIN
[branch "fix-token"]
	remote = origin
"""

CONFIG_SECRETS = rf"""
# token SECRET
[url "https://me:SECRET@one.example/"]
	insteadOf = one:
[url "https://{TOKEN}@two.example/"] insteadOf = two: # SECRET
[url "https://three.example/{TOKEN}/"]
	insteadOf = three:
[url "https://four.example/"]
	insteadOf = https://me:SECRET@other.example/
[http "https://git.example/"]
	extraHeader = "AUTHORIZATION: basic SECRET"
	extraheader = X-Gate: SECRET123
	proxy = http://me:SECRET@proxy.example:3128
[sendemail]
	smtpPass = "SECRET; \
SECRET"
[github] token = SECRET
	user = me
[credential "https://git.example"]
	helper = "!f() {{ echo username=me; echo password=SECRET; }}; f"
	helper = !printf 'password=%s' SECRET
[alias]
	api = !curl -u me:SECRET https://git.example
"""


def listed(text):
    command = ["git", "config", "--file", "-", "--list"]
    return subprocess.check_output(command, input=text.encode()).decode().splitlines()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_git_reads_the_same_config_but_for_the_secrets(newline):
    cleaned = gitconfig((CONFIG + CONFIG_SECRETS).replace("\n", newline))
    assert "SECRET" not in cleaned
    assert listed(cleaned) == [
        *listed(CONFIG),
        "url.https://one.example/.insteadof=one:",
        "url.https://two.example/.insteadof=two:",
        "http.https://git.example/.proxy=http://proxy.example:3128",
        "github.user=me",
    ]
