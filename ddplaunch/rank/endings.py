"""Records how the script ends: its exception or its exit line, and what was not finite there."""

import builtins
import math
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from ..observations import Ending
from . import stacks
from .cuda import Cuda, plain_tensor
from .link import Link
from .muted import MutedOutput

_LONGEST_TRACEBACK = 20_000
_LARGEST_INSPECTED = 1 << 16
_GPU_READ_LIMIT = 0.2


class Endings:
    def __init__(self, link: Link, cuda: Cuda, muted: MutedOutput, script_ended: Callable[[Ending], None]) -> None:
        self._link, self._cuda, self._muted, self._script_ended = link, cuda, muted, script_ended
        self.forget()
        link.wrap(sys, "exit", before=self._exit_called)
        link.wrap(type(builtins.exit), "__call__", before=self._quit_called)
        link.wrap(os, "_exit", before=self._hard_exit_called)
        # The interpreter calls this first when the script is over. Unlike sys.excepthook, scripts leave it alone.
        link.wrap(threading, "_shutdown", before=self._interpreter_leaving)
        if sys.version_info < (3, 11):  # where a wrapper cannot take its frame out of a passing traceback
            sys.excepthook = _print_without_our_frames

    def forget(self) -> None:
        self._requested: Ending | None = None
        self._top_level: FrameType | None = None
        self._over = False

    def note_stack(self, stack: list[stacks.Position]) -> None:
        """Keep the script's top frame: after `raise SystemExit`, it alone still knows the line."""
        if not self._over and not self._link.is_child:
            self._top_level = next((at.detail for at in stack if isinstance(at.detail, FrameType)), self._top_level)

    @property
    def knows_top_level(self) -> bool:
        return self._top_level is not None or self._link.is_child

    def _quit_called(self, _quitter: object, code: object = None) -> None:
        self._exit_called(code)

    def _exit_called(self, code: object = None) -> None:
        if self._link.channel and threading.current_thread() is threading.main_thread():
            self._requested = self._describe_exit(code, stacks.walk(sys._getframe()), sys.exc_info()[1])

    def _hard_exit_called(self, status: int) -> None:
        if self._link.channel and not self._over:
            self.finish(self._describe_exit(status, stacks.walk(sys._getframe()), sys.exc_info()[1]))

    def _interpreter_leaving(self) -> None:
        if not self._link.channel or self._over:
            return
        error = getattr(sys, "last_value", None)
        if error is not None and _ended_the_script(error):
            self.finish(self.describe_exception(error))
        elif self._requested:
            self.finish(self._requested)
        else:
            stack = [(self._top_level, self._top_level.f_lineno)] if self._top_level else []
            ending = self._describe_exit(None, stack, None)
            ending.how = "returned"
            self.finish(ending)

    def child_finished(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit):
            self.finish(self._requested or self.describe_exception(error))
        else:
            self.finish(self.describe_exception(error) if error else Ending("returned", at=time.monotonic()))

    def finish(self, ending: Ending) -> None:
        self._over, self._top_level = True, None
        self._script_ended(ending)

    def _describe_exit(self, code: object, stack: stacks.LiveStack, handled: BaseException | None) -> Ending:
        number = code & 0xFF if isinstance(code, int) else int(code is not None)
        ending = self.describe_exception(handled) if handled and number else Ending("exit", at=time.monotonic())
        ending.how, ending.code, ending.muted = "exit", number, self._muted.lines()
        if any(frame.user for frame in stacks.describe(stacks.positions(stack))):
            ending.frames, ending.non_finite = (
                stacks.describe(stacks.positions(stack)),
                self._non_finite(stack, wait=bool(number)),
            )
        if isinstance(code, str):
            ending.headline = code[:500]
        return ending

    def describe_exception(self, error: BaseException, *, in_flight: bool = False) -> Ending:
        stack = list(traceback.walk_tb(error.__traceback__))
        if isinstance(error, SystemExit):
            return self._describe_exit(error.code, stack, None)
        summary = _without_our_frames(traceback.TracebackException.from_exception(error))
        text = "".join(summary.format())
        lines = [line for line in summary.format_exception_only() if not line.startswith(" ")]
        ending = Ending("raised", 1, "".join(lines).strip()[:2000], text[-_LONGEST_TRACEBACK:], at=time.monotonic())
        ending.frames, ending.muted = stacks.describe(stacks.positions(stack)), self._muted.lines()
        if not in_flight:
            ending.non_finite = self._non_finite(stack, wait=False)
            ending.unused_parameters = _unused_parameters(text, stack)
        return ending

    def _non_finite(self, stack: stacks.LiveStack, *, wait: bool) -> list[str]:
        found: dict[str, str] = {}

        def keep(name: str, value: float) -> None:
            if not math.isfinite(value):
                found.setdefault(name, str(float(value)))

        own_frames = [frame for frame, _ in stack if stacks.is_user_file(frame.f_code.co_filename)]
        for frame in own_frames[:-3:-1]:
            for name, value in _named_values(dict(frame.f_locals)):
                tensor = plain_tensor(value) if "torch" in type(value).__module__ else None
                if issubclass(type(value), float) or type(value).__name__ in ("float32", "float16"):
                    keep(name, value)
                elif tensor is None or not tensor.is_floating_point() or tensor.is_sparse or tensor.is_nested:
                    continue
                elif tensor.numel() == 1 and (tensor.is_cpu or wait):
                    self._cuda.read(tensor, keep, name)
                elif tensor.is_cpu and tensor.numel() <= _LARGEST_INSPECTED and _has_nan(tensor):
                    found.setdefault(name, "a tensor with nan")
        deadline = time.monotonic() + _GPU_READ_LIMIT
        while wait and not self._cuda.deliver() and time.monotonic() < deadline:
            time.sleep(0.005)
        names = sorted(found, key=lambda name: "nan" not in found[name])
        return [f"{name} = {found[name]}" for name in names if name not in ("nan", "inf", "NaN")][:8]


