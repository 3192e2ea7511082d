"""The models that the script has wrapped in DDP or FSDP2."""

import functools
import re
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

from .shield import Shield
from .torch_api import private
from .windows import Windows

_MOST_COUNTED, _MOST_TENSORS, _MOST_NAMES = 4, 5000, 100


@dataclass(eq=False)
class Model:
    """One model that DDP or FSDP2 has wrapped. This record keeps none of the script's objects alive."""

    wrapper: weakref.ref[Any]  # DDP, or the state of FSDP2's root
    module: weakref.ref[Any]
    members: list[int] | None  # data-parallel ranks: empty for the whole job, None if there is no one group
    windows: Windows  # they count this model's updates, since one rank may train something else on the side
    is_ddp: bool = False
    uses_reducer: bool = False
    parameters: set[int] = field(default_factory=set)  # the ids of the parameters that DDP averages
    number: int | None = None  # models count from 0, in the order of their first forward pass
    is_called: bool = False  # it has run a forward pass since its last update
    is_averaged: bool = False  # its latest forward pass was not under `no_sync`
    was_averaged: bool = True  # its latest update followed a forward pass outside `no_sync`
    updated_after: int = 0  # the count of backward passes at its latest update
    bypassed: int = 0  # updates whose forward pass went past the wrapper
    unsynced: int = 0  # updates whose forward pass was under `no_sync`

    def is_held_by(self, optimizer: Any) -> bool:
        """Whether the optimizer trains this model. Only its groups' ends are checked, so the cost stays constant."""
        for group in optimizer.param_groups[:4]:
            if not self.parameters.isdisjoint(map(id, group["params"][:1] + group["params"][-1:])):
                return True
        return False


def members_of(group: Any) -> list[int]:
    distributed = sys.modules["torch.distributed"]
    ranks = sorted(distributed.get_process_group_ranks(group))
    return [] if len(ranks) == distributed.get_world_size() else ranks


def names_without_gradient(ddp: Any, error_text: str) -> list[str]:
    """Name the parameters that DDP's error lists by their position among those that it averages."""
    listed = re.search(r"Parameter indices which did not receive grad for rank \d+:([\d ]+)", error_text)
    if not listed:
        return []
    parameters = ddp.module.named_parameters()
    names = [name for name, value in parameters if value.requires_grad and name not in ddp.parameters_to_ignore]
    return [names[index] for index in map(int, listed[1].split()) if index < len(names)][:_MOST_NAMES]


class Models:
    """The script's wrapped models, held weakly. Hooks write it on the script's threads; the probe's thread reads."""

    def __init__(self, shield: Shield, windows: Windows) -> None:
        self._shield, self._windows = shield, windows
        self.by_wrapper: dict[int, Model] = {}  # by the id of a living wrapper
        self.counted: list[Model] = []  # the first few DDP models, whose own updates are counted
        self.wrapping: dict[str, str] = {}  # the tensors of a model that DDP has begun to wrap

    def modules(self) -> list[Any]:
        return [
            module for model in (*self.by_wrapper.values(), *self.counted) if (module := model.module()) is not None
        ]

    def wrapping_begins(self, _: Any, /, module: Any = None, *__: Any, **___: Any) -> None:
        """Note the model's tensors now: a failure unwinds the stack, and the model may be gone when we are asked."""
        self.wrapping = {}
        if not hasattr(module, "named_modules"):
            return
        ignored, found = private.ignored_by_ddp(module), {}
        for prefix, part in module.named_modules():
            parameters = private.own_parameters(part)
            for name, tensor in (*parameters.items(), *private.own_buffers(part).items()):
                path = f"{prefix}.{name}".lstrip(".")
                if tensor is not None and path not in ignored and "Uninitialized" not in type(tensor).__name__:
                    found[path] = f"{list(tensor.shape)} {tensor.dtype}".replace("torch.", "")
                    if name in parameters and not tensor.requires_grad:
                        found[path] += " frozen"
        if len(found) <= _MOST_TENSORS:
            self.wrapping = found

    def wrapped(self, _: None, ddp: Any, /, *__: Any, **___: Any) -> None:
        self.wrapping = {}
        self.add_ddp(ddp)

    def add_ddp(self, ddp: Any) -> Model:
        model = self._new(ddp, ddp.module, members_of(ddp.process_group))
        model.is_ddp, model.uses_reducer = True, private.uses_reducer(ddp)
        model.parameters = {id(parameter) for parameter in ddp.module.parameters() if parameter.requires_grad}
        self.counted = [other for other in self.counted if other.module() not in (None, ddp.module)]
        if model.parameters and len(self.counted) < _MOST_COUNTED:
            self.counted.append(model)
        self._windows.on_model(model)
        return model

    def add_sharded(self, root_state: Any) -> Model:
        module = private.fsdp_module(root_state)
        meshes = {parameter.device_mesh for parameter in module.parameters() if hasattr(parameter, "device_mesh")}
        # In a mesh of several dimensions, some ranks are meant to share batches.
        members = [members_of(mesh.get_group()) for mesh in meshes if mesh.ndim == len(meshes) == 1]
        model = self._new(root_state, module, members[0] if members else None)
        self._windows.on_model(model)
        return model

    def _new(self, wrapper: Any, module: Any, members: list[int] | None) -> Model:
        reference = weakref.ref(wrapper, functools.partial(self.by_wrapper.pop, id(wrapper)))
        self.by_wrapper[id(wrapper)] = Model(reference, weakref.ref(module), members, Windows(self._shield))
        return self.by_wrapper[id(wrapper)]
