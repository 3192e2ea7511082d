"""What NaN means for each rank's model. A job is stopped for it exactly when a rank is LOST."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from ..protocol.observations import NanEvidence, RankView
from ..protocol.verdicts import Policy

# A script gets this long to notice non-finite weights, and to drop them or roll back.
UPDATES_ON_NAN, _SECONDS_ON_NAN = 2, 2.0
_ENOUGH_TO_TELL = 4  # steps in which a NaN loss beside sound gradients would have shown itself
_LONGEST_TRIAL = 10  # past this multiple of all earlier models' steps, those were a prelude, such as a rate finder
_SLOW_START = 30.0  # seconds by which a rank that trains a model of its own may lag


class NanState(enum.Enum):
    SOUND = "no NaN is known"
    IN_DOUBT = "a loss was NaN or a step was dropped, and the weights are finite as far as is known"
    NON_FINITE = "the weights are not finite, and the script may yet drop or restore them"
    ONE_OF_SEVERAL = "this model is lost, but the script trains others"
    LOST = "the job's model is lost"


@dataclass(frozen=True)
class _Peers:
    sound_until: float  # the last step in which some rank was sound
    is_any_starting: bool
    is_saved: bool  # some rank has saved non-finite weights


def nan_states(views: Sequence[RankView], policy: Policy) -> dict[int, NanState]:
    peers = _peers(views, policy)
    return {view.rank: _state(view, policy, peers) for view in views}


def is_lost_at_a_write(nan: NanEvidence, steps_before: int, *, is_by_last_update: bool) -> bool:
    """Whether a rank with non-finite weights is stopped before it saves them, or harms a checkpoint.

    A rising rate earns no delay here: a rate finder saves no non-finite weights, and a warm-up does not recover.
    """
    if nan.has_sound_model or nan.has_started_afresh or _is_like_earlier_models(nan, steps_before):
        return False
    return is_by_last_update or not nan.is_loss_finite


def _peers(views: Sequence[RankView], policy: Policy) -> _Peers:
    sound = [view for view in views if view.nan is None]
    # A rank that averages its gradients with one whose weights are non-finite sees the NaN only a step later.
    steps = (view.backwards - 1 if view.forwards else float("inf") for view in sound if view.backwards)
    untrained = (view for view in sound if view.alive and not view.backwards)
    return _Peers(
        sound_until=max(steps, default=-1),
        is_any_starting=any(not view.has_finished(policy.max_steps) for view in untrained),
        is_saved=any(view.nan.is_saved for view in views if view.nan),
    )


def _is_like_earlier_models(nan: NanEvidence, steps_before: int) -> bool:
    before = steps_before + nan.model_began
    return before > 0 and nan.step - nan.model_began < _LONGEST_TRIAL * before


def _state(view: RankView, policy: Policy, peers: _Peers) -> NanState:
    nan = view.nan
    if nan is None:
        return NanState.SOUND
    if nan.is_reported or nan.is_stopped:
        return NanState.LOST
    has_finished = view.has_finished(policy.max_steps)
    is_beyond_repair = _is_beyond_repair(nan, policy, has_finished=has_finished, is_saved=peers.is_saved)
    is_a_trial = _is_like_earlier_models(nan, view.steps_before) or peers.sound_until > nan.step + 1
    has_others = nan.has_sound_model or is_a_trial
    if has_others and (is_beyond_repair or (nan.parameters and has_finished)):
        return NanState.ONE_OF_SEVERAL
    may_be_joined = peers.is_any_starting and not view.forwards and (has_finished or nan.seconds_on_nan < _SLOW_START)
    if is_beyond_repair and not (nan.parameters and may_be_joined):
        return NanState.LOST
    return NanState.NON_FINITE if nan.parameters else NanState.IN_DOUBT


def _is_beyond_repair(nan: NanEvidence, policy: Policy, *, has_finished: bool, is_saved: bool) -> bool:
    if nan.streak >= policy.nan_patience:
        return True
    if nan.may_be_followed:
        return False
    if has_finished and nan.is_every_loss_nan and nan.streak >= _ENOUGH_TO_TELL:
        return True
    if not nan.parameters or nan.is_loss_finite:
        return False
    if has_finished and is_saved:
        return True
    may_recover = nan.is_rate_rising or nan.has_started_afresh
    trains_on = nan.updates_on_nan >= UPDATES_ON_NAN and (has_finished or nan.seconds_on_nan >= _SECONDS_ON_NAN)
    return trains_on and not may_recover


def lost_ranks(views: Sequence[RankView], policy: Policy) -> set[int]:
    return {rank for rank, state in nan_states(views, policy).items() if state is NanState.LOST}
