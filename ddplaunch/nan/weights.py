"""The parameters that the script trains, and whether they are finite. Looking at them waits for the GPU."""

import math
import sys
import weakref
from dataclasses import dataclass
from typing import Any

from ..probe.optimizers import groups_of, parameters_of
from ..probe.patching import Hook
from ..probe.postmortem.names import modules_in_sight, names_by_id
from ..probe.probe import Probe
from ..probe.tensors import measures
from ..probe.tensors.gate import float_tensor
from ..probe.tensors.nested import bytes_of, saved_tensors_in
from ..probe.torch_api import private, targets
from ..probe.torch_api.autograd import is_leaf, nodes_before
from ..probe.windows import Window

_MOST_SURVEYS = 4  # a script may make an optimizer in every step
_MOST_NODES = 20_000


@dataclass
class Scan:
    non_finite: list[str]  # the names of the parameters that training has turned to NaN or infinity
    sums: dict[int, float]  # the sum of each other parameter, by id
    gradient: float  # the sum of their accumulated gradients
    has_sound_optimizer: bool
    last_parameter_is_finite: bool  # in the optimizer's order, which is most often the model's

    def differs_from(self, earlier: "Scan") -> bool:
        return any(total != earlier.sums.get(key) and math.isfinite(total) for key, total in self.sums.items())

    def accumulates_on(self, earlier: "Scan") -> bool:
        return math.isfinite(self.gradient) and self.gradient not in (0, earlier.gradient)


@dataclass
class _Outline:
    """What the trained parameters are recognised by in a save."""

    shapes: set[Any]
    storages: set[int | None]
    elements: int  # the number of elements on this rank
    size: int  # in bytes


