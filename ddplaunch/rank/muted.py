"""Keeps the last lines that a script printed after silencing `print` on this rank."""

import builtins
import contextlib
import functools
import os
import sys
from collections import deque
from types import FunctionType
from typing import Any

from .cuda import plain_tensor
from .stacks import OWN_FOLDER

_PLAIN = (str, int, float, bool, type(None))
_LOOKS_AT_CALLER = {"_getframe", "currentframe", "stack", "extract_stack"}


class MutedOutput:
    def __init__(self) -> None:
        self._print: Any = builtins.print
        self._stdout: Any = sys.stdout
        self._calls: deque[tuple[str, int, list[object]]] = deque(maxlen=5)
        self._written: deque[str] = deque(maxlen=40)

    def notice_muting(self) -> None:
        if builtins.print is not self._print:
            self._listen_to_print(builtins.print)
        if sys.stdout is not self._stdout:
            self._stdout = sys.stdout
            with contextlib.suppress(AttributeError, ValueError):
                if sys.stdout.name == os.devnull and "write" not in vars(sys.stdout):
                    self._listen_to_file(sys.stdout)

    def _listen_to_print(self, replacement: Any) -> None:
        self._print = replacement
        if not isinstance(replacement, FunctionType) or replacement.__code__.co_filename.startswith(OWN_FOLDER):
            return
        if _LOOKS_AT_CALLER & set(replacement.__code__.co_names):  # it would find us there
            return
        is_compiling = getattr(sys.modules.get("torch.compiler"), "is_compiling", bool)
        remember = self._remember

        @functools.wraps(replacement)
        def listening(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                remember(args)
            return replacement(*args, **kwargs)

        if builtins.print is replacement:  # the script may have changed it again meanwhile
            builtins.print = self._print = listening

    def _remember(self, args: tuple[Any, ...]) -> None:
        with contextlib.suppress(Exception):
            caller = sys._getframe(2)
            self._calls.append((caller.f_code.co_filename, caller.f_lineno, [_cheap(value) for value in args]))

    def _listen_to_file(self, file: Any) -> None:
        def write(text: str) -> int:
            self._written.append(text)
            return len(text)

        file.write = write

    def lines(self) -> list[str]:
        """Each as "file:line<tab>text", where the place is known."""
        printed = [
            f"{os.path.basename(path)}:{line}\t{' '.join(map(str, args))}" for path, line, args in list(self._calls)
        ]
        written = [f"\t{line}" for line in "".join(map(str, list(self._written))).splitlines()[-5:]]
        return [line[:300] for line in printed + written]


def _cheap(value: Any) -> object:
    """What to keep of an argument. Formatting it could wait for the GPU, and holding it could pin memory."""
    if isinstance(value, _PLAIN):
        return value
    if type(value) is dict and len(value) <= 20:
        return {key: _cheap(item) for key, item in value.items() if type(item) is not dict}
    tensor = plain_tensor(value)
    if tensor is not None and tensor.is_cpu and tensor.numel() == 1:
        return tensor.item()
    return value if type(value).__module__ == "numpy" and not getattr(value, "ndim", 1) else f"<{type(value).__name__}>"
