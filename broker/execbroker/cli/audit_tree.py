"""Draw which program started which."""

from __future__ import annotations

import argparse

from ..audit.views import tree
from ..audit.views.context import Context
from . import audit_filter, audit_logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    audit_filter.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    wanted, layout = audit_filter.wanted(args), audit_logs.layout(args)
    return audit_filter.view(args, lambda log: tree.lines(Context().follow(log), wanted, layout))
