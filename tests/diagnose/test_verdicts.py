"""The verdicts as pure functions. The recorder's entries are shaped like those in tests/stored/recorder."""

import json
import math
from dataclasses import replace
from itertools import permutations

import pytest
from hypothesis import strategies as st
from seeded import given

from ddplaunch.checks.catalog import findings
from ddplaunch.checks.time.judge import straggler
from ddplaunch.core.restart import Backoff, may_restart
from ddplaunch.core.verdicts import judge
from ddplaunch.diagnose.errors import KNOWN_ERRORS, classify, known_errors
from ddplaunch.diagnose.places import located
from ddplaunch.diagnose.progress import ProgressClock, Traffic
from ddplaunch.probe.torch_api.backends import Dump, LegacyNccl
from ddplaunch.probe.torch_api.entries import Host, Registered
from ddplaunch.probe.torch_api.recorder import Recorder
from ddplaunch.protocol.cluster import NodeView
from ddplaunch.protocol.codec import decode, dumps
from ddplaunch.protocol.facts import SignalContext
from ddplaunch.protocol.frames import Frame, Stack
from ddplaunch.protocol.observations import AT_ONCE, Call, Ending, Evidence, NanEvidence, Pass, RankView, Transition
from ddplaunch.protocol.verdicts import Policy
from ddplaunch.render.advice import FOR_KNOWN_ERRORS
from ddplaunch.render.facts import words_for
from ddplaunch.render.last_screen import render
from ddplaunch.render.wording import word_finding, word_places, word_verdict
from ddplaunch.runs.report import Report
from ddplaunch.runtime.nodes.withheld import Withheld
from ddplaunch.words import number_ranges

pytestmark = pytest.mark.fast
AUTO = Policy()
ON_NAN = {"parameters": ["weight"], "updates_on_nan": 5, "seconds_on_nan": 3.0}
WATCHDOG = (
    "[rank0]:[E ProcessGroupNCCL.cpp:685] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=8, OpType=ALLREDUCE, NumelIn=10, NumelOut=10, Timeout(ms)=600000) ran for 600012 milliseconds"
)
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4711"


def entry(seq, name="all_reduce", numel=10, state="completed", group="0", **more):
    return {
        "process_group": [group, "default_pg"],
        "collective_seq_id": seq,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[numel]],
        "input_dtypes": ["Float"],
        "state": state,
        "retired": False,  # the watchdog has not been round yet
        "pg_id": int(group),
        "p2p_seq_id": 0,
        "timeout_ms": 600_000,
        **more,
    }


def nccl_rank(rank, *entries, done=7, world=2, quiet=5.0, busy=True, call=None, **fields):
    """By default it spins in `loss.item()`, with no frame of torch.distributed on its stack."""
    recorded = [entry(seq) for seq in range(1, done + 1)] + list(entries)
    recorded = [record | {"record_id": number, "time_created_ns": number} for number, record in enumerate(recorded)]
    adapter, dump, host = LegacyNccl(Recorder("")), Dump(recorded, None), Host(world)
    registered = [Registered("0", list(range(world)), timeout=600), Registered("1", [0, 1], timeout=600)]
    used = [registration for registration in registered if dump.entries_of(registration.name)]
    groups = [
        adapter.group(adapter.operations(dump, registration, host), dump, registration, host) for registration in used
    ]
    stack = Stack("main", [Frame("/a/train.py", 90 + rank % 2, "main", "print(loss.item())", True)])
    evidence = Evidence([stack], world, groups=groups, counts_transfers=True, call=call, still=quiet, busy=busy)
    return RankView(rank, **{"quiet": quiet, "joined": True, "backwards": done, "evidence": evidence} | fields)


def pending(seq=8, name="all_reduce", numel=10, **more):
    return entry(seq, name, numel, "scheduled", **more)


def outcome(views, policy=AUTO, waited=10.0):
    """It must be the same between nodes, where the views have no text."""
    without_text = Withheld().withhold(NodeView([], list(views))).details
    verdicts = (judge(rank_views, policy, waited, answered=True) for rank_views in (views, without_text))
    alone, shared = (verdict and (verdict.kind, verdict.ranks) for verdict in verdicts)
    assert shared == alone
    return alone


def test_nccl_mismatch_behind_a_host_that_ran_ahead():
    ahead = [pending(seq) for seq in range(8, 200)]
    views = [
        nccl_rank(0, *ahead, world=3),
        nccl_rank(1, pending(8, "broadcast"), world=3),
        nccl_rank(2, *ahead, world=3),
    ]
    assert outcome(views) == ("desync", [1])


