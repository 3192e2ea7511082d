"""Of the ranks that failed, which one is the cause, and which only lost a peer."""

import math
import signal
from collections import defaultdict
from collections.abc import Sequence

from ..nan.origin.judge import traced_in, with_trend
from ..protocol import facts
from ..protocol.crash_causes import OutOfGpuMemory
from ..protocol.observations import Ending, Fact, FailedSave, RankView
from ..protocol.places import short_place
from ..protocol.verdicts import Verdict
from ..words import signal_name
from .caught import caught_before_crash
from .desync import find_mismatch, left_early, mismatch_from_error
from .hang import describe_hang, is_transport_fault, past_group_timeout
from .readings import error_of, exception_type, handled_error_of, has_met_watchdog, last_lines, swallowed_lines
from .waits import Waits, first_pending

# How long after the first failure to wait for its cause to show; longer for a rank that is already on its way out.
SETTLE, SETTLE_FOR_EXIT = 1.5, 5.0
_SCHEDULER_SIGNALS = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGQUIT)
_SCHEDULER_DELAY = 0.3


def judge_failures(views: Sequence[RankView], waited: float, answered: bool) -> Verdict | None:
    """None while it is too early to tell. `answered` says that the living ranks have been asked for evidence."""
    failed = sorted((view for view in views if view.failed), key=lambda view: view.order)
    kinds = {view.rank: error_of(view).kind for view in failed}
    cause = next((view for view in failed if kinds[view.rank] != "gone"), None)
    leaving = [view for view in views if view.alive and view.ending and not view.failed]
    if cause and kinds[cause.rank] == "own":
        # A rank that called exit sooner may still be shutting down; and a scheduler signals us just after the ranks.
        earlier = any(view.ending and view.ending.code and view.order < cause.order for view in leaving)
        may_be_the_scheduler = cause.exit_code in _SCHEDULER_SIGNALS and waited < _SCHEDULER_DELAY
        if (earlier and waited < SETTLE_FOR_EXIT) or may_be_the_scheduler:
            return None
        verdict: Verdict | None = crash(cause)
    elif not answered:
        return None
    elif cause and kinds[cause.rank] == "mismatch":
        verdict = mismatch_from_error(views, [rank for rank, kind in kinds.items() if kind == "mismatch"])
    elif cause:
        is_too_early = waited < SETTLE_FOR_EXIT and any(map(_is_being_aborted, views))
        verdict = None if is_too_early else _timed_out(views, cause)
    else:
        verdict = _lost_a_peer(views, failed[0], settled=waited >= (SETTLE_FOR_EXIT if leaving else SETTLE))
    if verdict:
        verdict = blame_exception_in_flight(verdict, views) if verdict.kind == "desync" else verdict
        verdict.victims = sorted(rank for rank, kind in kinds.items() if kind != "own" and rank not in verdict.ranks)
    return verdict


def _is_being_aborted(view: RankView) -> bool:
    """Whether the rank waited too, and no longer looks it: a watchdog ends the collective before the process."""
    return view.alive and not view.failed and not first_pending(view) and has_met_watchdog(view)


def _never_entered(waits: Waits, view: RankView) -> set[int]:
    """The ranks missing from the collective that `view` failed in."""
    groups = view.groups if waits.is_in_this_job(view) else []
    latest = [(group, group.pending.seq if group.pending else group.entered) for group in groups if group.entered]
    absent = {rank for group, seq in latest for rank in waits.absent(group, seq)}
    return absent or {rank for rank, other in waits.views.items() if view.joined and not other.joined}


def _timed_out(views: Sequence[RankView], first: RankView) -> Verdict:
    waits = Waits(views)
    if mismatch := find_mismatch(waits, after_error=True):
        return mismatch
    suspects = [view for view in views if not (view.failed or first_pending(view) or _is_being_aborted(view))]
    absent = _never_entered(waits, first)
    suspects = [view for view in suspects if view.rank in absent] or suspects
    if suspects and not any(view.alive for view in suspects):
        return left_early(views, [view.rank for view in suspects])
    ranks = [view.rank for view in suspects if view.alive] or [view.rank for view in views]
    verdict = describe_hang(waits, ranks)
    if not isinstance(verdict.facts[0], facts.GroupLeftOut):
        verdict.facts[0] = facts.FirstCollectiveStuck(None) if is_transport_fault(waits) else facts.KeptOthersWaiting()
    verdict.facts.append(facts.EndedByTimeout(first.rank, short_place(first.ending.frames) if first.ending else ""))
    return past_group_timeout(verdict)


def _lost_a_peer(views: Sequence[RankView], first: RankView, *, settled: bool) -> Verdict | None:
    gone = [view.rank for view in views if view.exit_code == 0 or (settled and view.ending and not view.failed)]
    absent = _never_entered(Waits(views), first)
    if leavers := [rank for rank in gone if rank in absent] or (gone if settled else []):
        return left_early(views, leavers)
    if not settled:
        return None
    return blame_exception_in_flight(crash(first), [view for view in views if not view.failed], lone=True)


