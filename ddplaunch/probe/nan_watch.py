"""Watches the loss, and after a NaN the weights. Whether the job is lost is for diagnose/nan_policy.py to say."""

import functools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from ..protocol import counters
from ..protocol.frames import Frame
from ..protocol.observations import NanCause, NanEvidence
from ..protocol.probe import NanMetric, NanSeen, NanStatistics
from . import batches, stacks
from .connection import Connection
from .cuda import Cuda, outside_dispatch_modes
from .nan_origins import NanOrigins
from .stacks import Site
from .weights import Look, Weights, has_nan_statistics, nan_spreading_summary

_LONGEST_SUSPICION = 256  # backward passes with finite losses and no update
_LONGEST_GAP = 50  # backward passes between looks, each of which waits for the GPU
_CLOSE_LOOKS = 8
_MOST_OUTPUTS = 4
_MOST_STATISTICS_CHECKS = 3  # each walks the heap
_LOCK_WAIT = 1.0
_SHOWN_LOSSES, _KEPT_LOSSES = 5, 200


class NanWatch:
    def __init__(
        self,
        connection: Connection,
        cuda: Cuda,
        weights: Weights,
        origins: NanOrigins,
        on_loss: Callable[[int, float], None],
    ) -> None:
        self._origins = origins
        self._connection, self._cuda, self._weights, self._on_loss = connection, cuda, weights, on_loss
        self._scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.forget()

    def forget(self) -> None:
        self.recent_losses: deque[float] = deque(maxlen=_KEPT_LOSSES)
        self._streaks: dict[object, int] = {}  # of bad steps, for each source of them
        self._scales: dict[int, float] = {}
        self._scale = 1.0
        self._statistics_checks = 0
        self._last_read, self._last_nan, self._last_finite = 0, -1, -1  # steps
        self._unexamined: tuple[int, float] | None = None  # the step and value of a loss that is not finite
        self._calls_of_grad = 0  # in a script that trains without backward
        self.is_calm = False  # then a finite loss need only be kept and shown, and that can wait
        self._sound_until = -1  # the last step whose forward pass, or a look in it, has shown sound weights
        self._infinite_losses = 0  # in a row
        # While the weights are not finite: saves after this many backward passes may hold them.
        self.ruined_from: int | None = None
        self._reports_loss = False
        self._warned: set[str] = set()
        self._suspicion: NanEvidence | None = None
        self._last_look: Look | None = None  # under this suspicion
        self._looked_at = self._gap = 0
        self._poisoned_at: tuple[int, float] | None = None  # step and time
        self._version: int | None = None
        self._rate_then = 0.0
        self._has_recovered = False

    def scaler_made(self, scaler: Any, /, *_: Any, **__: Any) -> None:
        if getattr(scaler, "_enabled", False):
            self._scalers.add(scaler)
            self._origins.has_scaler, self.is_calm = True, False

    @property
    def passes(self) -> int:
        """Backward passes begun."""
        return int(self._connection.page.values[counters.BACKWARDS]) or self._calls_of_grad

    @property
    def _step(self) -> int:
        return self.passes or int(max(self._connection.page.values[counters.BEATS] - 1, 0))

    @property
    def losses(self) -> list[float]:
        return list(self.recent_losses)

    @property
    def is_in_doubt(self) -> bool:
        """A loss or a save has not been finite, and the weights have not yet been seen to be sound."""
        return self._suspicion is not None and not self._suspicion.is_harmless

    @property
    def finite_until(self) -> int:
        """For any thread. The routine reads a CPU's losses without telling us, and ends at one that is not finite."""
        passes = self.passes
        return passes - 1 if self.is_calm and self._cuda.mailbox is None else self._sound_until

    @property
    def _is_closed(self) -> bool:
        """What is known can no longer be undone."""
        return bool(self._suspicion and self._suspicion.is_reported)

    def _exclusively(self, action: Any, *arguments: Any) -> None:
        """Numbers from a GPU are delivered by whichever thread finds them, under the same lock."""
        if self._connection.settings.on_nan != "ignore" and self._cuda.values_lock.acquire(timeout=_LOCK_WAIT):
            try:
                self._sound_until, self.is_calm = self.finite_until, False
                with outside_dispatch_modes():
                    action(*arguments)
            finally:
                self._cuda.values_lock.release()

    # ---- Losses and dropped steps

    def before_backward(self, outputs: Any, site: list[Site]) -> None:
        """Before it is counted. `site` is its line, for a number that will arrive when the script is elsewhere."""
        if not self._cuda.capturing:
            step = int(self._connection.page.values[counters.BACKWARDS])
            self._exclusively(self._read_step, outputs, step, site, True)

    def post_calm_loss(self, loss: Any, site: list[Site]) -> bool:
        step = int(self._connection.page.values[counters.BACKWARDS])
        return self._cuda.post_if_usual(loss, functools.partial(self._saw_loss, step, site))

    def before_grad(self, outputs: Any) -> None:
        if not self._cuda.capturing:
            self._exclusively(self._read_step, outputs, self._calls_of_grad, [], False)
        self._calls_of_grad += 1

    def _read_step(self, outputs: Any, step: int, site: list[Site], may_be_the_loss: bool) -> None:
        """Outputs that are not the one loss may hold NaN where it does no harm, so they only raise a suspicion."""
        if self._weights.has_newcomers:
            self._weights.note_newcomers()
        if self._origins.has_scaler and self._scalers:  # a flag is cheaper than a weak set, in every step
            for scaler in self._scalers:
                self._cuda.read(scaler._scale, self._saw_scale, id(scaler))
                if self._streaks.get(id(scaler)):
                    self._cuda.read(scaler._growth_tracker, self._saw_good_steps, id(scaler))
        loss = outputs[0] if may_be_the_loss and len(outputs) == 1 else None
        if self._cuda.read(loss, self._saw_loss, step, site):
            if self._origins.tracer:  # which has waited for the GPU already
                self._cuda.drain(_LOCK_WAIT)
        else:
            for output in outputs[:_MOST_OUTPUTS]:
                self._cuda.read(nan_spreading_summary(output), self._saw_output, step, site)
        if self._infinite_losses > 1 and self._infinite_losses.bit_count() == 1 and not self._suspicion:
            self._look_behind_infinite_losses()
        if self._suspicion and step >= self._looked_at + self._gap:
            self._look(step)
        if self._unexamined:
            self._examine(step, loss)
        is_plain = not (self._suspicion or self._origins.has_scaler or self._reports_loss or self._unexamined)
        self.is_calm = is_plain and self._last_finite == self._last_read >= batches.STEPS

    def _look_behind_infinite_losses(self) -> None:
        """An infinite loss may be healthy, as with CTC. But infinite weights give one in every step, and never NaN."""
        if self._can_look() and (parameters := self._weights.poisoned()):
            evidence = self._suspect_gradient(parameters)
            evidence.step = max(self._last_read - self._infinite_losses, 0)

    def _examine(self, current_step: int, loss: Any = None) -> None:
        """`loss` is the current step's, while its graph is there."""
        unexamined, evidence, self._unexamined = self._unexamined, self._suspicion, None
        if unexamined is None or (evidence and evidence.is_harmless):
            return
        step, value = unexamined
        if evidence and (evidence.parameters or evidence.has_diverged):  # then this loss is only a result
            step, current_step = evidence.step, -1
        is_current = step == current_step
        if self._origins.examine(step, loss if is_current else None, value, is_current=is_current) and evidence:
            self._publish()

    def batch_wanted(self) -> None:
        """A loss from a GPU has often arrived by now, while the script still holds its batch."""
        if not self._cuda.capturing:
            self._cuda.deliver()
            if self._unexamined:
                self._exclusively(self._examine, self.passes - 1)

    def _saw_output(self, step: int, site: list[Site], value: float) -> None:
        self._last_read = step
        if math.isnan(value):
            self._last_nan, self.is_calm = step, False
            if not self._suspicion:
                self._suspect(self._evidence(step, "loss", stacks.frames_at(site) or stacks.here()))
                self._publish()
        elif math.isfinite(value) and not self._suspicion:
            self._sound_until = step

    def _saw_loss(self, step: int, site: list[Site], scaled_loss: float) -> None:
        loss = scaled_loss / (self._scale or 1.0)
        if not self._reports_loss:
            self._show(loss)
        if step < batches.STEPS:
            self._on_loss(step, loss)
        self._last_read = step
        self._infinite_losses = self._infinite_losses + 1 if math.isinf(loss) else 0
        if math.isfinite(loss):
            self._sound_until = step
        else:
            self._unexamined, self.is_calm = (step, loss), False
            self._saw_output(step, site, loss)
        if math.isnan(loss):
            self._streaks["loss"] = self._streaks.get("loss", 0) + 1
        else:
            self.recent_losses.append(loss)
            self._streaks["loss"], self._last_finite = 0, step

    def _saw_scale(self, scaler: int, scale: float) -> None:
        previous, self._scales[scaler], self._scale = self._scales.get(scaler, scale), scale, scale
        if scale != previous or not scale:
            self._count(scaler, scale <= previous)

    def _saw_good_steps(self, scaler: int, good_steps: float) -> None:
        if good_steps:
            self._count(scaler, False)

    def _show(self, loss: float) -> None:
        values = self._connection.page.values
        values[counters.LOSS], values[counters.HAS_LOSS] = loss, 1

    def count(self, source: object, *, bad: bool) -> None:
        """A step was dropped, or was not."""
        self._exclusively(self._count, source, bad)

    def _count(self, source: object, is_bad: bool) -> None:
        before = self._streaks.get(source, 0)
        self._streaks[source] = before + 1 if is_bad else 0
        if is_bad or before:
            self._publish()

    def reported(self, name: str, value: Any) -> None:
        self._exclusively(self._read_reported, name, value)

    def _read_reported(self, name: str, value: Any) -> None:
        receiver = functools.partial(self._saw_reported, name, self._step, stacks.call_site())
        if hasattr(value, "numel"):
            if name == "loss":  # first, since a NaN that is reported ends the job
                self._origins.examine_reported(value)
            self._cuda.read(value, receiver)
            return
        try:
            number = math.fsum([value])  # unlike float(), leaves text alone
        except (TypeError, ValueError, OverflowError):
            return
        receiver(number)

    def _saw_reported(self, name: str, step: int, site: list[Site], value: float) -> None:
        if name != "loss":
            if math.isnan(value) and name not in self._warned and not self._is_closed:
                self._warned.add(name)
                self._connection.send(NanMetric(name[:200], step))
            return
        self._reports_loss = True
        self._show(value)
        if self._scalers or self._connection.settings.on_nan == "skip":
            self._count("reported", math.isnan(value))
        elif math.isnan(value) and not self._is_closed:
            first = self._evidence(step, "reported", stacks.frames_at(site))
            self._suspect(first).is_reported = True
            self._publish()
        if not math.isnan(value) and not self._connection.page.values[counters.BACKWARDS]:
            self.recent_losses.append(value)

    # ---- The weights

    def _evidence(self, step: int, cause: NanCause, frames: list[Frame]) -> NanEvidence:
        losses = self.losses
        return NanEvidence(step, cause, losses[-_SHOWN_LOSSES:], frames, trend=losses if cause != "dropped" else [])

    def _suspect(self, first: NanEvidence) -> NanEvidence:
        if not self._suspicion:
            self._suspicion, self._last_look, self._poisoned_at = first, None, None
            if first.step > self._looked_at + 2 * _LONGEST_GAP:  # or harmless NaNs are frequent, and looks stay rare
                self._gap = 0
        return self._suspicion

    def _can_look(self) -> bool:
        if threading.current_thread() is threading.main_thread():
            return not self._cuda.capturing
        return not self._cuda.has_ever_captured  # the main thread could begin one at any moment

    def _look(self, step: int) -> None:
        evidence, earlier = self._suspicion, self._last_look
        if evidence is None or self._is_closed or not self._can_look():
            return
        look = self._last_look = self._weights.look()
        self._cuda.deliver()  # the look has waited for the GPU, so the latest loss is in
        self._looked_at, self._gap = (
            step,
            min(2 * self._gap or 1, _LONGEST_GAP, self._connection.settings.nan_patience // 2),
        )
        is_loss_nan = self._last_nan == self._last_read or bool(self._infinite_losses and look.poisoned)
        is_updated = bool(earlier and look.differs_from(earlier))
        evidence.is_harmless = False
        self._note_weights(evidence, look.poisoned)
        if look.poisoned and not earlier:
            self._place_the_origin(evidence, step)
            evidence.last_poisoned = look.poisoned[-1] if look.spares_the_last else ""
        if look.poisoned and is_loss_nan:
            self._note_training_on_nan(evidence, step, look)
        elif is_loss_nan and not self._poisoned_at and (is_updated or (earlier and look.accumulates_on(earlier))):
            self._streaks["loss"], evidence.step, evidence.is_harmless = 0, step, True
            self._sound_until = step
        elif not is_loss_nan and (is_updated or self._poisoned_at or step > evidence.step + _LONGEST_SUSPICION):
            self._end_suspicion(evidence, look)
            return
        self._publish()

    def _note_weights(self, evidence: NanEvidence, poisoned: list[str]) -> None:
        evidence.parameters = poisoned
        if not poisoned:
            self.ruined_from = None
        elif self.ruined_from is None:
            self.ruined_from = min(self._sound_until + 1, evidence.step + 1, self.passes)

    def _place_the_origin(self, evidence: NanEvidence, step: int) -> None:
        follows_infinity = bool(evidence.losses) and math.isinf(evidence.losses[-1])
        if not evidence.losses and self._weights.began_ruined():
            evidence.began_ruined = True
        elif evidence.cause == "loss" and (step == evidence.step or follows_infinity):
            # The weights were bad before this loss had any effect on them.
            evidence.step, evidence.cause = max(evidence.step - 1, 0), "gradient"
        else:
            evidence.is_read_late = evidence.cause == "loss"

    def _note_training_on_nan(self, evidence: NanEvidence, step: int, look: Look) -> None:
        version, now = self._weights.version(), monotonic()
        if version is not None:  # a DTensor's own does not move with a GPU's optimizers
            version += int(self._connection.page.values[counters.UPDATES])
        if not self._poisoned_at or self._sound_until >= self._poisoned_at[0]:
            self._poisoned_at, self._version, evidence.updates_on_nan = (step, now), version, 0
            self._rate_then = self._weights.learning_rate()
        elif version is None or version != self._version:
            self._version, evidence.updates_on_nan = version, evidence.updates_on_nan + 1
        evidence.seconds_on_nan, evidence.has_diverged = now - self._poisoned_at[1], True
        evidence.has_sound_model = look.spares_an_optimizer
        evidence.is_rate_rising = self._weights.learning_rate() > self._rate_then
        self._gap = min((step - self._poisoned_at[0]) // _CLOSE_LOOKS + 1, _LONGEST_GAP)

    def _end_suspicion(self, evidence: NanEvidence, look: Look) -> None:
        if look.poisoned:
            self._weights.look(abandoning=True)
        evidence.is_over, evidence.has_diverged = True, evidence.has_diverged or bool(look.poisoned)
        self._publish()
        self._suspicion = self.ruined_from = None
        self._has_recovered |= evidence.has_diverged
        self._statistics_checks += 1
        if not evidence.has_diverged and self._statistics_checks <= _MOST_STATISTICS_CHECKS and has_nan_statistics():
            self._statistics_checks = _MOST_STATISTICS_CHECKS
            self._connection.send(NanStatistics(evidence.step))

    def _suspect_gradient(self, parameters: list[str]) -> NanEvidence:
        """For weights that turn out to hold NaN outside a step."""
        self._cuda.deliver()
        is_unexamined = bool(self._suspicion and self._suspicion.cause == "loss" and not self._last_look)
        first = self._evidence(max(self._step - 1, 0), "gradient", stacks.here())
        evidence = self._suspect(first)
        self._note_weights(evidence, parameters)
        evidence.has_diverged = True
        evidence.is_read_late |= is_unexamined and self._cuda.mailbox is not None
        return evidence

    def saw_in_save(self, parameters: list[str]) -> None:
        def note() -> None:
            self._suspect_gradient(parameters).is_saved = True
            self._publish()

        self._exclusively(note)

    def saw_checkpoint_replaced(self) -> None:
        def note() -> None:
            evidence = self._suspicion
            if evidence is None:
                return
            evidence.is_saved = True
            if evidence.is_loss_finite and not evidence.has_overwritten_with_only_nan and self._can_look():
                evidence.has_overwritten_with_only_nan = self._weights.has_no_finite_value()
            self._publish()

        self._exclusively(note)

    def passed_without_backward(self, forward_passes: int) -> None:
        """With NaN weights, a script that skips NaN batches skips them all, and no loss reaches us."""

        def note() -> None:
            if self._can_look() and self.passes and (parameters := self._weights.look().poisoned):
                self._streaks["loss"] = forward_passes
                self._suspect_gradient(parameters)
                self._publish()

        self._exclusively(note)

    def script_ended(self) -> None:
        def note() -> None:
            if self._suspicion and not self._is_closed and self._can_look():
                look = self._weights.look()
                is_still_bad = self._last_nan == self._last_read or bool(self._suspicion.parameters)
                if not (look.poisoned or look.sums) and is_still_bad:
                    return  # the model went with the function that trained it, and the last look stands
                self._note_weights(self._suspicion, look.poisoned)
                self._suspicion.has_diverged |= bool(look.poisoned)
                has_gone_on = self._sound_until > max(self._last_nan, self._suspicion.step)
                self._suspicion.is_over = has_gone_on or not (look.poisoned or self._is_all_nan(self._suspicion))
                self._publish()

        self._exclusively(note)

    def _is_all_nan(self, evidence: NanEvidence) -> bool:
        return evidence.cause == "loss" and not evidence.is_harmless and self._streaks.get("loss", 0) >= self.passes

    def _publish(self) -> None:
        streak = max(self._streaks.values(), default=0)
        evidence = self._suspicion or self._evidence(max(self._step - streak, 0), "dropped", [])
        evidence.streak = streak
        evidence.ruined_from, evidence.is_every_loss_nan = self.ruined_from, self._is_all_nan(evidence)
        evidence.is_loss_finite = self._sound_until >= self._last_read
        evidence.model_began = 0 if self._weights.is_first_model_hit else self._weights.latest_model_began
        evidence.has_started_afresh = self._has_recovered or self._weights.has_new_optimizer
        if (update := self._origins.update_of(evidence.step)) is not None:
            evidence.update = update
        if self._suspicion and not evidence.is_harmless:
            evidence.origin, evidence.learning_rate = (
                self._origins.of_step(evidence.step),
                self._weights.learning_rate(),
            )
        self._connection.send(NanSeen(evidence))
