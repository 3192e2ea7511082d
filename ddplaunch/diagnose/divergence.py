"""Which ranks left out a step that the others ran, from the order of their forward and backward passes."""

from collections.abc import Sequence

from ..protocol.facts import SkippedBackward
from ..protocol.observations import RankView, Transition
from ..protocol.verdicts import Verdict
from .frames import short_place


def skipped_step(views: Sequence[RankView]) -> Verdict | None:
    reference = max(views, key=lambda view: view.backwards)
    skippers = [
        (view, transition)
        for view in views
        if view.backwards < reference.backwards and (transition := _bypass(view, reference))
    ]
    if not skippers:
        return None
    view, (step, left_out) = min(skippers, key=lambda pair: pair[1][0])
    models = {transition.after.model for transition in reference.transitions}
    skipped = SkippedBackward(
        *(view.rank, view.forwards, view.backwards),
        *(reference.rank, reference.forwards, reference.backwards),
        step=step,
        model=left_out.after.model + 1 if len(models) > 1 else None,
        calls=[short_place([frame]) for frame in left_out.frames[:-3:-1]],
    )
    verdict = Verdict.of("desync", [view.rank for view, _ in skippers], skipped)
    verdict.where = short_place(left_out.frames)
    return verdict


def _bypass(view: RankView, reference: RankView) -> tuple[int, Transition] | None:
    """The step at which `view` went on to a new forward pass too soon, and the transition into the pass it left out."""
    theirs = {(transition.before, transition.after): transition for transition in reference.transitions}
    for transition in sorted(view.transitions, key=lambda transition: transition.first_step):
        same = theirs.get((transition.before, transition.after))
        is_extra = same is None or (transition.before.direction == "forward" and transition.count > same.count)
        if is_extra and transition.after.direction == "forward" and (left_out := _next_backward(reference, transition)):
            return transition.last_step if same else transition.first_step, left_out
    # A skip in the very last step leaves no transition: only a forward pass that nothing followed.
    last = next((transition for transition in reference.transitions if transition.after.direction == "backward"), None)
    if last and view.forwards == reference.forwards > 0 and not _is_mid_step(view):
        return view.backwards, last
    return None


def _is_mid_step(view: RankView) -> bool:
    if view.ending and any(frame.file.endswith("nn/modules/module.py") for frame in view.ending.frames):
        return True  # its forward pass failed
    call = view.call
    return view.alive and not (call and (call.name == "barrier" or call.kind == "leaving"))


def _next_backward(reference: RankView, bypass: Transition) -> Transition | None:
    """Where the reference rank usually goes instead, followed to its next backward pass."""
    position, avoided = bypass.before, bypass.after
    for _ in reference.transitions:
        options = [
            transition
            for transition in reference.transitions
            if transition.before == position and transition.after not in (avoided, position)
        ]
        if not options:
            return None
        usual = max(options, key=lambda transition: transition.count)
        if usual.after.direction == "backward":
            return usual
        position = usual.after
    return None
