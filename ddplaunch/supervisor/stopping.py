"""Ends an attempt's processes: checkpoints first, then a signal, then SIGKILL, then a sweep."""

import signal
import time

from ..process import open_writes
from ..rank import pulse
from .crew import Crew
from .keeper_link import Child, Swept
from .node import Node

_AFTER_SAVE = 0.25  # for the rename, or the second file, that often follows a write
_FURTHER_SAVES = 1.0
_LOOK_FOR_WRITES, _SHARE_FOR_UNSEEN_WRITES = 1.0, 1 / 3
_QUIET_EXIT = 2.0  # a rank that is on its way out is left to it until it has been idle this long
_HELPERS_AFTER_SUCCESS = 1.0
_MENTION_AFTER = 1.5


def stop(node: Node, crew: Crew, spare: list[Child], *, succeeded: bool) -> Swept:
    crew.freeze()
    node.relay.never_block = True
    deadline = time.monotonic() + node.spec.shutdown_timeout

    def hurry() -> bool:
        return node.interrupts.is_urgent or node.keeper.is_dead

    patience = _HELPERS_AFTER_SUCCESS
    if not succeeded:
        _await_checkpoints(node, crew, deadline)
        _signal_and_wait(node, crew, deadline)
        whole_groups = node.spec.program.kind == "executable"
        patience = max(deadline - time.monotonic(), 0.0) if whole_groups else 0.0
    swept = node.keeper.sweep(spare, [seat.child for seat in crew.seats], patience, hurry)
    crew.close()
    node.relay.never_block = False
    return swept


def _announce_signal(crew: Crew, coming: bool) -> None:
    for rank in crew.all_ranks:
        if rank.probe:
            rank.probe.pulse.values[pulse.SIGNAL_COMING] = coming


def _await_checkpoints(node: Node, crew: Crew, deadline: float) -> None:
    """Every rank is held back, not just the writer: a distributed checkpoint needs them all."""

    def wait_for_writes(afterglow: float, most: float) -> None:
        def is_clear() -> bool:
            now = time.monotonic()
            return node.interrupts.is_urgent or not any(rank.is_saving(now, afterglow) for rank in crew.all_ranks)

        node.loop.until(is_clear, min(most, deadline - time.monotonic()), poll=0.005)

    if writers := [rank.view.rank for rank in crew.all_ranks if rank.is_saving(time.monotonic(), 0.0)]:
        node.say(f"stopping once rank {writers[0]} has written its checkpoint")
    wait_for_writes(0.0, node.spec.shutdown_timeout)
    _await_unseen_writes(node, crew, deadline)
    wait_for_writes(_AFTER_SAVE, _FURTHER_SAVES)
    # A write that begins from here on waits for the signal before it opens its file.
    _announce_signal(crew, True)
    wait_for_writes(0.0, node.spec.shutdown_timeout)


def _await_unseen_writes(node: Node, crew: Crew, deadline: float) -> None:
    """These are only a guess, so they get a part of the time, and the ranks keep the rest for their own ending."""
    pids = [seat.child.pid for seat in crew.seats if seat.child.pid and not seat.child.is_over]
    if writes := node.loop.offload(lambda: open_writes.find(pids), _LOOK_FOR_WRITES):  # a file system may hang
        most = min(node.spec.shutdown_timeout * _SHARE_FOR_UNSEEN_WRITES, deadline - time.monotonic(), 600)
        until = time.monotonic() + most

        def wait() -> None:
            while time.monotonic() < until and any(write.is_under_way for write in writes):
                time.sleep(0.01)
            time.sleep(_AFTER_SAVE)

        node.say(f"stopping once {writes[0].path} is written")
        node.loop.offload(wait, most, lambda: node.interrupts.is_urgent)


def _signal_and_wait(node: Node, crew: Crew, deadline: float) -> None:
    received = node.interrupts.signum
    signum = received if received in node.spec.stop_signals else signal.SIGTERM
    leaving = [seat for seat in crew.seats if seat.rank.view.alive and seat.rank.view.ending and not received]
    crew.signal([seat for seat in crew.seats if seat not in leaving], signum)
    started = time.monotonic()
    mentioned = False
    while any(not seat.child.is_over for seat in crew.seats) or crew.workers.living:
        now = time.monotonic()
        if now >= deadline or node.interrupts.is_urgent or node.keeper.is_dead:
            return
        if now - started > 0.1:
            _announce_signal(crew, False)
            for seat in list(leaving):
                seat.rank.observe(now)
                if seat.rank.clock.quiet >= _QUIET_EXIT or node.interrupts.signum:
                    leaving.remove(seat)
                    crew.signal([seat], signum)
        if now - started > _MENTION_AFTER and not mentioned:
            mentioned = True
            hint = "Ctrl-C again" if received == signal.SIGINT else "Ctrl-C twice"
            node.say(f"waiting up to {deadline - now:.0f}s for the ranks to exit; {hint} kills them now")
        node.loop.turn(min(deadline, now + 0.1))
