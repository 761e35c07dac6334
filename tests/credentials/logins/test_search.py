"""Which logins are found, where each may go, and which remotes count."""

import os
import shutil
import subprocess
from contextlib import ExitStack

import anyio
import pytest

from execbroker.credentials.logins import search_for
from execbroker.credentials.logins.search import Surroundings
from execbroker.credentials.placeholders import Placeholders
from execbroker.credentials.remotes import users_remotes
from execbroker.sandbox import cache_owners
from execbroker.sandbox.workspace import find_workspace
from execbroker.secrets.index_urls import without_path_tokens
from execbroker.starter.registries import built_in_address
from support import require, script

TOKEN = "Zq00x7Kp2Lm9Vb4Nc8Rt5Wy3Hd6"
TOOLS = dict.fromkeys(("git", "gh", "npm", "pip", "uv", "cargo"), "starter():1")


@pytest.fixture
def find(home, workspace):
    def search(files=(), remotes=(), passthrough=(), **variables):
        for name, text in dict(files).items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text, errors="surrogateescape")
        around = Surroundings(
            env={"HOME": str(home), "GIT_CONFIG_NOSYSTEM": "1", **variables},
            placeholders=Placeholders(),
            writable=lambda: [str(workspace)],
            git_dir=f"{workspace}/.git",
            remote_settings=[("remote.origin.url", url) for url in remotes],
            passthrough=passthrough,
        )
        return search_for(around, TOOLS, {})

    return search


def targets(search):
    return sorted(
        "http://" * each.plain_http + each.credential.hosts[0].removesuffix(":443") + each.prefix
        for each in search.logins
    )


GENERAL = "[credential]\nhelper = manager\n"
CASES = [
    ({".npmrc": "//a.example/:_authToken=${MINE}"}, {"MINE": TOKEN}, ["a.example/"]),
    ({".npmrc": "//a.example/:_authToken=${UNSET}"}, {}, []),
    ({".npmrc": f'\ufeff//a.example:8/x/:_authToken = "{TOKEN}"\r\n'}, {}, ["a.example:8/x/"]),
    (
        {".npmrc": f"@a:registry=http://a.example:8/\n//a.example:8/:_authToken={TOKEN}"},
        {},
        ["http://a.example:8/"],
    ),
    ({".npmrc": "registry=https://a.example/"}, {"NODE_AUTH_TOKEN": TOKEN}, ["a.example/"]),
    (
        {".npmrc": "registry=https://a.example/\n//b.example/:_authToken=${NPM_TOKEN}"},
        {"NPM_TOKEN": TOKEN},
        ["b.example/"],
    ),
    ({}, {"npm_config_//a.example/:_authToken": TOKEN}, ["a.example/"]),
    (
        {
            ".yarnrc.yml": "npmScopes:\n a:\n  npmRegistryServer: https://a.example\n"
            "  npmAuthIdent: a:b"
        },
        {},
        ["a.example/"],
    ),
    (
        {".bunfig.toml": f'[install]\nregistry = "https://a:{TOKEN}@a.example/x"'},
        {},
        ["a.example/"],
    ),
    (
        {".bunfig.toml": '[install.scopes]\na = {url = "https://a.example", token = "$NPM_TOKEN"}'},
        {"NPM_TOKEN": TOKEN},
        ["a.example/"],
    ),
    (
        {
            ".bunfig.toml": '[install]\nregistry = "https://a.example"\n'
            f'scopes.a = {{username = "me", password = "{TOKEN}"}}'
        },
        {},
        ["a.example/"],
    ),
    ({".bunfig.toml": f'[install]\nregistry = 1\nscopes.a.token = "{TOKEN}"'}, {}, []),
    ({}, {"GH_ENTERPRISE_TOKEN": TOKEN}, []),
    (
        {},
        {"GH_ENTERPRISE_TOKEN": TOKEN, "GH_HOST": "a.example"},
        ["a.example/", "uploads.a.example/"],
    ),
    ({}, {"UV_INDEX_A_B_PASSWORD": TOKEN}, []),
    ({}, {"UV_INDEX_A_B_PASSWORD": TOKEN, "UV_INDEX": "a-b=https://a.example/s"}, ["a.example/"]),
    ({}, {"UV_PUBLISH_TOKEN": TOKEN, "UV_PUBLISH_URL": "https://a.example/up"}, ["a.example/"]),
    ({".pip/pip.conf": f"[global]\n#index-url = https://a:{TOKEN}@a.example"}, {}, []),
    ({".pip/pip.conf": f"[global]\nproxy = https://a:{TOKEN}@a.example"}, {}, []),
    ({".pip/pip.conf": f"[global]\nindex-url = https://a.example:1/{TOKEN}x@b.example"}, {}, []),
    ({".cargo/credentials.toml": f'[registries.a]\ntoken = "{TOKEN}"'}, {}, []),
    (
        {},
        {
            "CARGO_REGISTRIES_A_TOKEN": TOKEN,
            "CARGO_REGISTRIES_A_INDEX": "sparse+https://a.example/",
        },
        ["a.example/"],
    ),
    ({".git-credentials": f"https://a:{TOKEN}@a.example%3a8443\n"}, {}, ["a.example:8443/"]),
    ({".gitconfig": GENERAL}, {}, []),
    ({".gitconfig": f'{GENERAL}[credential "https://a.example"]\nusername=a'}, {}, ["a.example/"]),
    ({".gitconfig": f'{GENERAL}[credential "https://a.example"]\nhelper='}, {}, []),
    ({".gitconfig": GENERAL, ".config/gh/hosts.yml": "{}"}, {}, []),
    (
        {".netrc": "macdef a\nmachine b.example password x\n\n# machine c.example password x"},
        {},
        [],
    ),
    ({".netrc": f'machine a.example login a password "{TOKEN} x"'}, {}, ["a.example/"]),
]


