"""Finds a call of `new_group` that some ranks left out. torch names groups by counting, so all must make each call."""

from collections.abc import Sequence

from ..protocol.facts import GroupLeftOut
from ..protocol.observations import NewGroup, RankView
from ..protocol.places import short_place
from .waits import all_pending


def _is_held_up_by_groups(view: RankView) -> bool:
    """gloo connects in `new_group`, and NCCL in a group's first collective."""
    frames = view.ending.frames if view.ending and view.failed else view.frames
    is_setting_up = any(operation.in_set_up for _, operation in all_pending(view))
    return is_setting_up or any(frame.function == "_new_group_with_tag" for frame in frames)


def _same(one: NewGroup, other: NewGroup) -> bool:
    return one.members == other.members and short_place(one.frames) == short_place(other.frames)


def group_left_out(views: Sequence[RankView]) -> tuple[list[int], GroupLeftOut] | None:
    """Find the ranks that left out a `new_group`. A late rank has made no call in its place, and does not count."""
    if not any(map(_is_held_up_by_groups, views)):
        return None
    calls = {view.rank: view.evidence.new_groups for view in views if view.evidence}
    by_number: dict[int, dict[int, NewGroup]] = {}
    for rank, own in calls.items():
        for call in own:
            by_number.setdefault(call.number, {})[rank] = call
    for _, made in sorted(by_number.items()):
        if len({tuple(call.members) for call in made.values()}) == 1:
            continue
        for call in {tuple(call.members): call for call in made.values()}.values():
            callers = [rank for rank, own in calls.items() if any(_same(call, own_call) for own_call in own)]
            if call.members and set(callers) <= set(call.members):
                absent = sorted(made.keys() - set(callers))
                return absent, GroupLeftOut(short_place(call.frames), callers, call.members)
    return None
