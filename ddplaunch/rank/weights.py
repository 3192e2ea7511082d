"""The parameters that the script's optimizers update. Looking at them may wait for the GPU."""

import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from .cuda import plain_tensor
from .link import Link


def live_modules() -> list[Any]:
    module_class = sys.modules["torch"].nn.Module
    return [item for item in gc.get_objects() if issubclass(type(item), module_class) and "_modules" in vars(item)]


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in getattr(optimizer, "param_groups", []) for parameter in group["params"]]


def _holds_nan(parameter: Any) -> Any:
    """A flag on the parameter's device, or False where there is nothing to look at."""
    torch, tensor = sys.modules["torch"], plain_tensor(parameter)
    if tensor is None or tensor.layout != torch.strided or not tensor.is_floating_point():
        return False
    # FSDP frees the storage of tensors that still have a shape, and may do so under another thread's feet.
    if getattr(parameter, "_fsdp_flattened", False) and threading.current_thread() is not threading.main_thread():
        return False
    if not tensor.numel() or tensor.element_size() < 2 or not tensor.untyped_storage().size():
        return False
    return tensor.detach().max().isnan()  # max spreads NaN and, unlike isnan, needs no copy


class Weights:
    def __init__(self, link: Link) -> None:
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._nan_from_the_start: dict[int, Any] = {}
        self.has_newcomers = False
        link.on_import("torch.optim.optimizer", lambda module: link.wrap(module.Optimizer, "__init__", after=self._add))

    def _add(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer
        self.has_newcomers = True

    def _parameters(self) -> Iterator[Any]:
        for optimizer in list(self._optimizers.values()):
            yield from parameters_of(optimizer)

    def note_newcomers(self) -> None:
        """Remember, without waiting, what held NaN before any training: placeholders and unused memory may."""
        self.has_newcomers = False
        known = self._nan_from_the_start
        self._nan_from_the_start = {
            id(parameter): known[id(parameter)] if id(parameter) in known else _holds_nan(parameter)
            for parameter in self._parameters()
        }

    def version(self) -> int:
        """Moves when an optimizer updates a parameter."""
        return sum(parameter._version for parameter in self._parameters())

    def poisoned(self) -> list[str]:
        """The names of the parameters that training has turned to NaN."""
        known = self._nan_from_the_start
        flagged = [(p, flag) for p in self._parameters() if id(p) in known and (flag := _holds_nan(p)) is not False]
        by_device: dict[Any, list[Any]] = {}
        for _, flag in flagged:
            by_device.setdefault(flag.device, []).append(flag)
        if not any(sys.modules["torch"].stack(flags).any() for flags in by_device.values()):  # one wait for each device
            return []
        hit = {id(parameter): parameter for parameter, flag in flagged if flag and not known[id(parameter)]}
        if not hit:
            return []
        names: dict[int, str] = {}
        for module in live_modules():
            for name, parameter in sys.modules["torch"].nn.Module.named_parameters(module):
                if id(parameter) in hit and len(name) > len(names.get(id(parameter), "")):
                    names[id(parameter)] = name
        return [names.get(key, f"a tensor of shape {list(hit[key].shape)}").removeprefix("module.") for key in hit]
