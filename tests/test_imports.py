"""No module imports itself by way of others, even inside a function."""

import ast
from graphlib import TopologicalSorter

from support import ROOT

SOURCE = ROOT / "src"


def test_there_are_no_import_circles():
    paths = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCE.rglob("*.py")
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module in paths:
                for alias in node.names:
                    inner = f"{node.module}.{alias.name}"
                    imports[module].add(inner if inner in paths else node.module)
    del imports["tfless"]  # Its imports are for type checkers; each name loads on first use.
    assert set(TopologicalSorter(imports).static_order()) >= imports.keys()  # A circle raises CycleError.
