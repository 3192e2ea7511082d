"""The words for where a NaN was born."""

import re

from ...protocol import facts
from ...protocol.nan_origin import BadSample, Operand, Operation
from ...protocol.wording import Words, frame_line, name_step, say
from ...words import count, listing

# A pattern of operations' names -> (what makes NaN of finite numbers there, the fix).
_FORWARD = {
    "softmax|attention": ("a row that is all -inf", "Leave at least one position of each row unmasked."),
    r"^log(2|10|1p)?$": ("the log of a negative number", "Clamp its input: x.clamp_min(1e-8)."),
    "^r?sqrt$": ("the root of a negative number", "Clamp its input: x.clamp_min(1e-8)."),
    "^pow$": ("a negative number to a fractional power", "Clamp its input: x.clamp_min(1e-8)."),
    "^(true_)?div": ("0/0", "Add a small number to the divisor."),
    "^mean$": ("a mean of no elements", "Divide the sum by max(count, 1)."),
    "^(std|var)": ("the variance of a single element", "Pass correction=0, or avoid a batch of one."),
    "^nll_loss|^cross_entropy": ("a mean over no labels, since all are ignored", "Divide the sum by max(count, 1)."),
    "^a(cos|sin|tanh)": ("a number outside -1 to 1", "Clamp its input to just inside that range."),
}
_WITH_INFINITY = {
    "^mul$": "0 times infinity",
    "^(add|sub|sum|mean)$": "infinity minus infinity",
    "^div": "infinity over infinity",
}
_INFINITE = {r"^log(2|10)?$": "the log of 0", "^(div|reciprocal|rsqrt)": "a division by 0"}
_BACKWARD = {
    r"^(r?sqrt|pow|std|log(2|10)?|.*norm)$": ("its slope at 0 is infinite", "Add a small number to its input."),
    "^a(cos|sin|tanh)": ("its slope at -1 and 1 is infinite", "Clamp its input to just inside that range."),
    "^div": ("a division by 0", "Add a small number to the divisor."),
}
_NO_REASON = "", ""

_TRACE_NAN = "For its operation, module and line, run the same command with --trace-nan-from {}."
_LOWER_THE_RATE = (
    "Lower the learning rate{} or warm it up for longer, and clip gradients with torch.nn.utils.clip_grad_norm_."
)
_MEND_SAMPLE = "Mend or drop that sample, or the transform that made it."


def _look_up(table: dict[str, tuple[str, str]], name: str) -> tuple[str, str]:
    return next((said for pattern, said in table.items() if re.search(pattern, name)), _NO_REASON)


def _first(table: dict[str, str], name: str) -> str:
    return next((said for pattern, said in table.items() if re.search(pattern, name)), "")


def _has_zero_in_range(operation: Operation) -> bool:
    return any(operand.low <= 0 <= operand.high for operand in operation.inputs)


def _why_infinite(operation: Operation) -> tuple[str, str]:
    if operation.is_backward:
        return _look_up(_BACKWARD, operation.name) if _has_zero_in_range(operation) else _NO_REASON
    if (reason := _first(_INFINITE, operation.name)) and _has_zero_in_range(operation):
        return reason, "Keep its input away from 0: x.clamp_min(1e-8)."
    are_finite = operation.inputs and all(operand.is_finite for operand in operation.inputs)
    return ("an overflow", "") if operation.is_certain and are_finite and "fill" not in operation.name else _NO_REASON


def _why(operation: Operation) -> tuple[str, str]:
    name, inputs = operation.name, operation.inputs
    if operation.is_infinite:
        return _why_infinite(operation)
    if any(operand.has_nan for operand in inputs):
        if operation.is_backward:
            return "a NaN from the forward pass, which a mask does not keep out of the gradient", ""
        return "a constant that is NaN", ""
    if re.search("softmax", name) and any(operand.high == float("inf") for operand in inputs):
        return "an input of +inf", ""
    if any(operand.has_infinity for operand in inputs) and not re.search("softmax|attention", name):
        reason = "0 times infinity" if operation.is_backward else _first(_WITH_INFINITY, name)
        return reason or "an infinite input", ""
    return _look_up(_BACKWARD if operation.is_backward else _FORWARD, name)


def _operand(operand: Operand) -> str:
    values = f"{operand.low:.3g}" if operand.low == operand.high else f"{operand.low:.3g} to {operand.high:.3g}"
    return f"{operand.dtype}{operand.shape or ''} {'with NaN' if operand.has_nan else values}"


