"""Compares what a resumed run starts from with what the unbroken run had after its save. It goes by state alone."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from ...protocol.checks import CheckResult
from ...protocol.observations import Fact
from ...protocol.places import place_of
from ...protocol.verdicts import Finding
from ...words import count, listing
from .records import (
    BestReplaced,
    DataLost,
    GeneratorsAfresh,
    NotResumed,
    OptimizerLost,
    PlateauLost,
    RateLost,
    ScalerLost,
    SnapshotLost,
    WeightsLost,
    WeightsRounded,
)
from .states import Draw, Fingerprint, Part, StepState, Trace, TracedSave

_PRECISION = 1e-6
_FIRST_BATCHES = 3  # a resumed run that gets this many batches right has found its place
_NOTES = {
    GeneratorsAfresh: "generators_afresh",
    WeightsRounded: "weights_rounded",
    BestReplaced: "best_replaced",
    SnapshotLost: "snapshot_lost",
}


def _likeness(saved: Fingerprint, now: Fingerprint) -> Literal["same", "rounded", "other"]:
    def are_close(one: Sequence[float], other: Sequence[float]) -> bool:
        return all(abs(a - b) <= _PRECISION * saved.norm for a, b in zip(one, other, strict=True))

    if are_close(saved.sums, now.sums):
        return "same"
    return "rounded" if any(map(are_close, saved.rounded, now.rounded)) else "other"


def _weights(state: StepState) -> Part:
    return state.parts[0]


def _have_other_weights(one: StepState, other: StepState) -> bool:
    return _likeness(_weights(one).fingerprint, _weights(other).fingerprint) == "other"


def _twins(part: Part, state: StepState) -> list[Part]:
    return [twin for twin in state.parts if (twin.kind, twin.name, twin.layout) == (part.kind, part.name, part.layout)]


def _changes_often(part: Part, states: Sequence[StepState]) -> bool:
    firsts = {state.updates: state for state in reversed(states)}.values()
    values = {tuple(tuple(twin.fingerprint.sums) for twin in _twins(part, state)) for state in firsts}
    return len(values) > len(firsts) / 2


def _changing(state: StepState, states: Sequence[StepState]) -> Iterator[Part]:
    """Yield the parts that training changes. A tensor list may be a snapshot, so it must change at most updates."""
    for part in state.parts[1:]:
        present = (twins for other in states if (twins := _twins(part, other)))
        has_changed = any(all(twin.fingerprint.sums != part.fingerprint.sums for twin in twins) for twins in present)
        if has_changed and (part.is_a_module or _changes_often(part, states)):
            yield part


def _is_a_snapshot(part: Part, states: Sequence[StepState]) -> bool:
    """Whether a part has the very weights that the model had at some step, like a best copy and unlike an average."""
    return any(norm in _weights(state).norms for norm in part.norms for state in states if state.passes)


def _lost_parts(saved: StepState, now: StepState, before: Trace, after: Trace, rank: int) -> Iterator[Fact]:
    likeness = _likeness(_weights(saved).fingerprint, _weights(now).fingerprint)
    if likeness == "rounded":
        yield WeightsRounded()
    elif likeness == "other":
        yield WeightsLost("weights", "", _weights(saved).fingerprint.norm, _weights(now).fingerprint.norm)
    if rank != 0:  # other ranks' statistics are seldom saved
        return
    moving = list(_changing(now, after.states))
    for part in _changing(saved, before.states):
        twins = [twin for twin in _twins(part, now) if twin in moving] or _twins(part, now)
        if twins and all(_likeness(part.fingerprint, twin.fingerprint) == "other" for twin in twins):
            lost = WeightsLost(part.kind, part.name, part.fingerprint.norm, twins[0].fingerprint.norm)
            yield SnapshotLost(part.name) if _is_a_snapshot(part, before.states) else lost


def _lost_optimizers(saved: StepState, now: StepState) -> Iterator[Fact]:
    for number, old in enumerate(saved.optimizers, 1):
        twins = [twin for twin in now.optimizers if (twin.name, twin.layout) == (old.name, old.layout)]
        is_kept = any(
            new.steps == old.steps
            and all(
                key in new.state and _likeness(moments, new.state[key]) != "other" for key, moments in old.state.items()
            )
            for new in twins
        )
        if twins and (old.state or old.steps) and not is_kept:
            name = old.name if len(saved.optimizers) == 1 else f"optimizer {number} ({old.name})"
            yield OptimizerLost(name, old.steps, twins[0].steps, not twins[0].state)
    for seen, seen_now in zip(saved.plateaus, now.plateaus, strict=False):
        if seen != seen_now:
            yield PlateauLost(seen, seen_now)
    for (scale, steps), (scale_now, steps_now) in zip(saved.scalers, now.scalers, strict=False):
        if (scale, steps) != (scale_now, steps_now):
            yield ScalerLost(scale, scale_now, int(steps), int(steps_now))


def _lost_rate(saved: StepState, now: StepState, before: Trace, after: Trace, *, is_in_step: bool) -> Fact | None:
    """Find the first learning rate that differs. A run that repeats part of an epoch reaches the next rate later."""
    seen = [
        (at, before.rates.get(saved.passes + passes, []), rates)
        for at, (passes, rates) in enumerate(after.rates.items(), 1)
    ]
    ends = _first_steps_of_epochs(_trained_on(before), saved.passes), _first_steps_of_epochs(_trained_on(after), 0)
    if parted := min(ends[0] ^ ends[1], default=0):  # a schedule may go by epochs, which end apart from here on
        seen = [pair for pair, passes in zip(seen, after.rates, strict=True) if passes < parted or pair[0] == 1]
    ahead = [(steps, saved.forecast.get(steps, []), rates) for steps, rates in now.forecast.items()]
    for pairs in (seen if is_in_step else seen[:1], ahead):
        for distance, old, new in pairs:
            for one, other in zip(old, new, strict=False):
                if not math.isclose(one, other, rel_tol=_PRECISION, abs_tol=1e-12):
                    return RateLost(one, other, distance, pairs is ahead, before.has_scheduler)
    return None


def _trained_on(trace: Trace) -> list[Draw]:
    """Return the draws of the epochs that span several steps, or else the model's inputs."""
    steps = {(draw.epoch, draw.passes) for draw in trace.draws}
    steps_of = Counter(epoch for epoch, _ in steps)
    return [draw for draw in trace.draws if steps_of[draw.epoch] > 1] or trace.inputs


