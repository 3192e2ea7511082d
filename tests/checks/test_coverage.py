"""A check has held only if it has looked at the whole run. The views are what ranks would send of a made-up job."""

import itertools

import pytest
from hypothesis import strategies as st
from seeded import given

from ddplaunch.checks import catalog
from ddplaunch.checks.data.records import EpochStart, Sharding, TrainedLoader
from ddplaunch.checks.replicas.judge import check_replicas
from ddplaunch.checks.replicas.records import Replica, Unwrapped, WeightSample
from ddplaunch.checks.replicas.sampling import sampled_updates
from ddplaunch.checks.saves.records import Moment, SavedFiles
from ddplaunch.protocol import facts
from ddplaunch.protocol.checks import CheckResult
from ddplaunch.protocol.observations import Ending, RankView
from ddplaunch.protocol.verdicts import Policy, Verdict

pytestmark = pytest.mark.fast


def summed_up(observations, updates, policy=None):
    views = [
        RankView(rank, updates=updates, world=2, is_hooked=True, observations=[observations[rank]]) for rank in (0, 1)
    ]
    return catalog.summed_up(Verdict.of("ok", [], facts.AllFinished()), views, policy or Policy())


def state(kind, observations, updates):
    return next(coverage.state for coverage in summed_up(observations, updates).coverage if coverage.kind == kind)


def replica(rank, updates, turns, wrong_from, wrong_tensor, heard_until):
    """The tensors take turns, and only the last sample has them all. What is sent after `heard_until` is lost."""

    def sample(update, tensors, **more):
        error = rank and update >= wrong_from and wrong_tensor in tensors
        return WeightSample(update, hash(tensors), [update + 1e3 * error], [1e-6], [0.1], 0, 0, **more)

    due = itertools.takewhile(
        lambda update: update <= min(updates, heard_until), [0, *itertools.islice(sampled_updates(), 60)]
    )
    samples = [sample(update, (at % turns,), is_whole=turns == 1) for at, update in enumerate(due)]
    record = Replica("0", [], samples, [], None, None, 0, False, updates=samples[-1].update, until=0)
    if heard_until >= updates:
        last = sample(updates, tuple(range(turns)), is_late=True)
        record.samples = [
            *(earlier for earlier in samples if (earlier.update, earlier.layout) != (updates, last.layout)),
            last,
        ]
        record.updates = record.until = updates
    del record.samples[2:-10]
    return record


@given(st.data(), st.integers(1, 5000), st.integers(1, 6))
def test_replicas_that_part_at_any_update_in_any_tensor_have_not_held(data, updates, turns):
    wrong_from, tensor = data.draw(st.integers(1, updates)), data.draw(st.integers(0, turns - 1))
    heard = [data.draw(st.just(updates) | st.integers(0, updates)) for _ in range(2)]
    wrong = [replica(rank, updates, turns, wrong_from, tensor, heard[rank]) for rank in (0, 1)]
    assert state("replicas_differ", wrong, updates) != "held"
    sound = [replica(rank, updates, turns, updates + 1, tensor, heard[rank]) for rank in (0, 1)]
    assert (state("replicas_differ", sound, updates) == "held") == (min(heard) == updates)


def test_replicas_whose_sums_meet_by_chance_still_differ():
    def view(rank):
        sums = {0: 0.0, 1: 1.0 + rank, 8: 4.0 + rank, 24: 9.0 + rank / 100, 128: 20.0 + rank, 192: 30.0 + rank}
        samples = [
            WeightSample(update, 0, [total], [1e-6], [0.1], update, 0, is_averaged=not update)
            for update, total in sums.items()
        ]
        record = Replica("0", [], samples, [], None, None, 0, False, updates=192)
        return RankView(rank, updates=192, world=2, observations=[record])

    (finding,) = check_replicas([view(0), view(1)], Policy()).findings
    assert (finding.kind, finding.facts[0].cause) == ("replicas_differ", "past_wrapper")


def loader(rank, epochs, repeated, heard_until):
    record = TrainedLoader("train.py:3", None, [], Sharding(2, rank, 64, 0, None), True, True)
    in_a_row = 0
    for epoch in range(min(epochs, heard_until)):
        in_a_row = in_a_row + 1 if epoch in repeated else 0
        record.epochs, record.repeats = epoch + 1, max(record.repeats, in_a_row)
        record.reshuffled += epoch > 0 and not in_a_row
        record.starts[epoch] = EpochStart(1 + rank + 2 * record.reshuffled, 0, 0)
    record.until = 8 * epochs if heard_until >= epochs else 0
    return record


