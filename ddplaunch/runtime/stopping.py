"""Ends an attempt's processes: checkpoints first, then a signal, then SIGKILL, then a sweep."""

import math
import signal
import time
from collections.abc import Callable

from ..protocol import counters
from .crew import Crew
from .keeper_link import Child, Swept
from .node import Node
from .open_writes import OpenWrite
from .save_watch import SaveWatch

_AFTER_SAVE = 0.25  # for the rename, or the second file, that often follows a write
_FURTHER_SAVES, _MOST_FURTHER_FILES = 1.0, 3
_SHARE_FOR_UNSEEN_WRITES = 1 / 3
_QUIET_EXIT = 2.0  # a rank that is on its way out is left to it until it has been idle this long
_HELPERS_AFTER_SUCCESS = 1.0
_MENTION_AFTER = 1.5


def stop(node: Node, crew: Crew, spare: list[Child], *, succeeded: bool) -> Swept:
    crew.freeze()
    node.relay.never_block = True

    def hurry() -> bool:
        return node.interrupts.is_urgent or node.keeper.is_dead

    patience = _HELPERS_AFTER_SUCCESS
    if not succeeded:
        saves = SaveWatch(node, crew)
        with saves.watching():
            _await_checkpoints(node, crew, saves)
            _signal_and_wait(node, crew, saves)
        saves.warn_if_cut_short()
        whole_groups = node.spec.program.kind == "executable"
        patience = max(saves.deadline - time.monotonic(), 0.0) if whole_groups else 0.0
    swept = node.keeper.sweep(spare, [seat.child for seat in crew.seats], patience, hurry)
    crew.close()
    node.relay.never_block = False
    return swept


def _announce_signal(crew: Crew, coming: bool) -> None:
    for rank in crew.all_ranks:
        if rank.probe:
            rank.probe.page.values[counters.SIGNAL_COMING] = coming


def _await_checkpoints(node: Node, crew: Crew, saves: SaveWatch) -> None:
    """Every rank is held back, not just the writer: a distributed checkpoint needs them all."""
    began = time.monotonic()
    awaited: set[OpenWrite] = set()

    def wait_while(is_writing: Callable[[float], bool], most: float = math.inf) -> None:
        def is_done() -> bool:
            return node.interrupts.is_urgent or not is_writing(time.monotonic()) or saves.is_time_up()

        node.loop.until(is_done, most, poll=0.005)

    def is_unseen_write_going(now: float) -> bool:
        """One that is only a guess gets a part of the time, and the ranks keep the rest for their own ending."""
        going = awaited.intersection(saves.unseen)
        if now - began < min(node.spec.shutdown_timeout * _SHARE_FOR_UNSEEN_WRITES, 600):
            return bool(going)
        return node.spec.outwaits_saves and any(map(saves.is_a_save, going))

    # Only for those that had begun: a script may save without a pause.
    wait_while(lambda now: any(rank.is_saving(now, 0.0) and rank.saved_at < began for rank in crew.all_ranks))
    for _ in range(_MOST_FURTHER_FILES):
        wait_while(lambda now: any(rank.is_saving(now, _AFTER_SAVE) for rank in crew.all_ranks), _FURTHER_SAVES)
        # A save to memory, as Lightning's, is followed by its writing.
        unseen = set(saves.unseen) - awaited
        if not unseen:
            break
        awaited |= unseen
        saves.mention(min(unseen).path)
        wait_while(is_unseen_write_going)
        wait_while(lambda now: True, _AFTER_SAVE)
    # A write that begins from here on waits for the signal before it opens its file.
    _announce_signal(crew, True)
    wait_while(lambda now: any(rank.is_saving(now, 0.0) for rank in crew.all_ranks))


def _signal_and_wait(node: Node, crew: Crew, saves: SaveWatch) -> None:
    saves.signal_sent()
    received = node.interrupts.signum
    signum = received if received in node.spec.stop_signals else signal.SIGTERM
    leaving = [seat for seat in crew.seats if seat.rank.view.alive and seat.rank.view.ending and not received]
    crew.signal([seat for seat in crew.seats if seat not in leaving], signum)
    started = time.monotonic()
    mentioned = False
    while any(not seat.child.is_over for seat in crew.seats) or crew.workers.living:
        now = time.monotonic()
        if saves.is_time_up() or node.interrupts.is_urgent or node.keeper.is_dead:
            return
        if now - started > 0.1:
            _announce_signal(crew, False)
            for seat in list(leaving):
                seat.rank.observe(now)
                if seat.rank.clock.quiet >= _QUIET_EXIT or node.interrupts.signum:
                    leaving.remove(seat)
                    crew.signal([seat], signum)
        if now - started > _MENTION_AFTER and not mentioned and not saves.is_writing:
            mentioned = True
            hint = "Ctrl-C again" if received == signal.SIGINT else "Ctrl-C twice"
            node.say(f"waiting up to {max(saves.deadline - now, 0):.0f}s for the ranks to exit; {hint} kills them now")
        node.loop.turn(min(saves.deadline, now + 0.1) if now < saves.deadline else now + 0.1)