def test_an_nccl_barrier_is_an_all_reduce_of_one_float():
    barrier = nccl_rank(1, pending(8, "all_reduce_barrier", 1), call=Call("collective", "barrier"))
    assert outcome([nccl_rank(0, pending()), barrier])[0] == "desync"
    assert outcome([nccl_rank(0, pending(numel=1)), barrier]) is None


def test_a_dead_nccl_peer_raises_nothing():
    assert outcome([nccl_rank(0, pending()), nccl_rank(1, exit_code=0)]) == ("desync", [1])
    assert outcome([nccl_rank(0, pending()), nccl_rank(1, entry(8), exit_code=0)]) is None


def test_a_slow_device_is_no_deadlock():
    assert (
        outcome([nccl_rank(0, pending(), pending(9, "broadcast"), quiet=300), nccl_rank(1, pending(), quiet=300)])
        is None
    )


def test_a_gap_in_the_numbers_proves_nothing():
    """Rank 1 captured a collective in a graph, which took a number and left no entry."""
    assert outcome([nccl_rank(0, entry(8), pending(9)), nccl_rank(1, pending(9, "broadcast"))]) is None


def test_a_send_does_not_hide_a_mismatch():
    send = entry(7, "send 0->1", p2p_seq_id=1)
    assert outcome([nccl_rank(0, send, pending(p2p_seq_id=1)), nccl_rank(1, pending(8, "broadcast"))])[0] == "desync"


def test_a_rank_in_destroy_process_group_waits_for_its_peers():
    def views(*entries, quiet):
        leaving = nccl_rank(1, quiet=900, beats=5, call=Call("leaving", "destroy_process_group"))
        leaving.evidence.has_left = True
        return [nccl_rank(0, *entries, quiet=quiet), leaving]

    assert outcome(views(quiet=0), Policy(5)) is None
    assert outcome(views(pending(), quiet=2)) == ("desync", [1])


def awaited(view):
    """As if each of its operations had been called without `async_op`."""
    for group in view.groups:
        for operation in (*group.collectives, *group.transfers):
            operation.awaited = AT_ONCE
    return view


def test_a_circle_on_the_gpus_needs_calls_that_are_known_to_be_waited_for():
    def views(quiet):
        both = [pending(), pending(1, group="1")]
        return [nccl_rank(0, *both, quiet=quiet), nccl_rank(1, *both[::-1], quiet=quiet)]

    assert outcome(views(100)) is None
    assert outcome(list(map(awaited, views(4)))) is None
    assert outcome(list(map(awaited, views(6)))) == ("desync", [0, 1])


@given(st.data())
def test_gpus_at_any_points_of_one_program_with_transfers_are_never_stopped(data):
    """Each host is at or ahead of its GPU, and a GPU is past an operation only once all its members have got to it."""
    kinds = [("0", (0, 1, 2), False), ("1", (0, 1), False), *(("0", pair, True) for pair in permutations(range(3), 2))]
    program = data.draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=10))
    hosts = [data.draw(st.integers(0, len(program))) for _ in range(3)]
    finished = data.draw(st.integers(0, min(hosts)))
    views = []
    for rank, end in enumerate(hosts):
        entries, collectives, transfers = [], {"0": 0, "1": 0}, 0
        for step, (group, members, is_transfer) in enumerate(program[:end]):
            if rank in members:
                collectives[group] += not is_transfer
                transfers += is_transfer
                source, target = members[:2]
                name = f"send {source}->{target}" if rank == source else f"recv {target}<-{source}"
                state = "completed" if step < finished else "scheduled"
                name, number = (name if is_transfer else "all_reduce"), transfers * (group == "0")
                entries.append(entry(collectives[group], name, 1 << 20, state, group, p2p_seq_id=number))
        views.append(awaited(nccl_rank(rank, *entries, done=0, world=3, quiet=500, call=Call("device", "read"))))
    assert outcome(views) is None


def test_a_rank_that_has_only_just_been_asked_where_it_is_is_not_blamed_for_a_hang():
    def views(owes_answer):
        return [nccl_rank(0, evidence=None, owes_answer=owes_answer), nccl_rank(1, busy=False)]

    assert outcome(views(owes_answer=True), Policy(3)) is None
    assert outcome(views(owes_answer=False), Policy(3)) == ("hang", [0, 1])


