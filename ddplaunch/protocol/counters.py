"""A page of memory that a rank writes and the supervisor reads, even while the rank is frozen or after it died."""

import mmap

from . import ring

(
    FORWARDS,  # DDP forward passes that expect a backward pass
    BACKWARDS,
    BEATS,
    COLLECTIVES,  # grows whenever a collective is entered or finished
    OWN_WORK,  # other progress, seen by the script's threads
    SEEN_WORK,  # other progress, seen by the probe's thread
    LAST_WAS_FORWARD,
    FORWARDS_WITHOUT_GRAD,
    EXCHANGES,  # the script's collectives that have tensors, so all but barriers
    LAST_ELEMENTS,  # the size of the latest tensor given to a collective
    LAST_DTYPE,  # the position of that tensor's type in DTYPES
    UPDATES,
    HAS_OPTIMIZER,
    DROPPED,
    DEBUGGING,
    SAVING,  # checkpoint writes under way
    SAVE_SUCCEEDED_AT,  # unlike the next, not moved by a save that raises
    SAVED_AT,
    UPDATE_AFTER_FIRST_SAVE,  # what UPDATES becomes next after the first save of the weights; 0 before that save
    SIGNAL_COMING,  # the supervisor writes this and the next five
    IS_STOPPING,  # the attempt has been decided
    IS_UNJUDGED,  # a script's worker whose NaN leads to no verdict
    IS_ONLY_SAVER,  # no other rank of this node saves the weights
    STEPS_BEFORE,  # steps taken by earlier processes of this rank
    PEERS_NAN_STEP,  # changes when a rank of this node has had a NaN loss
    PHASE_LIMIT,  # 0 for none
    PHASE_ENDS_AFTER,  # the limit lapses once beats plus backward passes exceed this
    PROBE_THREAD,  # the probe thread's id in /proc
    FINALISING_SINCE,  # when threads and exit handlers were done, and the interpreter began to free the rest
) = range(29)
DTYPES = ("", "float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
PROGRESS = slice(FORWARDS, SEEN_WORK + 1)  # compared by their sum, so none of them may ever fall

_NUMBERS = (FINALISING_SINCE + 1) * 8
_LONGEST_PHASE = 64
_PHASE = slice(_NUMBERS, _NUMBERS + _LONGEST_PHASE)


class CounterPage:
    """One rank's counters, phase and ring, mapped in both the rank and the supervisor. It has no lock."""

    def __init__(self, fd: int = -1) -> None:
        """Map the page behind `fd`; without one, a page that nobody else sees."""
        self.memory = mmap.mmap(fd, _PHASE.stop + ring.SIZE, mmap.MAP_SHARED if fd >= 0 else mmap.MAP_PRIVATE)
        self.values = memoryview(self.memory)[:_NUMBERS].cast("d")
        self.ring = memoryview(self.memory)[_PHASE.stop :]

    @property
    def phase(self) -> str:
        return self.memory[_PHASE].rstrip(b"\0").decode(errors="ignore")

    @phase.setter
    def phase(self, name: str) -> None:
        self.memory[_PHASE] = name.encode(errors="replace")[:_LONGEST_PHASE].ljust(_LONGEST_PHASE, b"\0")
