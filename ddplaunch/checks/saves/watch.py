"""Notes the files that a rank saves."""

from time import monotonic

from ...probe import stacks
from ...probe.patching import Hook
from ...probe.probe import Probe
from ...probe.windows import ALWAYS, Window
from ...reaper import linux
from .records import Moment, SavedFiles

_MOST_FILES, _SENT_AT_ONCE = 128, 16
_SEND_EVERY = 2.0


class SharedFileWatch:
    """Records when each file was saved. Any thread that saves enters it, and the probe's thread sends the record."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._record = probe, SavedFiles({}, {})
        self._saves = self._sent = 0
        self._sent_at = 0.0
        probe.windows.add(Window(ALWAYS, on_save=self._saving, on_wrap_up=self._send))
        probe.thread.chores.append(self._send_if_due)

    def _saving(self, path: str, writes_the_file: bool) -> None:
        if not writes_the_file:
            return
        record = self._record
        moment = Moment(self._probe.windows.updates, self._probe.log.calls_in_this_update(), linux.holds_a_file_lock())
        moments = {other: times for other, times in record.moments.items() if other != path}
        moments[path] = [*record.moments.get(path, [])[:1], moment]
        frames = record.frames | ({path: frame} if (frame := stacks.own_line()) else {})
        kept = list(moments)[-_MOST_FILES:]
        self._record = SavedFiles(
            {file: moments[file] for file in kept},
            {file: frames[file] for file in kept if file in frames},
            record.has_overflowed or len(moments) > _MOST_FILES,
        )
        self._saves += 1
        if self._saves <= _SENT_AT_ONCE:
            self._send()

    def _send_if_due(self) -> None:
        if monotonic() - self._sent_at > _SEND_EVERY:
            self._send()

    def _send(self) -> None:
        if self._sent < self._saves:
            self._sent, self._sent_at = self._saves, monotonic()
            self._probe.connection.send(self._record)


def watch(probe: Probe) -> list[Hook]:
    SharedFileWatch(probe)
    return []
