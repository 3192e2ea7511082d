"""The words for replicas that differ or do not learn."""

from ...protocol.wording import Words, at_place, say
from ...words import listing, name_ranks
from .records import DifferAtTheEnd, NeverAveraged, NotLearning, ReplicasDiffer, TrainedOutsideDdp, ZeroLearningRate

_REPLICA_FIXES = {
    "past_wrapper": "Call the DDP wrapper, model(x), and not model.module(x) or one of its methods.",
    "unknown_to_ddp": "Unfreeze, add or replace parameters before wrapping the model, or wrap it again afterwards.",
    "learning_rate": "Step the scheduler on every rank, and give it a metric that has been averaged over the ranks.",
    "loaded": "Load the checkpoint on every rank, or before wrapping the model: DDP then copies rank 0's weights.",
    "no_sync": "Run the last forward and backward pass before each optimizer.step() outside no_sync.",
    "unknown": "Look for whatever changes weights or gradients on one rank: a skipped optimizer.step(), clipping by a "
    "rank's own value, noise, or an optimizer's state that only some ranks loaded.",
}


def _why_replicas_differ(fact: ReplicasDiffer) -> str:
    at = at_place(fact.at)
    match fact.cause:
        case "past_wrapper":
            return f": the forward pass goes past DDP, so the backward pass{at} averages no gradient."
        case "unknown_to_ddp":
            names = listing(fact.parameters, 6)
            return f": the backward pass{at} does not average what was unfrozen or added after wrapping: {names}."
        case "learning_rate":
            rates = ", but ".join(f"{rate} on {name_ranks(ranks)}" for rate, ranks in list(fact.sides.items())[:4])
            return f": the learning rate is {rates}."
        case "loaded":
            return f": only {name_ranks(fact.sides['loaded'])} called load_state_dict{at}."
        case "no_sync" | "never_synced":
            return f": updates follow a backward pass{at} under no_sync, which averages nothing."
    return "."


def _replicas_differ(fact: ReplicasDiffer, who: str) -> Words:
    when = f"since update {fact.since} or earlier" if fact.since else "from the start"
    details = [f"The weights of {who} have differed {when}{_why_replicas_differ(fact)}"]
    fix = _REPLICA_FIXES["no_sync" if fact.cause == "never_synced" else fact.cause]
    return Words("the ranks trained different models", details, [fix])


def _never_averaged(fact: NeverAveraged, who: str) -> Words:
    summary = "the ranks trained different models"
    if not fact.is_certain:
        return Words(f"{summary}, without DDP", fixes=["If they should train one, wrap it in DistributedDataParallel."])
    why = (
        f"A DistributedSampler splits the data among {who}, but the model of the optimizer{at_place(fact.at)} is not "
        f"wrapped, and its weights differ after update {fact.update:,}."
    )
    return Words(summary, [why], ["Wrap the model in DistributedDataParallel, which averages its gradients."])


def _not_learning(fact: NotLearning, who: str) -> Words:
    why = f"On {who} these get gradients and never change: {listing(fact.parameters, 6)}."
    fix = "Make the optimizer after the last change to the model, from the model that is trained."
    return Words(f"the optimizer{at_place(fact.at)} holds other parameters than the model's", [why], [fix])


say(ReplicasDiffer, _replicas_differ)
say(NeverAveraged, _never_averaged)
say(NotLearning, _not_learning)


say(
    TrainedOutsideDdp,
    lambda fact, who: Words(
        f"the optimizer{at_place(fact.at)} trains parameters outside DDP, which differ by rank",
        fixes=["Wrap them too, unless meant."],
    ),
)
say(
    DifferAtTheEnd,
    lambda fact, who: Words(
        f"the replicas were equal at update {fact.equal_at}, and differ at the end",
        fixes=["That is sound if the script changed them after training."],
    ),
)
say(
    ZeroLearningRate,
    lambda fact, who: Words(
        f"the learning rate{at_place(fact.at)} was 0 from update {fact.since} of {fact.updates:,} on",
        fixes=["Check its schedule."],
    ),
)
