"""The nodes of autograd's graph, and what they have saved."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any

Edge = tuple[Any, int]  # a node, and the number of one of its results
number_of = methodcaller("_sequence_nr")  # nodes are numbered in the order of the forward pass


def is_custom(node: Any) -> bool:
    return hasattr(node, "_forward_cls")


def saved_setting(node: Any, name: str, default: Any = None) -> Any:
    """An argument of the operation that is no tensor, such as `dim`."""
    return getattr(node, f"_saved_{name}", default)


def name_of(node: Any) -> str:
    """The operation, such as "log_softmax" for LogSoftmaxBackward0. A function of the user's keeps its name."""
    name = re.sub(r"Backward\d*$", "", type(node).__name__)
    if is_custom(node):
        return "a compiled region" if name == "CompiledFunction" else name
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().removeprefix("native_").removeprefix("cudnn_")
    return "linear" if name == "addmm" else "matmul" if name in ("mm", "bmm") else name.removeprefix("safe_")


def is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def edges_of(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def saved_in(node: Any) -> dict[str, Any]:
    """The node's saved tensors, but for those that a hook has packed: unpacking would run the script's code."""
    found: dict[str, Any] = {}
    if is_custom(node) and getattr(node._forward_cls, "clear_saved_tensors_on_access", False):
        return found  # the first reader would use them up
    for name in (name.removeprefix("_raw_saved_") for name in dir(node) if name.startswith("_raw_saved_")):
        try:
            raw = getattr(node, f"_raw_saved_{name}")
            slots = raw if type(raw) is tuple else [raw]
            if all(getattr(slot, "unpack_hook", "unknown") is None for slot in slots):
                value = node.saved_tensors if is_custom(node) else getattr(node, f"_saved_{name}")
                values = enumerate(value) if type(value) is tuple else [("", value)]
                found |= {f"{name}{position}": item for position, item in values if item is not None}
        except RuntimeError:  # freed, or changed in place since
            continue
    if "_raw_saved_other" not in dir(node) and type(number := saved_setting(node, "other")) is float:
        found["other"] = number
    return found


def breadth_first(start: Any, onward: Callable[[Any], Iterable[Any]], most: int = 2000) -> list[Any]:
    seen, waiting = {start: None}, deque([start])
    while waiting and len(seen) < most:
        for node in onward(waiting.popleft()):
            if node not in seen:
                seen[node] = None
                waiting.append(node)
    return list(seen)


def nodes_before(node: Any, most: int = 2000) -> list[Any]:
    return breadth_first(node, lambda consumer: (producer for producer, _ in edges_of(consumer)), most)
