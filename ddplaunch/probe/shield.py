"""Keeps the probe's code out of the script's sight, and its faults out of the script's way."""

import sys
from collections.abc import Callable
from time import monotonic
from types import CodeType
from typing import Any, TypeVar

from ..origins import OWN_FOLDER
from .torch_api import private

_FREE_RETRIES, _LONGEST_PAUSE = 8, 10.0  # an error may pass, as when the GPU was full for a moment
# After one of these errors, every CUDA call fails. A kernel of the script's is at fault, whoever calls next.
_STICKY_CUDA_ERRORS = ("device-side assert", "illegal memory access", "misaligned address", "launch failure")

Callback = Callable[..., Any]
_Function = TypeVar("_Function", bound=Callback)
_transparent_code: dict[CodeType, CodeType] = {}


def transparent(function: _Function) -> _Function:
    """Mark a function of ours that stands in the script's stack, so that torch.compile and warnings skip it.

    `warnings` looks past a frame if its file's name has both "importlib" and "_bootstrap", and has no other way to.
    """
    code = function.__code__
    if code not in _transparent_code:
        _transparent_code[code] = code.replace(co_filename=f"{code.co_filename} (skipped like importlib._bootstrap)")
    function.__code__ = _transparent_code[code]
    return function


@transparent
def drop_own_frames(error: BaseException) -> None:
    """Call before a bare `raise` in a wrapper, so that the script's traceback does not show the wrapper."""
    while error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename.startswith(OWN_FOLDER):
        error.__traceback__ = error.__traceback__.tb_next


class Shield:
    """Runs the probe's callbacks so that their faults never reach the script. Any thread may enter it."""

    def __init__(self, report_fault: Callable[[str], None]) -> None:
        self.report_fault = report_fault
        self._failing: dict[Callback, tuple[int, float]] = {}  # (failures in a row, when to try again)
        self._reported: set[str] = set()
        # `set_compiler` sets torch.compile's callback on this thread, and returns the previous one.
        self.set_compiler: Callable[[Any], Any] = lambda callback: None

    def hide_from_compiler(self, torch: Any) -> None:
        private.skip_in_compiler([*_transparent_code.values(), torch.compiler.is_dynamo_compiling.__code__])
        self.set_compiler = private.set_compiler

    def contain(self, error: Exception, callback: Callback) -> None:
        """Report a callback's fault, once. An exception that the script's signal handler raised in it goes on."""
        if is_from_signal_handler(error):
            raise error
        name = getattr(callback, "__qualname__", type(callback).__name__)
        is_sticky = any(words in repr(error) for words in _STICKY_CUDA_ERRORS)
        if name not in self._reported and not (is_sticky or sys.is_finalizing()):
            self._reported.add(name)
            self.report_fault(f"{name}: {error!r}")

    @transparent
    def safely(self, callback: Callback, /, *args: Any, **kwargs: Any) -> Any:
        """Run a callback unseen by torch.compile. If it fails the job goes on, and it is tried ever less often."""
        failures, retry_at = self._failing.get(callback, (0, 0.0)) if self._failing else (0, 0.0)
        if failures and monotonic() < retry_at:
            return None
        compiler = self.set_compiler(None)
        try:
            result = callback(*args, **kwargs)
            if failures:
                self._failing.pop(callback, None)
            return result
        except Exception as error:
            self.contain(error, callback)
            self._failing[callback] = failures + 1, monotonic() + min(max(failures - _FREE_RETRIES, 0), _LONGEST_PAUSE)
            return None
        finally:
            self.set_compiler(compiler)


def is_from_signal_handler(error: BaseException) -> bool:
    """The script's handlers can raise inside our frames, a timeout alarm for one. Such an exception is the script's.

    A handler, whatever kind of callable it is, has been given the frame that it interrupted.
    """
    entry = error.__traceback__
    while entry and entry.tb_next:
        interrupted, entry = entry.tb_frame, entry.tb_next
        values = list(entry.tb_frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value]
        if not entry.tb_frame.f_code.co_filename.startswith(OWN_FOLDER) and any(v is interrupted for v in values):
            return True
    return False
