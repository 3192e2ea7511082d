"""Evidence about a rank that cannot speak for itself: it is dead, frozen, or holds the GIL."""

import itertools
import json
import re
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...probe.history import caller_at
from ...probe.stacks import frames_at
from ...protocol import counters, facts
from ...protocol.frames import Frame, Stack
from ...protocol.history import History
from ...protocol.observations import Ending, Evidence, Fact, FailedSave
from ...reaper import linux, memory
from ...words import signal_name
from . import spy
from .probe_client import ProbeClient
from .rank import Rank

_DUMP_START = re.compile(r"(Stack|(Current thread|Thread) \w+.*) \(most recent call first\):")
_DUMP_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_BEGINS_WITH_TYPE = re.compile(r"[\w.]+:")
_DUMP_WAIT, _WAIT_FOR_ALL_WORKERS = 1.0, 2.0
_MOST_LOADER_WORKERS = 16


def parse_dump(text: str) -> list[Frame]:
    """Return the stack of the thread that took faulthandler's last signal, or else that of the main thread."""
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


def keep_stack(rank: Rank, frames: list[Frame]) -> None:
    if frames:
        rank.stacks = [Stack("main", frames)]
        rank.view.evidence = replace(rank.view.evidence or Evidence(), stacks=rank.stacks)


def examine_death(rank: Rank, error_file: str, oom_kills_before: int | None) -> None:
    view = rank.view
    if not view.ending:
        view.ending = read_error_file(error_file, view.exit_code or 1)
    if view.exit_code and view.exit_code < 0:
        # @record points faulthandler at stderr.
        keep_stack(rank, parse_dump(rank.probe.dump if rank.probe else "") or parse_dump(view.tail))
        if view.exit_code == -signal.SIGABRT and rank.in_flight_at_last_collective:
            view.evidence = replace(view.evidence or Evidence(), in_flight=rank.in_flight_at_last_collective)
        if rank.probe and rank.probe.page.values[counters.SAVING] and rank.saving.path:
            rank.view.keep(FailedSave(rank.saving.path, "killed", view.backwards, rank.saving.is_atomic))
        oom_kills = linux.oom_kills()
        risen = None if oom_kills is None or oom_kills_before is None else oom_kills - oom_kills_before
        view.signal_context = facts.SignalContext(signal_name(-view.exit_code), risen, *memory.shared_memory())


def history_of(rank: Rank) -> History | None:
    """Of a rank that gloo has aborted, nothing is known but the stack and its counters."""
    view, history = rank.view, rank.collective_history
    if history is None and view.exit_code == -signal.SIGABRT and view.frames:
        history = History([caller_at(view.frames)])
    if history and rank.probe:
        values = rank.probe.page.values
        history.forwards_without_grad = int(values[counters.FORWARDS_WITHOUT_GRAD])
        history.exchanges = int(values[counters.EXCHANGES])
        history.tensor = f"{values[counters.LAST_ELEMENTS]:,.0f} {counters.DTYPES[int(values[counters.LAST_DTYPE])]}"
    return history


def read_error_file(path: str, code: int) -> Ending | None:
    """Read the error file that `@record`, or any program that follows its format, left behind."""
    try:
        with open(path, errors="replace") as file:
            message = json.loads(file.read(1 << 20))["message"]
        if isinstance(message, str):
            return Ending("exit", code, headline=message)
        text = str(message["message"])
        headline = text if _BEGINS_WITH_TYPE.match(text) else f"an error: {text}"  # the type goes to other nodes
        return Ending("raised", code, headline, str(message["extraInfo"]["py_callstack"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def look_closer(suspect: Rank | None, silent: Sequence[Rank]) -> tuple[dict[Rank, list[Frame]], list[Fact]]:
    """The silent ranks' stacks, and notes on the suspect. This blocks, and disturbs them: the verdict must be final."""
    probe = suspect.probe if suspect and suspect.is_probed else None
    notes: list[Fact] = []
    if suspect and probe and spy.find() and not suspect.view.stopped and (native := spy.native_frames(probe.pid)):
        notes.append(facts.NativeFrames(suspect.view.rank, native))
    stacks = _force_stacks(silent)
    if suspect and probe and (worker := _loader_worker(probe, stacks.get(suspect) or suspect.view.frames)):
        notes.append(worker)
    return stacks, notes


def _poll(is_done: Callable[[], bool], limit: float) -> None:
    deadline = time.monotonic() + limit
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.005)


def _may_dump(pid: int) -> bool:
    """Where the kernel does not tell, the signal is risked: the job is being stopped anyway."""
    return linux.catches(pid, linux.DUMP_SIGNAL) is not False


def _force_stacks(silent: Sequence[Rank]) -> dict[Rank, list[Frame]]:
    """Signal the silent ranks to dump their stacks, and return them. The signal may wake or crash a rank."""
    probes = {rank: rank.probe for rank in silent if rank.probe and rank.is_probed}
    probes = {rank: probe for rank, probe in probes.items() if _may_dump(probe.pid)}
    for rank, probe in probes.items():
        linux.signal_main_thread(probe.pid, linux.DUMP_SIGNAL)
        if rank.view.stopped:
            linux.signal_main_thread(probe.pid, signal.SIGCONT)
    _poll(lambda: all("<module>" in probe.dump for probe in probes.values()), _DUMP_WAIT)
    return {rank: parse_dump(probe.dump) for rank, probe in probes.items()}


def _loader_worker(probe: ProbeClient, frames: list[Frame]) -> facts.LoaderWorker | None:
    """If the rank waits for a batch, where its worker is. Forked workers answer the same signal as their rank."""
    if not any(frame.file.endswith("data/dataloader.py") for frame in frames):
        return None
    workers = [child for child in linux.children(probe.pid) if _may_dump(child.pid)][:_MOST_LOADER_WORKERS]
    for worker in workers:
        stack = _stack_of_worker(probe, worker.pid, _WAIT_FOR_ALL_WORKERS / len(workers))
        fetching = itertools.dropwhile(lambda frame: frame.function != "fetch", stack)
        if own := [frame for frame in fetching if frame.user]:
            return facts.LoaderWorker(worker.pid, own[:-4:-1])
    return None


def _stack_of_worker(probe: ProbeClient, pid: int, limit: float) -> list[Frame]:
    before = len(probe.dump)
    linux.signal_main_thread(pid, linux.DUMP_SIGNAL)
    _poll(lambda: "_worker_loop" in probe.dump[before:], limit)
    return parse_dump(probe.dump[before:])
