"""The words for NaN. Those for its origin are in origin/words.py."""

from ..protocol.wording import Words, at_place, detail, name_step, say
from ..words import count, listing
from .origin import words as origin_words  # noqa: F401  (registers them)
from .records import (
    BeganRuined,
    EndedWithNan,
    FirstNan,
    HarmlessNan,
    MayBeATrial,
    MayGoOnAfterNan,
    NanLosses,
    NanMetric,
    NanStatistics,
    NanStreak,
    NanWeights,
    OneOfSeveralModels,
    RecoveredFromNan,
    StoppedBeforeWrite,
)

GO_ON_AFTER_NAN = (
    "To drop such updates on all ranks and train on, pass --on-nan skip. "
    "If the script recovers from NaN by itself, pass --on-nan warn."
)
MORE_PATIENCE = "If the script recovers from that, raise --nan-patience."


def _first_nan(fact: FirstNan, who: str) -> Words:
    step = name_step(fact.step, fact.update)
    summaries = {
        "loss": f"{who} had a NaN loss in {step}",
        "reported": f"{who} reported a NaN loss in {step}",
        "infinite_loss": f"{who} had an infinite loss in {step}",
        "gradient": f"{f'{who} had ' if fact.is_placed else ''}a NaN gradient under a finite loss in {step}",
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


def _began_non_finite(fact: BeganRuined, who: str) -> Words:
    before = "The weights were not finite even before the first step."
    return Words("", [before], ["If the script has resumed, give it an earlier checkpoint."])


def _one_of_several_models(fact: OneOfSeveralModels, who: str) -> Words:
    lost = f"{who} has lost a model to NaN in step {fact.step}{at_place(fact.at)}"
    return Words(f"{lost}; the job is not stopped, since it trains other models too")


def _harmless_nan(fact: HarmlessNan, who: str) -> Words:
    summary = f"{who}'s loss is NaN{at_place(fact.at)}, but the weights are finite and still changing"
    return Words(summary, ["A mean over an empty mask does that"])


def _recovered_from_nan(fact: RecoveredFromNan, who: str) -> Words:
    if fact.is_still_there:
        seen = f"some of {who}'s weights held NaN or infinity in step {fact.step}{at_place(fact.at)}"
        return Words(f"{seen}; they still do, and the script goes on with a finite loss")
    turned = f"{who}'s weights turned NaN or infinite in step {fact.step}{at_place(fact.at)}"
    return Words(f"{turned}; the script has since dropped or restored them")


def _ended_with_nan(fact: EndedWithNan, who: str) -> Words:
    turned = f"{who}'s weights turned NaN or infinite in step {fact.step}{at_place(fact.at)}"
    return Words(f"{turned}, and its script ended with them: {listing(fact.parameters)}")


def _nan_statistics(fact: NanStatistics, who: str) -> Words:
    summary = f"the NaN in step {fact.step} left {who}'s batch-norm statistics NaN"
    return Words(f"{summary}; training goes on, but evaluation will give NaN", fixes=["Try --on-nan skip"])


def _stopped_before_write(fact: StoppedBeforeWrite, who: str) -> Words:
    before = {
        "save": f"saved them to {fact.path}" if fact.path else "saved them",
        "opened": f"saved them to {fact.path}, which the script had already opened and emptied",
        "overwrite": f"overwrote {fact.path}",
        "rename": f"renamed {fact.path}",
        "remove": f"removed {fact.path}",
    }
    return detail(f"The job was stopped{at_place(fact.at)}, before it {before[fact.act]}.")


say(StoppedBeforeWrite, _stopped_before_write)
say(FirstNan, _first_nan)
say(NanWeights, lambda fact, who: detail(f"The weights now hold NaN or infinity: {listing(fact.parameters)}"))
say(BeganRuined, _began_non_finite)
say(NanStreak, lambda fact, who: detail(f"{count(fact.steps, 'step')} in a row had a NaN loss or were dropped."))
say(MayGoOnAfterNan, lambda fact, who: Words(fixes=[MORE_PATIENCE if fact.needs_patience else GO_ON_AFTER_NAN]))
say(
    MayBeATrial,
    lambda fact, who: Words(fixes=["If this is a sweep's first trial, and it may diverge, pass --on-nan warn."]),
)
say(OneOfSeveralModels, _one_of_several_models)
say(HarmlessNan, _harmless_nan)
say(RecoveredFromNan, _recovered_from_nan)
say(EndedWithNan, _ended_with_nan)
say(NanMetric, lambda fact, who: Words(f"{who} reported NaN for {fact.subject!r} in step {fact.step}"))
say(NanStatistics, _nan_statistics)


say(
    NanLosses,
    lambda fact, who: Words(
        f"{count(fact.count, 'NaN loss')} among {fact.of:,}{at_place(fact.at)}",
        fixes=["A mean over no elements does that, or an overflow."],
    ),
)
