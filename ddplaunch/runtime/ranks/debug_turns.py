"""`--debug`: gives the terminal to one stopped rank at a time, and holds back all other output meanwhile."""

import math
import time

from ...diagnose.errors import classify
from ...durations import format_duration
from ...protocol.probe import DebuggerLeft, DebuggerTurn, DebuggerWanted
from ...words import name_ranks
from ..loop import Loop
from ..reporting.output import Output
from .rank import Rank

_STEP_WAIT = 1.0  # a step that takes longer may be a collective, which needs the other stopped ranks to go on
_TOGETHER = 0.3  # ranks that stop within this time are taken in the order of their numbers
_POLL = 0.01


class DebugTurns:
    """The queue of ranks that are stopped in the debugger. Only the loop's thread enters it."""

    def __init__(self, loop: Loop, output: Output) -> None:
        self._loop, self._output = loop, output
        self._stopped: dict[Rank, DebuggerWanted] = {}  # in the order of their turns
        self._holder: Rank | None = None
        self._stepping: Rank | None = None
        self._next_turn_at = math.inf
        self._is_over = self._has_explained = False

    def wanted(self, rank: Rank, wish: DebuggerWanted) -> None:
        if self._is_over or (wish.traceback and classify(wish.traceback) == "gone"):  # it has only lost a peer
            self._tell(rank, may_prompt=False)
            return
        self._stopped[rank], rank.view.is_held = wish, True
        if rank is self._stepping:
            self._give(rank, is_new=False)
        elif not (self._holder or self._stepping) and self._next_turn_at == math.inf:
            self._next_turn_in(_TOGETHER, in_order=True)

    def left(self, rank: Rank, leaving: DebuggerLeft) -> None:
        if rank is not self._holder:
            return
        self._holder, wish = None, self._stopped.pop(rank)
        if leaving.how == "ended":
            rank.view.is_held = False
            self.end()
        elif leaving.how == "passing":
            self._stopped[rank] = wish
            self._pass(rank, leaving.to)
        else:
            rank.view.is_held = False
            self._stepping = rank if leaving.how == "stepping" else None
            self._next_turn_in(_STEP_WAIT if self._stepping else 0)

    def gone(self, rank: Rank) -> None:
        if rank is self._holder:
            self.left(rank, DebuggerLeft("running"))
        self._stopped.pop(rank, None)
        rank.view.is_held = False

    def end(self) -> None:
        self._is_over = True
        for rank in self._stopped:
            self._tell(rank, may_prompt=False)
            rank.view.is_held = False
        self._stopped, self._holder = {}, None
        self._output.relay.release()

    def _pass(self, rank: Rank, number: int | None) -> None:
        others = [peer for peer in self._stopped if number == peer.view.rank or (number == -1 and peer is not rank)]
        if not others:
            self._output.say(
                "no other rank has stopped" if number == -1 else f"rank {number} has not stopped", at_once=True
            )
        self._give(others[0] if others else rank, is_new=bool(others))

    def _next_turn_in(self, seconds: float, *, in_order: bool = False) -> None:
        self._next_turn_at = due = time.monotonic() + seconds

        def give_next() -> None:
            if self._next_turn_at != due or self._is_over:
                return
            self._next_turn_at, self._stepping = math.inf, None
            self._output.relay.release()
            if in_order:  # by rank, except that exceptions go before breakpoints, the earliest first
                turns = sorted(self._stopped.items(), key=lambda turn: -1 if turn[1].traceback else turn[0].view.rank)
                self._stopped = dict(turns)
            if self._stopped:
                self._give(next(iter(self._stopped)), is_new=True)

        self._loop.call_later(seconds, give_next)

    def _give(self, rank: Rank, *, is_new: bool) -> None:
        self._holder, self._stepping, self._next_turn_at = rank, None, math.inf
        self._output.relay.hold(except_for=rank.transcript)
        if is_new:
            self._output.say(self._introduction(rank), at_once=True)
        self._prompt_once_written(rank)

    def _prompt_once_written(self, rank: Rank) -> None:
        if not self._output.relay.is_screen_written:
            self._loop.call_later(_POLL, lambda: self._prompt_once_written(rank))
        elif rank is self._holder:
            self._tell(rank, may_prompt=True)

    def _introduction(self, rank: Rank) -> str:
        wish, others = self._stopped[rank], [peer.view.rank for peer in self._stopped if peer is not rank]
        text = f"rank {rank.view.rank} " + (
            "has raised; q ends the job." if wish.traceback else "is at a breakpoint; c continues it."
        )
        if others:
            text += f" Stopped too: {name_ranks(others)}. The command `rank` moves on."
        if math.isfinite(wish.group_timeout) and not self._has_explained:
            limit, self._has_explained = format_duration(wish.group_timeout), True
            text += f" Our clocks stand still, but torch's timeout ends a rank that waits in a collective for {limit}."
        return text

    def _tell(self, rank: Rank, *, may_prompt: bool) -> None:
        if rank.probe and rank.is_probed:
            rank.probe.channel.send(DebuggerTurn(may_prompt), wait=False)
