"""Finds the tensors in a batch or in what is saved, and tells their sizes. It runs none of the script's code."""

import itertools
import sys
from collections import UserDict
from collections.abc import Iterable
from typing import Any

from ..torch_api import private

_MOST_PARTS, _LONG_LIST = 500_000, 64
_PLAIN = frozenset((int, float, bool, str, bytes, type(None)))

Keys = tuple[Any, ...]  # the keys and indices that lead to a tensor


def tensors_in(content: Any, depth: int = 3, widest: int = 16, *, without: str = "") -> list[tuple[Keys, Any]]:
    """Return the tensors in order, shallowest first. A dictionary with the key `without` is passed over."""
    torch, found, seen = sys.modules["torch"], [], set()
    waiting: list[tuple[Keys, Any]] = [((), content)]
    for path, item in waiting:
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            if not item.is_nested:
                found.append((path, item))
            continue
        if id(item) in seen or len(path) >= depth or len(waiting) >= _MOST_PARTS:
            continue
        seen.add(id(item))
        parts: Iterable[tuple[Any, Any]] = ()
        if kind is list and len(item) > _LONG_LIST and type(item[0]) in _PLAIN:  # such as a text's tokens
            continue
        if issubclass(kind, (list, tuple)):
            parts = enumerate(list.__iter__(item) if issubclass(kind, list) else tuple.__iter__(item))
        elif issubclass(kind, dict):
            parts = () if dict.__contains__(item, without) and without else dict.items(item)
        elif issubclass(kind, UserDict):  # as tokenizers return
            parts = item.data.items()
        elif issubclass(kind, torch.nn.Module):
            parts = torch.nn.Module.named_parameters(item)
        elif hasattr(kind, "__dataclass_fields__"):
            parts = getattr(item, "__dict__", {}).items()
        for key, part in itertools.islice(parts, widest):
            if type(part) not in _PLAIN:
                waiting.append(((*path, key), part))
    return found


def saved_tensors_in(content: Any, *, without: str = "") -> list[Any]:
    return [tensor for _, tensor in tensors_in(content, 7, 10_000, without=without)]


def bytes_of(tensor: Any) -> int:
    local = private.local_shard(tensor)
    return int(local.numel() * local.element_size())


def storage_bytes_in(content: Any) -> int:
    """Return the fewest bytes that a file of this content takes."""
    local = map(private.local_shard, saved_tensors_in(content))
    storages = [tensor.untyped_storage() for tensor in local if tensor.layout == sys.modules["torch"].strided]
    return sum({private.storage_id(storage): storage.nbytes() for storage in storages}.values())
