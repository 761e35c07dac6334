"""A script that runs the rules file on its stdin under limits, with builtins that do nothing.

Its arguments are the folder that holds `starlark`, then the builtins' names. It imports nothing
of execbroker's, to start quickly.
"""

import os
import resource
import sys
import time

MAX_SECONDS = 2
MAX_BYTES = 512 << 20
MAX_CALLS = 50_000
PASSED = b"passed"
TOO_MANY = b"too many"


def _lower(limit: int, value: int) -> None:
    hard = resource.getrlimit(limit)[1]
    if hard == resource.RLIM_INFINITY or hard > value:
        resource.setrlimit(limit, (value, value))


def main(library: str, *functions: str) -> None:
    sys.path.append(library)
    import starlark

    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_DATA, MAX_BYTES)
    calls: list[object] = []  # kept, as the real builtins keep them

    def call(positional: object, named: object) -> object:
        calls.append((positional, named))
        if len(calls) > MAX_CALLS:
            os.write(1, TOO_MANY)
            os._exit(0)
        return {"<grant>": named}

    dialect = starlark.Dialect.extended()
    dialect.enable_f_strings = True
    builtins = starlark.Globals.extended_by([starlark.LibraryExtension.CallStack])
    module = starlark.Module()
    module.add_callable("_execbroker_call", call)
    # Each must return what the real one does, or the file could take another path here.
    prelude = "".join(
        f"def {name}(*p, **n):\n    {'return ' * (name == 'grant')}_execbroker_call(p, n)\n"
        for name in functions
    )
    starlark.eval(module, starlark.parse("<file>", prelude, dialect), builtins)
    # The limit counts from the start of the process, which on a slow machine takes seconds itself.
    _lower(resource.RLIMIT_CPU, round(time.process_time()) + MAX_SECONDS)
    try:
        text = sys.stdin.buffer.read().decode() + "\nNone"
        starlark.eval(module, starlark.parse("<file>", text, dialect), builtins)
    except starlark.StarlarkError as error:
        if "MemoryError" in str(error):
            raise
        # Any other mistake is for the real run to report, with its line.
    os.write(1, PASSED)


if __name__ == "__main__":
    main(*sys.argv[1:])
