"""The words for each fact."""

from collections.abc import Sequence

from ..diagnose.frames import place_of
from ..durations import format_duration
from ..protocol import facts, probe
from ..protocol.observations import Fact, NonFinite
from ..words import count, listing, name_ranks, signal_name, size
from . import advice
from .causes import words_for_cause
from .checkpoints import words_for_checkpoints
from .gpu_faults import describe_faults
from .mistakes import words_for_mistake
from .nan_origin import words_for_origin
from .time_use import words_for_time
from .words import Words, at_place, frame_line, name_step


def _detail(*lines: str) -> Words:
    return Words(details=lines)


def words_for(fact: Fact, ranks: Sequence[int]) -> Words:
    """`ranks` are those of the verdict or the finding."""
    who = name_ranks(ranks) if ranks else ""
    for topic in (
        _crash,
        words_for_cause,
        _deadlock,
        _hang,
        _nan,
        words_for_checkpoints,
        words_for_mistake,
        words_for_time,
        _finding,
        _outside,
        _remark,
    ):
        if words := topic(fact, who):
            return words
    raise TypeError(f"{type(fact).__name__} has no wording")


def headline(cause: Fact, ranks: Sequence[int], launcher: str = "") -> str:
    return (f"{launcher}: " if launcher else "") + words_for(cause, ranks).summary


def _crash(fact: Fact, who: str) -> Words | None:
    match fact:
        case facts.Raised(exception, at):
            return Words(f"{who} raised {exception}{at_place(at)}")
        case facts.ExitedWithCode(code, at):
            return Words(f"{who} exited with code {code}{at_place(at)}")
        case facts.KilledBySignal(signal, at, after_script):
            return Words(
                f"{who} was killed by {signal}{' after its script had ended' if after_script else at_place(at)}"
            )
        case facts.RankFailed():
            return Words(f"{who} failed")
        case facts.SignalContext():
            return _detail(*_explain_signal(fact))
        case facts.KnownErrors(names):
            return Words(fixes=[text for name, text in advice.FOR_KNOWN_ERRORS.items() if name in names])
        case facts.BeyondCpu(at):
            limit = f"What it does{at_place(at)} needs a real GPU. That is a limit of --cpu, not a fault of the script."
            return Words("", [limit], ["Turn that part off by the script's own flags, or run without --cpu on GPUs."])
        case facts.CleanUpBlocked(at):
            blocked = f"It could not say so, because its clean-up is blocked{at_place(at)}."
            return Words("", [blocked], [advice.NO_COLLECTIVES_IN_CLEAN_UP])
        case facts.LossWasNan(step):
            return _detail(f"Its loss had been NaN since step {step}.")
        case facts.ExitMessage(text):
            return _detail(f"Its message: {text}")
        case facts.UnusedParameters(names):
            return _detail(f"Parameters that got no gradient: {listing(names, 12)}")
        case facts.NotFinite(variables):
            return _detail(f"Not finite there: {', '.join(map(_variable, variables))}")
        case facts.MutedOutput():
            swallowed = (f"  {line.place}  {line.text}".rstrip() for line in fact.lines)
            return _detail("Printing is muted on this rank. The last lines that it swallowed:", *swallowed)
        case facts.TracebackElsewhere(host):
            return _detail(f"The traceback is on {host}: on its last screen, and in `ddplaunch report` there.")
        case facts.LastOutput(lines):
            return _detail("Its last output:", *(f"  {line}" for line in lines))
    return None


def _variable(variable: NonFinite) -> str:
    return f"{variable.name} = {'a tensor with ' if variable.is_element else ''}{variable.value}"


