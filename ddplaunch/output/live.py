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
from ..verdict.model import STALL
from ..words import size
from . import screen
from .sampler import Row, Sample, Sampler
from .screen import cell

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.-=+*#@"
_REFRESH = 1.0


def sparkline(losses: Sequence[float | None], width: int, bars: str = _BARS) -> str:
    shown = losses[-width:]
    finite = [loss for loss in shown if loss is not None]
    low, span = min(finite, default=0.0), max(finite, default=0.0) - min(finite, default=0.0)
    return "".join("!" if loss is None else bars[round((loss - low) / (span or 1) * (len(bars) - 1))] for loss in shown)


def _short_size(amount: int | None) -> str:
    return "-" if amount is None else size(amount).replace(" ", "").removesuffix("B")


def _state(row: Row, sample: Sample) -> str:
    if row.doing == "running" and row.rank == sample.straggler:
        return "straggler"
    if row.doing == "running" and row.quiet < STALL:
        return row.phase or (f"waits {row.wait_share:.0%}" if row.wait_share and row.wait_share >= 0.1 else "running")
    quiet = f" {format_duration(row.quiet)}" if row.doing in ("busy", "idle", "running") else ""
    return (
        row.doing.replace("waiting in", "in").replace("running", "silent")
        + quiet
        + (f" ({row.phase})" if row.phase else "")
    )


def draw(sample: Sample, width: int, height: int = 10**6) -> RenderableType:
    has_gpus = any(row.gpu for row in sample.ranks)
    headers = ("RANK", "STEP", "STEP/S", "LOSS", "TREND", "CPU", "MEM", *["GPU"] * has_gpus, "STATE")
    rows = screen.table(*headers, numbers=set(headers) - {"TREND", "STATE"}, flexible="STATE")
    rows.padding = (0, 1, 0, 0) if width < 100 else (0, 1)
    bars = _BARS if screen.console().encoding.startswith("utf") else _ASCII_BARS
    room = max(height - 6, 1)
    # If not all fit, the ranks in trouble come first.
    ranks = sorted(
        sample.ranks, key=lambda row: (row.rank != sample.straggler, row.doing.startswith(("running", "waiting")))
    )[:room]
    for row in sorted(ranks, key=lambda row: row.rank):
        loss = "-" if not row.losses else "nan" if row.losses[-1] is None else f"{row.losses[-1]:.4g}"
        gpu = f"{'-' if row.gpu_percent is None else row.gpu_percent}% {_short_size(row.gpu_memory)}"
        cpu = "-" if row.cpu_percent is None else f"{row.cpu_percent:.0f}%"
        trend = sparkline(row.losses, 10 if width < 100 else 24, bars)
        cells = (
            row.rank,
            row.step,
            f"{row.rate:.{0 if row.rate >= 100 else 2}f}",
            loss,
            trend,
            cpu,
            _short_size(row.memory),
        )
        rows.add_row(
            *map(cell, (*cells, *[gpu] * has_gpus, _state(row, sample))),
            style="yellow" * (row.rank == sample.straggler),
        )
    attempt = f", attempt {sample.attempt + 1}" if sample.attempt else ""
    parts: list[RenderableType] = [
        cell(f"run {sample.run_id}: {sample.state} for {format_duration(sample.age)}{attempt}", "bold"),
        rows,
    ]
    if len(ranks) < len(sample.ranks):
        parts.append(cell(f"and {len(sample.ranks) - len(ranks)} more ranks"))
    if sample.straggler_cost:
        parts.append(
            cell(
                f"Rank {sample.straggler} is a straggler: waiting for it takes "
                f"{sample.straggler_cost:.0%} of the others' time.",
                "yellow",
            )
        )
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
