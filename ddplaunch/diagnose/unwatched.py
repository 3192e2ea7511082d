"""Ranks that have no probe in them, under flags that would otherwise pass a job which nobody has looked at."""

from collections.abc import Sequence

from ..protocol.observations import RankView
from ..protocol.probe import NeedsProbe, Unwatched
from ..protocol.verdicts import Policy, Verdict


def judge_unwatched(views: Sequence[RankView], policy: Policy) -> Verdict | None:
    if not policy.needs_probe:
        return None
    for view in views:
        reasons = view.observed(Unwatched)
        if view.exit_code == 0 and not (view.is_hooked or reasons):
            reasons = [Unwatched("no_python")]
        if reasons:
            return Verdict.of("finding", [view.rank], reasons[0], NeedsProbe())
    return None
