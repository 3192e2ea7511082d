"""What the NaN watch knows when a file is about to be written, and the stop that keeps it from being written."""

import enum
import os
import threading
from time import monotonic, sleep
from typing import Any

from ..probe import stacks
from ..probe.patching import Hook, for_the_root_module
from ..probe.probe import Probe
from ..probe.tensors.nested import bytes_of, saved_tensors_in
from ..probe.windows import ALWAYS, Window
from ..protocol import counters
from ..protocol.places import short_place
from ..protocol.verdicts import EXIT_CODES
from .policy import is_lost_at_a_write
from .records import Act, Content, StoppedBeforeWrite
from .watch import NanWatch

_LONGEST_HOLD = 120.0  # seconds to wait for a supervisor that never answers
_HANDLERS_TIME = 2.0


class Fate(enum.Enum):
    SOUND = "the weights are finite"
    GOES_ON = "they are not, but this may be a sweep, or the script may recover"
    LOST = "the job is to be stopped"


class Writes:
    """Judges a write, and holds a lost rank before it. Any thread may enter; only the training thread sees weights."""

    def __init__(self, probe: Probe, nan: NanWatch) -> None:
        self._probe, self._connection, self._gate = probe, probe.connection, probe.gate
        self._nan, self._weights = nan, nan.weights
        self._finite_after = -2  # the update count at the latest save that found the weights finite
        self._peers_nan_step = 0.0
        self._held_thread = 0

    def hooks(self) -> list[Hook]:
        why = "Takes up the losses that have arrived, since a save may follow"
        target = "torch.nn.modules.module:Module.state_dict"
        return [Hook(target, "NaN watch", why, before=self.state_asked_for, wrap=for_the_root_module)]

    def _value(self, counter: int) -> float:
        return float(self._connection.page.values[counter])

    @property
    def _may_look(self) -> bool:
        return self._connection.settings.on_nan != "ignore" and self._probe.losses.passes > 0

    def state_asked_for(self) -> None:
        if self._gate.is_open and self._may_look:
            self._gate.deliver()
            before, self._peers_nan_step = self._peers_nan_step, self._value(counters.PEERS_NAN_STEP)
            self._nan.glance(has_peer_seen_nan=before != self._peers_nan_step)

    # ---- What a save holds

    def content_of(self, saved: Any, *, is_distributed: bool) -> Content | None:
        """Return None if the save holds no trained weights. Only otherwise does this wait for the GPU."""
        tensors = saved_tensors_in(saved)
        is_staged_later = is_distributed and type(saved) is dict and any(map(_is_stateful, saved.values()))
        if not (is_staged_later or self._weights.may_be_among(tensors)):
            return None
        if not self._may_look:
            return "unchecked"
        is_whole = is_distributed or (self._weights.are_all_in(saved) and not self.may_be_a_shard(saved))
        finite: Content = "good" if is_whole else "part"
        tensors = [tensor for tensor in tensors if tensor.ndim]  # scalars may be metrics
        if not (self._gate.is_open and self._weights.are_alive()):
            is_readable = self._gate.is_open or all(tensor.is_cpu for tensor in tensors)
            if is_readable and not self._gate.has_non_finite(tensors):
                return finite
            # A non-finite tensor alone proves nothing, since it may be a mask or a placeholder.
            return "non_finite" if self._nan.has_non_finite_weights else "unchecked"
        if not self._nan.look():
            self._finite_after = self._probe.windows.updates
            return "unchecked" if self._nan.was_ever_non_finite and self._gate.has_non_finite(tensors) else finite
        # Replicas all know that their weights are non-finite, and so stop together at their parts, finite or not.
        is_replicas_part = not is_whole and self._is_replicated and not self._weights.has_sound_optimizer()
        return "non_finite" if is_staged_later or is_replicas_part or self._gate.has_non_finite(tensors) else finite

    @property
    def _world(self) -> int:
        return self._connection.world or 1

    @property
    def _is_replicated(self) -> bool:
        models = list(self._probe.models.by_wrapper.values())
        return self._world > 1 and bool(models) and all(model.is_ddp and model.members == [] for model in models)

    def may_be_a_shard(self, saved: Any) -> bool:
        """Whether other ranks may write their parts of the same checkpoint, and find those finite."""
        if self._world == 1 or self._is_replicated:
            return False
        tensors = saved_tensors_in(saved)
        if any(hasattr(tensor, "device_mesh") for tensor in tensors):
            return True
        is_gathered = self._weights.are_sharded() and sum(map(bytes_of, tensors)) > 1.5 * self._weights.size()
        is_only_saver = self._world == self._connection.settings.ranks and self._value(counters.IS_ONLY_SAVER)
        return not ((is_gathered and self._weights.are_all_in(saved)) or is_only_saver)

    # ---- What becomes of the job

    def fate(self) -> Fate:
        if not self._gate.is_open:
            return Fate.GOES_ON
        if self._weights.are_alive() and not self._nan.look():
            return Fate.SOUND
        evidence, updates = self._nan.evidence, self._probe.windows.updates
        if evidence is None or self._connection.settings.on_nan == "warn" or not self._trains_the_jobs_model():
            return Fate.GOES_ON
        # Under a finite loss, non-finite weights may be a few failed fits among many.
        is_by_last_update = (
            evidence.is_loss_finite
            and (self._world > 1 or self._finite_after == updates - 1 or self._weights.are_mostly_lost())
            and self._weights.may_be_non_finite_from_an_update()
        )
        steps_before = int(self._value(counters.STEPS_BEFORE))
        is_lost = is_lost_at_a_write(evidence, steps_before, is_by_last_update=is_by_last_update)
        return Fate.LOST if is_lost else Fate.GOES_ON

    def _trains_the_jobs_model(self) -> bool:
        """False if ranks, groups of ranks or a script's workers train several models at the same time."""
        if self._value(counters.IS_UNJUDGED):
            return False
        if self._world == 1:
            return not self._connection.is_child and int(os.environ.get("WORLD_SIZE", 1)) == 1
        if models := list(self._probe.models.by_wrapper.values()):
            return not any(model.members for model in models)
        return self._value(counters.EXCHANGES) >= self._probe.windows.updates

    def note_saved(self) -> None:
        self._nan.note_saved()

    @property
    def is_holding(self) -> bool:
        """Whether this thread waits in `stop`. What it does meanwhile is a signal handler's doing, and not ours."""
        return self._held_thread == threading.get_ident()

    def stop(self, act: Act, path: str, *, is_distributed: bool = False) -> None:
        """Have the job stopped, and wait for that. This returns only if no stop comes."""
        # The signal may follow the message at once, and the script's handler must find the guard ready.
        self._held_thread = threading.get_ident()
        self._probe.windows.add(Window(ALWAYS, on_collective=self._collective_begins))
        self._connection.send(StoppedBeforeWrite(act, path, short_place(stacks.here()), is_distributed))
        self._nan.close()
        deadline = monotonic() + _LONGEST_HOLD
        while monotonic() < deadline:
            if self._value(counters.IS_STOPPING) and not self._value(counters.SAVING):
                sleep(_HANDLERS_TIME)
                os._exit(EXIT_CODES["nan"])  # a handler may only set a flag, and a `finally` may save
            sleep(0.01)
        self._held_thread = 0

    def _collective_begins(self) -> None:
        """Exit if a signal handler, such as Lightning's, begins a collective: the peers wait at the save instead."""
        if self.is_holding and self._value(counters.IS_STOPPING) and not self._value(counters.SAVING):
            os._exit(EXIT_CODES["nan"])


def _is_stateful(value: Any) -> bool:
    return hasattr(type(value), "state_dict")
