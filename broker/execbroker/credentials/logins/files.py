"""Where each tool keeps the user's settings. Of two files, the later one counts."""

from __future__ import annotations

NPM = (
    *("/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"),
    *("$npm_config_globalconfig", "$NPM_CONFIG_GLOBALCONFIG"),
    *("$XDG_CONFIG_HOME/pnpm/rc", "$XDG_CONFIG_HOME/pnpm/auth.ini"),
    *("~/.npmrc", "$npm_config_userconfig", "$NPM_CONFIG_USERCONFIG"),
)
YARN = "~/.yarnrc.yml"
BUN = ("~/.bunfig.toml", "$XDG_CONFIG_HOME/.bunfig.toml")
PIP = (
    *("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf"),
    *("$XDG_CONFIG_HOME/pip/pip.conf", "$PIP_CONFIG_FILE"),
)
UV = ("/etc/uv/uv.toml", "$XDG_CONFIG_HOME/uv/uv.toml", "$UV_CONFIG_FILE")
UV_STORES = (
    "$UV_CREDENTIALS_DIR/credentials.toml",
    "$XDG_DATA_HOME/uv/credentials/credentials.toml",
)
CARGO = tuple(
    f"{folder}/{name}"
    for folder in ("$CARGO_HOME", "~/.cargo")
    for name in ("config.toml", "config", "credentials.toml", "credentials")
)
GH = tuple(
    f"{folder}/{name}"
    for folder in ("$GH_CONFIG_DIR", "$XDG_CONFIG_HOME/gh")
    for name in ("hosts.yml", "config.yml")
)
NETRC = ("~/.netrc", "$NETRC")
GIT_STORES = ("~/.git-credentials", "$XDG_CONFIG_HOME/git/credentials")
