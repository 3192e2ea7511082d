"""Turns the gradients' differences into a result. The control is judged first, and then the cause is looked for."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from ...protocol.checks import CheckResult
from ...protocol.frames import Frame
from ...protocol.places import place_of
from ...protocol.verdicts import Finding
from ...words import count
from .records import (
    UPDATES,
    DependsOnAccumulation,
    Difference,
    Factors,
    RateDependsOnRanks,
    ScalingCause,
    ScalingDiffers,
    SmallBatchNorm,
    Steps,
)

_LEAST_DIFFERENCE, _MOST_NOISE, _ABOVE_NOISE = 1e-3, 2e-3, 10
_FEW_SAMPLES = 4
_USUAL_RANKS = 8
_NO_GRADIENT = "its first gradients are zero or not finite; make the first updates sound, with --smoke"


@dataclass
class Measured:
    """The experiment's results. Each field is a difference from one rank's gradient on the same samples."""

    own: list[Difference]  # two ranks, with the script's own batches
    again: Difference  # one rank once more
    reordered: Difference
    by_length: Difference  # two ranks
    by_length_in_update: Difference
    same_batch: Difference  # both ranks with one batch, against one rank with only that batch
    between_ranks: Difference  # unlike the others, this compares rank 0's gradient with rank 1's
    factors: Factors | None = None  # the factors for each tensor, fitted to `own`


def obstacle_in_record(ranks: Mapping[int, Steps]) -> str:
    """Say why the first run cannot be replayed, or return "". Each obstacle ends with what the user can do."""
    if not ranks:
        return "no torch.optim optimizer was seen to step after a backward pass; the check needs one"
    if any(steps.world != 2 for steps in ranks.values()):
        return "its 2 ranks do not form one process group; call init_process_group, and wrap the model in DDP"
    if len(ranks) < 2:
        return "only one of its 2 ranks steps an optimizer; the check needs data parallelism"
    if (updates := min(len(steps.passes) for steps in ranks.values())) < UPDATES:
        return f"it ended after {count(updates, 'update')}, and the check needs {UPDATES}; give it more data or steps"
    if obstacle := next((steps.obstacle for steps in ranks.values() if steps.obstacle), ""):
        return obstacle
    if not any(steps.draws[-1] for steps in ranks.values()):
        return "it draws no batch from a DataLoader with gradients on; feed it from one, whose samples can be replayed"
    if not all(steps.draws[-1] for steps in ranks.values()):
        return "only one rank loads the batches; let each load its own, in accelerate with dispatch_batches=False"
    gaps = [later - earlier for steps in ranks.values() for earlier, later in itertools.pairwise([0, *steps.draws])]
    if len({*gaps[1:UPDATES], *gaps[UPDATES + 1 :]}) > 1 or not 0 < gaps[1] <= min(gaps[0], gaps[UPDATES]):
        drawn = ", ".join(map(str, gaps[:UPDATES]))
        return f"its first updates draw {drawn} batches; the check needs as many for each, on both ranks"
    return ""


def obstacle_in_replay(recorded: Steps, replayed: Steps | None, ranks: int) -> str:
    on = "on 1 rank" if ranks == 1 else "when it is run again"
    if replayed is None or len(replayed.passes) < UPDATES:
        updates = count(len(replayed.passes) if replayed else 0, "update")
        return f"{on} it ends after {updates}; make it train there, as `ddplaunch --smoke --nproc {ranks}` would run it"
    if replayed.world != ranks:
        return f"{on} it forms a group of {replayed.world}; take the world size from WORLD_SIZE"
    if replayed.obstacle:
        return f"{on} {replayed.obstacle}"
    if (replayed.passes, replayed.draws) != (recorded.passes, recorded.draws):
        return (
            f"{on} its first updates take {replayed.draws[-1]} batches and {replayed.passes[-1]} backward passes, and "
            f"not {recorded.draws[-1]} and {recorded.passes[-1]}; fix the steps of accumulation by the script's flags"
        )
    if replayed.layout != recorded.layout:
        return f"{on} its optimizer holds tensors of other shapes; turn off ZeRO or FSDP1, which flatten them by rank"
    pairs = zip(recorded.weights, replayed.weights, strict=False)
    if not all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6) for a, b in pairs):
        return f"{on} its sharded model begins from other weights; start it from a checkpoint or a fixed seed"
    return ""


def obstacle_in_control(again: Difference, reordered: Difference, noise: str) -> str:
    if not math.isfinite(again.size + reordered.size):
        return _NO_GRADIENT
    if again.size > _MOST_NOISE:
        return f"the same run twice differs by {again.size:.1%}; seed its own generators, or try --cpu"
    if reordered.size <= _MOST_NOISE:
        return ""
    differ = f"the same rows in another order differ by {reordered.size:.1%}"
    if noise:
        return f"{differ}, and its {noise} draws random numbers; turn that noise off by the script's flags"
    return f"{differ}; turn off what depends on a row's place in its batch, such as packing or a generator of its own"


def _cause(measured: Measured, steps: Steps, worst: Difference, limit: float) -> ScalingCause:
    same = measured.same_batch
    # What is gathered for the loss changes it on the same batch too. What is gathered for a metric does not.
    gathers = [gather for gather in steps.gathers if not gather.is_detached or same.size > limit]
    if measured.between_ranks.size > limit:
        return "not_averaged"
    # A sum that is rightly multiplied by the ranks gives a factor on the same batch, and none on different ones.
    is_a_factor = same.rest <= limit and abs(math.log(worst.factor / same.factor)) < abs(math.log(worst.factor))
    is_a_factor &= same.size > limit
    if is_a_factor and all(gather.is_detached or gather.has_gradient for gather in gathers):
        return "factor"
    if gathers and not any(gather.has_gradient for gather in gathers):
        return "gather_without_gradient"
    if gathers:
        return "gather"
    if worst.rest <= limit and math.isclose(worst.factor, 0.5, rel_tol=0.02):
        return "sum"
    return "mean_of_means" if same.rest <= limit < worst.rest and measured.by_length.size > limit else "split"


def rates_to_compare(one: Steps, two: Steps) -> list[tuple[float, float]]:
    """Pair the rates on 1 and 2 ranks. Under a schedule, whose length goes with the epoch's, pair the base rates."""
    is_steady = all(rates == steps.rates[0] for steps in (one, two) for rates in steps.rates)
    both = (
        steps.rates[0] if is_steady and steps.rates and any(steps.rates[0]) else steps.base_rates
        for steps in (one, two)
    )
    return list(zip(*both, strict=False))


