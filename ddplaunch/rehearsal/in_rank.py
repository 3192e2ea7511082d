"""In a rehearsal: cuts epochs short, and counts the epochs, evaluations and saves that have run."""

import math
import opcode
import os
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoints.formats import files_at, is_checkpoint
from ..origins import OWN_FOLDER
from ..probe.caught import CaughtWatch
from ..probe.loaders import LoaderEpoch
from ..probe.max_steps import MaxSteps
from ..probe.probe import Probe
from ..probe.shield import Callback, transparent
from ..probe.torch_api import private
from ..probe.windows import ALWAYS, Listeners, Window
from ..protocol import counters, rehearsal
from ..protocol.places import short_place
from ..protocol.rehearsal import KEEP_FILE, UPDATES, Cycle, Plan
from .held_back.notes import MISSED
from .writes import WrittenPaths

UPDATES_OF_AN_EPOCH = 6
_BATCHES_OF_AN_EVALUATION = 4
_BATCHES_OF_ANOTHER_PASS = 64  # a pass that has not trained yet may be reading ahead for its first update
_MOST_FAILED_STEPS = 100  # before the first update; a script that catches every error may never end
_TELL_EVERY = 0.5
_CLOCK_TICK = 0.02  # a file's time comes from a coarse clock
_CUT = "_ddplaunch_cut"  # this attribute marks a StopIteration that we raised


@dataclass
class _Progress:
    """How far one epoch has got."""

    updates: int  # the job's updates when the epoch began
    passes: int  # the job's backward passes when the epoch began
    length: int | None
    began: float  # comparable with a file's modification time
    batches: int = 0
    is_trained_on: bool = False


def _is_in_a_for_loop() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(OWN_FOLDER):
        frame = frame.f_back
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"


def _length_of(source: Any) -> int | None:
    """Return `len`, or None. This runs the script's own `__len__`, so only a rehearsal may ask."""
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # also from a batch sampler over a sampler that has no length
        return None


def batches_in(iterator: Any) -> int | None:
    """Return the batches in an epoch, or None for a stream and for an iterator that is gone."""
    return None if iterator is None else _length_of(private.index_sampler_of(iterator))