def test_auto_stops_only_once_torchs_timeout_is_well_past():
    def views(quiet):
        return [nccl_rank(0, pending(), quiet=quiet), nccl_rank(1, quiet=quiet, busy=False)]

    assert not findings(views(59), AUTO)
    (warning,) = findings(views(61), AUTO)
    assert [(place.ranks, place.doing) for place in word_places(warning.places)] == [
        ([1], "idle"),
        ([0], "waiting in all_reduce #8"),
    ]
    assert outcome(views(629)) is None
    assert outcome(views(631)) == ("hang", [1])
    assert outcome(views(10**6), Policy(math.inf)) is None
    assert not findings([replace(view, longest_gap=100) for view in views(200)], AUTO)


def test_nccls_watchdog_aborts_the_waiter_and_the_awaited_is_blamed():
    aborted = nccl_rank(0, pending(), exit_code=-6, tail=WATCHDOG)
    assert outcome([aborted, nccl_rank(1, quiet=600)]) == ("hang", [1])


def test_a_rank_that_its_own_watchdog_is_ending_is_not_blamed():
    aborted, ending = nccl_rank(0, pending(), exit_code=-6, tail=WATCHDOG), nccl_rank(1, evidence=None, tail=WATCHDOG)
    assert outcome([aborted, ending], waited=0.1) is None
    assert outcome([aborted, ending]) == ("hang", [0, 1])
    assert outcome([aborted, ending, nccl_rank(2, quiet=600)]) == ("hang", [2])


def test_what_a_rank_raises_after_the_watchdog_is_not_the_cause():
    error = "RuntimeError: DDP expects same model across all ranks"
    garbled = nccl_rank(0, pending(), raised=True, ending=Ending("raised", 1, error, error), tail=WATCHDOG + error)
    assert outcome([garbled, nccl_rank(1, quiet=600)]) == ("hang", [1])


@pytest.mark.parametrize("entries", [[pending(1)], []], ids=["in the kernel", "in NCCL's set-up"])
def test_a_first_collective_that_never_ends_is_the_transports_fault(entries):
    views = [nccl_rank(rank, *entries, done=0, quiet=45, call=Call("collective", "barrier")) for rank in range(2)]
    (warning,) = findings(views, AUTO)
    report, _ = word_finding(warning)
    assert "--nccl-p2p-off" in report.fix and "ddplaunch doctor" in report.fix
    assert outcome(views) is None


def test_the_transport_is_blamed_while_one_watchdog_is_a_moment_behind_the_other():
    aborted = nccl_rank(0, pending(1), done=0, exit_code=-6, tail=WATCHDOG)
    logging = nccl_rank(1, pending(1), done=0, quiet=0.0, tail=WATCHDOG)
    assert judge([aborted, logging], AUTO, 0.1, answered=True).facts[0].tag == "first_collective_stuck"


def test_beats_ask_for_ten_minutes_or_ten_gaps():
    def views(quiet, gap):
        return [RankView(0, beats=5, quiet=quiet, longest_gap=gap), RankView(1, beats=9)]

    assert [outcome(views(*case)) for case in [(599, 1), (601, 1), (601, 100), (1001, 100)]] == [
        None,
        ("hang", [0]),
    ] * 2


def test_an_idle_rank_that_nobody_waits_for_is_no_hang():
    assert outcome([RankView(0), RankView(1, quiet=999)], Policy(5)) is None


def failed(rank, text, order):
    return RankView(
        rank, raised=True, failure_order=order[0], ended_at=order[1], ending=Ending("raised", 1, text, text)
    )


def test_the_first_cause_is_by_arrival_and_never_by_another_hosts_clock():
    views = [failed(0, CLOSED, [1, 1.0]), failed(1, "KeyError", [3, 2.0]), failed(2, "OSError", [2, 9999.0])]
    verdict = judge(views, AUTO)
    assert (verdict.ranks, verdict.victims) == ([2], [0])


def test_a_victim_whose_forward_pass_failed_has_skipped_nothing():
    forward, backward = Pass("forward"), Pass("backward")
    transitions = [Transition(forward, backward, 5, 0, 4), Transition(backward, forward, 5, 0, 4)]
    in_forward = replace(failed(0, CLOSED, [0, 1.0]), exit_code=1, forwards=6, backwards=5, transitions=transitions)
    in_forward.ending.frames = [Frame("/site-packages/torch/nn/modules/module.py", 1, "_call_impl")]
    in_backward = replace(failed(2, CLOSED, [0, 2.0]), forwards=6, backwards=6, transitions=transitions)
    leaver = RankView(1, exit_code=0, forwards=5, backwards=5, transitions=transitions)
    assert outcome([in_forward, leaver, in_backward]) == ("desync", [1])


