"""Ranks' stacks, with equal ones grouped."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..protocol.control import RankStacks
from ..protocol.frames import Frame, Stack
from ..words import count, name_ranks
from .screen import clip, plain
from .words import frame_line


@dataclass
class StackGroup:
    ranks: list[int]
    stacks: list[Stack]  # of the first of them
    note: str = ""


def group_stacks(ranks: Sequence[RankStacks], *, every_thread: bool) -> list[StackGroup]:
    """The rarest first: the odd rank out is usually the one that the others wait for."""
    groups: dict[object, StackGroup] = {}
    for rank in ranks:
        stacks = rank.stacks if every_thread else rank.stacks[:1]
        key = rank.note, frozenset(tuple(stack.frames) for stack in stacks)
        groups.setdefault(key, StackGroup([], stacks, rank.note)).ranks.append(rank.rank)
    return sorted(groups.values(), key=lambda group: len(group.ranks))


def _frame_lines(frames: list[Frame], every_frame: bool) -> list[str]:
    """Outermost first, as in a traceback. Of a run of library frames, the first and last say enough."""
    lines, hidden = [], 0
    for position, frame in enumerate(frames):
        inside_run = 0 < position < len(frames) - 1 and not any(
            other.user for other in frames[position - 1 : position + 2]
        )
        if inside_run and not every_frame:
            hidden += 1
            continue
        lines += [f"    ... {count(hidden, 'library frame')}"] * bool(hidden) + [f"    {frame_line(frame)}"]
        hidden = 0
    return lines


def render_stacks(groups: Sequence[StackGroup], width: int, *, every_frame: bool) -> str:
    blocks = []
    for group in groups:
        lines = [name_ranks(group.ranks) + (f": {group.note}" if group.note else "")]
        for stack in group.stacks:
            lines += [plain(f"  {stack.thread} thread"), *_frame_lines(stack.frames, every_frame)]
        blocks.append("\n".join(clip(line, width) for line in lines))
    return "\n\n".join(blocks) or "No rank has started yet."
