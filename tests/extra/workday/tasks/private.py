"""Private registries, with a login in each place where people keep one, and publishing."""

import base64

from .. import tokens
from .managers import BUN
from .node import manifest
from .python import APP, UV_VENV
from .task import area

EDIT = "sed -i --follow-symlinks"
PUBLISHED = "cat ../remote/published"
COMPANY = "$HOME/certs/company.pem"

SCOPED = manifest(dependencies={"greet": "1", "@acme/inhouse": "1"}, scripts={"test": "inhouse"})
NPM = "npm install; npm test"
NO_NPM_LOGIN = f"{EDIT} '/^..private-node/d' ~/.npmrc\n"
NPM_VARIABLE = NO_NPM_LOGIN + "echo '//private-node.example/:_authToken=${NPM_TOKEN}' >>"
BASIC = base64.b64encode(f"me:{tokens.PRIVATE_NODE}".encode()).decode()
BUNFIG = f"""{EDIT} /private-node/d ~/.npmrc; cat >~/.bunfig.toml <<END
[install.scopes]
acme = {{ url = "https://private-node.example/", token = "{tokens.PRIVATE_NODE}" }}
END"""

PIP = "pip install -q --target lib inhouse greet; PYTHONPATH=lib lib/bin/inhouse"
UV = UV_VENV + "uv pip install -q inhouse greet; .venv/bin/inhouse"
PYTHON_SETTINGS = "~/.config/pip/pip.conf ~/.config/uv/uv.toml"
NO_PYTHON_LOGIN = f"{EDIT} 's,//me:.*@,//,' {PYTHON_SETTINGS}\n"
NETRC = f"""{NO_PYTHON_LOGIN}umask 077
echo machine private-python.example login me password {tokens.PRIVATE_PYTHON} >~/.netrc"""
INDEX = f"https://me:{tokens.PRIVATE_PYTHON}@private-python.example/simple/"
UPLOAD = f"""{EDIT} '1i publish-url = "https://python.example/legacy/"' ~/.config/uv/uv.toml
uv build -q --wheel"""

CRATE = {
    "Cargo.toml": """[package]
name = "tool"
version = "1.0.0"
edition = "2021"
description = "A test"
license = "MIT"
repository = "https://forge.example/acme/tool"
[dependencies]
inhouse = { version = "1", registry = "acme" }
""",
    "src/main.rs": "fn main() { inhouse::hello(); }\n",
    ".gitignore": "target\nCargo.lock\n",
}
RECENT_CARGO = {"PATH": "{HOME}/.rustup/toolchains/recent/bin:{PATH}"}
CARGO = {
    "files": CRATE,
    "env": RECENT_CARGO,
    "installs": "install_recent_rust",
    "managers": "rust",
    "skipped": ("*/incremental/*",),
    "unstable": ("*/.rustc_info.json",),
}

node = area("Private registries", files=SCOPED)
python = area("Private registries", files=APP)
rust = area("Private registries", **CARGO)
publish = area("Publishing", after=PUBLISHED)

TASKS = [
    node("npm", NPM, "rm -r node_modules; npm cache clean --force; npm ci; npm test"),
    node("npm-whoami", "npm whoami --scope @acme; npm view @acme/inhouse version", shows="user\n1"),
    node("npm-audit", "npm install --audit; npm audit", shows="found 0 vulnerabilities"),
    node(
        "npm-variable",
        NPM,
        before=NPM_VARIABLE + "~/.npmrc",
        env={"NPM_TOKEN": tokens.PRIVATE_NODE},
    ),
    node(
        "npm-password",
        NPM,
        before=f"{NO_NPM_LOGIN}echo //private-node.example/:_auth={BASIC} >>~/.npmrc",
    ),
    node(
        "npm-own-authority",
        NPM,
        before=f"echo cafile={COMPANY} >>~/.npmrc",
        company_trusted=False,
    ),
    node("pnpm", "pnpm install -s; pnpm test"),
    node("yarn", "yarn -s install; yarn -s test"),
    node("bun", "bun install --silent; bun run test", installs=BUN),
    node("bun-bunfig", "bun install --silent; bun run test", installs=BUN, before=BUNFIG),
    python("pip", PIP),
    python("pip-netrc", PIP, before=NETRC),
    python("pip-variable", PIP, before=NO_PYTHON_LOGIN, env={"PIP_EXTRA_INDEX_URL": INDEX}),
    python(
        "pip-token-in-the-path",
        PIP,
        before=rf"{EDIT} -E 's,//me:(.*)@([^/]*),//\2/\1,' ~/.config/pip/pip.conf",
    ),
    python(
        "pip-own-authority",
        PIP,
        before=f"echo cert = {COMPANY} >>~/.config/pip/pip.conf",
        company_trusted=False,
    ),
    python("uv", UV, "uv add -q --no-sync inhouse; grep -A2 '^name = .inhouse' uv.lock"),
    python("uv-netrc", UV, before=NETRC),
    python(
        "uv-variables",
        UV,
        before=NO_PYTHON_LOGIN,
        env={"UV_INDEX_ACME_USERNAME": "me", "UV_INDEX_ACME_PASSWORD": tokens.PRIVATE_PYTHON},
    ),
    python(
        "uv-auth-login",
        UV,
        before=NO_PYTHON_LOGIN
        + f"uv auth login private-python.example --username me --password {tokens.PRIVATE_PYTHON}",
    ),
    rust("cargo", "cargo run -q"),
    rust(
        "cargo-variable",
        "cargo run -q",
        before="rm ~/.cargo/credentials.toml",
        env=RECENT_CARGO | {"CARGO_REGISTRIES_ACME_TOKEN": tokens.PRIVATE_RUST},
    ),
    publish(
        "npm-private",
        "npm publish -s",
        files=manifest(name="@acme/app"),
        shows="user gave private-node.example @acme/app 1.0.0\n",
        asks=["PUT private-node.example/@acme%2fapp"],
    ),
    publish(
        "npm-dry-run",
        "npm run -s release --dry-run",
        files=manifest(scripts={"release": "npm publish"}),
        after="test -e ../remote/published || echo nothing",
        shows="nothing",
    ),
    publish(
        "pnpm",
        "pnpm publish -s",
        files=manifest(),
        shows="user gave node.example app 1.0.0\n",
        asks=["PUT node.example/app"],
    ),
    publish(
        "uv",
        "uv publish -q",
        files=APP,
        before=UPLOAD,
        env={"UV_PUBLISH_TOKEN": tokens.PYTHON},
        shows="user gave python.example app-1.0-py3-none-any.whl\n",
        asks=["POST python.example/legacy/"],
    ),
    publish(
        "cargo",
        "cargo publish -q --registry acme",
        shows="user gave private-rust.example tool 1.0.0\n",
        asks=["PUT private-rust.example/api/v1/crates/new"],
        **CARGO,
    ),
]
