"""Evidence about a rank that cannot speak for itself: it is dead, frozen, or holds the GIL."""

import json
import linecache
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence

from ..loop import Loop
from ..observations import Ending, Evidence, Frame, Stack
from ..process import linux
from ..rank.stacks import OWN_FOLDER, is_user_file
from ..verdict.hints import explain_signal
from ..words import signal_name
from .rank import Rank

_DUMP_START = re.compile(r"^(?:Stack|Current thread \w+.*) \(most recent call first\):$", re.MULTILINE)
_DUMP_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_DUMP_WAIT, _PY_SPY_WAIT = 0.5, 2.5
_NATIVE_FRAMES = 6


def parse_dump(text: str) -> list[Frame]:
    """The last stack that faulthandler wrote for the thread that took the signal."""
    frames = []
    for line in _DUMP_START.split(text)[1:][-1].split("\n")[1:] if _DUMP_START.search(text) else []:
        if not (found := _DUMP_FRAME.fullmatch(line)):
            break
        path, number = found[1], int(found[2])
        if not path.startswith(OWN_FOLDER):
            frames.append(
                Frame(path, number, found[3], linecache.getline(path, number).strip()[:200], is_user_file(path))
            )
    return frames[::-1]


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
    """With the optional py-spy: the native frames on top of the main thread's Python stack."""
    py_spy = shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if not py_spy or not rank.probe or not rank.is_probed or rank.view.stopped:
        return
    pid = rank.probe.pid
    command = [py_spy, "dump", "--native", "--json", "--pid", str(pid)]

    def native_frames() -> list[str]:
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=_PY_SPY_WAIT).stdout)
        names = []
        for frame in next(thread for thread in threads if thread["os_thread_id"] == pid)["frames"]:
            if frame["filename"].endswith(".py"):
                break
            if not frame["name"].startswith("0x"):
                names.append(f"  {frame['name'][:100]} ({os.path.basename(frame['filename'])})")
        return names[:_NATIVE_FRAMES]

    if frames := loop.offload(native_frames, _PY_SPY_WAIT + 1):
        rank.view.native_stack = [f"Rank {rank.view.rank}'s native frames, innermost first:", *frames]
