"""The command line's own limit on file descriptors, which its commands do not inherit."""

from __future__ import annotations

import resource

# A hard limit can be a billion, and some programs try to close every possible descriptor.
_ENOUGH = 65536
_callers_soft: int | None = None


def raise_descriptor_limit() -> None:
    """Raise this process's soft limit. A library must leave that to its application."""
    global _callers_soft
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := min(hard, _ENOUGH)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        _callers_soft = soft


def callers_limit(number: int) -> tuple[int, int]:
    """The soft and hard limit of a resource, as if `raise_descriptor_limit` had not been called."""
    soft, hard = resource.getrlimit(number)
    if number == resource.RLIMIT_NOFILE and _callers_soft is not None:
        return _callers_soft, hard
    return soft, hard


def restore_descriptor_limit() -> None:
    """For a child that is about to become one of the user's programs."""
    resource.setrlimit(resource.RLIMIT_NOFILE, callers_limit(resource.RLIMIT_NOFILE))
