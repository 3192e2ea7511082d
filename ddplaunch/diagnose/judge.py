"""The way in: from all ranks' views to a verdict, or to warnings."""

from collections.abc import Sequence

from ..protocol.observations import RankView
from ..protocol.verdicts import STALL, Notice, Policy, Verdict
from ..render.gpu_faults import describe_faults
from ..words import name_ranks, signal_name
from .crash import add_last_words, blame_exception_in_flight, judge_failures
from .desync import prove_deadlock
from .hang import judge_hang, warn_of_stall
from .nan import is_lost, judge_nan, warn_of_nan
from .places import gpu_faults, places
from .waits import Waits

_TRAINING = 10  # backward passes


def is_troubled(views: Sequence[RankView], policy: Policy) -> bool:
    """Something has happened that will end the attempt; what remains is to find out why."""
    return any(view.failed or (policy.stop_on_nan and is_lost(view, policy)) for view in views)


def judge(views: Sequence[RankView], policy: Policy, waited: float = 0.0, answered: bool = False) -> Verdict | None:
    """`waited` is the time since trouble began; `answered`, whether every rank has been asked for evidence since."""
    verdict = _judge(views, policy, waited, answered)
    if verdict and verdict.kind == "desync":
        first = next(view for view in views if view.rank == verdict.ranks[0])
        if first.ending and not first.failed:
            where = verdict.where
            add_last_words(verdict, first, first.ending)
            verdict.where = where or verdict.where
    return verdict


def _judge(views: Sequence[RankView], policy: Policy, waited: float, answered: bool) -> Verdict | None:
    if policy.stop_on_nan and (verdict := judge_nan(views, policy)):
        return verdict if answered else None
    if any(view.failed for view in views):
        return judge_failures(views, waited, answered)
    if finished := by_exit_codes(views):
        return finished
    if any(view.paused for view in views) or all(view.quiet < STALL for view in views if view.alive):
        return None
    waits = Waits(views)
    if verdict := prove_deadlock(waits):
        return blame_exception_in_flight(verdict, views)
    return judge_hang(waits, policy)


def by_exit_codes(views: Sequence[RankView]) -> Verdict | None:
    """All that torchrun would know."""
    for view in views:
        if code := view.exit_code:
            return Verdict("crash", [view.rank], f"rank {view.rank} failed", code if code > 0 else 128 - code)
    return None if any(view.alive for view in views) else Verdict.of("ok", [], "every rank finished")


def notices(views: Sequence[RankView], policy: Policy) -> list[Notice]:
    found = warn_of_nan(views, policy)
    loners = [view.rank for view in views if not view.joined and view.backwards >= (_TRAINING if view.alive else 1)]
    if len(loners) > 1 and not any(view.joined for view in views):
        text = "are training but never joined a process group, so each trains a model of its own."
        found.append(Notice("loners", f"{name_ranks(loners)} {text} If that is not meant, pass --nproc 1 or add DDP."))
    is_quiet = any(view.alive and view.quiet >= STALL for view in views) and not any(view.paused for view in views)
    if is_quiet and policy.sees_progress and (stall := warn_of_stall(Waits(views))):
        faults = describe_faults(gpu_faults(views))
        text = " ".join([f"{stall.summary}; the job goes on.", *faults, *stall.details, *stall.hints])
        steps = max(view.backwards + view.beats for view in views if view.rank in stall.ranks[:1])
        found.append(Notice(f"stall {stall.ranks[0]} {steps}", text, places(views, stall.ranks)))
    return found


def interrupted(signum: int, by: str = "") -> Verdict:
    return Verdict("interrupted", [], by or f"received {signal_name(signum)}", 128 + signum)
