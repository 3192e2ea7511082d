"""A rank's part in `--check resume`. In the role "save" it runs past its first save; in "resume", as far again."""

import io
import math
import re
import statistics
import sys
import weakref
from time import monotonic, sleep
from typing import Any

from ...checkpoints.formats import is_within
from ...probe import stacks
from ...probe.loaders import Batch, plain_indices
from ...probe.patching import Hook
from ...probe.tensors import measures
from ...probe.tensors.gate import readable
from ...probe.tensors.nested import tensors_in
from ...probe.torch_api import private
from ...probe.windows import ALWAYS, Window
from ...protocol import counters, rehearsal
from ..in_rank import UPDATES_OF_AN_EPOCH, RehearsedRank, batches_in
from . import fingerprints
from .states import MOST_UPDATES, MOST_UPDATES_IN_WHOLE_EPOCHS, Draw, StepState, Trace, TracedSave, updates_to_follow

_SAVE_WAIT = 60.0


def _without_numbers(path: str) -> str:
    return re.sub(r"[\d.]+", "", path)


def _is_random(sampler: Any) -> bool:
    """Whether this sampler, or one that a library has wrapped in it, is a RandomSampler."""
    inner = (vars(sampler)[name] for name in ("batch_sampler", "sampler") if name in getattr(sampler, "__dict__", {}))
    return type(sampler).__name__.endswith("RandomSampler") or any(map(_is_random, inner))


