"""`--on-nan skip`: drops an update whose gradients are non-finite, on all ranks together.

DDP has averaged the gradients, so every rank sees the same fault without a vote. Sharded gradients need one.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ..api import any_rank
from ..probe.optimizers import parameters_of
from ..probe.patching import Hook
from ..probe.postmortem.names import modules_in_sight
from ..probe.probe import Probe
from ..probe.torch_api import private
from ..protocol import counters
from ..protocol.probe import CapturedUpdate


class _Buffers:
    """The last good values of the buffers in the models that one optimizer trains."""

    def __init__(self, optimizer: Any, modules: list[Any]) -> None:
        trained = {id(parameter) for parameter in parameters_of(optimizer)}
        base = sys.modules["torch"].nn.Module
        models = [module for module in modules if any(id(p) in trained for p in base.parameters(module))]
        self._owners = weakref.WeakSet(
            part for model in models for part in base.modules(model) if private.own_buffers(part)
        )
        self._models = [weakref.ref(model) for model in models]
        self.keep()
        self._predates_training = True

    @property
    def are_alive(self) -> bool:
        return all(model() is not None for model in self._models)

    def _current(self) -> dict[tuple[int, str], Any]:
        pairs = (
            ((id(owner), name), value) for owner in self._owners for name, value in private.own_buffers(owner).items()
        )
        return {key: value.data for key, value in pairs if value is not None and not value.is_meta}

    def keep(self) -> None:
        lazy = sys.modules["torch"].nn.parameter.is_lazy
        self._kept = {key: value.clone() for key, value in self._current().items() if not lazy(value)}
        self._predates_training = False

    def restore(self, *, only_damaged: bool = False) -> None:
        for key, value in self._current().items():
            # A checkpoint may have been loaded since the first copy was made, so that one only mends damage.
            wanted = not ((only_damaged or self._predates_training) and value.isfinite().all())
            if wanted and key in self._kept and self._kept[key].shape == value.shape:
                value.copy_(self._kept[key])


class UpdateSkipper:
    """Drops updates with non-finite gradients, and restores buffers. It runs on the thread that steps the optimizer."""

    def __init__(self, probe: Probe, count_step: Callable[[object, bool], None]) -> None:
        """`count_step` hears, for each optimizer, whether its update was dropped."""
        self._connection, self._shield, self._gate = probe.connection, probe.shield, probe.gate
        self._models, self._count_step = probe.models, count_step
        self._buffers: weakref.WeakKeyDictionary[Any, _Buffers] = weakref.WeakKeyDictionary()
        self._hooked = False
        self._stepped = 0  # the id of the last optimizer to step
        self._latest: tuple[set[int], _Buffers] | None = None  # reused if a script makes an optimizer in every step

    def hooks(self) -> list[Hook]:
        drops = "Adds a global step hook that drops an update with a bad gradient"
        mends = "Mends buffers after a step that the scaler dropped"
        return [
            Hook("torch.optim.optimizer:Optimizer.__init__", "--on-nan skip", drops, after=self.optimizer_made),
            Hook("torch.amp.grad_scaler:GradScaler.step", "--on-nan skip", mends, after=self.scaler_stepped),
        ]

    def scaler_stepped(self, scaler: Any, optimizer: Any = None, *_: Any, **__: Any) -> None:
        """A scaler drops a step without calling the optimizer, and leaves the buffers as they are."""
        is_dropped = self._stepped != id(optimizer) and optimizer is not None and not self._gate.is_capturing
        if is_dropped and (buffers := self._buffers.get(optimizer)):
            buffers.restore(only_damaged=True)
        self._stepped = 0

    def optimizer_made(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        if not self._hooked:
            self._hooked = True
            hooks, eagerly = sys.modules["torch.optim.optimizer"], sys.modules["torch"].compiler.disable
            hooks.register_optimizer_step_pre_hook(eagerly(self._before_step))
        trained = {id(parameter) for parameter in parameters_of(optimizer)}
        if not (self._latest and self._latest[0] == trained and self._latest[1].are_alive):
            self._latest = trained, _Buffers(optimizer, modules_in_sight(self._models.modules()))
        self._buffers[optimizer] = self._latest[1]

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._stepped = id(optimizer)
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._shield.safely(self._drop_if_non_finite, optimizer)
            return None

        def checked_closure() -> Any:  # Lightning runs the backward pass in here
            loss = closure()
            self._shield.safely(self._drop_if_non_finite, optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": checked_closure}
        return (args[0], checked_closure, *args[2:]), kwargs

    def _drop_if_non_finite(self, optimizer: Any) -> None:
        if self._gate.is_capturing:  # reading a flag on the host would break the capture
            self._connection.send(CapturedUpdate())
            return
        parameters = parameters_of(optimizer)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        flags = (~_values(gradient).isfinite().all() for gradient in gradients)
        non_finite = _on_any_shard(_any_is_set(flags), parameters)
        if not (gradients or non_finite):
            return
        buffers = self._buffers.get(optimizer)
        if non_finite:
            for parameter in parameters:
                parameter.grad = None  # optimizers pass over these: no momentum, no weight decay
            self._connection.page.values[counters.DROPPED] += 1
        if buffers and non_finite:
            buffers.restore()
        elif buffers:
            buffers.keep()
        self._count_step(("skip", id(parameters[0])), non_finite)


def _any_is_set(flags: Iterable[Any]) -> bool:
    """Whether any flag is true. This waits once for each device."""
    by_device: dict[Any, list[Any]] = {}
    for flag in flags:
        by_device.setdefault(flag.device, []).append(flag)
    return any(sys.modules["torch"].stack(same).any() for same in by_device.values())


def _values(gradient: Any) -> Any:
    local = private.local_shard(gradient)
    return private.sparse_values(local) if local.is_sparse else local


def _on_any_shard(flag: bool, parameters: list[Any]) -> bool:
    torch = sys.modules["torch"]
    if any(map(private.is_flattened_by_fsdp, parameters)):
        return any_rank(flag)
    for mesh in dict.fromkeys(parameter.device_mesh for parameter in parameters if hasattr(parameter, "device_mesh")):
        vote = torch.tensor([int(flag)], device=mesh.device_type)
        for dimension in range(mesh.ndim):
            torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MAX, mesh.get_group(dimension))
        flag = bool(vote.item())
    return flag
