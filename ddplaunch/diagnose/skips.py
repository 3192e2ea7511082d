"""Which ranks left out a step that the others ran, from the order of their forward and backward passes."""

from collections.abc import Sequence

from ..protocol.facts import SkippedBackward
from ..protocol.frames import Frame
from ..protocol.observations import RankView, Transition
from ..protocol.places import place_of, short_place
from ..protocol.verdicts import Verdict
from .waits import all_pending


def skipped_step(
    views: Sequence[RankView], suspects: Sequence[int] = (), *, gone_on: Sequence[int] = ()
) -> Verdict | None:
    """A suspect need not be behind: its host may have run on to its next backward pass.

    The ranks in `gone_on` are known to be past the place of their step's backward pass, whatever their stacks show.
    """
    reference = max(views, key=lambda view: (view.rank not in suspects, view.backwards))
    skippers = [
        (view, transition)
        for view in views
        if (view.backwards < reference.backwards or view.rank in suspects)
        and (transition := _bypass(view, reference, has_gone_on=view.rank in gone_on))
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
        calls=[place_of(frame) for frame in left_out.frames[:-3:-1]],
    )
    return Verdict.of("desync", [view.rank for view, _ in skippers], skipped, where=short_place(left_out.frames))


def _bypass(view: RankView, reference: RankView, *, has_gone_on: bool) -> tuple[int, Transition] | None:
    """The step at which `view` went on to a new forward pass too soon, and the transition into the pass it left out."""
    theirs = {(transition.before, transition.after): transition for transition in reference.transitions}
    for transition in sorted(view.transitions, key=lambda transition: transition.first_step):
        same = theirs.get((transition.before, transition.after))
        is_extra = same is None or (transition.before.direction == "forward" and transition.count > same.count)
        if is_extra and transition.after.direction == "forward" and (left_out := _next_backward(reference, transition)):
            return transition.last_step if same else transition.first_step, left_out
    # A skip in the very last step leaves no transition: only a forward pass that nothing followed.
    last = _usual(reference, "forward", "backward")
    is_behind = view.forwards == reference.forwards and view.backwards < reference.backwards
    if last and is_behind and view.last_was_forward and (has_gone_on or not _is_mid_step(view, last)):
        return view.backwards, last
    return None


def _usual(view: RankView, before: str | None, after: str) -> Transition | None:
    found = (
        move for move in view.transitions if move.after.direction == after and before in (None, move.before.direction)
    )
    return max(found, key=lambda transition: transition.count, default=None)


def backward_frames(view: RankView) -> list[Frame]:
    """Return the frames of the backward pass that averages, or none if there are several models to choose from."""
    usual, models = _usual(view, "forward", "backward"), {move.after.model for move in view.transitions}
    return usual.frames if usual and len(models) == 1 else []


def _is_mid_step(view: RankView, backward: Transition) -> bool:
    """Whether the rank is between its forward pass and the backward pass, and may yet get there."""
    forward = _usual(view, None, "forward")
    frames = view.ending.frames if view.ending else view.frames
    if any(frame.file.endswith("nn/modules/module.py") for frame in frames):
        return True
    if (view.ending and view.ending.how == "returned") or (view.call and view.call.kind == "leaving"):
        return False
    if view.alive and not (view.ending or view.call or all_pending(view)):
        return True
    starts = forward.frames if forward else []
    for start, end in zip(starts, backward.frames, strict=False):
        if (start.file, start.function) == (end.file, end.function) and start.line != end.line:
            lines = [frame.line for frame in frames if (frame.file, frame.function) == (end.file, end.function)]
            if start.line < end.line:
                return any(start.line <= line < end.line for line in lines)
            break
    return bool(frames)  # one line of the script does both, so its position says nothing


def _next_backward(reference: RankView, bypass: Transition) -> Transition | None:
    """Follow the reference rank's usual path, which avoids `bypass`, to its next backward pass."""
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
