"""From all ranks' views to a verdict."""

from collections.abc import Sequence

from ..diagnose.crash import add_last_words, blame_cpu, blame_exception_in_flight, judge_failures
from ..diagnose.desync import prove_deadlock
from ..diagnose.hang import exceptions_in_flight, judge_hang
from ..diagnose.places import located
from ..diagnose.unwatched import judge_unwatched
from ..diagnose.waits import Waits
from ..nan.judge import judge_nan
from ..nan.policy import lost_ranks
from ..protocol import facts
from ..protocol.observations import RankView
from ..protocol.verdicts import STALL, Policy, Verdict

_WORTH_SHOWING = 5.0


def is_troubled(views: Sequence[RankView], policy: Policy) -> bool:
    """Something has happened that will end the attempt; what remains is to find out why."""
    return any(view.failed for view in views) or (policy.stop_on_nan and bool(lost_ranks(views, policy)))


def judge(views: Sequence[RankView], policy: Policy, waited: float = 0.0, answered: bool = False) -> Verdict | None:
    """`waited` is the time since trouble began; `answered`, whether every rank has been asked for evidence since."""
    verdict = _judge(views, policy, waited, answered)
    if verdict and verdict.kind == "crash" and policy.is_on_cpu:
        return blame_cpu(verdict, views)
    if verdict and verdict.kind == "desync":
        first = next(view for view in views if view.rank == verdict.ranks[0])
        if first.ending and not first.failed:
            where = verdict.where
            add_last_words(verdict, first, first.ending)
            verdict.where = where or verdict.where
    return verdict


def _judge(views: Sequence[RankView], policy: Policy, waited: float, answered: bool) -> Verdict | None:
    if verdict := judge_unwatched(views, policy):
        return verdict
    if policy.stop_on_nan and (verdict := judge_nan(views, policy)):
        return verdict if answered else None
    if any(view.failed for view in views):
        return judge_failures(views, waited, answered)
    if finished := by_exit_codes(views):
        return finished
    if policy.max_steps and all(
        view.updates >= view.step_limit(policy.max_steps) or view.exit_code == 0 for view in views
    ):
        limit = views[0].step_limit(policy.max_steps)
        reached: dict[int, list[int]] = {}
        for view in views:
            reached.setdefault(view.updates, []).append(view.rank)
        return Verdict.of("ok", [], facts.StepsDone(limit, {} if [*reached] == [limit] else reached))
    if any(view.paused for view in views) or all(view.quiet < STALL for view in views if view.alive):
        return None
    waits = Waits(views)
    if verdict := prove_deadlock(waits):
        return blame_exception_in_flight(verdict, views)
    return judge_hang(waits, policy)


def by_exit_codes(views: Sequence[RankView]) -> Verdict | None:
    """Judge by exit codes alone, which is all that torchrun would know."""
    for view in views:
        if code := view.exit_code:
            return Verdict("crash", [view.rank], [facts.RankFailed()], code if code > 0 else 128 - code)
    return None if any(view.alive for view in views) else Verdict.of("ok", [], facts.AllFinished())


def interrupted(stop: facts.Interrupted, views: Sequence[RankView]) -> Verdict:
    verdict = Verdict("interrupted", [], [stop], 128 + stop.signum)
    if any(view.alive and view.quiet >= _WORTH_SHOWING for view in views):  # most likely that is why the user gave up
        verdict.facts += exceptions_in_flight(views)
        return located(verdict, views, everyone=True)
    return verdict
