"""A rank's part in `--check scaling`: records or replays its samples, and writes down what the optimizer receives.

Every update begins from the first run's weights, in float32, without dropout, and with batch norm on its statistics.
"""

import functools
import math
import pickle
import random
import sys
from pathlib import Path
from typing import Any

from ...probe import stacks
from ...probe.optimizers import parameters_of
from ...probe.patching import Hook
from ...probe.shield import Callback, transparent
from ...probe.tensors import measures
from ...probe.torch_api import private, targets
from ...probe.windows import ALWAYS, Window
from ...protocol import rehearsal
from ..arguments import changing
from ..in_rank import RehearsedRank, batches_in
from .dealing import deal
from .records import ROLES, UPDATES, GatherCall, Steps

_ELEMENTS = 1 << 22  # about this many elements of a gradient are compared
_MOST_DRAWS = 1024


def _seed(number: int) -> None:
    random.seed(number)
    sys.modules["torch"].manual_seed(number)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(number)


def _state_of_generators() -> object:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    on_gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else []
    return random.getstate(), torch.get_rng_state().tolist(), on_gpu, repr(numpy.get_state()) if numpy else ""


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Samples:
    """Records or replays the training loader's batches, numbered from 0. The thread that draws them enters it."""

    def __init__(self, own: RehearsedRank, steps: Steps) -> None:
        self._own, self._steps, self._folder = own, steps, Path(own.plan.shared_folder)
        self._fetcher: Any = None
        self._dataset: Any = None
        self._dealt: list[list[Any]] = []  # this rank's samples for each draw of the update that is being replayed
        self.drawn = self.rows = 0
        self.generators: object = None  # the generators' state as the latest batch left it

    @transparent
    def fetch(self, original: Callback, fetcher: Any, indices: Any, /) -> Any:
        probe = self._own.probe
        is_for_training = sys.modules["torch"].is_grad_enabled() and probe.connection.channel
        if not is_for_training or probe.windows.updates >= UPDATES or not self._is_the_loader(fetcher):
            return original(fetcher, indices)
        collate = fetcher.collate_fn
        fetcher.collate_fn = functools.partial(self._collate, collate)
        try:
            _seed(1 + self.drawn * 1024 + probe.connection.rank)
            return original(fetcher, indices)
        finally:
            fetcher.collate_fn = collate

    def _is_the_loader(self, fetcher: Any) -> bool:
        """Whether this is the training loader. Before the first step each new one may be: the last was only a look."""
        if fetcher is not self._fetcher and not self._own.probe.step.backwards:
            self.drawn, self._dataset = 0, fetcher.dataset
            self._steps.obstacle = ""
        elif fetcher.dataset is not self._dataset and type(fetcher.dataset) is not type(self._dataset):
            return False
        elif fetcher.dataset is not self._dataset:
            self._steps.obstacle = "its first updates draw from several loaders; train on one for the check"
        self._fetcher = fetcher
        if not fetcher.auto_collation:
            self._steps.obstacle = "its data set makes the batches itself; give the DataLoader a batch_size instead"
        return not self._steps.obstacle

    def _path(self, number: int, rank: int) -> Path:
        return self._folder / f"samples-{number}-{rank}.pickle"

    def _collate(self, collate: Callback, samples: list[Any]) -> Any:
        number, rank = self.drawn, self._own.probe.connection.rank
        self.drawn, self.rows = self.drawn + 1, len(samples)
        if number == 0:
            self._steps.batch = self.rows
        if recorded := rehearsal.read(str(self._folder), "steps", Steps):
            samples = self._replay(recorded, number, rank) or samples
        else:
            self._record(samples, number, rank)
        _seed(number)  # so that what a step draws once for a whole batch is the same on all ranks and in all runs
        self.generators = _state_of_generators()
        batch = collate(samples)
        if _state_of_generators() != self.generators:
            self._steps.noise = "collate_fn"
        _seed(number)
        return batch

    def _record(self, samples: list[Any], number: int, rank: int) -> None:
        try:
            if number < _MOST_DRAWS:
                with open(self._path(number, rank), "wb") as file:
                    sys.modules["torch"].save(samples, file, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, AttributeError):
            self._steps.obstacle = "its samples cannot be pickled; have the data set return tensors and plain values"

    def _replay(self, recorded: Steps, number: int, rank: int) -> list[Any] | None:
        per_update = recorded.draws_per_update
        update, at = divmod(number, per_update)
        if update >= UPDATES:  # the loader is only reading ahead
            return None
        if at == 0:
            load = functools.partial(sys.modules["torch"].load, weights_only=False)
            draws = [[load(self._path(draw, other)) for other in (0, 1)] for draw in range(number, number + per_update)]
            self._dealt = deal(ROLES[self._own.plan.role][1][update], draws, rank)
        return self._dealt[at]


