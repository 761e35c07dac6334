"""The records of the tools that have caches or install for one user. catalogue.py has the rest."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from ...base.locations import xdg_folder
from ...base.paths import homes
from .catalogue import CATALOGUE, CONDA_ROOTS
from .formats import json_text, maven, nothing, pip_conf, uv_toml
from .record import Cache, Install, Settings, Tool, inside, installs
from .redaction import lines, properties, shell, toml, xml

_PREFIX = "bin lib lib64 include etc man share state pipx"
_CARGO_KEPT = "bin config config.toml credentials credentials.toml env"
_CARGO_HOLDS = """bin config config.toml env env.fish git registry advisory-db .crates.toml
    .crates2.json .global-cache .package-cache .package-cache-mutate"""
_GRADLE_KEPT = "gradle.properties init.d init.gradle init.gradle.kts"
# The logs of Gradle's daemon list the variables of every build.
_GRADLE_HOLDS = f"{_GRADLE_KEPT} caches jdks native nodejs notifications wrapper yarn"
_PUB_HOLDS = "active_roots bin git global_packages hosted hosted-hashes"
_NPM_HOLDS = "_cacache _libvips _npx _prebuilds _update-notifier-last-checked"
_NPM_PREFIX = r"(?m)^\s*prefix\s*=\s*[\"']?([^\"';#\n]+)"
# Large downloads that their tools only read.
_DOWNLOADS = (
    "ms-playwright/*-* puppeteer/*/* Cypress/* huggingface/hub/*--* torch/hub/checkpoints/*"
)


def _cached(variable: str, name: str, holds: str = "") -> Cache:
    """A cache in ~/.cache. Until it exists, its tool needs no variable to find another."""
    return _if_there(variable, f"{xdg_folder('XDG_CACHE_HOME')}/{name}", name, holds)


def _if_there(variable: str, usual: str, name: str = "", holds: str = "") -> Cache:
    if os.access(os.path.expanduser(usual), os.F_OK):
        return Cache(variable, usual, name, holds=holds)
    return Cache(variable, holds=holds)


def _npm_installs() -> tuple[Install, ...]:
    if named := os.environ.get("npm_config_prefix") or os.environ.get("NPM_CONFIG_PREFIX"):  # noqa: SIM112
        return (Install(os.path.expanduser(named), _PREFIX),)
    npmrc = os.path.expanduser("~/.npmrc")
    with suppress(OSError), open(npmrc, encoding="utf-8-sig", errors="replace") as file:
        text = file.read()
        if "prefix" in text and (found := re.findall(_NPM_PREFIX, text)):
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
    """These records depend on the present variables, and on what exists."""
    env = os.environ
    # Java takes the home folder from the user database, whatever HOME says.
    one_home = len(homes()) == 1
    yield Tool(
        "XDG",
        caches=(Cache("XDG_CACHE_HOME", "~/.cache", links=_DOWNLOADS),),
        installs=(
            Install("~/.local", _PREFIX, opens=False),
            *installs(inside("~/.local", "bin lib lib64 libexec include share/man")),
            Install("$XDG_BIN_HOME"),
            Install(env.get("XDG_DATA_HOME", ""), opens=False),
        ),
    )
    yield Tool(
        "pip",
        settings=(
            Settings("/etc/pip.conf /etc/xdg/pip/pip.conf", pip_conf),
            Settings("~/.pip/pip.conf $XDG_CONFIG_HOME/pip/pip.conf", pip_conf, "PIP_CONFIG_FILE"),
        ),
        # pip warns if it may not write the folder above a cache that is missing.
        caches=(Cache("PIP_CACHE_DIR", "$XDG_CACHE_HOME/pip", "pip"),),
        installs=(Install("$PYTHONUSERBASE", _PREFIX),),
    )
    yield Tool(
        "pipx", installs=installs("$PIPX_HOME $PIPX_BIN_DIR $XDG_DATA_HOME/pipx ~/.local/pipx")
    )
    uv = Tool("uv", folder="$XDG_DATA_HOME/uv")
    has_pythons = os.path.isdir(uv.in_use("$UV_PYTHON_INSTALL_DIR") or uv.in_use("python"))
    yield Tool(
        "uv",
        "credentials",
        uv.folder,
        shown="$UV_PYTHON_INSTALL_DIR",
        settings=(
            Settings("/etc/uv/uv.toml", uv_toml),
            Settings("$XDG_CONFIG_HOME/uv/uv.toml", uv_toml, "UV_CONFIG_FILE"),
            Settings("$XDG_CONFIG_HOME/uv/.python-version", str),
        ),
        caches=(
            _cached("UV_CACHE_DIR", "uv"),
            # These two hold programs. They are redirected unless an overlay for installs has them.
            Cache("UV_TOOL_DIR", "tools", "uv-tools", overlaid=False),
            *([] if has_pythons else [Cache("UV_PYTHON_INSTALL_DIR", "python", "uv-pythons")]),
        ),
        installs=installs("$UV_TOOL_BIN_DIR tools python"),
    )
    yield Tool(
        "Poetry",
        "auth.toml",
        "$XDG_CONFIG_HOME/pypoetry",
        shown="$POETRY_HOME/bin $POETRY_HOME/venv $XDG_DATA_HOME/pypoetry",
        settings=(Settings("config.toml", toml, is_needed=True), Settings("auth.toml", nothing)),
        caches=(_cached("POETRY_CACHE_DIR", "pypoetry"),),
    )
    yield Tool(
        "conda",
        "~/.mamba/auth ~/.continuum/anaconda-client $XDG_CONFIG_HOME/binstar",
        CONDA_ROOTS,
        shown=". ~/.conda/envs ~/.conda/pkgs ~/.mamba/pkgs $CONDA_ENVS_PATH $CONDA_ENVS_DIRS",
        settings=(
            Settings(".condarc .mambarc envs/*/.condarc /etc/conda/.condarc", lines),
            Settings("~/.condarc ~/.mambarc ~/.conda/.condarc", lines, "CONDARC"),
            Settings("$XDG_CONFIG_HOME/conda/.condarc $XDG_CONFIG_HOME/conda/condarc", lines),
            # This is where `conda env config vars set` keeps its values.
            Settings("conda-meta/state envs/*/conda-meta/state", json_text),
            Settings("~/.conda/envs/*/conda-meta/state", json_text),
        ),
        installs=(
            Install(env.get("CONDA_EXE", "").rpartition("/bin/")[0], opens=False),
            Install("$MAMBA_ROOT_PREFIX", opens=False),
            Install("~/.conda", holds="envs pkgs environments.txt .condarc"),
        ),
    )
    yield Tool(
        "pixi",
        "~/.rattler/credentials.json",
        "$PIXI_HOME ~/.pixi",
        shown="bin envs manifests",
        settings=(Settings("config.toml $XDG_CONFIG_HOME/pixi/config.toml", toml),),
        caches=(_cached("PIXI_CACHE_DIR", "rattler/cache"),),
    )
    yield Tool("pre-commit", caches=(_cached("PRE_COMMIT_HOME", "pre-commit"),))
    npm_installs = _npm_installs()
    npm_cache = Cache("npm_config_cache", "~/.npm", "npm", holds=_NPM_HOLDS)
    yield Tool(
        "npm",
        "~/.npmrc",
        settings=(
            Settings("/etc/npmrc /usr/etc/npmrc /usr/local/etc/npmrc", lines),
            Settings("", lines, "npm_config_globalconfig", takes_logins=True),
            *(
                Settings(f"{each.place}/etc/npmrc", lines, takes_logins=True)
                for each in npm_installs[:1]
            ),
            Settings("~/.npmrc", lines, "npm_config_userconfig", takes_logins=True),
        ),
        caches=(
            Cache("NPM_CONFIG_CACHE", holds=_NPM_HOLDS) if "NPM_CONFIG_CACHE" in env else npm_cache,
            _cached("COREPACK_HOME", "node/corepack"),
            _cached("npm_config_devdir", "node-gyp"),
        ),
        installs=npm_installs,
    )
    yield Tool(
        "pnpm",
        "auth.ini",
        "$XDG_CONFIG_HOME/pnpm",
        settings=(Settings("rc config.yaml", lines),),
        caches=(
            Cache(
                *("PNPM_HOME", "$XDG_DATA_HOME/pnpm", "pnpm-home"),
                kept=r"(?!store$|\.tools$).+",
                recorded=True,
            ),
        ),
    )
    yield Tool(
        "Yarn",
        folder="$XDG_DATA_HOME/yarn" if "XDG_DATA_HOME" in env else "~/.yarn",
        shown="$XDG_CONFIG_HOME/yarn/global",
        settings=(
            Settings("~/.yarnrc", lines),
            Settings("~/.yarnrc.yml", lines, takes_logins=True),
        ),
        caches=(
            Cache("YARN_GLOBAL_FOLDER", "berry", "yarn-berry"),
            _cached("YARN_CACHE_FOLDER", "yarn"),
        ),
        installs=(Install("~/.yarn", needed_by="yarn"),),
    )
    yield Tool(
        "Bun",
        folder="$BUN_INSTALL ~/.bun",
        shown="bin install/global",
        settings=(Settings("~/.bunfig.toml $XDG_CONFIG_HOME/.bunfig.toml", toml),),
        caches=(_if_there("BUN_INSTALL_CACHE_DIR", "~/.bun/install/cache"),),
        installs=installs("bin install/global"),
    )
    yield Tool(
        "Deno",
        folder="$DENO_INSTALL $DENO_INSTALL_ROOT ~/.deno",
        shown="bin",
        caches=(_cached("DENO_DIR", "deno", holds="deps dl gen npm registries remote"),),
    )
    yield Tool(
        "Cargo",
        "credentials credentials.toml",
        "$CARGO_HOME ~/.cargo",
        settings=(Settings("config.toml config", toml, takes_logins=True),),
        caches=(
            Cache(
                *("CARGO_HOME", "~/.cargo", "cargo", _CARGO_KEPT, _CARGO_KEPT.replace(" ", "|")),
                holds=_CARGO_HOLDS,
            ),
        ),
        installs=(Install("bin"),),
    )
    yield Tool(
        "Go",
        folder="$GOPATH ~/go",
        shown="~/sdk/go1* ~/sdk/gotip ~/.goenv ~/.gvm/gos",
        settings=(Settings("$XDG_CONFIG_HOME/go/env", lines, "GOENV"),),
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
        holds=_GRADLE_HOLDS,
    )
    yield Tool(
        "Gradle",
        "gradle.properties",
        "$GRADLE_USER_HOME ~/.gradle",
        settings=(Settings("gradle.properties", properties, takes_logins=True),),
        caches=(gradle,),
    )
    repository = Cache(
        *("MAVEN_USER_HOME", "~/.m2", "maven"),
        kept=r".+\.xml",
        overlaid=one_home,
        fixed=True,
        also=_mavens_second_cache,
        holds="jdks repository toolchains.xml wrapper",
    )
    yield Tool(
        "Maven",
        "settings.xml settings-security.xml",
        "~/.m2",
        settings=(
            Settings("settings.xml", xml, takes_logins=True),
            Settings("/etc/maven/settings.xml $MAVEN_HOME/conf/settings.xml", maven),
            Settings("~/.mavenrc", shell),
        ),
        caches=(repository,),
    )
    yield Tool(
        "Coursier",
        "$XDG_CONFIG_HOME/coursier/credentials.properties",
        shown="$XDG_DATA_HOME/coursier/bin $XDG_CACHE_HOME/coursier/arc",
        caches=(_cached("COURSIER_CACHE", "coursier/v1"),),
    )
    yield Tool(
        "NuGet",
        "NuGet.Config",
        "~/.nuget/NuGet",
        settings=(Settings("NuGet.Config", xml),),
        caches=(_if_there("NUGET_PACKAGES", "~/.nuget/packages"),),
    )
    yield Tool(
        "Dart",
        "$XDG_CONFIG_HOME/dart/pub-*.json ~/.pub-cache/credentials.json",
        caches=(_if_there("PUB_CACHE", "~/.pub-cache", holds=_PUB_HOLDS),),
    )
    older = _if_there("CCACHE_DIR", "~/.ccache", "ccache")  # ccache prefers this, if it exists.
    yield Tool(
        "ccache",
        folder="$CCACHE_DIR ~/.ccache",
        settings=(
            Settings("ccache.conf $XDG_CONFIG_HOME/ccache/ccache.conf", lines, "CCACHE_CONFIGPATH"),
        ),
        caches=(older if older.usual else _cached("CCACHE_DIR", "ccache"),),
    )
    yield Tool("sccache", caches=(_cached("SCCACHE_DIR", "sccache"),))
    yield Tool("Playwright", caches=(_cached("PLAYWRIGHT_BROWSERS_PATH", "ms-playwright"),))
    yield Tool("Puppeteer", caches=(_cached("PUPPETEER_CACHE_DIR", "puppeteer"),))
    yield Tool("Cypress", caches=(_cached("CYPRESS_CACHE_FOLDER", "Cypress"),))
    yield Tool("PyTorch", caches=(_cached("TORCH_HOME", "torch"),))
    hub = os.environ.get("HF_HOME")
    yield Tool(
        "Hugging Face",
        "token stored_tokens $HF_TOKEN_PATH",
        "$HF_HOME $XDG_CACHE_HOME/huggingface ~/.huggingface",
        settings=(Settings("token", nothing),),  # Its library gives up on one that it cannot read.
        caches=tuple(
            _if_there(variable, f"{hub}/{name}")
            if hub
            else _cached(variable, f"huggingface/{name}")
            for variable, name in (("HF_HUB_CACHE", "hub"), ("HF_DATASETS_CACHE", "datasets"))
        ),
    )


def tools() -> list[Tool]:
    return [*package_tools(), *CATALOGUE]


def remade_folders() -> list[str]:
    """The real paths of the folders that a tool can start afresh."""
    places = (tool.in_use(place) for tool in CATALOGUE for place in tool.remade.split())
    return [os.path.realpath(path) for path in places if path]


@cache
def has_its_settings(program: str) -> bool:
    """Whether a record gives a program its settings, so that they are no reason for it to fail."""
    described = (tool.name.lower() for tool in tools() if tool.settings)
    return program in ("bash", "zsh", *described)


def login_of(program: str) -> str | None:
    """The real path at which a program is known to look for its login."""
    for tool in CATALOGUE:
        if program in tool.programs.split():
            return os.path.realpath(tool.in_use(tool.credentials.split()[0]))
    return None
