"""The C side of the protocol as a Python module, so that tests can compare it with the broker's.

The declarations are taken from the headers, and the compiler supplies each value and layout.
"""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path
from types import ModuleType

from cffi import FFI

CSRC = Path(__file__).resolve().parent
_NAME = "_execbroker_frames"
_HEADERS = ("common/frame.h", "common/attributes.h", "keeper/keeper.h")
_SOURCES = ("common/frame.c", "common/wire.c")


def _declarations() -> str:
    """Every constant of the headers, and the types and functions of frame.h."""
    texts = [re.sub(r"/\*.*?\*/", "", (CSRC / name).read_text(), flags=re.S) for name in _HEADERS]
    found = []
    for text in texts:
        found += [f"#define {name} ..." for name in re.findall(r"^#define (\w+) \d", text, re.M)]
        for tag, body in re.findall(r"^enum (\w*) ?\{(.*?)\};", text, re.M | re.S):
            names = re.findall(r"(?:^|,)\s*(\w+)", body)
            found.append(f"enum {tag} {{ {', '.join(names)}, ... }};")
    found += re.findall(r"^struct \w+ \{.*?^\};", texts[0], re.M | re.S)
    found += re.findall(r"^\w[^(){};#]*\([^()]*\);", texts[0], re.M)
    return "\n".join([*found, "void free(void *);"])


def load(folder: Path) -> ModuleType:
    """Compile in `folder`. The module has cffi's `ffi` and `lib`."""
    # Included as one unit: separate sources would leave their objects outside `folder`.
    unit = "".join(f'#include "{CSRC / name}"\n' for name in (*_HEADERS, *_SOURCES))
    builder = FFI()
    builder.cdef(_declarations())
    builder.set_source(_NAME, unit, include_dirs=[str(CSRC / "common")], extra_compile_args=["-O0"])
    spec = importlib.util.spec_from_file_location(_NAME, builder.compile(tmpdir=str(folder)))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
