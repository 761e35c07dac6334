"""The wheel's build hook: compiles the native programs and ships them with the bash patch."""

from __future__ import annotations

import re
import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PATCH = "bash-exec-wrapper.patch"


def _platforms(static: bool) -> str:
    """Static programs use no C library of the machine's, so they fit glibc and musl alike."""
    own = re.sub(r"[-.]", "_", sysconfig.get_platform())
    if not (static and own.startswith("linux_")):
        return own
    families = ("manylinux2014", "manylinux_2_17", "musllinux_1_1")
    return ".".join(family + own.removeprefix("linux") for family in families)


class NativePrograms(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Loaded by path, since `import build` would find the PyPI package of that name.
        native = runpy.run_path(str(Path(self.root, "csrc", "build.py")))
        client = native["CLIENT"]
        try:
            if version == "editable":
                native["build"]()
                build_data["shared_scripts"][str(native["OUTPUT"] / client)] = client
                return
            # Built afresh, so that a wheel neither holds nor replaces a checkout's programs.
            self.folder = tempfile.TemporaryDirectory()
            programs = native["build"](output=Path(self.folder.name))
            static = native["find_toolchain"]().is_static
        except native["BuildError"] as error:
            raise SystemExit(f"error: {error}") from None
        build_data["shared_scripts"][str(Path(self.folder.name, client))] = client
        files = build_data["force_include"]
        files.update({str(program): f"execbroker/bin/{program.name}" for program in programs})
        files[str(Path(self.root, "patches", PATCH))] = f"execbroker/bash/{PATCH}"
        # The programs do not link to Python, so one wheel serves every version of it.
        build_data["tag"] = "py3-none-" + _platforms(static)
        build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            self.folder.cleanup()
