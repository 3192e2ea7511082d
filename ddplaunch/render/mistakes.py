"""The words for mistakes that raise no error."""

from ..protocol import facts
from ..protocol.observations import Fact
from ..words import listing, name_ranks
from .words import Words, at_place

_REPLICA_FIXES = {
    "past_wrapper": "Call the DDP wrapper, model(x), and not model.module(x) or one of its methods.",
    "unknown_to_ddp": "Unfreeze, add or replace parameters before wrapping the model, or wrap it again afterwards.",
    "learning_rate": "Step the scheduler on every rank, and give it a metric that has been averaged over the ranks.",
    "loaded": "Load the checkpoint on every rank, or before wrapping the model: DDP then copies rank 0's weights.",
    "no_sync": "Run the last forward and backward pass before each optimizer.step() outside no_sync.",
    "unknown": "Look for whatever changes weights or gradients on one rank: a skipped optimizer.step(), clipping by a "
    "rank's own value, noise, or an optimizer's state that only some ranks loaded.",
}


def words_for_mistake(fact: Fact, who: str) -> Words | None:
    match fact:
        case facts.ReplicasDiffer(cause, since):
            when = f"since update {since} or earlier" if since else "from the start"
            details = [f"The weights of {who} have differed {when}{_why_replicas_differ(fact)}"]
            fix = _REPLICA_FIXES["no_sync" if cause == "never_synced" else cause]
            return Words("the ranks trained different models", details, [fix])
        case facts.SameBatches(steps, at, has_loader):
            details = [f"{who.capitalize()} had the same input in all {steps} steps compared, and do the work of one."]
            sharded = "Give the loader a DistributedSampler; an iterable data set must shard itself by rank."
            fix = sharded if has_loader else "Add the rank to the seed that picks the batches."
            return Words(f"the ranks trained on the same batches{at_place(at)}", details, [fix])
        case facts.NeverReshuffled(at, has_set_epoch):
            summary = f"the loader{at_place(at)} gave the same order in two epochs"
            fix = (
                "Call sampler.set_epoch(epoch) before each epoch."
                if has_set_epoch
                else "Do not reset its seed each epoch."
            )
            return Words(summary, [f"Its sampler is meant to shuffle, and repeats itself on {who}."], [fix])
        case facts.SplitDiffers("subset", at):
            why = f"So {who} take their shards from different subsets, and train on each other's validation samples."
            fix = "Split with the same seed on every rank: generator=torch.Generator().manual_seed(0)."
            return Words(f"the ranks split the data set differently{at_place(at)}", [why], [fix])
        case facts.SplitDiffers(_, at):
            why = f"So the shards of {who} overlap, and in each epoch some samples are left out."
            fix = "Give DistributedSampler the same seed and epoch on every rank. It picks each rank's share itself."
            return Words(f"the ranks shuffled the data set differently{at_place(at)}", [why], [fix])
        case facts.NotLearning(parameters, at):
            why = f"On {who} these get gradients and never change: {listing(parameters, 6)}."
            fix = "Make the optimizer after the last change to the model, from the model that is trained."
            return Words(f"the optimizer{at_place(at)} holds other parameters than the model's", [why], [fix])
        case facts.SharedFile(path, at):
            why = f"{who.capitalize()} saved {path} in the same step, which can leave it torn."
            fix = "Save under `if rank == 0`, or put the rank into the file's name."
            return Words(f"several ranks wrote one file{at_place(at)}", [why], [fix])
        case facts.Strict(kind):
            return Words(details=[f"This ends the job under --strict. If it is meant, pass --allow {kind}."])
    return None


def _why_replicas_differ(fact: facts.ReplicasDiffer) -> str:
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
