"""Reads the error messages of torch, NCCL and gloo."""

import re

from ..protocol.observations import ErrorKind

# Maps a message's text to its name in render/advice.py. To explain another message, add a row to both.
KNOWN_ERRORS = {
    "Expected to have finished reduction in the prior iteration": "unused_parameters",
    "marked as ready twice": "marked_ready_twice",
    "Expected to mark a variable ready only once": "marked_ready_twice",
    "DDP expects same model across all ranks": "models_differ",
    "appears not to match sizes of the same param in process 0": "models_differ",
    "appears not to match strides of the same param in process 0": "models_differ",
    "CUDA out of memory": "out_of_memory",
    "No backend type associated with device type cpu": "cpu_tensor_for_nccl",
    "Default process group has not been initialized": "no_group",
    "'DistributedDataParallel' object is not": "wrapper_is_no_container",
    "Expected more than 1 value per channel when training": "one_sample_for_batch_norm",
    "invalid device ordinal": "invalid_device",
    "Duplicate GPU detected": "shared_gpu",
    "Multiple Ranks are using the same GPU/Partition": "shared_gpu",
    " but found tensor on ": "other_gpu_than_the_groups",
    "an illegal memory access was encountered": "illegal_memory_access",
    "device-side assert triggered": "device_assert",
    "failed to extend /dev/shm/nccl": "nccl_shared_memory",
    "Error while creating shared memory segment /dev/shm/nccl": "nccl_shared_memory",
    "insufficient shared memory": "loader_shared_memory",
    "Weights only load failed": "weights_only",
    "` in Lightning, but the product": "lightning_devices",
    "But your machine only has: [0": "lightning_gpus",
    "EADDRINUSE": "port_in_use",
    "No module named 'torch'": "no_torch",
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
# This matches the timeout messages of ProcessGroupNCCL and of nccl2.
_WATCHDOG_TIMEOUT = re.compile(r"Watchdog caught collective operation timeout|\] Operation timed out after \d+ ms")
_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives")

_TORCHS_TYPES = re.compile(r"RuntimeError|torch\.distributed\.Dist\w*Error|Dist\w*Error")
# An exception in a traceback, with its innermost frame.
_RAISED = re.compile(
    r'^  File "(?P<file>.*)", line \d+.*\n(?P<code>(?:    .*\n)*)'
    r"(?P<type>[\w.]+)(?P<message>.*(?:\n(?!\n|Traceback).*)*)",
    re.MULTILINE,
)
_GPU_ONLY = re.compile(
    r"(?<![a-z])(cuda(?!:\d)|nvidia|nvcc|nccl|triton|flash.?attn|gpus?|accelerator)(?![a-z])"
    r"|'CPU' backend|active drivers|dummy base class|gloo does not support|with Gloo"
    r"|not implemented for '(Half|BFloat16)'"
    r"|not (yet )?(implemented|support\w*)[^.\n]{0,60}(?<![a-z])CPU(?![a-z])",
    re.IGNORECASE,
)
_GPU_CODE = re.compile(r"-packages/(torch/cuda|triton|flash_attn|apex|xformers|bitsandbytes|cupy)/")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)


def was_ended_by_watchdog(output: str) -> bool:
    """NCCL's watchdog aborts the collective, and the host runs on with garbage. Whatever it raises then is a result."""
    return bool(_WATCHDOG_TIMEOUT.search(output))


def needs_a_gpu(traceback: str) -> bool:
    raised = list(_RAISED.finditer(traceback))
    return bool(raised and (_GPU_ONLY.search(raised[-1]["message"]) or _GPU_CODE.search(raised[-1]["file"])))


def known_errors(text: str) -> list[str]:
    return list(dict.fromkeys(name for needle, name in KNOWN_ERRORS.items() if needle in text))


def classify(error_text: str) -> ErrorKind:
    """Source lines and paths do not count, nor do the words of an exception that is not torch's."""
    if was_ended_by_watchdog(error_text):
        return "timeout"
    text = _RANK_PREFIX.sub("", error_text.replace("\r\n", "\n"))
    _, has_aborted, last_words = text.rpartition("terminate called")
    if has_aborted:  # in C++
        messages = [last_words]
    elif raised := list(_RAISED.finditer(text)):
        messages = [error["type"] + error["message"] for error in raised if _is_torchs(error)]
    else:  # the script may have printed the message
        messages = [line for line in text.splitlines() if not _is_of_another_type(line)]
    return next((kind for kind in map(_kind_of, messages) if kind != "own"), "own")


def _is_torchs(raised: re.Match[str]) -> bool:
    is_raised_by_hand = raised["code"].lstrip().startswith("raise ") and "/torch/distributed/" not in raised["file"]
    return bool(_TORCHS_TYPES.fullmatch(raised["type"])) and not is_raised_by_hand


def _is_of_another_type(line: str) -> bool:
    name = line.partition(":")[0]
    return name.isidentifier() and name.endswith("Error") and not _TORCHS_TYPES.fullmatch(name)


def _kind_of(message: str) -> ErrorKind:
    if _MISMATCH.search(message):
        return "mismatch"
    if not _FROM_TORCH.search(message):
        return "own"
    if _TIMED_OUT.search(message):
        return "timeout"
    return "gone" if _PEER_GONE.search(message) else "own"
