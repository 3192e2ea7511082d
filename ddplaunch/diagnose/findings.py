"""The findings that come of the evidence for crashes, deadlocks and hangs. The others are in checks/."""

from collections.abc import Sequence

from ..protocol import facts, probe
from ..protocol.checks import Check
from ..protocol.crash_causes import EmptyLoader
from ..protocol.observations import Fact, FailedSave, Observation, RankView, SelfEvident
from ..protocol.verdicts import Finding, Policy
from .caught import find_left_training
from .hang import find_stall
from .unmatched import find_unmatched
from .waits import Waits

_TRAINING = 10  # updates after which a rank counts as training


def find_self_evident(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    """Report the observations that are findings as they stand. Every node does so for its own ranks, in any phase."""
    found: dict[str, Finding] = {}
    for view in views:
        for observation in view.observed(SelfEvident):
            if observation.key not in found:
                found[observation.key] = _as_finding(observation, [view.rank], policy)
    return list(found.values())


def _as_finding(observation: Observation, ranks: list[int], policy: Policy) -> Finding:
    said: list[Fact] = [observation]
    if isinstance(observation, probe.Unprovable) and policy.hang_timeout is None:
        said.append(facts.NoHangLimit())
    return Finding(observation.tag, ranks, said, observation.key)


def find_shifted_counts(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    """Report shifted collective numbers only while a rank waits: a job that gets on needs no proof of deadlock."""
    if not any(group.failed_calls for view in views for group in view.groups):
        return []
    waits = Waits(views)
    if not (waits.waiting and waits.shifted):
        return []
    return [_as_finding(probe.Unprovable("refused", ""), sorted(waits.shifted[0]), policy)]


def find_loners(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    loners = [
        view.rank for view in views if view.has_optimizer and view.updates >= (1 if view.has_finished() else _TRAINING)
    ]
    if len(loners) > 1 and not any(view.joined for view in views):
        return [Finding("never_joined", loners, [facts.NeverJoined()])]
    return []


def find_failed_saves(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    """Report the failed saves that the script has outlived. One that ends the rank is part of the verdict."""
    return [
        Finding(seen.tag, [view.rank], [seen], seen.subject)
        for view in views
        for seen in view.observed(FailedSave)
        if view.backwards > seen.step or view.exit_code == 0
    ]


def find_empty_loaders(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    """Report empty loaders in a job that has ended well. Beside a failure, they are part of the verdict."""
    empty = [(view.rank, seen) for view in views for seen in view.observed(EmptyLoader)]
    if not empty or not all(view.has_finished() for view in views):
        return []
    first = empty[0][1]
    return [Finding("empty_loader", [rank for rank, _ in empty], [first], where=first.subject, level="note")]


def find_cpu_branches(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    told = [seen for view in views for seen in view.observed(probe.CpuBranch)]
    places = list(dict.fromkeys(seen.subject for seen in told if not seen.is_flex_attention))
    imitated = [seen.subject for seen in told if seen.is_flex_attention]
    found = []
    if places:
        found.append(Finding("cpu_branch", [], [facts.CpuBranches(places)], where=places[0], level="note"))
    if imitated:
        at = imitated[0]
        found.append(Finding("cpu_attention", [], [facts.ImitatedAttention(at)], where=at, level="note"))
    return found


CHECKS = [
    Check(find_cpu_branches, notes=("cpu_branch", "cpu_attention")),
    Check(find_empty_loaders, notes=("empty_loader",)),
    Check(find_self_evident, ("nested_job",)),
    Check(find_loners, ("never_joined",)),
    Check(find_unmatched, ("collectives_differ",)),
    Check(find_stall),
    Check(find_shifted_counts),
    Check(find_left_training, notes=("caught_exception",)),
    Check(find_failed_saves, ("failed_save",)),
]
