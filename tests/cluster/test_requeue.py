"""Slices of a Slurm job: the decisions on a given clock, and real launchers with a stand-in for scontrol."""

import signal

import pytest
from harness import DDP, free_port, until
from simulation import Fate, World

from ddplaunch.cluster import slurm
from ddplaunch.core import commands as do
from ddplaunch.core import events
from ddplaunch.core.job import Phase
from ddplaunch.core.requeue import Slice
from ddplaunch.protocol import facts
from ddplaunch.protocol.node_facts import NoRestartOnLostGpu, TimeLimitNear
from ddplaunch.protocol.observations import GpuFault
from ddplaunch.protocol.verdicts import Verdict

OUR_STOP = Verdict("interrupted", [], [TimeLimitNear()], 143)
OK, CRASH = Verdict.of("ok", [], facts.AllFinished()), Verdict.of("crash", [0], facts.RankFailed())
SCONTROL = """\
#!/bin/sh
echo "$@" >> scontrol.log
[ "$1" = show ] && echo "JobId=77 JobState=$(cat job_state) Requeue=1 BatchFlag=1 EndTime=$(($(date +%s) + 300))"
exit 0
"""
SLICED = """
    asked, step = [], 0
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(1))
    if "--resume" in sys.argv:
        model.load_state_dict(torch.load("last.pt"))
    print(os.environ["TORCHELASTIC_RESTART_COUNT"], *sys.argv[1:])
    while True:
        update(loss_of())
        ready()
        time.sleep(0.02)
        if __import__("ddplaunch").any_rank(bool(asked)) and asked:
            asked.clear()
            RANK or torch.save(model.state_dict(), "last.pt")
"""


def warned_slice(*, saves_at=None):
    """It trains from second 1 on, and a handler gets the warning at second 100, after 50 updates."""
    piece = Slice()
    piece.begin_attempt(0)
    piece.see(1, 0, 0, 0, is_saving=False)
    piece.see(100, 50, 50, 0, is_saving=False)
    piece.warn_ranks(100)
    piece.see(102, 50, 50, saves_at or 0, is_saving=False)
    return piece


@pytest.mark.fast
@pytest.mark.parametrize(
    ("verdict", "history", "given", "outcome"),
    [
        (OUR_STOP, {"saves_at": 101}, {}, "yes"),
        (OUR_STOP, {"saves_at": 50}, {}, "yes"),
        (OUR_STOP, {}, {}, "no_progress"),
        (OUR_STOP, {"saves_at": 0.5}, {}, "no_progress"),
        (OUR_STOP, {"saves_at": 101}, {"began_again": True}, "began_again"),
        (OUR_STOP, {"saves_at": 101}, {"is_stopped": True}, "stopped"),
        (OK, {"saves_at": 101}, {}, "exited_with_0"),
        (OK, {}, {}, "exited_with_0"),
        (OK, {"saves_at": 50}, {"is_warned": False}, None),
        (CRASH, {"saves_at": 101}, {}, "yes"),
        (CRASH, {"saves_at": 50}, {}, "failed"),
        (Verdict.of("nan", [0], facts.RankFailed()), {"saves_at": 101}, {}, "failed"),
        (OK, {"saves_at": 50}, {"is_warned": False, "is_stopped": True}, "no_warning"),
    ],
)
def test_what_is_requeued(verdict, history, given, outcome):
    given = {"is_warned": True, "is_stopped": False, "began_again": False} | given
    assert warned_slice(**history).outcome(verdict, **given) == outcome


@pytest.mark.fast
def test_the_stop_waits_for_a_handlers_save_for_half_the_time_that_is_left():
    assert Slice().may_stop(0)
    piece = warned_slice()
    piece.hear_time_left(300)
    assert not piece.may_stop(249) and piece.may_stop(250)
    piece.see(110, 60, 60, 110, is_saving=False)
    assert not piece.may_stop(111) and piece.may_stop(115)
    piece.see(111, 61, 61, 110, is_saving=True)
    assert not piece.may_stop(111)
    piece.see(112, 61, 61, 110, is_saving=False)
    assert piece.may_stop(112)


@pytest.mark.fast
def test_no_node_ends_its_slice_while_another_saves():
    world = World(nodes=3, nproc=1, fates=lambda _, rank: Fate(1000, saves_for=90 * (rank == 2)), requeue=True)
    for node in world.nodes:
        world.at(10, lambda node=node: node.signal(signal.SIGUSR1))
    world.at(11, lambda: world.nodes[0].send(events.SliceOver()))
    world.run()
    assert [node.verdict.facts[0] for node in world.nodes] == [TimeLimitNear()] * 3
    assert min(node.ended_at for node in world.nodes) > 100


