"""The words for the causes of crashes."""

from ..protocol import crash_causes as causes
from ..protocol.wording import Words, at_place, say
from ..words import count, name_ranks, size
from . import advice

_FOR_MEMORY = {
    "": "Lower the batch size and accumulate gradients, or checkpoint activations.",
    "model": "The model itself is too large for this GPU. Shard it with FSDP2, or keep it in a smaller type.",
    "others": "Free the GPU of those processes, or pick another with --gpus.",
    "own_ranks": advice.OWN_GPU,
    "unused": "The free memory is in pieces. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "large_batch": "Cap the length of samples, or build batches by their size and not by their count.",
    "growth": "Look for tensors that are kept with each step. Keep loss.item() or output.detach().cpu() instead.",
    "gradients_in_evaluation": "Evaluate inside `with torch.no_grad():`.",
    "checkpoint": 'Give torch.load map_location="cpu", and delete the checkpoint once it is loaded.',
    "first_update": "Shard the optimizer's state with ZeroRedundancyOptimizer or FSDP2, or take a leaner optimizer.",
}


def _keys_differ(fact: causes.KeysDifferByPrefix, who: str) -> Words:
    has, lacks = ("checkpoint", "model") if fact.is_in_checkpoint else ("model", "checkpoint")
    strip = f'Strip it when you load:\n  {{key.replace("{fact.name}", "", 1): value for key, value in state.items()}}'
    fix = strip if fact.is_in_checkpoint else f"Load into model.{fact.name.rstrip('.')}, or load before you wrap."
    return Words("", [f"The {has}'s keys have the prefix `{fact.name}` of a wrapper, and the {lacks}'s do not."], [fix])


def _empty_loader(fact: causes.EmptyLoader, who: str) -> Words:
    summary = f"the loader{at_place(fact.subject)} has no batch"
    why, fix = "", "Check that its data set and its sampler give this rank any samples."
    if fact.length == 0:
        why, fix = ": its data set is empty", "Check where the data set looks for its samples."
    elif fact.samples == 0 and fact.length:
        why = f": its sampler gives this rank none of the data set's {count(fact.length, 'sample')}"
        fix = "Check how the sampler works out its length."
    elif fact.samples and fact.samples < fact.batch_size:
        whose = f"each of {fact.shards} ranks" if fact.shards > 1 else "it"
        why = f": {whose} gets {count(fact.samples, 'sample')}, and drop_last drops a batch below {fact.batch_size}"
        fix = "Use a smaller batch, or drop_last=False."
    return Words(summary + why, fixes=[fix], is_a_detail_too=True)


def _worker_killed(fact: causes.WorkerKilled, who: str) -> Words:
    memory = f"{size(fact.memory_free)} of {size(fact.memory_limit)} of memory is free"
    now = f"Now {memory}, and /dev/shm has {size(fact.shm_used)} of {size(fact.shm_total)} in use."
    if fact.oom_kills:
        killed = "The kernel killed the loader's worker for lack of memory (the OOM-kill counter rose)."
        return Words("", [f"{killed} {now}"], ["Use fewer workers or a lower prefetch_factor, or ask for more memory."])
    counter = "" if fact.oom_kills is None else ", and the OOM-kill counter did not move"
    killed = f"The loader's worker got SIGKILL. ddplaunch did not send it{counter}."
    return Words("", [f"{killed} {now}"], ["Check `dmesg -T`, the scheduler's memory limit, and earlyoom."])


def _cause_of_no_memory(fact: causes.OutOfGpuMemory) -> str:
    by_all = f"{name_ranks(fact.loaders).capitalize()} all loaded a checkpoint onto GPU {fact.gpu}"
    return {
        "": "",
        "large_batch": f"This batch has {fact.now:,} elements, and the largest before it had {fact.before:,}.",
        "growth": f"What is held between steps grew from {size(fact.before)} to {size(fact.now)} in "
        f"{count(fact.updates, 'update')}.",
        "gradients_in_evaluation": "The model is in evaluation mode with gradients on, so it keeps every activation.",
        "checkpoint": f"{by_all if fact.loaders else 'A checkpoint was loaded onto the GPU'}{at_place(fact.at)}.",
        "first_update": "This is the first update, in which the optimizer makes its state.",
    }[fact.cause]


