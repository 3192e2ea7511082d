"""Reads the error messages of torch, NCCL and gloo."""

import re
from typing import Literal

# Literal text, and its name in render/advice.py. To explain another message, add a row to both.
KNOWN_ERRORS = {
    "Expected to have finished reduction in the prior iteration": "unused_parameters",
    "marked as ready twice": "marked_ready_twice",
    "Expected to mark a variable ready only once": "marked_ready_twice",
    "CUDA out of memory": "out_of_memory",
    "invalid device ordinal": "invalid_device",
    "Duplicate GPU detected": "shared_gpu",
    "Multiple Ranks are using the same GPU/Partition": "shared_gpu",
    "an illegal memory access was encountered": "illegal_memory_access",
    "device-side assert triggered": "device_assert",
    "failed to extend /dev/shm/nccl": "nccl_shared_memory",
    "Error while creating shared memory segment /dev/shm/nccl": "nccl_shared_memory",
    "insufficient shared memory": "loader_shared_memory",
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
_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives")


def was_ended_by_watchdog(output: str) -> bool:
    """NCCL's watchdog aborts the collective, and the host runs on with garbage. Whatever it raises then is a result."""
    return "Watchdog caught collective operation timeout" in output


def known_errors(text: str) -> list[str]:
    return list(dict.fromkeys(name for needle, name in KNOWN_ERRORS.items() if needle in text))


def classify(error_text: str) -> Literal["own", "mismatch", "timeout", "gone"]:
    """Whose fault an error is: "own", or torch telling of a "mismatch", a "timeout" or a peer that is "gone"."""
    if _MISMATCH.search(error_text):
        return "mismatch"
    if not _FROM_TORCH.search(error_text):
        return "own"
    if _TIMED_OUT.search(error_text):
        return "timeout"
    return "gone" if _PEER_GONE.search(error_text) else "own"
