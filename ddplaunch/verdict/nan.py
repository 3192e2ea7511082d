"""Where NaN began, once some rank has found it beyond repair."""

import math
from collections.abc import Sequence

from ..observations import NanFinding, RankView
from ..words import count, listing, name_ranks
from .frames import short_place
from .model import Verdict

_FIND_THE_OPERATION = "torch.autograd.set_detect_anomaly(True) names the operation. Suspect sqrt, log or / at 0."
_GO_ON = "To drop such updates on all ranks and train on, pass --on-nan skip; to be told only, --on-nan warn."


def judge_nan(views: Sequence[RankView]) -> Verdict | None:
    findings = [(view.rank, view.nan) for view in views if view.nan]
    fatal = next((finding for _, finding in findings if finding.fatal), None)
    if fatal is None:
        return None

    def origin(finding: NanFinding) -> tuple[int, bool]:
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
    if fatal.fatal == "patience":
        verdict.details.append(f"{count(fatal.streak, 'step')} in a row had a NaN loss or were dropped.")
        verdict.hints.append("If the script recovers from that, raise --nan-patience.")
    else:
        verdict.hints.append(_GO_ON)
    spared = dict.fromkeys(finding.spared_file for _, finding in findings if finding.spared_file)
    verdict.details += [f"{path} was kept as it was, not overwritten with NaN." for path in list(spared)[:2]]
    return verdict
