"""Where the time and the memory go."""

import json
import random

import pytest
from harness import DDP, until

from ddplaunch.checks.time.judge import find_slowness
from ddplaunch.checks.time.records import SIGNS, START_UP, HotLines
from ddplaunch.checks.time.timeline import Timeline
from ddplaunch.diagnose.memory import MemorySample, threatening_rate
from ddplaunch.protocol import ring
from ddplaunch.protocol.frames import Frame
from ddplaunch.protocol.observations import RankView
from ddplaunch.protocol.ring import Event
from ddplaunch.protocol.time_split import USES, HotLine, TimeSplit
from ddplaunch.protocol.verdicts import Activity, Policy
from ddplaunch.reaper.memory import headroom
from ddplaunch.render import screen
from ddplaunch.render.top import draw
from ddplaunch.render.wording import word_finding
from ddplaunch.runs.sampler import RankSample, Sample

MB, GB = 1 << 20, 1 << 30


def job_of(*ranks, seconds=60, steps=100, updates=100):
    views = []
    for number, shares in enumerate(ranks):
        shares = {"compute": 1 - sum(shares.values()), **shares}
        lines = [
            HotLine(use, Frame("train.py", USES.index(use), "main"), share, steps) for use, share in shares.items()
        ]
        split = TimeSplit([shares.get(use, 0) * seconds for use in USES])
        counts = {"forwards": 100, "backwards": 100, "updates": updates}
        views.append(RankView(number, joined=True, time=split, observations=[HotLines(lines, 0, True)], **counts))
    return views


@pytest.mark.fast
@pytest.mark.parametrize(
    ("views", "expected", "says"),
    [
        (job_of({"data": 0.25, "averaging": 0.2}, {"data": 0.05, "averaging": 0.28}), [], ""),
        (job_of({"data": 0.5}, {"data": 0.5}), [("slow_data", [0, 1])], "num_workers"),
        (job_of({"data": 0.28, "averaging": 0.2}, {"data": 0.2, "averaging": 0.28}), [("slow_data", [0, 1])], "num_w"),
        (job_of({"data": 0.5}, {"data": 0.5}, seconds=9), [], ""),
        (job_of({"averaging": 0.6}, {"data": 0.6}, {"averaging": 0.6}), [("slow_rank", [1])], "waiting for data"),
        (job_of({"averaging": 0.6}, {}), [("slow_rank", [1])], "computing"),
        (job_of({}, {"other": 0.6}, {}), [("slow_rank", [1])], "outside the model"),
        (job_of({"other": 0.8}, {"averaging": 0.8}, steps=1), [], ""),
        (job_of({"other": 0.4}, {"other": 0.4}), [("slow_line", [0, 1])], "less often"),
        (job_of({"saving": 0.4}), [("slow_line", [0])], "async_save"),
        (job_of({"averaging": 0.5}, {"averaging": 0.6}), [("slow_averaging", [0, 1])], "larger batch"),
        (job_of({"averaging": 0.5}, {"averaging": 0.5}, updates=25), [("slow_averaging", [0, 1])], "4 backward passes"),
    ],
)
def test_findings_from_shares(views, expected, says):
    found = find_slowness(views, Policy())
    assert [(finding.kind, finding.ranks) for finding in found] == expected
    assert all(says in word_finding(finding)[1] for finding in found)
    assert not find_slowness(views, Policy(is_on_cpu=True))


@pytest.mark.fast
def test_the_wait_for_data_is_one_figure():
    views = job_of({"data": 0.28, "averaging": 0.2}, {"data": 0.2, "averaging": 0.28})
    assert word_finding(find_slowness(views, Policy())[0])[0].summary.startswith("24% of the time")


def folded(steps, *, on_gpu=False, sample_sign="other"):
    """Each step has 0.1 s of data, 0.2 forward, 0.3 backward of which 0.1 waits, and 0.4 outside."""
    timeline, view = Timeline(), RankView(0)
    for step in steps:
        events = [
            Event(ring.BATCH, step + 0.1, count=4, value=step),
            Event(ring.FORWARD, step + 0.1, value=1),
            Event(ring.BACKWARD, step + 0.3, value=step),
            Event(ring.GRADIENTS_COMPUTED, step + 0.5),
            Event(ring.BATCH, step + 0.55, subject=9, count=99, value=step, is_main_thread=False),
            Event(ring.BACKWARD_ENDS, step + 0.6, on_gpu),
            Event(ring.STACK_SAMPLE, step + 0.8, SIGNS.index(sample_sign), on_gpu, 1, 0.4, False),
        ]
        for event in [Event(ring.GAP, step)] if step < 0 else events:
            timeline.take(event)
    timeline.show(view, {1: [Frame("train.py", 7, "main")]})
    return view


