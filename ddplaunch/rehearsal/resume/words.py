"""The words for what `--check resume` finds."""

from ...checks.restarts.words import RESUME, SAVE_THE_OPTIMIZER, SAVE_THE_POSITION, SAVE_THE_SCHEDULE
from ...protocol.wording import Words, say
from ...words import count, listing
from .records import (
    BestReplaced,
    DataLost,
    GeneratorsAfresh,
    NotResumed,
    OptimizerLost,
    PlateauLost,
    RateLost,
    ScalerLost,
    SnapshotLost,
    WeightsLost,
    WeightsRounded,
)


def _not_resumed(fact: NotResumed, who: str) -> Words:
    how = "with --restart-args" if fact.has_arguments else "as it is"
    loads = "its weights are not those of the save" if fact.has_loaded else "it loads nothing"
    other = f"Check that --restart-args is the script's own way to resume from {listing(fact.paths, 2)}."
    return Words(f"started {how}, the job begins again: {loads}", fixes=[other if fact.has_arguments else RESUME])


def _weights_lost(fact: WeightsLost, who: str) -> Words:
    norms = f"a sample has the norm {fact.norm_now:.6g}, where it had {fact.norm:.6g}"
    what, fix = {
        "weights": ("the weights are", "Load every trained parameter, and change none of them afterwards."),
        "buffers": (f"the buffers of {fact.name} are", "Save the model's state_dict(), and not only its parameters."),
        "other": (
            f"another module that changes with training, such as an average ({fact.name}), is",
            "Save the average or the teacher too, and load it from its own entry.",
        ),
    }[fact.what]
    return Words(f"{what} not as at the save: {norms}", fixes=[fix])


def _optimizer_lost(fact: OptimizerLost, who: str) -> Words:
    was = "" if fact.steps is None else f", where it was at step {fact.steps:,}"
    said = f"{fact.name} starts again with no moments{was}" if fact.is_empty else f"{fact.name} has other moments"
    if not fact.is_empty and fact.steps != fact.steps_now:
        said = f"{fact.name} is at step {fact.steps_now or 0:,}{was}"
    return Words(said, fixes=[SAVE_THE_OPTIMIZER])


def _rate_lost(fact: RateLost, who: str) -> Words:
    when = f", {count(fact.after, 'update')} after the save" if fact.after > 1 else ""
    said = f"the learning rate is {fact.rate_now:.4g} where it was {fact.rate:.4g}{when}"
    if fact.is_forecast:
        said = f"the learning rate would be {fact.rate_now:.4g} and not {fact.rate:.4g}, "
        said += f"{count(fact.after, 'step')} of the scheduler later"
    by_hand = "Save the step or the epoch that the rate is worked out from, and go on from it."
    return Words(said, fixes=[SAVE_THE_SCHEDULE if fact.has_scheduler else by_hand])


def _scaler_lost(fact: ScalerLost, who: str) -> Words:
    now, then = (f"{fact.scale_now:g} after {fact.good_steps_now}", f"{fact.scale:g} after {fact.good_steps}")
    return Words(
        f"the gradient scaler is at {now} good steps, where it was at {then}",
        fixes=["Save the scaler's state_dict(), and load it."],
    )


def _data_lost(fact: DataLost, who: str) -> Words:
    said = {
        "from_the_start": "the data begins again with the very first batches",
        "earlier_epoch": "the batches of an earlier epoch come again, in the same order",
        "later_epoch": "a whole epoch is left out",
        "part_of_an_epoch": "the part of an epoch before the save is done again",
        "shuffled_afresh": "after a resume the random draws start afresh, so earlier batches come again",
        "other_order": "after a resume the batches come in another order",
        "next_epoch": "the batches are right up to the end of the resumed epoch, and differ from the next one on",
    }[fact.how]
    if fact.how == "next_epoch":
        return Words(
            said, fixes=["Skip consumed batches in the resumed epoch only, and count epochs on from the saved."]
        )
    return Words(said, fixes=[] if fact.how in ("other_order", "shuffled_afresh") else [SAVE_THE_POSITION])


def _best_replaced(fact: BestReplaced, who: str) -> Words:
    fixes = ["Save the best metric too."] if "best" in fact.path.lower() else []
    return Words(f"the resumed run replaced {fact.path}, which the unbroken one kept", fixes=fixes)


say(NotResumed, _not_resumed)
say(WeightsLost, _weights_lost)
say(OptimizerLost, _optimizer_lost)
say(RateLost, _rate_lost)
say(ScalerLost, _scaler_lost)
say(
    PlateauLost,
    lambda fact, who: Words(
        f"ReduceLROnPlateau has seen {count(fact.steps_now, 'metric')}, where it had seen {fact.steps}",
        fixes=[SAVE_THE_SCHEDULE],
    ),
)
say(
    SnapshotLost,
    lambda fact, who: Words(f"a copy of earlier weights, such as the best ({fact.name}), is not as at the save"),
)
say(DataLost, _data_lost)
say(GeneratorsAfresh, lambda fact, who: Words("after a resume torch's random generator is not as at the save"))
say(WeightsRounded, lambda fact, who: Words("the checkpoint keeps the weights in half precision only"))
say(BestReplaced, _best_replaced)
