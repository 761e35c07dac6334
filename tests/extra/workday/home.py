"""A lived-in home folder, with toolchains of its own, and dotfiles that are links.

It is too large to copy for each task. So each worker has one, and `Saved` puts back what changed.
"""

import os
import pwd
import stat
import subprocess
from pathlib import Path

from . import company, tokens
from .machine import FETCHED, remove

INSTALLERS = Path(__file__).with_name("installers.sh")
_PRIVATE_INDEX = f"https://me:{tokens.PRIVATE_PYTHON}@private-python.example/simple/"

_DOTFILES = {
    ".config/pip/pip.conf": f"""[global]
index-url = https://python.example/simple/
extra-index-url = {_PRIVATE_INDEX}
find-links =
disable-pip-version-check = true
progress-bar = off
""",
    ".config/uv/uv.toml": f"""[[index]]
name = "acme"
url = "{_PRIVATE_INDEX}"
[[index]]
url = "https://python.example/simple/"
default = true
""",
    ".npmrc": f"""registry=https://node.example/
//node.example/:_authToken={tokens.NODE}
@acme:registry=https://private-node.example/
//private-node.example/:_authToken={tokens.PRIVATE_NODE}
audit=false
fund=false
update-notifier=false
""",
    ".yarnrc": 'registry "https://node.example/"\ndisable-self-update-check true\n',
    ".cargo/config.toml": """[source.crates-io]
replace-with = "mirror"
[source.mirror]
registry = "sparse+https://rust.example/"
[registries.acme]
index = "sparse+https://private-rust.example/"
credential-provider = "cargo:token"
""",
    ".config/go/env": "GOPROXY=https://go.example\nGOSUMDB=off\n",
    ".m2/settings.xml": """<settings><mirrors><mirror>
<id>mirror</id><mirrorOf>*</mirrorOf><url>https://java.example/</url>
</mirror></mirrors></settings>
""",
    ".gitconfig": """[include]
path = ~/dotfiles/identity
[core]
excludesFile = ~/.gitignore
[credential]
helper = store
[init]
defaultBranch = main
[filter "lfs"]
clean = git-lfs clean -- %f
smudge = git-lfs smudge -- %f
process = git-lfs filter-process
required = true
[lfs]
locksverify = false
""",
    ".gitignore": "*.swp\n",
    ".profile": f"""export DEPLOY_TOKEN={tokens.OTHER}
export {" ".join(f'{name}="{value}"' for name, value in company.VARIABLES.items())}
PATH="$HOME/.local/bin:$PATH:$HOME/sdk/go/bin"
if [ -n "$BASH_VERSION" ]; then . "$HOME/.bashrc"; fi
""",
    ".bashrc": f"""export GITHUB_TOKEN={tokens.OTHER}
alias ll='ls -l'
""",
}
# The tools wrote these when the user logged in.
_LOGINS = {
    ".git-credentials": f"https://me:{tokens.FORGE}@forge.example\n",
    ".cargo/credentials.toml": f'[registries.acme]\ntoken = "{tokens.PRIVATE_RUST}"\n',
    ".config/gh/config.yml": 'version: "1"\n',
    ".config/gh/hosts.yml": f"""forge.example:
    users:
        me:
            oauth_token: {tokens.FORGE}
    git_protocol: https
    oauth_token: {tokens.FORGE}
    user: me
""",
}
# No sandbox has any business with these.
PRIVATE = [
    ".bash_history",
    ".cache/thumbnails/a.png",
    ".config/notes/state.json",
    ".local/share/notes/diary.db",
    "Documents/taxes.txt",
    "code/other/.env",
    "dotfiles/private.txt",
]
CACHES = [".npm", ".local/share/pnpm", "go/pkg", ".gradle", ".m2/repository"]
CACHES += [f".cache/{name}" for name in ("pip", "uv", "pypoetry", "pre-commit", "yarn", "go-build")]


