"""Which ranks left out a step that the others ran, from the order of their forward and backward passes."""

from collections.abc import Sequence

from ..observations import RankView, Turn
from ..words import count, name_ranks
from .frames import short_place
from .model import Verdict

SKIP_FIX = (
    "Ranks must skip a batch together (or drop the check, and pass --on-nan skip):\n"
    "  if not ddplaunch.all_finite(loss): continue    # or any_rank(flag)"
)


def skipped_step(views: Sequence[RankView]) -> Verdict | None:
    reference = max(views, key=lambda view: view.backwards)
    skippers = [
        (view, turn) for view in views if view.backwards < reference.backwards and (turn := _bypass(view, reference))
    ]
    if not skippers:
        return None
    view, (step, left_out) = min(skippers, key=lambda pair: pair[1][0])
    ranks = [view.rank for view, _ in skippers]
    verdict = Verdict.of("desync", ranks, f"{name_ranks(ranks)} skipped a backward pass")
    models = {turn.after.split()[1] for turn in reference.turns}
    of_model = f" of DDP model {int(left_out.after.split()[1]) + 1}" if len(models) > 1 else ""
    calls = " from ".join(short_place([frame]) for frame in left_out.frames[:-3:-1])
    verdict.details = [
        f"Rank {view.rank} ran {count(view.forwards, 'forward pass')} and {count(view.backwards, 'backward pass')}, "
        f"where rank {reference.rank} ran {reference.forwards} and {reference.backwards}. "
        f"It left out the backward pass{of_model} in step {step}" + (f" ({calls})." if calls else ".")
    ]
    verdict.where = short_place(left_out.frames)
    verdict.hints = [SKIP_FIX]
    return verdict


def _bypass(view: RankView, reference: RankView) -> tuple[int, Turn] | None:
    """The step at which `view` went on to a new forward pass too soon, and the turn into the pass it left out."""
    theirs = {(turn.before, turn.after): turn for turn in reference.turns}
    for turn in sorted(view.turns, key=lambda turn: turn.first_step):
        same = theirs.get((turn.before, turn.after))
        is_extra = same is None or (turn.before.startswith("forward") and turn.count > same.count)
        if is_extra and turn.after.startswith("forward") and (left_out := _next_backward(reference, turn)):
            return turn.last_step if same else turn.first_step, left_out
    # A skip in the very last step leaves no turn: only a forward pass that nothing followed.
    last = next((turn for turn in reference.turns if turn.after.startswith("backward")), None)
    if last and view.forwards == reference.forwards > 0 and not _is_mid_step(view):
        return view.backwards, last
    return None


def _is_mid_step(view: RankView) -> bool:
    if view.ending and any(frame.file.endswith("nn/modules/module.py") for frame in view.ending.frames):
        return True  # its forward pass failed
    call = view.call
    return view.alive and not (call and (call.name == "barrier" or call.kind == "leaving"))


def _next_backward(reference: RankView, bypass: Turn) -> Turn | None:
    """Where the reference rank usually goes instead, followed to its next backward pass."""
    position, avoided = bypass.before, bypass.after
    for _ in reference.turns:
        options = [
            turn for turn in reference.turns if turn.before == position and turn.after not in (avoided, position)
        ]
        if not options:
            return None
        usual = max(options, key=lambda turn: turn.count)
        if usual.after.startswith("backward"):
            return usual
        position = usual.after
    return None
