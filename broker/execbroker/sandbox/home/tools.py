"""What is known about each tool: where it keeps its secrets, settings, caches and installs.

A place is absolute, or starts with `~` or a variable, or counts from the tool's own folder.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec import Struct

from ...base.locations import XDG_FOLDERS
from ...base.paths import homes
from . import redaction
from .redaction import docker, lines, properties, toml, xml


class Cache(Struct, frozen=True):
    variable: str
    """It moves the cache."""
    usual: str = ""
    """Where the cache is otherwise. One with no such place lies in another cache."""
    name: str = ""
    """Its place in the workspace's plain folder. The default is the variable's name."""
    links: str = ""
    """Globs for what a redirected cache links to in the user's."""
    kept: str = ""
    """A pattern for the entries that stay read-only in an overlay, such as programs."""
    part: str = ""
    """The subfolder that is written, if the rest is not a cache."""
    overlaid: bool = True
    fixed: bool = False
    """Whether the variable moves only a side store, so that the cache stays at `usual`."""
    also: Callable[[str, str], dict[str, str]] | None = None
    """Further variables for a redirected cache, given the user's folder and the new one."""


class Install(Struct, frozen=True):
    place: str
    parts: str = ""
    """The subfolders that installs write, if the others are to stay read-only."""
    needed_by: str = ""
    """A program that complains if it cannot create the folder."""


class Settings(Struct, frozen=True):
    """Files that may also hold a token. The sandbox gets them without it."""

    places: str
    clean: redaction.Format
    variable: str = ""
    """It names one more such file, in either case of letters."""


class Tool(Struct, frozen=True):
    name: str
    credentials: str = ""
    """The places to hide. They may hold `*`."""
    folder: str = ""
    """Its own folder: the variable that moves it, then the usual place."""
    programs: str = ""
    """Those that are known to look for their login in the first of `credentials`."""
    settings: tuple[Settings, ...] = ()
    caches: tuple[Cache, ...] = ()
    installs: tuple[Install, ...] = ()

    def everywhere(self, places: str) -> Iterator[str]:
        """Each path that these places can mean, whichever home folder or variable a tool takes."""
        known = homes() if places else []
        for place in places.split():
            for folder, rest in self._starts(place, known):
                found = glob.glob(rest, root_dir=folder) if "*" in rest else [rest]
                yield from (f"{folder}/{each}" if each else folder for each in found)

    def in_use(self, place: str) -> str:
        """The one path that a place means with the present variables, or "" if it means none."""
        for folder, rest in self._starts(place, [os.path.expanduser("~")]):
            return os.path.join(folder, rest).removesuffix("/.").rstrip("/")
        return ""

    def _starts(self, place: str, home_folders: list[str]) -> Iterator[tuple[str, str]]:
        first, _, rest = place.partition("/")
        if first == "~":
            yield from ((home, rest) for home in home_folders)
        elif first.startswith("$"):
            whole = os.environ.get(first[1:], "")
            # Some variables, such as KUBECONFIG, hold a list. Go writes only in the first of its.
            values = dict.fromkeys([whole] * (first != "$GOPATH") + whole.split(os.pathsep))
            yield from ((value, rest) for value in values if os.path.isabs(value))
            if usual := XDG_FOLDERS.get(first[1:]):
                yield from ((f"{home}/{usual}", rest) for home in home_folders)
        elif first:
            for folder in self.folder.split():
                yield from self._starts(f"{folder}/{place}", home_folders)
        elif place:
            yield "/", rest


_PREFIX = "bin lib lib64 include etc man share state pipx"
_CARGO_KEPT = "bin config config.toml credentials credentials.toml env"
_GRADLE_KEPT = "gradle.properties init.d init.gradle init.gradle.kts"
# Large downloads that their tools only read.
_DOWNLOADS = (
    "ms-playwright/*-* puppeteer/*/* Cypress/* huggingface/hub/*--* torch/hub/checkpoints/*"
)
# Hermes keeps these in its own folder, and again in each of its profiles.
_HERMES = """
    .env .op.env auth.json auth .anthropic_oauth.json google_token.json google_client_secret.json
    google_oauth_pending.json slack_tokens.json webhook_subscriptions.json mcp-tokens pairing
    credentials cache/bws_cache.json cache/bws_cache.enc.json whatsapp/session"""


def _in(folder: str, names: str) -> str:
    return "".join(f" {folder}/{name}" for name in names.split())


