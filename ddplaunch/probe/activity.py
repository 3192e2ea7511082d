"""What the probe's thread can see of the script's progress between steps."""

import os
import sys
import threading
from time import monotonic
from typing import Any

from ..protocol import counters
from ..reaper import linux, tree
from . import stacks
from .connection import Connection
from .loaders import Loaders
from .torch_api import signs

_NETWORK_TRICKLE = 16_000  # bytes a second that a background thread may receive without it being progress
_BUSY_SHARE = 0.1
_LONG_WAIT = 1.0
_LONGEST_COMPILATION = 3600.0


def _cpu_seconds() -> float:
    return linux.main_thread_cpu_seconds(with_threads_named="pt_autograd")  # these threads run a GPU's backward


class ActivitySigns:
    """Signs of progress between steps. Any thread may call `worked` and `result_collected`; the probe's the rest."""

    def __init__(self, connection: Connection, loaders: Loaders) -> None:
        self._connection, self._loaders = connection, loaders
        self._tally, self._counters = (0, 0), list[float]()
        self._compiling: tuple[float, float, float] | None = None  # (start, last look, CPU time at that look)
        self.moved(0.0)

    def worked(self, *_: Any, **__: Any) -> None:
        """What other threads do and print is no progress, unless the main thread is what drives them."""
        if threading.current_thread() is threading.main_thread():
            self._connection.page.values[counters.OWN_WORK] += 1

    def result_collected(self, future: Any, *_: Any, **__: Any) -> None:
        if future.done():
            self.worked()

    def moved(self, now: float) -> None:
        self._position: object = None
        self.still_since = now
        self._is_in_wait = False
        self._cpu: tuple[float, float] | None = None
        self._network: tuple[float, dict[int, int]] | None = None
        self._connection.page.values[counters.DEBUGGING] = 0

    def look(self) -> None:
        values, now = self._connection.page.values, monotonic()
        if (tally := (len(sys.modules), self._loaders.batches)) != self._tally:
            self._tally = tally
            values[counters.SEEN_WORK] += 1
        before, self._counters = self._counters, list(values[: counters.SEEN_WORK])
        if before != self._counters:
            self.moved(now)
        else:
            main_thread = threading.main_thread().ident or 0
            self.sample(stacks.of_threads(main_thread, others=False)[main_thread], now)

    def sample(self, stack: list[signs.Position], now: float) -> None:
        """Look for progress in the main thread's stack. Call this while no counter moves."""
        values = self._connection.page.values
        position = [(frame.code, frame.instruction) for frame in stack]
        if position != self._position:
            # However long a rank has waited for others, its own time begins when that wait ends.
            has_ended_a_wait = self._is_in_wait and self.still(now) >= _LONG_WAIT
            # Without hooks no step is seen, so any movement has to pass for one.
            if has_ended_a_wait or (self._connection.settings.level == "basic" and self._position is not None):
                values[counters.SEEN_WORK] += 1
            self._position, self.still_since = position, now
            self._is_in_wait = signs.blocking_call(stack) is not None
        self._cpu = self._cpu or (now, _cpu_seconds())
        values[counters.DEBUGGING] = signs.is_debugging(stack)
        if self._is_compiling(stack, now) or self._is_downloading(stack, now):
            values[counters.SEEN_WORK] += 1

    def _is_compiling(self, stack: list[signs.Position], now: float) -> bool:
        """Whether the stack is in a compiler, while this process or one below it uses a core."""
        if not signs.is_compiling(stack):
            self._compiling = None
            return False
        family = [os.getpid(), *(process.pid for process in tree.descendants(os.getpid()))]
        cpu = sum(map(linux.cpu_seconds, family))
        began, then, cpu_then = self._compiling or (now, now, cpu)
        if now - then < _LONG_WAIT:
            self._compiling = began, then, cpu_then
            return then == now
        self._compiling = began, now, cpu
        return abs(cpu - cpu_then) > _BUSY_SHARE * (now - then) and now - began < _LONGEST_COMPILATION

    def _is_downloading(self, stack: list[signs.Position], now: float) -> bool:
        if self._network and now < self._network[0] + 0.5:
            return False
        previous, self._network = self._network, (now, linux.tcp_bytes_received())
        if previous is None:
            return False
        # NCCL's and the store's sockets never fall silent, so a trickle counts only on the one that is waited for.
        received = {fd: total - previous[1].get(fd, 0) for fd, total in self._network[1].items()}
        awaited = signs.socket_being_read(stack)
        is_arriving = awaited is not None and received.get(awaited, 0) != 0
        return is_arriving or sum(received.values()) > _NETWORK_TRICKLE * (now - previous[0])

    def still(self, now: float) -> float:
        return now - self.still_since if self._position is not None else 0.0

    def is_busy(self, now: float) -> bool:
        """Whether the script has used a core since this was last asked."""
        previous, self._cpu = self._cpu, (now, _cpu_seconds())
        return previous is None or self._cpu[1] - previous[1] > _BUSY_SHARE * (now - previous[0])
