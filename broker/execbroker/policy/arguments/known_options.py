"""What execbroker knows about the options of common tools. This module holds only data.

A global option that is missing from `flags` and `valued` stops an escalation, so those two lists
may be incomplete. An option whose value is optional belongs in neither. An option that is missing
from the other lists goes unnoticed after the subcommand.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

from . import aliases
from .aliases import Aliases

Syntax = Literal["getopt", "getopt-abbreviated", "pflag", "nopt"]
"""The family of a tool's option parser. spellings.py says what each one accepts."""


class Tool(NamedTuple):
    flags: frozenset[str] = frozenset()
    """Global options that take no value."""
    valued: frozenset[str] = frozenset()
    """Global options that take a value, as the next argument or after `=`."""
    chdir: frozenset[str] = frozenset()
    """The options in `valued` that name the folder to work in."""
    changing: frozenset[str] = frozenset()
    """Options that change what runs when they stand before the subcommand."""
    anywhere: frozenset[str] = frozenset()
    """Options that change what runs, or who receives credentials, wherever they stand."""
    writes: frozenset[str] = frozenset()
    """Options whose value is a path that the tool writes to."""
    installs: frozenset[str] = frozenset()
    """Options that make the tool write outside the project, without naming a path."""
    others: frozenset[str] = frozenset()
    """Further options that take a value. Knowing them keeps a value from being misread."""
    whole: frozenset[str] = frozenset()
    """Harmless options that would otherwise be read as abbreviations of listed ones."""
    syntax: Syntax = "getopt"
    cache: str = ""
    """The folder of downloads that the tool trusts when the user later runs it."""
    subcommands: Mapping[str, Tool] = MappingProxyType({})
    """Options that have their meaning under one subcommand only."""
    names: Aliases | None = None
    """The other names of its subcommands."""


def _tool(
    *,
    syntax: Syntax = "getopt",
    cache: str = "",
    subcommands: Mapping[str, Tool] | None = None,
    names: Aliases | None = None,
    **lists: str,
) -> Tool:
    lists["valued"] = f"{lists.get('valued', '')} {lists.get('chdir', '')}"
    sets = {name: frozenset(words.split()) for name, words in lists.items()}
    return Tool(syntax=syntax, cache=cache, subcommands=subcommands or {}, names=names, **sets)


_TERRAFORM = _tool(flags="-help -version", chdir="-chdir")

