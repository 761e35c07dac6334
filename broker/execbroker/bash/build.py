"""Building the patched shell."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import tempfile
from pathlib import Path

from ..base.locks import locked_folder
from ..errors import BrokerError
from . import PATCH_NAME, checkout, is_patched, source
from .commands import need, run

# The prefix only says where translations are; nothing is installed.
_CONFIGURE = ("--without-bash-malloc", "--prefix=/usr")
# Bash 5.2 is not valid C23, which is GCC 15's default. Its own termcap, used where the system has
# none, calls functions that it does not declare, which is an error from GCC 14 and clang 16.
# These go in CC, since the programs that bash builds for its own build ignore CFLAGS.
_OLD_C = "-std=gnu17 -Wno-error=implicit-function-declaration"
_SUITE_PROGRAMS = ("recho", "zecho", "printenv", "xcase")


def patch_file() -> Path:
    """The patch: in a checkout its own, else the wheel's copy."""
    root = checkout()
    return (root / "patches" if root else Path(__file__).parent) / PATCH_NAME


def build_bash(output: Path, origin: Path | None = None) -> None:
    """Make `output` a patched bash, unless it is one from this patch and this source already.

    `origin` is a source folder or tarball. Without one, the source is downloaded.
    """
    try:
        output = output.parent.resolve() / output.name
        origin = origin.resolve() if origin else None
        if os.path.lexists(output) and not output.is_file():
            raise BrokerError(f"{output} is not a file")
        if origin and output.is_relative_to(origin):
            raise BrokerError(f"{output} is part of the source, which is never changed")
        key = _key(origin)
        output.parent.mkdir(parents=True, exist_ok=True)
        with locked_folder(output.parent):  # A second builder waits, and then finds the work done.
            _update(output, origin, key)
    except OSError as error:
        raise BrokerError(f"cannot build bash: {error}") from None


def _key(origin: Path | None) -> str:
    inputs = (
        patch_file().read_bytes(),
        source.fingerprint(origin) if origin else source.PINNED_COMMIT,
        _CONFIGURE,
        os.uname().machine,
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def _stamp(key: str, output: Path) -> bytes:
    return f"{key} {hashlib.sha256(output.read_bytes()).hexdigest()}\n".encode()


def _update(output: Path, origin: Path | None, key: str) -> None:
    stamp = output.with_name(f".{output.name}.stamp")
    # Only a checkout has the tests that need the tree and the unpatched shell.
    root = checkout()
    in_checkout = root is not None and output.parent == (root / "build").resolve()
    kept = output.with_name(f"{output.name}-source") if in_checkout else None
    if (
        output.exists()
        and os.access(output, os.X_OK)
        and stamp.exists()
        and stamp.read_bytes() == _stamp(key, output)
        and (kept is None or kept.exists())
    ):
        return

    need(*shlex.split(_compiler())[:1], "make", "patch")
    # The staging folder is beside the output, so that the last step is a rename. The build itself
    # is elsewhere, because bash's makefiles fail on a path that has a space in it.
    with (
        tempfile.TemporaryDirectory(prefix=".build-bash-", dir=output.parent) as staging,
        tempfile.TemporaryDirectory(prefix="execbroker-bash-") as work,
    ):
        tree = _build(origin, Path(work), for_suite=in_checkout)
        staged = shutil.copy(tree / "bash", staging)
        if kept:
            skipped = shutil.ignore_patterns("*.o", "*.a", ".git", ".pc")
            shutil.copytree(tree, Path(staging, "tree"), ignore=skipped)
            if kept.exists():
                kept.rename(Path(staging, "old"))
            Path(staging, "tree").rename(kept)
        os.replace(staged, output)
    stamp.write_bytes(_stamp(key, output))


def _patch(tree: Path, *options: str) -> None:
    run("patch", "-p1", "--force", "--fuzz=0", *options, "-i", patch_file(), cwd=tree)


def _patchable(tree: Path) -> Path:
    try:
        _patch(tree, "--dry-run")
    except BrokerError as error:
        raise BrokerError(f"the patch needs an unpatched bash 5.2 or 5.3: {error}") from None
    return tree


def _build(origin: Path | None, work: Path, *, for_suite: bool) -> Path:
    """The tree of the first source that can be fetched and compiled."""
    if origin:
        return _compile(_patchable(source.from_path(origin, work)), for_suite=for_suite)
    failures = []
    ways = {"the source package": source.from_distribution, "the pinned commit": source.from_git}
    for name, fetch in ways.items():
        try:
            tree = _patchable(fetch(Path(tempfile.mkdtemp(dir=work))))
            return _compile(tree, for_suite=for_suite)
        except BrokerError as error:
            failures.append(f"\n{name}: {error}")
    raise BrokerError(
        "cannot build bash from any source; name a folder or tarball with --source or BASH_SRC"
        + "".join(failures)
    )


def _compiler() -> str:
    return os.environ.get("CC") or "cc"


def _compile(tree: Path, *, for_suite: bool) -> Path:
    # A git checkout's file times are arbitrary, so make might try to run autoconf and bison.
    for name in ("configure", "y.tab.c", "y.tab.h"):
        if (tree / name).exists():
            (tree / name).touch()
    settings = [f"CC={_compiler()} {_OLD_C}", f"CFLAGS={os.environ.get('CFLAGS', '-O2')}"]
    run("sh", "./configure", *_CONFIGURE, *settings, cwd=tree)
    make = ["make", f"-j{os.cpu_count() or 1}"]
    if for_suite:
        run(*make, "bash", cwd=tree)
        run(*make, *_SUITE_PROGRAMS, cwd=tree)
        for name in _SUITE_PROGRAMS:
            shutil.copy(tree / name, tree / "tests")
        (tree / "unpatched").mkdir()
        (tree / "bash").rename(tree / "unpatched" / "bash")
        # Both shells must report the same build number.
        make += ["--old-file=.build", "--old-file=version.h"]
    _patch(tree)
    run(*make, "bash", cwd=tree)
    if not is_patched(tree / "bash"):
        raise BrokerError("the shell that was built lacks the gate")
    return tree
