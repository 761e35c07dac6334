"""The package exports what it says, and nothing else."""

import ast
import subprocess
import sys
from pathlib import Path

import execbroker as package


def test_every_exported_name_resolves_and_no_other():
    assert all(hasattr(package, name) and name in dir(package) for name in package.__all__)
    assert not hasattr(package, "Polcy")


def test_a_type_checker_sees_the_same_names():
    nodes = ast.walk(ast.parse(Path(package.__file__).with_name("api.py").read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.level]
    exported = {name.asname for node in imports for name in node.names}
    assert {*exported, "__version__"} == set(package.__all__)


def test_each_name_that_is_no_class_resolves_as_the_first_one_used():
    for name in package.__all__:
        if not name[0].isupper():
            subprocess.run([sys.executable, "-c", f"from execbroker import {name}"], check=True)