@given(st.data(), st.integers(2, 40))
def test_an_order_that_repeats_in_any_epoch_has_not_held(data, epochs):
    first = data.draw(st.integers(1, epochs - 1))
    repeated = range(first, data.draw(st.integers(first + 1, epochs)))
    heard = [data.draw(st.just(epochs) | st.integers(1, epochs)) for _ in range(2)]
    assert (
        state("never_reshuffled", [loader(rank, epochs, repeated, heard[rank]) for rank in (0, 1)], 8 * epochs)
        != "held"
    )
    sound = [loader(rank, epochs, (), heard[rank]) for rank in (0, 1)]
    assert (state("never_reshuffled", sound, 8 * epochs) == "held") == (min(heard) == epochs)


@given(st.data(), st.integers(1, 30), st.integers(1, 30))
def test_a_file_that_all_save_at_any_time_has_not_held(data, saves, room):
    shared = data.draw(st.integers(0, saves - 1))
    paths = [[(f"{at}" if at == shared else f"{at}.{rank}", at) for at in range(saves)] for rank in (0, 1)]
    records = [
        SavedFiles({path: [Moment(at, 0, False)] for path, at in own[-room:]}, {}, saves > room) for own in paths
    ]
    assert state("shared_file", records, saves) == ("found" if shared >= saves - room else "partly")


@pytest.mark.parametrize(("heard_until", "kind"), [(100, "ok"), (50, "finding"), (0, "finding")])
def test_a_required_check_must_have_held(heard_until, kind):
    records = [replica(rank, 100, 1, 101, 0, heard_until) for rank in (0, 1)]
    assert summed_up(records, 100, Policy(requires=("replicas_differ",))).kind == kind


def test_a_load_that_only_one_rank_has_told_of_yet_is_no_cause():
    records = [replica(rank, 5, 1, 1, 0, heard_until=4) for rank in (0, 1)]
    records[0].loads = 1  # as in MAML, just after the inner loop is undone
    assert state("replicas_differ", records, 5) != "found"


def unwrapped_job(
    *, starts_equal=True, is_sharded=True, savers=(), updates=32, is_over=True, takes_state=True, **record
):
    """Two ranks without a wrapper, whose weights drift apart. A keyword of the record's is given for rank 1."""
    views = []
    for rank in (0, 1):
        sums = {update: update * (1 + rank) + (0 if starts_equal else rank) for update in (0, 1, 16, updates)}
        samples = [WeightSample(update, 0, [total], [1e-6], [], 0, 0) for update, total in sums.items()]
        seen = Unwrapped(samples, shard=rank if is_sharded else None, is_reshuffled=True, **(record if rank else {}))
        seen.first_save = 1 + rank if rank in savers else 0
        seen.has_taken_state = takes_state and rank in savers
        ending = Ending("returned") if is_over else None
        views.append(RankView(rank, updates=updates, world=2, ending=ending, observations=[seen]))
    return views


@pytest.mark.parametrize(
    ("job", "levels"),
    [
        ({}, ["warning"]),
        ({"starts_equal": False, "savers": [0]}, ["warning"]),
        ({"savers": [0], "is_over": False, "updates": 1024}, ["warning"]),
        ({"savers": [0], "is_over": False}, ["note"]),  # it may yet average
        ({"starts_equal": False}, ["note"]),  # an ensemble
        ({"starts_equal": False, "savers": [0], "takes_state": False}, ["note"]),  # which saves its predictions
        ({"is_sharded": False, "savers": [0]}, ["note"]),  # a fold on each rank
        ({"savers": [0, 1]}, []),
        ({"settings": 1}, []),
        ({"may_move_weights": True}, []),
        ({"steps_sampled": 4, "steps_with_exchange": 4}, []),  # a pipeline
    ],
)
def test_unwrapped_weights_that_differ_are_a_warning_only_if_one_model_is_meant(job, levels):
    found = catalog.findings(unwrapped_job(**job), Policy())
    assert [finding.level for finding in found if finding.kind == "replicas_differ"] == levels


def test_unwrapped_weights_that_are_averaged_last_are_identical_at_the_end():
    views = unwrapped_job()
    for view in views:
        view.observations[0].samples[-1].sums = [48]
    assert check_replicas(views, Policy()) == CheckResult("partly", "replicas identical at the end")


@pytest.mark.parametrize(
    ("flags", "named"), [({}, "--strict"), ({"smoke": True}, "--smoke"), ({"has_checks": True}, "--check")]
)
def test_a_finding_that_stops_the_job_names_the_flag_that_was_passed(flags, named):
    policy = Policy(stops_at=["replicas_differ"], **flags)
    assert catalog.stop_for(catalog.findings(unwrapped_job(), policy), policy).facts[-1].flag == named


def test_only_what_the_user_can_act_on_is_shown_as_not_checked():
    coverage = summed_up([loader(rank, 1, (), 1) for rank in (0, 1)], 8).coverage
    unchecked = {check.kind: check.is_shown for check in coverage if check.state == "not_checked"}
    assert unchecked.pop("never_reshuffled") and unchecked and not any(unchecked.values())