@pytest.mark.fast
def test_events_fold_into_shares_rates_and_a_line():
    view = folded(range(22))
    assert view.time == TimeSplit([8.0, 2.0, 2.0, 0.0, 8.0], updates=20, samples=80)
    assert view.observed(HotLines)[0].lines == [HotLine("other", Frame("train.py", 7, "main"), 0.4, 20)]


@pytest.mark.fast
def test_compiling_and_a_gap_in_the_ring_are_left_out():
    assert folded(range(22), sample_sign="left_out").time.total == pytest.approx(12)
    assert folded([*range(12), -1, *range(500, 510)]).time.total < 20


@pytest.mark.fast
def test_on_a_gpu_the_hosts_stretches_do_not_count():
    assert folded(range(22), on_gpu=True, sample_sign="compute").time.shares["compute"] == 1


def first_alarm(used_at, limit=32 * GB, first_epoch_ends=0, seconds=300):
    noise = random.Random(0)
    points = [
        MemorySample(at, int(used_at(at)) + noise.randrange(4 * MB), at < first_epoch_ends) for at in range(seconds)
    ]
    return next((at for at in range(1, seconds) if threatening_rate(points[:at], limit - points[at].used)[0]), None)


@pytest.mark.fast
def test_only_steady_growth_toward_the_limit_counts():
    assert first_alarm(lambda at: GB + 100 * MB * at) < 20
    assert 100 < first_alarm(lambda at: GB + 100 * MB * max(at - 100, 0)) < 130
    assert first_alarm(lambda at: GB + 100 * MB * at + GB * (at % 3 == 0)) < 30
    assert first_alarm(lambda at: GB + 100 * MB * at, first_epoch_ends=10**6) < 100
    assert first_alarm(lambda at: GB + 20_000 * at) is None
    assert first_alarm(lambda at: 8 * GB * (1 - 0.9**at)) is None  # warm-up
    assert first_alarm(lambda at: GB + 100 * MB * min(at, 60), first_epoch_ends=60) is None  # a cache
    assert first_alarm(lambda at: GB + 100 * MB * (at % 40), first_epoch_ends=40) is None  # new workers each epoch
    assert first_alarm(lambda at: GB * (1 + 4 * (at > 30))) is None


@pytest.mark.fast
@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": GB, "job/step/memory.max": "max", "job/memory.stat": f"anon {MB}\nfile 99"},
        ),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": GB, "memory/job/memory.stat": f"total_rss {MB}"}),
    ],
    ids=["v2", "v1"],
)
def test_the_limit_is_the_tightest_cgroups(lab, line, files):
    lab.write("MemTotal: 8000000 kB\nMemAvailable: 4000000 kB", "proc/meminfo")
    assert headroom(lab.folder) == (4_096_000_000, 8_192_000_000, False)
    lab.write(line, "proc/self/cgroup")
    for name, text in files.items():
        lab.write(str(text), f"sys/fs/cgroup/{name}")
    assert headroom(lab.folder) == (GB - MB, GB, True)


# The script times its drawing and saving from outside. So under any load, the events' time lies between the sleeps
# and the script's own figure. How samples divide the rest is tested above, on given events.
PLANTED = """
    import collections, json
    class Samples(torch.utils.data.Dataset):
        __len__ = lambda _: 10**6
        __getitem__ = lambda _, index: time.sleep(0.06 * RANK) or torch.randn(4)
    class Slow:
        __reduce__ = lambda _: time.sleep(0.03) or (int, ())
    def timed(use, call):
        began = time.monotonic()
        result = call()
        spent[use] += time.monotonic() - began
        return result
    spent, batches = collections.Counter(), iter(torch.utils.data.DataLoader(Samples(), 2))
    for step in range(80):
        x = timed("data", lambda: next(batches))
        timed("saving", lambda: torch.save(Slow(), f"rank{RANK}.pt"))
        update(model(x).square().mean())
    json.dump(spent, open(f"truth{RANK}", "w"))
    model.module.forward = lambda x: time.sleep(2)
    model.module(x)  # after the last step, so it does not count
"""


