"""`ddplaunch top`: a row for each rank, redrawn every second."""

import contextlib
import os
import select
import termios
import tty
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from rich.console import Group, RenderableType
from rich.live import Live

from ..checks.time.words import split_in_words
from ..durations import format_duration
from ..protocol.time_split import Use, mean_of
from ..protocol.verdicts import STALL
from ..runs.sampler import RankSample, Sample, Sampler
from ..words import accumulates, count, name_ranks, size, steps_cell
from . import screen
from .command_lines import short_command
from .screen import cell
from .wording import awaited

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.-=+*#@"
_REFRESH = 1.0
_WIDE = 100
# Each column's header -> the width of the narrowest screen that shows it.
_COLUMNS = {"RANK": 0, "STEP": 0, "STEP/S": 50, "LOSS": 0, "TREND": 75, "COMP": 110, "DATA": 70, "WAIT": 70}
_COLUMNS |= {"SAVE": 120, "REST": 120, "CPU": 60, "MEM": 60, "GPU": 70, "STATE": 0}
_USES: dict[str, Use] = {"COMP": "compute", "DATA": "data", "WAIT": "averaging", "SAVE": "saving", "REST": "other"}
_AROUND_THE_ROWS, _MOST_GROUPS = 8, 3


def sparkline(losses: Sequence[float | None], width: int, bars: str = _BARS) -> str:
    shown = losses[-width:]
    finite = [loss for loss in shown if loss is not None]
    low, span = min(finite, default=0.0), max(finite, default=0.0) - min(finite, default=0.0)
    return "".join("!" if loss is None else bars[round((loss - low) / (span or 1) * (len(bars) - 1))] for loss in shown)


def _short_size(amount: int | None) -> str:
    return "-" if amount is None else size(amount).replace(" ", "").removesuffix("B")


def _state(row: RankSample, sample: Sample) -> str:
    state, text = row.activity.state, row.doing
    if state == "running" and row.rank == sample.straggler:
        return "straggler"
    if state == "running" and row.quiet < STALL:
        return row.phase or "running"
    if state in ("busy", "idle", "running"):
        text = f"{'silent' if state == 'running' else state} {format_duration(row.quiet)}"
    elif state == "waiting" and (row.activity.operation or row.activity.seq):
        text = awaited(row.activity)
    return text + (f" ({row.phase})" if row.phase else "")


def _cells(row: RankSample, sample: Sample, width: int) -> dict[str, object]:
    bars = _BARS if screen.console().encoding.startswith("utf") else _ASCII_BARS
    rate = row.rate * row.updates / row.step if accumulates(row.updates, row.step) else row.rate
    return {
        "RANK": row.rank,
        "STEP": steps_cell(row.updates, row.step),
        "STEP/S": f"{rate:.{0 if rate >= 100 else 2}f}",
        **{name: f"{row.time.share(use):.0%}" if row.time else "-" for name, use in _USES.items()},
        "LOSS": "-" if not row.losses else "nan" if row.losses[-1] is None else f"{row.losses[-1]:.4g}",
        "TREND": sparkline(row.losses, 8 if width < _WIDE else 16, bars),
        "CPU": "-" if row.cpu_percent is None else f"{row.cpu_percent:.0f}%",
        "MEM": _short_size(row.memory),
        "GPU": f"{'-' if row.gpu_percent is None else row.gpu_percent}% {_short_size(row.gpu_memory)}",
        "STATE": _state(row, sample),
    }


def _table(sample: Sample, ranks: list[RankSample], width: int) -> RenderableType:
    has_gpus = any(row.gpu for row in sample.ranks)
    left_out = ("GPU",) if not has_gpus else ("CPU", "MEM") if width < _WIDE else ()
    headers = [name for name, least in _COLUMNS.items() if width >= least and name not in left_out]
    table = screen.table(*headers, numbers=set(headers) - {"TREND", "STATE"}, flexible="STATE")
    table.padding = (0, 1, 0, 0) if width < _WIDE else (0, 1)
    for row in ranks:
        cells = _cells(row, sample, width)
        table.add_row(*(cell(cells[name]) for name in headers), style="yellow" if row.rank == sample.straggler else "")
    return table


