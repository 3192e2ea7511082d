"""Which calls into C give the same result in every rank, and touch nothing outside the process."""

import re
from types import FrameType, FunctionType, ModuleType
from typing import Any

_PURE_MODULES = {
    *("builtins", "abc", "ast", "bisect", "codecs", "collections", "contextvars", "functools", "heapq", "itertools"),
    *("json", "math", "opcode", "operator", "re", "sre", "stat", "string", "struct", "types", "typing", "unicodedata"),
    *("warnings", "weakref", "imp"),
}
_IMPURE_BUILTINS = {"print", "input", "breakpoint"}
_PURE_FUNCTIONS = {
    "posix": {
        *("fspath", "getcwd", "cpu_count", "sched_getaffinity", "uname", "getuid"),
        *("_path_normpath", "_path_splitroot_ex"),
    },
    "sys": {
        *("_getframe", "_getframemodulename", "intern", "exc_info", "exception", "audit", "getrecursionlimit"),
        *("setrecursionlimit", "getfilesystemencoding", "getfilesystemencodeerrors", "getdefaultencoding"),
        "_clear_type_descriptors",
    },
    "thread": {"allocate_lock", "get_ident", "acquire", "release", "locked", "__enter__", "__exit__"},
}
# A new ArgumentParser looks for translations, and at the terminal.
_FOR_HELP_TEXT, _HELP_MODULES = {"stat", "fileno", "isatty", "get_terminal_size"}, {"argparse", "gettext", "_colorize"}
# Each of these functions only sets or reads a flag in this process's memory.
_TORCHS_SWITCHES = re.compile(
    r"_[gs]et_(cu(blas|dnn)_(allow_\w+|benchmark|deterministic|enabled)|float32_matmul_precision|fp32_precision_[gs]etter)"
)
_LOOKS_AT_FILES = {"stat", "lstat", "readlink"}


def _module_of(function: Any) -> str:
    owner = function.__self__
    if isinstance(owner, ModuleType):
        return owner.__name__
    if owner is None:  # a static method
        return "builtins" if function.__name__ == "maketrans" else ""
    classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    owners = (kind for kind in classes if function.__name__ in vars(kind))
    overrides = (FunctionType, classmethod)  # Python overrides, which reached the C function through `super`
    return next((kind.__module__ for kind in owners if not isinstance(vars(kind)[function.__name__], overrides)), "")


def is_pure(function: Any, caller: FrameType) -> bool:
    """Whether this call into C is pure. In doubt it is not, which only makes the start colder."""
    module, name = _module_of(function).lstrip("_"), function.__name__
    if module in _PURE_MODULES:
        return name not in _IMPURE_BUILTINS
    if module == "torch._C" and _TORCHS_SWITCHES.fullmatch(name):
        return True
    if name in _FOR_HELP_TEXT and caller.f_back and caller.f_back.f_globals.get("__name__") in _HELP_MODULES:
        return True
    if module == "posix" and name in ("putenv", "unsetenv"):
        return caller.f_globals.get("__name__") == "os"  # for `os.environ`, where the name has been seen
    if module == "posix" and name in _LOOKS_AT_FILES:
        # These calls may only follow links. Whether a checkpoint exists, say, must be asked afresh after a restart.
        callers = (caller, caller.f_back)
        return any(frame and frame.f_code.co_name in ("resolve", "realpath", "_joinrealpath") for frame in callers)
    return name in _PURE_FUNCTIONS.get(module, ())
