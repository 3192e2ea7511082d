"""The words for mistakes with data."""

from ...protocol.wording import Words, at_place, say
from ...words import number_ranges
from .records import (
    NeverReshuffled,
    OwnShare,
    PaddedValidation,
    SameBatches,
    SameRandomInput,
    SameSamples,
    SplitDiffers,
    UnreadShards,
    WholeDataSet,
)


def _same_batches(fact: SameBatches, who: str) -> Words:
    details = [f"{who.capitalize()} had the same input in all {fact.steps} steps compared, and do the work of one."]
    sharded = "Give the loader a DistributedSampler; an iterable data set must shard itself by rank."
    own = "Add the rank to the seed that picks the batches." if fact.is_random else "Pick the batches by rank."
    fix = sharded if fact.has_loader else own
    return Words(f"the ranks trained on the same batches{at_place(fact.at)}", details, [fix])


def _never_reshuffled(fact: NeverReshuffled, who: str) -> Words:
    summary = f"the loader{at_place(fact.at)} gave the same order in two epochs"
    fix = (
        "Call sampler.set_epoch(epoch) before each epoch."
        if fact.has_set_epoch
        else "Do not reset its seed each epoch."
    )
    return Words(summary, [f"Its sampler is meant to shuffle, and repeats itself on {who}."], [fix])


def _split_differs(fact: SplitDiffers, who: str) -> Words:
    if fact.what == "subset":
        why = f"{who.capitalize()} shard different subsets, so one may train on what another holds out."
        fix = "Split with the same seed on every rank: generator=torch.Generator().manual_seed(0)."
        return Words(f"the ranks split the data set differently{at_place(fact.at)}", [why], [fix])
    why = f"The shards of {who} overlap, and in each epoch some samples are left out."
    fix = "Give DistributedSampler the same seed and epoch on every rank. It picks each rank's share itself."
    return Words(f"the ranks shuffled the data set differently{at_place(fact.at)}", [why], [fix])


say(SameBatches, _same_batches)
say(NeverReshuffled, _never_reshuffled)
say(SplitDiffers, _split_differs)


def _unread_shards(fact: UnreadShards, who: str) -> Words:
    read = f"{'shard' if len(fact.read) == 1 else 'shards'} {number_ranges(fact.read)}"
    why = (
        f"Its DistributedSampler makes {fact.shards} shards, and {who} read only {read}. The rest is never trained on."
    )
    fix = "Give DistributedSampler the global rank, or leave `rank` and `num_replicas` out."
    return Words(f"the ranks trained on the same batches{at_place(fact.at)}", [why], [fix])


def _note(summary: str, fix: str) -> Words:
    return Words(summary, fixes=[fix])


say(UnreadShards, _unread_shards)
say(
    SameSamples,
    lambda fact, who: _note(
        f"all ranks load the same samples{at_place(fact.at)}", "Unless meant, add a DistributedSampler."
    ),
)
say(
    SameRandomInput,
    lambda fact, who: _note(
        f"every rank gives the model the same changing input{at_place(fact.at)}",
        "If it is noise, add the rank to the seed.",
    ),
)
say(
    WholeDataSet,
    lambda fact, who: _note(
        f"each rank reads its whole data set of {fact.length:,} samples{at_place(fact.at)}",
        "If all have the same one, add a DistributedSampler.",
    ),
)
say(
    OwnShare,
    lambda fact, who: _note(
        f"each rank validates only its own share{at_place(fact.at)}",
        "Join the metric with all_reduce.",
    ),
)
say(
    PaddedValidation,
    lambda fact, who: _note(
        f"the sampler repeats {fact.padding} of {fact.length:,} validation samples{at_place(fact.at)}",
        "Cut what you gather to len(dataset).",
    ),
)