def variables(home):
    """What the user has before a shell reads its start-up files."""
    postgres = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")))[-1:]
    return {
        "HOME": str(home),
        "PATH": ":".join([*postgres, "/usr/local/bin", "/usr/bin", "/bin"]),
        "USER": pwd.getpwuid(os.getuid()).pw_name,
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "XDG_RUNTIME_DIR": f"{home.parent}/run",
        "VIRTUALENV_NO_PERIODIC_UPDATE": "1",  # It would ask the public index, in the background.
        "GIT_AUTHOR_DATE": "2025-01-01T00:00:00Z",
        "GIT_COMMITTER_DATE": "2025-01-01T00:00:00Z",
        # Cargo before 1.68, such as Debian 12's, needs these for a sparse index.
        "RUSTC_BOOTSTRAP": "1",
        "CARGO_UNSTABLE_SPARSE_REGISTRY": "true",
    }


def with_installers(text):
    """A script that may call the functions of `installers.sh`."""
    return f"FETCHED={FETCHED}; . {INSTALLERS}\n{text}"


def terminal(home, folder):
    """The variables of a terminal that the user opens in `folder`."""
    done = subprocess.run(
        ["bash", "-c", ". ~/.profile >&2; env -0"],
        cwd=folder,
        env=variables(home),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    found = dict(each.split("=", 1) for each in done.stdout.split("\0") if each)
    return {name: found[name] for name in found.keys() - {"_", "PWD", "OLDPWD", "SHLVL"}}


def write_files(home, authority):
    """The dotfiles, the logins and the private files."""
    files = {f"dotfiles/{name}": text for name, text in _DOTFILES.items()}
    files["dotfiles/identity"] = "[user]\nname = Test\nemail = test@git.example\n"
    files["certs/company.pem"] = authority.certificate.read_text()
    for name, text in (files | _LOGINS | dict.fromkeys(PRIVATE, tokens.OTHER)).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    for name in _LOGINS:
        (home / name).chmod(0o600)
    for name in _DOTFILES:
        (link := home / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(home / "dotfiles" / name, link.parent))
    (home.parent / "run").mkdir(0o700)


def create(home, authority):
    write_files(home, authority)
    script = with_installers("install_the_usual")
    subprocess.run(["bash", "-ec", script], cwd=home, env=variables(home), check=True)


def listing(top):
    """What tells whether each entry under `top` has changed. A folder precedes its entries."""
    found, waiting, start = {}, [str(top)], len(str(top)) + 1
    while waiting:
        try:
            entries = list(os.scandir(waiting.pop()))
        except PermissionError:  # An overlay leaves such a folder.
            continue
        for entry in entries:
            info = entry.stat(follow_symlinks=False)
            if stat.S_ISDIR(info.st_mode):
                waiting.append(entry.path)
                found[entry.path[start:]] = (info.st_mode,)
            else:
                found[entry.path[start:]] = info.st_mode, info.st_size, info.st_mtime_ns
    return found


def _copy(names, source, target):
    pack = f"tar -C {source} -c --format=posix --no-recursion --null -T -"
    command = [
        "bash",
        "-o",
        "pipefail",
        "-c",
        f"{pack} | tar -C {target} -xp --delay-directory-restore",
    ]
    subprocess.run(command, input="\0".join(names), text=True, check=True)


class Saved:
    """The present state of `top`. `store` gets a copy of what differs from an `earlier` state."""

    def __init__(self, top, store, earlier=None):
        self.top, self.store, self.earlier = top, store, earlier
        self.entries = {k: v for k, v in listing(top).items() if not stat.S_ISSOCK(v[0])}
        known = earlier.entries if earlier else {}
        self.own = dict.fromkeys(key for key in self.entries if self.entries[key] != known.get(key))
        store.mkdir()
        _copy(self.own, top, store)

    def restore(self, anew=()):
        """Put back what has changed, and all that is in the folders `anew`."""
        now, gone = listing(self.top), set()
        for key, value in now.items():
            if key.rpartition("/")[0] in gone:
                gone.add(key)
            elif value != self.entries.get(key) or key in anew:
                gone.add(key)
                (remove if stat.S_ISDIR(value[0]) else os.unlink)(self.top / key)
        missing = [key for key in self.entries if key in gone or key not in now]
        if older := [key for key in missing if key not in self.own]:
            _copy(older, self.earlier.store, self.top)
        if own := [key for key in missing if key in self.own]:
            _copy(own, self.store, self.top)
