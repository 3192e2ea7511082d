"""Finds and parses the script's own modules without running them."""

import ast
import os
import sys
import warnings
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder

from .inert import Names, Unknown
from .plan import fingerprint

_MOST_FILES = 400
_LARGEST_FILE = 2 << 20


@dataclass
class Source:
    path: str
    package: str
    tree: ast.Module

    def absolute(self, node: ast.ImportFrom) -> str:
        if not node.level:
            return node.module or ""
        parts = self.package.split(".")
        return ".".join(filter(None, [*parts[: len(parts) - node.level + 1], node.module]))


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


class Sources:
    def __init__(self, first_folder: str) -> None:
        self.front = [first_folder]
        self.back: list[str] = []
        self.fingerprints: dict[str, list[int]] = {}
        self._parsed: dict[str, Source] = {}

    def locate(self, module: str) -> ModuleSpec | None:
        parent, _, leaf = module.rpartition(".")
        if parent:
            folders = getattr(self.locate(parent), "submodule_search_locations", None)
            return PathFinder.find_spec(leaf, list(folders)) if folders else None
        spec = PathFinder.find_spec(module, [*self.front, *sys.path, *self.back])
        for finder in sys.meta_path:  # editable installs bring finders of their own
            if spec is None and "editable" in repr(finder).lower():
                spec = finder.find_spec(module, None)
        if spec and spec.origin is None:  # a namespace package recomputes its path from sys.path, which is not ours
            spec.submodule_search_locations = list(getattr(spec.submodule_search_locations, "_path", []))
        return spec

    def is_own(self, top_level: str) -> bool:
        spec = None if top_level in sys.builtin_module_names else self.locate(top_level)
        if spec is None:
            return False
        place = spec.origin or next(iter(spec.submodule_search_locations or []), "")
        return not is_installed(place) and not place.startswith(os.path.dirname(os.__file__) + os.sep)

    def read(self, path: str, package: str = "") -> Source:
        if path not in self._parsed:
            self.fingerprints[path] = fingerprint(path)
            try:
                if (
                    len(self._parsed) >= _MOST_FILES
                    or not os.path.isfile(path)
                    or os.path.getsize(path) > _LARGEST_FILE
                ):
                    raise Unknown
                with open(path, "rb") as file, warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._parsed[path] = Source(path, package, ast.parse(file.read()))
            except (OSError, SyntaxError, ValueError, RecursionError) as error:
                raise Unknown from error
        return self._parsed[path]

    def chain(self, module: str) -> list[Source]:
        """The files that `import module` runs, outermost package first."""
        parts, found = module.split("."), []
        for depth in range(1, len(parts) + 1):
            spec = self.locate(".".join(parts[:depth]))
            if spec and spec.origin:
                is_package = spec.submodule_search_locations is not None
                found.append(self.read(spec.origin, ".".join(parts[: depth if is_package else depth - 1])))
        return found


def imported_by(source: Source, node: ast.Import | ast.ImportFrom) -> list[tuple[str, list[str]]]:
    """Each module of an import statement, with the names taken from it."""
    if isinstance(node, ast.Import):
        return [(alias.name, []) for alias in node.names]
    return [(source.absolute(node), [alias.name for alias in node.names if alias.name != "*"])]


@dataclass
class Survey:
    """What the script's own code does anywhere, not only at its top."""

    words: set[str]
    variables: set[str]
    libraries: set[str] = field(default_factory=set)  # the installed packages that it imports
    doubt: str = ""


def survey(sources: Sources, entries: list[Source]) -> Survey:
    result, queue = Survey(set(), set()), list(entries)
    seen = {source.path for source in queue}
    for source in queue:
        names, nodes = Names(source.path), list(ast.walk(source.tree))
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names.note_import(node)
                for module, taken in imported_by(source, node):
                    result.words.update(module.split("."), taken)
                    library = module.split(".")[0]
                    if not sources.is_own(library):
                        result.libraries.update([library] if sources.locate(library) else [])
                        continue
                    try:
                        found = _files_behind(sources, module, taken)
                    except Unknown:
                        found, result.doubt = [], result.doubt or f"{module} could not be read"
                    for file in found:
                        if file.path not in seen:
                            seen.add(file.path)
                            queue.append(file)
        for node in nodes:
            if isinstance(node, ast.Attribute):
                result.words.add(node.attr)
            try:
                result.variables.update(_variables_set(names, node))
            except Unknown:
                place = f"{os.path.basename(source.path)}:{getattr(node, 'lineno', 0)}"
                result.doubt = result.doubt or f"{place} sets variables whose names are not spelled out"
    return result


def _files_behind(sources: Sources, module: str, taken: list[str]) -> list[Source]:
    return [file for name in [module, *(f"{module}.{name}" for name in taken)] for file in sources.chain(name)]


def _variables_set(names: Names, node: ast.AST) -> list[str]:
    match node:
        case ast.Subscript(value=owner, slice=key, ctx=ast.Store() | ast.Del()) if names.dotted(owner) == "os.environ":
            return [str(names.value(key))]
        case ast.AugAssign(target=target) if names.dotted(target) == "os.environ":
            raise Unknown
        case ast.Call(func=function, args=arguments, keywords=keywords):
            called = names.dotted(function)
            if called in ("os.environ.setdefault", "os.environ.pop", "os.putenv") and arguments:
                return [str(names.value(arguments[0]))]
            if called.endswith("load_dotenv"):
                raise Unknown
            if called == "os.environ.update":
                keys = [key for given in arguments for key in (given.keys if isinstance(given, ast.Dict) else [None])]
                if None in keys or not all(keyword.arg for keyword in keywords):
                    raise Unknown
                return [str(names.value(key)) for key in keys if key] + [str(keyword.arg) for keyword in keywords]
    return []
