"""Run records: a private folder for each run, with what it was, its ranks' logs, and its report."""

import contextlib
import json
import os
import shutil
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import LaunchError
from ..log_file import LogFile
from ..masking import mask_command
from ..protocol.codec import decode
from ..reaper import linux
from .validation import fault_in

FORMAT = 1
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
    meeting: str = ""  # where this launcher was to meet its job's other nodes


def runs_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    # For a user with no home at all, "~" stays as it is, and must not become a folder of that name.
    default = os.path.join("/", os.path.expanduser("~").lstrip("~"), ".local/state")
    return Path(state if os.path.isabs(state) else default, "ddplaunch", "runs")


def this_machine() -> str:
    if boot := linux.read_text("/proc/sys/kernel/random/boot_id").strip():
        return f"{boot} {os.path.basename(os.path.realpath('/proc/self/ns/pid'))}"
    # gVisor has no such id, and gives one pid namespace another number in each process.
    return f"{socket.gethostname()} {linux.boot_time()}"


def write_json(path: str | Path, value: object) -> None:
    """Write a file whole or not at all. A device, a pipe or a symbolic link is written in place."""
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


def read_json(path: Path, kind: type) -> dict[str, Any]:
    """Read the JSON form of the dataclass `kind`, and check every field."""
    if not os.path.isfile(path):  # to open a pipe would block
        raise DamagedRecord(f"{path} is damaged (it is missing, or not a file)")
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise DamagedRecord(f"{path} cannot be read: {error.strerror}") from None
    except RecursionError:
        raise DamagedRecord(f"{path} is damaged (it is nested too deeply)") from None
    except ValueError:
        raise DamagedRecord(f"{path} is damaged (it is cut short, or not JSON)") from None
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise DamagedRecord(f"{path} is damaged (it names no format)")
    if data["format"] > FORMAT:
        raise DamagedRecord(f"{path} has format {data['format']}, from a newer ddplaunch")
    if fault := fault_in(kind, data):
        raise DamagedRecord(f"{path} is damaged ({fault})")
    if "command" in data:  # an earlier release stored it whole
        data["command"] = mask_command(data["command"])
    return data


@dataclass
class RunRecord:
    """One run's folder. Other processes write and prune it, so its state is read from the disk each time."""

    folder: Path
    info: RunInfo
    first_attempt: int = 0  # where this job's attempts begin in the record, which a rehearsal's runs share

    @classmethod
    def create(cls, command: list[str], socket_path: str, name: str = "", meeting: str = "") -> "RunRecord":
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
        info.meeting = meeting
        try:
            write_json(folder / "run.json", info)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return cls(folder, info)

    @classmethod
    def load(cls, folder: Path) -> "RunRecord":
        return cls(folder, decode(RunInfo, read_json(folder / "run.json", RunInfo)))

    def continued(self) -> "RunRecord":
        """Return this record for a further job, whose attempts follow those that it has."""
        return RunRecord(self.folder, self.info, len(list(self.folder.glob("attempt_*"))))

    def discard_if_unused(self) -> None:
        """Remove the record of a run that was refused before it began."""
        if not any(self.folder.glob("attempt_*")):
            shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def attempts_path(self) -> Path:
        """The file that holds a report as of the latest restart."""
        return self.folder / "attempts.json"

    @property
    def report_path(self) -> Path:
        return self.folder / "report.json"

    @property
    def state(self) -> str:
        """One of "finished", "running", "lost" (its launcher was killed) or "elsewhere" (only its host can tell)."""
        is_alive = self.has_live_launcher  # asked first, or a run that ends just now could pass for lost
        if os.path.exists(self.report_path):
            return "finished"
        if self.info.machine != this_machine():
            same_host_rebooted = self.info.host == socket.gethostname() and self.info.started < time.time() - _uptime()
            return "lost" if same_host_rebooted else "elsewhere"
        return "running" if is_alive else "lost"

    @property
    def is_over(self) -> bool:
        return self.state in ("finished", "lost")

    @property
    def has_live_launcher(self) -> bool:
        """Whether the run's launcher is alive on this machine."""
        if self.info.machine != this_machine():
            return False
        if not linux.has_proc():
            return os.path.exists(self.info.socket)
        process = linux.describe(self.info.pid)
        return bool(process and process.started == self.info.process_start and process.state != "Z")

    @property
    def ended(self) -> float:
        """The time at which the report was written or, without one, of the run's last sign of life."""
        with contextlib.suppress(OSError):
            return self.report_path.stat().st_mtime
        times = [self.info.started]
        with contextlib.suppress(OSError):
            times += [file.stat().st_mtime for file in self.growing_files()]
        return max(times)

    def growing_files(self) -> list[Path]:
        return [*self.folder.glob("*/rank*.log*"), *self.folder.glob("journal*")]

    def log_path(self, attempt: int, rank: int) -> Path:
        return self.folder / f"attempt_{self.first_attempt + attempt}" / f"rank{rank}.log"

    def open_log(self, attempt: int, rank: int, nproc: int) -> LogFile:
        with contextlib.suppress(OSError):
            self.log_path(attempt, rank).parent.mkdir(exist_ok=True)
            self.log_path(attempt, rank).touch()
        return LogFile(str(self.log_path(attempt, rank)), max(_LOG_BYTES_FOR_A_NODE // nproc, _LEAST_LOG_BYTES))


def _uptime() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def load_all() -> tuple[list[RunRecord], list[str]]:
    """Return the records, newest first, and a sentence for each record that had to be skipped."""
    try:
        folders = [folder for folder in runs_folder().iterdir() if os.path.isdir(folder)]
    except (FileNotFoundError, NotADirectoryError):
        return [], []
    except OSError as error:
        return [], [f"{runs_folder()} cannot be read: {error.strerror}"]
    records, problems = [], []
    for folder in folders:
        try:
            records.append(RunRecord.load(folder))
        except DamagedRecord as problem:
            problems.append(str(problem))
    return sorted(records, key=lambda record: -record.info.started), problems
