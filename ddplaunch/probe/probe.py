"""The probe: puts the watchers together, runs their thread, and answers the supervisor."""

import _thread
import atexit
import functools
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from ..protocol import counters
from ..protocol import probe as messages
from ..protocol.observations import Ending, Evidence
from ..protocol.settings import Settings
from . import hooks, recorder, stacks
from .activity import Activity
from .batches import Batches
from .caught import CaughtWatch, OnLookup
from .checkpoint_guard import CheckpointGuard
from .children import Children
from .connection import Connection
from .cuda import Cuda
from .ddp import DdpWatch
from .debugger import Debugger
from .endings import Endings
from .groups import Groups
from .history import CallLog
from .loaders import Loaders
from .locals import shown_variables
from .nan_origins import NanOrigins
from .nan_watch import NanWatch
from .patching import Patcher
from .phase import Phase
from .profiler import Profiler
from .recent_batches import RecentBatches
from .replicas import Replicas, members_of
from .resuming import Resuming
from .samplers import Samplers
from .saves import Saves
from .skip import UpdateSkipper
from .steps import Steps
from .store_client import StoreClient
from .time_samples import TimeSamples
from .timeline import DATA, Timeline
from .updates import Updates
from .weights import Weights

_LOOK_EVERY, _LOOK_WHILE_SAMPLING = 0.25, 0.36  # the longest gap between samples, so that one wake serves both
_LAST_LOSSES_WAIT = _LAST_WORDS_WAIT = 2.0
_TORCHS_ERRORS = ("RuntimeError: [", "torch.distributed.")  # gloo's begin with its source file
_LOOK_WAIT, _HARD_EXIT_WAIT = 5.0, 0.5