@pytest.mark.fast
@pytest.mark.parametrize(("kind", "number", "attempts"), [("lost", 0, 1), ("xid", 79, 1), ("xid", 31, 2)])
@pytest.mark.parametrize("reported_in", [Phase.RUNNING, Phase.AWAITING_SAVES])
def test_no_restart_on_a_lost_gpu(kind, number, attempts, reported_in):
    world = World(nodes=2, nproc=1, fates=lambda _, rank: Fate(5 if rank else 1000, 1), max_restarts=1, has_gpus=True)
    node, handle = world.nodes[1], world.nodes[1]._obey

    def obey(command):
        if node.job.phase is reported_in:
            node.gpu_faults = [GpuFault("0", "n1", "", kind, number)]
        handle(command)

    node._obey = obey
    world.run()
    assert [len(node.said(do.StartRanks)) for node in world.nodes] == [attempts] * 2
    assert (NoRestartOnLostGpu(["n1"]) in node.verdict.facts) == (attempts == 1)


@pytest.mark.fast
def test_an_arrays_task_is_named_apart_from_its_array():
    job = {"SLURM_JOB_ID": "70", "SLURM_RESTART_COUNT": "2"}
    assert slurm.current_job(job | {"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "9"}, []).id == "70_9"
    assert slurm.current_job(job, ["a.py"]).key != slurm.current_job(job, ["b.py"]).key


def test_without_scontrol_it_says_so_at_the_start(lab):
    job = lab.run("--requeue", "--dry-run", lab.write(""), env={"SLURM_JOB_ID": "77", "PATH": str(lab.folder)})
    assert "scontrol was not found" in job.out, job.err


def use_stand_in_for_scontrol(lab):
    lab.write("RUNNING", "job_state")
    (lab.folder / lab.write(SCONTROL, "bin/scontrol")).chmod(0o755)
    lab.env |= {"PATH": f"{lab.folder}/bin:{lab.env['PATH']}", "SLURM_JOB_ID": "77"}


def test_slices_on_two_nodes(lab):
    lab.write(SLICED, preamble=DDP.replace("manual_seed(RANK)", "manual_seed(0)"))
    use_stand_in_for_scontrol(lab)

    def run_slice(number, restart_args, state="RUNNING"):
        lab.write(state, "job_state")
        for path in lab.folder.glob("ready?"):
            path.unlink()
        flags = ["--requeue", f"--restart-args={restart_args}", "--nnodes", 2, "--master-port", free_port()]
        env = {"SLURM_RESTART_COUNT": str(number)}
        first, other = (lab.start(*flags, "--node-rank", node, "train.py", env=env) for node in (0, 1))
        lab.await_ready()
        for job in first, other:
            job.process.send_signal(signal.SIGUSR1)
        first.expect("interrupted", [], "Slurm has warned of the time limit", code=143)
        until(lambda: "interrupted after" in other.err)
        other.process.terminate()
        other.wait()
        return first

    job = run_slice(0, "--resume")
    assert job.out == "0\n" and "job 77 is back in the queue" in job.err, job.err
    job = run_slice(1, "--resume", state="CANCELLED")
    assert job.out == "1 --resume\n" and "its state is CANCELLED" in job.err and "begun again" not in job.err, job.err
    job = run_slice(2, "--mistyped")
    assert "the job has begun again" in job.err and "by ddplaunch: it has not resumed" in job.screen, job.err
    assert lab.read("scontrol.log").count("requeue 77") == 1


def warn_a_script(lab, handled, ending):
    use_stand_in_for_scontrol(lab)
    script = f"""
        asked = []
        signal.signal(signal.{handled}, lambda *_: asked.append(1))
        while not asked:
            update(loss_of())
            ready()
            time.sleep(0.02)
        {ending}
    """
    job = lab.ddp(script, "--requeue", n=1)
    lab.await_ready(1)
    job.process.send_signal(signal.SIGUSR1)
    return job


def test_a_script_that_saves_and_exits_at_sigterm_is_requeued(lab):
    job = warn_a_script(lab, "SIGTERM", "torch.save(model.state_dict(), 'last.pt')")
    job.expect("interrupted", [], "job 77 is back in the queue", code=143)


def test_a_script_that_finishes_just_after_the_warning_is_not_requeued(lab):
    warn_a_script(lab, "SIGUSR1", "torch.save(model.state_dict(), 'final.pt')").expect("ok", [], "counts as finished")
    assert "requeue" not in lab.read("scontrol.log")


def test_a_save_that_fails_is_no_progress(lab):
    warn_a_script(lab, "SIGUSR1", "torch.save(model.state_dict(), 'missing/last.pt')").expect("crash", [0], code=1)
    assert "requeue" not in lab.read("scontrol.log")


def test_a_script_that_saves_by_pickle_is_told_that_this_is_not_seen(lab):
    job = warn_a_script(lab, "SIGTERM", "__import__('pickle').dump(model.state_dict(), open('last.pkl', 'wb'))")
    job.expect("interrupted", [], "not requeued by ddplaunch", "such as pickle's, are not seen", code=143)
    assert "no further" not in job.screen