def _notes(two: Steps, one: Steps) -> list[Finding]:
    notes = []
    if differing := [pair for pair in rates_to_compare(one, two) if not math.isclose(*pair, rel_tol=1e-4)]:
        notes.append(Finding("rate_depends_on_ranks", [], [RateDependsOnRanks(*differing[0])], level="note"))
    if 0 < two.norm_samples <= _FEW_SAMPLES:
        notes.append(Finding("small_batch_norm", [], [SmallBatchNorm(two.norm_samples)], level="note"))
    return notes


def compare(measured: Measured, two: Steps, one: Steps, real_ranks: int) -> CheckResult:
    notes = _notes(two, one)
    if obstacle := obstacle_in_control(measured.again, measured.reordered, one.noise):
        return CheckResult("not_checked", obstacle, notes)
    limit = max(_LEAST_DIFFERENCE, _ABOVE_NOISE * max(measured.again.size, measured.reordered.size))
    accumulates = two.passes[0] > 1
    dealt = [measured.by_length] if accumulates else [measured.by_length, measured.by_length_in_update]
    if not all(math.isfinite(compared.size) for compared in (*measured.own, *dealt)):
        return CheckResult("not_checked", _NO_GRADIENT, notes)
    own, other = (max(group, key=lambda difference: difference.size) for group in (measured.own, dealt))
    if max(own.size, other.size) <= limit:
        if accumulates and measured.by_length_in_update.size > limit:  # that happens on one rank too
            fact = DependsOnAccumulation(measured.by_length_in_update.size)
            notes.append(Finding("depends_on_accumulation", [], [fact], where=place_of(two.backward), level="note"))
        within = f"{max(own.size, other.size, 1e-7):.0e}".replace("e-0", "e-")
        return CheckResult("held", f"2 ranks give the gradient of 1 rank on the same samples, within {within}", notes)
    worst = own if own.size > limit else other
    cause = _cause(measured, two, worst, limit)
    if cause == "sum" and two.divides_by_batch:
        why = "the loss is divided by a fixed number, and 1 rank is given twice the rows; divide by len(batch) instead"
        return CheckResult("not_checked", why, notes)
    at = place_of(frame_for(two, cause))
    ranks = real_ranks if real_ranks > 2 else _USUAL_RANKS
    differs = ScalingDiffers(
        cause, worst.factor, worst.size, worst.rest <= limit, worst is other, ranks, two.optimizer, at
    )
    factors = measured.factors
    if worst is own and not differs.is_only_a_factor and factors and factors.rest <= limit and factors.lowest > 0:
        differs.factors = [factors.lowest, factors.highest]
    return CheckResult("found", "", [Finding("scaling_differs", [0, 1], [differs], where=at), *notes])


def frame_for(steps: Steps, cause: ScalingCause) -> Frame | None:
    return steps.gathers[0].frame if cause.startswith("gather") else steps.backward
