"""`ddplaunch top`: a row for each rank, redrawn every second."""

import contextlib
import os
import select
import termios
import tty
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.live import Live

from ..durations import format_duration
from ..protocol.verdicts import STALL
from ..runs.sampler import Row, Sample, Sampler
from ..words import count, size
from . import screen
from .screen import cell
from .wording import awaited

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.-=+*#@"
_REFRESH = 1.0
_WIDE = 100
# With the narrowest screen that each is shown on.
_COLUMNS = {"RANK": 0, "STEP": 0, "STEP/S": 50, "LOSS": 0, "TREND": 75, "CPU": 60, "MEM": 60, "GPU": 70, "STATE": 0}


def sparkline(losses: Sequence[float | None], width: int, bars: str = _BARS) -> str:
    shown = losses[-width:]
    finite = [loss for loss in shown if loss is not None]
    low, span = min(finite, default=0.0), max(finite, default=0.0) - min(finite, default=0.0)
    return "".join("!" if loss is None else bars[round((loss - low) / (span or 1) * (len(bars) - 1))] for loss in shown)


def _short_size(amount: int | None) -> str:
    return "-" if amount is None else size(amount).replace(" ", "").removesuffix("B")


def _state(row: Row, sample: Sample) -> str:
    state, text = row.activity.state, row.doing
    if state == "running" and row.rank == sample.straggler:
        return "straggler"
    if state == "running" and row.quiet < STALL:
        return row.phase or (f"waits {row.wait_share:.0%}" if row.wait_share and row.wait_share >= 0.1 else "running")
    if state in ("busy", "idle", "running"):
        text = f"{'silent' if state == 'running' else state} {format_duration(row.quiet)}"
    elif state == "waiting" and (row.activity.operation or row.activity.seq):
        text = awaited(row.activity)
    return text + (f" ({row.phase})" if row.phase else "")


def _cells(row: Row, sample: Sample, width: int) -> dict[str, object]:
    bars = _BARS if screen.console().encoding.startswith("utf") else _ASCII_BARS
    return {
        "RANK": row.rank,
        "STEP": row.step,
        "STEP/S": f"{row.rate:.{0 if row.rate >= 100 else 2}f}",
        "LOSS": "-" if not row.losses else "nan" if row.losses[-1] is None else f"{row.losses[-1]:.4g}",
        "TREND": sparkline(row.losses, 10 if width < _WIDE else 24, bars),
        "CPU": "-" if row.cpu_percent is None else f"{row.cpu_percent:.0f}%",
        "MEM": _short_size(row.memory),
        "GPU": f"{'-' if row.gpu_percent is None else row.gpu_percent}% {_short_size(row.gpu_memory)}",
        "STATE": _state(row, sample),
    }


def _table(sample: Sample, ranks: list[Row], width: int) -> RenderableType:
    has_gpus = any(row.gpu for row in sample.ranks)
    headers = [name for name, least in _COLUMNS.items() if width >= least and (has_gpus or name != "GPU")]
    table = screen.table(*headers, numbers=set(headers) - {"TREND", "STATE"}, flexible="STATE")
    table.padding = (0, 1, 0, 0) if width < _WIDE else (0, 1)
    for row in ranks:
        cells = _cells(row, sample, width)
        table.add_row(*(cell(cells[name]) for name in headers), style="yellow" * (row.rank == sample.straggler))
    return table


def draw(sample: Sample, width: int, height: int = 10**6) -> RenderableType:
    def trouble_first(row: Row) -> tuple[bool, bool]:
        return row.rank != sample.straggler, row.activity.state in ("running", "waiting")

    shown = sorted(sorted(sample.ranks, key=trouble_first)[: max(height - 6, 1)], key=lambda row: row.rank)
    attempt = f", attempt {sample.attempt}" if sample.attempt else ""
    headline = f"run {sample.run_id}, {format_duration(sample.age)} old{attempt}: {sample.state}"
    parts: list[RenderableType] = [cell(headline, "bold"), *([_table(sample, shown, width)] if shown else [])]
    if len(shown) < len(sample.ranks):
        parts.append(cell(f"and {count(len(sample.ranks) - len(shown), 'more rank')}"))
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


def follow(sampler: Sampler) -> None:
    """Until the job ends, or the user presses q or Ctrl-C."""
    console = screen.console()
    with (
        contextlib.suppress(KeyboardInterrupt),
        _single_keys() as keyboard,
        Live(console=console, auto_refresh=False) as live,
    ):
        sample = sampler.first_sample()
        while sampler.record.state == "running":
            live.update(draw(sample, console.width, console.height), refresh=True)
            if select.select(keyboard, [], [], _REFRESH)[0] and os.read(0, 1) in (b"q", b"Q", b""):
                return
            sample = sampler.sample()
