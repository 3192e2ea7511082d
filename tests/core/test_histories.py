"""Restart, stop and multi-node policy, as histories on a simulated clock with the real timings."""

import signal
from itertools import pairwise

import pytest
from simulation import Fate, World

from ddplaunch.core import commands as do
from ddplaunch.core import events
from ddplaunch.core.job import Phase
from ddplaunch.protocol import cluster, facts
from ddplaunch.protocol.verdicts import Policy

pytestmark = pytest.mark.fast
TRAINS = Fate(after=1000)


def rank_1_crashes(times=99, others=TRAINS, after=1.0):
    return lambda attempt, rank: Fate() if attempt >= times else Fate(after, 1) if rank == 1 else others


def alone(fates, **rules):
    world = World(fates=fates, **rules)
    return world, world.nodes[0]


def causes(node):
    return [type(fact) for fact in node.verdict.facts]


def test_a_healthy_job_gets_no_signal_and_no_word():
    world, node = alone(lambda *_: Fate(after=200), policy=Policy(hang_timeout=5))
    world.run()
    assert node.verdict.kind == "ok" and not node.said(do.SignalRanks | do.Say | do.Warn | do.CollectEvidence)


def test_a_crash_loop_slows_down_and_ends_when_the_restarts_are_spent():
    world, node = alone(rank_1_crashes(), max_restarts=5)
    world.run()
    assert [restart.delay for restart in node.said(do.AnnounceRestart)] == [0, 0.25, 0.5, 1, 1]
    assert [start.placement.attempt for start in node.said(do.StartRanks)] == [0, 1, 2, 3, 4, 5]
    assert (node.verdict.kind, node.verdict.ranks) == ("crash", [1])


def test_a_restart_can_succeed():
    world, node = alone(rank_1_crashes(times=1), max_restarts=3)
    world.run()
    assert [attempt.verdict.kind for attempt in node.reports[0].attempts] == ["crash", "ok"]


@pytest.mark.parametrize("phase", [Phase.TERMINATING, Phase.SWEEPING, Phase.BACKING_OFF])
def test_a_stop_between_attempts_cancels_the_restart_and_keeps_the_crash(phase):
    world, node = alone(rank_1_crashes(), max_restarts=3)
    node.on(phase, lambda: node.handle(events.Signalled(signal.SIGTERM)))
    world.run()
    assert len(node.said(do.StartRanks)) == 1 and causes(node) == [facts.Interrupted, facts.EarlierAttempt]


def test_a_survivor_cancels_the_restart():
    world, node = alone(rank_1_crashes(others=Fate(1000, is_unkillable=True)), max_restarts=3)
    world.run()
    assert len(node.said(do.StartRanks)) == 1 and node.reports[0].survivors == ["rank 0"]


def test_a_stop_does_not_wait_for_the_template():
    world, node = alone(None)
    node.template_takes = 100
    world.at(1, lambda: node.signal(signal.SIGINT))
    world.run()
    assert node.ended_at < 1.1 and node.verdict.exit_code == 130 and not node.said(do.StartRanks)


def test_a_rank_that_was_not_forked_starts_cold():
    world, node = alone(lambda _, rank: Fate(start="not forked" if rank else "fine"))
    world.run()
    assert node.said(do.StartCold) == [do.StartCold(1)] and node.verdict.kind == "ok"


@pytest.mark.parametrize(("ctrl_c_at", "swept_at"), [([5], 35), ([5, 5.01], 35), ([5, 7], 7)])
def test_a_rank_that_ignores_the_signal_lives_until_the_timeout_or_a_second_ctrl_c(ctrl_c_at, swept_at):
    world, node = alone(lambda *_: Fate(1000, obeys_signal=False))
    for moment in ctrl_c_at:
        world.at(moment, lambda: node.signal(signal.SIGINT))
    world.run()
    assert node.said(do.SignalRanks) == [do.SignalRanks([0, 1], signal.SIGINT)]
    assert node.times_of(do.Sweep)[0] == pytest.approx(swept_at, abs=0.2)