def blame_exception_in_flight(verdict: Verdict, views: Sequence[RankView], *, lone: bool = False) -> Verdict:
    """A rank whose clean-up blocks never gets to print the exception that started it all."""
    handling: dict[object, list[tuple[RankView, Ending]]] = defaultdict(list)
    for view in views:
        error = view.evidence and view.evidence.in_flight
        if error and handled_error_of(view).kind == "own":
            # Between nodes the messages cannot be compared, so the type and the line stand in.
            alike = (exception_type(error.headline), short_place(error.frames)) if view.reading else error.headline
            handling[alike].append((view, error))
    rarest = min(handling.values(), key=len, default=[])
    if not rarest or (len(rarest) == len(views) and not lone):  # shared by all: the script runs inside a handler
        return verdict
    view, error = rarest[0]
    blocked = facts.CleanUpBlocked(short_place(view.frames))
    blamed = Verdict("crash", [view.rank], [_what_ended(error, error.code), blocked], error.code or 1)
    add_last_words(blamed, view, error)
    return blamed


def _place_of(ending: Ending) -> str:
    """What a loader's worker raises is raised again at the script's `for`."""
    data = ending.bad_data
    is_in_worker = data and data.frames and data.what != "worker_died"
    return short_place(data.frames if data and is_in_worker else ending.raised_in or ending.frames)


def _what_ended(ending: Ending | None, code: int) -> Fact:
    if ending and ending.how == "raised":
        return facts.Raised(exception_type(ending.headline), _place_of(ending))
    if ending and ending.exception:
        return facts.ExitedWithCode(code, short_place(ending.frames), ending.exception, _place_of(ending))
    return facts.ExitedWithCode(code, short_place(ending.frames) if ending else "")


def crash(view: RankView) -> Verdict:
    code, ending = view.exit_code or 1, view.ending
    if ending and ending.how == "exit" and ending.code != code:  # the script caught that one, and went on
        ending = None
    if code < 0 and not view.raised:
        killed = facts.KilledBySignal(signal_name(-code), short_place(view.frames), after_script=ending is not None)
        verdict = Verdict("crash", [view.rank], [killed], 128 - code)
    else:
        verdict = Verdict("crash", [view.rank], [_what_ended(ending, code)], max(code, 1))
    if view.signal_context:
        verdict.facts.append(view.signal_context)
    names, caught = error_of(view).names, caught_before_crash(view)
    is_a_result = caught is not None and "unused_parameters" in names  # of a backward pass that was cut short
    if ending and any(isinstance(fact, OutOfGpuMemory) for fact in ending.causes):
        names = [name for name in names if name != "out_of_memory"]
    if names and not is_a_result:
        verdict.facts.append(facts.KnownErrors(names))
    verdict.facts += [seen for seen in view.observed(FailedSave) if seen.step == view.backwards]
    if view.nan and view.nan.cause != "dropped" and not view.nan.is_harmless:
        verdict.facts.append(facts.LossWasNan(view.nan.step))
    add_last_words(verdict, view, ending)
    if caught and is_a_result:
        verdict.facts = [caught, *(fact for fact in verdict.facts if not isinstance(fact, facts.UnusedParameters))]
        verdict.where, verdict.traceback = caught.at, ""
    elif caught and view.raised:
        verdict.facts.append(caught)
    if not (verdict.traceback or is_a_result) and (lines := last_lines(view)):
        verdict.facts.append(facts.LastOutput(lines))
    return verdict


def blame_cpu(verdict: Verdict, views: Sequence[RankView]) -> Verdict:
    guilty = next(view for view in views if view.rank == verdict.ranks[0])
    is_in_flight = any(isinstance(fact, facts.CleanUpBlocked) for fact in verdict.facts)
    error = handled_error_of(guilty) if is_in_flight else error_of(guilty)
    if verdict.traceback and error.needs_a_gpu and not error.names:  # a known error has a fix of its own
        verdict.facts = [verdict.facts[0], facts.BeyondCpu(verdict.where)]
    return verdict


def add_last_words(verdict: Verdict, view: RankView, ending: Ending | None) -> None:
    if ending is None:
        return
    verdict.traceback, verdict.where = ending.traceback, _place_of(ending)
    verdict.facts += ending.causes
    if ending.bad_data and (ending.bad_data.indices or ending.bad_data.frames):
        verdict.facts.append(ending.bad_data)
    if ending.headline and not ending.traceback:
        verdict.facts.append(facts.ExitMessage(ending.headline))
    if ending.unused_parameters:
        verdict.facts.append(facts.UnusedParameters(ending.unused_parameters))
    # Beside an exception, an infinity is most likely a `best_loss` and has nothing to do with it.
    if any(math.isnan(variable.value) or ending.how != "raised" for variable in ending.non_finite):
        verdict.facts.append(facts.NotFinite(ending.non_finite))
    if origin := ending.nan_origin:
        origin = (origin.kind != "sample" and traced_in(view, origin.update)) or origin
        verdict.facts.append(with_trend(facts.NanOrigin(**vars(origin), rank=view.rank), ending.losses))
    if swallowed := swallowed_lines(view, ending):
        verdict.facts.append(facts.MutedOutput(swallowed))
