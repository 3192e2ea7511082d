"""Whether to try again, and how soon."""

from dataclasses import dataclass, replace

from ..protocol.cluster import Decision
from ..protocol.node_facts import NoRestartOnLostGpu
from ..protocol.observations import GpuFault
from ..protocol.verdicts import Verdict

_RESTARTABLE = {"crash", "hang", "desync"}
_SHORT_ATTEMPT = 60.0
# These faults mean a GPU that is unreachable, off the bus, or needs a reset or reboot. A new process mends none.
_LOST = {("lost", 0), ("xid", 79), ("recovery", 1), ("recovery", 2)}


def may_restart(kind: str, restarts_left: int, *, on_nan: bool) -> bool:
    return restarts_left > 0 and (kind in _RESTARTABLE or (on_nan and kind == "nan"))


def lost_gpus(verdict: Verdict) -> list[GpuFault]:
    return [fault for fault in verdict.gpu_faults if (fault.kind, fault.number) in _LOST]


def without_restart(verdict: Verdict) -> Decision:
    """Return the decision to end, which replaces a restart when a GPU is lost."""
    hosts = list(dict.fromkeys(fault.host for fault in lost_gpus(verdict)))
    return Decision(replace(verdict, facts=[*verdict.facts, NoRestartOnLostGpu(hosts)]))


@dataclass
class Backoff:
    """The first restart is immediate. A crash loop slows down, the more so if it never gets to train."""

    short_in_a_row: int = 0
    delay: float = 0.0

    def note(self, lasted: float, *, trained: bool) -> None:
        self.short_in_a_row = self.short_in_a_row + 1 if lasted < _SHORT_ATTEMPT else 0
        doubled = 0.25 * 2.0 ** min(self.short_in_a_row - 2, 10)
        self.delay = 0.0 if self.short_in_a_row < 2 else min(doubled, 1.0 if trained else 10.0)
