"""Watches the weights after a non-finite loss. Whether the job is lost is for policy.py to say.

    CALM -> IN_DOUBT        a loss is NaN. From here on the weights are scanned, ever less often
    CALM -> NON_FINITE      a look at a save finds non-finite weights
    IN_DOUBT -> NON_FINITE  a scan, or a glance after an update, finds them
    IN_DOUBT <-> HARMLESS   the loss stays NaN, but the weights are finite and changing
    NON_FINITE -> IN_DOUBT  the script has restored them
    any but CLOSED -> CALM  the loss is finite again, and updates go on
    any -> CLOSED           the script reports a NaN loss, or is stopped before a write

While CALM its window is closed, and nothing here runs in a step.
"""

import enum
import functools
import math
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..probe import stacks
from ..probe.probe import Probe
from ..probe.shield import Callback
from ..probe.stacks import Site
from ..probe.tensors.gate import LOCK_WAIT
from ..probe.torch_api import private
from ..probe.windows import ALWAYS, Listeners, Window
from ..protocol import counters
from ..protocol.frames import Frame
from ..protocol.observations import NanCause, NanEvidence
from ..protocol.probe import NanSeen
from .origin.search import NanOrigins
from .records import NanStatistics
from .weights import Scan, Weights

_LONGEST_SUSPICION = 256  # backward passes with finite losses and no update
_LONGEST_GAP = 50  # backward passes between scans, each of which waits for the GPU
_CLOSE_LOOKS = 8
_MOST_STATISTICS_CHECKS, _MOST_EARLY_SEARCHES = 3, 4
_SHOWN_LOSSES = 5


class WatchState(enum.Enum):
    CALM = "no NaN is known"
    IN_DOUBT = "a loss was NaN, and the weights were finite at the last look"
    HARMLESS = "the loss is NaN, but the weights are finite and changing"
    NON_FINITE = "the weights were not finite at the last look"
    CLOSED = "the job is lost, whatever follows"


@dataclass
class _TrainingOnNan:
    """When a script was first seen to train on with non-finite weights, and at which learning rate."""

    step: int
    time: float
    rate: float
    version: int | None  # of the weights, at the latest scan


def _exclusive(method: Callback) -> Callback:
    """Numbers from a GPU are delivered by whichever thread finds them, under the same lock."""

    @functools.wraps(method)
    def locked(watch: "NanWatch", *arguments: Any) -> None:
        if watch._connection.settings.on_nan != "ignore" and watch._gate.lock.acquire(timeout=LOCK_WAIT):
            try:
                watch._attend()
                method(watch, *arguments)
            finally:
                watch._gate.lock.release()

    return locked


