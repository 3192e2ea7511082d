"""A stop between two attempts, when the nodes have agreed to go on and the next round has no store yet.

To leave at once would look like a lost node. So this node goes to the next gathering, and withdraws there.
"""

from dataclasses import dataclass

from ..protocol import facts
from ..protocol.codec import Message
from .commands import Say
from .rules import NEVER, Rules


@dataclass
class Farewell:
    """This node's duty to tell the others of a stop, from the decision to go on until the next ranks start."""

    is_needed: bool  # the others cannot go on without this node
    began: float = NEVER
    gather_by: float = NEVER
    is_mentioned: bool = False

    def is_owed(self, stop: facts.Interrupted) -> bool:
        """A signal to a node that an elastic job can do without stops that node alone."""
        return self.is_needed or stop.by != "signal"

    def may_await_gathering(self, now: float, rules: Rules) -> bool:
        self.gather_by = min(self.gather_by, now + rules.timings.farewell)
        return now < self.gather_by

    def mention_if_long(self, now: float, rules: Rules, out: list[Message], *, has_had_ctrl_c: bool) -> None:
        self.began = min(self.began, now)
        if now - self.began > rules.timings.mention_wait and not self.is_mentioned:
            self.is_mentioned = True
            out.append(Say(facts.StayingToTell(has_had_ctrl_c)))
