"""Keeps the collector off what the template has made, or each rank would copy all the pages that it shares."""

import atexit
import contextlib
import functools
import gc
import io
import os
import sys
from collections.abc import Callable

from ..origins import is_user_module


class _SilenceAtTheEnd:
    """Closes stderr when Python frees it. nanobind, which Triton uses, would then list all that was kept as leaks."""

    def __init__(self) -> None:
        self._silence = functools.partial(os.dup2, os.open(os.devnull, os.O_WRONLY), 2)

    def __del__(self) -> None:
        self._silence()


class Freezer:
    """Freezes the template's objects. Make it before the probe and the script, so that its exit handler runs last."""

    def __init__(self, has_failed: Callable[[], bool]) -> None:
        self._has_failed = has_failed
        self._is_frozen = False
        self._never_freed: list[object] = [self]
        atexit.register(self._thaw)

    def freeze(self) -> None:
        self._is_frozen = True
        gc.freeze()

    def _thaw(self) -> None:
        """Undo the freeze at exit: a frozen object is never finalised, and a file that it holds is never flushed."""
        if not self._is_frozen:
            return
        if not self._has_failed():
            gc.unfreeze()
            return
        # Freeing the libraries would hold up a restart for a second. Python empties only the modules that it can find.
        vars(sys)["_ddplaunch_silence"] = _SilenceAtTheEnd()  # sys is emptied after the script's modules
        self._never_freed += [*sys.modules.values()]
        for name, module in list(sys.modules.items()):
            if name not in ("sys", "builtins", "__main__") and not is_user_module(module):
                del sys.modules[name]
        for file in [item for item in gc.get_objects() if issubclass(type(item), io.TextIOWrapper | io.BufferedWriter)]:
            with contextlib.suppress(OSError, ValueError):
                file.flush()
