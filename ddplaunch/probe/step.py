"""What the hooks do in an ordinary step: count, append an event to the ring, and tell the open windows, if any.

There is one path, whatever the shape of the loop. It uses no optimizer hook and no module hook of torch's, since
torch.compile would trace both. loaders.py has the same for batches, and history.py for collectives.
"""

import itertools
import sys
from collections import deque
from threading import get_ident
from time import time_ns
from typing import Any

from ..protocol import counters, ring
from ..protocol.frames import Frame
from ..protocol.observations import Unused
from ..protocol.probe import UnusedSeen
from . import stacks
from .connection import Connection
from .graphs import CapturedBackward, Graphs
from .losses import Losses
from .models import Model, Models, names_without_gradient
from .optimizers import Optimizers
from .stacks import Site
from .tensors import measures
from .tensors.gate import Gate, is_stream_capturing, readable
from .torch_api import private
from .windows import Windows

_MOST_SITES, _MOST_OUTPUTS = 64, 4

_Pass = tuple[int, int]  # ring.FORWARD or ring.BACKWARD, and the number of the model


class Step:
    """Counts a rank's forward passes, backward passes and updates. Hooks call it on whichever thread trains.

    It has no lock, and each method must stay cheap: all of them run in every step.
    """

    def __init__(
        self,
        connection: Connection,
        windows: Windows,
        gate: Gate,
        models: Models,
        optimizers: Optimizers,
        losses: Losses,
        graphs: Graphs,
    ) -> None:
        self._connection, self._ring, self._values = connection, connection.ring, connection.page.values
        self._windows, self._gate, self._graphs = windows, gate, graphs
        self._models, self._optimizers, self._losses = models, optimizers, losses
        self._reads_losses = connection.settings.on_nan != "ignore"
        self._numbers = itertools.count()
        self._forwards = self._backwards = self._forwards_in_a_row = self._updated_after = 0
        self._last_pass: _Pass = (ring.GAP, 0)
        self._sites: dict[tuple[_Pass, _Pass], int] = {}  # (previous pass, this pass) -> the number of its stack
        self._is_in_backward = self._is_on_gpu = self._sees_steps = False
        self._awaited: Model | None = None  # the DDP model that still lacks gradients for its latest forward pass
        self._has_told_of_unused = self._finishes_late = False
        self.backward_times: deque[int] = deque(maxlen=4096)  # when each backward pass began, by the wall clock
        self.updates_before: deque[int] = deque(maxlen=4096)  # the count of updates at each backward pass
        self.backward_frames: list[Frame] = []  # the user's frames at the latest new site of a backward pass
        self.gpu_sites: set[Site] = set()  # the lines that call backward on a GPU, where a thread of torch's runs it

    @property
    def backwards(self) -> int:
        return self._backwards

    def _new_site(self, this: _Pass) -> int:
        """Send the stack when one kind of pass first follows another. Reading it in every step would be slow."""
        if len(self._sites) == _MOST_SITES:
            return 0
        frames = stacks.own_frames()
        if this[0] == ring.BACKWARD:
            self.backward_frames = frames
        self._sites[self._last_pass, this] = self._connection.number_site(frames)
        return self._sites[self._last_pass, this]

    def forward_begins(self, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        """`wrapper` is DDP, or the state of FSDP2's root."""
        model = self._models.by_wrapper.get(id(wrapper)) or self._models.add_ddp(wrapper)  # deepcopy skips __init__
        if self._gate.is_capturing and is_stream_capturing():
            return
        if self._windows.on_forward:
            self._windows.on_forward(model, (args, kwargs))
        is_recomputed = not model.is_ddp and private.graph_task_id() != -1
        if is_recomputed or not sys.modules["torch"].is_grad_enabled():
            self._values[counters.FORWARDS_WITHOUT_GRAD] += not is_recomputed
            return
        model.is_called, model.is_averaged = True, not model.is_ddp or wrapper.require_backward_grad_sync
        if model.is_ddp and not (model.is_averaged and model.uses_reducer):
            self._ring.append(ring.UNAVERAGED_FORWARD)
            return
        if model.number is None:
            model.number = next(self._numbers)
        this = ring.FORWARD, model.number
        site = self._sites.get((self._last_pass, this)) or self._new_site(this)
        self._last_pass, self._forwards = this, self._forwards + 1
        self._values[counters.FORWARDS], self._values[counters.LAST_WAS_FORWARD] = self._forwards, 1
        self._ring.append(*this, self._forwards + self._backwards, site, model.is_ddp)
        self._awaited = model if model.is_ddp and not self._finishes_late else None
        self._forwards_in_a_row += 1
        if self._forwards_in_a_row == max(self._connection.settings.nan_patience, 20):
            self._windows.on_forwards_only(self._forwards_in_a_row)

    def backward_begins(self, outputs: Any, /, *args: Any, accumulate_grad: bool = False, **_: Any) -> None:
        """Runs before `backward`, and also before `autograd.grad`, which passes no `accumulate_grad`."""
        if not self._connection.channel or private.graph_task_id() != -1:  # a dormant probe, or a nested pass
            return
        self._is_in_backward = False
        if self._gate.is_capturing and is_stream_capturing():
            if accumulate_grad:
                self._graphs.backward_captured(outputs)
            return
        loss = readable(outputs)[0] if len(outputs) == 1 else None
        if loss is None and outputs and private.is_fake(outputs[0]):
            return
        loss = loss if loss is not None and loss.numel() == 1 else None
        self._gate.training_thread, self._forwards_in_a_row = get_ident(), 0
        if not accumulate_grad:
            self._gradient_asked_for(outputs, loss, creates_graph=any(args[2:3]))
            return
        if not self._sees_steps and self._optimizers.has_stepped_unseen():
            self.optimizer_stepped(None)
        if self._windows.on_backward:
            self._windows.on_backward(outputs)
        step, this = self._backwards, (ring.BACKWARD, self._last_pass[1])
        site = self._sites.get((self._last_pass, this)) or self._new_site(this)
        self._is_on_gpu = bool(outputs) and getattr(outputs[0], "is_cuda", False)
        line = stacks.call_site() if self._is_on_gpu else []  # a GPU's loss arrives when the script is elsewhere
        self.gpu_sites.update(line)
        try:
            if loss is not None and self._reads_losses:
                losses = self._losses
                scales = losses.scales_on(loss.device) if losses.scalers else {}
                self._gate.read([loss, *scales.values()], losses.loss_arrived, step, line, [*scales], losses.host_scale)
            elif self._reads_losses:
                self._read_outputs(outputs, step, line)
            if self._windows.on_outputs:
                self._windows.on_outputs(outputs, step, loss)
        finally:
            self._last_pass, self._backwards, self._is_in_backward = this, step + 1, True
            self.backward_times.append(time_ns())
            self.updates_before.append(self._windows.updates)
            self._values[counters.BACKWARDS], self._values[counters.LAST_WAS_FORWARD] = self._backwards, 0
            self._ring.append(*this, self._forwards + self._backwards, site, self._windows.updates)

    def _read_outputs(self, outputs: Any, step: int, line: list[Site]) -> None:
        """Read a summary of the outputs, for a backward pass that does not begin at a single number."""
        self._gate.measure(measures.largest, outputs[:_MOST_OUTPUTS], self._losses.outputs_arrived, step, line)
        if scales := self._losses.scales_on(getattr(outputs[0], "device", None) if outputs else None):
            self._gate.read([*scales.values()], self._losses.scales_arrived, [*scales])

    def _gradient_asked_for(self, outputs: Any, number: Any, *, creates_graph: bool) -> None:
        """A script may train by `autograd.grad` alone. A call that creates a graph is only part of a loss, though."""
        self._values[counters.OWN_WORK] += 1
        if number is not None and self._reads_losses and not (self._backwards or creates_graph):
            self._read_outputs(outputs, self._losses.calls_of_grad, [])
            self._windows.on_outputs(outputs, self._losses.calls_of_grad, None)
            self._losses.calls_of_grad += 1

    def backward_returned(self, *_: Any, **__: Any) -> None:
        if not self._is_in_backward or private.graph_task_id() != -1:
            return
        self._is_in_backward = False
        self._ring.append(ring.BACKWARD_ENDS, self._is_on_gpu)
        if self._windows.on_backward_end:
            self._windows.on_backward_end()
        # DDP itself complains of a missing gradient only in the next forward pass, which a collective may hold up.
        if self._awaited is None or (ddp := self._awaited.wrapper()) is None:
            return
        try:
            private.check_every_gradient_came(ddp.reducer)
        except RuntimeError as error:
            self._connection.send(UnusedSeen(Unused(names_without_gradient(ddp, str(error)), self._backwards - 1)))
            self._has_told_of_unused = True
            return
        self._awaited = None
        if self._has_told_of_unused:  # so the script has several backward passes for one forward pass, which is legal
            self._finishes_late = True
            self._connection.send(UnusedSeen(None))

    def optimizer_stepped(self, optimizer: Any) -> None:
        """Count one update for each backward pass that is followed by a step, however many optimizers take one.

        `optimizer` is None if the step called no hook of ours, and was noticed by its effect on a parameter.
        """
        if self._gate.is_capturing and is_stream_capturing():
            self._graphs.step_captured(optimizer)
            return
        if optimizer is not None:
            self._sees_steps = True
            self._optimizers.stepped.add(id(optimizer))
            if self._windows.on_step:
                self._windows.on_step(optimizer)
        for model in self._models.counted:
            has_gradients = model.updated_after < self._backwards
            if has_gradients and (model.is_called or optimizer is None or model.is_held_by(optimizer)):
                model.bypassed += not model.is_called
                model.unsynced += model.is_called and not model.is_averaged
                model.was_averaged = model.is_called and model.is_averaged
                model.is_called, model.updated_after = False, self._backwards
                model.windows.updates += 1
                if model.windows.updates >= model.windows.due:
                    model.windows.update_made(optimizer)
        if self._updated_after < self._backwards:
            self._updated_after = self._backwards
            self._windows.updates += 1
            if self._windows.updates >= self._windows.due:
                self._windows.update_made(optimizer)
            self._values[counters.UPDATES] = self._windows.updates

    def graph_replayed(self, _: None, graph: Any, /, *__: Any, **___: Any) -> None:
        """Count the backward passes and steps that were captured in a CUDA graph, since its replay calls no hook."""
        if self._gate.is_capturing:
            return
        for captured in self._graphs.replayed(graph):
            if isinstance(captured, CapturedBackward):
                self.backward_begins(captured.outputs, accumulate_grad=True)
            else:
                self.optimizer_stepped(captured.optimizer())
