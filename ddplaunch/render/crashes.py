"""The words for a rank that has failed."""

from ..protocol import facts
from ..protocol.observations import NonFinite
from ..protocol.wording import Words, at_place, detail, say
from ..words import count, listing
from . import advice


def _killed(fact: facts.KilledBySignal, who: str) -> Words:
    where = " after its script had ended" if fact.after_script else at_place(fact.at)
    return Words(f"{who} was killed by {fact.signal}{where}")


def _exited(fact: facts.ExitedWithCode, who: str) -> Words:
    if not fact.exception:
        return Words(f"{who} exited with code {fact.code}{at_place(fact.at)}")
    raised = f" from {fact.where}" if fact.where else ""
    return Words(f"{who} exited with code {fact.code} while handling {fact.exception}{raised}")


def _variable(variable: NonFinite) -> str:
    return f"{variable.name} = {'a tensor with ' if variable.is_element else ''}{variable.value}"


def _explain_signal(fact: facts.SignalContext) -> list[str]:
    if fact.signal == "SIGKILL" and fact.oom_kills:
        return ["The kernel killed it: the host or the job's cgroup ran out of memory (its OOM-kill counter rose)."]
    if fact.signal == "SIGKILL":
        counter = "" if fact.oom_kills is None else " The cgroup's OOM-kill counter did not move."
        return [
            f"ddplaunch did not send it.{counter} Check `dmesg -T` for the OOM killer, then the scheduler's "
            "memory limit, earlyoom or systemd-oomd, and whether someone killed it."
        ]
    if fact.signal == "SIGBUS" and fact.shm_total:
        usage = f"/dev/shm has {fact.shm_used >> 20} of {fact.shm_total >> 20} MB in use."
        if fact.shm_total < 1 << 30 or fact.shm_used > 0.9 * fact.shm_total:
            return [f"{usage} Running out of it causes SIGBUS: in Docker, pass --shm-size=8g."]
        return [f"{usage} That is not full, so look for a memory-mapped file that shrank or became unreachable."]
    if fact.signal in ("SIGSEGV", "SIGILL", "SIGFPE"):
        return ["This is a fault in native code: an extension, a driver, or libraries built for different versions."]
    return [] if fact.signal == "SIGABRT" else ["ddplaunch did not send it."]


def _beyond_cpu(fact: facts.BeyondCpu, who: str) -> Words:
    limit = f"What it does{at_place(fact.at)} needs a real GPU. That is a limit of --cpu, not a fault of the script."
    return Words("", [limit], ["Turn that part off by the script's own flags, or run without --cpu on GPUs."])


def _clean_up_blocked(fact: facts.CleanUpBlocked, who: str) -> Words:
    blocked = f"It could not say so, because its clean-up is blocked{at_place(fact.at)}."
    return Words("", [blocked], [advice.NO_COLLECTIVES_IN_CLEAN_UP])


def _muted_output(fact: facts.MutedOutput, who: str) -> Words:
    swallowed = (f"  {line.place}  {line.text}".rstrip() for line in fact.lines)
    return detail("Printing is muted on this rank. The last lines that it swallowed:", *swallowed)


def _counted(fact: facts.Counted, who: str) -> Words:
    made = f"Rank {fact.rank} had made {count(fact.updates, 'update')} in {count(fact.backwards, 'backward pass')}"
    return detail(f"{made} since this attempt's start. A step here is a backward pass.")


say(facts.Raised, lambda fact, who: Words(f"{who} raised {fact.exception}{at_place(fact.at)}"))
say(facts.ExitedWithCode, _exited)
say(facts.KilledBySignal, _killed)
say(facts.RankFailed, lambda fact, who: Words(f"{who} failed"))
say(facts.SignalContext, lambda fact, who: detail(*_explain_signal(fact)))
say(
    facts.KnownErrors,
    lambda fact, who: Words(fixes=[text for name, text in advice.FOR_KNOWN_ERRORS.items() if name in fact.names]),
)
say(facts.BeyondCpu, _beyond_cpu)
say(facts.CleanUpBlocked, _clean_up_blocked)
say(facts.LossWasNan, lambda fact, who: detail(f"Its loss had been NaN since step {fact.since_step}."))
say(facts.ExitMessage, lambda fact, who: detail(f"Its message: {fact.text}"))
say(facts.UnusedParameters, lambda fact, who: detail(f"Parameters that got no gradient: {listing(fact.names, 12)}"))
say(facts.NotFinite, lambda fact, who: detail(f"Not finite there: {', '.join(map(_variable, fact.variables))}"))
say(facts.MutedOutput, _muted_output)
say(
    facts.TracebackElsewhere,
    lambda fact, who: detail(f"The traceback is on {fact.host}: on its last screen, and in `ddplaunch report` there."),
)
say(facts.LastOutput, lambda fact, who: detail("Its last output:", *(f"  {line}" for line in fact.lines)))
say(facts.Counted, _counted)
