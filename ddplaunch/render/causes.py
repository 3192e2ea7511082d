"""The words for what lies behind a crash or a deadlock."""

from ..protocol import facts
from ..protocol.observations import BadData, FailedSave
from ..protocol.wording import Words, at_place, detail, frame_line, say
from ..words import count, listing, name_ranks
from . import advice


def _caught(fact: facts.CaughtException, who: str) -> Words:
    name, _, message = fact.headline.partition(": ")
    summary = f"rank {fact.rank} caught {name} from {fact.at} in step {fact.step}"
    lines = message.strip().splitlines()  # a loader's worker puts its traceback first
    details = [f"Its message: {lines[-1] if 'Traceback' in message else lines[0]}"] if lines else []
    return Words(summary, details, [advice.FAIL_TOGETHER], is_a_detail_too=True)


def _call(side: facts.Called) -> str:
    name = side.name or "a collective"
    return (name if side.by == "script" else f"{name} in the {side.by} pass") + at_place(side.at)


def _diverged(fact: facts.Diverged, who: str) -> Words:
    odd, usual = fact.sides[0], fact.sides[-1]
    summaries = {
        "extra": f"{who} called {_call(odd)}, and {name_ranks(usual.ranks)} did not",
        "left_out": f"{who} left out {_call(usual)}",
        "size": f"{who} gave {_call(odd)} a tensor of another size",
        "undecided": f"{who} called different collectives",
    }
    sides = "; ".join(f"{name_ranks(side.ranks)} called {_call(side)}" for side in fact.sides)
    details = [f"The ranks first part at collective #{fact.seq}, after {count(fact.steps, 'step')}: {sides}."]
    if fact.has_paired:
        details.append("Those calls paired up, so the ranks went on out of step.")
    if fact.known_by == "earlier_steps":
        details.append(f"What {name_ranks(usual.ranks)} did is what the earlier steps did.")
    if fact.how == "undecided":
        details.append("Neither a majority nor the earlier steps show which side is wrong.")
    is_module = fact.how != "size" and odd.by == usual.by == "forward"
    fixes = [advice.SAME_MODULES if is_module else advice.SAME_SIZE if fact.how == "size" else advice.SAME_ORDER]
    return Words(summaries[fact.how], details, [*fixes, advice.UNEVEN] if fact.is_behind and not is_module else fixes)


def _lone_forward(fact: facts.LoneForward, who: str) -> Words:
    ran = f"{who} ran the wrapped model without gradients{at_place(fact.at)}"
    collective = "gathers its parameters" if fact.is_sharded else f"calls {fact.name or 'a collective'}"
    details = [f"The wrapper {collective} in that forward pass, also under no_grad, and that needs all ranks."]
    fixes = [advice.EVALUATE_ON_ALL if fact.is_sharded else advice.EVALUATE_THE_MODULE]
    if not fact.other_passes:
        return Words(f"only {ran}", details, fixes)
    passes = f"Such passes so far: {fact.passes:,} on {who}, and {fact.other_passes:,} on rank {fact.other_rank}."
    return Words(f"{ran} more often than rank {fact.other_rank}", [passes, *details], fixes)


def _resumed_alone(fact: facts.ResumedAlone, who: str) -> Words:
    summary = f"{who} did not resume: only {name_ranks(fact.ranks)} loaded a checkpoint{at_place(fact.at)}"
    return Words(summary, fixes=[advice.RESUME_ON_ALL], has_the_fix=True)


def _ran_out(fact: facts.RanOutOfBatches, who: str) -> Words:
    has = f"rank {fact.other_rank} has {'' if fact.is_all else 'drawn '}{fact.other_batches:,}"
    said = f"{name_ranks(fact.ranks).capitalize()} ran out of batches after {fact.batches:,}, and {has}"
    fix = advice.EQUAL_BATCHES if fact.is_training else advice.EQUAL_EVALUATION
    return Words("", [f"{said}, from the loader{at_place(fact.at)}."], [fix], has_the_fix=True)


def _left_out_batches(fact: facts.LeftOutBatches, who: str) -> Words:
    loader, batches = f"the loader{at_place(fact.at)}", count(fact.batches, "batch")
    did = f"left {loader} after {batches}" if fact.has_left else f"drew all {batches} of {loader}"
    passes = f"and began {count(fact.passes, 'backward pass')} in it"
    said = f"Rank {fact.rank} {did}, {passes}; rank {fact.other_rank} began {fact.other_passes:,}."
    return Words("", [said], [advice.STOP_TOGETHER if fact.has_left else advice.SKIP_TOGETHER], has_the_fix=True)


