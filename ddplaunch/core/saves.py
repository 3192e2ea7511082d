"""During a stop: how long checkpoints that are being written hold back the signal, and then the kill.

Every rank is held back, not just the writer: a distributed checkpoint needs them all.
"""

import enum
from dataclasses import dataclass, field

from ..protocol.codec import Message
from ..protocol.facts import AwaitingSave
from .commands import AnnounceSignal, Say
from .events import OpenWrite, StopStatus
from .rules import Rules

_MOST_FURTHER_FILES = 3
_SHARE_FOR_A_GUESS, _LONGEST_FOR_A_GUESS = 1 / 3, 600.0
_MOST_LATE_SAVES = 100
_MOST_MENTIONS = 3


class Awaiting(str, enum.Enum):
    """What the signal is waiting for."""

    FIRST_LOOK = "the first look at the ranks' files"
    BEGUN = "saves that had begun before the stop"  # only those, since a script may save without a pause
    FURTHER = "a second file"
    UNSEEN = "writes that no probe has announced"  # as follow a save to memory, such as Lightning's
    AFTER_UNSEEN = "a rename"
    ANNOUNCED = "saves that began before the ranks were told of the signal"
    OVER = "nothing"


@dataclass
class SaveWait:
    """One stop's wait for saves. Give it every `StopStatus` through `see`, and call `signal_sent` at the signal."""

    began: float
    deadline: float
    grew_at: float
    status: StopStatus
    stage: Awaiting = Awaiting.FIRST_LOOK
    stage_began: float = 0.0
    further_files: int = 0
    awaited_writes: list[OpenWrite] = field(default_factory=list)
    sizes: dict[str, list[int]] = field(default_factory=dict)  # the sizes of what we take for saves
    written_at: float = -1e9
    steps_at_start: int | None = None
    steps_at_deadline: int | None = None
    awaited_late: list[str] = field(default_factory=list)  # saves that are awaited past the deadline
    late_saves: int = 0
    mentioned: list[str] = field(default_factory=list)
    has_had_ctrl_c: bool = False

    @property
    def dumps_are_saves(self) -> bool:
        """While training goes on, a pickle is more likely a data set or a log that is being streamed."""
        return self.status.steps == self.steps_at_start

    def _is_a_save(self, write: OpenWrite) -> bool:
        return write.kind == "checkpoint" or (write.kind == "dump" and self.dumps_are_saves)

    def see(self, status: StopStatus, now: float) -> None:
        self.status = status
        if self.steps_at_start is None:
            self.steps_at_start = status.steps
        names = [write.path for write in status.writes or [] if self._is_a_save(write)]
        sizes = {name: status.sizes.get(name, []) for name in names + [save.name for save in status.saves]}
        if any(self.sizes.get(name) != size for name, size in sizes.items()):
            self.grew_at = now
        self.sizes, self.written_at = sizes, now if sizes or self.sizes else self.written_at

    def may_signal(self, now: float, rules: Rules, out: list[Message]) -> bool:
        while self.stage is not Awaiting.OVER:
            if self._holds(now, rules) and not self.is_time_up(now, rules, out):
                return False
            self.stage, self.stage_began = self._following(out), now
        return True

    def _holds(self, now: float, rules: Rules) -> bool:
        status, timings, lasted = self.status, rules.timings, now - self.stage_began
        match self.stage:
            case Awaiting.FIRST_LOOK:
                return status.writes is None and now - self.began < timings.first_look_at_files
            case Awaiting.BEGUN:
                return any(save.previous_ended_at < self.began for save in status.saves)
            case Awaiting.FURTHER:
                is_saving = bool(status.saves) or now - status.last_save_ended_at < timings.after_save
                return is_saving and lasted < timings.further_saves
            case Awaiting.UNSEEN:
                going = [write for write in status.writes or [] if write in self.awaited_writes]
                # One that is only a guess gets a part of the time, and the ranks keep the rest for their own ending.
                if now - self.began < min(rules.shutdown_timeout * _SHARE_FOR_A_GUESS, _LONGEST_FOR_A_GUESS):
                    return bool(going)
                return rules.outwaits_saves and any(map(self._is_a_save, going))
            case Awaiting.AFTER_UNSEEN:
                return lasted < timings.after_save
        # We announce and then look. A rank does the reverse, so one of us always sees the other.
        return bool(status.saves) or not status.is_signal_announced

    def _following(self, out: list[Message]) -> Awaiting:
        unseen = [write for write in self.status.writes or [] if write not in self.awaited_writes]
        match self.stage:
            case Awaiting.FIRST_LOOK:
                return Awaiting.BEGUN
            case Awaiting.BEGUN | Awaiting.AFTER_UNSEEN if self.further_files < _MOST_FURTHER_FILES:
                return Awaiting.FURTHER
            case Awaiting.FURTHER if unseen:
                self.awaited_writes, self.further_files = self.awaited_writes + unseen, self.further_files + 1
                self._mention(unseen[0].path, out)
                return Awaiting.UNSEEN
            case Awaiting.UNSEEN:
                return Awaiting.AFTER_UNSEEN
            case Awaiting.ANNOUNCED:
                return Awaiting.OVER
        out.append(AnnounceSignal(True))
        return Awaiting.ANNOUNCED

    def signal_sent(self, now: float, rules: Rules) -> None:
        """The time that a save has taken is not taken from the ranks' own ending."""
        if rules.outwaits_saves and now - self.grew_at < rules.shutdown_timeout:
            self.deadline, self.steps_at_deadline = now + rules.shutdown_timeout, None

    def is_time_up(self, now: float, rules: Rules, out: list[Message]) -> bool:
        if self.sizes and now - self.began > rules.timings.mention_save:
            self._mention(next(iter(self.sizes)), out)
        if now < self.deadline:
            return False
        if not rules.outwaits_saves or now - self.grew_at > rules.shutdown_timeout:
            return True
        if self.steps_at_deadline is None:
            self.steps_at_deadline = self.status.steps
        # A script that ignores the signal, and goes on saving as it trains, must end all the same.
        may_begin_more = self.status.steps == self.steps_at_deadline and self.late_saves < _MOST_LATE_SAVES
        self.late_saves += len(self.sizes.keys() - self.awaited_late)
        self.awaited_late = [name for name in self.sizes if may_begin_more or name in self.awaited_late]
        return not self.awaited_late and not (may_begin_more and now - self.written_at < rules.timings.next_file)

    def _mention(self, name: str, out: list[Message]) -> None:
        if name not in self.mentioned and len(self.mentioned) < _MOST_MENTIONS:
            self.mentioned.append(name)
            out.append(Say(AwaitingSave(name, self.has_had_ctrl_c)))