TOOLS = {
    "git": _tool(
        names=aliases.GIT,
        flags="""-v --version -h --help -P --no-pager -p --paginate --bare --no-replace-objects
            --no-lazy-fetch --no-optional-locks --no-advice --literal-pathspecs --glob-pathspecs
            --noglob-pathspecs --icase-pathspecs --html-path --man-path --info-path""",
        valued="-c --config-env --git-dir --work-tree --namespace --attr-source --super-prefix",
        chdir="-C",
        # --git-dir and --bare take the config, and so the commands in it, from any folder.
        changing="""-c --config-env --exec-path --git-dir --work-tree --bare -p --paginate
            --super-prefix""",
        anywhere="--upload-pack --receive-pack --exec",
        writes="--output --output-directory --separate-git-dir",
        syntax="getopt-abbreviated",
        subcommands={
            "clone": _tool(
                # A template brings its own config and hooks.
                anywhere="-u -c --config --template",
                others="""-o --origin -b --branch -j --jobs --depth --reference --filter
                    --reference-if-able --shallow-since --shallow-exclude --server-option
                    --bundle-uri --ref-format --revision""",
            ),
            "rebase": _tool(anywhere="-x", others="-s -X -C"),
            "archive": _tool(writes="-o"),
            "format-patch": _tool(writes="-o"),
        },
    ),
    "npm": _tool(
        names=aliases.NPM,
        flags="""-v --version -h --help -g --global -s --silent -q --quiet -d --verbose --json
            -y --yes --offline --prefer-offline --no-audit --no-fund --ignore-scripts
            --workspaces --dry-run""",
        valued="--loglevel --registry --cache -w --workspace --omit --include",
        chdir="-C --prefix",
        anywhere="""--script-shell --shell --node-options --git --editor --browser --userconfig
            --globalconfig --init-module --init.module --node-gyp --viewer""",
        writes="-C --prefix --cache --logs-dir --pack-destination",
        installs="-g --global -L --location",
        whole="--ca --local --package",
        syntax="nopt",
        cache="~/.npm",
    ),
    "docker": _tool(
        names=aliases.DOCKER,
        flags="-v --version --help -D --debug --tls --tlsverify",
        valued="--config -c --context -H --host -l --log-level --tlscacert --tlscert --tlskey",
        # The config names plugins and credential helpers, and an ssh:// host starts ssh.
        changing="--config -c --context -H --host",
    ),
    "kubectl": _tool(
        flags="""-h --help --insecure-skip-tls-verify --match-server-version
            --disable-compression --warnings-as-errors""",
        valued="""-n --namespace --context --cluster --user --kubeconfig --kuberc -s --server
            --as --as-group --as-uid --token --request-timeout -v --v --cache-dir
            --certificate-authority --client-certificate --client-key --tls-server-name""",
        # --cluster and --user pair one cluster's credentials with another cluster's server.
        anywhere="""--kubeconfig --kuberc -s --server --cluster --user --certificate-authority
            --insecure-skip-tls-verify --tls-server-name""",
        writes="--cache-dir --profile-output --output-directory --log-dir --log-file",
        # -f and -p are left out, because they take no value under `kubectl logs`.
        others="-o -l -L -c -k",
        syntax="pflag",
    ),
    "cargo": _tool(
        names=aliases.CARGO,
        flags="""-V --version -h --help --list -v -vv --verbose -q --quiet --locked --offline
            --frozen""",
        valued="--color --explain --config -Z",
        chdir="-C",
        anywhere="--config -Z",
        # Cargo.lock is written beside the manifest.
        writes="--manifest-path --lockfile-path --target-dir --artifact-dir --out-dir --root",
        others="-p -F -j",
        cache="~/.cargo",
        subcommands={"vendor": _tool(others="-s --sync")},
    ),
    "gh": _tool(
        names=aliases.GH,
        flags="--help --version",
        valued="-R --repo",
        syntax="pflag",
        subcommands=dict.fromkeys(
            ("release", "run"), _tool(writes="-D --dir -O --output", others="-A")
        ),
    ),
    "pip": _tool(
        flags="""-h --help -V --version -v -vv -vvv --verbose -q -qq --quiet --debug --isolated
            --require-virtualenv --no-input --no-cache-dir --disable-pip-version-check --no-color
            --no-python-version-warning""",
        valued="""--log --proxy --retries --timeout --exists-action --trusted-host --cert
            --client-cert --cache-dir --use-feature --use-deprecated""",
        anywhere="--python --keyring-provider",
        writes="""-t --target --prefix --root --src --source --source-dir --source-directory
            -d --dest --destination-dir --destination-directory -w --wheel-dir --report
            --log --log-file --local-log --cache-dir""",
        installs="--user",
        others="-r -c -e -i -f -C",
        whole="--pre --local",
        syntax="getopt-abbreviated",
    ),
    "uv": _tool(
        names=aliases.UV,
        flags="""-h --help -V --version -q --quiet -v -vv --verbose -n --no-cache --offline
            --native-tls --no-progress --no-config --no-python-downloads --managed-python
            --no-managed-python""",
        valued="--color --cache-dir --config-file --project --allow-insecure-host",
        chdir="--directory",
        anywhere="--config-file",
        writes="""--project --cache-dir -t --target --prefix -o --output-file --out-dir
            --install-dir -p --python --script""",
        installs="--system",
        others="-r -c -e -i -f -b -C -P",
    ),
    "terraform": _TERRAFORM,
    "tofu": _TERRAFORM,
    # Nothing is known of these tools' options, so none of those stops an escalation.
    "pnpm": _tool(names=aliases.PNPM),
    "yarn": _tool(names=aliases.YARN),
    "yarnpkg": _tool(names=aliases.YARN),
    "gem": _tool(names=aliases.GEM),
}
