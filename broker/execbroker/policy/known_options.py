"""The options that common tools take before their subcommand. Data only.

An option that is missing here fails closed, so the table need not be complete, only right. One
whose value is optional belongs in no list.
"""

from __future__ import annotations

from typing import NamedTuple


class Tool(NamedTuple):
    flags: frozenset[str] = frozenset()
    """Take no value."""
    valued: frozenset[str] = frozenset()
    """Take one, as the next argument or after `=`."""
    chdir: frozenset[str] = frozenset()
    """Those of `valued` that name the folder to work in."""
    changing: frozenset[str] = frozenset()
    """Change what runs, when before the subcommand."""
    anywhere: frozenset[str] = frozenset()
    """Change what runs, wherever they stand."""
    abbreviates: bool = False
    """Whether a long option may be cut short."""


def _tool(
    *,
    flags: str,
    valued: str = "",
    chdir: str = "",
    changing: str = "",
    anywhere: str = "",
    abbreviates: bool = False,
) -> Tool:
    lists = (flags, f"{valued} {chdir}", chdir, changing, anywhere)
    a, b, c, d, e = (frozenset(words.split()) for words in lists)
    return Tool(a, b, c, d, e, abbreviates)


_PIP = _tool(
    flags="""-h --help -V --version -v -vv -vvv --verbose -q -qq --quiet --debug --isolated
        --require-virtualenv --no-input --no-cache-dir --disable-pip-version-check --no-color
        --no-python-version-warning""",
    valued="""--log --proxy --retries --timeout --exists-action --trusted-host --cert
        --client-cert --cache-dir --use-feature --use-deprecated""",
    anywhere="--python --keyring-provider",
    abbreviates=True,
)
_TERRAFORM = _tool(flags="-help -version", chdir="-chdir")

TOOLS = {
    "git": _tool(
        flags="""-v --version -h --help -P --no-pager -p --paginate --bare --no-replace-objects
            --no-lazy-fetch --no-optional-locks --no-advice --literal-pathspecs --glob-pathspecs
            --noglob-pathspecs --icase-pathspecs --html-path --man-path --info-path""",
        valued="-c --config-env --git-dir --work-tree --namespace --attr-source",
        chdir="-C",
        # --git-dir and --bare take the config, and so the commands in it, from any folder.
        changing="-c --config-env --exec-path --git-dir --work-tree --bare -p --paginate",
        anywhere="--upload-pack --receive-pack --exec",
        abbreviates=True,
    ),
    "npm": _tool(
        flags="""-v --version -h --help -g --global -s --silent -q --quiet -d --verbose --json
            -y --yes --offline --prefer-offline --no-audit --no-fund --ignore-scripts
            --workspaces --dry-run""",
        valued="--loglevel --registry --cache -w --workspace --omit --include",
        chdir="-C --prefix",
        anywhere="""--script-shell --shell --node-options --git --editor --browser --userconfig
            --globalconfig --init-module --init.module --node-gyp --viewer""",
        abbreviates=True,
    ),
    "docker": _tool(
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
        anywhere="--kubeconfig --kuberc",
    ),
    "cargo": _tool(
        flags="""-V --version -h --help --list -v -vv --verbose -q --quiet --locked --offline
            --frozen""",
        valued="--color --explain --config -Z",
        chdir="-C",
        anywhere="--config -Z",
    ),
    "gh": _tool(flags="--help --version", valued="-R --repo"),
    "pip": _PIP,
    "uv": _tool(
        flags="""-h --help -V --version -q --quiet -v -vv --verbose -n --no-cache --offline
            --native-tls --no-progress --no-config --no-python-downloads --managed-python
            --no-managed-python""",
        valued="--color --cache-dir --config-file --project --allow-insecure-host",
        chdir="--directory",
        anywhere="--config-file",
    ),
    "terraform": _TERRAFORM,
    "tofu": _TERRAFORM,
}
