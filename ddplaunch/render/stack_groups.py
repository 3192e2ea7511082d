"""Ranks' stacks, with equal ones grouped."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..protocol.control import RankStacks
from ..protocol.frames import Frame, Stack, Variables
from ..protocol.wording import frame_line
from ..words import count, name_ranks, plain
from .screen import clip

_MOST_GROUPS, _MOST_VALUES = 10, 8


@dataclass
class StackGroup:
    ranks: list[int]
    stacks: list[Stack]  # the stacks of the group's first rank
    note: str = ""
    variables: dict[int, list[Variables]] = field(default_factory=dict)  # by rank


def group_stacks(ranks: Sequence[RankStacks], *, every_thread: bool) -> list[StackGroup]:
    """Group ranks with equal stacks, the smallest group first: the odd rank is usually the one that others wait for."""
    groups: dict[object, StackGroup] = {}
    for rank in ranks:
        stacks = rank.stacks if every_thread else rank.stacks[:1]
        key = rank.note, frozenset(tuple(stack.frames) for stack in stacks)
        groups.setdefault(key, StackGroup([], stacks, rank.note)).ranks.append(rank.rank)
        if rank.variables:
            groups[key].variables[rank.rank] = rank.variables
    return sorted(groups.values(), key=lambda group: len(group.ranks))


def _frame_lines(frames: list[Frame], every_frame: bool) -> list[str]:
    """List frames outermost first. A run of library frames shows only its first and last, unless `every_frame`."""
    lines, hidden = [], 0
    for position, frame in enumerate(frames):
        is_inner = 0 < position < len(frames) - 1
        inside_run = is_inner and not any(other.user for other in frames[position - 1 : position + 2])
        if inside_run and not every_frame:
            hidden += 1
            continue
        if hidden:
            lines.append(f"    ... {count(hidden, 'library frame')}")
        lines.append(f"    {frame_line(frame)}")
        hidden = 0
    return lines


def _variable_lines(variables: dict[int, list[Variables]]) -> list[str]:
    """List the variables of each frame. A value that several ranks share is given once."""
    holders: dict[Frame, dict[str, dict[str, list[int]]]] = {}
    for rank, frames in variables.items():
        for in_frame in frames:
            for name, value in in_frame.values.items():
                holders.setdefault(in_frame.frame, {}).setdefault(name, {}).setdefault(value, []).append(rank)
    lines = []
    for frame, names in holders.items():
        lines.append(f"  variables at {frame_line(frame)}")
        for name, values in names.items():
            for value, ranks in sorted(values.items(), key=lambda held: len(held[1]))[:_MOST_VALUES]:
                whose = f"on {name_ranks(ranks)}: " if len(set(ranks)) < len(variables) else ""
                lines.append(plain(f"    {whose}{name} = {value}"))
    return lines


def render_stacks(groups: Sequence[StackGroup], width: int, *, every_frame: bool) -> str:
    is_cut = len(groups) > _MOST_GROUPS and not every_frame
    blocks = []
    shown = [*groups[: _MOST_GROUPS - 1], groups[-1]] if is_cut else groups
    for group in shown:
        lines = [name_ranks(group.ranks) + (f": {group.note}" if group.note else "")]
        for stack in group.stacks:
            lines += [plain(f"  {stack.thread} thread"), *_frame_lines(stack.frames, every_frame)]
        blocks.append("\n".join(clip(line, width) for line in lines + _variable_lines(group.variables)))
    if is_cut:
        rest = [rank for group in groups[_MOST_GROUPS - 1 : -1] for rank in group.ranks]
        blocks.append(f"{name_ranks(rest)}: at {count(len(groups) - _MOST_GROUPS, 'other place')}; --all shows them")
    return "\n\n".join(blocks) or "No rank has started yet."