class Experiment:
    """Pins one rank's weights and noise, and writes down its gradients. The script's threads enter it by hooks."""

    def __init__(self, own: RehearsedRank) -> None:
        self._own, self._probe, self._steps = own, own.probe, Steps()
        self.samples = Samples(own, self._steps)
        self._weights: list[tuple[Any, Any]] = []  # each parameter with its first value
        self._gradients: list[Any] = []
        self._first_rates: dict[int, list[Any]] = {}  # an optimizer's id -> its learning rates when it was made
        self._is_in_forward = self._is_seeded = False
        own.on_step_begins.append(self._step_begins)
        own.on_module_call.append(self._module_called)
        window = Window(ALWAYS, on_optimizer=self._optimizer_made, on_backward=self._backward_begins)
        own.probe.windows.add(window)

    def module_made(self, /, *_: Any, **__: Any) -> None:
        """Seed at the first module, so that what the script builds at random and never trains is alike in all runs."""
        if self._probe.connection.channel and not self._is_seeded:
            self._is_seeded = True
            _seed(0)

    def _optimizer_made(self, optimizer: Any) -> None:
        optimizer.register_step_pre_hook(self._stepping)
        self._first_rates[id(optimizer)] = [group.get("lr") for group in optimizer.param_groups]

    def _stepping(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lightning computes the gradient inside the step, in its closure. `args` begins with the optimizer."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._probe.shield.safely(self._receiving, optimizer)
            return None

        @transparent
        def followed() -> Any:
            loss = closure()
            self._probe.shield.safely(self._receiving, optimizer)
            return loss

        return ((args[0], followed, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": followed})

    def _step_begins(self) -> None:
        torch, self._is_in_forward = sys.modules["torch"], True
        if not self._weights:
            self._own.max_steps.stop_at(UPDATES)
            self._take_first_weights()
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        for parameter, value in self._weights:
            private.local_shard(parameter.data).copy_(value)

    def _take_first_weights(self) -> None:
        torch, parameters, steps = sys.modules["torch"], self._probe.optimizers.parameters(), self._steps
        values = [private.local_shard(parameter.data).clone() for parameter in parameters]
        steps.layout = measures.digest([parameter.shape for parameter in parameters])
        steps.world = self._probe.groups.world or 1
        path = Path(self._own.plan.shared_folder, f"weights-{steps.layout}")
        is_whole = not any(hasattr(parameter, "full_tensor") for parameter in parameters)
        if is_whole and self._own.plan.role == "record" and self._probe.connection.rank == 0:
            torch.save(values, path)
        elif is_whole and self._own.plan.role != "record" and path.exists():
            values = torch.load(path, map_location="cpu")
        self._weights = list(zip(parameters, values, strict=True))
        wholes = values if is_whole else [_whole(parameter.data) for parameter in parameters]
        sums = measures.bucket_sums([tensor.cpu() for tensor in wholes if tensor.numel()])
        steps.weights = list(map(float, sums))

    def _module_called(self, module: Any, inputs: Any) -> None:
        nn, name = sys.modules["torch"].nn, type(module).__name__
        if not module.training:
            return
        if isinstance(module, private.batch_norm_class()):
            if not isinstance(module, nn.SyncBatchNorm) and inputs and self._is_in_forward:
                self._steps.norm_samples = min(self._steps.norm_samples or len(inputs[0]), len(inputs[0]))
            module.training = module.running_mean is None
        elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            module.dropout = 0.0
        elif ("Drop" in name or "StochasticDepth" in name) and next(module.children(), None) is None:
            module.training = False

    def gathering(self, *args: Any, **kwargs: Any) -> None:
        tensor = args[1] if len(args) > 1 else kwargs.get("tensor", kwargs.get("input_tensor"))
        if tensor is None or not tensor.is_floating_point() or tensor.numel() == 1:
            return
        files = [frame.f_code.co_filename for frame, _ in stacks.walk(sys._getframe())]
        if self._is_in_forward and not any("/fsdp/" in file for file in files):
            has_gradient = any(file.endswith("torch/autograd/function.py") for file in files)
            gather = GatherCall(stacks.own_line(), has_gradient, not tensor.requires_grad)
            if gather not in self._steps.gathers:
                self._steps.gathers.append(gather)

    def _backward_begins(self, outputs: Any) -> None:
        self._is_in_forward, self._steps.backward, rows = False, stacks.own_line(), self.samples.rows
        if rows > 1 and any(divisor % rows == 0 for divisor in private.last_divisors(outputs[0])):
            self._steps.divides_by_batch = True
        if not self._steps.noise and self.samples.generators not in (None, _state_of_generators()):
            self._steps.noise = "step"
        recent = self._probe.loaders.recent
        if recent and not self._probe.step.backwards:
            self._steps.epoch = batches_in(recent[-1].epoch.iterator()) or 0

    def _base_rates(self, optimizer: Any) -> list[float]:
        pairs = zip(optimizer.param_groups, self._first_rates.get(id(optimizer), []), strict=False)
        return [float(group.get("initial_lr", first)) for group, first in pairs if first is not None]

    def _receiving(self, optimizer: Any) -> None:
        """Write down the gradients that an optimizer receives. Each optimizer of an update comes here as it steps."""
        torch, steps, passes = sys.modules["torch"], self._steps, self._probe.step.backwards
        if not passes or not self._weights or (len(steps.passes) == UPDATES and steps.passes[-1] != passes):
            return
        if steps.passes[-1:] != [passes]:
            steps.passes.append(passes)
            steps.draws.append(self.samples.drawn)
            steps.rates.append([float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None])
            steps.base_rates = steps.base_rates or self._base_rates(optimizer)
            self._gradients = []
        elif "ZeroRedundancyOptimizer" in steps.optimizer:  # its inner optimizer holds a part of the same gradients
            return
        steps.optimizer = type(optimizer).__name__
        gap = sum(parameter.numel() for parameter, _ in self._weights) // _ELEMENTS + 1
        for parameter in parameters_of(optimizer):
            gradient = torch.zeros(parameter.shape) if parameter.grad is None else _whole(parameter.grad).to_dense()
            # A copy, since the script may clear this gradient before the update's next optimizer steps.
            self._gradients.append(gradient.detach().flatten()[::gap].to("cpu", torch.float32, copy=True))
        rank, steps.sizes = self._probe.connection.rank, list(map(len, self._gradients))
        torch.cat(self._gradients).numpy().tofile(Path(self._own.folder, f"gradient-{len(steps.passes) - 1}-{rank}"))
        rehearsal.write(self._own.folder, f"steps-{rank}", steps)


def _attention_without_dropout(original: Callback, /, *args: Any, **kwargs: Any) -> Any:
    args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
    return original(*args, **(kwargs | {"dropout_p": 0.0} if "dropout_p" in kwargs else kwargs))


def hooks(own: RehearsedRank) -> list[Hook]:
    experiment, feature, functional = Experiment(own), "--check scaling", "torch.nn.functional:"
    off = changing(enabled=lambda _: False)
    unclipped = changing(max_norm=lambda _: math.inf, clip_value=lambda _: math.inf)
    in_this_process = changing(
        num_workers=lambda _: 0,
        persistent_workers=lambda _: False,
        prefetch_factor=lambda _: None,
        multiprocessing_context=lambda _: None,
        timeout=lambda _: 0,
    )
    dropouts = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
    gathers = ("all_gather", "all_gather_into_tensor", "all_gather_single")
    return [
        Hook(
            "torch.nn.modules.module:Module.__init__", feature, "Seeds the first module", before=experiment.module_made
        ),
        Hook("torch.utils.data.dataloader:DataLoader.__init__", feature, "Without workers", wrap=in_this_process),
        Hook("torch.nn.utils.clip_grad:clip_grad_norm_", feature, "Off, since it hides a factor", wrap=unclipped),
        Hook("torch.nn.utils.clip_grad:clip_grad_value_", feature, "The same", wrap=unclipped),
        Hook("torch.amp.autocast_mode:autocast.__init__", feature, "Off", wrap=off),
        Hook("torch.amp.grad_scaler:GradScaler.__init__", feature, "Off", wrap=off),
        Hook(functional + "scaled_dot_product_attention", feature, "No dropout", around=_attention_without_dropout),
        *(Hook(functional + name, feature, "Off", wrap=changing(training=lambda _: False)) for name in dropouts),
        *(Hook(target, feature, "Records or replays", around=experiment.samples.fetch) for target in targets.FETCHES),
        *(
            Hook(targets.C10D + name, feature, "Its line", before=experiment.gathering, is_optional=True)
            for name in gathers
        ),
    ]