def _batches_after(draws: Sequence[Draw], passes: int) -> list[Draw]:
    """Return the draws from the second step on, when a script that reads ahead or skips is as far in both runs."""
    return [draw for draw in draws if draw.passes > passes]


def _first_steps_of_epochs(draws: Sequence[Draw], passes: int) -> set[int]:
    """Return the steps at which later epochs begin, counted from `passes`."""
    firsts = {draw.epoch: draw.passes - passes for draw in reversed(draws)}
    return {step for step in firsts.values() if step > 1}


def _lost_data(saved: StepState, draws: Sequence[Draw], resumed: Sequence[Draw]) -> DataLost | None:
    expected, got = _batches_after(draws, saved.passes), _batches_after(resumed, 0)
    pairs = enumerate(zip(expected, got, strict=False))
    at = next((at for at, (one, other) in pairs if one.digest != other.digest), None)
    if at is None:
        return None
    has_found_its_place = at >= _FIRST_BATCHES or (at > 0 and got[at].epoch != got[0].epoch)
    if has_found_its_place:
        is_at_an_end = got[at].epoch != got[at - 1].epoch or expected[at].epoch != expected[at - 1].epoch
        return DataLost(
            "next_epoch" if is_at_an_end and got[at].has_epochs and not got[at].is_random else "other_order"
        )
    earlier = [draw for draw in draws if draw.passes <= saved.passes]
    again = next((draw for draw in reversed(earlier) if draw.digest == got[0].digest), None)
    later = next((draw for draw in draws if draw.passes > saved.passes and draw.digest == got[0].digest), None)
    was_at_an_end = all(draw.epoch != expected[0].epoch for draw in draws if draw.passes < saved.passes)
    if again is None and later and later.epoch > expected[0].epoch and was_at_an_end and not later.is_random:
        return DataLost("later_epoch")
    if again is None or again.is_random:
        return DataLost("shuffled_afresh" if again else "other_order")
    is_mid_epoch = again.epoch == expected[0].epoch
    if is_mid_epoch and again.has_epochs:
        return DataLost("part_of_an_epoch")
    return DataLost("from_the_start" if again.epoch == draws[0].epoch else "earlier_epoch")


def _replaced(saved: StepState, before: Trace, after: Trace) -> Iterator[Fact]:
    """Find a checkpoint that only the resumed run overwrote, within as many steps as both runs have made."""
    reach = min(after.states[-1].passes, before.states[-1].passes - saved.passes)
    there = {path for save in before.saves if save.passes <= saved.passes for path in save.paths}
    unbroken = {path for save in before.saves if 0 < save.passes - saved.passes <= reach for path in save.paths}
    resumed = {path for save in after.saves if 0 < save.passes <= reach for path in save.paths}
    if replaced := (there & resumed) - unbroken:
        yield BestReplaced(os.path.basename(min(replaced)))


