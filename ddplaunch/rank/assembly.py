"""Puts the probe, the NaN watch, the checkpoint guard and the checks' watchers together, and serves the public API."""

import atexit
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from .. import checks
from ..checkpoints.saves import Saves
from ..nan.origin.search import NanOrigins
from ..nan.reported import ReportedMetrics
from ..nan.skip import UpdateSkipper
from ..nan.watch import NanWatch
from ..probe import hooks, stacks
from ..probe.caught import CaughtWatch
from ..probe.children import Children
from ..probe.connection import Connection
from ..probe.debugger import Debugger
from ..probe.max_steps import MaxSteps
from ..probe.patching import Patcher
from ..probe.phase import ScriptPhase
from ..probe.postmortem.answers import Answers
from ..probe.postmortem.bad_data import LoaderFailures
from ..probe.postmortem.crash_causes import CrashCauses
from ..probe.postmortem.endings import Endings
from ..probe.probe import Probe
from ..probe.shield import Shield
from ..probe.windows import ALWAYS, Window
from ..protocol import counters
from ..protocol.probe import DebuggerTurn
from ..protocol.settings import Settings

if TYPE_CHECKING:
    from ..rehearsal.hooks import Rehearsing


class Parts:
    """The parts of a rank's probe that are made anew after a fork. Making them touches nothing in the process."""

    def __init__(self, connection: Connection, shield: Shield, patcher: Patcher) -> None:
        settings = connection.settings
        self.probe = probe = Probe(connection, shield, patcher)
        self.caught = CaughtWatch(connection, shield)
        origins, failures = NanOrigins(probe), LoaderFailures(probe.loaders)
        debugger = Debugger(connection, probe.groups.shortest_timeout)
        causes = CrashCauses(probe)
        self.endings = Endings(probe, failures, origins.at_exit, causes, debugger)
        self.children = children = Children(connection, self.endings, patcher, probe.wake_child)
        Answers(probe, self.endings, self.caught, children)
        probe.thread.handlers[DebuggerTurn] = debugger.hear
        probe.windows.add(Window([range(1)], on_backward=self.caught.training_begins))

        # NaN is the one check that the rest depends on: the checkpoint guard and the API ask its watcher.
        self.nan = NanWatch(probe, origins)
        self.reported = ReportedMetrics(probe, self.nan, origins)
        self.saves = Saves(probe, self.nan)
        probe.windows.add(Window(ALWAYS, on_end=self.nan.script_ended))
        probe.thread.chores.append(self.endings.find_top_level)

        self.hooks = [
            *hooks.for_steps(probe, self.caught),
            *hooks.for_set_up(probe),
            *hooks.for_endings(self.endings, children, self.caught, failures),
            *hooks.for_causes(causes),
            *self.nan.weights.hooks(),
            *(hook for watch in checks.modules("watch") if hasattr(watch, "watch") for hook in watch.watch(probe)),
            *self.saves.hooks(),
            *hooks.that_change_calls(probe, children),
        ]
        if settings.on_nan == "skip":
            self.hooks += UpdateSkipper(probe, self.nan.count_step).hooks()
        if settings.terminal:
            self.hooks += hooks.for_debugging(debugger)
        self.max_steps = MaxSteps(connection, probe.windows, probe.gate) if settings.max_steps else None


class WatchedRank:
    """The probe of one process. Call `install`, then `start`. Any thread of the script may call the public API."""

    def __init__(self, settings: Settings) -> None:
        self.connection = Connection(settings)
        self.shield = Shield(self.connection.degraded)
        self.patcher = Patcher(self.shield)
        self._rehearsing: Rehearsing | None = None
        if settings.rehearsal:
            from ..rehearsal import hooks as rehearsing

            self._rehearsing = rehearsing.Rehearsing(settings)
        self.parts = self._new_parts()
        self._before_forks: list[Parts] = []  # freeing what they hold on a GPU would abort a forked process

    def _new_parts(self) -> Parts:
        parts = Parts(self.connection, self.shield, self.patcher)
        if self._rehearsing and parts.max_steps:
            parts.hooks += self._rehearsing.hooks(parts.probe, parts.max_steps, parts.caught)
        return parts

    @property
    def _has_hooks(self) -> bool:
        return self.connection.settings.level == "full"

    def install(self) -> None:
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(lambda: self.parts.probe.thread.retire())  # the first to be registered, so the last to run
        # threading's exit handlers run when the script is over, before its threads are waited for.
        threading._register_atexit(lambda: self.shield.safely(self.parts.endings.interpreter_leaving))  # type: ignore[attr-defined]
        if self._has_hooks:
            self.patcher.install(self.parts.hooks)
        if self._has_hooks and self.connection.settings.cpu:
            from ..rehearsal.cpu.hooks import for_cpu

            self.patcher.install(for_cpu(self.connection))

    def start(self) -> None:
        self.connection.is_child = self.connection.settings.role == "child"
        if self._rehearsing:
            self._rehearsing.start()
        if not self.connection.is_child:
            self.parts.probe.wake(self.connection.settings.rank)
            self.parts.endings.note_stack(stacks.positions(stacks.walk(sys._getframe())))
            if self._has_hooks and "torch" in sys.modules:  # in a warm start
                self.shield.safely(self.parts.probe.torch_imported, sys.modules["torch"])

    def _forked(self) -> None:
        if self.connection.settings.role == "template":  # dormant parts serve a new rank as they are
            return
        self.connection.forked()
        self.renew_parts()

    def renew_parts(self) -> None:
        """Make the parts anew under the connection's present settings, and point the hooks at them."""
        self.parts.caught.stop_monitoring()
        self._before_forks.append(self.parts)
        self.parts = self._new_parts()
        if self._has_hooks:
            self.patcher.install(self.parts.hooks)

    # ---- The public API. A script may have another version of ddplaunch installed, so these names stay.

    def beat(self) -> None:
        self.connection.page.values[counters.BEATS] += 1

    def report(self, metrics: dict[str, Any]) -> None:
        self.beat()
        for name, value in metrics.items():
            self.shield.safely(self.parts.reported.take, name, value)

    def voted(self, finite: bool) -> None:
        self.shield.safely(self.parts.nan.count_step, "votes", not finite)

    def phase(self, name: str, limit: float | None) -> ScriptPhase:
        return ScriptPhase(self.connection.page, name, limit)
