"""What a rank whose `print` is muted said just before it left, worked out from that line and its variables."""

import ast
import builtins
import linecache
import os
import sys
from collections.abc import Mapping
from typing import Any

from ..origins import is_user_file
from ..protocol.observations import MutedLine
from .cuda import plain_tensor
from .stacks import LiveStack, variables_of

_PRINT = builtins.print
_MOST_LINES = 5
_UNKNOWN = object()


def muted_lines(stack: LiveStack) -> list[MutedLine]:
    """None of the script's code is run for this."""
    own_frames = [(frame, line) for frame, line in stack if is_user_file(frame.f_code.co_filename)]
    lines = []
    for frame, line in own_frames[-2:]:
        path, variables = frame.f_code.co_filename, {**frame.f_globals, **variables_of(frame)}
        if variables.get("print", builtins.print) is _PRINT and getattr(sys.stdout, "name", "") != os.devnull:
            continue
        for call in _prints_just_before(path, line):
            text = " ".join(_text(argument, variables) for argument in call.args)
            lines.append(MutedLine(f"{os.path.basename(path)}:{call.lineno}", text[:300]))
    return lines[-_MOST_LINES:]


def _prints_just_before(path: str, line: int) -> list[ast.Call]:
    """Those in the run of plain calls that leads up to the line. They have certainly run, with the values of now."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # edited since
        return []
    found: list[ast.Call] = []
    blocks = (getattr(node, part, None) for node in ast.walk(tree) for part in ("body", "orelse", "finalbody"))
    for block in (block for block in blocks if isinstance(block, list)):  # outermost first
        calls: list[ast.Call] = []
        for statement in block:
            if statement.lineno <= line <= statement.end_lineno:
                found = list(calls)
            is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
            calls = [*calls, statement.value] if is_call else []
    return [call for call in found if isinstance(call.func, ast.Name) and call.func.id == "print"]


def _text(node: ast.expr, variables: Mapping[str, Any], specification: str = "") -> str:
    value = _value(node, variables)
    try:
        return f"<{ast.unparse(node)}>" if value is _UNKNOWN else format(value, specification)
    except (TypeError, ValueError):
        return str(value)


def _value(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.JoinedStr(values=parts):
            return "".join(_text(part, variables) for part in parts)
        case ast.FormattedValue(value=inner, format_spec=specification):
            return _text(inner, variables, _text(specification, variables) if specification else "")
        case ast.Name(id=name):
            return _plain(variables.get(name, _UNKNOWN))
        case ast.Call(func=ast.Attribute(value=tensor, attr="item"), args=[]):
            return _value(tensor, variables)
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(template)), attr="format"), keywords=[]):
            return _filled(lambda values: template.format(*values), node.args, variables)
        case ast.BinOp(left=ast.Constant(value=str(template)), op=ast.Mod(), right=right):
            return _filled(template.__mod__, right.elts if isinstance(right, ast.Tuple) else [right], variables)
    return _UNKNOWN


def _filled(fill: Any, nodes: list[ast.expr], variables: Mapping[str, Any]) -> Any:
    values = [_value(node, variables) for node in nodes]
    shown = [
        f"<{ast.unparse(node)}>" if value is _UNKNOWN else value for node, value in zip(nodes, values, strict=True)
    ]
    try:
        return fill(tuple(shown))
    except (TypeError, ValueError, LookupError, AttributeError):
        return _UNKNOWN


def _plain(value: Any) -> Any:
    """A value that can be shown without waiting for a GPU."""
    if type(value) in (str, int, float, bool, type(None)):
        return value
    if type(value) is dict and len(value) <= 20:
        items = {key: _UNKNOWN if type(item) is dict else _plain(item) for key, item in value.items()}
        return {key: "<...>" if item is _UNKNOWN else item for key, item in items.items()}
    tensor = plain_tensor(value) if "torch" in type(value).__module__ else None
    if tensor is not None and tensor.is_cpu and tensor.numel() == 1:
        return tensor.item()
    return value if type(value).__module__ == "numpy" and not getattr(value, "ndim", 1) else _UNKNOWN
