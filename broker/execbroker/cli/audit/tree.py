"""Draw which program started which."""

from __future__ import annotations

import argparse

from ...audit.views import tree
from ...audit.views.context import Context
from . import filters
from . import logs as audit_logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    filters.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    wanted, layout = filters.wanted(args), audit_logs.layout(args)
    return filters.view(args, lambda log: tree.lines(Context().follow(log), wanted, layout))
