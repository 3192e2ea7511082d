"""The parameters that the script's optimizers update. Looking at them may wait for the GPU."""

import gc
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from .cuda import plain_tensor
from .link import Link


def live_modules() -> list[Any]:
    module_class = sys.modules["torch"].nn.Module
    return [item for item in gc.get_objects() if issubclass(type(item), module_class) and "_modules" in vars(item)]


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in getattr(optimizer, "param_groups", []) for parameter in group["params"]]


def nan_spreading_summary(parameter: Any) -> Any:
    """One number, on the tensor's device, that is NaN if any of it is. None where there is nothing to look at."""
    torch, tensor = sys.modules["torch"], plain_tensor(parameter)
    if tensor is None or tensor.layout != torch.strided or tensor.is_nested or not tensor.is_floating_point():
        return None
    # FSDP frees the storage of tensors that still have a shape, and may do so under another thread's feet.
    if getattr(parameter, "_fsdp_flattened", False) and threading.current_thread() is not threading.main_thread():
        return None
    if not tensor.numel() or tensor.element_size() < 2 or not tensor.untyped_storage().size():
        return None
    return tensor.detach().max()  # unlike isnan, this needs no copy


def _holds_nan(parameter: Any) -> Any:
    """A flag on the parameter's device, or False."""
    summary = nan_spreading_summary(parameter)
    return False if summary is None else summary.isnan()


def any_is_set(flags: Iterable[Any]) -> bool:
    """With one wait for each device."""
    by_device: dict[Any, list[Any]] = {}
    for flag in flags:
        by_device.setdefault(flag.device, []).append(flag)
    return any(sys.modules["torch"].stack(same).any() for same in by_device.values())


class _HandTrained:
    """Stands in for an optimizer where a script has none, and updates its models by itself."""

    def __init__(self) -> None:
        self._modules = weakref.WeakValueDictionary({id(module): module for module in live_modules()})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        parameters = (parameter for module in list(self._modules.values()) for parameter in module._parameters.values())
        return [{"params": [p for p in parameters if p is not None and p.requires_grad and not p.is_inference()]}]


class Weights:
    def __init__(self, link: Link) -> None:
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._newcomers: set[int] = set()
        self._hand_trained: _HandTrained | None = None
        self._nan_from_the_start: dict[int, Any] = {}
        self.has_newcomers = True
        link.on_import("torch.optim.optimizer", lambda module: link.wrap(module.Optimizer, "__init__", after=self._add))

    def _add(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer
        self._newcomers.add(id(optimizer))
        self.has_newcomers = True

    def _parameters(self) -> Iterator[Any]:
        for optimizer in list(self._optimizers.values()):
            yield from parameters_of(optimizer)

    @property
    def are_hand_trained(self) -> bool:
        return self._hand_trained is not None

    def note_newcomers(self) -> None:
        """Remember, without waiting, what holds NaN as an optimizer begins to train.

        Placeholders and unused memory may, and so may a model that it leaves behind, such as a sweep's diverged trial.
        """
        self._hand_trained = None if self._newcomers else _HandTrained()
        if self._hand_trained:
            self._add(self._hand_trained)
        newcomers = [optimizer for key, optimizer in list(self._optimizers.items()) if key in self._newcomers]
        known = self._nan_from_the_start
        taken_over = {id(parameter) for optimizer in newcomers for parameter in parameters_of(optimizer)} & known.keys()
        self._nan_from_the_start = {
            id(parameter): known[id(parameter)] if id(parameter) in taken_over else _holds_nan(parameter)
            for parameter in self._parameters()
        }
        self._newcomers, self.has_newcomers = set(), False

    def version(self) -> int:
        """Moves when an optimizer updates a parameter, unless it is a fused one."""
        return sum(parameter._version for parameter in self._parameters())

    def poisoned(self) -> list[str]:
        """The names of the parameters that training has turned to NaN."""
        known = self._nan_from_the_start
        flagged = [(p, flag) for p in self._parameters() if id(p) in known and (flag := _holds_nan(p)) is not False]
        if not any_is_set(flag for _, flag in flagged):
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


def has_nan_statistics() -> bool:
    """Whether a batch norm's running mean holds NaN, which spoils evaluation and leaves training alone."""
    means = (value for module in live_modules() for name, value in module._buffers.items() if name == "running_mean")
    return any(bool(_holds_nan(mean)) for mean in means)
