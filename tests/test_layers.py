"""Each part of the package imports only the parts below it."""

import ast
import graphlib
import importlib.util

import pytest
from harness import ROOT

from ddplaunch import checks

pytestmark = pytest.mark.fast
# Modules at the top of the package are shared by all, and import no part.
MAY_IMPORT = {
    "protocol": set(),
    "job": {"protocol"},
    "reaper": {"protocol"},
    "probe": {"protocol", "reaper"},
    "nan": {"protocol", "probe"},
    "diagnose": {"protocol", "nan"},
    "checks": {"protocol", "diagnose", "probe", "reaper"},
    "checkpoints": {"protocol", "reaper", "probe", "nan"},
    "core": {"protocol", "diagnose", "checks", "nan"},
    "warmstart": {"protocol", "reaper"},
    "cluster": {"protocol", "job", "reaper", "checks", "gpu"},
    "rank": {"protocol", "nan", "checkpoints", "probe", "checks", "warmstart", "cluster", "rehearsal"},
    "gpu": {"protocol", "reaper"},
    "runs": {"protocol", "reaper", "diagnose", "checks", "gpu"},
    "render": {"protocol", "diagnose", "checks", "runs", "gpu", "reaper"},
    "console": {"job", "render"},
    "runtime": {
        "protocol",
        "job",
        "reaper",
        "diagnose",
        "checks",
        "checkpoints",
        "nan",
        "core",
        "cluster",
        "probe",
        "gpu",
        "runs",
        "render",
        "console",
    },
    "handover": {"protocol", "job", "reaper", "probe", "core", "runs", "render", "runtime", "rehearsal"},
    "rehearsal": {
        "protocol",
        "job",
        "reaper",
        "console",
        "checkpoints",
        "probe",
        "checks",
        "runs",
        "render",
        "runtime",
    },
}


def imported_by(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def parts_imported_by(paths):
    names = (name for path in paths for name in imported_by(path))
    return {name.split(".")[1] for name in names if name.startswith("ddplaunch.")} & {"cli", *MAY_IMPORT}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_go_one_way(part):
    assert parts_imported_by((ROOT / "ddplaunch" / part).rglob("*.py")) - {part} <= MAY_IMPORT[part]


def test_the_shared_modules_import_no_part():
    assert not parts_imported_by(path for path in (ROOT / "ddplaunch").glob("*.py") if path.stem != "__main__")


def test_there_is_no_import_circle():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "ddplaunch").rglob("*.py")
    }
    modules = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imported_by(path)} & paths.keys()
        for module, path in paths.items()
    }
    for graph in (modules, MAY_IMPORT):
        graphlib.TopologicalSorter(graph).prepare()


def test_a_check_needs_nothing_of_another():
    for name in checks.NAMES:
        imported = {module for path in (ROOT / "ddplaunch/checks" / name).glob("*.py") for module in imported_by(path)}
        assert {module.split(".")[2] for module in imported if module.startswith("ddplaunch.checks.")} <= {name}


@pytest.mark.parametrize(
    "files",
    [
        "core/*.py",
        "diagnose/*.py",
        "checks/*/judge.py",
        "nan/**/judge.py",
        "nan/policy.py",
        "checks/*/timeline.py",
        "rehearsal/*/compare.py",
    ],
)
def test_decisions_have_no_clock_and_no_way_to_do_io(files):
    pure = {"collections", "dataclasses", "enum", "itertools", "math", "re", "statistics", "typing"}
    only_for_names = {"os": ("path",), "signal": ("SIG", "Signals")}
    paths = list((ROOT / "ddplaunch").glob(files))
    assert paths
    for path in paths:
        imported = set(imported_by(path))
        assert {name.split(".")[0] for name in imported} <= {"ddplaunch", *pure, *only_for_names}, path
        assert not [
            name for name in imported if "debug_log" in name or ".wire." in name or name.startswith("ddplaunch.probe")
        ], path
        for node in ast.walk(ast.parse(path.read_text())):
            assert not (isinstance(node, ast.Name) and node.id in ("open", "print", "getattr")), path
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                assert node.attr.startswith(only_for_names.get(node.value.id, "")), path


def test_only_the_supervisor_turns_the_loop():
    waiting = [path.name for path in (ROOT / "ddplaunch/runtime").rglob("*.py") if "loop.wait(" in path.read_text()]
    assert sorted(waiting) == ["dry_run.py", "supervisor.py"]
