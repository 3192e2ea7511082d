"""The state of our questions to the GPUs' driver, which may hang. One that does is waited for only once."""

from dataclasses import dataclass, field

from ..protocol.codec import Message
from ..protocol.verdicts import STALL
from .commands import CheckGpus
from .events import GpusChecked
from .round import Node
from .rules import NEVER, Rules


@dataclass
class GpuChecks:
    """The driver's latest answer, and the deadline of the question that is pending."""

    latest: GpusChecked = field(default_factory=GpusChecked)
    asked_at: float = -NEVER
    answer_by: float = NEVER
    is_hung: bool = False
    trouble: list[int] = field(default_factory=list)  # the evidence request and failed ranks that were last asked about

    @property
    def is_pending(self) -> bool:
        return self.answer_by < NEVER

    def ask(self, now: float, rules: Rules, out: list[Message], *, begins_attempt: bool = False) -> None:
        if begins_attempt:
            self.latest, self.trouble = GpusChecked(), []
        if rules.has_gpus and not (self.is_hung or self.is_pending):
            limit = rules.timings.first_gpu_answer if begins_attempt else rules.timings.gpu_answer
            self.asked_at, self.answer_by = now, now + limit
            out.append(CheckGpus(begins_attempt))

    def ask_if_troubled(self, node: Node, now: float, rules: Rules, out: list[Message]) -> None:
        failed = [view.rank for view in node.views if view.failed]
        trouble = [node.answered, *failed] if failed or node.answered else []
        is_stalled = any(view.alive and view.quiet >= STALL for view in node.views)
        is_due = is_stalled and now - self.asked_at >= rules.timings.gpu_check_in_stall
        if (trouble != self.trouble or is_due) and not self.is_pending:
            self.trouble = trouble
            self.ask(now, rules, out)

    def hear(self, answer: GpusChecked) -> None:
        if self.is_pending:
            self.latest, self.answer_by = answer, NEVER

    def tick(self, now: float) -> None:
        if now >= self.answer_by:
            self.is_hung, self.answer_by, self.latest = True, NEVER, GpusChecked(self.latest.faults)
