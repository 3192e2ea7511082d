"""The words for the findings that belong to no check's folder, and for the flags that end a job over one."""

from ..protocol import facts, probe
from ..protocol.wording import Words, detail, say
from ..words import listing, name_ranks, size
from . import advice
from .gpu_faults import describe_faults


def _unprovable(fact: probe.Unprovable, who: str) -> Words:
    on_backend = f"deadlocks on the {fact.backend} backend cannot be proven"
    summaries = {
        "backend": f"{on_backend}: ddplaunch cannot read its collectives with this torch",
        "recorder_off": f"{on_backend}: torch's flight recorder has been given the size 0",
        "stale_events": f"{on_backend}: without torch's cache of CUDA events, its flight recorder is unsafe to read",
        "captured": "deadlocks may go unproven: collectives that are replayed from a CUDA graph leave no record",
        "blocking": "deadlocks may go unproven: with TORCH_NCCL_BLOCKING_WAIT, torch does not note what has finished",
        "two_backends": "deadlocks may go unproven: torch counts one group's calls on gloo and on NCCL together",
        "refused": "deadlocks may go unproven: a call that torch refused on some ranks only has shifted their count",
        "simulated": "deadlocks may go unproven: the collectives that torch's time estimator simulates shift its count",
    }
    return Words(summaries[fact.subject])


def _never_joined(fact: facts.NeverJoined, who: str) -> Words:
    summary = f"{who} are training but never joined a process group, so each trains a model of its own"
    return Words(summary, fixes=["If that is not meant, pass --nproc 1 or add DDP."])


def _replayed_step(fact: probe.ReplayedStep, who: str) -> Words:
    seen = "its steps are counted and its loss is read" if fact.reads_loss else "its steps are counted"
    lost = "where a NaN is born" if fact.reads_loss else "a NaN"
    unseen = f"Not seen there: {lost}, a skipped backward pass, the model's input, and where the time goes."
    return Words(f"a backward pass is replayed from a CUDA graph: {seen}", [unseen])


def _unwatched(fact: probe.Unwatched, who: str) -> Words:
    if fact.subject == "launcher":
        fix = f"Put ddplaunch in front of the command, with no --nproc:  ddplaunch {fact.command}"
        return Words(f"{who} has started a launcher, whose ranks are unwatched", fixes=[fix])
    why = {
        "failed": f"its probe failed to start with {fact.error}",
        "not_loaded": "it has loaded torch without the probe, which needs Python 3.10 or later, started without -I, "
        "-E or -S, and with ddplaunch's entry still in PYTHONPATH",
        "no_python": "no Python with the probe is running in it",
    }
    return Words(f"{who} is unwatched, so its steps, hangs and NaN go unseen: {why[fact.subject]}")


def _nested_job(fact: probe.NestedJob, who: str) -> Words:
    fix = f"The script starts its workers itself, so run it as:  ddplaunch --nproc 1 {fact.script}"
    return Words(f"each rank is spawning a job of its own, {fact.world} workers each", fixes=[fix])


def _strict(fact: facts.Strict, who: str) -> Words:
    allow = "" if fact.flag == "--require" else f" If it is meant, pass --allow {fact.kind}."
    return detail(f"This ends the job under {fact.flag}.{allow}")


def _not_held(fact: facts.NotHeld, who: str) -> Words:
    how = "was ruled out only in part" if fact.is_partly else "could not be checked"
    return Words(f"{fact.kind} {how}: {fact.detail}", ["This ends the job under --require."])


say(facts.JobGoesOn, lambda fact, who: Words())
say(facts.GpuFaults, lambda fact, who: detail(*describe_faults(fact.faults)))
say(facts.NeverJoined, _never_joined)
say(
    facts.CrowdedGpu,
    lambda fact, who: Words(
        f"local {name_ranks(fact.local_ranks)} also took {size(fact.size)} on GPU 0", fixes=[advice.OWN_GPU]
    ),
)
say(probe.Unprovable, _unprovable)
say(facts.NoHangLimit, lambda fact, who: Words(fixes=["To have a stuck job stopped, pass --hang-timeout."]))
say(probe.ReplayedStep, _replayed_step)
say(
    probe.ProbeDegraded,
    lambda fact, who: Words(f"part of the probe is off until it works again, and the job goes on: {fact.what}"),
)
say(
    probe.CapturedUpdate,
    lambda fact, who: Words("--on-nan skip cannot drop an update that is replayed from a CUDA graph"),
)
say(probe.Unwatched, _unwatched)
say(
    probe.NeedsProbe,
    lambda fact, who: detail("--smoke, --check, --strict, --require and --max-steps cannot work without the probe."),
)
say(probe.NestedJob, _nested_job)
say(
    facts.CpuBranches,
    lambda fact, who: Words(
        f"tensors are on the CPU here, so the branch for GPUs was not run at {listing(fact.places, 3)}"
    ),
)
say(
    facts.ImitatedAttention,
    lambda fact, who: Words(f"FlexAttention ran as plain attention at {fact.at}; its kernel is a limit of --cpu"),
)
say(facts.Strict, _strict)
say(facts.NotHeld, _not_held)