@pytest.mark.parametrize(("files", "variables", "expected"), CASES, ids=range(len(CASES)))
def test_a_login_is_only_for_the_host_that_the_user_names(find, files, variables, expected):
    search = find(files, **variables)
    assert targets(search) == expected and all(each.credential.ask for each in search.logins)
    assert TOKEN not in f"{search.copies} {search.variables}"


def test_settings_that_a_sandbox_can_write_choose_nothing(find, home, workspace):
    (workspace / "npmrc").write_text("//a.example/:_authToken=${MINE}")
    (workspace / "git").write_text('[credential "https://a.example"]\nhelper = mine')
    (home / ".npmrc").symlink_to(workspace / "npmrc")
    files = {".gitconfig": f"[include]\npath = {workspace}/git\n"}
    search = find(files, MINE=TOKEN, npm_config_userconfig=f"{workspace}/npmrc")
    assert search.logins == [] and search.copies == {}


def test_a_variable_that_the_user_passes_through_is_no_login(find):
    files = {".npmrc": "//a.example/:_authToken=${MINE}"}
    search = find(files, passthrough=["MINE", "GH_*"], MINE=TOKEN, GH_TOKEN=TOKEN)
    assert search.logins == [] and [*search.copies.values()] == [f"{files['.npmrc']}\n"]


@pytest.mark.parametrize("text", ["\udcff[[", "a = 1\n[registries]\nb = 2", "index = [1]", ":\n :"])
def test_settings_that_make_no_sense_give_no_login(find, text):
    names = """.npmrc .yarnrc.yml .gitconfig .git-credentials .netrc .config/gh/hosts.yml
        .pip/pip.conf .config/uv/uv.toml .cargo/config.toml .cargo/credentials.toml .bunfig.toml"""
    search = find(dict.fromkeys(names.split(), text), remotes=["https://[", "", "https://a:b/"])
    assert search.logins == search.remotes == []


def test_remotes_are_rewritten_as_git_does(find):
    config = '[url "https://a.example/"]\ninsteadOf = a:\n[url "me@b.example:"]\npushInsteadOf = a:'
    urls = ["a:x/y.git", "ssh://c.example:2222/z", "/local", "../near", "ext::sh -c x"]
    found = find({".gitconfig": config}, remotes=urls).remotes
    assert [(each.scheme, each.host, each.port, each.path) for each in found] == [
        ("https", "a.example", 443, "/x/y.git"),
        ("ssh", "b.example", 22, "/x/y.git"),
        ("ssh", "c.example", 2222, "/z"),
    ]


def test_a_helper_is_chosen_and_asked_as_git_would_in_the_workspace(find, workspace, outside):
    script(outside / "git-credential-echo", 'echo username=u; echo "password=$1 $(tr "\\n" " ")"')
    files = {
        ".gitconfig": f"[credential]\nhelper = other\n"
        f'[includeIf "gitdir:{workspace}/"]\npath = .w\n'
        '[includeIf "onbranch:main"]\npath = .b',
        ".w": "[credential]\nhelper =\nhelper = echo work\nuseHttpPath = true",
        ".b": "[credential]\nhelper =",
    }
    search = find(files, remotes=["https://ada@a.example/x/y.git"], PATH=os.environ["PATH"])
    assert targets(search) == ["a.example/", "a.example/x/y", "a.example/x/y.git"]
    assert anyio.run(search.logins[-1].value).value == (
        "work protocol=https host=a.example path=x/y.git username=ada "
    )


def test_a_token_in_the_desktops_keyring_is_asked_for_only_when_it_is_needed(
    find, home, outside, monkeypatch
):
    script(outside / "gh", f'echo >>{home}/ran; echo "$* $GH_TOKEN$PWD"')
    monkeypatch.setenv("PATH", f"{outside}:/usr/bin:/bin")
    login = find({".config/gh/hosts.yml": "a.example:\n    user: ada"}, GH_TOKEN=TOKEN).logins[0]
    assert not (home / "ran").exists()
    assert anyio.run(login.value).value == "auth token --hostname a.example /\n"


def test_a_tool_is_asked_for_its_own_registry_once(find, home, outside, monkeypatch):
    script(outside / "npm", f"echo >>{home}/ran; echo https://a.example/")
    monkeypatch.setenv("PATH", str(outside))
    assert find().logins == [] and not (home / "ran").exists()
    assert targets(find(NPM_TOKEN=TOKEN)) == targets(find(NPM_TOKEN=TOKEN)) == ["a.example/"]
    assert (home / "ran").read_text() == "\n"