def test_the_time_of_batches_and_saves_is_that_which_was_planted(lab):
    job = lab.ddp(PLANTED).expect("ok", [], "Time: ", "samples a second")
    time, counted, rounding = job.report["time"], 80 - START_UP, 0.05
    for rank in time["ranks"]:
        truth = json.loads(lab.read(f"truth{rank['rank']}"))
        for use, sleeps in {"data": 0.12 * rank["rank"] * counted, "saving": 0.03 * counted}.items():
            assert sleeps - rounding <= rank["shares"][use] * rank["seconds"] <= truth[use] + rounding, (use, rank)
    assert time["samples_per_second"] == pytest.approx(4 * time["updates_per_second"], rel=0.05)
    assert [(finding["kind"], finding["ranks"]) for finding in job.report["findings"]] == [("slow_rank", [1])]


@pytest.mark.parametrize(
    ("grows", "subject"),
    [("kept.append(torch.ones(10**6))", "host"), ("kept.append(torch.ones(10**6).share_memory_())", "/dev/shm")],
)
def test_a_leak_is_told_while_the_job_runs_and_strict_lets_it_pass(lab, grows, subject):
    code = f"""
        kept = []
        while not os.path.exists("go"):
            update(loss_of())
            {grows}
            time.sleep(0.05)
    """
    job = lab.ddp(code, "--strict", n=1)
    until(lambda: f"{subject} memory of" in job.err or f"{subject} on the host" in job.err)
    lab.touch("go")
    found = [
        finding["facts"]["memory_growth"]
        for finding in job.expect("ok").report["findings"]
        if "growth" in finding["kind"]
    ]
    assert any(finding["subject"] == subject and finding["rate"] > 10 * MB for finding in found)


def test_profile_groups_like_ranks_and_writes_for_speedscope(lab):
    code = """
        ready()
        while RANK == 1:
            time.sleep(0.01)  # odd
        while True:
            time.sleep(0.01)  # usual
    """
    lab.plain(code, n=3)
    lab.await_ready(3)
    odd, usual = json.loads(lab.run("profile", "--seconds", 1, "--json", "--output", "out.json").out)
    assert (odd["ranks"], usual["ranks"]) == ([1], [0, 2])
    assert f"train.py:{odd['lines'][0]['frame']['line']}" == lab.line("# odd")
    written = json.loads(lab.read("out.json"))
    assert [profile["name"] for profile in written["profiles"]] == ["rank 0", "rank 1", "rank 2"]
    for profile in written["profiles"]:
        assert sum(profile["weights"]) == pytest.approx(1) and len(profile["samples"]) == len(profile["weights"])
        assert max(map(max, profile["samples"])) < len(written["shared"]["frames"])


@pytest.mark.fast
def test_top_shows_the_odd_ones_among_hundreds():
    rows = [RankSample(rank, 1, 500, 2.0, [1.0], "running", activity=Activity("running")) for rank in range(512)]
    rows[77].doing, rows[77].activity, rows[300].losses = "idle", Activity("idle"), [None]
    with screen.console().capture() as captured:
        screen.console().print(draw(Sample("abc123", "running", 9.0, ranks=rows), [], 80, 24))
    lines = captured.get().splitlines()
    assert [line.split()[0] for line in lines[2:5]] == ["0", "77", "300"]
    assert lines[5:] == ["ranks 1-76,78-299,301-511: running"]


def test_compiling_is_left_out(lab):
    code = """
        slow = torch.compile(lambda x: x * 2, backend=lambda graph, _: time.sleep(3) or graph.forward)
        for step in range(40):
            began = time.monotonic() if step == 2 else globals().get("began")
            time.sleep(0.02)
            update(slow(loss_of()) if step > 20 else loss_of())
        print(time.monotonic() - began)
    """
    job = lab.start(lab.write(code, preamble=DDP)).expect("ok")
    assert job.report["time"]["seconds"] < float(job.out) - 2.5
