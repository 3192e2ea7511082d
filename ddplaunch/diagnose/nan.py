"""Whether NaN has put a job beyond repair, and where it began."""

import math
from collections.abc import Sequence

from ..protocol.observations import NanEvidence, RankView
from ..protocol.verdicts import Notice, Policy, Verdict
from ..words import count, listing, name_ranks
from .frames import at, short_place

# Time for a script to notice NaN weights, and to drop them or roll back.
_UPDATES_ON_NAN, _SECONDS_ON_NAN = 2, 2.0

_FIND_THE_OPERATION = "torch.autograd.set_detect_anomaly(True) names the operation. Suspect sqrt, log or / at 0."
_GO_ON = (
    "To drop such updates on all ranks and train on, pass --on-nan skip. "
    "If the script recovers from NaN by itself, pass --on-nan warn."
)


def _has_finished(view: RankView) -> bool:
    return view.ending is not None and not view.ending.code


def is_lost(view: RankView, policy: Policy) -> bool:
    nan = view.nan
    if nan is None:
        return False
    if nan.is_reported or nan.spared_file or nan.streak >= policy.nan_patience:
        return True
    trains_on = bool(nan.parameters) and nan.updates_on_nan >= _UPDATES_ON_NAN and not nan.may_recover
    return trains_on and (nan.seconds_on_nan >= _SECONDS_ON_NAN or _has_finished(view))


def warn_of_nan(views: Sequence[RankView], policy: Policy) -> list[Notice]:
    if lost := judge_nan(views, policy):
        text = " ".join([f"{lost.summary}; the job goes on.", *lost.details])
        return [] if policy.stop_on_nan else [Notice("nan", text)]
    found = []
    for view in views:
        if (nan := view.survived_nan) and nan.is_harmless:
            text = f"rank {view.rank}'s loss is NaN{at(nan.frames)}, but the weights are finite and still changing"
            found.append(Notice("harmless nan", f"{text}. A mean over an empty mask does that"))
        elif nan:
            text = f"rank {view.rank}'s weights turned NaN in step {nan.step}{at(nan.frames)}"
            found.append(Notice("nan", f"{text}; the script has since dropped or restored them"))
        if (nan := view.nan) and nan.parameters and _has_finished(view):
            text = f"rank {view.rank}'s weights turned NaN in step {nan.step}{at(nan.frames)}"
            found.append(Notice("nan at the end", f"{text}, and its script ended with them: {listing(nan.parameters)}"))
    return found


def judge_nan(views: Sequence[RankView], policy: Policy) -> Verdict | None:
    fatal = next((view.nan for view in views if is_lost(view, policy)), None)
    if fatal is None:
        return None
    findings = [
        (view.rank, nan)
        for view in views
        if (nan := view.nan) and (is_lost(view, policy) or not (nan.cause == "dropped" or nan.is_harmless))
    ]

    def origin(finding: NanEvidence) -> tuple[int, bool]:
        # One rank's bad loss reaches the others as a bad gradient in the same step.
        seen_here = finding.cause in ("loss", "reported") or (bool(finding.losses) and math.isinf(finding.losses[-1]))
        return finding.step, not seen_here

    first = min((finding for _, finding in findings), key=origin)
    ranks = [rank for rank, finding in findings if origin(finding) == origin(first)]
    if origin(first)[1]:
        ranks = [view.rank for view in views]
        what = "a NaN gradient under a finite loss" if first.cause == "gradient" else "the first of many dropped steps"
        verdict = Verdict.of("nan", ranks, f"{what} in step {first.step}")
        if first.cause == "gradient":
            verdict.details = ["Ranks average their gradients before they can be seen, so any rank may be the source."]
            verdict.hints = [_FIND_THE_OPERATION]
    elif any(finding.is_read_late for _, finding in findings) and first.step and len(ranks) == len(views) > 1:
        what = (
            f"every rank had a NaN loss in step {first.step}, most likely from a NaN gradient in step {first.step - 1}"
        )
        verdict = Verdict.of("nan", ranks, what)
        verdict.hints = [_FIND_THE_OPERATION]
    else:
        what = {"reported": "reported a NaN loss", "loss": "had a NaN loss"}.get(first.cause, "had an infinite loss")
        verdict = Verdict.of("nan", ranks, f"{name_ranks(ranks)} {what} in step {first.step}")
    verdict.where = short_place(first.frames or fatal.frames)
    verdict.summary += f" ({verdict.where})" if verdict.where else ""
    if first.losses:
        verdict.details.append(f"The losses before it: {', '.join(f'{loss:.4g}' for loss in first.losses)}")
    if parameters := first.parameters or fatal.parameters:
        verdict.details.append(f"The weights now hold NaN: {listing(parameters)}")
    if fatal.streak >= policy.nan_patience:
        verdict.details.append(f"{count(policy.nan_patience, 'step')} in a row had a NaN loss or were dropped.")
    if fatal.streak >= policy.nan_patience and not parameters:
        verdict.hints.append("If the script recovers from that, raise --nan-patience.")
    else:
        verdict.hints.append(_GO_ON)
    spared = dict.fromkeys(finding.spared_file for _, finding in findings if finding.spared_file)
    verdict.details += [f"{path} was kept as it was, not overwritten with NaN." for path in list(spared)[:2]]
    return verdict
