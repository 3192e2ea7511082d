"""A profile of a running job: its costliest lines for each group of like ranks, and speedscope's format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..protocol.control import RankProfile
from ..protocol.frames import Frame
from ..protocol.time_split import Profile
from ..protocol.wording import frame_line
from ..words import count, name_ranks
from .screen import clip

_UNLIKE = 0.25  # ranks are grouped unless they spend this share of their time at different lines
_MOST_LINES, _MOST_GROUPS, _LEAST_SHARE = 8, 8, 0.01


@dataclass
class CostlyLine:
    share: float
    frame: Frame
    inside: str  # the library function in which most of the line's time was spent


@dataclass
class ProfileGroup:
    ranks: list[int]
    lines: list[CostlyLine]
    note: str = ""


def _shares(profile: Profile) -> dict[tuple[Frame, str], float]:
    shares: dict[tuple[Frame, str], float] = {}
    for stack, seen in zip(profile.stacks, profile.counts, strict=True):
        if frames := [profile.frames[position] for position in stack]:
            own = next((frame for frame in reversed(frames) if frame.user), frames[-1])
            key = own, "" if own is frames[-1] else frames[-1].function
            shares[key] = shares.get(key, 0) + seen / (sum(profile.counts) or 1)
    return shares


def _by_line(shares: dict[tuple[Frame, str], float]) -> dict[Frame, float]:
    lines: dict[Frame, float] = {}
    for (frame, _), share in shares.items():
        lines[frame] = lines.get(frame, 0) + share
    return lines


def _distance(one: dict[Frame, float], other: dict[Frame, float]) -> float:
    return sum(abs(one.get(frame, 0) - other.get(frame, 0)) for frame in one.keys() | other.keys()) / 2


def group_profiles(ranks: Sequence[RankProfile]) -> list[ProfileGroup]:
    """Group the ranks whose profiles are alike. The smallest group comes first, as with stacks."""
    alike: list[tuple[dict[Frame, float], list[RankProfile]]] = []
    for rank in ranks:
        lines = _by_line(_shares(rank.profile))
        for first, members in alike:
            if members[0].note == rank.note and _distance(first, lines) < _UNLIKE:
                members.append(rank)
                break
        else:
            alike.append((lines, [rank]))
    return sorted((_summed_up(members) for _, members in alike), key=lambda group: len(group.ranks))


def _summed_up(members: list[RankProfile]) -> ProfileGroup:
    shares: dict[tuple[Frame, str], float] = {}
    for member in members:
        for key, share in _shares(member.profile).items():
            shares[key] = shares.get(key, 0) + share / len(members)
    lines = []
    for frame, share in sorted(_by_line(shares).items(), key=lambda line: -line[1])[:_MOST_LINES]:
        inside = max((key for key in shares if key[0] == frame), key=shares.__getitem__)[1]
        if share >= _LEAST_SHARE:
            lines.append(CostlyLine(round(share, 3), frame, inside))
    return ProfileGroup([member.rank for member in members], lines, members[0].note)


def render_profile(groups: Sequence[ProfileGroup], width: int) -> str:
    shown = [*groups[: _MOST_GROUPS - 1], groups[-1]] if len(groups) > _MOST_GROUPS else groups
    blocks = []
    for group in shown:
        lines = [name_ranks(group.ranks) + (f": {group.note}" if group.note else "")]
        lines += [
            f"  {line.share:4.0%}  {frame_line(line.frame)}{f'  [{line.inside}]' if line.inside else ''}"
            for line in group.lines
        ]
        blocks.append("\n".join(clip(line, width) for line in lines))
    if len(groups) > len(shown):
        blocks.append(f"and {count(len(groups) - len(shown), 'more group')}; --json has all")
    return "\n\n".join(blocks) or "No rank has started yet."


def as_speedscope(ranks: Sequence[RankProfile], seconds: float) -> dict[str, Any]:
    frames: dict[Frame, int] = {}
    profiles = []
    for rank in (rank for rank in ranks if rank.profile.counts):
        own = [frames.setdefault(frame, len(frames)) for frame in rank.profile.frames]
        scale = seconds / (sum(rank.profile.counts) or 1)
        samples = [[own[position] for position in stack] for stack in rank.profile.stacks]
        weights = [seen * scale for seen in rank.profile.counts]
        times = {"unit": "seconds", "startValue": 0, "endValue": seconds}
        profiles.append(
            {"type": "sampled", "name": f"rank {rank.rank}", **times, "samples": samples, "weights": weights}
        )
    named = [{"name": f"{frame.function}:{frame.line}", "file": frame.file, "line": frame.line} for frame in frames]
    return {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "shared": {"frames": named},
        "profiles": profiles,
    }