def _fix_for_no_memory(fact: causes.OutOfGpuMemory) -> str:
    if fact.cause:
        return _FOR_MEMORY[fact.cause]
    if sum(holder.size for holder in fact.others) > max(fact.requested, fact.total / 10):
        return _FOR_MEMORY["own_ranks" if any(holder.rank is not None for holder in fact.others) else "others"]
    if fact.unused > max(fact.requested, fact.total / 10):
        return _FOR_MEMORY["unused"]
    return _FOR_MEMORY["model" if fact.weights + fact.gradients + fact.optimizer_state > fact.rest else ""]


def _out_of_memory(fact: causes.OutOfGpuMemory, who: str) -> Words:
    parts = {
        "weights": fact.weights,
        "gradients": fact.gradients,
        "optimizer state": fact.optimizer_state,
        "the rest of this process's tensors, such as activations": fact.rest,
        "reserved by torch but unused": fact.unused,
        "outside this process's allocator": fact.outside,
    }
    lines = [f"  {size(bytes_):>9}  {part}" for part, bytes_ in parts.items() if bytes_]
    for holder in fact.others[:8]:
        name = f"process {holder.pid}" if holder.rank is None else f"rank {holder.rank} of this job"
        lines.append(f"  {'':9}    {name} holds {size(holder.size)}")
    head = f"It asked for {size(fact.requested)} more on GPU {fact.gpu}, whose {size(fact.total)} hold:"
    return Words("", [head, *lines, *filter(None, [_cause_of_no_memory(fact)])], [_fix_for_no_memory(fact)])


def _local_rank_not_passed(fact: causes.LocalRankNotPassed, who: str) -> Words:
    fix = (
        'Read int(os.environ["LOCAL_RANK"]) in its place, or pass it after the script\'s name:\n'
        f"  --{fact.name} '${{local_rank}}'"
    )
    said = f"The script has an argument --{fact.name}, which nobody passes, so it is the same on every rank."
    return Words("", [said], [fix], has_the_fix=True)


def _explained(detail: str, fix: str) -> Words:
    return Words("", [detail], [fix])


say(
    causes.AttributeOfModule,
    lambda fact, who: _explained(
        f"The DDP wrapper has no `{fact.name}`, and the module inside it does.", f"Write model.module.{fact.name}."
    ),
)
say(
    causes.NotWrapped,
    lambda fact, who: _explained(
        f"This model is not wrapped in DDP, and only the wrapper has `{fact.name}`.",
        "Keep the plain model under a name of its own before you wrap it, and use the one that each line needs.",
    ),
)
say(causes.KeysDifferByPrefix, _keys_differ)
say(causes.EmptyLoader, _empty_loader)
say(
    causes.WrittenMeanwhile,
    lambda fact, who: _explained(
        f"Another process was yet to write {fact.path}, or was only just writing it.",
        "Call dist.barrier() on all ranks, after one has written the file and before any reads it.",
    ),
)
say(
    causes.MadeMeanwhile,
    lambda fact, who: _explained(
        f"{fact.path} had been made a moment before, as by another rank.", "Use os.makedirs(path, exist_ok=True)."
    ),
)
say(
    causes.StaleRendezvous,
    lambda fact, who: _explained(
        f"The rendezvous file {fact.subject} was left by an earlier attempt or job, and holds its addresses.",
        "Leave init_method out, so that the ranks meet in the launcher's store. Or delete that file before each start.",
    ),
)
say(causes.WorkerKilled, _worker_killed)
say(
    causes.TwoGpus,
    lambda fact, who: _explained(
        f"It has mixed tensors on {' and '.join(f'cuda:{gpu}' for gpu in fact.gpus)}. A rank must keep to its own GPU.",
        _FOR_MEMORY["own_ranks"],
    ),
)
say(causes.OutOfGpuMemory, _out_of_memory)
say(causes.LocalRankNotPassed, _local_rank_not_passed)
