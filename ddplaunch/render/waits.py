"""The words for deadlocks and hangs."""

from ..durations import format_duration
from ..protocol import facts
from ..protocol.wording import Words, at_place, detail, frame_line, say
from ..words import count, name_ranks
from . import advice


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


def _last_call(fact: facts.LastCall, who: str) -> Words:
    did = f"Rank {fact.rank} " + ("finished" if fact.call == "none" else f"called {fact.call}{at_place(fact.at)}")
    if fact.joined is None:
        return detail(f"{did}.")
    if not fact.joined:
        return detail(f"{did} without ever calling init_process_group.")
    did += f" after {count(fact.steps, 'step')}"
    if fact.most_steps > fact.steps:
        return Words("", [f"{did}; others have begun {fact.most_steps}."], [advice.UNEVEN])
    return Words("", [f"{did}."], [advice.SAME_ORDER])


def _different_collective(fact: facts.DifferentCollective, who: str) -> Words:
    fixes = [advice.SAME_ORDER, advice.UNEVEN] if fact.is_behind else [advice.SAME_ORDER]
    return Words(f"{who} called a different collective than the others", fixes=fixes)


def _mismatch(fact: facts.Mismatch, who: str) -> Words:
    in_group = f" of the group of {name_ranks(fact.members)}" if fact.members else ""
    return detail(f"Collective #{fact.seq}{in_group} is {', but '.join(map(_side, fact.sides))}.")


def _collectives_differ(fact: facts.CollectivesDiffer, who: str) -> Words:
    why = "NCCL does not compare the ranks' calls. It can finish small ones that differ, with wrong values."
    return Words(f"{who} called different collectives", [why], [advice.SAME_ORDER])


def _left_early(fact: facts.LeftEarly, who: str) -> Words:
    left = "exited with code 0" if fact.has_exited else "left the process group"
    how = f"{name_ranks(fact.ranks)} {left} while other ranks still needed {('it' if len(fact.ranks) == 1 else 'them')}"
    return detail(f"Then {how}.") if isinstance(fact, facts.LeftAfterwards) else Words(how)


def _both_receive(fact: facts.BothReceive, who: str) -> Words:
    why = "Each is in a recv from the other, and NCCL starts no send until that has finished."
    return Words(f"{who} wait for each other", [why], [advice.SEND_FIRST])


def _no_progress(fact: facts.NoProgress, who: str) -> Words:
    in_phase = f" in phase {fact.phase!r}" if fact.phase else ""
    return Words(f"{who} made no progress for {format_duration(fact.seconds)}{in_phase}")


def _first_collective_stuck(fact: facts.FirstCollectiveStuck, who: str) -> Words:
    late = "did not finish within the process group's timeout"
    late = late if fact.seconds is None else f"has not finished in {format_duration(fact.seconds)}"
    return Words(f"the first collective {late}", fixes=[advice.TRANSPORT])


def _stuck_rank(fact: facts.StuckRank, who: str) -> Words:
    reasons = {
        "stopped": f"Rank {fact.rank} (pid {fact.pid}) is stopped, by SIGSTOP or the like.",
        "gpu": f"Rank {fact.rank} waits for its GPU: a long kernel, or a collective in a CUDA graph.",
        "exit": f"Rank {fact.rank}'s script has ended, but a thread or an exit handler has not.",
        "gil": f"Rank {fact.rank} does not answer: native code holds the GIL.",
    }
    return detail(reasons[fact.why])


def _awaited_at_exit(fact: facts.AwaitedAtExit, who: str) -> Words:
    lines = []
    for helper in fact.awaited:
        lines.append(f"Its script has ended, and Python waits for the {helper.kind} that runs {helper.function}.")
        if helper.frame:
            lines.append(f"  {frame_line(helper.frame)}")
    return Words("", lines, [advice.END_HELPERS])


say(
    facts.SkippedBackward,
    lambda fact, who: Words(f"{who} skipped a backward pass", [_passes(fact)], [advice.SKIP_TOGETHER]),
)
say(facts.DifferentCollective, _different_collective)
say(facts.Mismatch, _mismatch)
say(facts.CollectivesDiffer, _collectives_differ)
say(
    facts.UnknownMismatch,
    lambda fact, who: Words(f"{who} and a peer called different collectives", fixes=[advice.SAME_ORDER]),
)
say(facts.EndedByBackend, lambda fact, who: detail(f"The backend ended {name_ranks(fact.ranks)} over the mismatch."))
say(facts.LeftEarly, _left_early)
say(facts.LastCall, _last_call)
say(facts.BothReceive, _both_receive)
say(facts.CircularWait, lambda fact, who: Words(f"{who} wait for each other", fixes=[advice.AGREED_ORDER]))
say(
    facts.WaitsFor,
    lambda fact, who: detail(*(f"Rank {rank} waits for {name_ranks(others)}." for rank, others in fact.ranks.items())),
)
say(facts.NoProgress, _no_progress)
say(facts.FirstCollectiveStuck, _first_collective_stuck)
say(facts.KeptOthersWaiting, lambda fact, who: Words(f"{who} kept the others waiting past the process group's timeout"))
say(facts.PastGroupTimeout, lambda fact, who: Words(fixes=[advice.LONGER_TIMEOUT]))
say(facts.EndedByTimeout, lambda fact, who: detail(f"The timeout ended rank {fact.rank}{at_place(fact.at)}."))
say(facts.StuckRank, _stuck_rank)
say(facts.AwaitedAtExit, _awaited_at_exit)
say(facts.BuildLock, lambda fact, who: Words(fixes=[f"{advice.BUILD_LOCK} {fact.path}"]))
say(facts.MayBeLongWork, lambda fact, who: Words(fixes=[advice.LONG_WORK]))
say(
    facts.HandlingExceptions,
    lambda fact, who: detail(
        *(f"Rank {e.rank} is handling an exception{at_place(e.at)}: {e.headline}" for e in fact.exceptions)
    ),
)
say(
    facts.NativeFrames,
    lambda fact, who: detail(
        f"Rank {fact.rank}'s native frames, innermost first:", *(f"  {name}" for name in fact.frames)
    ),
)
say(
    facts.LoaderWorker,
    lambda fact, who: detail(
        f"Its loader's worker (pid {fact.pid}) is at:", *(f"  {frame_line(frame)}" for frame in fact.frames)
    ),
)