def _npm_prefix() -> str:
    if named := os.environ.get("npm_config_prefix") or os.environ.get("NPM_CONFIG_PREFIX"):  # noqa: SIM112
        return os.path.expanduser(named)
    npmrc = os.path.expanduser("~/.npmrc")
    with suppress(OSError), open(npmrc, encoding="utf-8-sig", errors="replace") as file:
        if found := re.findall(r"(?m)^\s*prefix\s*=\s*[\"']?([^\"';#\n]+)", file.read()):
            return os.path.expanduser(os.path.expandvars(str(found[-1]).strip()))
    # Otherwise it is where Node itself is, which nvm and its like put in the home folder.
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(shutil.which("node") or "/")))
    return prefix if os.path.isdir(f"{prefix}/lib/node_modules") else ""


def _gradles_second_cache(users: str, _: str) -> dict[str, str]:
    has_one = os.path.isdir(f"{users}/caches/modules-2")
    return {"GRADLE_RO_DEP_CACHE": f"{users}/caches"} if has_one else {}


def _mavens_second_cache(users: str, own: str) -> dict[str, str]:
    """Maven reads a second cache from version 3.9. Its launcher splits at spaces."""
    options = f"-Dmaven.repo.local={own}/repository -Dmaven.repo.local.tail={users}/repository"
    return {} if re.search(r"\s", own + users) else {"MAVEN_OPTS": options}


def package_tools() -> Iterator[Tool]:
    """The tools that have caches or install for one user. Some depend on the present variables."""
    env = os.environ
    # Java takes the home folder from the user database, whatever HOME says.
    one_home = len(homes()) == 1
    yield Tool(
        "XDG",
        caches=(Cache("XDG_CACHE_HOME", "~/.cache", links=_DOWNLOADS),),
        installs=(
            Install("~/.local", _PREFIX),
            Install("$XDG_BIN_HOME"),
            Install(env.get("XDG_DATA_HOME", "")),
        ),
    )
    yield Tool(
        "pip",
        settings=(
            Settings("~/.pip/pip.conf $XDG_CONFIG_HOME/pip/pip.conf", lines, "PIP_CONFIG_FILE"),
        ),
        caches=(Cache("PIP_CACHE_DIR"),),
        installs=(Install("$PYTHONUSERBASE", _PREFIX),),
    )
    yield Tool("pipx", installs=(Install("$PIPX_HOME"), Install("$PIPX_BIN_DIR")))
    uv = Tool("uv", folder="$XDG_DATA_HOME/uv")
    has_pythons = os.path.isdir(uv.in_use("$UV_PYTHON_INSTALL_DIR") or uv.in_use("python"))
    yield Tool(
        "uv",
        "credentials",
        uv.folder,
        settings=(Settings("$XDG_CONFIG_HOME/uv/uv.toml", toml, "UV_CONFIG_FILE"),),
        caches=(
            Cache("UV_CACHE_DIR"),
            # These two hold programs. They are redirected unless an overlay for installs has them.
            Cache("UV_TOOL_DIR", "tools", "uv-tools", overlaid=False),
            *([] if has_pythons else [Cache("UV_PYTHON_INSTALL_DIR", "python", "uv-pythons")]),
        ),
        installs=(Install("$UV_TOOL_BIN_DIR"),),
    )
    yield Tool(
        "Poetry",
        "auth.toml",
        "$XDG_CONFIG_HOME/pypoetry",
        settings=(Settings("config.toml", toml),),
        caches=(Cache("POETRY_CACHE_DIR"),),
    )
    yield Tool("conda", settings=(Settings("~/.condarc", lines),))
    yield Tool("pre-commit", caches=(Cache("PRE_COMMIT_HOME"),))
    npm_cache = Cache("npm_config_cache", "~/.npm", "npm")
    yield Tool(
        "npm",
        "~/.npmrc",
        settings=(Settings("~/.npmrc", lines, "npm_config_userconfig"),),
        caches=(
            Cache("NPM_CONFIG_CACHE") if "NPM_CONFIG_CACHE" in env else npm_cache,
            Cache("COREPACK_HOME"),
        ),
        installs=(Install(_npm_prefix(), _PREFIX),),
    )
    yield Tool(
        "pnpm",
        settings=(Settings("$XDG_CONFIG_HOME/pnpm/rc", lines),),
        caches=(
            Cache("PNPM_HOME", "$XDG_DATA_HOME/pnpm", "pnpm-home", kept=r"(?!store$|\.tools$).+"),
        ),
    )
    yield Tool(
        "Yarn",
        folder="$XDG_DATA_HOME/yarn" if "XDG_DATA_HOME" in env else "~/.yarn",
        settings=(Settings("~/.yarnrc ~/.yarnrc.yml", lines),),
        caches=(Cache("YARN_GLOBAL_FOLDER", "berry", "yarn-berry"), Cache("YARN_CACHE_FOLDER")),
        installs=(Install("~/.yarn", needed_by="yarn"),),
    )
    yield Tool("Bun", settings=(Settings("~/.bunfig.toml", toml),))
    yield Tool(
        "Cargo",
        "credentials credentials.toml",
        "$CARGO_HOME ~/.cargo",
        settings=(Settings("config.toml config", toml),),
        caches=(
            Cache("CARGO_HOME", "~/.cargo", "cargo", _CARGO_KEPT, _CARGO_KEPT.replace(" ", "|")),
        ),
        installs=(Install("bin"),),
    )
    yield Tool(
        "Go",
        folder="$GOPATH ~/go",
        settings=(Settings("$XDG_CONFIG_HOME/go/env", lines),),
        caches=(Cache("GOPATH", "~/go", "go", part="pkg"), Cache("GOCACHE"), Cache("GOMODCACHE")),
        installs=(Install(".", "bin pkg"), Install("$GOBIN")),
    )
    gradle = Cache(
        *("GRADLE_USER_HOME", "~/.gradle", "gradle", _GRADLE_KEPT, _GRADLE_KEPT.replace(" ", "|")),
        overlaid=one_home or "GRADLE_USER_HOME" in env,
        also=_gradles_second_cache,
    )
    yield Tool(
        "Gradle",
        "gradle.properties",
        "$GRADLE_USER_HOME ~/.gradle",
        settings=(Settings("gradle.properties", properties),),
        caches=(gradle,),
    )
    maven = Cache(
        *("MAVEN_USER_HOME", "~/.m2", "maven"),
        kept=r".+\.xml",
        overlaid=one_home,
        fixed=True,
        also=_mavens_second_cache,
    )
    yield Tool(
        "Maven",
        "settings.xml settings-security.xml",
        "~/.m2",
        settings=(Settings("settings.xml", xml),),
        caches=(maven,),
    )