@pytest.mark.parametrize(("outwaits_saves", "signalled_at"), [(True, 101), (False, 31)])
def test_a_growing_save_holds_back_the_signal_unless_the_user_has_set_a_limit(outwaits_saves, signalled_at):
    world, node = alone(rank_1_crashes(others=Fate(1000, saves_for=100)), outwaits_saves=outwaits_saves)
    world.run()
    assert node.times_of(do.SignalRanks)[0] == pytest.approx(signalled_at, abs=0.5)
    assert node.said(do.Say) == [do.Say(facts.AwaitingSave("0.pt", has_had_ctrl_c=False))]


def test_a_frozen_keeper_is_killed_and_the_crash_stands():
    world, node = alone(rank_1_crashes(), max_restarts=1)
    node.on(Phase.AWAITING_SAVES, node.freeze_keeper)
    world.run()
    assert node.said(do.KillKeeper) and not node.living and (node.verdict.kind, node.verdict.ranks) == ("crash", [1])


def test_a_restart_waits_for_the_gpus_memory_but_not_for_ever():
    for held_until, restart_at, warnings in [(10, 10, 0), (1000, 31, 1)]:
        world, node = alone(rank_1_crashes(times=1), max_restarts=1, has_gpus=True)
        node.gpus_held_until = held_until
        world.run()
        assert node.times_of(do.StartRanks)[1] == pytest.approx(restart_at, abs=0.6)
        assert bool(node.said(do.Warn)) == bool(warnings)


def test_a_driver_that_hangs_is_waited_for_once():
    world, node = alone(rank_1_crashes(), max_restarts=2, has_gpus=True)
    node.gpus_answer = False
    world.run()
    assert len(node.said(do.CheckGpus)) == 1 and node.ended_at < 15


def test_all_nodes_restart_together_however_long_one_takes_to_stop():
    world = World(nodes=3, nproc=1, fates=rank_1_crashes(1, Fate(1000, saves_for=60)), max_restarts=1).run()
    assert [node.verdict.kind for node in world.nodes] == ["ok"] * 3


@pytest.mark.parametrize("blow", ["kill", "freeze"])
@pytest.mark.parametrize("phase", [Phase.TERMINATING, Phase.LEAVING, Phase.BACKING_OFF])
@pytest.mark.parametrize("struck", [0, 1])
def test_a_node_that_drops_out_before_a_restart_is_noticed(blow, phase, struck):
    world = World(nodes=2, nproc=1, fates=rank_1_crashes(others=Fate(1000)), max_restarts=1)
    victim, other = world.nodes[struck], world.nodes[1 - struck]
    blows = {"kill": victim.kill, "freeze": victim.freeze}
    victim.on(Phase.SWEEPING if (struck, phase) == (1, Phase.TERMINATING) else phase, blows[blow])
    world.run()
    assert other.verdict.kind == "node_lost" and other.ended_at < 1.5 + 17
    assert other.reports[0].attempts[0].verdict.kind == "crash"


@pytest.mark.parametrize("phase", [Phase.AWAITING_SAVES, Phase.SWEEPING, Phase.LEAVING, Phase.BACKING_OFF])
@pytest.mark.parametrize("struck", [0, 1])
@pytest.mark.parametrize("saves_for", [0, 60])
def test_a_signal_between_attempts_interrupts_every_node(phase, struck, saves_for):
    world = World(nodes=3, nproc=1, fates=rank_1_crashes(others=Fate(1000, saves_for=saves_for)), max_restarts=1)
    world.nodes[struck].on(phase, lambda: world.nodes[struck].handle(events.Signalled(signal.SIGTERM)))
    for node in world.run().nodes:
        assert (node.verdict.exit_code, node.verdict.launcher) == (143, f"n{struck}")
        assert len(node.said(do.StartRanks)) == 1 or phase is Phase.BACKING_OFF
        assert node.ended_at < saves_for + 3


