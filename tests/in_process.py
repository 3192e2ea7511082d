"""A rank's probe and watchers in the test's own process. Nothing is patched: the test calls what the hooks would."""

import copy

from ddplaunch.diagnose.passes import Passes
from ddplaunch.probe.connection import Connection
from ddplaunch.probe.patching import Patcher
from ddplaunch.probe.shield import Shield
from ddplaunch.protocol import ring
from ddplaunch.protocol.observations import Observation, RankView
from ddplaunch.protocol.probe import NanSeen, SiteSeen
from ddplaunch.protocol.settings import Settings
from ddplaunch.rank.assembly import Parts


class InProcess:
    def __init__(self, rank=0, **settings):
        self.rank, self.sent = rank, []
        connection = Connection(Settings("rank", **settings))
        connection.channel, connection.send = True, lambda message: self.sent.append(copy.deepcopy(message))
        shield = Shield(self._fault)
        self.parts = Parts(connection, shield, Patcher(shield))
        self.probe = self.parts.probe
        for window in list(self.probe.windows._windows):  # a monitor or an audit hook would outlast the test
            if getattr(window.callbacks.get("on_backward"), "__name__", "") == "training_begins":
                self.probe.windows.remove(window)
        self.parts.nan.on_non_finite.clear()
        self._reader, self.events = ring.Reader(connection.page.ring), []

    def _fault(self, what):
        raise  # the fault that is being handled

    def optimizer(self, optimizer):
        self.probe.optimizers.optimizer_made(optimizer)
        return optimizer

    def backward(self, loss):
        self.probe.step.backward_begins((loss,), accumulate_grad=True)
        loss.backward()
        self.probe.step.backward_returned()

    def step(self, optimizer):
        optimizer.step()
        self.probe.step.optimizer_stepped(optimizer)
        optimizer.zero_grad()

    def passes(self):
        self.events += self._reader.read()
        passes = Passes()
        for event in self.events:
            passes.take(event)
        return passes

    def view(self, **fields):
        view = RankView(self.rank, backwards=self.probe.losses.passes, updates=self.probe.windows.updates, **fields)
        sites = {message.number: message.frames for message in self.sent if isinstance(message, SiteSeen)}
        view.transitions = self.passes().transitions(sites)
        for message in self.sent:
            if isinstance(message, Observation):
                view.keep(message)
            elif isinstance(message, NanSeen):
                view.nan = None if message.evidence.is_over else message.evidence
        return view
