"""The run's socket, which answers `ps`, `top`, `stacks`, `profile` and `stop`, for this node or for all."""

import functools
import itertools
import socket
from collections.abc import Callable

from ...core.events import StopAsked
from ...core.job import Job
from ...protocol.cluster import Inquiry, Replies, Reply
from ...protocol.codec import Message, dumps, loads
from ...protocol.control import Answer, NodeAnswer, Request
from ...protocol.wire import Channel, close_all
from ..loop import Loop
from ..reporting.output import Output
from ..sockets import Listener
from .answers import CommandAnswers, patience_for

_TRANSIT = 2.0  # through two agents and the store, and back
_LARGEST_REPLY, _ALL_REPLIES = 1 << 20, 32 << 20  # more could break the connection to the store, or hold up a launcher


class Control:
    """Serves the run's socket, and tracks the requests that wait for other nodes. Only the loop's thread enters it."""

    def __init__(
        self,
        path: str,
        loop: Loop,
        output: Output,
        job: Job,
        answers: CommandAnswers,
        tell_agent: Callable[[Message], None],
    ) -> None:
        self._loop, self._output, self._job, self._answers, self._tell_agent = loop, output, job, answers, tell_agent
        self._numbers = itertools.count()
        self._inquirers: dict[int, tuple[Channel, Request]] = {}
        Listener(loop, path, self._serve)

    def _serve(self, connection: socket.socket, pid: int) -> None:
        channel = Channel(connection)
        self._loop.listen(channel, functools.partial(self._on_message, channel), lambda: None)

    def _on_message(self, channel: Channel, message: Message) -> None:
        close_all(message.fds)
        if isinstance(message, Request):
            with self._output.shielded("reading a message"):
                self._answer(channel, message)

    def _answer(self, channel: Channel, request: Request) -> None:
        if request.ask == "stop":
            self._loop.post(StopAsked("stop_command"))
        placement = self._job.round.placement
        # Variables stay off the store, which asks nobody for a password.
        if request.whole_job and not request.with_locals and self._job.attempt and placement and placement.members[1:]:
            number, patience = next(self._numbers), patience_for(request) + _TRANSIT
            self._inquirers[number] = channel, request
            self._tell_agent(Inquiry(number, request, patience))
            self._loop.call_later(patience + _TRANSIT, functools.partial(self._conclude, Replies(number, [])))
        else:
            self._answers.give(request, lambda answer: channel.send(answer, wait=False))

    def hear(self, message: Inquiry | Replies) -> None:
        """Take an inquiry, or the nodes' replies to ours, from the agent."""
        with self._output.shielded("reading a message"):
            if isinstance(message, Replies):
                self._conclude(message)
            elif message.request.ask != "stop" and not message.request.with_locals:
                self._answers.give(message.request, functools.partial(self._reply, message))

    def _reply(self, inquiry: Inquiry, answer: Answer) -> None:
        placement = self._job.round.placement
        room = min(_LARGEST_REPLY, _ALL_REPLIES // len(placement.members)) if placement else 0
        if len(text := dumps(answer)) > room:
            for rank in answer.ranks:
                rank.stacks = rank.stacks[:1]
            for profiled in answer.profiles:
                profiled.profile = profiled.profile.commonest(10)
            text = dumps(answer)
        self._tell_agent(Reply(inquiry.box, inquiry.number, answer if len(text) <= room else None))

    def _conclude(self, replies: Replies) -> None:
        if replies.number not in self._inquirers:
            return
        (channel, request), placement = self._inquirers.pop(replies.number), self._job.round.placement
        if not (placement and any(replies.answers)):  # the store is out of reach, and this node can speak for itself
            self._answers.give(request, lambda answer: channel.send(answer, wait=False))
            return
        if own := replies.answers[placement.node_rank]:
            replies.answers[placement.node_rank] = dumps(self._output.withheld.restore(loads(Answer, own)))
        nodes = [
            NodeAnswer(list(placement.ranks_of(node)), node != placement.node_rank, text)
            for node, text in enumerate(replies.answers)
        ]
        channel.send(Answer(self._answers.status(with_ranks=False), nodes=nodes), wait=False)
