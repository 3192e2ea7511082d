"""Each part of the package imports only the parts below it."""

import ast
import importlib.util

import pytest
from harness import ROOT

# Modules at the top of the package are shared by all, and import no part.
MAY_IMPORT = {
    "job": set(),
    "verdict": set(),
    "process": set(),
    "rank": {"process", "warmstart"},
    "warmstart": {"process"},
    "gpu": {"process"},
    "cluster": {"job", "process"},
    "output": {"job", "verdict", "process", "gpu"},
    "supervisor": {"job", "verdict", "process", "rank", "warmstart", "gpu", "cluster", "output"},
}


def parts_imported_by(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    statements = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
    names = (importlib.util.resolve_name("." * node.level + (node.module or ""), package) for node in statements)
    return {name.split(".")[1] for name in names if name.startswith("ddplaunch.")} & {"cli", *MAY_IMPORT}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_go_one_way(part):
    imported = set().union(*map(parts_imported_by, (ROOT / "ddplaunch" / part).rglob("*.py")))
    assert imported - {part} == MAY_IMPORT[part]