class ResumeRecorder:
    """Records one rank's `Trace`, and decides how far its run goes. The script's threads enter it through hooks."""

    def __init__(self, own: RehearsedRank) -> None:
        self._own, self._probe, self._trace = own, own.probe, Trace()
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._schedulers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._scalers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._plateaus: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._save: TracedSave | None = None  # the save that the second run resumes from
        self._inputs: Any = ()  # the inputs of the latest module call
        self._updated_at, self._gaps = 0.0, list[float]()  # seconds between updates
        self._generator = 0  # a hash of torch's generator at the latest backward pass
        own.on_step_begins.append(self._step_begins)
        own.on_module_call.append(self._module_called)
        own.on_saved.append(self._saved)
        own.probe.windows.add(Window(ALWAYS, on_batch=self._batch_drawn, on_backward=self._backward_begins))
        own.probe.windows.add(Window(ALWAYS, on_update=self._updated, on_wrap_up=self._write))

    def module_made(self, module: Any, /, *_: Any, **__: Any) -> None:
        self._modules[id(module)] = module

    def scheduler_made(self, scheduler: Any, /, *_: Any, **__: Any) -> None:
        self._schedulers[id(scheduler)], self._trace.has_scheduler = scheduler, True

    def plateau_made(self, scheduler: Any, /, *_: Any, **__: Any) -> None:
        self._plateaus[id(scheduler)], self._trace.has_scheduler = scheduler, True

    def scaler_made(self, scaler: Any, /, *_: Any, **__: Any) -> None:
        self._scalers[id(scaler)] = scaler

    def loading(self, *args: Any, **_: Any) -> None:
        is_a_file = not (args and isinstance(args[0], io.BytesIO))
        if is_a_file and not self._probe.step.backwards and (frame := stacks.own_line()):
            self._trace.loads = [*self._trace.loads[-8:], frame]

    # ---- How far to go

    def _saved(self, paths: list[str]) -> None:
        """Note a save, and choose the first that is fit to resume from."""
        plan, save = self._own.plan, TracedSave(self._probe.step.backwards, self._probe.windows.updates, paths)
        self._trace.saves.append(save)
        is_named = any(is_within(path, awaited) for path in paths for awaited in plan.awaited_paths)
        is_new = {*map(_without_numbers, paths)} - {*map(_without_numbers, plan.tried_paths)}
        if plan.role != "save" or self._save or (plan.awaited_paths and not is_named) or not (is_new and save.updates):
            return
        deadline = monotonic() + _SAVE_WAIT
        while self._probe.connection.page.values[counters.SAVING] and monotonic() < deadline:  # a thread saves
            sleep(0.01)
        if rehearsal.read(plan.shared_folder, "save", TracedSave) is None:
            seconds = statistics.median(self._gaps) if self._gaps else math.inf
            save.followed = updates_to_follow(save.updates, self._to_next_epoch(), seconds)
            if not plan.tmp:  # without the sandbox nothing is kept, so stop before the next save
                save.followed = min(save.followed, max(save.updates - 1, 1))
            rehearsal.write(plan.shared_folder, "save", save)

    def _to_next_epoch(self) -> int | None:
        """Count updates to the next epoch: a whole epoch after a save at its end, as the next batch is drawn by now."""
        probe, cuts_above = self._probe, self._own.plan.cuts_above
        if not probe.loaders.recent:
            return None
        epoch = probe.loaders.recent[-1].epoch
        length = batches_in(epoch.iterator())
        if cuts_above is not None and (length is None or length > cuts_above):
            return UPDATES_OF_AN_EPOCH
        if length is None:
            return None
        return math.ceil((length - epoch.delivered + 1) * probe.windows.updates / probe.step.backwards)

    def _plan_the_end(self) -> None:
        """Set the update to stop at. Maybe only one rank has saved; the others learn of it by the next step."""
        plan, own = self._own.plan, self._own
        if self._save:
            return
        self._save = save = rehearsal.read(plan.shared_folder, "save", TracedSave)
        if save and plan.role == "save":
            own.keep_files_for_next_run()
            own.max_steps.stop_at(save.updates + save.followed)
        elif save:
            own.max_steps.stop_at(save.followed)
        elif not self._trace.states:
            own.max_steps.stop_at(MOST_UPDATES_IN_WHOLE_EPOCHS if plan.cuts_above is None else MOST_UPDATES)

    # ---- What is noted

    def _module_called(self, _: Any, inputs: Any) -> None:
        self._inputs = inputs

    def _note_inputs(self, state: StepState) -> None:
        numbers: list[float] = []
        tensors = readable(tensor for _, tensor in tensors_in(self._inputs))[:4]
        self._probe.gate.measure(
            measures.contents, [tensor.cpu() for tensor in tensors if tensor is not None], numbers.extend
        )
        if numbers:
            is_random = state.generator != self._generator
            self._trace.inputs.append(Draw(state.passes, 0, measures.digest(numbers), False, is_random))

    def _step_begins(self) -> None:
        self._plan_the_end()
        probe = self._probe
        optimizers = probe.optimizers.living()
        scalers = (scaler.state_dict() for scaler in list(self._scalers.values()))
        state = StepState(
            probe.step.backwards,
            probe.windows.updates,
            fingerprints.parts_of(list(self._modules.values()), probe.optimizers.parameters()),
            [fingerprints.state_of(optimizer) for optimizer in optimizers],
            [[scaler_state["scale"], scaler_state["_growth_tracker"]] for scaler_state in scalers if scaler_state],
            fingerprints.of_generator(),
            [plateau.last_epoch for plateau in list(self._plateaus.values())],
        )
        begins = self._save.passes if self._save and self._own.plan.role == "save" else 0
        if self._save and state.passes == begins:
            state.forecast = self._forecast()
        self._trace.states.append(state)
        self._note_inputs(state)

    def _forecast(self) -> dict[int, list[float]]:
        schedulers = list(self._schedulers.values())
        inner = {id(scheduler) for outer in schedulers for scheduler in private.inner_schedulers(outer)}
        outermost = [
            scheduler for scheduler in schedulers if id(scheduler) not in inner and hasattr(scheduler, "optimizer")
        ]
        return fingerprints.forecast(outermost[0]) if len(outermost) == 1 else {}

    def _backward_begins(self, _: Any) -> None:
        generator = self._generator = fingerprints.of_generator()
        states = self._trace.states
        has_moved = len(states) > 2 and states[-3].generator != states[-2].generator != states[-1].generator
        self._trace.draws_noise |= has_moved or bool(states and states[-1].generator != generator)

    def _updated(self, _: Any) -> None:
        before, self._updated_at = self._updated_at, monotonic()
        if before:
            self._gaps.append(self._updated_at - before)
        self._trace.rates[self._probe.step.backwards] = fingerprints.rates_of(self._probe.optimizers.living())

    def _batch_drawn(self, batch: Batch, content: Any) -> None:
        if not sys.modules["torch"].is_grad_enabled():
            return
        numbers: list[float] = [*plain_indices(batch.indices)]
        has_indices = bool(numbers)
        if not has_indices:
            tensors = [tensor for _, tensor in tensors_in(content) if tensor.is_cpu][:4]
            self._probe.gate.measure(measures.contents, tensors, numbers.extend)
        if numbers:
            is_random = _is_random(private.index_sampler_of(batch.epoch.iterator()))
            self._trace.draws.append(
                Draw(batch.step, batch.epoch.number, measures.digest(numbers), has_indices, is_random)
            )

    def _write(self) -> None:
        if self._trace.states:
            rehearsal.write(self._own.folder, f"trace-{self._probe.connection.rank}", self._trace)


def hooks(own: RehearsedRank) -> list[Hook]:
    recorder, feature = ResumeRecorder(own), "--check resume"
    module, schedulers = "torch.nn.modules.module:Module.", "torch.optim.lr_scheduler:"
    loaders = (
        "torch.serialization:load",
        "safetensors.torch:load_file",
        "torch.distributed.checkpoint.state_dict_loader:load",
    )
    return [
        Hook(module + "__init__", feature, "Finds every module", after=recorder.module_made),
        Hook(module + "__setstate__", feature, "And its copies", after=recorder.module_made),
        Hook(schedulers + "LRScheduler.__init__", feature, "Finds schedulers", after=recorder.scheduler_made),
        Hook(schedulers + "SequentialLR.__init__", feature, "The same", after=recorder.scheduler_made),
        Hook(schedulers + "ChainedScheduler.__init__", feature, "The same", after=recorder.scheduler_made),
        Hook(schedulers + "ReduceLROnPlateau.__init__", feature, "The same", after=recorder.plateau_made),
        Hook("torch.amp.grad_scaler:GradScaler.__init__", feature, "Finds scalers", after=recorder.scaler_made),
        *(Hook(loader, feature, "The line that has loaded", before=recorder.loading) for loader in loaders),
    ]