@pytest.mark.parametrize(("signals", "ended_by"), [([signal.SIGTERM], 20), ([signal.SIGINT] * 2, 8.1)])
def test_a_node_that_is_stopped_between_attempts_does_not_wait_long_for_one_that_is_gone(signals, ended_by):
    world = finishing_at(Fate(1, 1), Fate(1000, saves_for=60), max_restarts=1)
    survivor = world.nodes[0]
    world.at(2, world.nodes[1].kill)
    for number, signum in enumerate(signals):
        world.at(3 + 5 * number, lambda signum=signum: survivor.signal(signum))
    world.run()
    assert survivor.verdict.kind == "interrupted" and survivor.ended_at < ended_by
    assert survivor.said(do.Say) == [do.Say(facts.StayingToTell(has_had_ctrl_c=signal.SIGINT in signals))]


def test_a_node_that_an_elastic_job_can_do_without_just_leaves_between_attempts():
    world = World(nodes=2, nproc=1, fates=rank_1_crashes(), max_restarts=1, min_nodes=1)
    leaver = world.nodes[1]
    leaver.on(Phase.SWEEPING, lambda: leaver.handle(events.Signalled(signal.SIGTERM)))
    world.run()
    assert leaver.verdict.kind == "interrupted" and len(leaver.said(do.Gather)) == 1


def test_a_signal_to_one_node_ends_all_at_once():
    world = World(nodes=3, fates=lambda *_: TRAINS)
    world.at(5, lambda: world.nodes[2].signal(signal.SIGTERM))
    world.run()
    assert all((node.verdict.kind, node.verdict.launcher) == ("interrupted", "n2") for node in world.nodes)
    assert world.now < 5.5


@pytest.mark.parametrize(("frozen", "seconds", "kind"), [([1], 12, "ok"), ([0], 12, "ok"), ([1], 20, "node_lost")])
def test_only_a_long_silence_loses_a_node(frozen, seconds, kind):
    world = World(nodes=2, fates=lambda *_: Fate(after=40))
    for node in frozen:
        world.at(5, lambda node=node: world.nodes[node].freeze(seconds))
    assert [node.verdict.kind for node in world.run().nodes] == [kind] * 2


def test_a_healthy_node_sends_only_summaries_and_no_more_of_them_in_a_long_wait():
    """Rank 1 is silent from its second minute on, under no limit."""
    world = World(nodes=2, nproc=1, fates=lambda _, rank: Fate(60, None) if rank else TRAINS, policy=Policy(10**6))
    world.at(290, lambda: world.nodes[0].signal(signal.SIGTERM))
    told = [(at, command.message) for at, command in world.run().nodes[1].commands if isinstance(command, do.TellAgent)]
    views = [(at, message) for at, message in told if isinstance(message, cluster.NodeView)]
    for begin, end in [(1, 60), (120, 290)]:
        sent = [(at, view) for at, view in views if begin < at < end]
        assert len(sent) > 10 and all(view.details is None for _, view in sent)
        assert min(later - earlier for (earlier, _), (later, _) in pairwise(sent)) >= 5


def finishing_at(*moments, **rules):
    """One rank on each node. A `Fate` may stand for a moment."""
    fates = [moment if isinstance(moment, Fate) else Fate(moment) for moment in moments]
    return World(nodes=len(fates), nproc=1, fates=lambda _, rank: fates[rank], **rules)


def test_by_default_a_finished_node_waits_for_the_verdict_however_long():
    world = finishing_at(Fate(1000, 7), 1).run(2000)
    assert [node.verdict.exit_code for node in world.nodes] == [7, 7]


@pytest.mark.parametrize(("timeout", "leaves_at"), [(20, 21), (0, 2.5)])
def test_a_finished_node_leaves_at_its_exit_barrier_timeout_and_is_not_missed(timeout, leaves_at):
    first, leaver, last = finishing_at(100, 1, 120, exit_barrier_timeout=timeout).run().nodes
    assert leaves_at <= leaver.ended_at < leaves_at + 1
    assert (causes(leaver), leaver.verdict.exit_code) == ([facts.LeftBeforeVerdict], 0)
    assert causes(first) == causes(last) == [facts.AllFinished] and first.ended_at < 121


