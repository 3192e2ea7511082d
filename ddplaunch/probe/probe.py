"""The parts of the probe that record. The guards, the post-mortems and the checks' watchers read these."""

import os
import sys
from typing import Any

from ..protocol import counters
from ..protocol.probe import ImportingTorch, SignalIfHandled
from ..reaper import linux
from .activity import ActivitySigns
from .connection import Connection
from .graphs import Graphs
from .history import CallLog
from .loaders import Loaders
from .losses import Losses
from .models import Models
from .optimizers import Optimizers
from .patching import Hook, Patcher, wrapper_for
from .shield import Shield
from .step import Step
from .tensors.gate import Gate
from .thread import ProbeThread
from .torch_api import private, targets
from .torch_api.groups import Groups
from .windows import Windows


def _signal_if_handled(message: SignalIfHandled) -> None:
    if linux.has_signal_handler(message.signum):
        os.kill(os.getpid(), message.signum)


class Probe:
    """Holds the parts that record. The script's threads enter them through hooks, and the probe's through chores."""

    def __init__(self, connection: Connection, shield: Shield, patcher: Patcher) -> None:
        """Touch nothing in the process. The three arguments outlive a fork; all the rest is made anew after one."""
        self.connection, self.shield, self.patcher = connection, shield, patcher
        self.windows = windows = Windows(shield)
        self.gate = gate = Gate(shield)
        self.models, self.optimizers = Models(shield, windows), Optimizers(connection, windows)
        self.loaders, self.losses = Loaders(connection, windows, gate), Losses(connection, windows)
        self.graphs = Graphs(connection)
        self.step = Step(connection, windows, gate, self.models, self.optimizers, self.losses, self.graphs)
        self.log = CallLog(connection, windows, gate, self.step.backward_times)
        self.groups = Groups(connection, self.log, self.wake_child)
        self._groups_counter = 0
        self.activity = ActivitySigns(connection, self.loaders)
        self.thread = ProbeThread(connection, shield, patcher.imports)
        self.thread.chores += [gate.deliver, self.count_collectives, self.activity.look]
        self.thread.handlers[SignalIfHandled] = _signal_if_handled

    def wake(self, rank: int) -> None:
        self.connection.connect(rank)
        self.thread.start()

    def wake_child(self, rank: int) -> None:
        if self.connection.is_child and not self.connection.channel:
            self.wake(rank)

    def count_collectives(self) -> None:
        """Count each change as one, since the groups' own number falls when a group is destroyed."""
        before, self._groups_counter = self._groups_counter, self.groups.counter()
        if self._groups_counter != before:
            self.connection.page.values[counters.COLLECTIVES] += 1

    def importing_torch(self, _: Any) -> None:
        self.connection.send(ImportingTorch())
        self.connection.settings.stop_passing_on()

    def torch_imported(self, torch: Any) -> None:
        device = self.connection.settings.device
        if device is not None and self.connection.channel and not self.connection.is_child:
            private.set_device_when_cuda_starts(device)  # this does not start CUDA before the script does
        self.shield.hide_from_compiler(torch)

    def sharded_root_found(self, root_state: Any) -> None:
        """Hook this root alone, in its first forward pass. A hook on the class would be called for every module."""
        self.models.add_sharded(root_state)
        self.step.forward_begins(root_state)
        hook = Hook("", "", "", before=lambda _, args, kwargs: self.step.forward_begins(root_state, *args, **kwargs))
        original = getattr(root_state, targets.FSDP_ROOT_PRE_FORWARD)
        setattr(root_state, targets.FSDP_ROOT_PRE_FORWARD, wrapper_for(original, hook, self.shield))

    def leaving_group(self, *_: Any, **__: Any) -> None:
        if sys.exc_info()[1] is None:  # a rank that cleans up after an error may have a broken GPU
            self.windows.on_wrap_up()

    def capture_begins(self, *_: Any, **__: Any) -> None:
        for part in (self.gate, self.groups, self.graphs):
            self.shield.safely(part.capture_begins)

    def capture_ends(self, graph: Any, /, *_: Any, **__: Any) -> None:
        self.shield.safely(self.groups.capture_ends)
        self.graphs.capture_ends(graph)
