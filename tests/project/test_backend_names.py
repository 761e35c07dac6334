"""Code outside the backends asks what a backend can do, and never which one it is."""

import ast

from support import ROOT

PACKAGE = ROOT / "broker/execbroker"
NAMES = {"bwrap", "landlock", "container", "none", "executor"}
TESTS = (ast.Compare, ast.MatchValue, ast.Dict, ast.Set, ast.Tuple, ast.List)
# The settings list the names, and a stored log has nothing but the name.
MAY_NAME = ("sandbox/backends/", "settings.py", "audit/fields.py")


def test_only_the_backends_know_their_names():
    found = []
    for path in sorted(PACKAGE.rglob("*.py")):
        if not str(name := path.relative_to(PACKAGE)).startswith(MAY_NAME):
            tree = ast.parse(path.read_text())
            for test in (node for node in ast.walk(tree) if isinstance(node, TESTS)):
                words = (node for node in ast.iter_child_nodes(test) if type(node) is ast.Constant)
                found += [f"{name}:{word.lineno}" for word in words if word.value in NAMES]
    assert found == []