_BROWSERS = (
    _in("~", ".mozilla .thunderbird .librewolf .waterfox .zen")
    + _in("~/snap", "firefox chromium brave opera vivaldi thunderbird")
    + _in("~/.var/app", "org.mozilla.* org.chromium.Chromium com.google.Chrome com.brave.Browser")
    + _in("~/.var/app", "com.microsoft.Edge com.opera.Opera com.vivaldi.Vivaldi")
    + _in("~/.var/app", "io.gitlab.librewolf-community")
    + _in("$XDG_CONFIG_HOME", "google-chrome google-chrome-beta google-chrome-unstable chromium")
    + _in("$XDG_CONFIG_HOME", "microsoft-edge microsoft-edge-beta microsoft-edge-dev")
    + _in("$XDG_CONFIG_HOME", "BraveSoftware opera vivaldi mozilla")
)
_SYSTEM = """
    shadow shadow- gshadow gshadow- security/opasswd krb5.keytab ssh/ssh_host_rsa_key
    ssh/ssh_host_ecdsa_key ssh/ssh_host_ed25519_key ssh/ssh_host_dsa_key ssl/private
    pki/tls/private letsencrypt/archive wireguard NetworkManager/system-connections kubernetes
    rancher apt/auth.conf apt/auth.conf.d"""

