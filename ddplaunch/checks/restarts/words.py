"""The words for a job that has not resumed as it stopped."""

from ...protocol.wording import Words, at_place, say
from ...words import count
from .records import BeganAgain, RestartDiffers

RESUME = 'A restarted script must resume by itself. Give it its flag for that with --restart-args "--resume PATH".'
SAVE_THE_OPTIMIZER = "Save optimizer.state_dict(), and load it."
SAVE_THE_SCHEDULE = "Save the scheduler's state_dict() after it has stepped, and load it after the optimizer's."
SAVE_THE_POSITION = "Save the epoch and the position in it, and go on from there."


def _began_again(fact: BeganAgain, who: str) -> Words:
    weights = "are those that the first attempt began with" if fact.is_certain else "are those of no save"
    saved = f"{fact.path} had been saved after {count(fact.update, 'update')}"
    return Words(
        "the job has begun again from the start", [f"{saved}, and this attempt's weights {weights}."], [RESUME]
    )


def _restart_differs(fact: RestartDiffers, who: str) -> Words:
    lost, fix = {
        "steps": (f"its optimizer is at step {fact.after:g}, where it was at {fact.before:g}", SAVE_THE_OPTIMIZER),
        "rate": (f"the learning rate is {fact.after:g}, where it was {fact.before:g}", SAVE_THE_SCHEDULE),
        "data": ("its data begins again with the very first batch", SAVE_THE_POSITION),
    }[fact.what]
    return Words(f"the job has resumed{at_place(fact.at)}, and {lost}", fixes=[fix], is_a_detail_too=True)


say(BeganAgain, _began_again)
say(RestartDiffers, _restart_differs)