class Probe:
    def __init__(self, settings: Settings) -> None:
        """Touches nothing in the process."""
        self.connection = connection = Connection(settings)
        self._patcher = Patcher(connection)
        self.cuda, self.weights, self.activity = Cuda(connection), Weights(), Activity(connection)
        self.batches, self.replicas = Batches(connection, self.cuda), Replicas(connection, self.cuda, self.weights)
        self.samplers = Samplers(connection, self.weights, self.batches)
        self.updates = Updates(connection, self.cuda, self._stepped)
        self.log, self.loaders = CallLog(), Loaders()
        self.recent_batches = RecentBatches()
        self.timeline = Timeline(connection, self.cuda)
        self._time_samples, self._profiler = TimeSamples(connection, self.timeline), Profiler(connection)
        self.origins = NanOrigins(
            connection, self.cuda, self.recent_batches, lambda tracer: self._patcher.install(hooks.for_tracing(tracer))
        )
        self.nan = NanWatch(connection, self.cuda, self.weights, self.origins, self.batches.saw_loss)
        self.ddp, self.caught = DdpWatch(connection), CaughtWatch(connection)
        listeners = [self.updates.backward_begins, self.replicas.backward_begins, self.origins.backward_begins]
        self.steps = Steps(connection, self.nan, self.ddp, self.log, self.caught, self.timeline, listeners)
        self.groups = Groups(connection, self.cuda, self.log, self._wake_child, self._tell_of_handled)
        self.debugger = Debugger(connection, self.groups.shortest_timeout)
        self.endings = Endings(
            connection, self.cuda, self.loaders, self.origins, self.debugger, self._script_ended, self._hard_exit
        )
        self.children = Children(connection, self.endings, self._wake_child)
        self.store_client = StoreClient(connection, self.groups.joining)
        self.guard = CheckpointGuard(
            self.nan,
            self.weights,
            lambda: self._patcher.install(hooks.guards_after_a_nan_save(self)),
            lambda: self._patcher.install(hooks.guards_after_a_save_to_a_file_object(self)),
        )
        self.resuming = Resuming(connection, lambda: self._patcher.install(hooks.after_a_save_without_a_load(self)))
        self.saves = Saves(connection, self.guard, self.timeline, self.resuming)
        self.skipper = UpdateSkipper(connection, self.cuda, self.nan)
        self._looking = threading.RLock()
        self._retired = False
        self._main_thread = threading.get_ident()
        self._counters: list[float] = []
        self._look_at = 0.0

    def install(self) -> None:
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._retire)  # the first to be registered, so the last to run
        # These run when the script is over, before its threads are waited for.
        threading._register_atexit(self.connection.safely, self.endings.interpreter_leaving)  # type: ignore[attr-defined]
        if self.connection.settings.level == "full":
            on_nan, table = self.connection.settings.on_nan, [*hooks.watchers(self), *hooks.guards(self)]
            table += hooks.for_cpu(self) if self.connection.settings.cpu else []
            table += hooks.for_restarts(self) if self.connection.settings.may_restart else []
            table += hooks.for_debugging(self) if self.connection.settings.terminal else []
            self._patcher.install(hook for hook in table if on_nan in hooks.NAN_FEATURES.get(hook.feature, [on_nan]))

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
            if not recorder.is_tested_version():
                self.connection.send(messages.UntestedTorch(str(torch.__version__), recorder.TESTED_VERSIONS))
            self.cuda.make_own_device_current(torch)
        self._patcher.hide_from_compiler(torch, OnLookup.__get__.__code__)

    # ---- Hooks that several watchers listen to. Each is called safely, so that one's fault leaves the others on.

    def _tell_all(self, listeners: Iterable[Callable[..., None]], *args: Any, **kwargs: Any) -> None:
        for listener in listeners:
            self.connection.safely(listener, *args, **kwargs)

    def _stepped(self, optimizer: Any) -> None:
        self.connection.safely(self.replicas.stepped, optimizer)
        if self.samplers.is_watching:
            self.connection.safely(self.samplers.updated)
        self.timeline.updated()
        if self.connection.settings.trace_nan_from is not None:
            self.origins.trace_if_due(uncounted=1)

    def optimizer_made(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        self._tell_all(
            [self.weights.optimizer_made, self.updates.optimizer_made, self.replicas.optimizer_made], optimizer
        )
        self.origins.trace_if_due()

    def wrapped(self, result: None, ddp: Any, *_: Any, **__: Any) -> None:
        self._tell_all([self.ddp.wrapped, self.replicas.wrapped], result, ddp)
        self.samplers.members = members_of(ddp.process_group)

    def wrapper_called(self, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        self.replicas.wrapper_called(ddp)
        if self.connection.settings.trace_nan_from is not None:
            self.origins.trace_if_due()
        if not self.batches.is_done and self.batches.wants_inputs:
            self.batches.forward_begins(ddp.module, (args, kwargs), members_of(ddp.process_group))
        self.timeline.forward_begins()

    def batch_wanted(self, _: Any) -> None:
        if self.cuda.is_read_from:
            self.nan.batch_wanted()
        self.timeline.enter(DATA)

    def batch_drawn(self, batch: Any, iterator: Any) -> None:
        if self.connection.channel:
            indices, step = self.loaders.indices_given(iterator), int(self.connection.page.values[counters.BACKWARDS])
            self.timeline.batch_given(iterator, len(indices) if type(indices) is list else 0)
            if self.samplers.is_watching:
                self.connection.safely(self.samplers.batch_drawn, batch, iterator)
            self.connection.safely(self.recent_batches.drawn, batch, iterator, indices, step)

    def batch_refused(self, error: BaseException, iterator: Any) -> None:
        self.timeline.batch_given(iterator, 0)
        self.samplers.reading_ends(error, iterator)

    def indices_drawn(self, indices: Any, iterator: Any) -> None:
        self.loaders.indices_drawn(indices, iterator)
        self.connection.safely(self.samplers.indices_drawn, indices, iterator)

    def tensor_checked(self, param: Any = None, param_name: str = "tensor") -> None:
        self.groups.entering_collective(param, param_name)
        self.replicas.tensor_sent(param)
        self.batches.collective_begins()
        self.timeline.collective_begins()

    def sharded_root_found(self, root: Any) -> None:
        """In its first forward pass. A hook on the class would be called for every module."""
        meshes = {each.device_mesh for each in root._modules[0].parameters() if hasattr(each, "device_mesh")}
        # With more dimensions, some of its ranks are meant to share batches.
        members = [members_of(mesh.get_group()) for mesh in meshes if mesh.ndim == len(meshes) == 1]

        def forward_begins(module: Any, args: Any, kwargs: Any) -> None:
            self.steps.sharded_forward(root)
            if members and self.batches.wants_inputs:
                self.batches.forward_begins(module, (args, kwargs), members[0])

        self.steps.sharded_forward(root)
        self.samplers.members = members[0] if members else self.samplers.members
        root._root_pre_forward = self._patcher.wrap(root._root_pre_forward, forward_begins)

    # ---- The rest

    def capture_begins(self, *_: Any, **__: Any) -> None:
        self.cuda.capture_begins()
        self.groups.capture_begins()

    def hide_own_thread(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def _current_frames() -> dict[int, Any]:
            frames: dict[int, Any] = original() | {threading.get_ident(): sys._getframe(1)}
            frames.pop(self._patcher.imports.probe_thread, None)
            return frames

        return _current_frames

    def _wake_child(self, rank: int) -> None:
        if self.connection.is_child and not self.connection.channel:
            self._wake(rank)

    def _wake(self, rank: int) -> None:
        self.connection.connect(rank)
        self._main_thread = threading.main_thread().ident or 0
        has_begun = threading.Event()
        # The thread inherits the mask, so signals keep going to the script's threads. It is unknown to `threading`.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, (has_begun,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        has_begun.wait(_LOOK_WAIT)  # Python 3.14 dumps no stack at a crash while a thread is yet to begin

    def _forked(self) -> None:
        self.connection.forked()
        self._looking, self._patcher.imports.probe_thread = threading.RLock(), 0
        for part in (self.cuda, self.nan, self.steps, self.groups, self.endings, self.guard, self.saves):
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
            self._time_samples,
            self._profiler,
            self.debugger,
        ):
            watcher.forget()

    def _retire(self) -> None:
        # A thread that is inside torch when the interpreter finalises would abort the process.
        self._retired = True
        self.connection.page.values[counters.FINALISING_SINCE] = monotonic()
        if self._looking.acquire(timeout=_LOOK_WAIT):
            self._looking.release()

    def _run(self, has_begun: threading.Event) -> None:
        self._patcher.imports.probe_thread = threading.get_ident()
        self.connection.page.values[counters.PROBE_THREAD] = threading.get_native_id()
        has_begun.set()
        try:
            while self._take_a_turn():
                pass
        except Exception as error:
            self.connection.degraded(f"its thread: {error!r}")
        self._patcher.imports.probe_thread = 0  # a later thread may get the same number

    def _take_a_turn(self) -> bool:
        poller = select.poll()
        if self.connection.channel and (fd := self.connection.channel.fileno()) >= 0:
            poller.register(fd, select.POLLIN | (select.POLLOUT if self.connection.channel.backlog else 0))
        due = min(filter(None, (self._look_at, self._time_samples.due, self._profiler.due)), default=0.0)
        is_called = bool(poller.poll(max(due - monotonic(), 0.001) * 1000))
        sys.setprofile(None)  # torch's profiler attaches to every thread, and this one is none of its business
        with self._looking:
            if self._retired:
                return False
            now = monotonic()
            for sampler in (self._time_samples, self._profiler):
                self.connection.safely(sampler.sample_if_due, self._main_thread, now)
                sampler.due *= sampler.due > now  # or it has a fault, and is off
            if not is_called and now < self._look_at - _LOOK_EVERY * 0.6:
                return True
            self._look_at = now + (_LOOK_WHILE_SAMPLING if self._time_samples.due else _LOOK_EVERY)
            if not (channel := self.connection.usable_channel()):
                return True
            channel.flush()
            received = channel.receive()
            for task in (self.cuda.deliver, self._time_samples.publish, self._count_collectives, self._look):
                self.connection.safely(task)
            for message in received:
                if isinstance(message, messages.DebuggerTurn):
                    self.debugger.hear(may_prompt=message.may_prompt)
                elif isinstance(message, messages.Question):
                    self._answer(message, now)
        return not channel.closed or self.connection.usable_channel() is not channel

    def _answer(self, question: messages.Question, now: float) -> None:
        match question.topic:
            case "stacks":
                self.connection.safely(self._send_stacks)
            case "locals":
                self.connection.safely(self._send_locals)
            case "evidence":
                self.connection.safely(self._send_evidence)
            case "history":
                self.connection.safely(self._send_history)
            case "profile":
                self._profiler.begin(question.seconds, now)

    def _count_collectives(self) -> None:
        self.connection.page.values[counters.COLLECTIVES] = self.groups.counter()

    def _look(self) -> None:
        self.activity.count_imports_and_batches()
        seen, now = list(self.connection.page.values[: counters.SEEN_WORK]), monotonic()
        moved, self._counters = seen != self._counters, seen
        if moved:
            self.activity.moved(now)
        if not moved or not self.endings.knows_top_level:
            stack = stacks.of_threads(self._main_thread, others=False)[self._main_thread]
            self.endings.note_stack(stack)
            self.activity.sample(stack, now)

    def _send_stacks(self) -> None:
        threads = stacks.of_threads(self._main_thread)
        self.connection.send(messages.StacksAnswer(stacks.all_stacks(threads, self._main_thread)))

    def _send_locals(self) -> None:
        threads = stacks.of_threads(self._main_thread)
        variables = shown_variables(stacks.innermost_frame(self._main_thread))
        self.connection.send(messages.LocalsAnswer(stacks.all_stacks(threads, self._main_thread), variables))

    def _send_evidence(self) -> None:
        now, threads, in_flight = monotonic(), stacks.of_threads(self._main_thread), self._exception_in_flight()
        main = threads[self._main_thread]
        self.activity.sample(main, now)
        evidence = Evidence(
            stacks=stacks.all_stacks(threads, self._main_thread),
            call=stacks.blocking_call(main),
            in_flight=in_flight,
            still=self.activity.still(now),
            busy=self.activity.is_busy(now),
            lock_file=stacks.awaited_lock_file(main),
            awaited_at_exit=self.children.awaited_at_exit(threads, self._main_thread),
        )
        self._tell(evidence)

    def _exception_in_flight(self) -> Ending | None:
        handled: Any = sys._current_exceptions().get(self._main_thread)  # type: ignore[attr-defined,unused-ignore]
        handled = handled[1] if isinstance(handled, tuple) else handled
        return None if handled is None else self.endings.describe_exception(handled, in_flight=True)

    def _tell_of_handled(self, error: BaseException | None) -> None:
        """gloo aborts a rank whose clean-up calls a collective that the others do not, so its exception goes ahead."""
        if self.connection.channel:
            in_flight = None if error is None else self.endings.describe_exception(error, in_flight=True)
            self.connection.send(messages.Handling(in_flight, int(self.connection.page.values[counters.BACKWARDS])))

    def _tell(self, evidence: Evidence) -> list[recorder.Entry]:
        entries = self.connection.safely(self.groups.add_to, evidence, self.steps.only_site())
        progress = sum(self.connection.page.values[counters.PROGRESS])
        self.connection.send(messages.EvidenceAnswer(evidence, list(self.steps.transitions.values()), progress))
        return entries or []

    def _send_history(self) -> None:
        evidence = Evidence()
        self._tell_history(evidence, self.groups.add_to(evidence, [], all_frames=True))

    def _tell_history(self, evidence: Evidence, entries: list[recorder.Entry]) -> None:
        history = self.groups.history(evidence, entries)
        history.wrapping = self.ddp.wrapping
        self.connection.send(messages.HistoryAnswer(history))

    def _script_ended(self, ending: Ending) -> None:
        self.connection.page.values[counters.OWN_WORK] += 1
        if self._looking.acquire(timeout=_LOOK_WAIT):
            self.connection.safely(self._time_samples.publish, is_last=True)
            self._looking.release()
        if not ending.code:
            self.connection.safely(self.caught.script_ended, ending, self.steps.usual_backward())
            self.groups.let_gloo_finish()
            if self.cuda.drain(_LAST_LOSSES_WAIT):
                self.connection.safely(self.nan.script_ended)
        ending.losses = self.nan.losses if ending.nan_origin else []
        self.connection.send(messages.ScriptEnded(ending))
        self._tell_last_evidence(_LOOK_WAIT, may_be_a_victim=ending.headline.startswith(_TORCHS_ERRORS))
        self.connection.flush(_LAST_WORDS_WAIT)

    def _tell_last_evidence(self, limit: float, *, may_be_a_victim: bool = False) -> None:
        if self.groups.world and self._looking.acquire(timeout=limit):
            try:
                self.connection.safely(self._count_collectives)
                entries = self._tell(evidence := Evidence())
                if may_be_a_victim:
                    self.connection.safely(self._send_history)
                else:
                    self.connection.safely(self._tell_history, evidence, entries)
            finally:
                self._looking.release()

    def _hard_exit(self, ending: Ending) -> None:
        self.connection.send(messages.ScriptEnded(ending))
        if self.groups.world and not ending.code and threading.main_thread().is_alive():
            # In a thread, which may stay stuck in the recorder for all that we care.
            teller = threading.Thread(target=self._tell_last_evidence, args=[_HARD_EXIT_WAIT], daemon=True)
            teller.start()
            teller.join(_HARD_EXIT_WAIT)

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
