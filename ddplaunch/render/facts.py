"""Registers the words for every fact, and holds those for lesser findings and for ends that no rank caused."""

from collections.abc import Sequence

from .. import checks
from ..protocol import facts, probe
from ..protocol.observations import Fact
from ..protocol.wording import Words, detail, say, words_of
from ..words import count, listing, name_ranks, signal_name, size
from . import advice, causes, checkpoints, crash_causes, crashes, nodes, waits  # noqa: F401  (each registers its words)
from .gpu_faults import describe_faults

checks.modules("words")


def words_for(fact: Fact, ranks: Sequence[int]) -> Words:
    """Put a fact into words. `ranks` are the ranks of the verdict or the finding that it belongs to."""
    return words_of(fact, name_ranks(ranks) if ranks else "")


def headline(cause: Fact, ranks: Sequence[int], launcher: str = "") -> str:
    return (f"{launcher}: " if launcher else "") + words_for(cause, ranks).summary


def _unprovable(fact: probe.Unprovable) -> str:
    on_backend = f"deadlocks on the {fact.backend} backend cannot be proven"
    return {
        "backend": f"{on_backend}: ddplaunch cannot read its collectives with this torch",
        "recorder_off": f"{on_backend}: torch's flight recorder has been given the size 0",
        "stale_events": f"{on_backend}: without torch's cache of CUDA events, its flight recorder is unsafe to read",
        "captured": "deadlocks may go unproven: collectives that are replayed from a CUDA graph leave no record",
        "blocking": "deadlocks may go unproven: with TORCH_NCCL_BLOCKING_WAIT, torch does not note what has finished",
        "two_backends": "deadlocks may go unproven: torch counts one group's calls on gloo and on NCCL together",
        "refused": "deadlocks may go unproven: a call that torch refused on some ranks only has shifted their count",
        "simulated": "deadlocks may go unproven: the collectives that torch's time estimator simulates shift its count",
    }[fact.subject]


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


def _steps_done(fact: facts.StepsDone, who: str) -> Words:
    made = [f"{name_ranks(ranks)} made {count(updates, 'update')}" for updates, ranks in fact.reached.items()]
    return Words(listing(made) or f"every rank made {count(fact.updates, 'update')}")


def _interrupted(fact: facts.Interrupted, who: str) -> Words:
    reasons = {
        "signal": f"received {signal_name(fact.signum)}",
        "stop_command": "stopped by `ddplaunch stop`",
        "closed_output": "the reader of our output went away",
    }
    return Words(reasons[fact.by])


def _keeper_exited(fact: facts.KeeperExited, who: str) -> Words:
    how = f"was killed by {signal_name(-fact.code)}" if fact.code < 0 else f"exited with code {fact.code}"
    return Words(f"the keeper, the ranks' parent process, {how}")


def _store_keeps_dying(fact: facts.StoreKeepsDying, who: str) -> Words:
    why = "the process that serves torch's store keeps dying; does `import torch` work?"
    return Words(f"a rank could not be started: {why}")


def _store_unreachable(fact: facts.StoreUnreachable, who: str) -> Words:
    details = [f"The connection to it: {fact.error or f'no answer for {fact.seconds:.0f}s'}"]
    if not who:
        return Words("the job's store cannot be reached", details)
    summary = f"the launcher of {who} serves the job's store, and cannot be reached"
    return Words(summary, details, [advice.LOST_NODE])


def _staying_for_others(fact: facts.StayingForOthers, who: str) -> Words:
    why = "it serves the other nodes' store" if fact.serves_store else "it is node 0, which judges the job"
    return Words(f"this node's ranks have finished, but it stays past --exit-barrier-timeout: {why}")


def _staying_to_tell(fact: facts.StayingToTell, who: str) -> Words:
    keys = "Ctrl-C again" if fact.has_had_ctrl_c else "Ctrl-C twice"
    return Words(f"waiting for the other nodes, to tell them that the job is stopped; {keys} leaves now")