def _explain_signal(fact: facts.SignalContext) -> list[str]:
    if fact.signal == "SIGKILL" and fact.oom_kills:
        return ["The kernel killed it: the host or the job's cgroup ran out of memory (its OOM-kill counter rose)."]
    if fact.signal == "SIGKILL":
        counter = "" if fact.oom_kills is None else " The cgroup's OOM-kill counter did not move."
        return [
            f"ddplaunch did not send it.{counter} Check `dmesg -T` for the OOM killer, then the scheduler's "
            "memory limit, earlyoom or systemd-oomd, and whether someone killed it."
        ]
    if fact.signal == "SIGBUS" and fact.shm_total:
        usage = f"/dev/shm has {fact.shm_used >> 20} of {fact.shm_total >> 20} MB in use."
        if fact.shm_total < 1 << 30 or fact.shm_used > 0.9 * fact.shm_total:
            return [f"{usage} Running out of it causes SIGBUS: in Docker, pass --shm-size=8g."]
        return [f"{usage} That is not full, so look for a memory-mapped file that shrank or became unreachable."]
    if fact.signal in ("SIGSEGV", "SIGILL", "SIGFPE"):
        return ["This is a fault in native code: an extension, a driver, or libraries built for different versions."]
    return [] if fact.signal == "SIGABRT" else ["ddplaunch did not send it."]


def _deadlock(fact: Fact, who: str) -> Words | None:
    match fact:
        case facts.SkippedBackward():
            return Words(f"{who} skipped a backward pass", [_passes(fact)], [advice.SKIP_TOGETHER])
        case facts.DifferentCollective(is_behind):
            fixes = [advice.SAME_ORDER, advice.UNEVEN] if is_behind else [advice.SAME_ORDER]
            return Words(f"{who} called a different collective than the others", fixes=fixes)
        case facts.Mismatch(seq, members, sides):
            in_group = f" of the group of {name_ranks(members)}" if members else ""
            return _detail(f"Collective #{seq}{in_group} is {', but '.join(map(_side, sides))}.")
        case facts.UnknownMismatch():
            return Words(f"{who} and a peer called different collectives", fixes=[advice.SAME_ORDER])
        case facts.EndedByBackend(ranks):
            return _detail(f"The backend ended {name_ranks(ranks)} over the mismatch.")
        case facts.LeftEarly(ranks, has_exited):
            left = "exited with code 0" if has_exited else "left the process group"
            how = f"{name_ranks(ranks)} {left} while other ranks still needed {'it' if len(ranks) == 1 else 'them'}"
            return _detail(f"Then {how}.") if isinstance(fact, facts.LeftAfterwards) else Words(how)
        case facts.LastCall():
            return _last_call(fact)
        case facts.BothReceive():
            why = "Each is in a recv from the other, and NCCL starts no send until that has finished."
            return Words(f"{who} wait for each other", [why], [advice.SEND_FIRST])
        case facts.CircularWait():
            return Words(f"{who} wait for each other", fixes=[advice.AGREED_ORDER])
        case facts.WaitsFor(needs):
            return _detail(*(f"Rank {rank} waits for {name_ranks(others)}." for rank, others in needs.items()))
    return None


def _side(side: facts.Side) -> str:
    return f"{side.name}{'' if side.size is None else f' of {side.size} bytes'} on {name_ranks(side.ranks)}"


def _passes(fact: facts.SkippedBackward) -> str:
    of_model = f" of DDP model {fact.model}" if fact.model else ""
    calls = f" ({' from '.join(fact.calls)})" if fact.calls else ""
    left_out = f"left out the backward pass{of_model} in step {fact.step}{calls}."
    if (fact.forwards, fact.backwards) == (fact.reference_forwards, fact.reference_backwards):
        return f"Rank {fact.rank} {left_out}"
    return (
        f"Rank {fact.rank} ran {count(fact.forwards, 'forward pass')} and {count(fact.backwards, 'backward pass')}, "
        f"where rank {fact.reference_rank} ran {fact.reference_forwards} and {fact.reference_backwards}. It {left_out}"
    )


def _last_call(fact: facts.LastCall) -> Words:
    did = f"Rank {fact.rank} " + ("finished" if fact.call == "none" else f"called {fact.call}{at_place(fact.at)}")
    if fact.joined is None:
        return _detail(f"{did}.")
    if not fact.joined:
        return _detail(f"{did} without ever calling init_process_group.")
    did += f" after {count(fact.steps, 'step')}"
    if fact.most_steps > fact.steps:
        return Words("", [f"{did}; others have begun {fact.most_steps}."], [advice.UNEVEN])
    return Words("", [f"{did}."], [advice.SAME_ORDER])


