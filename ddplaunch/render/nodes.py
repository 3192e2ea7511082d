"""The words for nodes that have not met, for a node to exclude, and for Slurm's queue."""

from ..checks.restarts.words import RESUME
from ..protocol.node_facts import NoRestartOnLostGpu, NotMet, Requeue, TimeLimitNear
from ..protocol.wording import Words, detail, say

_WHY_NOT = {
    "no_warning": "it was stopped before any warning of the time limit",
    "stopped": "it was told to stop after the warning of the time limit",
    "finished": "the script has finished",
    "exited_with_0": "the script has exited with 0 after the warning of the time limit, which counts as finished",
    "failed": "it has failed",
    "no_progress": "no rank on this node was seen to train and then save",
    "began_again": "it has not resumed, so the next slice would get no further",
}
_BY_HAND = "A job that you submit anew gets no --restart-args, so see that it resumes."
_FIXES = {
    "no_warning": ["If that was the time limit, add `#SBATCH --signal=USR1@300`, and start ddplaunch with srun."],
    "exited_with_0": [f"If it had only paused, let it go on after its save: ddplaunch will stop it. {_BY_HAND}"],
    "no_progress": [
        "Save at SIGUSR1, at SIGTERM or once in each slice, with torch.save, safetensors or "
        f"torch.distributed.checkpoint. Other saves, such as pickle's, are not seen. {_BY_HAND}"
    ],
    "began_again": [RESUME],
}


def _not_met(fact: NotMet, who: str) -> Words:
    details = [f"The nodes had not met: {fact.status}."] if fact.status else []
    return Words(details=details, fixes=[fact.fix] if fact.fix else [])


def _no_restart(fact: NoRestartOnLostGpu, who: str) -> Words:
    hosts = ",".join(fact.hosts)
    fix = f"Start the job again without {hosts}; under Slurm, with sbatch --exclude={hosts}."
    return Words(details=["There is no restart on a GPU that is lost."], fixes=[fix], has_the_fix=True)


def _requeue(fact: Requeue, who: str) -> Words:
    if fact.outcome == "yes":
        return detail(f"Job {fact.job} is to go back into the queue.")
    why = f"Job {fact.job} is not requeued by ddplaunch: {_WHY_NOT[fact.outcome]}."
    return Words(details=[why], fixes=_FIXES.get(fact.outcome, []))


say(NotMet, _not_met)
say(NoRestartOnLostGpu, _no_restart)
say(TimeLimitNear, lambda fact, who: Words("Slurm has warned of the time limit"))
say(Requeue, _requeue)