def _ended_the_script(error: BaseException) -> bool:
    """pytest, embedded consoles and C extensions set `sys.last_value` too, for exceptions that ended nothing."""
    if error.__traceback__ is None:
        return isinstance(error, SyntaxError) and error.filename == os.path.abspath(sys.argv[0])
    top = error.__traceback__.tb_frame
    is_script = top.f_code.co_name == "<module>" and top.f_globals.get("__name__") == "__main__"
    return top.f_back is None and (is_script or top.f_code.co_name == "_run_module_as_main")


def _has_nan(tensor: Any) -> bool:
    return bool(tensor.numel() and tensor.untyped_storage().size() and tensor.detach().float().isnan().any())


def _named_values(variables: dict[str, Any]) -> list[tuple[str, Any]]:
    pairs = list(variables.items())
    for name, value in variables.items():
        if type(value) is dict and len(value) <= 50 and not name.startswith("__"):
            pairs += [(f"{name}[{key!r}]", item) for key, item in value.items() if isinstance(key, str)]
    return pairs


def _unused_parameters(text: str, stack: stacks.LiveStack) -> list[str]:
    """DDP's error gives them by their position among the parameters that it averages."""
    listed = re.search(r"Parameter indices which did not receive grad for rank \d+:([\d ]+)", text)
    for frame, _ in reversed(stack):
        model: Any = frame.f_locals.get("self") if listed else None
        if listed and frame.f_code.co_filename.endswith("nn/parallel/distributed.py") and model is not None:
            parameters = model.module.named_parameters()
            names = [name for name, p in parameters if p.requires_grad and name not in model.parameters_to_ignore]
            return [names[index] for index in map(int, listed[1].split()) if index < len(names)]
    return []


def _without_our_frames(summary: traceback.TracebackException) -> traceback.TracebackException:
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(stacks.OWN_FOLDER)]
    for earlier in (summary.__cause__, summary.__context__):
        if earlier:
            _without_our_frames(earlier)
    return summary


def _print_without_our_frames(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    sys.stderr.write("".join(_without_our_frames(traceback.TracebackException(kind, error, trace)).format()))
