"""Which expressions cannot affect a later import, and what the simplest of them come to. Runs no user code."""

import ast
import os
import pathlib
from collections.abc import Callable
from typing import Any


class Unknown(Exception):
    """The value cannot be had without running the script."""


_COMPUTED: dict[str, Callable[..., Any]] = {
    "str": str,
    "os.getcwd": os.getcwd,
    "os.fspath": os.fspath,
    "pathlib.Path": pathlib.Path,
    "pathlib.Path.cwd": pathlib.Path.cwd,
    **{f"os.path.{name}": getattr(os.path, name) for name in ("join", "dirname", "abspath", "realpath", "normpath")},
}
_PATH_METHODS = {"resolve", "absolute", "joinpath", "as_posix"}
_HARMLESS_CALLS = {
    *_COMPUTED,
    *("int", "float", "bool", "len", "dict", "list", "set", "tuple", "frozenset", "range", "object", "min", "max"),
    *("property", "staticmethod", "classmethod", "os.getenv", "os.environ.get", "os.getpid", "os.cpu_count"),
    *("logging.getLogger", "re.compile", "time.time", "time.monotonic", "time.perf_counter"),
}
_HARMLESS_MODULES = ("os.path.", "typing.", "dataclasses.", "collections.", "functools.", "enum.", "abc.", "math.")
_HARMLESS_DECORATORS = {"contextlib.contextmanager", "torch.no_grad", "torch.inference_mode"}


class Names:
    """What one file's top-level names stand for."""

    def __init__(self, file: str) -> None:
        self.imported: dict[str, str] = {}
        self.values: dict[str, Any] = {"__file__": file}

    def dotted(self, node: ast.AST) -> str:
        if isinstance(node, ast.Name):
            return self.imported.get(node.id, node.id)
        return f"{self.dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else "?"

    def note_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                self.imported[alias.asname or alias.name] = f"{'.' * node.level}{node.module or ''}.{alias.name}"
            elif alias.asname:
                self.imported[alias.asname] = alias.name

    def is_inert(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Lambda):
            return self.is_inert(node.args)
        if isinstance(node, ast.Call) and not self.is_harmless_callable(node.func):
            return False
        if isinstance(node, ast.Name | ast.Attribute) and self.dotted(node) in ("sys.modules", "os.environ"):
            return False
        if isinstance(node, ast.Subscript) and self.dotted(node.value) == "os.environ":
            return isinstance(node.ctx, ast.Load)
        children = ast.iter_child_nodes(node)
        if isinstance(node, ast.Call) and self.dotted(node.func) == "os.environ.get":
            children = iter(node.args)
        return all(self.is_inert(child) for child in children)

    def is_harmless_callable(self, node: ast.AST) -> bool:
        name = self.dotted(node)
        on_path = isinstance(node, ast.Attribute) and node.attr in _PATH_METHODS
        return on_path or name in _HARMLESS_CALLS or name in _HARMLESS_DECORATORS or name.startswith(_HARMLESS_MODULES)

    def value(self, node: ast.AST) -> Any:
        try:
            return self._value(node)
        except (TypeError, ValueError, IndexError, OSError) as error:
            raise Unknown from error

    def _value(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name) if name in self.values:
                return self.values[name]
            case ast.Call(func=function, args=arguments, keywords=[]):
                return self._callable(function)(*map(self._value, arguments))
            case ast.Attribute(value=owner, attr="parent" | "parents" as name):
                return getattr(self._path(owner), name)
            case ast.Subscript(value=ast.Attribute(attr="parents") as owner, slice=index):
                return self._value(owner)[self._value(index)]
            case ast.BinOp(left=left, op=ast.Div(), right=right):
                return self._path(left) / self._value(right)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return self._value(left) + self._value(right)
        raise Unknown

    def _callable(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute) and node.attr in _PATH_METHODS:
            return getattr(self._path(node.value), node.attr)
        if self.dotted(node) not in _COMPUTED:
            raise Unknown
        return _COMPUTED[self.dotted(node)]

    def _path(self, node: ast.AST) -> pathlib.Path:
        if not isinstance(path := self._value(node), pathlib.Path):
            raise Unknown
        return path
