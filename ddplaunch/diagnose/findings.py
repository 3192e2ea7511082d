"""The detectors: pure functions from all ranks' views to findings. To add one, put it into DETECTORS."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..protocol import facts, probe
from ..protocol.observations import Fact, FailedSave, Observation, RankView
from ..protocol.samples import Learning, Replica, SavedFiles
from ..protocol.time_split import mean_of
from ..protocol.verdicts import MISTAKES, WASTES, Finding, Policy, Verdict
from .caught import find_left_training
from .data import check_batches, check_reshuffling, check_split
from .frames import place_of
from .hang import find_stall
from .nan import find_nan
from .replicas import check_replicas
from .time_use import find_memory_growth, find_slowness
from .waits import Waits

_TRAINING = 10  # backward passes
_SELF_EVIDENT = (
    *(probe.Unprovable, probe.ReplayedStep, probe.SetTooLate, probe.ProbeDegraded),
    *(probe.NanMetric, probe.NanStatistics, probe.CapturedUpdate, probe.NestedJob),
)


def find_self_evident(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    """Observations that are findings as they stand. Every node says those of its own ranks, in any phase."""
    found: dict[str, Finding] = {}
    for view in views:
        for observation in view.observations:
            if isinstance(observation, _SELF_EVIDENT) and observation.key not in found:
                found[observation.key] = _as_finding(observation, [view.rank], policy)
    return list(found.values())


def _as_finding(observation: Observation, ranks: list[int], policy: Policy) -> Finding:
    said: list[Fact] = [observation]
    if isinstance(observation, probe.Unprovable) and policy.hang_timeout is None:
        said.append(facts.NoHangLimit())
    return Finding(observation.tag, ranks, said, observation.key)


def find_shifted_counts(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    """Only while a rank waits: a job that gets on without a proof has lost nothing."""
    if not any(group.failed_calls for view in views for group in view.groups):
        return []
    waits = Waits(views)
    shifted = waits.shifted[:1] if waits.waiting else []
    return [_as_finding(probe.Unprovable("refused", ""), sorted(members), policy) for members in shifted]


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


def find_fresh_start(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    told = [(view.rank, seen) for view in views for seen in view.observed(probe.ReplacesCheckpoint)]
    if any(view.observed(probe.ReadCheckpoint) for view in views):  # one rank may read for all
        return []
    return [Finding("not_resumed", [rank], [seen], where=place_of(seen.frame)) for rank, seen in told[:1]]


def check_learning(views: Sequence[RankView], policy: Policy) -> list[Finding] | None:
    told = {view.rank: seen for view in views for seen in view.observed(Learning)}
    for first in list(told.values())[:1]:
        fact = facts.NotLearning(first.unheld, place_of(first.optimizer))
        return [Finding("not_learning", list(told), [fact], where=fact.at)]
    samples = [seen.samples for seen in views[0].observed(Replica) if seen.samples]
    return [] if samples and all(each[0].sums != each[-1].sums for each in samples) else None


def check_saves(views: Sequence[RankView], policy: Policy) -> list[Finding] | None:
    """Within each host: between hosts, one path may be on several disks."""
    writers: dict[tuple[str, str, int], list[int]] = defaultdict(list)
    lines = {}
    for view in views:
        for seen in view.observed(SavedFiles):
            lines.update(seen.frames)
            for path, update in seen.first_at.items():
                writers[view.host, path, update].append(view.rank)
    for (_, path, _), ranks in writers.items():
        if len(ranks) > 1:
            fact = facts.SharedFile(path, place_of(lines.get(path)))
            return [Finding("shared_file", ranks, [fact], where=fact.at)]
    return [] if writers and len(views) > 1 and len({view.host for view in views}) == 1 else None


# A detector gives None if it could not run. Those with a kind here are listed in the report when they have held.
Detector = Callable[[Sequence[RankView], Policy], list[Finding] | None]
CHECKS: dict[str, Detector] = {
    "replicas_differ": check_replicas,
    "not_learning": check_learning,
    "same_batches": check_batches,
    "split_differs": check_split,
    "never_reshuffled": check_reshuffling,
    "shared_file": check_saves,
}
DETECTORS: list[Detector] = [
    find_self_evident,
    find_nan,
    find_loners,
    find_stall,
    find_shifted_counts,
    find_left_training,
    find_failed_saves,
    find_fresh_start,
    find_slowness,
    find_memory_growth,
]


def findings(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    return [finding for detector in (*DETECTORS, *CHECKS.values()) for finding in detector(views, policy) or []]


def with_findings(
    verdict: Verdict | None, found: list[Finding], views: Sequence[RankView], policy: Policy
) -> Verdict | None:
    """For a job that goes on, or has ended well."""
    mistakes = [finding for finding in found if finding.kind in (*MISTAKES, *WASTES)]
    if first := next((finding for finding in mistakes if finding.kind in policy.stops_at), None):
        verdict = replace(Verdict.of("finding", first.ranks, *first.facts, facts.Strict(first.kind)), where=first.where)
    if verdict is None:
        return None
    checked = [kind for kind, check in CHECKS.items() if check(views, policy) == []]
    return replace(
        verdict, mistakes=mistakes, checked=checked, time=mean_of([view.time for view in views if view.time])
    )