def test_a_victim_waits_for_its_cause():
    views = [failed(0, CLOSED, [0, 1.0]), RankView(1)]
    assert outcome(views, waited=0.1) is None
    assert outcome(views, waited=9) == ("crash", [0])


def test_nan_is_traced_to_the_rank_whose_loss_it_was():
    poisoned = RankView(0, nan=NanEvidence(5, "gradient", **ON_NAN))
    assert outcome([poisoned, RankView(1, nan=NanEvidence(5, "loss"))]) == ("nan", [1])
    assert outcome([RankView(1, nan=NanEvidence(5, "loss"))]) is None


@pytest.mark.parametrize(
    ("seen", "has_ended", "stops", "warning"),
    [
        (ON_NAN, False, True, None),
        (ON_NAN | {"seconds_on_nan": 0.5}, False, False, None),
        (ON_NAN | {"seconds_on_nan": 0.5}, True, True, None),
        (ON_NAN | {"updates_on_nan": 1}, True, False, "ended with them"),
        (ON_NAN | {"is_rate_rising": True}, False, False, None),
        (ON_NAN | {"is_rate_rising": True}, True, False, "ended with them"),
        (ON_NAN | {"has_sound_model": True}, False, False, "trains other models too"),
        ({"streak": 99}, True, False, None),
        ({"is_reported": True}, False, True, None),
    ],
)
def test_nan_stops_only_a_job_that_is_lost(seen, has_ended, stops, warning):
    views = [RankView(0, nan=NanEvidence(5, "loss", **seen), ending=Ending("returned") if has_ended else None)]
    assert (outcome(views) == ("nan", [0])) == stops
    assert [warning in word_finding(finding)[1] for finding in findings(views, AUTO)] == [True] * bool(warning)
    lenient = Policy(stop_on_nan=False)
    assert outcome(views, lenient) is None and bool(findings(views, lenient)) == bool(stops or warning)


def circle():
    return [
        replace(nccl_rank(rank, call=Call("p2p", "recv", 1 - rank), done=0, quiet=20.0), is_hooked=True)
        for rank in range(2)
    ]


@pytest.mark.parametrize(
    ("files", "is_proof"),
    [
        (["/lib/python3.12/threading.py"], False),
        (["/lib/python3.12/threading.py", "/site-packages/grpc/_server.py"], False),
        (["/home/rich/lib/python3.12/site-packages/grpc/_server.py"], False),
        (["/site-packages/tqdm/contrib/concurrent.py", "/a/train.py"], False),
        (["/lib/python3.12/threading.py", "/site-packages/tqdm/_monitor.py", "/lib/python3.12/threading.py"], True),
        (["/site-packages/torch/utils/data/_utils/pin_memory.py"], True),
        (["/lib/python3.12/concurrent/futures/thread.py"], True),
    ],
)
def test_a_circle_is_no_proof_while_another_thread_could_break_it(files, is_proof):
    views = circle()
    frames = [Frame(file, 1, "_worker", user=file == "/a/train.py") for file in files]
    views[0].evidence.stacks.append(Stack("other", frames))
    assert outcome(views) == (("desync", [0, 1]) if is_proof else None)


@pytest.mark.parametrize(("timeout", "is_proof"), [(5, True), (20, False), (60, False), (61, True)])
def test_a_short_timeout_gets_its_chance_to_fire(timeout, is_proof):
    views = circle()
    views[1].evidence.shortest_timeout = timeout
    assert outcome(views) == (("desync", [0, 1]) if is_proof else None)


def test_ranks_that_met_at_different_stores_are_not_compared():
    views = circle()
    views[0].evidence.store, views[1].evidence.store = "29500", "29501"
    assert outcome(views) is None


