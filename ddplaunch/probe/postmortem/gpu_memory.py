"""What holds a GPU's memory when it has run out, and why. It reads the allocator's counters, and no tensor's values."""

import itertools
import os
import re
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

from ...protocol.crash_causes import Holder, LoadedOntoGpu, OutOfGpuMemory
from ...protocol.places import place_of
from .. import stacks
from ..probe import Probe
from ..tensors.gate import readable
from ..tensors.nested import saved_tensors_in, tensors_in
from ..torch_api import private
from ..windows import Window
from .names import modules_in_sight

_TELLING_SHARE = 0.1  # a cause must explain this share of what the allocator holds
_SIZE = r"([\d.]+) (bytes|KiB|MiB|GiB)"
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def _sampled_updates() -> Iterable[range]:
    """Return the ranges of the 2nd, 3rd, 4th, 6th, 8th and 12th update, and so on."""
    return (range(update - 1, update) for power in itertools.count() for update in (2 << power, 3 << power))


def _as_masked(index: int) -> str:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return mask[index].strip() if mask[0] and index < len(mask) else str(index)


def _bytes(number: str, unit: str) -> int:
    return round(float(number) * _UNITS[unit])


def _storages(values: Iterable[Any], index: int) -> dict[int, int]:
    """Return the size of each of these tensors' storages on GPU `index`, by the storage's id."""
    own = (
        tensor.untyped_storage() for tensor in readable(values) if tensor is not None and tensor.get_device() == index
    )
    return {private.storage_id(storage): storage.nbytes() for storage in own}


class GpuMemory:
    """Samples GPU memory and notes loaded checkpoints, on the script's threads, to explain running out of it."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._floors: deque[tuple[int, int]] = deque(maxlen=8)  # updates, and the bytes in use after them
        self._trained: weakref.WeakSet[Any] = weakref.WeakSet()  # models in training mode at a sampled update
        self._loaded: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages that `torch.load` has put on a GPU
        self._loaded_at: dict[int, str] = {}  # the line of the first load, by GPU
        probe.windows.add(Window(_sampled_updates(), on_update=self._updated))

    def _updated(self, _: Any) -> None:
        cuda = sys.modules["torch"].cuda
        if devices := list(self._probe.gate.mailboxes):  # the first is that of the losses
            self._floors.append((self._probe.windows.updates, cuda.memory_allocated(devices[0])))
            self._trained.update(module for module in self._probe.models.modules() if module.training)

    def restoring(self, _: Any, location: Any) -> None:
        if (found := re.fullmatch(r"cuda:(\d+)", str(location))) and int(found[1]) not in self._loaded_at:
            self._loaded_at[int(found[1])] = at = place_of(stacks.own_line())
            self._probe.connection.send(LoadedOntoGpu(_as_masked(int(found[1])), at))

    def restored(self, storage: Any, *_: Any, **__: Any) -> None:
        if getattr(storage, "is_cuda", False):
            self._loaded.add(storage.untyped())

    def explain(self, error: BaseException) -> OutOfGpuMemory | None:
        torch, text = sys.modules["torch"], str(error)
        found = re.search(rf"CUDA out of memory. Tried to allocate {_SIZE}. GPU (\d+)", text)
        if not (found and isinstance(error, torch.cuda.OutOfMemoryError)):
            return None
        index, stack = int(found[3]), list(traceback.walk_tb(error.__traceback__))
        optimizers, modules = self._probe.optimizers, modules_in_sight(self._probe.models.modules(), stack)
        in_modules = (tensor for module in modules for tensor in torch.nn.Module.parameters(module))
        parameters = [*optimizers.parameters(), *in_modules]
        buffers = (tensor for module in modules for tensor in torch.nn.Module.buffers(module))
        states = (tensor for own in optimizers.living() for tensor in saved_tensors_in(getattr(own, "state", {})))
        counted: dict[int, int] = {}
        parts = []
        for values in ([*parameters, *buffers], [tensor.grad for tensor in parameters if tensor.is_leaf], states):
            new = {key: size for key, size in _storages(values, index).items() if key not in counted}
            counted |= new
            parts.append(sum(new.values()))
        allocated, reserved = torch.cuda.memory_allocated(index), torch.cuda.memory_reserved(index)
        free, total = torch.cuda.mem_get_info(index)
        fact = OutOfGpuMemory(
            _as_masked(index),
            weights=parts[0],
            gradients=parts[1],
            optimizer_state=parts[2],
            rest=allocated - sum(parts),
            unused=reserved - allocated,
            outside=max(total - free - reserved, 0),
            total=total,
            requested=_bytes(found[1], found[2]),
        )
        fact.others = [
            Holder(int(pid), _bytes(*size)) for pid, *size in re.findall(rf"Process (\d+) has {_SIZE}", text)
        ]
        loaded = [
            storage
            for storage in self._loaded
            if storage.device.index == index and private.storage_id(storage) not in counted
        ]
        self._add_cause(fact, stack, index, _TELLING_SHARE * allocated, sum(storage.nbytes() for storage in loaded))
        return fact

    def _add_cause(self, fact: OutOfGpuMemory, stack: stacks.LiveStack, index: int, much: float, loaded: int) -> None:
        files, loaders = [frame.f_code.co_filename for frame, _ in stack], self._probe.loaders
        floors = [size for _, size in self._floors]
        is_rising = len(floors) > 2 and all(earlier < later for earlier, later in itertools.pairwise(floors))
        if loaded > much or any(file.endswith("torch/serialization.py") for file in files):
            fact.cause, fact.at, fact.now = "checkpoint", self._loaded_at.get(index, ""), loaded
        elif not self._probe.windows.updates and any("/torch/optim/" in file for file in files):
            fact.cause = "first_update"
        elif self._evaluates_with_gradients(stack):
            fact.cause = "gradients_in_evaluation"
        elif is_rising and floors[-1] - floors[0] > much:
            fact.cause, fact.before, fact.now = "growth", floors[0], floors[-1]
            fact.updates = self._floors[-1][0] - self._floors[0][0]
        elif self._probe.windows.updates and 0 < loaders.largest_earlier_batch < loaders.latest_batch:
            fact.cause, fact.before, fact.now = "large_batch", loaders.largest_earlier_batch, loaders.latest_batch

    def _evaluates_with_gradients(self, stack: stacks.LiveStack) -> bool:
        """Whether a trained model is in evaluation mode, while the tensors around the failure have a graph."""
        variables = [list(stacks.variables_of(frame).values()) for frame, _ in stack]
        evaluated = {id(module) for module in self._trained if not module.training}
        inside = itertools.dropwhile(lambda values: evaluated.isdisjoint(map(id, values)), variables[1:])
        return any(tensor.grad_fn is not None for values in inside for _, tensor in tensors_in(values, 2, 64))
