"""A probe's connection to the supervisor, and the means to hook into the script's libraries safely."""

import contextlib
import faulthandler
import functools
import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from ..process import linux
from ..wire import Channel
from .importhook import ImportHook
from .pulse import Pulse
from .settings import Settings
from .stacks import drop_catching_frame

Hook = Callable[..., object]


class Link:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pulse = Pulse()
        self.channel: Channel | None = None  # none while dormant: in the template, a loader worker, any fork
        self.is_child = settings.role == "child"
        self.rank = settings.rank
        self.imports = ImportHook()
        self._broken: set[Hook] = set()
        self._unreported: list[str] = []
        self._set_eval_frame: Callable[[Any], Any] = lambda callback: None
        self._eval_frame: Any = None
        self.on_import("torch", self._hide_hooks_from_compiler)

    def connect(self, rank: int) -> None:
        channel = Channel.connect(self.settings.socket, timeout=60)
        pulse_fd, dump_fd = Pulse.create_file(), linux.anonymous_file()
        self.pulse, self.rank, self.channel = Pulse(pulse_fd), rank, channel
        hello = {"event": "hello", "pid": os.getpid(), "attempt": self.settings.attempt, "rank": self.settings.rank}
        channel.send(hello | {"worker": rank if self.is_child else None}, [pulse_fd, dump_fd])
        os.close(pulse_fd)
        if self.is_child or not faulthandler.is_enabled():
            faulthandler.enable(dump_fd)  # all threads, since gloo and NCCL abort from threads without Python
        if linux.DUMP_SIGNAL:
            faulthandler.register(linux.DUMP_SIGNAL, dump_fd, all_threads=False)
        while self._unreported:
            self.degraded(self._unreported.pop())

    def forked(self) -> None:
        if self.channel:
            self.channel.close()
        self.imports.probe_thread = 0
        self.channel, self.pulse, self.is_child = None, Pulse(), True

    def send(self, event: str, **fields: object) -> None:
        if self.channel:
            self.channel.send({"event": event, **fields})

    def degraded(self, what: str) -> None:
        if self.channel:
            self.send("degraded", what=what)
        else:
            self._unreported.append(what)

    def on_import(self, module: str, hook: Hook) -> None:
        self.imports.after(module, functools.partial(self.safely, hook))

    def safely(self, hook: Hook, *args: Any, **kwargs: Any) -> Any:
        """Run a hook of ours unseen by torch.compile. If it fails it is switched off, and the job goes on."""
        if self._broken and hook in self._broken:
            return None
        compiler = self._set_eval_frame(None)
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            # The script's signal handlers can raise inside our frames, a timeout alarm for one. That is theirs.
            if _raised_by_signal_handler(error):
                raise
            self._broken.add(hook)
            self.degraded(f"{getattr(hook, '__qualname__', hook)}: {error!r}")
            return None
        finally:
            if compiler is not None:
                self._set_eval_frame(compiler)

    def wrap(self, owner: Any, name: str, before: Hook | None = None, after: Hook | None = None) -> None:
        """Call `before` and `after` with the arguments of every call of `owner.name`; `after` even if it raises."""
        original, safely = getattr(owner, name), self.safely

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                if before:
                    safely(before, *args, **kwargs)
                return original(*args, **kwargs)
            except BaseException as error:
                drop_catching_frame(error)
                raise
            finally:
                if after:
                    safely(after, *args, **kwargs)
                del args, kwargs  # an exception keeps this frame, and must not keep them through it

        setattr(owner, name, wrapper)

    def _hide_hooks_from_compiler(self, torch: Any) -> None:
        self._eval_frame = torch._C._dynamo.eval_frame
        (wrapper,) = (code for code in Link.wrap.__code__.co_consts if hasattr(code, "co_name"))
        self.hide_from_compiler(wrapper)
        self.hide_from_compiler(Link.safely.__code__)
        self._set_eval_frame = self._eval_frame.set_eval_frame

    def hide_from_compiler(self, code: CodeType) -> None:
        frames = self._eval_frame
        if hasattr(frames, "set_code_exec_strategy"):
            actions = frames._FrameAction
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
        elif frames:
            frames.skip_code(code)


def _raised_by_signal_handler(error: Exception) -> bool:
    signal = sys.modules["signal"]
    handlers = set()
    for signum in signal.valid_signals():
        with contextlib.suppress(ValueError):
            handlers.add(getattr(signal.getsignal(signum), "__code__", None))
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code not in handlers:
        entry = entry.tb_next
    return entry is not None
