"""From the gradients' differences to a result. The control comes first, and then the cause."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ...protocol.checks import Outcome
from ...protocol.frames import Frame
from ...protocol.places import place_of
from ...protocol.verdicts import Finding
from .records import (
    UPDATES,
    DependsOnAccumulation,
    Difference,
    RateDependsOnRanks,
    ScalingCause,
    ScalingDiffers,
    SmallBatchNorm,
    Steps,
)

_LEAST_DIFFERENCE, _MOST_NOISE, _ABOVE_NOISE = 1e-3, 2e-3, 10
_FEW_SAMPLES = 4
_USUAL_RANKS = 8


@dataclass
class Measured:
    """Each is a difference from one rank's gradient on the same samples."""

    own: list[Difference]  # two ranks, with the script's own batches
    again: Difference  # one rank once more
    reordered: Difference
    by_length: Difference  # two ranks
    by_length_in_update: Difference
    same_batch: Difference  # on both ranks, against one rank with only that batch
    between_ranks: Difference  # the exception: of rank 0's from rank 1's


def obstacle_in_record(ranks: Mapping[int, Steps]) -> str:
    """Why the first run cannot be replayed."""
    if len(ranks) < 2 or any(len(each.passes) < UPDATES or each.world != 2 for each in ranks.values()):
        return f"it did not make {UPDATES} updates with a torch optimizer on 2 ranks of one group"
    if obstacle := next((each.obstacle for each in ranks.values() if each.obstacle), ""):
        return obstacle
    if not all(each.draws[0] for each in ranks.values()):
        return "its batches come from no DataLoader" if not ranks[0].draws[0] else "only one rank loads the batches"
    gaps = {
        later - earlier for each in ranks.values() for earlier, later in zip(each.draws, each.draws[1:], strict=False)
    }
    if len(gaps) > 1 or not 0 < min(gaps) <= ranks[0].draws[0]:
        return "its first updates do not draw equally many batches"
    return ""


def obstacle_in_replay(recorded: Steps, replayed: Steps | None, ranks: int) -> str:
    on = "on one rank" if ranks == 1 else "when it is run again"
    if replayed is None or len(replayed.passes) < UPDATES or replayed.world != ranks:
        return f"{on} it does not make {UPDATES} updates"
    if (replayed.passes, replayed.draws) != (recorded.passes, recorded.draws) or replayed.obstacle:
        return f"{on} it takes another number of batches for an update"
    pairs = zip(recorded.weights, replayed.weights, strict=False)
    if replayed.layout != recorded.layout or not all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6) for a, b in pairs):
        return f"{on} it begins from other weights"
    return ""


def obstacle_in_control(again: Difference, reordered: Difference) -> str:
    if not math.isfinite(again.size + reordered.size):
        return "its gradients are zero or not finite"
    if again.size > _MOST_NOISE:
        return f"the same run twice differs by {again.size:.1%}"
    if reordered.size > _MOST_NOISE:
        return f"the same rows in another order differ by {reordered.size:.1%}, as when the step draws its own noise"
    return ""


def _cause(measured: Measured, steps: Steps, worst: Difference, limit: float) -> ScalingCause:
    same, gathers = measured.same_batch, steps.gathers
    if measured.between_ranks.size > limit:
        return "not_averaged"
    # A sum that is rightly multiplied by the ranks gives a factor on the same batch, and none on different ones.
    is_a_factor = same.rest <= limit and abs(math.log(worst.factor / same.factor)) < abs(math.log(worst.factor))
    is_a_factor &= same.size > limit
    if is_a_factor and all(each.is_detached or each.has_gradient for each in gathers):
        return "factor"
    if gathers and not any(each.has_gradient for each in gathers):
        return "gather_without_gradient"
    if steps.gathers:
        return "gather"
    if worst.rest <= limit and math.isclose(worst.factor, 0.5, rel_tol=0.02):
        return "sum"
    return "mean_of_means" if same.rest <= limit < worst.rest and measured.by_length.size > limit else "split"


def _notes(two: Steps, one: Steps) -> list[Finding]:
    notes = []
    pairs = (
        (at, a, b)
        for at, both in enumerate(zip(one.rates, two.rates, strict=True))
        for a, b in zip(*both, strict=False)
    )
    if differing := [(at, a, b) for at, a, b in pairs if not math.isclose(a, b, rel_tol=1e-4)]:
        update, with_one, with_two = differing[0]
        fact = RateDependsOnRanks(with_one, with_two, update + 1)
        notes.append(Finding("rate_depends_on_ranks", [], [fact], level="note"))
    if 0 < two.norm_samples <= _FEW_SAMPLES:
        notes.append(Finding("small_batch_norm", [], [SmallBatchNorm(two.norm_samples)], level="note"))
    return notes


def compare(measured: Measured, two: Steps, one: Steps, real_ranks: int) -> Outcome:
    notes = _notes(two, one)
    if obstacle := obstacle_in_control(measured.again, measured.reordered):
        return Outcome("not_checked", obstacle, notes)
    limit = max(_LEAST_DIFFERENCE, _ABOVE_NOISE * max(measured.again.size, measured.reordered.size))
    accumulates = two.passes[0] > 1
    dealt = [measured.by_length] if accumulates else [measured.by_length, measured.by_length_in_update]
    if not all(math.isfinite(each.size) for each in (*measured.own, *dealt)):
        return Outcome("not_checked", "its gradients are zero or not finite", notes)
    own, other = (max(each, key=lambda difference: difference.size) for each in (measured.own, dealt))
    if max(own.size, other.size) <= limit:
        if accumulates and measured.by_length_in_update.size > limit:  # which is so on one rank too
            fact = DependsOnAccumulation(measured.by_length_in_update.size)
            notes.append(Finding("depends_on_accumulation", [], [fact], where=place_of(two.backward), level="note"))
        within = f"{max(own.size, other.size, 1e-7):.0e}".replace("e-0", "e-")
        return Outcome("held", f"2 ranks give the gradient of 1 rank on the same samples, within {within}", notes)
    worst = own if own.size > limit else other
    cause = _cause(measured, two, worst, limit)
    if cause == "sum" and two.divides_by_batch:
        return Outcome(
            "not_checked", "the loss is divided by a fixed batch size, and one rank is given twice that", notes
        )
    at = place_of(frame_for(two, cause))
    ranks = real_ranks if real_ranks > 2 else _USUAL_RANKS
    differs = ScalingDiffers(
        cause, worst.factor, worst.size, worst.rest <= limit, worst is other, ranks, two.optimizer, at
    )
    return Outcome("found", "", [Finding("scaling_differs", [0, 1], [differs], where=at), *notes])


def frame_for(steps: Steps, cause: ScalingCause) -> Frame | None:
    return steps.gathers[0].frame if cause.startswith("gather") else steps.backward