_OTHER_TOOLS = (
    Tool("the system", _SYSTEM, "/etc"),
    Tool("browsers", _BROWSERS),
    Tool("keyrings", "keyrings kwalletd python_keyring ~/.pki", "$XDG_DATA_HOME"),
    Tool("X11", "~/.Xauthority $XAUTHORITY"),
    Tool("netrc", "~/.netrc ~/.authinfo $NETRC"),
    Tool("SSH", "~/.ssh $SSH_AUTH_SOCK", programs="ssh sftp"),
    Tool("GnuPG", "~/.gnupg $GNUPGHOME", programs="gpg"),
    Tool("pass", "~/.password-store $PASSWORD_STORE_DIR"),
    Tool("1Password", "$XDG_CONFIG_HOME/op"),
    Tool("SOPS", "$XDG_CONFIG_HOME/sops/age"),
    Tool("Vault", "~/.vault-token"),
    Tool(
        "git",
        "~/.git-credentials ~/.git-credential-cache $XDG_CONFIG_HOME/git/credentials"
        " $XDG_CACHE_HOME/git/credential",
    ),
    Tool("GitHub", "gh hub github-copilot $GH_CONFIG_DIR", "$XDG_CONFIG_HOME", "gh"),
    Tool("GitLab", "$XDG_CONFIG_HOME/glab-cli", programs="glab"),
    Tool(
        "AWS",
        "~/.aws ~/.boto ~/.s3cfg $AWS_SHARED_CREDENTIALS_FILE $AWS_WEB_IDENTITY_TOKEN_FILE",
        programs="aws",
    ),
    Tool("Azure", "~/.azure $AZURE_CONFIG_DIR", programs="az"),
    Tool(
        "Google Cloud",
        "$XDG_CONFIG_HOME/gcloud $CLOUDSDK_CONFIG $GOOGLE_APPLICATION_CREDENTIALS",
        programs="gcloud",
    ),
    Tool("Oracle Cloud", "~/.oci"),
    Tool("DigitalOcean", "$XDG_CONFIG_HOME/doctl"),
    Tool("Fly", "~/.fly/config.yml"),
    Tool("Databricks", "~/.databrickscfg"),
    Tool("rclone", "$XDG_CONFIG_HOME/rclone"),
    Tool("Terraform", "~/.terraformrc ~/.terraform.d/credentials.tfrc.json"),
    Tool("Pulumi", "~/.pulumi/credentials.json"),
    Tool("Kubernetes", "~/.kube $KUBECONFIG", programs="kubectl helm"),
    Tool("Helm", "$XDG_CONFIG_HOME/helm/registry"),
    Tool(
        "Docker",
        "config.json",
        "$DOCKER_CONFIG ~/.docker",
        settings=(Settings("config.json", docker),),
    ),
    Tool("Podman", "$XDG_CONFIG_HOME/containers/auth.json $REGISTRY_AUTH_FILE"),
    Tool("PostgreSQL", "~/.pgpass $PGPASSFILE", programs="psql"),
    Tool("MySQL", "~/.my.cnf ~/.mylogin.cnf", programs="mysql"),
    Tool("twine", "~/.pypirc", programs="twine"),
    Tool("RubyGems", "credentials", "~/.gem $XDG_DATA_HOME/gem"),
    Tool("Composer", "auth.json", "~/.composer $XDG_CONFIG_HOME/composer"),
    Tool("sbt", "~/.sbt/.credentials ~/.sbt/*/credentials.sbt ~/.ivy2/.credentials"),
    Tool("Leiningen", "~/.lein/credentials.clj"),
    Tool("NuGet", "NuGet.Config", "~/.nuget/NuGet", settings=(Settings("NuGet.Config", xml),)),
    Tool("Kaggle", "~/.kaggle"),
    Tool(
        "Hugging Face", "token stored_tokens", "$HF_HOME $XDG_CACHE_HOME/huggingface ~/.huggingface"
    ),
    Tool(
        "Claude Code",
        ".credentials.json .claude.json ~/.claude.json ~/.claude.json.backup* ~/.claude/backups",
        "$CLAUDE_CONFIG_DIR ~/.claude",
    ),
    Tool("Codex", "auth.json .credentials.json .env", "$CODEX_HOME ~/.codex"),
    Tool("Gemini CLI", "oauth_creds.json mcp-oauth-tokens.json .env", "~/.gemini"),
    Tool("Qwen Code", "oauth_creds.json .env", "~/.qwen"),
    Tool("opencode", "auth.json mcp-auth.json", "$XDG_DATA_HOME/opencode"),
    Tool("OpenClaw", "credentials .env agents/*/agent/auth-profiles.json", "~/.openclaw"),
    Tool("Hermes", _HERMES + _in("profiles/*", _HERMES), "$HERMES_HOME ~/.hermes"),
)


def tools() -> list[Tool]:
    return [*package_tools(), *_OTHER_TOOLS]


def blank_text(path: str) -> bytes:
    """What a hidden file appears to hold. Maven and NuGet refuse to start with an empty one."""
    blanks = {"settings.xml": b"<settings/>\n", "NuGet.Config": b"<configuration/>\n"}
    return blanks.get(os.path.basename(path), b"")


def login_of(program: str) -> str | None:
    """The real path at which a program is known to look for its login."""
    for tool in _OTHER_TOOLS:
        if program in tool.programs.split():
            return os.path.realpath(tool.in_use(tool.credentials.split()[0]))
    return None
