"""The verdict of a run that the sandbox has stopped, or made fail. That is never the script's crash."""

import contextlib
import linecache
import os
import re
import time
from pathlib import Path

from ..origins import is_user_file
from ..protocol.frames import Frame
from ..protocol.places import place_of
from ..protocol.rehearsal import LINE_FILE, LINE_SIGNAL, Cycle
from ..protocol.wording import frame_line
from ..reaper import linux
from ..runs.report import Report, VerdictReport
from .sandbox import libc
from .sandbox.guard import Refusal
from .sandbox.sandbox import Sandbox

KIND, EXIT_CODE = "stopped", 73  # sysexits' EX_CANTCREAT
_DUMP_WAIT = 0.5
_EMPTY_FOLDER = "Give the script an empty output folder, by its own flag for that."
_NOT_ITS_FAULT = "This is no fault of the script's, and a real run is not stopped here."


def shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _verdict(summary: str, details: list[str], fix: str) -> VerdictReport:
    return VerdictReport(KIND, [], summary, EXIT_CODE, [*details, _NOT_ITS_FAULT], [fix])


def _own_line(dump: str) -> Frame | None:
    """Return the user's innermost frame in a dump by faulthandler, which escapes all but ASCII."""
    for name, line, function in re.findall(r'File "(.*)", line (\d+) in (.*)', dump):
        if is_user_file(path := name.encode().decode("unicode_escape")):
            return Frame(path, int(line), function, linecache.getline(path, int(line)).strip(), user=True)
    return None


def _process_of(thread: int) -> int:
    found = re.search(r"^Tgid:\s*(\d+)", linux.read_text(f"/proc/{thread}/status"), re.MULTILINE)
    return int(found[1]) if found else thread


class Stop:
    """A run's first refusal. The thread that was refused, or the rank above its process, is asked for its line."""

    def __init__(self, refusal: Refusal, thread: int, folder: str) -> None:
        self._refusal, self._dump, self._asked_at = refusal, Path(folder, LINE_FILE), time.monotonic()
        self._pids = [_process_of(thread)]
        while (process := linux.describe(self._pids[-1])) and process.parent not in (0, os.getpid()):
            self._pids.append(process.parent)
        python = next((pid for pid in self._pids if linux.catches(pid, LINE_SIGNAL)), 0)
        self._program = "" if python == self._pids[0] else os.path.basename(linux.command_line(self._pids[0])[0])
        with contextlib.suppress(OSError, AttributeError):  # it has gone, or the C library is older than 2.30
            libc.call("tgkill", python, python if self._program else thread, LINE_SIGNAL)

    def _line(self) -> Frame | None:
        return _own_line(self._dump.read_text()) if self._dump.exists() else None

    @property
    def is_ready(self) -> bool:
        return time.monotonic() - self._asked_at > _DUMP_WAIT or self._line() is not None

    def verdict(self, report: Report, sandbox: Sandbox) -> VerdictReport:
        refusal, line, fix = self._refusal, self._line(), _EMPTY_FOLDER
        who = f"`{self._program}`, which the script ran," if self._program else "the script"
        summary = f"{who} was about to {refusal.verb} {shown(refusal.path)}"
        if refusal.is_too_large:
            why = f"The sandbox would have to copy that file first, and {sandbox.folder} has too little room."
            fix = 'Open it only for reading, as with np.memmap(..., mode="r"), or set TMPDIR to a larger disk.'
        elif refusal.is_shared:
            why = "The rehearsal had made that file, but another process has written it since. It is unchanged."
        else:
            why = "A rehearsal changes no file that it did not make. That one is unchanged."
        verdict = _verdict(summary, [*([f"  {frame_line(line)}"] if line else []), why], fix)
        verdict.ranks, verdict.where = [rank.rank for rank in report.ranks if rank.pid in self._pids], place_of(line)
        return verdict


def in_place_of_crash(crash: VerdictReport, cycle: Cycle, sandbox: Sandbox) -> VerdictReport | None:
    """Return a verdict to replace a crash that came of something that the sandbox denied or held back, or None."""
    error = crash.traceback.rstrip().rpartition("\n")[2]
    if cycle.missed:
        summary = f"the script tried to read back {cycle.missed}, whose upload was held back"
        verdict = _verdict(summary, [], "Turn the upload off for the rehearsal, by the script's own flag for that.")
    elif sandbox.guard.read_only_databases and "readonly database" in crash.traceback:
        summary = f"the script was about to write to {shown(sandbox.guard.read_only_databases[-1])}"
        why = "A rehearsal changes no file that it did not make, so that database was open only for reading."
        verdict = _verdict(summary, [why], "Give the script a new database, in an empty output folder.")
    elif not sandbox.means.has_guard and "Read-only file system" in crash.traceback:
        why = "This kernel lets a rehearsal write only in its working folder."
        fix = "Give the script an output folder in the working folder."
        verdict = _verdict("the script was about to write outside the working folder", [f"  {error}", why], fix)
    else:
        return None
    verdict.ranks, verdict.where = crash.ranks, crash.where
    verdict.summary += f", at {crash.where}" if crash.where else ""
    return verdict
