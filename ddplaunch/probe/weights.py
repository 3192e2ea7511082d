"""The parameters that the script's optimizers update. Looking at them may wait for the GPU."""

import dataclasses
import gc
import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .cuda import plain_tensor

_MOST_SURVEYS = 4  # a script may make an optimizer in every step
_DEEPEST_SAVE, _WIDEST_SAVE = 6, 10_000


def live_modules() -> list[Any]:
    module_class = sys.modules["torch"].nn.Module
    return [item for item in gc.get_objects() if issubclass(type(item), module_class) and "_modules" in vars(item)]


def _groups_of(optimizer: Any) -> Any:
    return getattr(optimizer, "param_groups", [])


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in _groups_of(optimizer) for parameter in group["params"]]


def _readable(parameter: Any) -> Any:
    """Its values on this rank, if they are floats and can be read safely."""
    torch, tensor = sys.modules["torch"], plain_tensor(parameter)
    if tensor is None or tensor.layout != torch.strided or tensor.is_nested or not tensor.is_floating_point():
        return None
    # FSDP frees the storage of tensors that still have a shape, and may do so under another thread's feet.
    if getattr(parameter, "_fsdp_flattened", False) and threading.current_thread() is not threading.main_thread():
        return None
    if not tensor.numel() or tensor.element_size() < 2 or not tensor.untyped_storage().size():
        return None
    return tensor.detach()


def nan_spreading_summary(value: Any) -> Any:
    """One number, on the tensor's device, that is NaN if any of it is. None where there is nothing to look at."""
    tensor = _readable(value)
    return None if tensor is None else tensor.amax()


def _is_not_finite(parameter: Any) -> Any:
    """A flag on the parameter's device. None where there is nothing to look at."""
    tensor = _readable(parameter)
    if tensor is None:
        return None
    low, high = tensor.amin(), tensor.amax()  # unlike isfinite, these need no copy
    return (low * 0 + high * 0).isnan()


def bytes_of(tensor: Any) -> int:
    local = getattr(tensor, "_local_tensor", tensor)
    return int(local.numel() * local.element_size())


def any_is_set(flags: Iterable[Any]) -> bool:
    """With one wait for each device."""
    by_device: dict[Any, list[Any]] = {}
    for flag in flags:
        by_device.setdefault(flag.device, []).append(flag)
    return any(sys.modules["torch"].stack(same).any() for same in by_device.values())


def _sum(parameter: Any) -> Any:
    """A number that moves with any update."""
    return plain_tensor(parameter).detach().sum(dtype=sys.modules["torch"].float32)


def _to_host(numbers: list[Any]) -> list[float]:
    """With one wait for each device."""
    values: dict[int, float] = {}
    for device in {number.device for number in numbers}:
        same = [number for number in numbers if number.device == device]
        stacked = sys.modules["torch"].stack([number.float() for number in same])
        values.update(zip(map(id, same), stacked.tolist(), strict=True))
    return [values[id(number)] for number in numbers]


def not_finite(tensors: Iterable[Any]) -> list[Any]:
    pairs = [(tensor, flag) for tensor in tensors if (flag := _is_not_finite(tensor)) is not None]
    flags = _to_host([flag for _, flag in pairs])
    return [tensor for (tensor, _), flag in zip(pairs, flags, strict=True) if flag]


def storage_bytes_in(content: Any) -> int:
    """The least that a file of it takes."""
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors_in(content))
    dense = [each for each in local if each.layout == sys.modules["torch"].strided and not each.is_nested]
    return sum({each.untyped_storage()._cdata: each.untyped_storage().nbytes() for each in dense}.values())


def tensors_in(content: Any, depth: int = _DEEPEST_SAVE, *, with_optimizers: bool = True) -> Iterator[Any]:
    torch = sys.modules["torch"]
    if not with_optimizers and isinstance(content, dict) and "param_groups" in content:
        return
    if isinstance(content, torch.Tensor):
        yield content
    elif isinstance(content, torch.nn.Module):
        yield from torch.nn.Module.parameters(content)
    elif depth and isinstance(content, dict | list | tuple):
        for item in itertools.islice(content.values() if isinstance(content, dict) else content, _WIDEST_SAVE):
            yield from tensors_in(item, depth - 1, with_optimizers=with_optimizers)
    elif depth and dataclasses.is_dataclass(content):
        yield from tensors_in(getattr(content, "__dict__", None), depth - 1, with_optimizers=with_optimizers)


@dataclasses.dataclass
class Look:
    poisoned: list[str]  # the names of the parameters that training has turned to NaN or infinity
    sums: dict[int, float]  # of the others, by id
    gradient: float  # the sum of those that have accumulated
    spares_an_optimizer: bool
    spares_the_last: bool  # parameter, in the optimizer's order, which is most often the model's

    def differs_from(self, earlier: "Look") -> bool:
        return any(total != earlier.sums.get(key) and math.isfinite(total) for key, total in self.sums.items())

    def accumulates_on(self, earlier: "Look") -> bool:
        return math.isfinite(self.gradient) and self.gradient not in (0, earlier.gradient)


