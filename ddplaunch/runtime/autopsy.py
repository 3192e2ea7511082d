"""Evidence about a rank that cannot speak for itself: it is dead, frozen, or holds the GIL."""

import itertools
import json
import os
import re
import shutil
import signal
from collections.abc import Sequence
from dataclasses import replace

from ..diagnose.hints import explain_signal
from ..probe.stacks import frames_at
from ..protocol.observations import Ending, Evidence, Frame, Stack
from ..reaper import linux
from ..render.last_screen import frame_line
from ..words import signal_name
from . import spy
from .loop import Loop
from .rank import Rank

_DUMP_START = re.compile(r"(Stack|(Current thread|Thread) \w+.*) \(most recent call first\):")
_DUMP_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_DUMP_WAIT = 0.5
_MOST_LOADER_WORKERS = 16


def parse_dump(text: str) -> list[Frame]:
    """From faulthandler's last dump: the stack of the thread that took the signal, or else the main thread's."""
    stacks: list[tuple[str, list[tuple[str, int, str]]]] = []
    for line in text.splitlines():
        if line.startswith(("Fatal Python error", "Stack (")):
            stacks = []
        if _DUMP_START.fullmatch(line):
            stacks.append((line, []))
        elif stacks and (found := _DUMP_FRAME.fullmatch(line)):
            stacks[-1][1].append((found[1], int(found[2]), found[3]))
    current = (places for title, places in stacks if title.startswith("Current") and places)
    return frames_at(next(current, stacks[-1][1] if stacks else [])[::-1])  # the oldest thread comes last


def _keep_stack(rank: Rank, frames: list[Frame]) -> None:
    if frames:
        rank.stacks = [Stack("main", frames)]
        rank.view.evidence = rank.view.evidence or Evidence()
        rank.view.evidence.stacks = rank.stacks


def examine_death(rank: Rank, error_file: str, oom_kills_before: int | None) -> None:
    view = rank.view
    if not view.ending:
        view.ending = read_error_file(error_file, view.exit_code or 1)
    if view.exit_code and view.exit_code < 0:
        # @record points faulthandler at stderr.
        _keep_stack(rank, parse_dump(rank.probe.dump if rank.probe else "") or parse_dump(view.tail))
        if view.exit_code == -signal.SIGABRT and rank.in_flight_at_last_collective:
            view.evidence = replace(view.evidence or Evidence(), in_flight=rank.in_flight_at_last_collective)
        oom_kills = linux.oom_kills()
        risen = None if oom_kills is None or oom_kills_before is None else oom_kills - oom_kills_before
        shm = shutil.disk_usage("/dev/shm") if os.path.isdir("/dev/shm") else None
        view.facts = explain_signal(
            signal_name(-view.exit_code), risen, shm.used if shm else 0, shm.total if shm else 0
        )


def read_error_file(path: str, code: int) -> Ending | None:
    """What `@record`, or any program that follows its format, left behind."""
    try:
        with open(path, errors="replace") as file:
            message = json.loads(file.read(1 << 20))["message"]
        if isinstance(message, str):
            return Ending("exit", code, headline=message)
        return Ending("raised", code, str(message["message"]), str(message["extraInfo"]["py_callstack"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def force_stacks(loop: Loop, silent: Sequence[Rank]) -> None:
    """By signal, which can cut a sleep short or worse: only once the verdict is final."""
    probes = [(rank, rank.probe) for rank in silent if rank.probe and rank.is_probed and linux.DUMP_SIGNAL]
    probes = [(rank, probe) for rank, probe in probes if linux.catches(probe.pid, linux.DUMP_SIGNAL)]
    for rank, probe in probes:
        linux.signal_main_thread(probe.pid, linux.DUMP_SIGNAL)
        if rank.view.stopped:
            linux.signal_main_thread(probe.pid, signal.SIGCONT)
    loop.until(lambda: all("<module>" in probe.dump for _, probe in probes), _DUMP_WAIT, poll=0.01)
    for rank, probe in probes:
        _keep_stack(rank, parse_dump(probe.dump))


def add_native_stack(loop: Loop, rank: Rank) -> None:
    if not spy.find() or not rank.probe or not rank.is_probed or rank.view.stopped:
        return
    pid = rank.probe.pid
    if frames := loop.offload(lambda: spy.native_frames(pid), spy.WAIT + 1):
        rank.view.notes += [f"Rank {rank.view.rank}'s native frames, innermost first:", *frames]


def add_loader_stack(loop: Loop, rank: Rank) -> None:
    """If it waits for a batch, where its loader's worker is. Forked workers answer the same signal as their rank."""
    probe, view = rank.probe, rank.view
    if not probe or not any(frame.file.endswith("data/dataloader.py") for frame in view.frames):
        return
    workers = [child for child in linux.children(probe.pid) if linux.catches(child.pid, linux.DUMP_SIGNAL)]
    for worker in workers[:_MOST_LOADER_WORKERS]:
        before = probe.dump
        linux.signal_main_thread(worker.pid, linux.DUMP_SIGNAL)
        loop.until(lambda: "_worker_loop" in probe.dump[len(before) :], _DUMP_WAIT / 4, poll=0.005)  # noqa: B023
        frames = parse_dump(probe.dump[len(before) :])
        fetching = itertools.dropwhile(lambda frame: frame.function != "fetch", frames)
        if own := [frame for frame in fetching if frame.user]:
            lines = [f"  {frame_line(frame)}" for frame in own[:-4:-1]]
            view.notes += [f"Its loader's worker (pid {worker.pid}) is at:", *lines]
            return
