"""Compile the native programs into broker/execbroker/bin/.

The Makefile and the wheel's build hook both call this, so it needs only the standard library.
It honours CC, CPPFLAGS, CFLAGS and LDFLAGS.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "broker" / "execbroker" / "bin"

CLIENT = "execbroker-bash"  # the one program that goes on PATH
PROGRAMS = {
    "execve-wrapper": ["csrc/wrapper/*.c", "csrc/standin/*.c", "csrc/common/*.c"],
    "execbroker-keeper": ["csrc/keeper/**/*.c", "csrc/common/*.c"],
    "execbroker-confine": ["csrc/confine/*.c", "csrc/keeper/base/reap.c"],
    "execbroker-reprotect": ["csrc/reprotect.c", "csrc/common/*.c"],
    "execbroker-overlays": ["csrc/overlays.c"],
    "execbroker-file": ["csrc/file.c"],
    CLIENT: ["csrc/client/*.c", "csrc/standin/*.c", "csrc/common/*.c"],
}

FLAGS = [
    *("-std=c11", "-O2", "-Wall", "-Wextra", "-Icsrc/common", "-D_GNU_SOURCE"),
    *("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"),
]

# The probe includes a kernel header, because a musl toolchain may lack only those.
PROBE = """
#include <errno.h>
#include <linux/seccomp.h>
#include <linux/types.h>
int main(void) { return errno; }
"""


class BuildError(Exception):
    """The programs cannot be built; the message says why."""


class Toolchain(NamedTuple):
    compiler: list[str]
    flags: list[str]

    @property
    def is_static(self) -> bool:
        return "-static" in self.flags

    def __str__(self) -> str:
        return f"{self.compiler[0]}, {'static' if self.is_static else 'dynamic'}"


def _setting(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""))


def _user_flags() -> list[str]:
    return [*_setting("CPPFLAGS"), *_setting("CFLAGS"), *_setting("LDFLAGS")]


def _compilers() -> list[list[str]]:
    """The installed compilers, best first: musl's programs are smaller and start sooner."""
    chosen = _setting("CC")
    wanted = [chosen] if chosen else [["musl-gcc"], ["cc"], ["gcc"], ["clang"]]
    return [compiler for compiler in wanted if shutil.which(compiler[0])]


def _kernel_headers() -> list[str]:
    """musl-gcc leaves linux/*.h and asm/*.h off its path; this puts them after musl's own."""
    machine = os.uname().machine
    folders = [*sorted(Path("/usr/include").glob(f"{machine}-linux-gnu*")), Path("/usr/include")]
    return [word for folder in folders for word in ("-idirafter", str(folder))]


def _candidates() -> Iterator[Toolchain]:
    for link in (["-static"], []):
        for compiler in _compilers():
            musl = any(os.path.basename(word).startswith("musl-") for word in compiler)
            yield Toolchain(compiler, [*link, *(_kernel_headers() if musl else [])])


def _compile(toolchain: Toolchain, words: Sequence[str], output: Path) -> tuple[bool, str]:
    command = [*toolchain.compiler, *FLAGS, *words, *toolchain.flags, *_user_flags()]
    done = subprocess.run(
        [*command, "-o", str(output)], cwd=ROOT, capture_output=True, text=True, errors="replace"
    )
    return done.returncode == 0, done.stdout + done.stderr


def find_toolchain() -> Toolchain:
    """Choose a toolchain by compiling a trivial program.

    An error in our own source is then never mistaken for a missing library.
    """
    messages = ""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text(PROBE)
        for toolchain in _candidates():
            worked, messages = _compile(toolchain, [str(source)], Path(folder, "probe"))
            if worked:
                return toolchain
    chosen = os.environ.get("CC")
    raise BuildError(
        f"{messages}execbroker needs a C compiler and the C library's headers, and "
        + (f"CC={chosen} does not work. " if chosen else "found no compiler that works. ")
        + "Install one (on Debian or Ubuntu: apt-get install gcc musl-tools), or name it in CC."
    )


def _sources(name: str) -> list[Path]:
    sources = []
    for pattern in PROGRAMS[name]:
        found = sorted(ROOT.glob(pattern))
        if not found:
            raise BuildError(f"cannot build {name}: no file matches {pattern}")
        sources += found
    return sources


def _fingerprint(sources: list[Path]) -> str:
    """A digest of the sources and settings.

    File times would miss a removed file and a new compiler.
    """
    folders = {ROOT / "csrc" / "common", *(source.parent for source in sources)}
    headers = sorted(header for folder in folders for header in folder.glob("*.h"))
    digest = hashlib.sha256(repr((os.uname().machine, _compilers(), _user_flags())).encode())
    for path in (Path(__file__), *sources, *headers):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def build(
    names: Sequence[str] = tuple(PROGRAMS), output: Path = OUTPUT, *, werror: bool = False
) -> list[Path]:
    """Compile those of the programs that are stale, and return the paths of all."""
    output.mkdir(parents=True, exist_ok=True)
    toolchain = None
    for name in names:
        sources = _sources(name)
        program, stamp = output / name, output / f".{name}.stamp"
        fingerprint = _fingerprint(sources)
        if program.exists() and stamp.exists() and stamp.read_text() == fingerprint:
            continue
        toolchain = toolchain or find_toolchain()
        words = [str(source.relative_to(ROOT)) for source in sources]
        # Build in another folder and rename, since a session may be running the old program.
        with tempfile.TemporaryDirectory(dir=output, prefix=".new-") as folder:
            new = Path(folder, name)
            worked, messages = _compile(toolchain, ["-Werror", *words] if werror else words, new)
            sys.stderr.write(messages)
            if not worked:
                raise BuildError(f"cannot build {name} ({toolchain})")
            new.chmod(0o755)
            new.replace(program)
        stamp.write_text(fingerprint)
        print(f"built {name} ({toolchain})")
    return [output / name for name in names]


def _link_client() -> None:
    """Replace pip's copy of the client in .venv with a link, so that a rebuild updates it."""
    link = ROOT / ".venv" / "bin" / CLIENT
    if link.parent.is_dir() and not link.is_symlink() and os.access(link.parent, os.W_OK):
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(OUTPUT / CLIENT, link.parent.resolve()))


def main() -> int:
    parser = argparse.ArgumentParser(description="Compile execbroker's native programs.")
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help="default: all")
    parser.add_argument("--output", type=Path, default=OUTPUT, metavar="FOLDER")
    parser.add_argument("--werror", action="store_true", help="fail on a warning")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in PROGRAMS]:
        parser.error(f"no program {unknown[0]}: choose from {', '.join(PROGRAMS)}")
    problems = []
    # One by one, so that a single run shows the faults of every program.
    for name in args.names or PROGRAMS:
        try:
            build([name], args.output.resolve(), werror=args.werror)
            if name == CLIENT and args.output == OUTPUT:
                _link_client()
        except (BuildError, OSError) as error:
            problems.append(str(error))
    for problem in dict.fromkeys(problems):
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