def _awaiting_save(fact: facts.AwaitingSave, who: str) -> Words:
    keys = "a second Ctrl-C" if fact.has_had_ctrl_c else "Ctrl-C twice"
    return Words(f"stopping once {fact.name} is written; {keys} will break it")


def _awaiting_exit(fact: facts.AwaitingExit, who: str) -> Words:
    keys = "Ctrl-C again" if fact.has_had_ctrl_c else "Ctrl-C twice"
    return Words(f"waiting up to {fact.seconds:.0f}s for the ranks to exit; {keys} kills them now")


def _awaiting_leftovers(fact: facts.AwaitingLeftovers, who: str) -> Words:
    left = f"what the script left behind ({listing(fact.names)})"
    return Words(f"the ranks have finished; waiting for {left} while it writes or sends; Ctrl-C ends it now")


def _memory_held(fact: facts.MemoryHeld, who: str) -> Words:
    where = ", ".join((f"{size(amount)} on GPU {gpu}" for gpu, amount in fact.sizes.items()))
    return Words(f"the job's processes are gone, but memory has not come back: {where}")


say(facts.JobGoesOn, lambda fact, who: Words())
say(facts.GpuFaults, lambda fact, who: detail(*describe_faults(fact.faults)))
say(facts.NeverJoined, _never_joined)
say(
    facts.CrowdedGpu,
    lambda fact, who: Words(
        f"local {name_ranks(fact.local_ranks)} also took {size(fact.size)} on GPU 0", fixes=[advice.OWN_GPU]
    ),
)
say(probe.Unprovable, lambda fact, who: Words(_unprovable(fact)))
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
say(facts.AllFinished, lambda fact, who: Words("every rank finished"))
say(facts.StepsDone, _steps_done)
say(facts.Interrupted, _interrupted)
say(facts.KeeperExited, _keeper_exited)
say(facts.NotStarted, lambda fact, who: Words(f"a rank could not be started: {fact.error}"))
say(facts.StoreKeepsDying, _store_keeps_dying)
say(
    facts.NodeSilent,
    lambda fact, who: Words(f"the launcher of {who} has been silent for {fact.seconds:.0f}s", fixes=[advice.LOST_NODE]),
)
say(facts.StoreUnreachable, _store_unreachable)
say(facts.GatheringFailed, lambda fact, who: Words(fact.error))
say(
    facts.NotBackForRestart,
    lambda fact, who: Words(
        "not all nodes came back for the restart" + (f"; {fact.last_status}" if fact.last_status else "")
    ),
)
say(
    facts.AgentLost,
    lambda fact, who: Words(
        f"our process that talks to the other nodes {('has died' if fact.has_exited else 'does not answer')}"
    ),
)
say(facts.NodeWantsToJoin, lambda fact, who: Words("another node wants to join"))
say(facts.NotNeeded, lambda fact, who: Words("the job under this --rdzv-id ended without needing this node"))
say(
    facts.LeftBeforeVerdict,
    lambda fact, who: Words(
        "this node's ranks finished, and it left at its --exit-barrier-timeout",
        details=(f"Other ranks were still running. The job's verdict will be on {fact.judge}.",),
    ),
)
say(
    facts.NoRestartWithout,
    lambda fact, who: detail(f"There is no restart without {listing(fact.hosts, 3)}, which had finished and left."),
)
say(
    facts.EarlierAttempt,
    lambda fact, who: detail(
        f"Before that, the last attempt had ended in {fact.kind}: {headline(fact.cause, fact.ranks, fact.launcher)}"
    ),
)
say(facts.StillGathering, lambda fact, who: Words(fact.status))
say(facts.StayingForOthers, _staying_for_others)
say(facts.StayingToTell, _staying_to_tell)
say(facts.AwaitingSave, _awaiting_save)
say(facts.AwaitingExit, _awaiting_exit)
say(facts.AwaitingLeftovers, _awaiting_leftovers)
say(facts.MemoryHeld, _memory_held)
