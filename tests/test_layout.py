"""The source stays easy to find one's way in. `make lint` checks the order of the packages."""

import ast
from collections import Counter
from graphlib import TopologicalSorter

import grimp

from tests.helpers import ROOT

SOURCES = sorted((ROOT / "src/sonant").rglob("*.py"))


def test_no_import_cycles_even_through_late_or_typing_imports():
    graph = grimp.build_graph("sonant", cache_dir=None)
    # The package itself imports its public names only for type checkers.
    modules = graph.modules - {"sonant"}
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(SOURCES) - 1


def test_no_folder_has_more_than_twenty_modules():
    [(folder, count)] = Counter(path.parent for path in SOURCES).most_common(1)
    assert count <= 20, folder


def test_classes_and_public_functions_have_docstrings():
    undocumented = []
    for path in SOURCES:
        for node in ast.parse(path.read_text("utf-8")).body:
            is_public_function = (
                isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
                and not node.name.startswith("_")
                and "overload" not in map(ast.unparse, node.decorator_list)
            )
            if (is_public_function or isinstance(node, ast.ClassDef)) and not ast.get_docstring(
                node
            ):
                undocumented.append(f"{path.name}: {node.name}")
    assert not undocumented


def test_no_module_imports_another_modules_private_name():
    imported = [
        f"{path.name}: {alias.name}"
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sonant.")
        for alias in node.names
        if alias.name.startswith("_")
    ]
    assert not imported