class RehearsedRank:
    """Shortens and counts one rank's epochs. The script's threads enter it by hooks; a fork makes a new one."""

    def __init__(self, probe: Probe, max_steps: MaxSteps, caught: CaughtWatch, plan: Plan) -> None:
        self.probe, self.max_steps, self._caught, self.plan = probe, max_steps, caught, plan
        self.folder, self._cycle = probe.connection.settings.rehearsal, Cycle()
        self.writes, self._told_at = WrittenPaths(plan, self.folder), 0.0
        self._keeping: Window | None = None  # set until the files have been copied for the next run
        self.on_step_begins = Listeners(probe.shield)  # called at each step's first forward pass of the trained model
        self.on_saved = Listeners(probe.shield)  # called with new checkpoints' paths, before `on_step_begins`
        self.on_module_call = Listeners(probe.shield)  # called with a module and its inputs
        self._epochs: weakref.WeakKeyDictionary[LoaderEpoch, _Progress] = weakref.WeakKeyDictionary()
        self._trained: set[int] = set()  # the ids of all optimizers' parameters
        self._evaluated_after = self._stepped_after = -1  # the count of backward passes at the last of each
        # When epochs began and evaluations were seen, each as the number of backward passes by then.
        self._epoch_starts: set[int] = set()
        self._evaluations_by_loader: set[int] = set()
        self._evaluations_by_model: set[int] = set()
        self._is_limited = self._trains_in_eval_mode = False
        probe.windows.add(Window([range(1)], on_backward=self._training_begins))
        probe.windows.add(Window([range(1)], on_forward=self._end_if_no_step_succeeds))
        probe.windows.add(Window(ALWAYS, on_update=self._updated, on_wrap_up=self._tell))
        probe.windows.add(Window(ALWAYS, on_optimizer=self._optimizer_made, on_wrap_up=self.look_for_saves))

    def _tell(self) -> None:
        cycle, connection = self._cycle, self.probe.connection
        # A parent of spawned workers is idle, and must not overwrite the record of their rank 0.
        is_idle = cycle == Cycle() and not self._caught.latest
        if is_idle or not connection.channel:
            return
        cycle.updates, cycle.backwards = self.probe.windows.updates, self.probe.step.backwards
        cycle.limit, self._told_at = self.max_steps.limit, time.monotonic()
        if (caught := self._caught.latest) and not cycle.updates:
            cycle.caught_where = short_place(caught.frames)
            cycle.caught = f"{caught.headline}, at {cycle.caught_where}"
        rehearsal.write(self.folder, f"cycle-{connection.rank}", cycle)

    def _training_begins(self, _: Any) -> None:
        if self._cycle.trained_at == math.inf:
            self._cycle.trained_at = time.time() - _CLOCK_TICK
            self.writes.training_begins()

    # ---- Epochs

    @transparent
    def next_batch(self, original: Callback, iterator: Any, /) -> Any:
        if self.probe.shield.safely(self._ends_epoch, iterator):
            self.probe.shield.safely(self.probe.loaders.no_batch_drawn, StopIteration(), iterator)
            end = StopIteration()
            setattr(end, _CUT, True)
            raise end
        batch = original(iterator)
        self._cycle.batches += 1
        return batch

    def _ends_epoch(self, iterator: Any) -> bool:
        if (epoch := self.probe.loaders.epochs.get(id(iterator))) is None or not self.probe.connection.channel:
            return False
        if epoch not in self._epochs:
            dataset = private.dataset_of(iterator)
            is_a_stream = isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)
            self._epochs[epoch] = self._begin(_length_of(dataset) if is_a_stream else batches_in(iterator))
        progress = self._epochs[epoch]
        is_endless = progress.length is None and self._has_trained_on(progress)
        if is_endless and not _is_in_a_for_loop():  # so the script counts steps, or the loader has epochs of its own
            return False
        return self._has_had_enough(progress)

    def _begin(self, length: int | None) -> _Progress:
        return _Progress(self.probe.windows.updates, self.probe.step.backwards, length, time.time() - _CLOCK_TICK)

    def _has_trained_on(self, progress: _Progress) -> bool:
        return self.probe.step.backwards > progress.passes

    def _has_had_enough(self, progress: _Progress) -> bool:
        """Whether to cut the pass here. Training is measured in updates, so a script that accumulates makes some."""
        if self._has_trained_on(progress):
            self._count_epoch(progress)
            is_enough = self.probe.windows.updates - progress.updates >= UPDATES_OF_AN_EPOCH
        elif self._evaluated_after == self.probe.step.backwards or not sys.modules["torch"].is_grad_enabled():
            is_enough = progress.batches >= _BATCHES_OF_AN_EVALUATION
            if progress.batches == 1 and self.probe.step.backwards:
                self._count_evaluation(self._evaluations_by_loader)
        else:
            is_enough = progress.batches >= _BATCHES_OF_ANOTHER_PASS
        least, length = self.plan.cuts_above, progress.length
        is_cut = is_enough and least is not None and (length is None or length > max(least, progress.batches))
        if is_cut:
            self._cycle.cut_at = min(self._cycle.cut_at, progress.began)
            self._cycle.has_cut = True
            self._cycle.has_cut_a_stream |= length is None and progress.is_trained_on
            self._tell()
        else:
            progress.batches += 1
        return is_cut

    def _count_epoch(self, progress: _Progress) -> None:
        if progress.is_trained_on:
            return
        progress.is_trained_on = True
        self._epoch_starts.add(progress.passes)  # loaders that are zipped make one epoch
        self._cycle.epochs = len(self._epoch_starts)
        self._tell()
        if 0 < self.plan.past_epochs < self._cycle.epochs and not self._is_limited:
            self._is_limited = True
            self.max_steps.stop_at(max(self.probe.windows.updates + UPDATES_OF_AN_EPOCH, UPDATES))

    def loader_made(self, _: None, loader: Any, /, *__: Any, **___: Any) -> None:
        """A subclass may serve all its epochs from one endless iterator, so its own `__iter__` is what must end."""
        kind, base = type(loader), sys.modules["torch.utils.data"].DataLoader
        has_own_epochs = kind.__iter__ is not base.__iter__ and kind.__len__ is not base.__len__
        if not has_own_epochs or hasattr(kind.__iter__, "is_cut"):
            return
        original = kind.__iter__

        def begin(own: Any) -> Any:
            is_endless = not isinstance(getattr(own, "batch_sampler", None), Sized | None)
            return self._shortened(original(own), len(own)) if is_endless else original(own)

        begin.is_cut = True  # type: ignore[attr-defined]
        kind.__iter__ = begin

    def _shortened(self, batches: Iterable[Any], length: int) -> Iterator[Any]:
        progress = self._begin(length)
        self._has_had_enough(progress)
        for batch in batches:
            yield batch
            if self._has_had_enough(progress):
                if progress.is_trained_on:
                    self.probe.loaders.cut_endless_epoch()
                return

    def lightning_epoch_begins(self, loop: Any, /) -> None:
        """Lightning validates and saves at a batch that it has counted out, so it is told where the epoch ends."""
        trainer, least = loop.trainer, self.plan.cuts_above
        batches = UPDATES_OF_AN_EPOCH * trainer.accumulate_grad_batches
        if least is not None and max(least, batches) < loop.max_batches < math.inf:
            if trainer.val_check_batch and not isinstance(trainer.val_check_interval, int):
                trainer.val_check_batch = batches
            loop.max_batches, self._cycle.has_cut = batches, True

    def epoch_set(self, *_: Any, **__: Any) -> None:
        self._cycle.calls_set_epoch = True

    # ---- Steps, evaluations and saves

    def _optimizer_made(self, _: Any) -> None:
        self._trained = set(map(id, self.probe.optimizers.parameters()))

    def module_called(self, module: Any, /, *inputs: Any, **_: Any) -> None:
        self.on_module_call(module, inputs)
        passes, torch = self.probe.step.backwards, sys.modules["torch"]
        is_stepping = torch.is_grad_enabled() and self._stepped_after < passes
        is_no_step = not torch.is_grad_enabled() or (passes and not self._trains_in_eval_mode)
        is_evaluating = not module.training and is_no_step and self._evaluated_after < passes
        if not (is_stepping or is_evaluating) or private.graph_task_id() != -1 or not self.probe.gate.is_open:
            return
        if self._trained.isdisjoint(map(id, torch.nn.Module.parameters(module))):
            return
        if is_evaluating:
            self._count_evaluation(self._evaluations_by_model)
        elif module.training or not passes or self._trains_in_eval_mode:
            self._stepped_after, self._trains_in_eval_mode = passes, not module.training
            self.look_for_saves()
            self.on_step_begins()

    def _count_evaluation(self, moments: set[int]) -> None:
        """A forward pass that comes with one step after another is part of the step, as for pseudo-labels."""
        self._evaluated_after, seen = self.probe.step.backwards, self._evaluations_by_model
        moments.add(self._evaluated_after)
        alone = {moment for moment in seen if seen.isdisjoint((moment - 1, moment + 1))}
        self._cycle.evaluations = len(alone | self._evaluations_by_loader)
        self._tell()

    def look_for_saves(self) -> None:
        """Detect a save from the files that were written, whichever library wrote them."""
        if saved := [file for path in self.writes.take() for file in files_at(path) if is_checkpoint(file)]:
            self._cycle.has_saved_over |= self._keeping is not None and not self.plan.tmp
            self._cycle.saves += 1
            self._tell()
            self.on_saved(saved)

    def keep_files_for_next_run(self) -> None:
        """The next run finds the files as they are now, whatever this one goes on to write.

        They are copied at the next update, by which all ranks have finished their saves; or before this rank's next.
        """
        self._keeping = Window(ALWAYS, on_update=self._await_copy, on_save=self._await_copy)
        self.probe.windows.add(self._keeping)

    def _await_copy(self, *_: Any) -> None:
        if self._keeping and self.plan.tmp:
            self.probe.windows.remove(self._keeping)
            self._keeping, request = None, Path(self.folder, KEEP_FILE)
            os.close(os.open(request, os.O_CREAT))
            while request.exists():  # the launcher removes it
                self.probe.connection.page.values[counters.OWN_WORK] += 1
                time.sleep(0.01)

    # ---- Endings

    def _updated(self, _: Any) -> None:
        if self.probe.windows.updates == 1 or time.monotonic() - self._told_at > _TELL_EVERY:
            self._tell()

    def _end_run(self) -> None:
        self._tell()
        self.max_steps.stop_at(0)
        self.max_steps.hold()

    def _end_if_no_step_succeeds(self, _: Any = None, __: Any = None) -> None:
        values = self.probe.connection.page.values
        if values[counters.FORWARDS] - values[counters.BACKWARDS] > _MOST_FAILED_STEPS and self._caught.latest:
            self._end_run()

    def script_ended(self) -> None:
        """Record whether the exception that ended the script, if any, came of a cut epoch or a held-back upload."""
        error = getattr(sys, "last_value", None)
        causes = [cause for cause in (error, getattr(error, "__cause__", None)) if cause is not None]
        self._cycle.was_ended_by_a_cut = any(_CUT in vars(cause) for cause in causes)
        self._cycle.missed = max((vars(cause).get(MISSED, "") for cause in causes), default="")
        self._tell()

    def spawning(self, *_: Any, **__: Any) -> None:
        """Each rank would spawn a job of its own. The launcher begins again, with one process that sees all GPUs."""
        connection = self.probe.connection
        if connection.settings.ranks > 1 and connection.world is None and not connection.is_child:
            self._cycle.spawns = True
            self._end_run()