class Weights:
    def __init__(self, passes: Callable[[], int]) -> None:
        self._passes = passes
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._nan_from_the_start: dict[int, tuple[weakref.ref[Any], Any]] = {}  # by id; flags on their devices
        self._abandoned: set[int] = set()
        self._names: dict[int, str] = {}
        self._outline: tuple[int, set[Any], int] | None = None  # of the optimizers made by then: shapes, and bytes
        self._has_trained = self._is_reloaded = False
        self._first_model: set[int] = set()  # its parameters' ids
        self.latest_model_began = 0  # after that many backward passes
        self.has_new_optimizer = self.is_first_model_hit = False
        self._surveys_left = _MOST_SURVEYS
        self.optimizers_made = 0
        self.has_newcomers = True

    def optimizer_made(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        if self._has_trained:
            first = [group["params"][0] for group in _groups_of(optimizer) if group["params"]]
            if self._is_reloaded:
                self._first_model -= set(map(id, parameters_of(optimizer)))
            if not any(map(self._is_of_first_model, first)):
                self.latest_model_began = self._passes()
            self.has_new_optimizer, self._is_reloaded = True, False
        self._optimizers[id(optimizer)] = optimizer
        self.optimizers_made += 1
        self.has_newcomers = self._surveys_left > 0

    def state_loaded(self, *_: Any, **__: Any) -> None:
        """Weights that are loaded again, and get a new optimizer, are a sweep's next trial."""
        self._is_reloaded = self._has_trained

    def initialised(self, tensor: Any = None, *_: Any, **__: Any) -> None:
        """Weights that `reset_parameters` draws anew, and that get a new optimizer, are a sweep's next trial."""
        if self._has_trained and self._is_of_first_model(tensor):
            self._is_reloaded = True

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers)

    def optimizers(self) -> list[Any]:
        return list(self._optimizers.values())

    def learning_rates(self, parameters: set[int]) -> list[float]:
        """Of the first few groups that hold these, by their ids."""
        groups = [group for optimizer in self.optimizers() for group in _groups_of(optimizer)]
        rates = (group.get("lr") for group in groups if group["params"] and id(group["params"][0]) in parameters)
        return list(dict.fromkeys(float(rate) for rate in rates if isinstance(rate, int | float)))[:4]

    def _trained(self) -> list[Any]:
        """A script without an optimizer updates its modules by itself. Finding those walks the heap."""
        parameters = [each for optimizer in list(self._optimizers.values()) for each in parameters_of(optimizer)]
        if not parameters:
            own = (parameter for module in live_modules() for parameter in module._parameters.values())
            parameters = [each for each in own if each is not None and each.requires_grad and not each.is_inference()]
        return list({id(parameter): parameter for parameter in parameters}.values())

    def note_newcomers(self) -> None:
        """Remember, without waiting, which parameters hold NaN before they are first trained: placeholders may."""
        is_first_model = not self._has_trained
        self._surveys_left, self.has_newcomers, self._has_trained = self._surveys_left - 1, False, True
        for parameter in self._trained():
            if self._flag_at_start(parameter) is None:
                if is_first_model:
                    self._first_model.add(id(parameter))
                else:
                    self._first_model.discard(id(parameter))  # the id of one that has been freed
                flag = _is_not_finite(parameter)
                self._nan_from_the_start[id(parameter)] = weakref.ref(parameter), False if flag is None else flag

    def _flag_at_start(self, parameter: Any) -> Any:
        reference, flag = self._nan_from_the_start.get(id(parameter), (None, None))
        return flag if reference and reference() is parameter else None

    def _is_of_first_model(self, parameter: Any) -> bool:
        return id(parameter) in self._first_model and self._flag_at_start(parameter) is not None

    def _poisoned(self, parameters: list[Any]) -> list[Any]:
        """A placeholder may hold NaN from the start. A model that holds nothing else was loaded from a ruined file."""
        hit = not_finite(parameters)
        is_all = len(hit) == sum(_readable(each) is not None for each in parameters)
        return [parameter for parameter in hit if is_all or not self._flag_at_start(parameter)]

    def has_no_finite_value(self) -> bool:
        """Then no part of it can be a sound fit beside diverged ones. An idle optimizer's parameters do not count."""
        trained = self._trained()
        active = [each for each in trained if each.is_leaf and each.grad is not None] or trained
        tensors = [tensor for each in active if (tensor := _readable(each)) is not None]
        return bool(tensors) and not any_is_set(tensor.isfinite().any() for tensor in tensors)

    def began_ruined(self) -> bool:
        return all(self._flag_at_start(each) for each in self._trained() if _readable(each) is not None)

    def poisoned(self) -> list[str]:
        return self._note_poisoned(
            [each for each in self._poisoned(self._trained()) if id(each) not in self._abandoned]
        )

    def swapping(self, t1: Any, t2: Any) -> None:
        """torch refuses to swap a tensor that has a weak reference."""
        for tensor in (t1, t2):
            self._nan_from_the_start.pop(id(tensor), None)

    def version(self) -> int | None:
        """Moves with each update. None where it would not: with a fused optimizer, or none."""
        optimizers = list(self._optimizers.values())
        if not optimizers or any(getattr(optimizer, "defaults", {}).get("fused") for optimizer in optimizers):
            return None
        return sum(parameter._version for optimizer in optimizers for parameter in parameters_of(optimizer))

    def learning_rate(self) -> float:
        groups = (group for optimizer in list(self._optimizers.values()) for group in _groups_of(optimizer))
        return max((rate for group in groups if isinstance(rate := group.get("lr"), float)), default=0.0)

    def look(self, *, abandoning: bool = False) -> Look:
        """With `abandoning`, what holds NaN now belongs to a model that the script has left behind."""
        trained = self._trained()
        hit = {id(parameter): parameter for parameter in self._poisoned(trained)}
        self._abandoned = set(hit) if abandoning else self._abandoned & hit.keys()
        others = [each for each in trained if id(each) not in hit and _readable(each) is not None]
        sums = dict(zip(map(id, others), _to_host(list(map(_sum, others))), strict=True))
        gradients = [each.grad for each in others if each.is_leaf and each.grad is not None]
        gradient = sum(_to_host([_sum(each) for each in gradients if _readable(each) is not None]))
        optimizers = list(self._optimizers.values())
        held = [{id(each) for each in parameters_of(optimizer)} for optimizer in optimizers]
        is_one_spared = any(own.isdisjoint(hit) and not own.isdisjoint(sums) for own in held)
        names = self._note_poisoned([each for key, each in hit.items() if key not in self._abandoned])
        is_in_order = len(optimizers) == 1 and len(_groups_of(optimizers[0])) == 1
        return Look(names, sums, gradient, is_one_spared, is_in_order and bool(trained) and id(trained[-1]) not in hit)

    def _shapes_and_size(self) -> tuple[set[Any], int]:
        """Worked out once, since a distributed save or a cache of features may save in every step."""
        if self._outline is None or self._outline[0] != self.optimizers_made or not self._outline[1]:
            parameters = [each for optimizer in self.optimizers() for each in parameters_of(optimizer)]
            parameters = [each for each in parameters if not sys.modules["torch"].nn.parameter.is_lazy(each)]
            self._outline = self.optimizers_made, {each.shape for each in parameters}, sum(map(bytes_of, parameters))
        return self._outline[1:]

    def size(self) -> int:
        return self._shapes_and_size()[1]

    def are_on_gpu(self) -> bool:
        return self.has_optimizer and not any(each.is_cpu for each in self._trained())

    def may_be_among(self, tensors: list[Any]) -> bool:
        """By their shapes, or by their size where the optimizer holds flat copies."""
        shapes, size = self._shapes_and_size()
        has_shape = any(tensor.shape in shapes for tensor in tensors)
        return bool(tensors) and (has_shape or sum(map(bytes_of, tensors)) >= size // 4)

    def are_all_in(self, content: Any) -> bool:
        """Whether it holds the shapes of all that one optimizer trains, apart from that optimizer's state."""
        shapes = {tensor.shape for tensor in tensors_in(content, with_optimizers=False) if not tensor.is_nested}
        trained = (parameters_of(optimizer) for optimizer in self.optimizers())
        return any({each.shape for each in some} <= shapes for some in trained)

    def poisoned_in(self, content: Any, *, may_be_hand_trained: bool) -> list[str]:
        """The poisoned parameters of which `content` holds a copy. A NaN metric or a batch of data is none."""
        if not (self._optimizers or may_be_hand_trained):
            return []
        saved = not_finite(tensor for tensor in tensors_in(content) if not tensor.is_nested)
        shapes = {tensor.shape for tensor in saved}
        hit = self._poisoned(self._trained()) if saved else []
        # The old FSDP trains flat shards, and saves the shapes that they came from.
        is_copied = any(each.shape in shapes or getattr(each, "_fsdp_flattened", False) for each in hit)
        if hit and not is_copied:  # the optimizer may hold flat master weights
            own = (each for module in live_modules() for each in module._parameters.values() if each is not None)
            is_copied = bool(self._poisoned([each for each in own if each.shape in shapes]))
        return self._note_poisoned(hit) if is_copied else []

    def _note_poisoned(self, parameters: list[Any]) -> list[str]:
        """Returns their names."""
        wanted = {id(parameter): parameter for parameter in parameters}
        if wanted:
            self.is_first_model_hit = any(map(self._is_of_first_model, parameters))
        if wanted.keys() - self._names.keys():
            names: dict[int, str] = {}
            for module in live_modules():
                for name, parameter in sys.modules["torch"].nn.Module.named_parameters(module):
                    if id(parameter) in wanted and len(name) > len(names.get(id(parameter), "")):
                        names[id(parameter)] = name
            self._names = {key: names.get(key, f"a tensor of shape {list(each.shape)}") for key, each in wanted.items()}
        return [self._names[key].removeprefix("module.") for key in wanted]


def has_nan_statistics() -> bool:
    """Whether a batch norm's running statistics hold NaN, which spoils evaluation and leaves training alone."""
    buffers = (item for module in live_modules() for item in module._buffers.items())
    return bool(not_finite(value for name, value in buffers if name in ("running_mean", "running_var")))
