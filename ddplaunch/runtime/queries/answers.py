"""What this node's ranks say to `top`, `stacks` and `profile`. The journal sees none of it."""

import functools
import math
import time
from collections.abc import Callable, Sequence

from ...core.job import Job, Phase
from ...diagnose.places import activity_of
from ...protocol.control import Answer, RankProfile, RankStacks, RankStatus, Request, Status
from ...protocol.frames import Stack
from ...protocol.probe import Topic
from ...protocol.time_split import Profile
from ...reaper import linux, memory
from ...render.wording import doing
from ..loop import Loop
from ..ranks import spy
from ..ranks.rank import Rank
from ..reporting.output import Output

_PROBE_WAIT = 2.0
_RATE_WINDOW, _LEAST_FOR_A_SHARE = 10.0, 3.0

Send = Callable[[Answer], None]


def patience_for(request: Request) -> float:
    return 0.0 if request.ask == "status" else request.seconds + _PROBE_WAIT + spy.WAIT


def _state_of(job: Job) -> str:
    match job.phase:
        case Phase.NEW | Phase.GATHERING | Phase.STARTING:
            return "gathering" if job.rules.has_agent and not job.round.placement else "starting"
        case Phase.RUNNING | Phase.DIAGNOSING:
            return "running"
    return "restarting" if job.phase is Phase.BACKING_OFF else "stopping"


class CommandAnswers:
    """Asks the probes for what a command wants, and answers by a deadline. Call it from the loop's thread."""

    def __init__(
        self, loop: Loop, output: Output, job: Job, ranks: Callable[[], list[Rank]], gpus: Sequence[str]
    ) -> None:
        self._loop, self._job, self._ranks, self._gpus = loop, job, ranks, gpus
        self._shielded = output.shielded("answering a command")
        self._awaited: list[tuple[list[Rank], Topic, float, Callable[[], None]]] = []
        loop.after_each_turn(self._check_awaited)

    def give(self, request: Request, send: Send) -> None:
        ranks = self._ranks()
        if request.ask in ("status", "stop"):
            send(Answer(self.status()))
        elif request.ask == "stacks":
            topic: Topic = "locals" if request.with_locals else "stacks"
            self._ask(ranks, topic, 0, functools.partial(self._send_stacks, ranks, topic, send))
        elif request.ask == "profile":
            self._ask(ranks, "profile", request.seconds, lambda: send(Answer(profiles=list(map(_profile_of, ranks)))))

    def _ask(self, ranks: list[Rank], topic: Topic, seconds: float, then: Callable[[], None]) -> None:
        for rank in ranks:
            if rank.probe:
                rank.probe.ask(topic, seconds)
        self._awaited.append((ranks, topic, time.monotonic() + seconds + _PROBE_WAIT, self._shielded(then)))

    def _check_awaited(self) -> None:
        for awaited in list(self._awaited):
            ranks, topic, deadline, then = awaited
            if time.monotonic() >= deadline or not any(rank.probe and rank.probe.owes(topic) for rank in ranks):
                self._awaited.remove(awaited)
                then()
            self._loop.wake_at(deadline)

    # ---- Status

    def status(self, *, with_ranks: bool = True) -> Status:
        job, ranks = self._job, self._ranks() if with_ranks else []
        attempt = job.attempt.number if job.attempt else job.past[-1].number if job.past else 0
        return Status(_state_of(job), attempt, [self._status(rank, local) for local, rank in enumerate(ranks)])

    def _status(self, rank: Rank, local_rank: int) -> RankStatus:
        view, now, gpus = rank.view, time.monotonic(), self._gpus
        status = RankStatus(view.rank, view.pid, rank.steps, phase=view.phase, quiet=view.quiet)
        status.activity, status.updates, status.time = activity_of(view), view.updates, view.time
        status.doing = doing(status.activity)
        # The last entry before the window, so that steps slower than the window still have a rate.
        older = [entry for entry in rank.recent_steps if entry.at < now - _RATE_WINDOW]
        since = older[-1] if older else next(iter(rank.recent_steps), None)
        if since and now > since.at and view.alive:
            status.rate = (rank.steps - since.step) / (now - since.at)
        status.losses = [
            sample.loss if math.isfinite(sample.loss) else None
            for sample in rank.recent_steps
            if sample.loss is not None
        ]
        status.gpu = gpus[local_rank] if local_rank < len(gpus) else ""
        earlier = next((entry.time for entry in rank.recent_steps if entry.time), None)
        if view.alive and view.pid:
            status.cpu_seconds, status.memory = linux.cpu_seconds(view.pid), memory.resident(view.pid)
        if view.time and earlier and view.alive:
            recent = view.time.since(earlier)
            status.wait_share = recent.share("averaging") if view.joined and recent.total > _LEAST_FOR_A_SHARE else None
        return status

    # ---- Stacks

    def _send_stacks(self, ranks: list[Rank], topic: Topic, send: Send) -> None:
        answers = [RankStacks(rank.view.rank, note=_why_silent(rank, topic)) for rank in ranks]
        for answer, rank in zip(answers, ranks, strict=True):
            if not answer.note:
                answer.stacks, answer.variables = rank.stacks, rank.variables if topic == "locals" else []
        silent = [(a, r.probe.pid) for a, r in zip(answers, ranks, strict=True) if r.probe and r.probe.owes(topic)]

        def spy_on_silent() -> None:
            deadline = time.monotonic() + spy.WAIT
            for answer, pid in silent:
                if time.monotonic() < deadline and (frames := spy.python_frames(pid)):
                    answer.stacks = [Stack("main", frames)]

        if silent and spy.find():
            self._loop.in_thread(spy_on_silent, lambda _: send(Answer(ranks=answers)))
            return
        for answer, _ in silent:
            answer.note += "; install ddplaunch's py-spy extra to see where"
        send(Answer(ranks=answers))


def _profile_of(rank: Rank) -> RankProfile:
    note = _why_silent(rank, "profile")
    return RankProfile(rank.view.rank, Profile() if note else rank.profile, note)


def _why_silent(rank: Rank, topic: Topic) -> str:
    if not rank.view.alive:
        return "has exited"
    if rank.view.is_held:
        return "is held by the debugger"
    if rank.probe is None or not rank.is_probed:
        return "has no probe: it is starting, or is not a Python that we can see into"
    if rank.probe.owes(topic):
        return "is stopped" if rank.view.stopped else "does not answer: native code holds the GIL"
    return ""
