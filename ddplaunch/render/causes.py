"""The words for what lies behind a crash or a deadlock."""

from ..protocol import facts
from ..protocol.observations import BadData, Fact, FailedSave
from ..words import count, listing, name_ranks
from . import advice
from .words import Words, at_place, frame_line


def words_for_cause(fact: Fact, who: str) -> Words | None:
    match fact:
        case facts.CaughtException():
            return _caught(fact)
        case facts.TrainedNoMore():
            return Words(details=["It trained no more after that, and exited with code 0."])
        case facts.Diverged():
            return _diverged(fact, who)
        case facts.NotAveraged(step, at, []):
            return Words(f"{who} averaged no gradients in step {step}{at_place(at)}", fixes=[advice.SAME_BACKWARD])
        case facts.NotAveraged(step, at, names):
            summary = f"{who} gave some parameters no gradient in step {step}{at_place(at)}"
            return Words(summary, [f"They are: {listing(names, 12)}"], [advice.FOR_KNOWN_ERRORS["unused_parameters"]])
        case facts.GroupLeftOut(at, callers, members):
            called = f"Only {name_ranks(callers)} called it, for a group of {name_ranks(members)}."
            return Words(f"{who} left out new_group{at_place(at)}", [called], [advice.ALL_MAKE_GROUPS])
        case facts.ThreadsShareGroup(True):
            return Words("async_save's thread and the script use one process group", fixes=[advice.OWN_GROUP_FOR_SAVES])
        case facts.ThreadsShareGroup(_, at):
            return Words(
                f"a second thread uses the main thread's process group{at_place(at)}", fixes=[advice.OWN_GROUP]
            )
        case facts.ModelsDiffer(tensor, sides, others, at):
            shapes = ", but ".join(f"{shape or 'missing'} on {name_ranks(ranks)}" for shape, ranks in sides.items())
            more = f" {count(others, 'other tensor')} of the model {'differs' if others == 1 else 'differ'} too."
            summary = f"the ranks gave DDP different models{at_place(at)}"
            return Words(
                summary, [f"{tensor} is {shapes}.{more * bool(others)}"], [advice.FOR_KNOWN_ERRORS["models_differ"]]
            )
        case BadData():
            return _bad_data(fact)
        case FailedSave(path, cause, _, is_put_back):
            why, fix = advice.FOR_FAILED_SAVES[cause]
            if is_put_back:
                return Words(
                    f"the save to {path} was cut short, and the file before it is back: {why}", is_a_detail_too=True
                )
            state = "may be incomplete" if cause == "killed" else "is incomplete"
            return Words(f"{path} {state}: {why}", fixes=[fix] if fix else [], is_a_detail_too=True)
    return None


def _caught(fact: facts.CaughtException) -> Words:
    name, _, message = fact.headline.partition(": ")
    if not name:
        summary = f"rank {fact.rank} caught an exception in step {fact.step}, in the `except`{at_place(fact.at)}"
        return Words(summary, fixes=[advice.LOG_ON_ALL_RANKS], is_a_detail_too=True)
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
    fixes = [advice.SAME_MODULES if is_module else advice.SAME_ORDER]
    return Words(summaries[fact.how], details, fixes + [advice.UNEVEN] * (fact.is_behind and not is_module))


def _bad_data(fact: BadData) -> Words:
    indices = listing([str(index) for index in fact.indices], 128)
    said = {
        "sample": f"The data set failed on the sample with index {indices}",
        "batch": f"The loader failed on the batch with indices {indices}" if indices else "The loader failed",
        "worker_died": f"The worker died with these indices to load: {indices}"
        if indices
        else "The worker was reading",
    }
    frames = (f"  {frame_line(frame)}" for frame in reversed(fact.frames))
    return Words(details=[said[fact.what] + (":" if fact.frames and fact.what != "worker_died" else "."), *frames])
