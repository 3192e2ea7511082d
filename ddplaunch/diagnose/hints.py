"""Cryptic messages and what to do about them. To explain another, add a row."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Hint:
    needle: str  # literal text of the message
    advice: str
    is_warning: bool = False  # the job goes on after it, so it is looked for in the output as that passes


HINTS = (
    Hint(
        "Expected to have finished reduction in the prior iteration",
        "Some parameters got no gradient, so DDP never finished averaging. Remove them, or freeze them with "
        "requires_grad_(False) before wrapping the model; if they are used only on some steps, pass "
        "find_unused_parameters=True to DistributedDataParallel.",
    ),
    Hint(
        "Grad strides do not match bucket view strides",
        "A gradient's memory layout differs from its parameter's, which costs one copy a step and changes no "
        "result. Call .contiguous() after permute or transpose, and set channels_last before wrapping in DDP.",
        is_warning=True,
    ),
    Hint(
        "marked as ready twice",
        "A parameter got its gradient twice in one step: it is used outside forward(), or inside reentrant "
        "checkpoints. Pass use_reentrant=False to checkpoint(), or static_graph=True to DistributedDataParallel.",
    ),
    Hint(
        "CUDA out of memory",
        "The GPU is full. Lower the batch size or accumulate gradients. If only GPU 0 fills, use --set-device and "
        "give torch.load a map_location. If much is reserved but unallocated, set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ),
    Hint(
        "invalid device ordinal",
        "This rank asked for a GPU that it cannot see. Check --nproc against --gpus and CUDA_VISIBLE_DEVICES.",
    ),
    Hint(
        "Duplicate GPU detected",
        "Two ranks use one GPU. Call torch.cuda.set_device(LOCAL_RANK) first, or pass --set-device.",
    ),
    Hint(
        "an illegal memory access was encountered",
        "A kernel used a bad address, often in an extension or with a tensor on another GPU. The host runs ahead, so "
        "the traceback may be of a later line; CUDA_LAUNCH_BLOCKING=1 gives the right one.",
    ),
    Hint(
        "device-side assert triggered",
        "A kernel's check failed, most often an index or a label out of range; the rank's output has the assertion. "
        "The host runs ahead, so the traceback may be of a later line; CUDA_LAUNCH_BLOCKING=1 gives the right one.",
    ),
    Hint(
        "failed to extend /dev/shm/nccl",
        "/dev/shm is too small for NCCL. In Docker pass --shm-size=8g; in Kubernetes mount an emptyDir with "
        "medium: Memory there.",
    ),
    Hint(
        "insufficient shared memory",
        "/dev/shm is too small for the data loader. In Docker pass --shm-size=8g; in Kubernetes mount an emptyDir "
        "with medium: Memory there.",
    ),
    Hint(
        "EADDRINUSE",
        "The script picks a port of its own, and it is taken. Leave MASTER_PORT as the launcher sets it.",
    ),
    Hint(
        "No module named 'torch'",
        "The ranks' interpreter has no torch. Name the right one with --python.",
    ),
)
# Other wordings of the same faults.
SAME_AS = {
    "Expected to mark a variable ready only once": "marked as ready twice",
    "Multiple Ranks are using the same GPU/Partition": "Duplicate GPU detected",
    "Error while creating shared memory segment /dev/shm/nccl": "failed to extend /dev/shm/nccl",
}

_FROM_TORCH = re.compile(r"gloo|nccl|c10d|TCPStore|Dist(Network|Backend|Store)Error", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"Connection (closed|reset|was likely closed)|Broken pipe|Socket closed|ncclRemoteError|remote process exited"
    r"|Connection refused|failed to recv|communicator was aborted|Application timeout caused pair closure",
    re.IGNORECASE,
)
_TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms|collective operation timeout|wait timeout after|Socket Timeout"
    r"|Timed out after \d+ seconds waiting for clients|failed to pass monitoredBarrier"
)
_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives")


def was_ended_by_watchdog(output: str) -> bool:
    """NCCL's watchdog aborts the collective, and the host runs on with garbage. Whatever it raises then is a result."""
    return "Watchdog caught collective operation timeout" in output


def hints_for(text: str) -> list[str]:
    text += "".join(same for needle, same in SAME_AS.items() if needle in text)
    return [hint.advice for hint in HINTS if hint.needle in text and not hint.is_warning]


def lock_hint(path: str) -> str:
    return (
        f"It waits for an extension build lock that a killed job may have left. If no build is running, delete {path}"
    )


def classify(error_text: str) -> str:
    """Whose fault an error is: "own", or torch telling of a "mismatch", a "timeout" or a peer that is "gone"."""
    if _MISMATCH.search(error_text):
        return "mismatch"
    if not _FROM_TORCH.search(error_text):
        return "own"
    if _TIMED_OUT.search(error_text):
        return "timeout"
    return "gone" if _PEER_GONE.search(error_text) else "own"


def explain_signal(name: str, oom_kills: int | None, shm_used: int, shm_total: int) -> list[str]:
    """What the host can say about a death by signal. `oom_kills` counts those since the attempt began."""
    if name == "SIGKILL" and oom_kills:
        return ["The kernel killed it: the host or the job's cgroup ran out of memory (its OOM-kill counter rose)."]
    if name == "SIGKILL":
        counter = "" if oom_kills is None else " The cgroup's OOM-kill counter did not move."
        return [
            f"ddplaunch did not send it.{counter} Check `dmesg -T` for the OOM killer, then the scheduler's "
            "memory limit, earlyoom or systemd-oomd, and whether someone killed it."
        ]
    if name == "SIGBUS" and shm_total:
        usage = f"/dev/shm has {shm_used >> 20} of {shm_total >> 20} MB in use."
        if shm_total < 1 << 30 or shm_used > 0.9 * shm_total:
            return [f"{usage} Running out of it causes SIGBUS: in Docker, pass --shm-size=8g."]
        return [f"{usage} That is not full, so look for a memory-mapped file that shrank or became unreachable."]
    if name in ("SIGSEGV", "SIGILL", "SIGFPE"):
        return ["This is a fault in native code: an extension, a driver, or libraries built for different versions."]
    return [] if name == "SIGABRT" else ["ddplaunch did not send it."]