class Weights:
    """The trained parameters. Only the training thread may measure them; any thread may ask what a save holds."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._gate, self._optimizers = probe, probe.gate, probe.optimizers
        # Parameters trained without an optimizer, or that one holds only during its step, as under ZeRO-3.
        self._unheld: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._nan_from_the_start: dict[int, tuple[weakref.ref[Any], Any]] = {}  # id -> (parameter, flag on its device)
        self._abandoned: set[int] = set()
        self._names: dict[int, str] = {}
        self._known_outline = _Outline(set(), set(), 0, 0)
        self._outlined_at: object = None
        self._has_trained = self._is_reloaded = False
        self._first_model: set[int] = set()  # the ids of the first model's parameters
        self.latest_model_began = 0  # backward passes before the latest model began
        self.has_new_optimizer = self.is_first_model_non_finite = False
        self._surveys_left = _MOST_SURVEYS
        self.has_newcomers = True

    def hooks(self) -> list[Hook]:
        feature, loader = "NaN watch", "torch.nn.modules.module:Module.load_state_dict"
        drawn = "Weights drawn anew for a sweep's next trial"
        drops = "Drops our weak references, which torch would refuse"
        return [
            Hook(loader, feature, "Weights loaded for a sweep's next trial", self.state_loaded),
            *(Hook(name, feature, drawn, self.initialised) for name in targets.INITIALISERS),
            Hook("torch.utils:swap_tensors", feature, drops, self.swapping),
        ]

    # ---- Which parameters there are

    def optimizer_made(self, optimizer: Any) -> None:
        if self._has_trained:
            first = [group["params"][0] for group in groups_of(optimizer) if group["params"]]
            if self._is_reloaded:
                self._first_model -= set(map(id, parameters_of(optimizer)))
            if not any(map(self._is_of_first_model, first)):
                self.latest_model_began = self._probe.losses.passes
            self.has_new_optimizer, self._is_reloaded = True, False
        self.has_newcomers = self._surveys_left > 0

    def state_loaded(self, /, *_: Any, **__: Any) -> None:
        """Weights that are loaded again, and get a new optimizer, are a sweep's next trial."""
        self._is_reloaded = self._has_trained

    def initialised(self, tensor: Any = None, *_: Any, **__: Any) -> None:
        """Weights that `reset_parameters` draws anew, and that get a new optimizer, are a sweep's next trial."""
        if self._has_trained and self._is_of_first_model(tensor):
            self._is_reloaded = True

    def swapping(self, t1: Any, t2: Any) -> None:
        """torch refuses to swap a tensor that has a weak reference."""
        for tensor in (t1, t2):
            self._nan_from_the_start.pop(id(tensor), None)
            self._unheld.pop(id(tensor), None)

    def _trained(self) -> list[Any]:
        return self._optimizers.parameters() or list(self._unheld.values())

    def _note_stepped(self, optimizer: Any) -> None:
        self._unheld.update({id(param): param for param in parameters_of(optimizer)})

    def note_leaves(self, outputs: Any) -> None:
        """A script without an optimizer updates by itself the parameters that its loss depends on."""
        root = getattr(outputs[0], "grad_fn", None) if outputs and not self._optimizers.made else None
        if not root:
            return
        leaves = (node.variable for node in nodes_before(root, _MOST_NODES) if is_leaf(node))
        self._unheld.update({id(leaf): leaf for leaf in leaves if type(leaf) is sys.modules["torch"].nn.Parameter})

    def note_newcomers(self) -> None:
        """Remember, without waiting, which parameters hold NaN before they are first trained: placeholders may."""
        is_first_model, windows = not self._has_trained, self._probe.windows
        self._surveys_left -= 1
        self.has_newcomers, self._has_trained = False, True
        if self._optimizers.made and not self._optimizers.parameters():
            windows.add(Window([range(windows.updates, windows.updates + 2)], on_step=self._note_stepped))
        new = [param for param in self._trained() if not self._is_surveyed(param)]
        for parameter, flag in zip(new, self._gate.start_each(measures.is_not_finite, new), strict=True):
            if is_first_model:
                self._first_model.add(id(parameter))
            else:
                self._first_model.discard(id(parameter))  # the id belonged to a parameter that has been freed
            self._nan_from_the_start[id(parameter)] = weakref.ref(parameter), flag

    def _is_surveyed(self, parameter: Any) -> bool:
        reference, _ = self._nan_from_the_start.get(id(parameter), (None, None))
        return reference is not None and reference() is parameter

    def _is_of_first_model(self, parameter: Any) -> bool:
        return id(parameter) in self._first_model and self._is_surveyed(parameter)

    def _were_nan_at_start(self, parameters: list[Any]) -> list[bool]:
        flags = [self._nan_from_the_start[id(param)][1] if self._is_surveyed(param) else None for param in parameters]
        return list(map(bool, self._gate.wait_for(flags)))

    # ---- Whether they are finite

    def _non_finite_among(self, parameters: list[Any]) -> list[Any]:
        """A placeholder may hold NaN from the start. A model that holds nothing else loaded non-finite weights."""
        answers = self._gate.are_finite(parameters)
        non_finite = [param for param, is_finite in zip(parameters, answers, strict=True) if is_finite is False]
        if not (non_finite and any(answers)):
            return non_finite
        return [
            param for param, was_nan in zip(non_finite, self._were_nan_at_start(non_finite), strict=True) if not was_nan
        ]

    def non_finite_names(self) -> list[str]:
        return self._named(
            [param for param in self._non_finite_among(self._trained()) if id(param) not in self._abandoned]
        )

    def are_alive(self) -> bool:
        """The parameters may have been freed with the function that trained them."""
        return bool(self._trained())

    def are_mostly_lost(self) -> bool:
        """Whether half of the tensors have no finite value. An idle optimizer's do not count."""
        trained = self._trained()
        active = [tensor for tensor in trained if tensor.is_leaf and tensor.grad is not None] or trained
        flags = [flag for flag in self._gate.measure_each(measures.has_a_finite_value, active) if flag is not None]
        return 2 * flags.count(0) >= len(flags)

    def may_be_non_finite_from_an_update(self) -> bool:
        """False if gradients and optimizer states show that the script itself has put infinity there, as for a mask."""
        non_finite, optimizers = self._non_finite_among(self._trained()), self._optimizers.living()
        states = [
            getattr(optimizer, "state", {}).get(parameter) for optimizer in optimizers for parameter in non_finite
        ]
        witnesses = [tensor for tensor in saved_tensors_in(states) if tensor.ndim]
        witnesses += [parameter.grad for parameter in non_finite if parameter.is_leaf and parameter.grad is not None]
        sums = list(filter(None, self._gate.measure_each(measures.total, witnesses)))  # a zero sum tells nothing
        return not sums or not all(map(math.isfinite, sums))

    def has_sound_optimizer(self) -> bool:
        return len(self._optimizers.living()) > 1 and self.scan_for_nan().has_sound_optimizer

    def began_non_finite(self) -> bool:
        return all(self._were_nan_at_start([param for param in self._trained() if float_tensor(param) is not None]))

    def scan_for_nan(self, *, abandoning: bool = False) -> Scan:
        """With `abandoning`, what holds NaN now belongs to a model that the script has left behind."""
        trained = self._trained()
        non_finite = {id(parameter): parameter for parameter in self._non_finite_among(trained)}
        self._abandoned = set(non_finite) if abandoning else self._abandoned & non_finite.keys()
        others = [param for param in trained if id(param) not in non_finite]
        totals = self._gate.measure_each(measures.total, others)
        sums = {id(param): total for param, total in zip(others, totals, strict=True) if total is not None}
        gradients = [param.grad for param in others if param.is_leaf and param.grad is not None]
        gradient = sum(filter(None, self._gate.measure_each(measures.total, gradients)))
        optimizers = self._optimizers.living()
        held = [set(map(id, parameters_of(optimizer))) for optimizer in optimizers]
        is_one_sound = any(own.isdisjoint(non_finite) and not own.isdisjoint(sums) for own in held)
        names = self._named([param for key, param in non_finite.items() if key not in self._abandoned])
        is_in_order = len(optimizers) == 1 and len(groups_of(optimizers[0])) == 1
        return Scan(
            names, sums, gradient, is_one_sound, is_in_order and bool(trained) and id(trained[-1]) not in non_finite
        )

    def version(self) -> int | None:
        """A number that moves with each update. None where it would not: with a fused optimizer, or none."""
        if any(getattr(optimizer, "defaults", {}).get("fused") for optimizer in self._optimizers.living()):
            return None
        parameters = self._optimizers.parameters()
        return sum(map(private.version_of, parameters)) if parameters else None

    def learning_rate(self) -> float:
        return max(self._optimizers.learning_rates(), default=0.0)

    def _models(self) -> list[Any]:
        return modules_in_sight(self._probe.models.modules())

    def _named(self, parameters: list[Any]) -> list[str]:
        wanted = {id(parameter): parameter for parameter in parameters}
        if wanted:
            self.is_first_model_non_finite = any(map(self._is_of_first_model, parameters))
        if wanted.keys() - self._names.keys():
            names = names_by_id(self._models())
            self._names = {key: names.get(key, f"a tensor of shape {list(held.shape)}") for key, held in wanted.items()}
        return [self._names[key] for key in wanted]

    def has_nan_statistics(self) -> bool:
        """Whether a batch norm of a trained model holds NaN, which harms evaluation and leaves training alone."""
        base, trained = sys.modules["torch"].nn.Module, set(map(id, self._trained()))
        models = (model for model in self._models() if not trained.isdisjoint(map(id, base.parameters(model))))
        buffers = {id(buf): (name, buf) for model in models for name, buf in base.named_buffers(model)}.values()
        statistics = [buf for name, buf in buffers if name.endswith(("running_mean", "running_var"))]
        return self._gate.has_non_finite(statistics)

    # ---- Whether they are in what is being saved

    def _outline(self) -> _Outline:
        """Return the trained parameters' shapes and sizes. They are cached, since a script may save in every step."""
        key = self._optimizers.made, len(self._unheld), self._has_trained
        if self._outlined_at != key or not self._known_outline.size:
            is_lazy = sys.modules["torch"].nn.parameter.is_lazy
            if parameters := [parameter for parameter in self._trained() if not is_lazy(parameter)]:
                self._outlined_at = key
                self._known_outline = _Outline(
                    {parameter.shape for parameter in parameters},
                    set(map(_storage_of, parameters)) - {None},
                    sum(private.local_shard(parameter).numel() for parameter in parameters),
                    sum(map(bytes_of, parameters)),
                )
        return self._known_outline

    def size(self) -> int:
        return self._outline().size

    def are_sharded(self) -> bool:
        return any(hasattr(parameter, "device_mesh") for parameter in self._trained())

    def may_be_among(self, tensors: list[Any]) -> bool:
        """Recognise the weights by memory or shape; or by size, where the optimizer holds flat copies."""
        outline = self._outline()
        if all(len(shape) < 2 for shape in outline.shapes):
            return 0 < outline.elements <= 4 * sum(tensor.numel() for tensor in tensors)
        alike = (tensor for tensor in tensors if tensor.shape in outline.shapes)
        return any(tensor.ndim > 1 or _storage_of(tensor) in outline.storages for tensor in alike)

    def are_all_in(self, content: Any) -> bool:
        """Whether `content` holds the shapes of all that one optimizer trains, apart from that optimizer's state."""
        shapes = {tensor.shape for tensor in saved_tensors_in(content, without="param_groups")}
        trained = filter(None, map(parameters_of, self._optimizers.living()))
        return any({param.shape for param in some} <= shapes for some in trained)


def _storage_of(value: Any) -> int | None:
    tensor = float_tensor(value)
    return None if tensor is None else private.storage_id(tensor.untyped_storage())