def test_nodes_that_finish_within_the_timeout_share_one_verdict():
    for node in finishing_at(1, 10, 15, exit_barrier_timeout=20).run().nodes:
        assert causes(node) == [facts.AllFinished] and not node.said(do.Say)


def test_the_judge_and_the_stores_host_stay_past_the_timeout_and_say_why():
    world = finishing_at(1, 1, 100, exit_barrier_timeout=5)
    world.store_node = 1
    assert [causes(node) for node in world.run().nodes] == [[facts.AllFinished]] * 3
    for node in world.nodes[:2]:
        assert node.said(do.Say) == [do.Say(facts.StayingForOthers(serves_store=node.number == 1))]


@pytest.mark.parametrize(("fate", "kind", "by"), [(Fate(50, 7), "crash", 51), (Fate(50, None), "hang", 62)])
def test_a_node_that_has_left_neither_delays_a_verdict_nor_is_awaited_for_a_restart(fate, kind, by):
    world = finishing_at(1, 1, fate, exit_barrier_timeout=0, max_restarts=3, policy=Policy(hang_timeout=10)).run()
    for node in world.nodes[::2]:
        assert (node.verdict.kind, node.verdict.ranks) == (kind, [2]) and node.ended_at < by
        assert facts.NoRestartWithout(["n1"]) in node.verdict.facts and not node.said(do.AnnounceRestart)


@pytest.mark.parametrize(("min_nodes", "restarts"), [(2, True), (3, False)])
def test_an_elastic_job_restarts_without_a_node_that_has_left_if_enough_remain(min_nodes, restarts):
    world = finishing_at(1000, 1, Fate(50, 7), exit_barrier_timeout=5, max_restarts=1, min_nodes=min_nodes).run()
    assert bool(world.nodes[0].said(do.AnnounceRestart)) == restarts


def test_a_crash_as_a_node_asks_to_leave_either_restarts_it_too_or_ends_the_job():
    outcomes = set()
    for step in range(200):
        fates = [Fate(5.5 + step / 100, 7), Fate(1)]
        rules = {"exit_barrier_timeout": 5, "max_restarts": 1}
        world = World(2, 1, lambda attempt, rank, fates=fates: Fate() if attempt else fates[rank], step, **rules).run()
        outcomes.add(tuple((node.verdict.kind, len(node.said(do.StartRanks))) for node in world.nodes))
    assert outcomes == {(("ok", 2), ("ok", 2)), (("crash", 1), ("ok", 1))}


def test_a_newcomer_does_not_disturb_a_job_from_which_a_finished_node_has_left():
    world = finishing_at(100, 1, exit_barrier_timeout=5, min_nodes=1)
    world.at(50, lambda: world.nodes[0].send(cluster.Newcomer()))
    assert causes(world.run().nodes[0]) == [facts.AllFinished] and not world.nodes[0].said(do.SignalRanks)


@pytest.mark.parametrize(
    "broken",
    [
        "core.verdicts.is_troubled",
        "core.verdicts.interrupted",
        "core.judging.needs_histories",
        "core.judging.located",
        "core.judging.with_circumstances",
        "core.job.find_self_evident",
    ],
)
def test_a_fault_in_diagnosing_changes_no_outcome(monkeypatch, broken):
    monkeypatch.setattr(f"ddplaunch.{broken}", None)
    fates = [Fate(1, 7), Fate(1, None), TRAINS]
    world, node = alone(lambda attempt, _: fates[attempt], max_restarts=2, policy=Policy(hang_timeout=5))
    world.expects_faults = True
    world.at(50, lambda: node.signal(signal.SIGTERM))
    world.run()
    assert [attempt.verdict.exit_code for attempt in node.reports[0].attempts] == [7, 124, 143] and node.said(
        do.ShowFault
    )
