"""One record for each tool: where it keeps its programs, settings, caches and secrets."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress

from ...base.locations import xdg_folder
from ...base.paths import homes
from .record import Cache, Install, Settings, Tool
from .redaction import docker, lines, properties, toml, xml

__all__ = ["Cache", "Install", "blank_text", "login_of", "package_tools", "tools"]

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


def _cached(variable: str, name: str) -> Cache:
    """A cache in ~/.cache. Until it exists, its tool needs no variable to find another."""
    exists = os.access(f"{xdg_folder('XDG_CACHE_HOME')}/{name}", os.F_OK)
    return Cache(variable, f"$XDG_CACHE_HOME/{name}", name) if exists else Cache(variable)


def _npm_installs() -> tuple[Install, ...]:
    if named := os.environ.get("npm_config_prefix") or os.environ.get("NPM_CONFIG_PREFIX"):  # noqa: SIM112
        return (Install(os.path.expanduser(named), _PREFIX),)
    npmrc = os.path.expanduser("~/.npmrc")
    with suppress(OSError), open(npmrc, encoding="utf-8-sig", errors="replace") as file:
        if found := re.findall(r"(?m)^\s*prefix\s*=\s*[\"']?([^\"';#\n]+)", file.read()):
            named = os.path.expanduser(os.path.expandvars(str(found[-1]).strip()))
            return (Install(named, _PREFIX, named_in=npmrc),)
    # Otherwise it is where Node itself is, which nvm and its like put in the home folder.
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(shutil.which("node") or "/")))
    if not os.path.isdir(f"{prefix}/lib/node_modules"):
        return ()
    parts = (Install(f"{prefix}/{part}", opens=False) for part in ("bin", "lib", "share"))
    return (Install(prefix, _PREFIX, opens=False), *parts)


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
            Install("~/.local", _PREFIX, opens=False),
            *map(Install, _in("~/.local", "bin lib lib64 libexec include share/man").split()),
            Install("$XDG_BIN_HOME"),
            Install(env.get("XDG_DATA_HOME", ""), opens=False),
        ),
    )
    yield Tool(
        "pip",
        settings=(
            Settings("~/.pip/pip.conf $XDG_CONFIG_HOME/pip/pip.conf", lines, "PIP_CONFIG_FILE"),
        ),
        caches=(_cached("PIP_CACHE_DIR", "pip"),),
        installs=(Install("$PYTHONUSERBASE", _PREFIX),),
    )
    yield Tool(
        "pipx",
        installs=tuple(
            map(Install, ("$PIPX_HOME", "$PIPX_BIN_DIR", "$XDG_DATA_HOME/pipx", "~/.local/pipx"))
        ),
    )
    uv = Tool("uv", folder="$XDG_DATA_HOME/uv")
    has_pythons = os.path.isdir(uv.in_use("$UV_PYTHON_INSTALL_DIR") or uv.in_use("python"))
    yield Tool(
        "uv",
        "credentials",
        uv.folder,
        settings=(Settings("$XDG_CONFIG_HOME/uv/uv.toml", toml, "UV_CONFIG_FILE"),),
        caches=(
            _cached("UV_CACHE_DIR", "uv"),
            # These two hold programs. They are redirected unless an overlay for installs has them.
            Cache("UV_TOOL_DIR", "tools", "uv-tools", overlaid=False),
            *([] if has_pythons else [Cache("UV_PYTHON_INSTALL_DIR", "python", "uv-pythons")]),
        ),
        installs=(Install("$UV_TOOL_BIN_DIR"), Install("tools"), Install("python")),
        shown="$UV_PYTHON_INSTALL_DIR",
    )
    yield Tool(
        "Poetry",
        "auth.toml",
        "$XDG_CONFIG_HOME/pypoetry",
        settings=(Settings("config.toml", toml),),
        caches=(_cached("POETRY_CACHE_DIR", "pypoetry"),),
    )
    yield Tool("conda", settings=(Settings("~/.condarc", lines),))
    yield Tool("pre-commit", caches=(_cached("PRE_COMMIT_HOME", "pre-commit"),))
    npm_cache = Cache("npm_config_cache", "~/.npm", "npm")
    yield Tool(
        "npm",
        "~/.npmrc",
        settings=(Settings("~/.npmrc", lines, "npm_config_userconfig"),),
        caches=(
            Cache("NPM_CONFIG_CACHE") if "NPM_CONFIG_CACHE" in env else npm_cache,
            _cached("COREPACK_HOME", "node/corepack"),
        ),
        installs=_npm_installs(),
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
        caches=(
            Cache("YARN_GLOBAL_FOLDER", "berry", "yarn-berry"),
            _cached("YARN_CACHE_FOLDER", "yarn"),
        ),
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
        caches=(
            Cache("GOPATH", "~/go", "go", part="pkg"),
            _cached("GOCACHE", "go-build"),
            Cache("GOMODCACHE"),
        ),
        installs=(Install(".", "bin pkg", opens=False), Install("bin"), Install("$GOBIN")),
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
    Tool("pyenv", folder="$PYENV_ROOT ~/.pyenv", shown="."),
    Tool("nvm", folder="$NVM_DIR ~/.nvm $XDG_CONFIG_HOME/nvm", shown="."),
    Tool("rustup", folder="$RUSTUP_HOME ~/.rustup", shown="."),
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