def _hang(fact: Fact, who: str) -> Words | None:
    match fact:
        case facts.NoProgress(seconds, phase):
            in_phase = f" in phase {phase!r}" if phase else ""
            return Words(f"{who} made no progress for {format_duration(seconds)}{in_phase}")
        case facts.FirstCollectiveStuck(None):
            late = "the first collective did not finish within the process group's timeout"
            return Words(late, fixes=[advice.TRANSPORT])
        case facts.FirstCollectiveStuck(span) if span is not None:
            return Words(f"the first collective has not finished in {format_duration(span)}", fixes=[advice.TRANSPORT])
        case facts.KeptOthersWaiting():
            return Words(f"{who} kept the others waiting past the process group's timeout")
        case facts.PastGroupTimeout():
            return Words(fixes=[advice.LONGER_TIMEOUT])
        case facts.EndedByTimeout(rank, at):
            return _detail(f"The timeout ended rank {rank}{at_place(at)}.")
        case facts.StuckRank(rank, pid, why):
            reasons = {
                "stopped": f"Rank {rank} (pid {pid}) is stopped, by SIGSTOP or the like.",
                "gpu": f"Rank {rank} waits for its GPU: a long kernel, or a collective in a CUDA graph.",
                "exit": f"Rank {rank}'s script has ended, but a thread or an exit handler has not.",
                "gil": f"Rank {rank} does not answer: native code holds the GIL.",
            }
            return _detail(reasons[why])
        case facts.AwaitedAtExit(awaited):
            lines = []
            for each in awaited:
                lines.append(f"Its script has ended, and Python waits for the {each.kind} that runs {each.function}.")
                lines += [f"  {frame_line(each.frame)}"] if each.frame else []
            return Words("", lines, [advice.END_HELPERS])
        case facts.BuildLock(path):
            return Words(fixes=[f"{advice.BUILD_LOCK} {path}"])
        case facts.MayBeLongWork():
            return Words(fixes=[advice.LONG_WORK])
        case facts.HandlingExceptions(errors):
            return _detail(*(f"Rank {e.rank} is handling an exception{at_place(e.at)}: {e.headline}" for e in errors))
        case facts.NativeFrames(rank, names):
            return _detail(f"Rank {rank}'s native frames, innermost first:", *(f"  {name}" for name in names))
        case facts.LoaderWorker(pid, frames):
            return _detail(f"Its loader's worker (pid {pid}) is at:", *(f"  {frame_line(frame)}" for frame in frames))
    return None


def _nan(fact: Fact, who: str) -> Words | None:
    match fact:
        case facts.FirstNan():
            return _first_nan(fact, who)
        case facts.NanOrigin():
            return words_for_origin(fact)._replace(summary=f"{who} met NaN in {name_step(fact.step, fact.update)}")
        case facts.Counted(rank, updates, backwards):
            made = f"Rank {rank} had made {count(updates, 'update')} in {count(backwards, 'backward pass')}"
            return _detail(f"{made} since this attempt's start. A step here is a backward pass.")
        case facts.NanWeights(parameters):
            return _detail(f"The weights now hold NaN or infinity: {listing(parameters)}")
        case facts.BeganRuined():
            before = "The weights were not finite even before the first step."
            return Words("", [before], ["If the script has resumed, give it an earlier checkpoint."])
        case facts.NanStreak(steps):
            return _detail(f"{count(steps, 'step')} in a row had a NaN loss or were dropped.")
        case facts.MayGoOnAfterNan(needs_patience):
            return Words(fixes=[advice.MORE_PATIENCE if needs_patience else advice.GO_ON_AFTER_NAN])
        case facts.MayBeATrial():
            return Words(fixes=["If this is a sweep's first trial, and it may diverge, pass --on-nan warn."])
        case facts.OneOfSeveralModels(step, at):
            lost = f"{who} has lost a model to NaN in step {step}{at_place(at)}"
            return Words(f"{lost}; the job is not stopped, since it trains other models too")
        case facts.HarmlessNan(at):
            summary = f"{who}'s loss is NaN{at_place(at)}, but the weights are finite and still changing"
            return Words(summary, ["A mean over an empty mask does that"])
        case facts.RecoveredFromNan(step, at, is_still_there=True):
            seen = f"some of {who}'s weights held NaN in step {step}{at_place(at)}"
            return Words(f"{seen}; they still do, and the script goes on with a finite loss")
        case facts.RecoveredFromNan(step, at):
            turned = f"{who}'s weights turned NaN in step {step}{at_place(at)}"
            return Words(f"{turned}; the script has since dropped or restored them")
        case facts.EndedWithNan(step, at, parameters):
            turned = f"{who}'s weights turned NaN in step {step}{at_place(at)}"
            return Words(f"{turned}, and its script ended with them: {listing(parameters)}")
    return None