@pytest.mark.heavy
@pytest.mark.parametrize("tool", ["npm", "cargo"])
def test_the_real_tools_name_their_own_registry_whatever_the_settings_say(tool, home):
    program = shutil.which(tool, path="/usr/bin") or shutil.which(tool)
    require(program, f"needs {tool}")
    (home / ".npmrc").write_text("registry=https://a.example/")
    env = os.environ | {"npm_config_registry": "https://b.example/"}
    url = built_in_address(tool, program, env)
    assert url.startswith("https://") and "example" not in url


@pytest.mark.parametrize(
    ("path", "hidden"),
    [
        *((f"{each}/simple", True) for each in (TOKEN, "aB3dE5gH7jK9mN1p", "0f" * 16)),
        ("auth/3f2504e0-4f89-11d3-9a0c-0305e82c3301/simple", True),
        ("acme/3f2504e0-4f89-11d3-9a0c-0305e82c3301/_packaging", False),
        *((each, False) for each in ("artifactory/api/pypi-remote-cache", "whl/rocm6.2.4-nightly")),
        *((each, False) for each in ("projects/123456789012/packages", "DataSciencePlatform2")),
        ("torch-2.4.0+cu121.html/manylinux_2_28_x86_64/my-project-123456", False),
    ],
)
def test_a_token_in_a_path_is_told_from_a_name(path, hidden):
    assert ("/hidden/" in without_path_tokens(f"https://a.example/{path}")) == hidden


# ---- Remotes


def git(folder, *commands):
    for command in commands:
        subprocess.run(["git", "-C", folder, *command.split()], check=True, capture_output=True)


def began_with(folder, *commands, session=None):
    """The names in the remotes that count for a session, in which `commands` then run."""
    with ExitStack() as own:
        found = users_remotes(find_workspace(folder), session or own)
        git(folder, *commands)
    return sorted(value.rpartition(":")[2] for _, value in found)


def test_only_a_remote_that_appeared_between_sessions_counts(workspace, scratch):
    git(workspace, "init", "remote add origin a.example:first")
    changes = ("remote add b a.example:added", "config url.a.example:x.insteadOf a.example:first")
    assert began_with(workspace, *changes, "remote rename origin a") == ["first"]
    git(workspace, "remote add c a.example:users", "config remote.a.pushurl a.example:push")
    assert began_with(workspace, "remote set-url c a.example:changed") == ["first", "push", "users"]
    assert began_with(workspace) == ["first", "push"]
    assert began_with(workspace.rename(scratch / "moved")) == ["first", "push"]


def test_a_repository_that_a_session_made_has_no_remote_of_the_users(workspace):
    assert began_with(workspace, "init", "remote add origin a.example:x") == []
    assert began_with(workspace) == []


def test_a_session_that_still_runs_or_was_killed_leaves_doubt(workspace):
    git(workspace, "init")
    with ExitStack() as running:
        began_with(workspace, "remote add a a.example:running", session=running)
        assert began_with(workspace) == []
    if not (child := os.fork()):
        began_with(workspace, "remote add b a.example:killed", session=ExitStack())
        os._exit(0)
    os.waitpid(child, 0)
    assert began_with(workspace) == began_with(workspace) == []
    git(workspace, "remote add c a.example:users")
    assert began_with(workspace) == ["users"]


def test_a_repository_inside_an_earlier_workspace_may_be_a_sandboxs(workspace):
    cache_owners.record(str(workspace))
    git(workspace, "init inner", "-C inner remote add origin a.example:x")
    assert began_with(workspace / "inner") == []


def test_worktrees_and_submodules_have_their_remotes(workspace, scratch):
    commit = "-c user.name=A -c user.email=a@a.example commit --allow-empty -m one"
    git(workspace, "init", commit, "remote add origin a.example:top", "worktree add ../tree")
    git(workspace, "init --bare .git/modules/lib/a", "config submodule.b.url a.example:listed")
    git(workspace / ".git/modules/lib/a", "remote add origin a.example:inner")
    (workspace / ".gitmodules").write_text('[submodule "c"]\nurl = a.example:unchecked')
    assert began_with(workspace) == ["inner", "listed", "top"]
    assert began_with(scratch / "tree", "remote add b a.example:added") == ["listed", "top"]
    assert began_with(workspace) == ["inner", "listed", "top"]


def test_no_gitconfig_is_made_up_beside_one_that_the_sandbox_may_write(find, workspace):
    (workspace / "git").mkdir()
    (workspace / "git/config").write_text("[pull]\nrebase = true\n")
    stored = {".git-credentials": f"https://a:{TOKEN}@a.example\n"}
    search = find(stored, XDG_CONFIG_HOME=str(workspace))
    assert not [path for path in search.copies if path.endswith("gitconfig")]
    assert search.variables["GIT_CONFIG_KEY_0"] == "credential.https://a.example.helper"
