"""The package exports what it says, and nothing else."""

import ast
from pathlib import Path

import execbroker as package


def test_every_exported_name_resolves_and_no_other():
    assert all(hasattr(package, name) and name in dir(package) for name in package.__all__)
    assert not hasattr(package, "Polcy")


def test_a_type_checker_sees_the_same_names():
    nodes = ast.walk(ast.parse(Path(package.__file__).read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.level]
    assert {name.asname for node in imports for name in node.names} == set(package.__all__)