def _first_nan(fact: facts.FirstNan, who: str) -> Words:
    step = name_step(fact.step, fact.update)
    summaries = {
        "loss": f"{who} had a NaN loss in {step}",
        "reported": f"{who} reported a NaN loss in {step}",
        "infinite_loss": f"{who} had an infinite loss in {step}",
        "gradient": f"{f'{who} had ' * fact.is_placed}a NaN gradient under a finite loss in {step}",
        "late_gradient": (
            f"every rank had a NaN loss in {step}, most likely from a NaN gradient in step {fact.step - 1}"
        ),
        "dropped": f"the first of many dropped steps in {step}",
    }
    details = []
    if fact.origin == "gradient" and not fact.is_placed:
        details.append("Ranks average their gradients before they can be seen, so any rank may be the source.")
    if fact.losses:
        details.append(f"The losses before it: {', '.join(f'{loss:.4g}' for loss in fact.losses)}")
    details.append("Steps count from 0 at this attempt's start, and a loss is the one that is passed to backward.")
    return Words(summaries[fact.origin] + (f" ({fact.at})" if fact.at else ""), details)


def _finding(fact: Fact, who: str) -> Words | None:
    match fact:
        case facts.JobGoesOn():
            return Words()  # wording.py adds it to the summary
        case facts.GpuFaults(faults):
            return _detail(*describe_faults(faults))
        case facts.NeverJoined():
            summary = f"{who} are training but never joined a process group, so each trains a model of its own"
            return Words(summary, fixes=["If that is not meant, pass --nproc 1 or add DDP."])
        case facts.CrowdedGpu(local_ranks, amount):
            return Words(f"local {name_ranks(local_ranks)} also took {size(amount)} on GPU 0", fixes=[advice.OWN_GPU])
        case probe.Unprovable():
            return Words(_unprovable(fact))
        case facts.NoHangLimit():
            return Words(fixes=["To have a stuck job stopped, pass --hang-timeout."])
        case probe.ReplayedStep(reads_loss):
            seen = "its steps are counted and its loss is read" if reads_loss else "its steps are counted"
            lost = "where a NaN is born" if reads_loss else "a NaN"
            unseen = f"Not seen there: {lost}, a skipped backward pass, the model's input, and where the time goes."
            return Words(f"a backward pass is replayed from a CUDA graph: {seen}", [unseen])
        case probe.ProbeDegraded(_, what):
            return Words(f"part of the probe is off until it works again, and the job goes on: {what}")
        case probe.NanMetric(name, step):
            return Words(f"{who} reported NaN for {name!r} in step {step}")
        case probe.NanStatistics(step):
            summary = f"the NaN in step {step} left {who}'s batch-norm statistics NaN"
            return Words(f"{summary}; training goes on, but evaluation will give NaN", fixes=["Try --on-nan skip"])
        case probe.ReplacesCheckpoint(path, frame):
            summary = f"{who} replaces {path}{at_place(place_of(frame))}, and this attempt has read no checkpoint"
            return Words(summary, ["So it has begun again from the start"], [advice.RESUME])
        case probe.CapturedUpdate():
            return Words("--on-nan skip cannot drop an update that is replayed from a CUDA graph")
        case probe.NestedJob(world, script):
            fix = f"The script starts its workers itself, so run it as:  ddplaunch --nproc 1 {script}"
            return Words(f"each rank is spawning a job of its own, {world} workers each", fixes=[fix])
    return None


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


