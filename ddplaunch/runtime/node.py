"""What lasts for a whole run on this node, and is shared by its attempts."""

import contextlib
import json
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator

from .. import debug_log
from ..console.layout import Layout
from ..console.relay import Relay
from ..errors import LaunchError
from ..job.spec import JobSpec
from ..protocol.verdicts import Notice
from ..render.last_screen import render_notice, render_remark
from ..runs.records import RunRecord
from .interrupts import Interrupts
from .keeper_link import KeeperLink
from .loop import Loop
from .starter import Starter

_LONGEST_SOCKET_FOLDER = 70  # a Unix socket's path has room for about a hundred bytes
_DESCRIPTORS_A_RANK = 9
_MOST_WARNINGS = 200


def _make_scratch() -> str:
    """A private folder for the socket. Not $XDG_RUNTIME_DIR or /dev/shm by choice: a logout may empty those."""
    for parent in (os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm", "/var/tmp"):
        if os.path.isabs(parent) and len(os.fsencode(parent)) <= _LONGEST_SOCKET_FOLDER:
            try:
                return tempfile.mkdtemp(prefix="ddplaunch-", dir=parent)
            except OSError:
                continue
    raise LaunchError("no temporary folder can be written: tried $TMPDIR, /tmp, /dev/shm and /var/tmp")


class Node:
    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        debug_log.write_to(spec.debug_log)
        self.host = socket.gethostname()
        self.warnings: dict[str, str] = {}
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= most_files < spec.nproc * _DESCRIPTORS_A_RANK + 32:
            raise LaunchError(f"{spec.nproc} ranks need more open files than the limit of {most_files} (ulimit -Hn)")
        self.loop = Loop()
        self.interrupts = Interrupts(self.loop, spec.stop_signals)
        self.relay = Relay(self.loop, spec.logs, self.warn)
        self.interrupts.on_ctrl_c = self.relay.outlive_reader
        self.loop.on_signal(signal.SIGWINCH, self.relay.resize)
        self.scratch = _make_scratch()
        self.socket_path = os.path.join(self.scratch, "socket")
        hangup = [signum for signum in self.interrupts.ignored if signum == signal.SIGHUP]
        self.keeper = KeeperLink(self.loop, self.scratch, hangup, self.warn)
        if most_files > 0:  # after the keeper has started, so that ranks get the user's own limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.starter = Starter(spec, self.loop, self.keeper, self.relay, self.must_stop, self.warn)
        self.record: RunRecord | None = None
        self.layout = Layout(spec)

    def must_stop(self) -> bool:
        if self.relay.reader_left:
            self.interrupts.request_stop(signal.SIGPIPE, "the reader of our output went away")
        return bool(self.interrupts.signum) or self.keeper.is_dead

    def say(self, text: str) -> None:
        self.relay.say(render_remark(text, self.relay.own_width))

    def warn(self, key: str, text: str) -> None:
        self.notify(Notice(key, text))

    def notify(self, notice: Notice) -> None:
        if notice.key not in self.warnings:
            self.warnings[notice.key] = notice.text
            if len(self.warnings) > _MOST_WARNINGS:
                del self.warnings[next(iter(self.warnings))]
            self.relay.say(render_notice(notice, self.relay.own_width, self.relay.own_colour))

    @contextlib.contextmanager
    def shielded(self, what: str) -> Iterator[None]:
        """For watching and judging, where a fault of ours must not end the user's job."""
        try:
            yield
        except LaunchError:
            raise
        except Exception as error:
            debug_log.swallowed(what)
            self.warn(f"fault in {what}", f"ddplaunch has a fault in {what}, and the job goes on: {error!r}")

    def log_event(self, name: str, **fields: object) -> None:
        if self.spec.logs.events:
            self.relay.say(json.dumps({"name": f"ddplaunch.{name}", "timestamp": time.time(), **fields}))

    def open_record(self) -> None:
        try:
            self.record = RunRecord.create(["ddplaunch", *sys.argv[1:]], self.socket_path)
        except OSError as error:
            self.warn("record", f"this run leaves no record, and `ddplaunch ps` will not list it: {error}")
        self.layout.create(str(self.record.folder) if self.record else self.scratch)

    def close(self) -> list[str]:
        """End the keeper and all that is left under it. Returns what would not die."""
        survivors = self.keeper.close().survivors
        shutil.rmtree(self.scratch, ignore_errors=True)
        return survivors

    def discard_record(self) -> None:
        """For a run that was refused before it began."""
        if self.record and not any(self.record.folder.glob("attempt_*")):
            shutil.rmtree(self.record.folder, ignore_errors=True)