def _called_more_often(fact: facts.CalledMoreOften, who: str) -> Words:
    called, others = f"{name_ranks(fact.ranks).capitalize()} called {fact.at}", name_ranks(fact.other_ranks)
    said = f"{called} more often than {others}."
    if fact.times is not None:
        said = f"{called} {count(fact.times, 'time')}, and {others} only {count(fact.other_times, 'time')}."
    return Words("", [said], [advice.REDUCE_AFTER_THE_LOOP], has_the_fix=True)


def _given_tensors(fact: facts.GivenTensors, who: str) -> Words:
    sides = ", but ".join(f"{tensor} elements on {name_ranks(ranks)}" for tensor, ranks in fact.sides.items())
    return Words("", [f"The collective was given {sides}."])


def _bad_data(fact: BadData, who: str) -> Words:
    indices = listing([str(index) for index in fact.indices], 128)
    frames = [f"  {frame_line(frame)}" for frame in reversed(fact.frames)]
    if fact.what == "worker_died":
        said = f"The worker died with these indices to load: {indices}." if indices else "The worker was reading."
        return detail(said, *frames)
    if fact.what == "sample":
        said = f"The data set failed on the sample with index {indices}"
    else:
        said = f"The loader failed on the batch with indices {indices}" if indices else "The loader failed"
    return detail(said + (":" if frames else "."), *frames)


def _not_averaged(fact: facts.NotAveraged, who: str) -> Words:
    if not fact.parameters:
        return Words(
            f"{who} averaged no gradients in step {fact.step}{at_place(fact.at)}", fixes=[advice.SAME_BACKWARD]
        )
    summary = f"{who} gave some parameters no gradient in step {fact.step}{at_place(fact.at)}"
    return Words(summary, [f"They are: {listing(fact.parameters, 12)}"], [advice.FOR_KNOWN_ERRORS["unused_parameters"]])


def _group_left_out(fact: facts.GroupLeftOut, who: str) -> Words:
    called = f"Only {name_ranks(fact.callers)} called it, for a group of {name_ranks(fact.members)}."
    return Words(f"{who} left out new_group{at_place(fact.at)}", [called], [advice.ALL_MAKE_GROUPS])


def _threads_share_group(fact: facts.ThreadsShareGroup, who: str) -> Words:
    if fact.is_async_save:
        return Words("async_save's thread and the script use one process group", fixes=[advice.OWN_GROUP_FOR_SAVES])
    return Words(f"a second thread uses the main thread's process group{at_place(fact.at)}", fixes=[advice.OWN_GROUP])


def _models_differ(fact: facts.ModelsDiffer, who: str) -> Words:
    shapes = ", but ".join(f"{shape or 'missing'} on {name_ranks(ranks)}" for shape, ranks in fact.sides.items())
    said = f"{fact.tensor} is {shapes}."
    if fact.others:
        said += f" {count(fact.others, 'other tensor')} of the model {'differs' if fact.others == 1 else 'differ'} too."
    summary = f"the ranks gave DDP different models{at_place(fact.at)}"
    return Words(summary, [said], [advice.FOR_KNOWN_ERRORS["models_differ"]])


def _failed_save(fact: FailedSave, who: str) -> Words:
    why, fix = advice.FOR_FAILED_SAVES[fact.cause]
    if fact.is_whole:
        return Words(
            f"the save to {fact.subject} was cut short, and has left that file whole: {why}", is_a_detail_too=True
        )
    state = "may be incomplete" if fact.cause == "killed" else "is incomplete"
    return Words(f"{fact.subject} {state}: {why}", fixes=[fix] if fix else [], is_a_detail_too=True)


say(facts.CaughtException, _caught)
say(facts.TrainedNoMore, lambda fact, who: Words(fixes=["It trained no more after that, and exited with code 0."]))
say(facts.Diverged, _diverged)
say(facts.LoneForward, _lone_forward)
say(facts.ResumedAlone, _resumed_alone)
say(facts.RanOutOfBatches, _ran_out)
say(facts.LeftOutBatches, _left_out_batches)
say(facts.CalledMoreOften, _called_more_often)
say(facts.GivenTensors, _given_tensors)
say(facts.NotAveraged, _not_averaged)
say(facts.GroupLeftOut, _group_left_out)
say(facts.ThreadsShareGroup, _threads_share_group)
say(facts.ModelsDiffer, _models_differ)
say(BadData, _bad_data)
say(FailedSave, _failed_save)
