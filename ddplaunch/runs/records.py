"""Run records: a private folder for each run, with what it was, its ranks' logs, and its report."""

import contextlib
import json
import os
import shutil
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..console.writer import LogFile
from ..errors import LaunchError
from ..masking import mask_command
from ..protocol.codec import decode
from ..reaper import linux

FORMAT = 1
KEPT_RUNS, KEPT_BYTES = 100, 1 << 30
_LOG_BYTES_FOR_A_NODE, _LEAST_LOG_BYTES = 32 << 20, 64 << 10


class DamagedRecord(LaunchError):
    def __init__(self, message: str) -> None:
        super().__init__(message, exit_code=1)


@dataclass
class RunInfo:
    run_id: str
    host: str
    pid: int
    command: list[str]
    started: float
    cwd: str = ""
    socket: str = ""
    process_start: int = 0
    machine: str = ""  # tells apart hosts and containers that share a name and a home folder
    format: int = FORMAT
    name: str = ""


def runs_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "ddplaunch", "runs")


def this_machine() -> str:
    boot = linux.read_text("/proc/sys/kernel/random/boot_id").strip()
    return f"{boot} {os.path.basename(os.path.realpath('/proc/self/ns/pid'))}"


def write_json(path: str | Path, value: object) -> None:
    """Whole or not at all, except into a device or a pipe."""
    text = json.dumps(value, default=vars, indent=1) + "\n"
    if (os.path.exists(path) and not os.path.isfile(path)) or os.path.islink(path):
        with open(path, "a" if str(path).startswith("/dev/") else "w") as file:
            file.write(text)
        return
    draft = Path(f"{path}.{os.getpid()}.tmp")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_text())
        if data["format"] > FORMAT:
            raise DamagedRecord(f"{path} has format {data['format']}, from a newer ddplaunch")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedRecord(f"{path} is damaged ({type(error).__name__})") from None
    if isinstance(data.get("command"), list):  # an earlier release stored it whole
        data["command"] = mask_command(list(map(str, data["command"])))
    return dict(data)


@dataclass
class RunRecord:
    folder: Path
    info: RunInfo
    _report: dict[str, Any] | None = field(default=None, repr=False)

    @classmethod
    def create(cls, command: list[str], socket_path: str, name: str = "") -> "RunRecord":
        runs = runs_folder()
        runs.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        runs.mkdir(mode=0o700, exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                (folder := runs / os.urandom(3).hex()).mkdir(mode=0o700)
                break
        process = linux.describe(os.getpid())
        info = RunInfo(folder.name, socket.gethostname(), os.getpid(), command, time.time(), os.getcwd(), socket_path)
        info.process_start, info.machine, info.name = process.started if process else 0, this_machine(), name
        try:
            write_json(folder / "run.json", info)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return cls(folder, info)

    @classmethod
    def load(cls, folder: Path) -> "RunRecord":
        try:
            info = decode(RunInfo, _read_json(folder / "run.json"))
            info.started, info.pid, info.command = float(info.started), int(info.pid), list(map(str, info.command))
            info.name, info.cwd = str(info.name), str(info.cwd)
        except (TypeError, ValueError):
            raise DamagedRecord(f"{folder / 'run.json'} is damaged (a field is missing or wrong)") from None
        return cls(folder, info)

    @property
    def report(self) -> dict[str, Any] | None:
        if self._report is None and (self.folder / "report.json").exists():
            self._report = _read_json(self.folder / "report.json")
        return self._report

    @property
    def state(self) -> str:
        """ "finished", "running", "lost" (its launcher was killed), or "elsewhere" (only its own host can tell)."""
        if (self.folder / "report.json").exists():
            return "finished"
        if self.info.machine != this_machine():
            same_host_rebooted = self.info.host == socket.gethostname() and self.info.started < time.time() - _uptime()
            return "lost" if same_host_rebooted else "elsewhere"
        if not linux.has_proc():
            return "running" if os.path.exists(self.info.socket) else "lost"
        process = linux.describe(self.info.pid)
        return "running" if process and process.started == self.info.process_start and process.state != "Z" else "lost"

    def log_path(self, attempt: int, rank: int) -> Path:
        return self.folder / f"attempt_{attempt}" / f"rank{rank}.log"

    def open_log(self, attempt: int, rank: int, nproc: int) -> LogFile:
        with contextlib.suppress(OSError):
            self.log_path(attempt, rank).parent.mkdir(exist_ok=True)
            self.log_path(attempt, rank).touch()
        return LogFile(str(self.log_path(attempt, rank)), max(_LOG_BYTES_FOR_A_NODE // nproc, _LEAST_LOG_BYTES))


def _uptime() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def load_all() -> tuple[list[RunRecord], list[str]]:
    """The records, newest first, and a sentence for each that had to be skipped."""
    records, problems = [], []
    for folder in runs_folder().glob("*/"):
        try:
            records.append(RunRecord.load(folder))
        except DamagedRecord as problem:
            problems.append(str(problem))
    return sorted(records, key=lambda record: -record.info.started), problems


def prune() -> None:
    """Keep the newest runs, up to a number and a size. Only a run that is known to be over is ever removed."""
    total, trash = 0, runs_folder().with_name("trash")
    with contextlib.suppress(OSError):
        over = [record for record in load_all()[0] if record.state in ("finished", "lost")]
        for position, record in enumerate(over):
            if total <= KEPT_BYTES and position < KEPT_RUNS:
                files = [*record.folder.glob("*/rank*.log*"), *record.folder.glob("journal*")]
                total += sum(file.stat().st_size for file in files)
            if position and (total > KEPT_BYTES or position >= KEPT_RUNS):
                # Moved first: this may be cut off, and half a record would pass for a damaged one.
                trash.mkdir(mode=0o700, exist_ok=True)
                record.folder.rename(trash / record.folder.name)
    shutil.rmtree(trash, ignore_errors=True)
