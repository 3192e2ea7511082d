"""The calls of `print` that a muted rank made just before it left. Of their variables, only numbers are read."""

import ast
import builtins
import linecache
import os
import sys
from collections.abc import Mapping
from typing import Any

from ...origins import is_user_file
from ...protocol.observations import MutedLine
from ..stacks import LiveStack, variables_of
from ..tensors.gate import readable_one

_PRINT = builtins.print
_MOST_LINES = 5


def muted_lines(stack: LiveStack) -> list[MutedLine]:
    """Rebuild what a muted rank printed last, without running any of the script's code."""
    own_frames = [(frame, line) for frame, line in stack if is_user_file(frame.f_code.co_filename)]
    lines = []
    for frame, line in own_frames[-2:]:
        path, variables = frame.f_code.co_filename, {**frame.f_globals, **variables_of(frame)}
        if variables.get("print", builtins.print) is _PRINT and getattr(sys.stdout, "name", "") != os.devnull:
            continue
        source = "".join(linecache.getlines(path))
        for call in _prints_just_before(source, line):
            lines.append(MutedLine(f"{os.path.basename(path)}:{call.lineno}", text_of(call, source, variables)[:300]))
    return lines[-_MOST_LINES:]


def _prints_just_before(source: str, line: int) -> list[ast.Call]:
    """Return the prints in the run of plain calls before the line. They have run, with the current values."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has been edited since it ran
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


def text_of(call: ast.Call, source: str, variables: Mapping[str, Any]) -> str:
    """Return what the call printed, if that takes only literals and numbers; else its source and its numbers."""
    names = (node.id for node in ast.walk(call) if isinstance(node, ast.Name))
    numbers = {name: number for name in names if (number := _number(variables.get(name))) is not None}
    try:
        return " ".join(str(_value(argument, numbers)) for argument in call.args)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        code = " ".join((ast.get_source_segment(source, call) or "").split())
        known = ", ".join(f"{name} = {number}" for name, number in numbers.items())
        return f"{code}  # {known}" if known else code


def _value(node: ast.expr, numbers: Mapping[str, float]) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name) | ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="item")):
            return numbers[name]
        case ast.JoinedStr(values=parts):
            return "".join(_value(part, numbers) for part in parts)
        case ast.FormattedValue(value=inner, format_spec=specification):
            return format(_value(inner, numbers), _value(specification, numbers) if specification else "")
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(template)), attr="format"), args=arguments):
            return template.format(*(_value(argument, numbers) for argument in arguments))
    raise ValueError("only the script could work this out")


def _number(value: Any) -> Any:
    """Return the value as a number. Return None if it is none, or if reading it would wait for a GPU."""
    tensor = readable_one(value)
    if tensor is not None and tensor.is_cpu and tensor.numel() == 1:
        return tensor.item()
    numpy = sys.modules.get("numpy")
    is_numpys = numpy is not None and issubclass(type(value), numpy.number)
    return value if is_numpys or type(value) in (int, float, bool) else None
