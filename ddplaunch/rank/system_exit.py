"""Sees the `SystemExit` that ends a script, for which the interpreter calls no hook.

All that it does is read the exception's `code`, while the frames are still there. So that attribute is watched.
"""

import ctypes
import gc
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

from . import stacks


def watch(on_final_exit: Callable[[SystemExit], object]) -> None:
    slot: Any = vars(SystemExit)["code"]

    def read_code(error: SystemExit) -> object:
        if sys._getframe().f_back is None:  # no Python is asking
            on_final_exit(error)
        return slot.__get__(error)

    (attributes,) = gc.get_referents(vars(SystemExit))  # a built-in class refuses setattr
    attributes["code"] = property(read_code, slot.__set__, slot.__delete__, slot.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def stack_of(error: SystemExit) -> stacks.LiveStack:
    entry = _traceback_of(error)
    if entry is None:
        return []
    callers = entry.tb_frame.f_back  # its own traceback begins where it last passed a `with` or `finally`
    return (stacks.walk(callers) if callers else []) + list(traceback.walk_tb(entry))


def _traceback_of(error: SystemExit) -> TracebackType | None:
    """Before Python 3.12 the interpreter holds it apart from an exception that nothing has caught."""
    if error.__traceback__:
        return error.__traceback__
    for generation in range(3):  # it is most likely among the youngest objects
        for entry in gc.get_objects(generation):
            if type(entry) is TracebackType and is_of_the_script(entry) and entry.tb_lasti == entry.tb_frame.f_lasti:
                return entry
    return None


def is_of_the_script(entry: TracebackType) -> bool:
    """Whether a traceback begins in the interpreter's outermost frame."""
    top = entry.tb_frame
    is_script = top.f_code.co_name == "<module>" and top.f_globals.get("__name__") == "__main__"
    return top.f_back is None and (is_script or top.f_code.co_name == "_run_module_as_main")