@given(st.data())
def test_ranks_at_any_points_of_one_program_are_never_stopped(data):
    operations = st.tuples(
        st.sampled_from(["all_reduce", "broadcast", "all_gather"]), st.integers(1, 3), st.sampled_from("01")
    )
    program, numbers = [], {"0": 0, "1": 0}
    for name, numel, group in data.draw(st.lists(operations, min_size=1, max_size=8)):
        numbers[group] += 1
        program.append((numbers[group], name, numel, group))
    reached = [data.draw(st.integers(0, len(program))) for _ in range(3)]
    views = []
    for rank, end in enumerate(reached):
        entries = [
            entry(
                seq, name, numel, "completed" if step < min(reached[: 3 if group == "0" else 2]) else "scheduled", group
            )
            for step, (seq, name, numel, group) in enumerate(program[:end])
            if group == "0" or rank < 2
        ]
        call = Call("collective", "all_reduce") if any(e["state"] == "scheduled" for e in entries) else None
        views.append(nccl_rank(rank, *entries, done=0, world=3, quiet=data.draw(st.floats(0, 600)), call=call))
    assert outcome(views) is None


@given(st.integers(3, 40), st.data())
def test_the_one_stuck_rank_is_found_in_any_order_and_over_the_wire(world, data):
    stuck = data.draw(st.integers(0, world - 1))
    views = [nccl_rank(rank, *[pending()] * (rank != stuck), world=world, quiet=20) for rank in range(world)]
    views = [decode(RankView, json.loads(dumps(view))) for view in data.draw(st.permutations(views))]
    assert outcome(views, Policy(10)) == ("hang", [stuck])
    views[0].paused = True
    assert outcome(views, Policy(10)) is None


def test_thousands_of_ranks_fit_one_screen():
    views = [
        nccl_rank(rank, *[pending()] * (rank % 7 > 0), world=4096, quiet=20, host=f"n{rank // 8}")
        for rank in range(4096)
    ]
    verdict = located(judge(views, Policy(10)), views, everyone=True)
    assert len(render(Report(124, word_verdict(verdict)), width=80).splitlines()) <= 24


def test_what_counts_as_progress():
    def quiet_after(**per_second):
        clock = ProgressClock(0)
        for now in range(11):
            clock.see_traffic(Traffic(**{"output": 0} | {name: rate * now for name, rate in per_second.items()}), now)
        return clock.quiet

    assert quiet_after() == quiet_after(output=50, written=50) == quiet_after(main_read=100, everything=100) == 10
    assert quiet_after(output=50) == quiet_after(main_written=1) == quiet_after(everything=10**6) == 0


def test_restarts_and_backing_off():
    kinds = ["ok", "crash", "hang", "desync", "nan", "interrupted", "node_lost"]
    assert [kind for kind in kinds if may_restart(kind, 1, on_nan=False)] == ["crash", "hang", "desync"]
    assert not may_restart("crash", 0, on_nan=True)
    backoff, delays = Backoff(), []
    for lasted in [1] * 9 + [3600]:
        backoff.note(lasted, trained=False)
        delays.append(backoff.delay)
    assert delays == [0, 0.25, 0.5, 1, 2, 4, 8, 10, 10, 0]


def test_hints():
    def explain_signal(*context):
        return words_for(SignalContext(*context), [0]).details

    assert all(known_errors(f"RuntimeError: {needle}.") == [name] for needle, name in KNOWN_ERRORS.items())
    assert set(KNOWN_ERRORS.values()) == set(FOR_KNOWN_ERRORS)
    assert [classify(text) for text in (CLOSED, WATCHDOG, "ConnectionResetError: Connection reset by peer")] == [
        "gone",
        "timeout",
        "own",
    ]
    assert "ran out of memory" in explain_signal("SIGKILL", 1, 0, 0)[0]
    assert "ran out of memory" not in explain_signal("SIGKILL", 0, 0, 0)[0]
    assert "--shm-size" in explain_signal("SIGBUS", 0, 60 << 20, 64 << 20)[0]


def test_stragglers_and_ranges():
    assert straggler({0: 0.75, 1: 0.25, 2: 0.75}) == (1, 0.5)
    assert straggler({0: 0.5, 1: 0.4}) is None
    assert number_ranges([7, 0, 2, 3, 4]) == "0,2-4,7"


def test_a_mismatch_waits_a_moment_for_the_last_member_to_show():
    def views(quiet):
        shown = [
            nccl_rank(rank, pending(8, name), world=3, quiet=quiet)
            for rank, name in enumerate(["broadcast", "all_reduce"])
        ]
        return [*shown, RankView(2, joined=True)]

    assert outcome(views(2)) is None
    assert outcome(views(3))[0] == "desync"
