"""Which of its children a downloading command really needs. No I/O.

`children=["git", "git-*"]` is meant for git's own helpers. But the agent can write a project's
config, and config can name a command: an alias, an `ext::` URL, a proxy or a credential provider.
That command could be `git send-pack`, which pushes. The settings are too many to list, so this
module lists the commands that a download needs instead.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...model import ExecRequest
from ..arguments.argv import Arguments
from ..arguments.known_options import TOOLS
from ..called_as import basename


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_DOWNLOADS = {
    "git": _words("fetch pull clone ls-remote remote submodule"),
    "cargo": _words("fetch update add remove generate-lockfile vendor search info"),
    "npm": _words("""install i add ci update up uninstall remove rm dedupe view info show search
        outdated audit"""),
    "pip": _words("download index install wheel"),
    "uv": _words("sync lock add remove tree export pip"),
}
# These git commands move objects into a repository, and keep it tidy.
_TRANSFER = _words("""fetch fetch-pack http-fetch ls-remote upload-pack index-pack unpack-objects
    pack-objects rev-list rev-parse for-each-ref maintenance gc repack prune prune-packed pack-refs
    reflog rerere worktree commit-graph multi-pack-index update-server-info credential version
    fast-import""")
# These also write a working tree or config. Cargo makes its checkouts without git.
_CHECKOUT = _words("""clone init remote config checkout reset read-tree sparse-checkout merge
    merge-base merge-index merge-one-file merge-file merge-octopus merge-ours merge-recursive
    merge-resolve merge-subtree rebase am apply format-patch commit notes stash status clean add
    diff diff-index diff-files diff-tree update-index update-ref checkout-index write-tree
    unpack-file hash-object ls-files ls-tree cat-file show show-ref symbolic-ref log describe branch
    var submodule submodule--helper sh-i18n--envsubst""")
_LFS_DOWNLOADS = _words("""filter-process smudge clean fetch pull checkout version post-checkout
    post-merge post-commit""")
_HELPERS = ("remote-", "credential-")
_COMMAND_TRANSPORTS = ("remote-ext", "remote-fd")


def _names(request: ExecRequest) -> tuple[str, str]:
    return basename(request.path), basename(request.program)


def _downloader(request: ExecRequest) -> str | None:
    """The name of the tool, if `request` is one of its downloading commands."""
    for name in _names(request):
        name = name.rstrip("0123456789.")
        subcommands = _DOWNLOADS.get(name)
        if subcommands and Arguments(request.argv[1:], TOOLS[name]).could_start([subcommands]):
            return name
    return None


def _git_command(request: ExecRequest) -> Sequence[str] | None:
    """The subcommand and its arguments, or None if the program is no part of git."""
    names, words = _names(request), request.argv[1:]
    called = basename(request.argv[0]) if request.argv else ""
    if names[1] == "git" and called.startswith("git-"):  # git itself goes by argv[0]
        return (called.removeprefix("git-"), *words)
    if "git" in names:
        return words[Arguments(words, TOOLS["git"]).subcommand_position :]
    dashed = next((name for name in names if name.startswith("git-")), None)
    return (dashed.removeprefix("git-"), *words) if dashed else None


def _is_needed(command: Sequence[str], *, transfer_only: bool) -> bool:
    if not command:  # such as `git --version`
        return True
    name = command[0]
    if name.startswith(_HELPERS):
        return name not in _COMMAND_TRANSPORTS
    if transfer_only:
        return name in _TRANSFER and (name != "worktree" or "prune" in command[1:2])
    if name == "lfs":
        return not _LFS_DOWNLOADS.isdisjoint(command[1:2])
    return name in _TRANSFER or name in _CHECKOUT or list(command) == ["--exec-path"]


def not_part_of_download(request: ExecRequest, root: ExecRequest) -> str | None:
    """Why `request` may not share the access of `root`, although `children` covers its name."""
    if (tool := _downloader(root)) is None:
        return None
    if (command := _git_command(request)) is not None:
        # A helper's name may be an alias for any command, so its children may only move objects.
        above = _git_command(request.parent) if request.parent else None
        under_helper = bool(above and above[0].startswith(_HELPERS))
        if not _is_needed(command, transfer_only=tool == "cargo" or under_helper):
            return "a download does not need this git command"
    # rustup's proxy starts the real cargo with the same arguments, less any `+toolchain`.
    if tool == "cargo" and "cargo" in _names(request):
        same = [word for word in root.argv[1:] if not word.startswith("+")]
        if list(request.argv[1:]) != same:
            return "a download does not need another cargo command"
    return None
