"""Where well-known programs keep their secrets."""

# ruff: noqa: SIM905 (the tables read best as plain words)

from __future__ import annotations

import os

from ..base.paths import homes

_IN_HOME = """
    .ssh .gnupg .password-store .pki .netrc .authinfo .git-credentials .git-credential-cache
    .aws .azure .oci .kube .docker/config.json .vault-token .boto .s3cfg .databrickscfg
    .terraformrc .terraform.d/credentials.tfrc.json .pulumi/credentials.json .fly/config.yml
    .npmrc .pypirc .cargo/credentials .cargo/credentials.toml .gem/credentials
    .composer/auth.json .m2/settings-security.xml .pgpass .my.cnf .mylogin.cnf .Xauthority
    .huggingface/token .kaggle .mozilla .thunderbird
    .claude/.credentials.json .claude.json .codex/auth.json .gemini/oauth_creds.json .gemini/.env
    .qwen/oauth_creds.json .hermes/.env .hermes/auth.json .openclaw/credentials
""".split()

# By the variable that moves the folder: its usual place under home, and the secrets in it.
_IN_FOLDER = {
    "XDG_CONFIG_HOME": (
        ".config",
        """gcloud gh hub glab-cli git/credentials github-copilot op doctl rclone sops/age
        containers/auth.json helm/registry pypoetry/auth.toml composer/auth.json
        google-chrome chromium BraveSoftware""",
    ),
    "XDG_DATA_HOME": (
        ".local/share",
        "keyrings kwalletd python_keyring uv/credentials gem/credentials opencode/auth.json",
    ),
    "XDG_CACHE_HOME": (".cache", "huggingface/token huggingface/stored_tokens git/credential"),
    "CARGO_HOME": ("", "credentials credentials.toml"),
    "CLAUDE_CONFIG_DIR": ("", ".credentials.json .claude.json"),
    "CODEX_HOME": ("", "auth.json"),
    "DOCKER_CONFIG": ("", "config.json"),
    "HERMES_HOME": ("", ".env auth.json"),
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


def credential_paths() -> list[str]:
    """The real paths of those that this user could read."""
    paths = list(_SYSTEM)
    for home in homes():
        paths += [f"{home}/{name}" for name in _IN_HOME]
    for variable, (usual, names) in _IN_FOLDER.items():
        folders = [os.environ.get(variable, ""), *(f"{home}/{usual}" for home in homes() if usual)]
        paths += [f"{folder}/{name}" for folder in folders if folder for name in names.split()]
    for variable in _NAMED_BY:
        paths += os.environ.get(variable, "").split(os.pathsep)
    found = [path for path in paths if os.path.isabs(path) and os.access(path, os.R_OK)]
    return [os.path.realpath(path) for path in found]
