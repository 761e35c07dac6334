"""Where well-known programs keep their secrets."""

# ruff: noqa: SIM905 (the tables read best as plain words)

from __future__ import annotations

import glob
import os

from ...base.paths import homes

_IN_HOME = """
    .ssh .gnupg .password-store .pki .netrc .authinfo .git-credentials .git-credential-cache
    .aws .azure .oci .kube .docker/config.json .vault-token .boto .s3cfg .databrickscfg
    .terraformrc .terraform.d/credentials.tfrc.json .pulumi/credentials.json .fly/config.yml
    .npmrc .pypirc .cargo/credentials .cargo/credentials.toml .gem/credentials
    .composer/auth.json .pgpass .my.cnf .mylogin.cnf .Xauthority .huggingface/token .kaggle
    .m2/settings.xml .m2/settings-security.xml .sbt/.credentials .sbt/*/credentials.sbt
    .ivy2/.credentials .lein/credentials.clj .nuget/NuGet/NuGet.Config
    .claude/.credentials.json .claude.json .claude.json.backup* .claude/backups
    .gemini/oauth_creds.json .gemini/mcp-oauth-tokens.json .gemini/.env
    .qwen/oauth_creds.json .qwen/.env
    .openclaw/credentials .openclaw/.env .openclaw/agents/*/agent/auth-profiles.json
    .mozilla .thunderbird .librewolf .waterfox .zen
    snap/firefox snap/chromium snap/brave snap/opera snap/vivaldi snap/thunderbird
    .var/app/org.mozilla.* .var/app/org.chromium.Chromium .var/app/com.google.Chrome
    .var/app/com.brave.Browser .var/app/com.microsoft.Edge .var/app/com.opera.Opera
    .var/app/com.vivaldi.Vivaldi .var/app/io.gitlab.librewolf-community
""".split()

# Hermes keeps these in its own folder, and again in each of its profiles.
_HERMES = """
    .env .op.env auth.json auth .anthropic_oauth.json google_token.json google_client_secret.json
    google_oauth_pending.json slack_tokens.json webhook_subscriptions.json mcp-tokens pairing
    credentials cache/bws_cache.json cache/bws_cache.enc.json whatsapp/session
""".split()

# By the variable that moves the folder: its usual place under home, and the secrets in it.
_IN_FOLDER = {
    "XDG_CONFIG_HOME": (
        ".config",
        """gcloud gh hub glab-cli git/credentials github-copilot op doctl rclone sops/age
        containers/auth.json helm/registry pypoetry/auth.toml composer/auth.json
        google-chrome google-chrome-beta google-chrome-unstable chromium BraveSoftware
        microsoft-edge microsoft-edge-beta microsoft-edge-dev opera vivaldi mozilla""",
    ),
    "XDG_DATA_HOME": (
        ".local/share",
        """keyrings kwalletd python_keyring uv/credentials gem/credentials opencode/auth.json
        opencode/mcp-auth.json""",
    ),
    "XDG_CACHE_HOME": (".cache", "huggingface/token huggingface/stored_tokens git/credential"),
    "CARGO_HOME": ("", "credentials credentials.toml"),
    "CLAUDE_CONFIG_DIR": ("", ".credentials.json .claude.json"),
    "CODEX_HOME": (".codex", "auth.json .credentials.json .env"),
    "DOCKER_CONFIG": ("", "config.json"),
    "GRADLE_USER_HOME": (".gradle", "gradle.properties"),
    "HERMES_HOME": (".hermes", " ".join(f"{name} profiles/*/{name}" for name in _HERMES)),
    "HF_HOME": ("", "token stored_tokens"),
}

_NAMED_BY = """
    AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE AZURE_CONFIG_DIR CLOUDSDK_CONFIG
    GH_CONFIG_DIR GNUPGHOME GOOGLE_APPLICATION_CREDENTIALS KUBECONFIG NETRC PASSWORD_STORE_DIR
    PGPASSFILE REGISTRY_AUTH_FILE SSH_AUTH_SOCK XAUTHORITY
""".split()

_SYSTEM = """
    /etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/security/opasswd /etc/krb5.keytab
    /etc/ssh/ssh_host_rsa_key /etc/ssh/ssh_host_ecdsa_key /etc/ssh/ssh_host_ed25519_key
    /etc/ssh/ssh_host_dsa_key /etc/ssl/private /etc/pki/tls/private /etc/letsencrypt/archive
    /etc/wireguard /etc/NetworkManager/system-connections /etc/kubernetes /etc/rancher
    /etc/apt/auth.conf /etc/apt/auth.conf.d
""".split()


def blank_text(path: str) -> bytes:
    """What a hidden file appears to hold. Maven and NuGet refuse to start with an empty one."""
    blanks = {"settings.xml": b"<settings/>\n", "NuGet.Config": b"<configuration/>\n"}
    return blanks.get(os.path.basename(path), b"")


def _under(folder: str, names: list[str]) -> list[str]:
    """The paths of `names` in `folder`. A name may hold `*`."""
    paths = []
    for name in names:
        found = glob.glob(name, root_dir=folder) if "*" in name else [name]
        paths += [f"{folder}/{each}" for each in found]
    return paths


def credential_paths() -> list[str]:
    """The real paths of the credentials that this user could read."""
    paths, known = list(_SYSTEM), homes()
    for home in known:
        paths += _under(home, _IN_HOME)
    for variable, (usual, names) in _IN_FOLDER.items():
        folders = [os.environ.get(variable, ""), *(f"{home}/{usual}" for home in known if usual)]
        for folder in filter(os.path.isdir, folders):
            paths += _under(folder, names.split())
    for variable in _NAMED_BY:
        paths += os.environ.get(variable, "").split(os.pathsep)
    found = [path for path in paths if os.path.isabs(path) and os.access(path, os.R_OK)]
    return [os.path.realpath(path) for path in found]
