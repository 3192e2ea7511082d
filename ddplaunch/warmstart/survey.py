"""A quick reading of the script's own files, for what the script imports after the scout has stopped."""

import functools
import os
import re
import sys
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder

from ..origins import is_installed, is_user_file

_MOST_FILES, _MOST_TEXT = 400, 4 << 20

_IMPORT = re.compile(r"\b(?:from[ \t]+(\.*)([\w.]*)[ \t]+)?import[ \t]+(\([^)]*\)|(?:[\w., \t*]|\\\n)+)")
_COMPUTED_IMPORT = re.compile(r"\b(import_module|__import__|run_path|exec_module)\b|\bexec\(")
_LEADS_TO_COMPILER = re.compile(r"optim|DistributedDataParallel|fully_shard|compile\b")
_QUOTED_CAPITALS = re.compile(r"""["']([A-Z][A-Z_\d]+)["']|\b([A-Z][A-Z_\d]+)=""")


@dataclass
class Survey:
    files: list[str] = field(default_factory=list)
    libraries: set[str] = field(default_factory=set)  # the installed packages that the files import, anywhere
    uses_gc: bool = False
    needs_compiler: bool = False  # the script may import torch's compiler, as an optimizer does
    variables: set[str] = field(default_factory=set)  # the words that may be names of variables
    is_partial: bool = False  # the files may import more than could be read


def survey(target: str, *, is_module: bool) -> Survey:
    result, text_left = Survey(), _MOST_TEXT
    queue = [*_files_of(target), *_files_of(f"{target}.__main__")] if is_module else [(os.path.abspath(target), "")]
    result.is_partial = result.needs_compiler = not queue  # an installed module
    seen, located = set(), set()
    for path, package in queue:
        if path in seen:
            continue
        seen.add(path)
        if len(seen) > _MOST_FILES or text_left <= 0:
            result.is_partial = True
            break
        result.files.append(path)
        try:
            with open(path, errors="replace") as file:
                text = file.read(text_left)
        except OSError:
            result.is_partial = True
            continue
        text_left -= len(text)
        result.needs_compiler = result.needs_compiler or bool(_LEADS_TO_COMPILER.search(text))
        if "env" in text:
            result.variables.update(map("".join, _QUOTED_CAPITALS.findall(text)))
        if "import_" in text or "exec" in text or "run_path" in text:  # much quicker than the pattern
            result.is_partial |= bool(_COMPUTED_IMPORT.search(text))
        for module in _imported_by(text, package):
            if module not in located:
                located.add(module)
                result.uses_gc |= module == "gc"
                queue += _files_of(module)
                _note_library(result, module, may_extend_path="sys.path" in text)
    return result


def _note_library(result: Survey, module: str, *, may_extend_path: bool) -> None:
    if "." in module or module in sys.stdlib_module_names or module == "ddplaunch":
        return
    spec = _locate(module)
    if spec and is_installed(_place(spec)):
        result.libraries.add(module)
    elif spec is None and may_extend_path:
        result.is_partial = True


def _imported_by(text: str, package: str) -> list[str]:
    """List every imported name that may be a module, and the packages above each."""
    modules = []
    for dots, source, taken in _IMPORT.findall(text):
        parents = package.split(".")[: package.count(".") + 2 - len(dots)] if dots else []
        base = [part for part in (*parents, *source.split(".")) if part]
        for name in re.findall(r"(?:^|[,(])[\s\\]*([\w.*]+)", taken):
            parts = [*base, *name.split(".")]
            modules += [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return modules


def _place(spec: ModuleSpec) -> str:
    return spec.origin or next(iter(spec.submodule_search_locations or []), "<none>")


@functools.cache
def _locate(module: str) -> ModuleSpec | None:
    """Find a module's spec without importing it or its packages. What lies inside a library is not looked for."""
    parent, _, leaf = module.rpartition(".")
    if parent:
        outer = _locate(parent)
        folders = outer.submodule_search_locations if outer and is_user_file(_place(outer)) else None
        spec = PathFinder.find_spec(leaf, list(folders)) if folders else None
    else:
        spec = PathFinder.find_spec(module)
        for finder in sys.meta_path:  # editable installs bring finders of their own
            if spec is None and "editable" in repr(finder).lower():
                spec = finder.find_spec(module, None)
    if spec and spec.origin is None:  # a namespace package would recompute its path from its parent, once imported
        spec.submodule_search_locations = list(getattr(spec.submodule_search_locations, "_path", []))
    return spec


def _files_of(module: str) -> list[tuple[str, str]]:
    """Return [(source file, package)] if the module is one of the script's own, or else an empty list."""
    spec = _locate(module)
    if not (spec and spec.origin and spec.origin.endswith(".py") and is_user_file(spec.origin)):
        return []
    return [(spec.origin, module.rpartition(".")[0] if spec.submodule_search_locations is None else module)]
