"""No module imports itself, however indirectly. An import inside a function counts too."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports_of(root, package):
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / package).rglob("*.py")
    }
    natives = {".".join(x.relative_to(root).with_suffix("").parts) for x in (root / package).rglob("*.pyi")}
    graph = {}
    for module, path in files.items():
        graph[module] = found = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                found.update(each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = (f"{node.module}.{each.name}" for each in node.names)
                found.update(name if name in files or name in natives else node.module for name in names)
    return graph


def test_there_is_no_cycle():
    TopologicalSorter(imports_of(ROOT, "ipusim")).prepare()


def test_a_deferred_cycle_is_found(tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/a.py").write_text("from p import b")
    (tmp_path / "p/b.py").write_text("def f():\n    from p.a import x")
    with pytest.raises(CycleError):
        TopologicalSorter(imports_of(tmp_path, "p")).prepare()