def _state_at(save: TracedSave, before: Trace, now: StepState) -> StepState | None:
    """Return the state that was saved. It may be a step or two older than the file, if a thread wrote that."""
    near = [
        state
        for state in reversed(before.states)
        if save.updates - 2 <= state.updates and 0 < state.passes <= save.passes
    ]
    alike = (state for state in near if not _have_other_weights(state, now))
    return next(itertools.chain(alike, near), None)


def _lost_on(rank: int, saved: StepState, before: Trace, after: Trace) -> list[Fact]:
    now = after.states[0]
    lost = [*_lost_parts(saved, now, before, after, rank), *_lost_optimizers(saved, now)]
    data = _lost_data(saved, _trained_on(before), _trained_on(after))
    lost += filter(None, [_lost_rate(saved, now, before, after, is_in_step=data != DataLost("part_of_an_epoch")), data])
    if before.draws_noise and saved.generator != now.generator:
        lost.append(GeneratorsAfresh())
    return lost + list(_replaced(saved, before, after))


def _as_finding(fact: Fact, ranks: list[int], at: str) -> Finding:
    kind = _NOTES.get(type(fact), "resume_differs")
    if isinstance(fact, DataLost) and fact.how not in ("from_the_start", "earlier_epoch", "later_epoch", "next_epoch"):
        kind = "resumed_elsewhere"
    if isinstance(fact, PlateauLost) and abs(fact.steps - fact.steps_now) == 1:  # saved just before its step
        kind = "plateau_off_by_one"
    return Finding(kind, ranks, [fact], where=at, level="warning" if kind == "resume_differs" else "note")


def _what_held(saved: StepState, before: Trace, after: Trace) -> str:
    kinds = {part.kind for part in _changing(saved, before.states) if not _is_a_snapshot(part, before.states)}
    parts = ["weights", *sorted("buffers" if kind == "buffers" else "other modules" for kind in kinds)]
    parts += dict.fromkeys(optimizer.name for optimizer in saved.optimizers if optimizer.state)
    parts += ["the scaler"] if saved.scalers else []
    parts += [f"learning rates for {count(len(after.rates), 'update')}"]
    draws, resumed = _trained_on(before), _trained_on(after)
    compared = _batches_after(resumed, 0)[: len(_batches_after(draws, saved.passes))]
    text = f"as at the save after update {saved.updates}: {listing(parts, 10)}"
    if not compared:
        return f"{text}. The data was not compared: neither a DataLoader's batches nor the model's inputs were seen"
    if _lost_data(saved, draws, resumed):
        return text
    text += f", the order of the data for {count(len(compared), 'batch')}"
    first, last = (
        {draw.epoch for draw in compared if draw.passes == end.passes} for end in (compared[0], compared[-1])
    )
    if first.isdisjoint(last):
        return f"{text}, into the next epoch"
    return f"{text}. The next epoch was not reached; with less data it would be" if after.draws else text


def compare(
    save: TracedSave, before: Mapping[int, Trace], after: Mapping[int, Trace], *, has_arguments: bool
) -> CheckResult:
    if before.keys() != after.keys() or not all(trace.rates and trace.states[0].parts for trace in after.values()):
        why = "the resumed run made no update; let the script train for longer after its save"
        return CheckResult("not_checked", why)
    states = {rank: _state_at(save, before[rank], after[rank].states[0]) for rank in before}
    if (saved := states[0]) is None or saved.passes >= max(before[0].rates):
        why = "the script made no update after its save; make it save sooner, or train longer"
        return CheckResult("not_checked", why)
    now, at = after[0].states[0], place_of(after[0].loads[-1] if after[0].loads else None)
    if _weights(saved).layout != _weights(now).layout:
        return CheckResult("not_checked", "the resumed run trains other parameters; check what --restart-args changes")
    lost: dict[str, tuple[Fact, list[int]]] = {}
    for rank, state in states.items():
        if state is None:
            continue
        for fact in _lost_on(rank, state, before[rank], after[rank]):
            lost.setdefault(f"{fact.tag} {vars(fact).get('name')}", (fact, []))[1].append(rank)
    if _have_other_weights(saved, now) and not any(optimizer.state or optimizer.steps for optimizer in now.optimizers):
        has_loaded = len(after[0].loads) > len(before[0].loads)
        began = NotResumed(has_loaded, has_arguments, [os.path.basename(path) for path in save.paths])
        if not has_loaded or _weights(before[0].states[0]).fingerprint.sums == _weights(now).fingerprint.sums:
            return CheckResult(
                "found", "", [Finding("not_resumed", list(after), [began], where=at if has_loaded else "")]
            )
    findings = [_as_finding(fact, ranks, at) for fact, ranks in lost.values()]
    if any(finding.level == "warning" for finding in findings):
        return CheckResult("found", "", findings)
    return CheckResult("held", _what_held(saved, before[0], after[0]), findings)
