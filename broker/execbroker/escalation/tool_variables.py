"""Which variables are a tool's own, so that it could succeed at something else without them.

A variable is the tool's own if it is named after the tool or in an option, or belongs to a
family that the tool is known to read. A script may read any, so there every variable counts that is
not known to be harmless.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping

from ..base.programs import is_interpreter
from ..model import ExecRequest

# Build tools, test runners and agents set these for whatever they start. The others would load
# code, or choose a toolchain that has already been used to find the program. Without its
# certificates, a tool can only fail.
_HARMLESS = r"""(?x)
    PATH|VIRTUAL_ENV|(CONDA|NVM|MISE|ASDF|DIRENV|COREPACK)_\w+|__\w+|JAVA_HOME|NODE_(PATH|OPTIONS)
    |PYTHON(?!_)\w+|LD_\w+|BASH_ENV|BASH_FUNC_.*|SHELL(OPTS)?|IFS|USER|LOGNAME|HOSTNAME
    |TMP|TEMP|TMPDIR|XDG_(CACHE_HOME|RUNTIME_DIR)|LANG(UAGE)?|LC_\w+|(COLOR)?TERM\w*|CI
    |EXECBROKER_\w+|(GIT_)?EDITOR|VISUAL|UV|UV_RUN_RECURSION_DEPTH
    |CLAUDECODE|(CLAUDE|CODEX|GEMINI_CLI|OPENCODE|CURSOR|HERMES|OTEL)(_\w+)?|(AI_)?AGENT
    |PNPM_(SCRIPT_SRC_DIR|PACKAGE_NAME|HOME)|PROJECT_CWD|BERRY_BIN_FOLDER|YARN_WRAP_OUTPUT
    |npm_config_(loglevel|argv|yes|call|package|frozen_lockfile|verify_deps_before_run|fund|audit)
    |GIT_(ASKPASS|OPTIONAL_LOCKS|TRACE\w*|PROTOCOL(_FROM_USER)?|MERGE_AUTOEDIT|FLUSH)
    |SSH_ASKPASS\w*|COMPOSE_(DOCKER_CLI_BUILD|PROGRESS|ANSI|MENU)|BUILDKIT_(PROGRESS|COLORS)
    |DOCKER_(BUILDKIT|CLI_HINTS|SCAN_SUGGEST)|TF_(IN_AUTOMATION|LOG)
    |NoDefaultCurrentDirectoryInExePath|BUN_INTERNAL_\w+|_CE_(M|CONDA)|POETRY_ACTIVE|PRE_COMMIT
    |GITHEAD_[0-9a-f]+|GIT_CHERRY_PICK_HELP
    |\w+_CA_(BUNDLE|CERTS_FILE)|XDG_\w+_DIRS|(MAN|INFO)PATH|LESS\w+|DEBUGINFOD_URLS"""
# go and npm give git such a command, so that ssh asks nothing.
_QUIET_SSH = r"ssh( -o ?(BatchMode=yes|ControlMaster=no|StrictHostKeyChecking=accept-new))*"
# Gemini CLI sets these for every command, so that git asks nothing and starts no helper.
_OF_GEMINI = r"""(?x)
    GIT_CONFIG_(GLOBAL|SYSTEM)=/dev/null|GIT_CONFIG_NOSYSTEM=1|GIT_CONFIG_COUNT=[1-9]\d*
    |(DISPLAY|DBUS_SESSION_BUS_ADDRESS)=|core\.pager=cat
    |(credential\.helper|core\.(fsmonitor|hooksPath|sshCommand|editor)|sequence\.editor)=
    |diff\.external="""
_OF_EVERY_TOOL = r"(?i:(\w+_)?DRY_?RUN)"
_SETTINGS_FOLDERS = ("HOME", "XDG_CONFIG_HOME")
_CLOUDS = r"(AWS|AZURE|ARM|CLOUDSDK|GOOGLE|GCLOUD|CLOUDFLARE|DIGITALOCEAN|VAULT)_\w+|KUBE\w+"
_POSTGRES = r"PG[A-Z_]+"
_SSH = "SSH_AUTH_SOCK"
_FAMILIES = {
    "aws": r"AWS_\w+",
    "az": r"AZURE_\w+",
    "gcloud gsutil bq": r"(CLOUDSDK|GOOGLE|GCLOUD|BOTO)_\w+",
    "kubectl oc helm": rf"HELM_\w+|{_CLOUDS}",
    "terraform tofu terragrunt": rf"(TF|TG)_\w+|{_CLOUDS}|{_POSTGRES}",
    "psql pg_dump pg_dumpall pg_restore createdb dropdb": _POSTGRES,
    "mysql mysqldump mariadb": r"(MYSQL|MARIADB)_\w+",
    "redis-cli": r"REDISCLI_\w+",
    "docker podman": r"(DOCKER|COMPOSE|BUILDX|BUILDKIT|CONTAINERS?)_\w+",
    "git": r"GIT_\w+",
    "gh": r"GH_\w+|GITHUB_(ENTERPRISE_)?TOKEN|GIT_(DIR|WORK_TREE)",
    "glab": r"(GITLAB|GL)_\w+|GIT_(DIR|WORK_TREE)",
    "gpg gpg2": "GNUPGHOME",
    "ssh scp sftp ssh-keygen ssh-add": _SSH,
    "npm pnpm yarn": r"(?i:(npm|pnpm)_config_\w+)|(NPM|YARN)_\w+|NODE_(ENV|AUTH_TOKEN)",
}
_FAMILY_OF = {tool: family for tools, family in _FAMILIES.items() for tool in tools.split()}
# An unknown program may act on any of these services.
_OF_UNKNOWN_TOOLS = rf"{_CLOUDS}|{_POSTGRES}|(DOCKER|TF|HELM|MYSQL|GH)_\w+"
_ADDRESS = r"\w+_(URL|URI|DSN)"
# git and npm export these to hooks and scripts.
_FOR_COMMITS = r"GIT_(AUTHOR_\w+|INDEX_FILE|SEQUENCE_EDITOR)"
_FOR_HOOKS = rf"npm_config_\w+|GIT_CONFIG_PARAMETERS|{_FOR_COMMITS}"
_MAKES_NO_COMMIT = r"git (push|fetch|ls-remote)( |$)"
# These run a project's scripts, or fill in a project's file from the environment.
_LIKE_A_SCRIPT = (
    r"(docker|podman)\b.*\b(compose|bake|stack|env-file)\b|(p?npm|yarn) (run|test|start)"
)


def own(
    tool: str, request: ExecRequest, changed: Mapping[str, str | None], deliberate: Collection[str]
) -> list[str]:
    """Those of the `changed` variables, each with its new value, that are the tool's own.

    The command itself changed the `deliberate` ones. It began with the rest, as from its agent.
    """
    family, arguments = _FAMILY_OF.get(tool), request.argv[1:]
    prefix = re.escape(re.split(r"[-.\d]", tool)[0] or tool)
    pattern = rf"{_OF_EVERY_TOOL}|(?i:{prefix}_\w+)|{family or ''}"
    is_script = request.interpreter or is_interpreter(os.path.basename(request.program))
    line = " ".join((tool, *arguments))
    reads_any = (is_script and not family) or re.match(_LIKE_A_SCRIPT, line)

    def is_own(name: str, value: str | None) -> bool:
        if name in _SETTINGS_FOLDERS:  # With none, a tool finds the account's, as ssh always does.
            return bool(value) and family != _SSH
        if re.fullmatch(_FOR_COMMITS, name) and re.match(_MAKES_NO_COMMIT, line):
            return False
        if re.fullmatch(pattern, name) or _is_argument(name, arguments):
            return True
        # What `env -i` clears is too much to guess about.
        is_chosen = value is not None or name in deliberate
        if is_chosen and not family and re.fullmatch(_OF_UNKNOWN_TOOLS, name):
            return True
        may_read = bool(reads_any or (not family and re.fullmatch(_ADDRESS, name)))
        return may_read and name in deliberate and not re.fullmatch(_FOR_HOOKS, name)

    return sorted(
        name
        for name, value in changed.items()
        if not (_is_harmless(name, value, request.cwd) or _is_geminis(name, changed))
        and is_own(name, value)
    )


def _is_geminis(name: str, changed: Mapping[str, str | None]) -> bool:
    setting = f"{name}={changed[name]}"
    if pair := re.fullmatch(r"GIT_CONFIG_(?:KEY|VALUE)_(\d+)", name):
        key, value = (changed.get(f"GIT_CONFIG_{part}_{pair[1]}") for part in ("KEY", "VALUE"))
        setting = f"{key}={value}"
    return "GEMINI_CLI" in changed and re.fullmatch(_OF_GEMINI, setting) is not None


def _is_harmless(name: str, value: str | None, cwd: str) -> bool:
    if name == "GIT_DIR":  # git sets this for its own children, and they would find it anyway.
        of_worktree = (value or "").endswith(f"/.git/worktrees/{os.path.basename(cwd)}")
        return of_worktree or value in (".git", f"{cwd}/.git")
    if name == "GIT_SSH_COMMAND":
        return re.fullmatch(_QUIET_SSH, value or "") is not None
    return re.fullmatch(_HARMLESS, name) is not None


def _is_argument(name: str, arguments: Collection[str]) -> bool:
    """As in `-e NAME`, `-eNAME`, `--build-arg=NAME` and `--secret id=x,env=NAME`."""
    line = "\0".join(("", *arguments, ""))
    pattern = rf"(?:\0-\w\0?|\0--[\w-]+[=\0]|\b(?:env|id)=){re.escape(name)}[,\0]"
    return name in line and re.search(pattern, line) is not None
