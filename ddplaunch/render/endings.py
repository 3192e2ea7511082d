"""The words for ends that no rank caused, and for what the launcher is waiting for."""

from ..protocol import facts
from ..protocol.wording import Words, detail, say
from ..words import count, listing, name_ranks, signal_name, size
from . import advice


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


def _keys_to_insist(fact: facts.StayingToTell | facts.AwaitingExit) -> str:
    return "Ctrl-C again" if fact.has_had_ctrl_c else "Ctrl-C twice"


def _staying_to_tell(fact: facts.StayingToTell, who: str) -> Words:
    keys = _keys_to_insist(fact)
    return Words(f"waiting for the other nodes, to tell them that the job is stopped; {keys} leaves now")


def _awaiting_save(fact: facts.AwaitingSave, who: str) -> Words:
    keys = "a second Ctrl-C" if fact.has_had_ctrl_c else "Ctrl-C twice"
    return Words(f"stopping once {fact.name} is written; {keys} will break it")


def _awaiting_exit(fact: facts.AwaitingExit, who: str) -> Words:
    return Words(f"waiting up to {fact.seconds:.0f}s for the ranks to exit; {_keys_to_insist(fact)} kills them now")


def _awaiting_leftovers(fact: facts.AwaitingLeftovers, who: str) -> Words:
    left = f"what the script left behind ({listing(fact.names)})"
    return Words(f"the ranks have finished; waiting for {left} while it writes or sends; Ctrl-C ends it now")


def _memory_held(fact: facts.MemoryHeld, who: str) -> Words:
    where = ", ".join((f"{size(amount)} on GPU {gpu}" for gpu, amount in fact.sizes.items()))
    return Words(f"the job's processes are gone, but memory has not come back: {where}")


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
say(facts.StillGathering, lambda fact, who: Words(fact.status))
say(facts.StayingForOthers, _staying_for_others)
say(facts.StayingToTell, _staying_to_tell)
say(facts.AwaitingSave, _awaiting_save)
say(facts.AwaitingExit, _awaiting_exit)
say(facts.AwaitingLeftovers, _awaiting_leftovers)
say(facts.MemoryHeld, _memory_held)
