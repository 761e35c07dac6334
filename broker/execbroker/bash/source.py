"""Getting a private, writable copy of bash's source."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from ..errors import BrokerError
from .commands import need, run

PINNED_COMMIT = "a8a1c2fac029404d3f42cd39f5a20f24b6e4fe4b"  # 5.3.3
# The commit's hash verifies its content, so a mirror does not have to be trusted.
REPOSITORIES = ("https://git.savannah.gnu.org/git/bash.git", "https://github.com/bminor/bash")

# What an earlier build in the user's folder left behind must not get into this one.
_LEFTOVERS = shutil.ignore_patterns(
    ".git", "*.o", "*.a", ".build", "bash", "config.cache", "config.status"
)


def _is_bash(folder: Path) -> bool:
    return all((folder / name).is_file() for name in ("configure", "execute_cmd.c", "shell.c"))


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        skipped = _LEFTOVERS(parent, folders + files)
        folders[:] = sorted(set(folders) - skipped)
        yield from (Path(parent, name) for name in sorted(set(files) - skipped))


def fingerprint(source: Path) -> str:
    """A digest that changes when the content of a source folder or tarball does."""
    if source.is_file():
        return hashlib.sha256(source.read_bytes()).hexdigest()
    if not _is_bash(source):
        fault = "is not bash's source" if source.exists() else "does not exist"
        raise BrokerError(f"{source} {fault}")
    digest = hashlib.sha256()
    for path in filter(Path.is_file, _files(source)):
        digest.update(os.fsencode(path.relative_to(source)) + b"\0")
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _tree_in(folder: Path, origin: object) -> Path:
    for candidate in (folder, *sorted(folder.iterdir())):
        if _is_bash(candidate):
            return candidate
    raise BrokerError(f"{origin} is not bash's source")


def from_path(source: Path, work: Path) -> Path:
    """Copy a folder, or unpack a tarball, into the empty folder `work`."""
    if source.is_file():
        need("tar")
        run("tar", "--no-same-owner", "-xf", source, cwd=work)
        return _tree_in(work, source)
    # Links are followed, since a write through one would change the original.
    for path in filter(Path.is_file, _files(source)):
        copy = work / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy)
        copy.chmod(copy.stat().st_mode | stat.S_IWUSR)
    return work


def _as_source_list(text: str) -> str:
    """An apt list, in either format, with its binary entries turned into source entries."""
    text = re.sub(r"(?mi)^Types:.*$", "Types: deb-src", text)
    return re.sub(r"(?m)^[ \t]*deb(?=[ \t])", "deb-src", text)


def from_distribution(work: Path) -> Path:
    """Fetch the source package with an apt state of our own, which needs no privilege."""
    if not shutil.which("apt-get"):
        raise BrokerError("this system has no apt")
    need("dpkg-source")
    for name in ("parts", "lists/partial", "cache", "source"):
        (work / name).mkdir(parents=True)
    (work / "status").touch()

    query = ("list", "Dir::Etc::sourcelist/f", "parts", "Dir::Etc::sourceparts/d")
    answer = shlex.split(run("apt-config", "shell", *query, cwd=work))
    paths = {name: Path(value) for name, _, value in (word.partition("=") for word in answer)}
    for number, path in enumerate([paths["list"], *sorted(paths["parts"].glob("*"))]):
        if path.suffix in (".list", ".sources") and path.is_file() and os.access(path, os.R_OK):
            copy = work / "parts" / f"{number}{path.suffix}"
            # A list may hold a password.
            copy.touch(0o600)
            copy.write_bytes(os.fsencode(_as_source_list(os.fsdecode(path.read_bytes()))))

    # The system's update hooks would refresh the system's own caches.
    hooks = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success", "Post-Invoke-Stats")
    (work / "apt.conf").write_text(
        "".join(f"#clear APT::Update::{hook};\n" for hook in hooks)
        + f"""
        Dir::Etc::sourcelist "/dev/null";
        Dir::Etc::sourceparts "{work}/parts";
        Dir::State::lists "{work}/lists";
        Dir::State::status "{work}/status";
        Dir::Cache "{work}/cache";
        Dir::Cache::pkgcache "";
        Dir::Cache::srcpkgcache "";
        APT::Default-Release "";
        """
    )
    apt = ("apt-get", "-qq", "-c", work / "apt.conf")
    update_failure = ""
    try:
        run(*apt, "update", cwd=work)
    except BrokerError as error:
        # A third party's repository often has no sources, which matters only if bash is missing.
        update_failure = f"\n{error}"
    try:
        run(*apt, "source", "--only-source", "bash", cwd=work / "source")
    except BrokerError as error:
        raise BrokerError(f"{error}{update_failure}") from None
    return _tree_in(work / "source", "the source package")


def from_git(work: Path) -> Path:
    """Fetch the pinned commit."""
    need("git")
    run("git", "init", "--quiet", cwd=work)
    give_up = ("-c", "http.lowSpeedLimit=1000", "-c", "http.lowSpeedTime=60")
    failures = []
    for url in REPOSITORIES:
        try:
            run("git", *give_up, "fetch", "--quiet", "--depth=1", url, PINNED_COMMIT, cwd=work)
        except BrokerError as error:
            failures.append(str(error))
        else:
            run("git", "-c", "core.autocrlf=false", "checkout", "--quiet", PINNED_COMMIT, cwd=work)
            return _tree_in(work, url)
    raise BrokerError("\n".join(failures))
