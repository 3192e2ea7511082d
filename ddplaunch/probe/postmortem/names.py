"""Finds the script's models and names their parts, from its frames and never from the heap. It reads no tensor."""

import inspect
import itertools
import sys
from collections.abc import Iterable
from typing import Any

from ...origins import OWN_FOLDER, is_user_file
from .. import stacks
from ..torch_api import private

_WIDEST = 200


def modules_in_sight(known: Iterable[Any], stack: stacks.LiveStack | None = None) -> list[Any]:
    """The known modules, and those in the variables of a stack, by default this thread's, or one step from them."""
    values = list(vars(sys.modules["__main__"]).values())
    for frame, _ in stack or stacks.walk(sys._getframe(1)):
        if is_user_file(frame.f_code.co_filename):
            values += list(frame.f_globals.values())
        if not frame.f_code.co_filename.startswith(OWN_FOLDER):
            variables = stacks.variables_of(frame)
            values += [*variables.values(), attributes_of(variables.get("self"))]
    for value in values.copy():
        if type(value) in (dict, list, tuple):
            values += itertools.islice(value.values() if type(value) is dict else value, _WIDEST)
    module_class = sys.modules["torch"].nn.Module
    modules = (item for item in (*known, *values) if issubclass(type(item), module_class) and "training" in vars(item))
    return list({id(module): module for module in modules}.values())


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the value's attributes, without running a `__getattr__` of the script's."""
    return dict(vars(value)) if inspect.getattr_static(value, "__dict__", None) is not None else {}


def names_by_id(roots: list[Any]) -> dict[int, str]:
    """Name all modules and parameters of these models, each as the largest model that holds it calls it."""
    base = sys.modules["torch"].nn.Module
    names: dict[int, str] = {}
    modules = {id(part): part for root in roots for part in base.modules(root)}
    for root in roots:
        for name, part in (*base.named_modules(root), *base.named_parameters(root)):
            words = [word for word in name.split(".") if word not in private.WRAPPER_NAMES]
            name = ".".join(words[1:] if words[:1] == ["module"] else words)
            names[id(part)] = max(name, names.get(id(part), ""), key=len)
    for key, module in modules.items():
        names[key] = names[key] or type(module).__name__
        for forms in private.fsdp_forms(module):
            names |= {id(form): names[id(known)] for form in forms for known in forms if id(known) in names}
    return names