class NanWatch:
    """Follows one rank through the states above, and sends its evidence to the supervisor.

    Losses from a GPU enter it on any thread. Only the training thread may call `look` and `glance`.
    """

    def __init__(self, probe: Probe, origins: NanOrigins) -> None:
        self._connection, self._windows, self._gate = probe.connection, probe.windows, probe.gate
        self._losses, self._origins, self.weights = probe.losses, origins, Weights(probe)
        self._streaks: dict[object, int] = {}  # bad steps in a row, for each source of them
        self._statistics_checks = self._early_searches = 0
        self._last_nan = -1  # the step of the latest NaN loss
        self._unexamined: tuple[int, float] | None = None  # the step and value of a non-finite loss
        self._sound_until = -1  # the last step whose forward pass, or a scan in it, has shown sound weights
        self._infinite_losses = 0  # infinite losses in a row
        self.has_non_finite_weights = False  # at the last look
        self.was_ever_non_finite = False
        self.on_non_finite, self.on_recovery = Listeners(probe.shield), Listeners(probe.shield)
        self.on_late_nan = Listeners(probe.shield)  # a NaN loss has come from the GPU after its update
        self._is_late = False  # this suspicion's loss came after its update
        self._glanced_at: tuple[int, int] | None = None  # (backward passes, updates) at this suspicion's last glance
        self._suspicion: NanEvidence | None = None
        self._last_scan: Scan | None = None  # the latest scan under this suspicion
        self._scanned_at = self._gap = 0
        self._on_nan: _TrainingOnNan | None = None
        self._has_recovered = False
        self._window = Window(
            ALWAYS, on_outputs=self._pass_begins, on_loss=self._saw, on_batch=self._batch_drawn, on_step=self._stepped
        )
        probe.windows.add(
            Window(
                ALWAYS,
                on_bad_loss=self._attend,
                on_optimizer=self._optimizer_made,
                on_scale=self.count_step,
                on_forwards_only=self._passed_without_backward,
            )
        )
        if probe.connection.settings.on_nan != "ignore":
            self._attend()

    @property
    def step(self) -> int:
        return self._losses.passes or int(max(self._connection.page.values[counters.BEATS] - 1, 0))

    @property
    def drops_updates(self) -> bool:
        return self._losses.has_scaler or self._connection.settings.on_nan == "skip"

    @property
    def state(self) -> WatchState:
        if self._suspicion and (self._suspicion.is_reported or self._suspicion.is_stopped):
            return WatchState.CLOSED
        if self.has_non_finite_weights:
            return WatchState.NON_FINITE
        if self._suspicion:
            return WatchState.HARMLESS if self._suspicion.is_harmless else WatchState.IN_DOUBT
        return WatchState.CALM

    @property
    def _nan_losses(self) -> int:
        """How many losses in a row were NaN."""
        return self._streaks.get("loss", 0)

    @property
    def evidence(self) -> NanEvidence | None:
        return self._suspicion

    @property
    def may_be_non_finite(self) -> bool:
        """Whether weights are non-finite, or an update followed a NaN loss and this thread can take the first look."""
        is_unseen = self._is_late and self.state is WatchState.IN_DOUBT and not (self._glanced_at or self._last_scan)
        return self.has_non_finite_weights or (is_unseen and self._gate.is_open)

    def _attend(self) -> None:
        if not self._window.is_open:
            self._sound_until = max(self._sound_until, self._losses.finite_until)
        self._windows.add(self._window)

    @_exclusive
    def _optimizer_made(self, optimizer: Any) -> None:
        self.weights.optimizer_made(optimizer)

    # ---- Losses and dropped steps

    @_exclusive
    def _pass_begins(self, outputs: Any, step: int, loss: Any) -> None:
        """`loss` is None if the pass begins at other outputs."""
        if self.weights.has_newcomers or (self._suspicion and step >= self._scanned_at + self._gap):
            self.weights.note_leaves(outputs)
        if self.weights.has_newcomers:
            self.weights.note_newcomers()
        for scaler in [reference() for reference in self._losses.scalers]:
            if self._streaks.get(id(scaler)):
                self._gate.read([private.good_steps_of(scaler)], self._saw_good_steps, id(scaler))
        patience_left = self._connection.settings.nan_patience - self._nan_losses
        if self._origins.tracer or (self._nan_losses and 0 < patience_left <= step - self._losses.read_until):
            self._gate.drain(LOCK_WAIT)  # this loss may be the one whose graph tells the origin
        if self._infinite_losses > 1 and self._infinite_losses.bit_count() == 1 and not self._suspicion:
            self._look_behind_infinite_losses()
        if self._suspicion and step >= self._scanned_at + self._gap:
            self._scan(step)
        self._examine(step, loss)
        if not (self._suspicion or self._infinite_losses or any(self._streaks.values())):
            self._windows.remove(self._window)

    def _look_behind_infinite_losses(self) -> None:
        """An infinite loss may be healthy, as with CTC. But infinite weights give one in every step, and never NaN."""
        if self._gate.is_open and (parameters := self.weights.non_finite_names()):
            evidence = self._suspect_gradient(parameters)
            evidence.step = max(self._losses.read_until - self._infinite_losses, 0)

    def _examine(self, current_step: int, loss: Any = None, *, is_non_finite: bool = False) -> None:
        """Look for the origin of the latest bad loss, if the job is lost. `loss` is the current step's."""
        unexamined, evidence, self._unexamined = self._unexamined, self._suspicion, None
        if unexamined is None or (evidence and evidence.is_harmless):
            return
        step, value = unexamined
        if evidence and (evidence.parameters or evidence.was_ever_non_finite):  # then this loss is only a result
            step, current_step, is_non_finite = evidence.step, -1, True
        is_current = step == current_step
        is_lost = is_non_finite or self._nan_losses == self._connection.settings.nan_patience
        if is_lost or self._origins.tracer or (is_current and self._may_search_early(loss)):
            has_found = self._origins.examine(step, loss if is_current else None, value, is_current=is_current)
            if has_found and evidence:
                self._publish()

    def _may_search_early(self, loss: Any) -> bool:
        """The backward pass that shows whether a NaN loss makes the weights non-finite frees the graph of its origin.

        So the first few are searched at once: only on the CPU, and only if nothing is there to drop the update.
        """
        if loss is None or not loss.is_cpu or self.drops_updates or self._early_searches == _MOST_EARLY_SEARCHES:
            return False
        self._early_searches += 1
        return True

    def _batch_drawn(self, *_: Any) -> None:
        if self._unexamined and self._gate.is_open and not self.drops_updates:
            self._examine_held_batch()

    @_exclusive
    def _examine_held_batch(self) -> None:
        """A GPU's loss has arrived after its backward pass, and the script still holds that step's batch."""
        is_unscanned = self.state in (WatchState.IN_DOUBT, WatchState.NON_FINITE) and not self._last_scan
        is_non_finite = is_unscanned and bool(self.weights.non_finite_names())
        self._examine(self._losses.passes - 1, is_non_finite=is_non_finite)

    @_exclusive
    def _saw(self, step: int, value: float, site: list[Site], is_the_loss: bool) -> None:
        """Outputs that are not the one loss may hold NaN where it does no harm, so they only raise a suspicion."""
        if math.isfinite(value) and (is_the_loss or not self._suspicion):
            self._sound_until = step
        if is_the_loss:
            self._infinite_losses = self._infinite_losses + 1 if math.isinf(value) else 0
            self._unexamined = self._unexamined if math.isfinite(value) else (step, value)
        if math.isnan(value):
            self._last_nan = step
            if not self._suspicion:
                evidence = self._suspect(self._evidence(step, "loss", stacks.frames_at(site) or stacks.here()))
                self._publish()
                is_updated = evidence.update is not None and evidence.update < self._windows.updates
                if is_the_loss and is_updated and not self.drops_updates:
                    self._is_late = True
                    self.on_late_nan()
        if is_the_loss:
            self._streaks["loss"] = self._nan_losses + 1 if math.isnan(value) else 0

    def _saw_good_steps(self, scaler: int, good_steps: list[float]) -> None:
        if any(good_steps):
            self.count_step(scaler, False)

    def count_step(self, source: object, is_dropped: bool) -> None:
        if is_dropped or self._streaks.get(source):
            self._count(source, is_dropped)

    @_exclusive
    def _count(self, source: object, is_dropped: bool) -> None:
        self._streaks[source] = self._streaks.get(source, 0) + 1 if is_dropped else 0
        self._publish()

    @_exclusive
    def note_reported_nan(self, step: int, site: list[Site]) -> None:
        self._suspect(self._evidence(step, "reported", stacks.frames_at(site))).is_reported = True
        self._publish()

    # ---- The weights

    def _evidence(self, step: int, cause: NanCause, frames: list[Frame]) -> NanEvidence:
        losses = list(self._losses.recent)
        return NanEvidence(step, cause, losses[-_SHOWN_LOSSES:], frames, trend=losses if cause != "dropped" else [])

    def _suspect(self, first: NanEvidence) -> NanEvidence:
        if not self._suspicion:
            self._suspicion, self._last_scan, self._on_nan = first, None, None
            self._glanced_at, self._is_late = None, False
            if first.step > self._scanned_at + 2 * _LONGEST_GAP:  # frequent harmless NaNs keep scans rare
                self._gap = 0
        return self._suspicion

    def _scan(self, step: int) -> None:
        evidence, earlier = self._suspicion, self._last_scan
        if evidence is None or self.state is WatchState.CLOSED or not self._gate.is_open:
            return
        scan = self._last_scan = self.weights.scan_for_nan()
        self._gate.drain(LOCK_WAIT)  # the scan has waited for the GPU, so the latest loss is on its way
        self._scanned_at = step
        self._gap = min(2 * self._gap or 1, _LONGEST_GAP, self._connection.settings.nan_patience // 2)
        is_loss_nan = self._last_nan == self._losses.read_until or bool(self._infinite_losses and scan.non_finite)
        is_updated = bool(earlier and scan.differs_from(earlier))
        evidence.is_harmless = False
        self._note_weights(evidence, scan.non_finite)
        if scan.non_finite and not earlier:
            self._place_the_origin(evidence, step)
            evidence.last_non_finite = scan.non_finite[-1] if scan.last_parameter_is_finite else ""
        if scan.non_finite and is_loss_nan:
            self._note_training_on_nan(evidence, step, scan)
        elif is_loss_nan and not self._on_nan and (is_updated or (earlier and scan.accumulates_on(earlier))):
            evidence.step, evidence.is_harmless = step, True
            self._streaks["loss"], self._sound_until = 0, step
        elif not is_loss_nan and (is_updated or self._on_nan or step > evidence.step + _LONGEST_SUSPICION):
            self._end_suspicion(evidence, scan)
            return
        self._publish()

    def _note_weights(self, evidence: NanEvidence, non_finite: list[str]) -> None:
        evidence.parameters = non_finite
        self._set_non_finite(bool(non_finite))

    def _set_non_finite(self, is_non_finite: bool) -> None:
        if is_non_finite != self.has_non_finite_weights:
            self.has_non_finite_weights, self.was_ever_non_finite = is_non_finite, True
            (self.on_non_finite if is_non_finite else self.on_recovery)()

    def _place_the_origin(self, evidence: NanEvidence, step: int) -> None:
        follows_infinity = bool(evidence.losses) and math.isinf(evidence.losses[-1])
        if not evidence.losses and self.weights.began_non_finite():
            evidence.began_non_finite = True
        elif evidence.cause == "loss" and (step == evidence.step or follows_infinity):
            # The weights were non-finite before this loss had any effect on them.
            evidence.step, evidence.cause = max(evidence.step - 1, 0), "gradient"
        else:
            evidence.is_read_late = evidence.cause == "loss"

    def _note_training_on_nan(self, evidence: NanEvidence, step: int, scan: Scan) -> None:
        version, rate, now = self.weights.version(), self.weights.learning_rate(), monotonic()
        if version is not None:  # a DTensor's own version does not move with a GPU's optimizers
            version += int(self._connection.page.values[counters.UPDATES])
        if not self._on_nan or self._sound_until >= self._on_nan.step:
            self._on_nan, evidence.updates_on_nan = _TrainingOnNan(step, now, rate, version), 0
        elif version is None or version != self._on_nan.version:
            self._on_nan.version = version
            evidence.updates_on_nan += 1
        evidence.seconds_on_nan, evidence.was_ever_non_finite = now - self._on_nan.time, True
        evidence.has_sound_model = scan.has_sound_optimizer
        evidence.is_rate_rising = rate > self._on_nan.rate
        self._gap = min((step - self._on_nan.step) // _CLOSE_LOOKS + 1, _LONGEST_GAP)

    def _end_suspicion(self, evidence: NanEvidence, scan: Scan) -> None:
        if scan.non_finite:
            self.weights.scan_for_nan(abandoning=True)
        evidence.is_over, evidence.was_ever_non_finite = True, evidence.was_ever_non_finite or bool(scan.non_finite)
        self._publish()
        self._suspicion = None
        self._set_non_finite(False)
        self._has_recovered |= evidence.was_ever_non_finite
        self._statistics_checks += 1
        if (
            not evidence.was_ever_non_finite
            and self._statistics_checks <= _MOST_STATISTICS_CHECKS
            and self.weights.has_nan_statistics()
        ):
            self._statistics_checks = _MOST_STATISTICS_CHECKS
            self._connection.send(NanStatistics(evidence.step))

    def _suspect_gradient(self, parameters: list[str]) -> NanEvidence:
        """Raise a suspicion for weights that turn out to be non-finite outside a step."""
        self._gate.deliver()
        is_unexamined = bool(self._suspicion and self._suspicion.cause == "loss" and not self._last_scan)
        first = self._evidence(max(self.step - 1, 0), "gradient", stacks.here())
        evidence = self._suspect(first)
        self._note_weights(evidence, parameters)
        evidence.was_ever_non_finite = True
        evidence.is_read_late |= is_unexamined and bool(self._gate.mailboxes)
        return evidence

    # ---- Between scans, since a file may be written. Call these only while the gate is open.

    def _stepped(self, _: Any) -> None:
        """Glance only at the first update after a NaN loss, and not where harmless NaNs are frequent."""
        if self._glanced_at is None and self._gap <= _CLOSE_LOOKS and self._gate.is_open:
            self.glance()

    def glance(self, *, has_peer_seen_nan: bool = False) -> None:
        """Look at the weights if a NaN loss may have made them non-finite since the last look. The evidence stays."""
        moment = self._losses.passes, self._windows.updates
        is_due = self.state is WatchState.IN_DOUBT and self._glanced_at != moment
        if is_due or (has_peer_seen_nan and self.state is WatchState.CALM):
            self._glanced_at = moment
            if self.weights.non_finite_names():
                self._set_non_finite(True)

    def look(self) -> bool:
        """Whether the weights are non-finite now. This waits for the GPU."""
        if parameters := self.weights.non_finite_names():
            self._saw_non_finite(parameters)
        elif self.has_non_finite_weights:
            self._saw_restored()
        return bool(parameters)

    @_exclusive
    def _saw_non_finite(self, parameters: list[str]) -> None:
        self._gate.drain(LOCK_WAIT)
        self._examine(self._losses.passes - 1, is_non_finite=True)
        self._suspect_gradient(parameters).has_sound_model = self.weights.has_sound_optimizer()
        self._publish()

    @_exclusive
    def _saw_restored(self) -> None:
        self._set_non_finite(False)
        if self._suspicion:
            self._suspicion.parameters = []
            self._publish()

    @_exclusive
    def note_saved(self) -> None:
        if self._suspicion:
            self._suspicion.is_saved = True
            self._publish()

    @_exclusive
    def close(self) -> None:
        if self._suspicion:
            self._suspicion.is_stopped = True
            self._publish()

    # ---- Without a loss to go by

    @_exclusive
    def _passed_without_backward(self, forward_passes: int) -> None:
        """With non-finite weights, a script that skips NaN batches skips them all, and no loss reaches us."""
        if self._gate.is_open and self._losses.passes and (parameters := self.weights.scan_for_nan().non_finite):
            self._streaks["loss"] = forward_passes
            self._suspect_gradient(parameters)
            self._publish()

    @_exclusive
    def script_ended(self) -> None:
        evidence = self._suspicion
        if evidence is None or self.state is WatchState.CLOSED or not self._gate.is_open:
            return
        scan = self.weights.scan_for_nan()
        is_still_bad = self._last_nan == self._losses.read_until or bool(evidence.parameters)
        if not (scan.non_finite or scan.sums) and is_still_bad:
            return  # the model went with the function that trained it, and the last scan stands
        self._note_weights(evidence, scan.non_finite)
        evidence.was_ever_non_finite |= bool(scan.non_finite)
        has_gone_on = self._sound_until > max(self._last_nan, evidence.step)
        evidence.is_over = has_gone_on or not (scan.non_finite or self._is_all_nan(evidence))
        self._publish()

    def _is_all_nan(self, evidence: NanEvidence) -> bool:
        return evidence.cause == "loss" and not evidence.is_harmless and self._nan_losses >= self._losses.passes

    def _publish(self) -> None:
        streak = max(self._streaks.values(), default=0)
        evidence = self._suspicion or self._evidence(max(self.step - streak, 0), "dropped", [])
        evidence.streak = streak
        evidence.is_every_loss_nan = self._is_all_nan(evidence)
        evidence.is_loss_finite = self._sound_until >= self._losses.read_until
        evidence.model_began = 0 if self.weights.is_first_model_non_finite else self.weights.latest_model_began
        evidence.has_started_afresh = self._has_recovered or self.weights.has_new_optimizer
        if (update := self._origins.update_of(evidence.step)) is not None:
            evidence.update = update
        if self._suspicion and not evidence.is_harmless:
            evidence.origin = self._origins.of_step(evidence.step)
            evidence.learning_rate = self.weights.learning_rate()
        self._connection.send(NanSeen(evidence))
