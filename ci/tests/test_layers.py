"""The deployment packages, the capture helpers and the benchmarks import in one direction only."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parents[2] / "packages"
# A folder may import only those that follow it.
LAYERS = {
    "lanewise_miopen": ["pytest_plugin", "cli", "workers", "databases", "disk"],
    "lanewise_migraphx": ["cli", "search", "workers", "providers", "model"],
    "lanewise_kernels.capture": [],
}


def imports_in(source, package):
    """Each module's imports from ``package``, wherever in the file they stand."""
    files = {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): path
        for path in source.joinpath(*package.split(".")).rglob("*.py")
    }
    graph = {}
    for module, path in files.items():
        named = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                below = (f"{node.module}.{alias.name}" for alias in node.names)
                named |= {name if name in files else node.module for name in below}
        graph[module] = named & files.keys()
    return graph


@pytest.mark.parametrize("package", LAYERS)
def test_imports_run_downwards_and_in_no_circle(package):
    graph = imports_in(PACKAGES / package.partition(".")[0].replace("_", "-") / "src", package)
    assert sum(map(len, graph.values())) > 20
    graphlib.TopologicalSorter(graph).prepare()
    depth = {
        module: LAYERS[package].index(folder)
        for module in graph
        for folder in LAYERS[package]
        if f"{module}.".startswith(f"{package}.{folder}.")
    }
    pairs = [(a, b) for a in depth for b in graph[a] if b in depth]
    assert [(a, b) for a, b in pairs if depth[b] < depth[a]] == []


def test_a_circle_through_a_function_is_seen(tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/a.py").write_text("from p.b import f")
    (tmp_path / "p/b.py").write_text("def f():\n    from p import a")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_in(tmp_path, "p")).prepare()


def test_the_benchmarks_import_in_no_circle_and_never_import_ci():
    graphlib.TopologicalSorter(imports_in(PACKAGES.parent, "benchmarks")).prepare()
    sources = (PACKAGES.parent / "benchmarks").rglob("*.py")
    importing_ci = re.compile(r"^\s*(from|import) ci\b", re.MULTILINE)
    assert [path for path in sources if importing_ci.search(path.read_text())] == []
