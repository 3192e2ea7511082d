"""What NaN means for each rank's model. A job is stopped for it exactly when a rank is LOST."""

import enum
from collections.abc import Sequence

from ..protocol.observations import NanEvidence, RankView
from ..protocol.verdicts import Policy

# Time for a script to notice NaN weights, and to drop them or roll back.
UPDATES_ON_NAN, _SECONDS_ON_NAN = 2, 2.0
_ENOUGH_TO_TELL = 4  # steps in which a NaN loss beside sound gradients would have shown itself


class NanState(enum.Enum):
    SOUND = "no NaN is known"
    IN_DOUBT = "a loss was NaN or a step was dropped, and the weights are finite as far as is known"
    RUINED = "the weights are not finite, and the script may yet drop or restore them"
    ONE_OF_SEVERAL = "this model is lost, but the script trains others"
    LOST = "the job's model is lost"


def nan_states(views: Sequence[RankView], policy: Policy) -> dict[int, NanState]:
    sound = [view for view in views if view.nan is None and view.backwards]
    # A rank that averages its gradients with a ruined one sees the NaN only a step later.
    sound_until = max((view.backwards - 1 if view.forwards else float("inf") for view in sound), default=-1)
    is_saved = any(view.nan.is_saved for view in views if view.nan)
    return {view.rank: _state(view, policy, sound_until, is_saved=is_saved) for view in views}


def _state(view: RankView, policy: Policy, others_sound_until: float, *, is_saved: bool) -> NanState:
    nan = view.nan
    if nan is None:
        return NanState.SOUND
    if nan.is_reported:
        return NanState.LOST
    has_finished = view.has_finished(policy.max_steps)
    is_beyond_repair = _is_beyond_repair(nan, policy, has_finished=has_finished, is_saved=is_saved)
    has_others = nan.follows_another_model or nan.has_sound_model or others_sound_until > nan.step + 1
    if has_others and (is_beyond_repair or (nan.parameters and has_finished)):
        return NanState.ONE_OF_SEVERAL
    if is_beyond_repair:
        return NanState.LOST
    return NanState.RUINED if nan.parameters else NanState.IN_DOUBT


def _is_beyond_repair(nan: NanEvidence, policy: Policy, *, has_finished: bool, is_saved: bool) -> bool:
    if nan.streak >= policy.nan_patience:
        return True
    if has_finished and nan.is_every_loss_nan and nan.streak >= _ENOUGH_TO_TELL:
        return True
    if not nan.parameters or nan.is_loss_finite:
        return False
    if has_finished and is_saved:
        return True
    may_recover = nan.is_rate_rising or nan.has_started_afresh or nan.may_be_followed
    trains_on = nan.updates_on_nan >= UPDATES_ON_NAN and (has_finished or nan.seconds_on_nan >= _SECONDS_ON_NAN)
    return trains_on and not may_recover


def lost_ranks(views: Sequence[RankView], policy: Policy) -> set[int]:
    return {rank for rank, state in nan_states(views, policy).items() if state is NanState.LOST}
