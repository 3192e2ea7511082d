"""Small pieces of wording that all our messages share."""

import re
import signal
from collections.abc import Iterable, Sequence

_MOST_RANGES = 6
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def number_ranges(numbers: Iterable[int]) -> str:
    """Write numbers like "0,2-7", cut short if that gets long."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:_MOST_RANGES])
    rest = sum(last - first + 1 for first, last in runs[_MOST_RANGES:])
    return f"{text} and {rest} more" if rest else text


def name_ranks(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {number_ranges(ranks)}"


def count(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith(("s", "tch")) else f"{noun}s"
    return f"{number} {noun if number == 1 else plural}"


def listing(names: Sequence[str], most: int = 4) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def size(amount: int) -> str:
    if amount >= 1 << 30:
        return f"{amount / (1 << 30):.1f} GB"
    return f"{amount >> 10} kB" if 0 < amount < 1 << 20 else f"{amount >> 20} MB"


def accumulates(updates: int, backwards: int) -> bool:
    """True if an update takes several backward passes. One may be under way; a rank without hooks counts no updates."""
    return 0 < updates < backwards - 1


def steps_cell(updates: int, backwards: int) -> str:
    return f"{updates} ({backwards})" if accumulates(updates, backwards) else str(backwards)


def plain(text: str) -> str:
    """Remove terminal escapes and control characters."""
    return _CONTROL.sub("", text)
