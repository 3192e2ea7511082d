"""The probe: puts the watchers together, and tells them of the calls that several listen to."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from ..protocol import counters
from ..protocol import probe as messages
from ..protocol.settings import Settings
from . import hooks, stacks
from .activity import Activity
from .answers import Answers
from .batches import Batches
from .caught import CaughtWatch, OnLookup
from .checkpoint_guard import CheckpointGuard
from .children import Children
from .close_timing import CloseTiming
from .collectives import Collectives
from .connection import Connection
from .cuda import Cuda
from .ddp import DdpWatch
from .debugger import Debugger
from .endings import Endings
from .file_events import FileEvents
from .graphs import CapturedBackward, Graphs
from .groups import Groups
from .history import CallLog
from .importhook import ImportHook
from .loaders import Loaders
from .nan_origins import NanOrigins
from .nan_watch import NanWatch
from .patching import Patcher
from .phase import Phase
from .profiler import Profiler
from .recent_batches import RecentBatches
from .replicas import Replicas, members_of
from .resuming import Resuming
from .routine import Routine
from .samplers import Samplers
from .save_checks import SaveChecks
from .saves import Saves
from .skip import UpdateSkipper
from .steps import Steps
from .store_client import StoreClient
from .thread import ProbeThread
from .time_samples import TimeSamples
from .timeline import OUTSIDE, Timeline
from .updates import Updates
from .weights import Weights


class Probe:
    def __init__(self, settings: Settings) -> None:
        """Touches nothing in the process."""
        self.connection = connection = Connection(settings)
        self.patcher = Patcher(connection)
        self.thread = ProbeThread(self)
        self.answers = Answers(self)
        self.cuda, self.activity = Cuda(connection), Activity(connection)
        self.weights = Weights(lambda: self.nan.passes)
        self.batches, self.replicas = Batches(connection, self.cuda), Replicas(connection, self.cuda, self.weights)
        self.samplers = Samplers(connection, self.weights, self.batches)
        self.updates = Updates(connection, self.cuda, self._stepped)
        self.log, self.loaders = CallLog(connection), Loaders()
        self.recent_batches = RecentBatches()
        self.timeline = Timeline(connection)
        self.timing, self.profiler = CloseTiming(connection, self.cuda, self.timeline), Profiler(connection)
        self.origins = NanOrigins(
            connection, self.cuda, self.recent_batches, lambda tracer: self.patcher.install(hooks.for_tracing(tracer))
        )
        self.nan = NanWatch(connection, self.cuda, self.weights, self.origins, self.batches.saw_loss)
        self.ddp, self.caught = DdpWatch(connection), CaughtWatch(connection)
        listeners = [self.updates.backward_begins, self.replicas.backward_begins, self.origins.backward_begins]
        self.steps = Steps(connection, self.nan, self.ddp, self.log, self.caught, listeners)
        self.routine = Routine(connection, self.steps, self.updates, self.replicas, self.ddp)
        self.groups = Groups(connection, self.log, self._wake_child, self.answers.tell_of_handled)
        self.collectives, self.graphs = Collectives(self.groups, self.cuda), Graphs()
        self._has_told_of_replays = False
        self.time_samples = TimeSamples(connection, self.timeline, self.timing, self.groups.nccl_statuses)
        self.debugger = Debugger(connection, self.groups.shortest_timeout)
        self.endings = Endings(
            connection,
            self.cuda,
            self.loaders,
            self.origins,
            self.debugger,
            self.answers.script_ended,
            self.answers.hard_exit,
        )
        self.children = Children(
            connection, self.endings, self._wake_child, lambda: self.patcher.install(hooks.for_children(self))
        )
        self.store_client = StoreClient(connection, self.groups.joining)
        checks = SaveChecks(connection, self.cuda, self.weights, self.nan, self.ddp)
        self.guard = CheckpointGuard(connection, checks, self.log)
        self.file_events = FileEvents(connection, self.guard)
        self.resuming = Resuming(connection, lambda: self.patcher.install(hooks.after_a_save_without_a_load(self)))
        self.saves = Saves(connection, self.guard, checks, self.file_events, self.timeline, self.resuming)
        self.skipper = UpdateSkipper(connection, self.cuda, self.nan)

    def install(self) -> None:
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self.thread.retire)  # the first to be registered, so the last to run
        # These run when the script is over, before its threads are waited for.
        threading._register_atexit(self.connection.safely, self.endings.interpreter_leaving)  # type: ignore[attr-defined]
        if self.connection.settings.level == "full":
            on_nan, table = self.connection.settings.on_nan, [*hooks.watchers(self), *hooks.guards(self)]
            table += hooks.for_cpu(self) if self.connection.settings.cpu else []
            table += hooks.for_restarts(self) if self.connection.settings.may_restart else []
            table += hooks.for_debugging(self) if self.connection.settings.terminal else []
            self.patcher.install(hook for hook in table if on_nan in hooks.NAN_FEATURES.get(hook.feature, [on_nan]))

    def start(self) -> None:
        self.connection.is_child = self.connection.settings.role == "child"
        if not self.connection.is_child:
            self._wake(self.connection.settings.rank)
            self.endings.note_stack(stacks.positions(stacks.walk(sys._getframe())))
            if self.connection.settings.level == "full" and "torch" in sys.modules:  # in a warm start
                self.connection.safely(self.torch_imported, sys.modules["torch"])

    def importing_torch(self, _: Any) -> None:
        self.connection.send(messages.ImportingTorch())
        self.connection.settings.stop_passing_on()

    def torch_imported(self, torch: Any) -> None:
        if self.connection.channel:
            self.cuda.make_own_device_current(torch)
        self.connection.hide_from_compiler(torch, OnLookup.__get__.__code__, ImportHook.find_spec.__code__)

    # ---- Hooks that several watchers listen to. Each is called safely, so that one's fault leaves the others on.

    def _tell_all(self, listeners: Iterable[Callable[..., None]], *args: Any, **kwargs: Any) -> None:
        for listener in listeners:
            self.connection.safely(listener, *args, **kwargs)

    def _stepped(self, optimizer: Any) -> None:
        self.connection.safely(self.replicas.stepped, optimizer)
        if self.samplers.is_watching:
            self.connection.safely(self.samplers.updated)
        if self.connection.settings.trace_nan_from is not None:
            self.origins.trace_if_due(uncounted=1)

    def optimizer_made(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        self.routine.end()
        self._tell_all(
            [self.weights.optimizer_made, self.updates.optimizer_made, self.replicas.optimizer_made], optimizer
        )
        self.origins.trace_if_due()

    def state_loaded(self, *args: Any, **kwargs: Any) -> None:
        self._tell_all([self.replicas.state_loaded, self.weights.state_loaded], *args, **kwargs)

    def wrapped(self, result: None, ddp: Any, *_: Any, **__: Any) -> None:
        self.routine.end()
        self._tell_all([self.ddp.wrapped, self.replicas.wrapped], result, ddp)
        self.samplers.members = members_of(ddp.process_group)

    def forward_begins(self, reducer: Any) -> None:
        self.routine.end()
        if not self.cuda.is_capturing_here():
            self.steps.forward(reducer)

    def wrapper_called(self, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        if sys.modules["torch"].is_grad_enabled():
            self.routine.end()
            self.replicas.wrapper_called(ddp)
        self.timeline.has_wrapper = True
        if self.connection.settings.trace_nan_from is not None:
            self.origins.trace_if_due()
        if not self.batches.is_done and self.batches.wants_inputs:
            self.batches.forward_begins(ddp.module, (args, kwargs), members_of(ddp.process_group))

    def backward_begins(self, *args: Any, **kwargs: Any) -> bool:
        """Whether it is one that trains."""
        if not self.connection.channel or sys.modules["torch"]._C._current_graph_task_id() != -1:  # dormant, or nested
            return False
        if self.cuda.is_capturing_here():
            if kwargs.get("accumulate_grad"):
                self.graphs.backward_captured(args[0])
            return False
        if kwargs.get("accumulate_grad"):
            self.routine.end()
        self.file_events.listen()
        return self.steps.backward(*args, **kwargs)

    def backward_returned(self) -> None:
        self.routine.end()
        self.ddp.backward_returned(int(self.connection.page.values[counters.BACKWARDS]) - 1)

    def optimizer_stepped(self, optimizer: Any) -> None:
        if self.cuda.is_capturing_here():
            self.graphs.step_captured(optimizer)
            return
        self.routine.end()
        self.updates.optimizer_stepped(optimizer)
        if self.batches.is_done:
            self.routine.begin_if_alike(optimizer)

    def batch_drawn(self, batch: Any, iterator: Any) -> None:
        self.routine.reading = None
        if not self.connection.channel:
            return
        reading, step = self.loaders.reading_of(iterator), int(self.connection.page.values[counters.BACKWARDS])
        indices = reading.indices_delivered(iterator)
        self.timeline.enter(OUTSIDE, (reading, indices))
        self.connection.safely(self.recent_batches.drawn, batch, reading, indices, step)
        if self.samplers.is_watching:
            self.routine.interrupt()
            self.connection.safely(self.samplers.batch_drawn, batch, iterator)
        elif reading.drawn and reading.batches > 2:  # our hooks work on it, and know whether the script reads ahead
            self.routine.iterator, self.routine.reading = reading.iterator, reading

    def indices_drawn(self, indices: Any, iterator: Any) -> None:
        self.routine.reading = None
        reading = self.loaders.indices_drawn(indices, iterator)
        self.connection.safely(self.samplers.indices_drawn, indices, iterator, reading)

    def tensor_checked(self, param: Any = None, param_name: str = "tensor") -> None:
        self.groups.entering_collective(param, param_name)
        self.replicas.tensor_sent(param)
        self.batches.collective_begins()
        self.timing.collective_begins()

    def sharded_root_found(self, root: Any) -> None:
        """In its first forward pass. A hook on the class would be called for every module."""
        meshes = {each.device_mesh for each in root._modules[0].parameters() if hasattr(each, "device_mesh")}
        # With more dimensions, some of its ranks are meant to share batches.
        members = [members_of(mesh.get_group()) for mesh in meshes if mesh.ndim == len(meshes) == 1]

        def forward_begins(module: Any, args: Any, kwargs: Any) -> None:
            self.routine.end()
            if self.cuda.is_capturing_here():
                return
            self.steps.sharded_forward(root)
            if members and self.batches.wants_inputs:
                self.batches.forward_begins(module, (args, kwargs), members[0])

        self.routine.end()
        self.steps.sharded_forward(root)
        self.samplers.members = members[0] if members else self.samplers.members
        root._root_pre_forward = self.patcher.wrap(root._root_pre_forward, forward_begins)

    # ---- CUDA graphs

    def capture_begins(self, *_: Any, **__: Any) -> None:
        self.routine.end()
        self._tell_all([self.cuda.capture_begins, self.groups.capture_begins, self.graphs.capture_begins])

    def capture_ends(self, graph: Any, /, *_: Any, **__: Any) -> None:
        self.connection.safely(self.groups.capture_ends)
        self.graphs.capture_ends(graph)

    def graph_replayed(self, _: None, graph: Any, /, *__: Any, **___: Any) -> None:
        self.activity.worked()
        if self.cuda.capturing or not self.connection.channel:
            return
        for captured in self.graphs.captured_in(graph):
            if isinstance(captured, CapturedBackward):
                self._backward_replayed(captured.loss)
            else:
                self.optimizer_stepped(captured.optimizer())

    def _backward_replayed(self, loss: Any) -> None:
        self.backward_begins(() if loss is None else (loss,), accumulate_grad=True)
        if not self._has_told_of_replays:
            self._has_told_of_replays = True
            self.connection.send(messages.ReplayedStep(reads_loss=loss is not None))

    # ---- The rest

    def hide_own_thread(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def _current_frames() -> dict[int, Any]:
            frames: dict[int, Any] = original() | {threading.get_ident(): sys._getframe(1)}
            frames.pop(self.patcher.imports.probe_thread, None)
            return frames

        return _current_frames

    def _wake_child(self, rank: int) -> None:
        if self.connection.is_child and not self.connection.channel:
            self._wake(rank)

    def _wake(self, rank: int) -> None:
        self.connection.connect(rank)
        self.timeline.start()
        self.thread.start()

    def _forked(self) -> None:
        self.connection.forked()
        for part in (self.thread, self.cuda, self.nan, self.steps, self.groups, self.endings, self.guard, self.saves):
            part.forget()
        for watcher in (
            self.ddp,
            self.log,
            self.caught,
            self.loaders,
            self.batches,
            self.replicas,
            self.samplers,
            self.updates,
            self.origins,
            self.recent_batches,
            self.timeline,
            self.timing,
            self.time_samples,
            self.profiler,
            self.debugger,
            self.routine,
            self.collectives,
        ):
            watcher.forget()

    def beat(self) -> None:
        self.connection.page.values[counters.BEATS] += 1

    def report(self, metrics: dict[str, Any]) -> None:
        self.beat()
        for name, value in metrics.items():
            self.connection.safely(self.nan.reported, name, value)

    def voted(self, finite: bool) -> None:
        self.connection.safely(self.nan.count, "votes", bad=not finite)

    def phase(self, name: str, limit: float | None) -> Phase:
        return Phase(self.connection.page, name, limit)