def _name(operation: Operation) -> str:
    places = (("in", operation.module), ("after", operation.after), ("before", operation.before))
    where = " and ".join(
        f"{word} {'layer ' if module[0].isdigit() else ''}{module}" for word, module in places if module
    )
    return ("the backward pass of " if operation.is_backward else "") + operation.name + (f", {where}" if where else "")


def _lines(lead: str, operation: Operation, reason: str) -> list[str]:
    lines = [f"{lead} {_name(operation)}{f': {reason}' if reason else ''}."]
    if operation.frame:
        lines.append(f"  {frame_line(operation.frame)}")
    if operation.inputs:
        lines.append(f"  inputs: {'; '.join(map(_operand, operation.inputs))}")
    return lines


def _operation(fact: facts.NanOrigin, operation: Operation) -> Words:
    value = "infinity" if operation.is_infinite else "NaN"
    if operation.was_given_it:
        lines = _lines(f"The {value} was already in an input of", operation, "")
        source = "the data, a label, a constant, or something computed without gradients"
        if fact.is_traced:
            source = "another rank, the data, or code that is no torch function"
        return Words("", [*lines, f"It came from {source}."])
    reason, fix = _why(operation)
    if operation.is_certain:
        lines = _lines(f"The {value} was born in", operation, reason)
    elif reason and not operation.rivals:
        lines = _lines(f"Most likely the {value} was born in", operation, f"{reason} does that")
    else:
        lines = _lines(f"The first {value} that can still be seen is at", operation, reason and f"{reason} does that")
        fix = ""
        if operation.rivals:
            lines.append(f"It may also have come from just before that: {listing(operation.rivals, 6)}.")
    if fact.infinity and not fact.infinity.was_given_it:
        (reason, better_fix), earlier = _why(fact.infinity), "infinity" if fact.infinity.is_infinite else "NaN"
        lead = f"That {earlier} {'came' if fact.infinity.is_certain else 'most likely came'} from"
        lines, fix = lines + _lines(lead, fact.infinity, reason), fix or better_fix
    return Words("", lines, [fix] if fix else [])


def _sample(fact: facts.NanOrigin, sample: BadSample) -> str:
    what = ("NaN" if sample.is_nan else "an infinity") + (f" in batch{sample.part}" if sample.part else "")
    if len(sample.indices) == 1:
        return f"The sample with index {sample.indices[0]} holds {what}."
    if sample.indices:
        return f"The samples with indices {listing(list(map(str, sample.indices)), 16)} hold {what}."
    return f"Rank {fact.rank}'s data holds {what}. {_batch(fact)}".rstrip()


def _batch(fact: facts.NanOrigin) -> str:
    return f"That step's batch had the indices {listing(list(map(str, fact.batch)), 64)}." if fact.batch else ""


def words_for_origin(fact: facts.NanOrigin) -> Words:
    words = Words() if fact.kind == "divergence" else _birth(fact)
    if not fact.trend_steps:
        return words
    trend = ", ".join(f"{loss:.3g}" for loss in fact.trend)
    rate = f" (now {fact.learning_rate:g})" if fact.learning_rate else ""
    lead = "Training diverged:" if fact.kind == "divergence" else "Before that,"
    grew = f"{lead} the loss had grown for {count(fact.trend_steps, 'step')}: {trend}."
    return Words("", [*words.details, grew], [*words.fixes, _LOWER_THE_RATE.format(rate)])


def _birth(fact: facts.NanOrigin) -> Words:
    trace = [] if fact.is_traced else [_TRACE_NAN.format(max(fact.update - 1, 0))]
    if fact.kind == "sample" and fact.sample:
        return Words("", [_sample(fact, fact.sample)], [_MEND_SAMPLE])
    if fact.operation:
        words = _operation(fact, fact.operation)
        is_open = fact.operation.was_given_it or not fact.operation.is_certain
        details = [*words.details, _batch(fact)] if is_open and fact.batch else words.details
        other = [f"{_sample(fact, fact.sample)} That may be the cause instead."] if fact.sample else []
        return Words("", [*details, *other], [*words.fixes, *trace])
    if fact.kind == "weights":
        return Words("", [f"The parameter {fact.parameter} was not finite before that forward pass."], trace)
    if fact.kind == "backward":
        said = "The NaN was born in a backward pass or an update."
        if fact.parameter:
            said += f" In the model's order, the last parameter that it reached is {fact.parameter}."
        return Words("", [said], trace)
    gone = "Where it was born can no longer be seen: that step's graph is gone, or kept too little."
    return Words("", [f"{gone} {_batch(fact)}".rstrip()], trace)


say(
    facts.NanOrigin,
    lambda fact, who: words_for_origin(fact)._replace(summary=f"{who} met NaN in {name_step(fact.step, fact.update)}"),
)
