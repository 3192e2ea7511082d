"""Decides when NaN in this rank is beyond repair."""

import functools
import math
import threading
import weakref
from collections import deque
from typing import Any

from ..observations import NanFinding
from . import pulse, stacks
from .cuda import Cuda
from .link import Link
from .stacks import Site
from .weights import Weights, has_nan_statistics, nan_spreading_summary

_LONGEST_SUSPICION = 256  # backward passes, for optimizers that leave no trace of an update
_MOST_OUTPUTS = 4
_LATEST_LOSS_WAIT = 10.0
_MOST_STATISTICS_CHECKS = 3  # each walks the heap


class NanWatch:
    def __init__(self, link: Link, cuda: Cuda, weights: Weights) -> None:
        self._link, self._cuda, self._weights = link, cuda, weights
        self._scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_had_scaler = False  # a flag is cheaper than a weak set, in every step
        self.forget()
        link.on_import("torch.amp.grad_scaler", self._watch_scalers)

    def forget(self) -> None:
        self._losses: deque[float] = deque(maxlen=5)
        self._streaks: dict[object, int] = {}
        self._scales: dict[int, float] = {}
        self._scale = 1.0
        self._statistics_checks = 0
        self._last_read, self._last_nan = 0, -1  # steps
        self.passes = 0  # backward passes begun
        self._reports_loss = False
        self._warned: set[str] = set()
        self._version: int | None = None  # of the weights, when first looked at under this suspicion
        self.finding: NanFinding | None = None

    def _watch_scalers(self, module: Any) -> None:
        def created(scaler: Any, /, *_: Any, **__: Any) -> None:
            if getattr(scaler, "_enabled", False):
                self._scalers.add(scaler)
                self._has_had_scaler = True

        self._link.wrap(module.GradScaler, "__init__", after=created)

    @property
    def _step(self) -> int:
        return self.passes or int(max(self._link.pulse.values[pulse.BEATS] - 1, 0))

    @property
    def _is_judging(self) -> bool:
        return self._link.settings.on_nan != "ignore" and not (self.finding and self.finding.fatal)

    @property
    def device_position(self) -> int:
        """Two for each loss that the GPU has computed, and one if it has been given the next."""
        return 2 * self._last_read + (self.passes > self._last_read + 1)

    def before_backward(self, outputs: Any, step: int, site: list[Site], *, may_be_the_loss: bool = True) -> None:
        """Outputs that are not the one loss may hold NaN where it does no harm, so they only raise a suspicion.

        `site` is the call's line, for a number that will arrive when the script is elsewhere.
        """
        if self._weights.has_newcomers and self._is_judging and not self._cuda.capturing:
            self._weights.note_newcomers()
        if self._has_had_scaler and self._scalers:
            for scaler in self._scalers:
                self._cuda.read(scaler._scale, self._saw_scale, id(scaler))
                if self._streaks.get(id(scaler)):
                    self._cuda.read(scaler._growth_tracker, self._saw_good_steps, id(scaler))
        is_the_loss = may_be_the_loss and len(outputs) == 1 and self._cuda.read(outputs[0], self._saw_loss, step, site)
        if not is_the_loss and self._is_judging and not self._cuda.capturing:
            for output in outputs[:_MOST_OUTPUTS]:
                self._cuda.read(nan_spreading_summary(output), self._saw_output, step, site)
        if self.finding:
            self._follow_suspicion(self.finding, step)
        self.passes = step + 1

    def _saw_output(self, step: int, site: list[Site], summary: float) -> None:
        self._last_read, self._last_nan = step, self._last_nan if summary == summary else step
        if summary != summary and self._is_judging and not self.finding:
            self._publish(NanFinding(step, "loss", frames=stacks.frames_at(site)))

    def _saw_scale(self, scaler: int, scale: float) -> None:
        previous, self._scales[scaler], self._scale = self._scales.get(scaler, scale), scale, scale
        if scale != previous or not scale:
            self.count(scaler, bad=scale <= previous)

    def _saw_good_steps(self, scaler: int, good_steps: float) -> None:
        if good_steps:
            self.count(scaler, bad=False)

    def _saw_loss(self, step: int, site: list[Site], scaled_loss: float) -> None:
        loss = scaled_loss / (self._scale or 1.0)
        if not self._reports_loss:
            self._show(loss)
        self._last_read = step
        if loss == loss:
            self._losses.append(loss)
            self._streaks["loss"] = 0
        elif self._is_judging:
            self._last_nan = step
            if not self.finding:
                self._publish(NanFinding(step, "loss", losses=list(self._losses), frames=stacks.frames_at(site)))
            self.count("loss", bad=True)

    def _show(self, loss: float) -> None:
        values = self._link.pulse.values
        values[pulse.LOSS], values[pulse.HAS_LOSS] = loss, 1

    def count(self, source: object, *, bad: bool) -> None:
        """Count a step towards the patience. Each source of bad steps has a streak of its own."""
        streak = self._streaks[source] = self._streaks.get(source, 0) + 1 if bad else 0
        if streak >= self._link.settings.nan_patience and self._is_judging:
            first = NanFinding(max(self._step - streak, 0), "dropped", losses=list(self._losses))
            self._condemn(self.finding or first, "patience", streak=streak)

    def _poisoned(self) -> list[str]:
        """Without an optimizer, only a NaN loss can tell that a module with NaN is one that is being trained."""
        if self._weights.are_hand_trained and self._last_nan != self._last_read:
            return []
        if threading.current_thread() is threading.main_thread():  # without the lock, which evidence needs in a hang
            return [] if self._cuda.capturing else self._weights.poisoned()
        with self._cuda.no_capture() as allowed:
            return self._weights.poisoned() if allowed else []

    def _follow_suspicion(self, finding: NanFinding, step: int) -> None:
        if not self._is_judging or self._cuda.capturing:
            return
        is_first_look, version = self._version is None, self._weights.version()
        if is_first_look:
            self._version, finding.frames = version, finding.frames or stacks.here()
        settled = version != self._version or step > finding.step + _LONGEST_SUSPICION
        if not (is_first_look or settled or self._streaks.get("loss")):
            return
        if parameters := self._poisoned():
            follows_infinity = bool(finding.losses) and math.isinf(finding.losses[-1])
            if is_first_look and (step == finding.step or follows_infinity):  # NaN before this loss had any effect
                finding.step, finding.cause = max(finding.step - 1, 0), "gradient"
            elif is_first_look:
                finding.is_read_late = finding.cause == "loss"
            if is_first_look and finding.cause == "gradient":
                self._version = -1  # look again in the next pass: the script may yet see this loss, and roll back
                self._publish(finding)
            else:
                self._condemn(finding, "weights", parameters=parameters)
        elif settled and not self._streaks.get("loss"):
            self._version = None
            self._publish(None)
            self._check_statistics(finding.step)
        elif is_first_look:
            self._publish(finding)

    def _check_statistics(self, step: int) -> None:
        self._statistics_checks += 1
        if self._statistics_checks <= _MOST_STATISTICS_CHECKS and has_nan_statistics():
            self._statistics_checks = _MOST_STATISTICS_CHECKS
            self._link.send("nan_statistics", step=step)

    def check_weights(self, *, is_final: bool = True, sparing: str = "") -> bool:
        """Look now, whether or not a loss was NaN. True if they hold NaN, which unless `is_final` is a suspicion."""
        if self._link.settings.on_nan == "ignore":
            return False
        if self._weights.are_hand_trained:  # then the latest loss decides whether to look
            self._cuda.drain(_LATEST_LOSS_WAIT)
        parameters = self._poisoned()
        if parameters:
            self._cuda.deliver()
            first = NanFinding(max(self._step - 1, 0), "gradient", losses=list(self._losses), frames=stacks.here())
            if self.finding and self.finding.cause == "loss" and self._version is None and self._cuda.is_read_from:
                self.finding.is_read_late = True
            finding = self.finding or first
            finding.spared_file = finding.spared_file or sparing
            if is_final and not finding.fatal:
                self._condemn(finding, "weights", parameters=parameters)
            else:
                self._publish(finding)
        return bool(parameters)

    def reported(self, name: str, value: Any) -> None:
        receiver = functools.partial(self._saw_reported, name, self._step, stacks.call_site())
        if hasattr(value, "numel"):
            self._cuda.read(value, receiver)
            return
        try:
            number = math.fsum([value])  # unlike float(), leaves text alone
        except (TypeError, ValueError, OverflowError):
            return
        receiver(number)

    def _saw_reported(self, name: str, step: int, site: list[Site], value: float) -> None:
        if name != "loss":
            if math.isnan(value) and name not in self._warned and self._is_judging:
                self._warned.add(name)
                self._link.send("nan_metric", name=name, step=step)
            return
        self._reports_loss = True
        self._show(value)
        if self._scalers or self._link.settings.on_nan == "skip":
            self.count("reported", bad=math.isnan(value))
        elif math.isnan(value) and self._is_judging:
            first = NanFinding(step, "reported", losses=list(self._losses), frames=stacks.frames_at(site))
            self._condemn(self.finding or first, "reported")
        if not math.isnan(value) and not self._link.pulse.values[pulse.BACKWARDS]:
            self._losses.append(value)

    def _condemn(self, finding: NanFinding, why: str, streak: int = 0, parameters: list[str] | None = None) -> None:
        finding.fatal, finding.streak, finding.parameters = why, streak, parameters or []
        self._publish(finding)

    def _publish(self, finding: NanFinding | None) -> None:
        self.finding = finding
        self._link.send("nan", finding=finding)
