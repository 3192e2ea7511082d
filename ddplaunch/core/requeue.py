"""Under --requeue: when to stop after the warning of the time limit, and whether to go back into the queue."""

from dataclasses import dataclass

from ..protocol.node_facts import Requeueing, TimeLimitNear
from ..protocol.verdicts import Verdict
from .restart import lost_gpus
from .rules import NEVER

_WAIT_IF_UNTOLD, _LONGEST_WAIT = 30.0, 600.0
_AFTER_SAVE = 5.0  # for a further file, in a script that trains no more


@dataclass
class Slice:
    """What node 0's ranks have done in this stay on the cluster, over all attempts. Only the loop enters it."""

    has_progress: bool = False
    untrained_at: float = 0.0  # when this attempt was last seen before its first step
    updates: int = 0
    saved_at: float = 0.0
    updates_at_save: int = 0
    is_saving: bool = False
    # These are about a warning that has reached a handler in this attempt.
    warned_at: float = NEVER
    patience: float = _WAIT_IF_UNTOLD

    def begin_attempt(self, now: float) -> None:
        self.untrained_at, self.warned_at = now, NEVER

    def see(self, now: float, steps: int, updates: int, saved_at: float, *, is_saving: bool) -> None:
        if not steps:
            self.untrained_at = now
        if saved_at > self.saved_at:
            self.saved_at, self.updates_at_save = saved_at, updates
        self.updates, self.is_saving = updates, is_saving
        self.has_progress |= saved_at > self.untrained_at

    def warn_ranks(self, now: float) -> None:
        if self.warned_at == NEVER:
            self.warned_at = now

    def hear_time_left(self, seconds: float) -> None:
        """Give the ranks half of the time left to save, and keep half for them to stop."""
        self.patience = min(seconds / 2, _LONGEST_WAIT)

    @property
    def _has_answered(self) -> bool:
        return self.saved_at > self.warned_at

    def may_stop(self, now: float) -> bool:
        """True if the ranks may be stopped, after the warning. Ranks without a handler have nothing to wait for."""
        if self.warned_at == NEVER or now >= self.warned_at + self.patience:
            return True
        has_moved_on = self.updates > self.updates_at_save or now >= self.saved_at + _AFTER_SAVE
        return self._has_answered and has_moved_on and not self.is_saving

    def outcome(self, verdict: Verdict, *, is_warned: bool, is_stopped: bool, began_again: bool) -> Requeueing | None:
        """Return whether to requeue, or why not. None means that the time limit had no part in the end."""
        if not is_warned:
            return "no_warning" if is_stopped else None
        is_our_stop = isinstance(verdict.facts[0], TimeLimitNear)
        if is_stopped or (verdict.kind == "interrupted" and not is_our_stop):
            return "stopped"
        # A last save and exit 0 look just like an answer to the warning, and a finished job might train anew.
        if verdict.kind == "ok":
            return "finished" if self.warned_at == NEVER else "exited_with_0"
        has_left_in_answer = verdict.kind == "crash" and self._has_answered
        if lost_gpus(verdict) or not (is_our_stop or has_left_in_answer):
            return "failed"
        return "began_again" if began_again else "yes" if self.has_progress else "no_progress"