def _odd_ones(sample: Sample) -> list[RankSample]:
    """Return the ranks that stand out from the others, the oddest first."""
    usual = Counter(row.doing for row in sample.ranks).most_common(1)[0][0]
    step = median(row.step for row in sample.ranks)
    data = median(row.time.share("data") if row.time else 0 for row in sample.ranks)

    def oddities(row: RankSample) -> tuple[bool, ...]:
        is_behind = step - row.step > 1 + 2 * row.rate  # nodes answer at different moments
        is_starved = row.time is not None and row.time.share("data") > data + 0.15
        is_stuck = row.doing != usual and row.activity.state not in ("running", "waiting")
        is_nan = row.losses[-1:] == [None]
        return row.rank == sample.straggler, is_stuck, is_nan, is_behind, is_starved, row.doing != usual

    return sorted((row for row in sample.ranks if any(oddities(row))), key=oddities, reverse=True)


def _grouped(rows: Sequence[RankSample]) -> list[str]:
    groups: dict[str, list[RankSample]] = defaultdict(list)
    for row in rows:
        groups[row.doing].append(row)
    largest = sorted(groups.items(), key=lambda group: -len(group[1]))[:_MOST_GROUPS]
    lines = [f"{name_ranks([row.rank for row in same])}: {doing}" for doing, same in largest]
    rest = len(rows) - sum(len(same) for _, same in largest)
    return [*lines, f"and {count(rest, 'more rank')}"] if rest else lines


def draw(sample: Sample, other_commands: Sequence[Sequence[str]], width: int, height: int) -> RenderableType:
    room, shown = max(height - _AROUND_THE_ROWS, 1), sample.ranks
    if len(shown) > room:  # one usual rank stands for the rest
        odd = _odd_ones(sample)[: room - 1]
        usual = next(row for row in sample.ranks if all(row is not odd_row for odd_row in odd))
        shown = sorted([*odd, usual], key=lambda row: row.rank)
    attempt = f", attempt {sample.attempt}" if sample.attempt else ""
    name = f" ({sample.name})" if sample.name else ""
    headline = cell(f"run {sample.run_id}{name}, {format_duration(sample.age)} old{attempt}: {sample.state}", "bold")
    command = short_command(sample.command[1:], other_commands, width - headline.cell_len - 2)
    first_line = cell("  ").join([headline, cell(command)])
    first_line.truncate(max(width, headline.cell_len))
    parts: list[RenderableType] = [first_line]
    if shown:
        parts.append(_table(sample, shown, width))
    numbers = {row.rank for row in shown}
    parts += map(cell, _grouped([row for row in sample.ranks if row.rank not in numbers]))
    if split := mean_of([row.time for row in sample.ranks if row.time]):
        parts.append(cell(f"Time: {split_in_words(split.shares)}."))
    if any(accumulates(row.updates, row.step) for row in shown):
        parts.append(cell("STEP is updates (backward passes), since this attempt's start."))
    if sample.straggler_cost:
        cost = f"waiting for it takes {sample.straggler_cost:.0%} of the others' time"
        parts.append(cell(f"Rank {sample.straggler} is a straggler: {cost}.", "yellow"))
    return Group(*parts)


@contextlib.contextmanager
def _single_keys() -> Iterator[list[int]]:
    if not os.isatty(0):
        yield []
        return
    modes = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield [0]
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, modes)


def follow(sampler: Sampler, other_commands: Sequence[Sequence[str]]) -> None:
    """Redraw the screen until the job ends, or the user presses q or Ctrl-C."""
    console = screen.console()
    with (
        contextlib.suppress(KeyboardInterrupt),
        _single_keys() as keyboard,
        Live(console=console, auto_refresh=False) as live,
    ):
        sample = sampler.first_sample()
        while sampler.record.state == "running":
            live.update(draw(sample, other_commands, console.width, console.height), refresh=True)
            if select.select(keyboard, [], [], _REFRESH)[0] and os.read(0, 1) in (b"q", b"Q", b""):
                return
            sample = sampler.sample()
