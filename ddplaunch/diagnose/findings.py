"""The detectors: pure functions from all ranks' views to findings. To add one, put it into DETECTORS."""

from collections.abc import Callable, Sequence

from ..protocol import facts, probe
from ..protocol.observations import FailedSave, RankView
from ..protocol.verdicts import Finding, Policy
from .caught import find_left_training
from .hang import find_stall
from .nan import find_nan

_TRAINING = 10  # backward passes
_SELF_EVIDENT = (
    *(probe.UntestedTorch, probe.SetTooLate, probe.ProbeDegraded),
    *(probe.NanMetric, probe.NanStatistics, probe.CapturedUpdate, probe.NestedJob),
)


def find_self_evident(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    """Observations that are findings as they stand. Every node says those of its own ranks, in any phase."""
    found: dict[str, Finding] = {}
    for view in views:
        for observation in view.observations:
            if isinstance(observation, _SELF_EVIDENT) and observation.key not in found:
                found[observation.key] = Finding(observation.tag, [view.rank], [observation], observation.key)
    return list(found.values())


def find_loners(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    loners = [view.rank for view in views if view.backwards >= (_TRAINING if view.alive else 1)]
    if len(loners) > 1 and not any(view.joined for view in views):
        return [Finding("never_joined", loners, [facts.NeverJoined()])]
    return []


def find_failed_saves(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    """Those that the script has outlived. One that ends the rank is part of the verdict."""
    return [
        Finding(seen.tag, [view.rank], [seen], seen.subject)
        for view in views
        for seen in view.observations
        if isinstance(seen, FailedSave) and (view.backwards > seen.step or view.exit_code == 0)
    ]


Detector = Callable[[Sequence[RankView], Policy], list[Finding]]
DETECTORS: list[Detector] = [
    find_self_evident,
    find_nan,
    find_loners,
    find_stall,
    find_left_training,
    find_failed_saves,
]


def findings(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    return [finding for detector in DETECTORS for finding in detector(views, policy)]
