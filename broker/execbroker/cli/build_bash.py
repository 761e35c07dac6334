"""Build the patched bash that the shell gate needs."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from ..bash import default_output
from ..bash.build import build_bash


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source",
        metavar="DIR_OR_TARBALL",
        help="bash 5.2 or 5.3 (default: $BASH_SRC, else the distribution's source package, "
        "else a pinned commit)",
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        help="where to put the shell (default: execbroker/bash in the XDG data folder)",
    )


def main(args: argparse.Namespace) -> int:
    source = args.source or os.environ.get("BASH_SRC")
    build_bash(args.output or default_output(), Path(source) if source else None)
    return 0
