"""The words for ranks that do not train as one would. The measurement comes before the opinion."""

import math

from ...protocol.wording import Words, at_place, say
from ...words import count
from .compare import rates_to_compare
from .records import COMPARED, DependsOnAccumulation, RateDependsOnRanks, ScalingDiffers, SmallBatchNorm, Steps

_CANCELS_A_FACTOR = ("Adam", "RMSprop", "Adagrad", "Adafactor", "Lion", "Lamb", "Muon")
_ALLOW = "If it is meant, pass --allow scaling_differs."
_WITH_GRADIENT = "torch.distributed.nn.functional.all_gather"
WHAT_WAS_COMPARED = (
    f"Only the gradients of {len(COMPARED)} updates were compared, without dropout, clipping or batch statistics. "
    "Figures that the script prints or logs were not."
)


def _change(what: str, one: float, two: float, ranks: int, unit: str = "") -> str:
    """A figure that stays, doubles or halves from 1 rank to 2 is carried on to `ranks`."""
    if math.isclose(one, two, rel_tol=1e-4):
        return f"{what} stays {one:,.6g}{unit}"
    if math.isclose(2 * one, two, rel_tol=1e-4):
        return f"{what} grows from {one:,.6g} to {one * ranks:,.6g}{unit}"
    if unit and abs(one / 2 - two) <= 1 and two < one:
        return f"{what} shrinks from {one:,.6g} to {two if ranks == 2 else f'about {math.ceil(one / ranks):,}'}{unit}"
    return f"{what} goes from {one:,.6g} to {two:,.6g}{unit} on 2"


def _have_the_same_epoch(one: Steps, two: Steps) -> bool:
    """Whether both loaders hold as many samples, but for a last batch. A resumed script may give only what is left."""
    gap = abs(one.epoch * one.batch - 2 * two.epoch * two.batch)
    return bool(one.epoch and two.epoch) and gap <= max(one.batch, 2 * two.batch)


def at_scale(one: Steps, two: Steps, ranks: int) -> str:
    """Say what else changes with the number of ranks, going by the script's own settings on 1 and on 2."""
    draws = two.draws_per_update
    changes = [_change("the global batch", one.batch * draws, 2 * two.batch * draws, ranks, " samples")]
    if _have_the_same_epoch(one, two):
        epochs = (math.ceil(steps.epoch / draws) for steps in (one, two))
        changes.append(_change("an epoch", next(epochs), next(epochs), ranks, " updates"))
    changes += [_change("the learning rate", *rates, ranks) for rates in rates_to_compare(one, two)[:1]]
    return f"From 1 rank to {ranks}{'' if ranks == 2 else ', going by 1 and 2'}: {'; '.join(changes)}."


def _measurement(fact: ScalingDiffers) -> str:
    if fact.is_only_a_factor:
        return f"with 2 ranks the gradient is {fact.factor:.2f} times that of 1 rank on the same samples"
    if fact.factors:
        between = " to ".join(f"{factor:.2f}" for factor in fact.factors)
        return f"with 2 ranks each tensor's gradient is {between} times that of 1 rank on the same samples"
    dealt = ", dealt with the long ones together" if fact.is_dealt_otherwise else ""
    share = f"{fact.difference:.0%}" if fact.difference >= 0.1 else f"{fact.difference:.1%}"
    return f"with 2 ranks the gradient differs by {share} from that of 1 rank on the same samples{dealt}"


def _consequence(fact: ScalingDiffers) -> str:
    if fact.factors:
        scaled = "Each tensor has a factor of its own, the same in both updates compared."
    elif fact.is_only_a_factor:
        on_all = fact.factor ** math.log2(fact.ranks)
        scaled = f"If it goes with their number, it is {on_all:.3g} times on {fact.ranks} ranks."
    else:
        return "The difference is no constant factor."
    if any(name in fact.optimizer for name in _CANCELS_A_FACTOR):
        return f"{scaled} {fact.optimizer} cancels a constant factor, but clipping does not."
    if fact.optimizer == "SGD":
        return f"{scaled} SGD does not cancel that: it acts like a learning rate multiplied by it."
    return scaled


def _scaling_differs(fact: ScalingDiffers, who: str) -> Words:
    too_small = "DDP averages the gradients. So do not divide the loss by the world size, and multiply it by that if "
    too_small += "it is a sum over a count of all ranks."
    too_large = "Do not multiply a mean by the world size. If you all_reduce the gradients yourself, divide them by it."
    why, fix = {
        "not_averaged": (
            "The two ranks' optimizers receive different gradients, so they are not averaged.",
            "Wrap the model in DDP, call the wrapper and not model.module, and leave no_sync before the last pass.",
        ),
        "factor": (
            "The same batch on both ranks gives a factor too, so the loss is scaled by the number of ranks.",
            too_small if fact.factor < 1 else too_large,
        ),
        "sum": (
            "The same batch on both ranks gives no factor, so the loss is a sum over samples, which DDP then averages.",
            "Take the mean over the batch, or multiply the sum by the world size.",
        ),
        "mean_of_means": (
            "It depends on how the samples are dealt among the ranks, as when each takes a mean over its own tokens "
            "or weights, compares only its own rows, or has padding that reaches the result.",
            "Sum the loss, all_reduce the count, and multiply by world_size / count. For pairs of rows, gather them.",
        ),
        "gather_without_gradient": (
            f"The all_gather{at_place(fact.at)} passes no gradient back to the other ranks' rows.",
            f"Use {_WITH_GRADIENT}, which does.",
        ),
        "gather": (
            f"The step has an all_gather with a gradient{at_place(fact.at)}.",
            f"Its backward pass must add up all ranks' gradients, as that of {_WITH_GRADIENT} does.",
        ),
        "split": (
            "The loss depends on how the samples are split among the ranks.",
            "Look for a count, a mean or a comparison that covers only the rank's own batch.",
        ),
    }[fact.cause]
    return Words(_measurement(fact), [f"{why} {_consequence(fact)}"], [fix, _ALLOW])


say(ScalingDiffers, _scaling_differs)
say(
    DependsOnAccumulation,
    lambda fact, who: Words(
        f"dealing the samples otherwise among micro-batches changes the gradient by {fact.difference:.1%}"
    ),
)
say(
    RateDependsOnRanks,
    lambda fact, who: Words(
        f"the learning rate depends on the ranks: {fact.with_two:.4g} on 2 and {fact.with_one:.4g} on 1"
    ),
)
say(
    SmallBatchNorm,
    lambda fact, who: Words(
        f"batch norm sees only {count(fact.samples, 'sample')} on each rank", fixes=["Consider SyncBatchNorm."]
    ),
)
