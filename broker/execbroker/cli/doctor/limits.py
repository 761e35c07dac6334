"""The check of `execbroker doctor` that says what enforces `[limits]`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import closing

from ...limits.session import Limits
from ...sandbox.backends.container import Container
from ..options import load_setup


def limits(args: argparse.Namespace) -> Iterator[str]:
    wanted = args.settings.limits
    if not wanted.any:
        yield "none are set"
        return
    setup = load_setup(args)
    amounts = f"memory {wanted.memory or 'unlimited'}, processes {wanted.processes or 'unlimited'}"
    backend = setup.choose_backend() if setup.backend.has_image else None
    with closing(Limits(setup)) as trial:
        if trial.cgroup:
            yield f"{amounts}; enforced by a cgroup"
        elif isinstance(backend, Container) and backend.limit_flags:
            yield f"{amounts}; enforced by the keeper, under a ceiling from {backend.image.engine}"
        else:
            why = "the engine cannot set limits here" if backend else trial.why_no_cgroup
            yield f"{amounts}; enforced by the keeper\nno cgroup: {why}"