def _outside(fact: Fact, who: str) -> Words | None:
    match fact:
        case facts.AllFinished():
            return Words("every rank finished")
        case facts.StepsDone(updates):
            return Words(f"every rank made {count(updates, 'update')}")
        case facts.Interrupted(signum, by):
            reasons = {
                "signal": f"received {signal_name(signum)}",
                "stop_command": "stopped by `ddplaunch stop`",
                "closed_output": "the reader of our output went away",
            }
            return Words(reasons[by])
        case facts.KeeperExited(code):
            how = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
            return Words(f"the keeper, the ranks' parent process, {how}")
        case facts.NotStarted(error):
            return Words(f"a rank could not be started: {error}")
        case facts.StoreKeepsDying():
            why = "the process that serves torch's store keeps dying; does `import torch` work?"
            return Words(f"a rank could not be started: {why}")
        case facts.NodeSilent(seconds):
            return Words(f"the launcher of {who} has been silent for {seconds:.0f}s", fixes=[advice.LOST_NODE])
        case facts.StoreUnreachable():
            details = [f"The connection to it: {fact.error or f'no answer for {fact.seconds:.0f}s'}"]
            if not who:
                return Words("the job's store cannot be reached", details)
            summary = f"the launcher of {who} serves the job's store, and cannot be reached"
            return Words(summary, details, [advice.LOST_NODE])
        case facts.GatheringFailed(error):
            return Words(error)
        case facts.NotBackForRestart(status):
            return Words("not all nodes came back for the restart" + (f"; {status}" if status else ""))
        case facts.AgentLost(has_exited):
            return Words(f"our process that talks to the other nodes {'has died' if has_exited else 'does not answer'}")
        case facts.NodeWantsToJoin():
            return Words("another node wants to join")
        case facts.NotNeeded():
            return Words("the job under this --rdzv-id ended without needing this node")
        case facts.LeftBeforeVerdict(judge):
            return Words(
                "this node's ranks finished, and it left at its --exit-barrier-timeout",
                details=(f"Other ranks were still running. The job's verdict will be on {judge}.",),
            )
        case facts.NoRestartWithout(hosts):
            return _detail(f"There is no restart without {listing(hosts, 3)}, which had finished and left.")
        case facts.EarlierAttempt(kind, ranks, cause, launcher):
            return _detail(f"Before that, the last attempt had ended in {kind}: {headline(cause, ranks, launcher)}")
    return None


def _remark(fact: Fact, who: str) -> Words | None:
    match fact:
        case facts.StillGathering(status):
            return Words(status)
        case facts.StayingForOthers(serves_store):
            why = "it serves the other nodes' store" if serves_store else "it is node 0, which judges the job"
            return Words(f"this node's ranks have finished, but it stays past --exit-barrier-timeout: {why}")
        case facts.StayingToTell(has_had_ctrl_c):
            keys = "Ctrl-C again" if has_had_ctrl_c else "Ctrl-C twice"
            return Words(f"waiting for the other nodes, to tell them that the job is stopped; {keys} leaves now")
        case facts.AwaitingSave(name, has_had_ctrl_c):
            keys = "a second Ctrl-C" if has_had_ctrl_c else "Ctrl-C twice"
            return Words(f"stopping once {name} is written; {keys} will break it")
        case facts.AwaitingExit(seconds, has_had_ctrl_c):
            keys = "Ctrl-C again" if has_had_ctrl_c else "Ctrl-C twice"
            return Words(f"waiting up to {seconds:.0f}s for the ranks to exit; {keys} kills them now")
        case facts.AwaitingLeftovers(names):
            left = f"what the script left behind ({listing(names)})"
            return Words(f"the ranks have finished; waiting for {left} while it reads or writes; Ctrl-C ends it now")
        case facts.MemoryHeld(sizes):
            where = ", ".join(f"{size(amount)} on GPU {gpu}" for gpu, amount in sizes.items())
            return Words(f"the job's processes are gone, but memory has not come back: {where}")
    return None
