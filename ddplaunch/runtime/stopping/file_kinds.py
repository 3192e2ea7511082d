"""Hints from a file's name at how long a stop should wait while it is written. Nothing else rests on them.

checkpoints/formats.py says what a checkpoint is. But the first bytes of a file that is being written
may not be there yet.
"""

import os
import re

from ...core.events import WriteKind

_KINDS: dict[WriteKind, re.Pattern[str]] = {
    "checkpoint": re.compile(r"\.(pt|pth|ckpt|safetensors|distcp)(\.\w+)?$"),
    "dump": re.compile(r"\.(pkl|pickle|npz|npy)(\.\w+)?$"),
    "perhaps_a_stream": re.compile(r"\.(bin|h5|tar)(\.\w+)?$"),
}
_LOG = re.compile(r"\.(log|txt|out|err|csv|tsv|jsonl?|wandb)$|\.tfevents\.")
_TEMPORARY = re.compile(r"^\.tmp|\.(tmp|part|partial|incomplete)$")


def kind_of(path: str) -> WriteKind | None:
    return None if is_log(path) else next((kind for kind, pattern in _KINDS.items() if pattern.search(path)), None)


def is_log(path: str) -> bool:
    return bool(_LOG.search(os.path.basename(path)))


def is_temporary(path: str) -> bool:
    return bool(_TEMPORARY.search(os.path.basename(path)))
