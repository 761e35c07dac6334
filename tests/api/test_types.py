"""An application can name every type that a public signature uses."""

import ast
import inspect
import re
import subprocess
import sys
from typing import get_origin

import pytest

import execbroker
from support import ROOT

# The reference lists these as internal.
INTERNAL = {
    *(f"{name}.__init__" for name in ("EscalationSession", "BlockingSession", "SandboxProcess")),
    *("Terminal.__init__", "DropInShell.__init__", "Policy.explain"),
}


def our_types():
    """The classes and aliases that the package defines, each with its definitions."""
    found = {}
    for path in (ROOT / "broker").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                found.setdefault(node.name, [])
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                found.setdefault(node.targets[0].id, []).append(ast.unparse(node.value))
    return found


def annotations(name, value):
    if inspect.isfunction(value):
        yield from value.__annotations__.values()
    elif inspect.isclass(value):
        for base in value.__mro__:
            own = vars(base).get("__annotations__", {})
            yield from (text for field, text in own.items() if not field.startswith("_"))
        for member, each in inspect.getmembers(value):
            if f"{name}.{member}" not in INTERNAL and not re.match("_[^_]", member):
                each = getattr(each, "fget", None) or getattr(each, "__func__", each)
                if inspect.isfunction(each) and each.__module__.startswith("execbroker"):
                    yield from (v for k, v in each.__annotations__.items() if k[0] != "_")


def test_every_type_in_a_public_signature_is_exported():
    ours, used = our_types(), set()
    for name in execbroker.__all__:
        value = getattr(execbroker, name)
        texts = ours[name] if get_origin(value) else map(str, annotations(name, value))
        for text in texts:
            used.update(re.findall(r"\b[A-Z]\w+", text))
    assert {"SandboxName", "Denial", "Event", "Reply", "ExecOptions"} <= used
    assert (used & ours.keys()) - set(execbroker.__all__) == set()


@pytest.mark.heavy
def test_a_misspelt_choice_fails_a_type_check(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "from execbroker import EscalateServer\n"
        'EscalateServer(sandbox="container", gate="trace")\n'
        'EscalateServer(sandbox="dokcer")\n'
        'EscalateServer(gate="shel")\n'
    )
    argv = [sys.executable, "-m", "mypy", program]
    said = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"program.py:(\d+): error", said) == ["3", "4"], said
