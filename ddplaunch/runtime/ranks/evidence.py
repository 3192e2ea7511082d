"""Answers node 0's request for fresh evidence from this node's ranks."""

from collections.abc import Callable

from ...protocol.cluster import EvidenceRequest
from ...protocol.frames import Frame
from ...protocol.observations import Fact, RankView
from ..loop import Loop
from . import autopsy
from .rank import Rank

_ANSWER_WAIT, _HISTORY_WAIT = 0.8, 3.0


def _is_known(view: RankView) -> bool:
    return bool(view.frames and view.evidence and view.evidence.recorder == "read")


class EvidenceCollection:
    """One request for evidence. The loop's thread owes it a `check` whenever a probe has answered or gone."""

    def __init__(self, loop: Loop, request: EvidenceRequest, ranks: list[Rank], on_done: Callable[[int], None]) -> None:
        self._loop, self._request, self._on_done = loop, request, on_done
        self._suspect = next((rank for rank in ranks if rank.view.rank == request.suspect), None)
        self._asked = [rank for rank in ranks if rank.is_probed and not (request.final and _is_known(rank.view))]
        self._ranks, self._is_waiting, self._is_looking_closer, self._is_done = ranks, True, False, False
        for rank in self._asked:
            if rank.probe:
                rank.probe.ask("full_evidence")
        living = [rank for rank in ranks if rank.view.joined and not (rank.view.stopped or rank.collective_history)]
        self._historians = [rank.probe for rank in living if rank.probe and request.explains]
        for probe in self._historians:
            probe.ask("history")
        loop.call_later(_ANSWER_WAIT, self._stop_waiting)
        loop.call_later(_HISTORY_WAIT, self._give_up_on_histories)
        self.check()

    @property
    def _silent(self) -> list[Rank]:
        return [rank for rank in self._asked if rank.probe and rank.probe.owes("full_evidence")]

    def check(self) -> None:
        if not self._silent:
            self._stop_waiting()
        self._finish()

    def _give_up_on_histories(self) -> None:
        self._historians = []
        self._finish()

    def _finish(self) -> None:
        is_owed = any(probe.owes("history") for probe in self._historians)
        if not (self._is_waiting or self._is_looking_closer or is_owed or self._is_done):
            self._is_done = True
            if self._request.explains:
                for rank in self._ranks:
                    rank.view.history = autopsy.history_of(rank)
            self._on_done(self._request.number)

    def _stop_waiting(self) -> None:
        if not self._is_waiting:
            return
        self._is_waiting, silent = False, self._silent
        if self._request.final:
            self._is_looking_closer = True
            self._loop.in_thread(lambda: autopsy.look_closer(self._suspect, silent), self._take_closer_look)
        self._finish()

    def _take_closer_look(self, seen: tuple[dict[Rank, list[Frame]], list[Fact]] | None) -> None:
        stacks, notes = seen or ({}, [])
        for rank, frames in stacks.items():
            autopsy.keep_stack(rank, frames)
        if self._suspect:
            self._suspect.view.notes = notes
        self._is_looking_closer = False
        self._finish()
