"""The core, driven through random histories of exits, signals, freezes, lost nodes and repeated messages."""

import functools
import math
import random
import signal

import pytest
from simulation import Fate, World

from ddplaunch.core import commands as do
from ddplaunch.core import events
from ddplaunch.core.job import Job, Phase
from ddplaunch.core.rules import Timings
from ddplaunch.protocol import facts
from ddplaunch.protocol.codec import Message, dumps, loads
from ddplaunch.protocol.verdicts import Policy

# Short, so that a history takes few ticks.
TIMINGS = Timings(
    look_in_trouble=0.25, evidence=5, lost=3, sweep=2, gpu_release_before_restart=1, silent_agent=30, idle_leftover=0.5
)
LIMIT = 90


def random_fate(seed, attempt, rank):
    dice = random.Random(f"{seed} {attempt} {rank}")
    return Fate(
        after=dice.uniform(0, 1.5),
        code=dice.choices([0, 1, -11, None], [12, 3, 1, 1])[0],
        obeys_signal=dice.random() > 0.1,
        saves_for=dice.choices([0, 0.2, 2], [20, 2, 1])[0],
        start=dice.choices(["fine", "not forked", "impossible"], [50, 3, 1])[0],
        is_unkillable=dice.random() < 0.005,
    )


def blows(node, dice):
    return [
        functools.partial(node.signal, signal.SIGTERM),
        functools.partial(node.signal, signal.SIGINT),
        functools.partial(node.signal, signal.SIGINT),
        functools.partial(node.signal, signal.SIGUSR1),
        functools.partial(node.send, events.StopAsked("stop_command")),
        functools.partial(node.freeze, dice.choice([0.5, 2, 8, math.inf])),
        node.kill,
        node.kill_agent,
        node.kill_keeper,
        node.freeze_keeper,
    ]


def random_world(seed):
    dice = random.Random(seed)
    world = World(
        nodes=dice.choice([1, 1, 2, 2, 3]),
        nproc=dice.choice([1, 2]),
        fates=functools.partial(random_fate, seed),
        seed=seed,
        noise=dice.choice([0, 0.2]),
        policy=Policy(hang_timeout=2),
        max_restarts=dice.choice([0, 1, 2]),
        shutdown_timeout=0.5,
        outwaits_saves=dice.random() < 0.5,
        has_gpus=dice.random() < 0.3,
        exit_barrier_timeout=dice.choice([math.inf, 0]),
        timings=TIMINGS,
    )
    for node in world.nodes:
        node.template_takes, node.gpus_answer = dice.uniform(0, 0.5), dice.random() > 0.1
        node.gpus_held_until = dice.choices([0, 3], [9, 1])[0]
        if dice.random() < 0.1:
            node.leftovers = lambda seconds: [events.Leftover(1, "upload", 10**6 * (seconds < 0.5))]
    for _ in range(dice.choice([0, 1, 1, 2, 3])):
        node = dice.choice(world.nodes)
        blow = dice.choice(blows(node, dice))
        if dice.random() < 0.5:  # or the short phases would seldom be hit
            node.on(dice.choice(list(Phase)), blow, dice.choice([0, 0.01]))
        else:
            world.at(dice.uniform(0, 3), blow)
    return world


def gist(verdict):
    return verdict.kind, verdict.ranks, verdict.facts[0], verdict.exit_code


def check(world):
    """The simulation itself asserts that the job ends in time, and that no rank starts after a stop."""
    for node in world.nodes:
        if node.job.phase is not Phase.DONE:
            assert node.is_killed or node.is_frozen
            continue
        (report,) = node.reports
        assert [f"rank {local}" for local in node.living] == report.survivors
        assert len(node.said(do.StartRanks)) == len(node.said(do.EndAttempt)) <= world.rules.max_restarts + 1
        if isinstance(report.verdict.facts[0], facts.LeftBeforeVerdict):
            check_early_leaver(node, world)
            continue
        if report.verdict.kind == "ok":
            assert all(process.code == 0 for member in world.nodes for process in member.processes.values())
        if world.rules.has_agent:
            check_agreement(node, world)


def check_early_leaver(node, world):
    store = node.agent.last_store
    assert node.number != 0 and all(process.code == 0 for process in node.processes.values())
    assert world.rules.exit_barrier_timeout == 0 and not (store.decision and store.decision.next == "restart")
    if not (node.was_frozen or node.agent.has_failed or world.nodes[0].was_frozen):
        lost = [
            report.verdict for member in world.nodes for report in member.reports if report.verdict.kind == "node_lost"
        ]
        assert not any(f"n{node.number}" in verdict.hosts for verdict in lost)


def check_agreement(node, world):
    store, shared, verdict = node.agent.last_store, node.job.round, node.verdict
    decision = store.decision if store and shared.placement else None
    is_cut_off = any(member.was_frozen or member.agent.has_failed for member in (node, world.nodes[0]))
    if decision and decision.next == "end" and not is_cut_off:
        assert gist(verdict) == gist(decision.verdict)
    else:  # it tells the last that it heard or proposed, why it left, or that the others are lost
        known = [gist(conclusion.verdict) for conclusion in (decision, shared.proposal) if conclusion]
        has_left = isinstance(verdict.facts[0], facts.Interrupted | facts.KeeperExited)
        assert gist(verdict) in known or has_left or verdict.kind == "node_lost"


@pytest.mark.parametrize("thousand", [pytest.param(0, marks=pytest.mark.fast), 1, 2])
def test_every_history_ends_in_time_with_one_verdict_and_nothing_left(thousand):
    kinds = set()
    for seed in range(thousand * 1000, (thousand + 1) * 1000):
        try:
            check(world := random_world(seed).run(LIMIT))
        except AssertionError as error:
            raise AssertionError(f"random_world({seed})") from error
        kinds |= {report.verdict.kind for node in world.nodes for report in node.reports}
    assert kinds == {"ok", "crash", "hang", "interrupted", "node_lost"}


@pytest.mark.fast
def test_a_history_can_be_stored_at_any_point_and_replayed_to_the_same_verdict():
    for seed in range(200):
        world = random_world(seed).run(LIMIT)
        node, job = world.nodes[-1], Job(world.rules)
        stored_at = random.Random(seed).randrange(len(node.history) or 1)
        for position, (now, event) in enumerate(node.history):
            job = loads(Job, dumps(job)) if position == stored_at else job
            job.handle(loads(Message, dumps(event)), now)
        assert (job.phase, job.verdict) == (node.job.phase, node.job.verdict), seed
