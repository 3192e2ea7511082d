"""Follows a loss that is not finite back through the autograd graph, by the tensors that are saved in it.

Only some results are saved, so the search ends at a stretch of operations between values that are known to be good and
the first that is known to be bad. Nothing is computed again.
"""

import ctypes
import heapq
import math
import re
import sys
from collections.abc import Iterable
from time import monotonic
from typing import Any

from ...probe.tensors.gate import float_tensor
from ...probe.torch_api.autograd import (
    Edge,
    breadth_first,
    edges_of,
    is_custom,
    is_leaf,
    name_of,
    nodes_before,
    number_of,
    saved_in,
    saved_setting,
)
from ...protocol.nan_origin import Operand, Operation

_MOST_NODES = 50_000
_OWN_RESULTS = ("result", "result0", "output")
_SIDE_RESULTS = re.compile(r"result\d|running_|save_|log_?sum_?exp|log_alpha|buffer|total_weight")
# These operations drop some of their input, so a NaN before them may have done no harm.
_MASKS = re.compile(r"where|masked_|nan_to_num|nansum|index|gather|slice|select")
# These operations can make NaN of ordinary numbers. Others do so only by overflow.
_RISKY = re.compile(r"log|sqrt|div|pow|softmax|acos|asin|atanh|erfinv|std|var|kl_div|attention|_loss|reciprocal|^exp$")
_MOVES = re.compile(
    r"view|reshape|^t$|transpose|permute|expand|squeeze|clone|copy|cat|stack|split|alias|repeat|relu|neg|dropout"
    r"|FSDP|RegisterPost|DDPSink|" + _MASKS.pattern
)


class TooLong(Exception):
    pass


def operand_of(value: Any) -> Operand | None:
    """Summarise a tensor by its lowest and highest value. This waits for its device."""
    if type(value) is float:
        return Operand([], "float", value, value)
    if (tensor := float_tensor(value)) is None:
        return None
    low, high = sys.modules["torch"].stack(tuple(tensor.detach().aminmax())).tolist()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Operand(list(tensor.shape), dtype, math.nan if math.isnan(high) else low, high)


def is_unspent(loss: Any) -> bool:
    """Whether the loss still has its graph, which a backward pass frees."""
    near = nodes_before(loss.grad_fn, 50)
    return any(float_tensor(value) is not None for node in near for value in saved_in(node).values())


def _inputs(node: Any, saved: dict[str, Any]) -> list[Any]:
    names = sorted(saved, key=lambda name: name not in ("self", "input", "mat1", "query"))
    given = (saved[name] for name in names if name not in _OWN_RESULTS and not _SIDE_RESULTS.match(name))
    return [value for value in given if getattr(value, "grad_fn", None) is not node]


def _must_be_nan(name: str, saved: dict[str, Any]) -> bool:
    """Whether an operation whose result is gone must have made NaN of inputs that hold none."""
    first, second = float_tensor(saved.get("self")), float_tensor(saved.get("other"))
    if name in ("log", "log2", "log10") and first is not None:
        return bool(first.detach().min() < 0)
    if name in ("mul", "div") and first is not None and second is not None:
        return bool(getattr(first.detach(), name)(second.detach()).isnan().any())
    return "total_weight" in saved and not saved["total_weight"].item() and name.startswith("nll_loss")


def _must_be_infinite(name: str, saved: dict[str, Any]) -> bool:
    divisor = float_tensor(saved.get("other" if name == "div" else "self"))
    return name in ("div", "log", "log2", "log10") and divisor is not None and bool((divisor.detach() == 0).any())


class Search:
    """One walk back through the autograd graph. The constructor walks, and raises TooLong past the deadline."""

    def __init__(self, root: Edge, deadline: float, *, for_nan: bool) -> None:
        """Search back from `root` for the first NaN, or the first infinity if not `for_nan`."""
        self._root, self._deadline, self._for_nan = root[0], deadline, for_nan
        self._is_bad: dict[Edge, bool] = {root: True}
        self._reached: dict[Any, set[int]] = {root[0]: {root[1]}}
        self._consumer: dict[Any, Any] = {}
        self._behind_a_mask: set[Any] = set()
        self._bad: list[Any] = []  # nodes with a bad result, the latest of the forward pass first
        self._proven: set[Any] = set()
        self._fed: set[Any] = set()  # nodes that were given a bad value from outside the graph
        self._walk()

    def _holds_it(self, operand: Operand | None) -> bool:
        return operand is not None and (operand.has_nan if self._for_nan else not operand.is_finite)

    def _is_good(self, edge: Edge) -> bool:
        return self._is_bad.get(edge) is False

    def _walk(self) -> None:
        """Visit nodes in the backward pass's order, so that a node's consumers have told what its results hold."""
        waiting = [(0, 0, self._root)]
        while waiting:
            if monotonic() > self._deadline or len(self._reached) > _MOST_NODES:
                raise TooLong
            node = heapq.heappop(waiting)[2]
            if not self._visit(node):
                continue
            for producer, number in edges_of(node):
                if producer not in self._reached:
                    turn = 1 if is_leaf(producer) else -number_of(producer)
                    heapq.heappush(waiting, (turn, len(self._reached), producer))
                    self._consumer[producer] = node
                    self._behind_a_mask.add(producer)
                self._reached.setdefault(producer, set()).add(number)
                is_unseen_mask = _MASKS.search(name_of(node)) and self._bad[-1] is not node
                if not (node in self._behind_a_mask or is_unseen_mask):
                    self._behind_a_mask.discard(producer)

    def _visit(self, node: Any) -> bool:
        """Judge the node's saved tensors. Return whether the bad value may have come through it."""
        results = [(node, number) for number in self._reached[node]]
        if all(map(self._is_good, results)):
            return False
        saved = {"result": node.variable} if is_leaf(node) else saved_in(node)
        own = next((operand_of(saved[name]) for name in _OWN_RESULTS if name in saved), None)
        if own:
            self._is_bad[node, 0] = self._holds_it(own)
        if all(map(self._is_good, results)):
            return False
        for value in _inputs(node, saved):
            if operand := operand_of(value):
                if getattr(value, "grad_fn", None) is not None:
                    self._is_bad[value.grad_fn, value.output_nr] = self._holds_it(operand)
                elif self._holds_it(operand) and not any(
                    is_leaf(source) and source.variable is value for source, _ in edges_of(node)
                ):
                    self._fed.add(node)
        is_given_it = node in self._fed or any(self._is_bad.get(edge) for edge in edges_of(node))
        if not is_given_it and (_must_be_nan if self._for_nan else _must_be_infinite)(name_of(node), saved):
            self._proven.add(node)
        if node in self._fed or node in self._proven or any(map(self._is_bad.get, results)):
            self._bad.append(node)
        return node not in self._proven

    def first_bad(self) -> Any:
        """A node with a bad result, to which no other such node leads."""
        unmasked = (node for node in reversed(self._bad) if node not in self._behind_a_mask)
        return next(filter(self._is_first, unmasked), self._bad[-1])

    def _is_first(self, node: Any) -> bool:
        return node in self._proven or set(self._bad).isdisjoint(self._stretch_before(node)[1:])

    def _stretch_before(self, node: Any) -> list[Any]:
        def onward(consumer: Any) -> Iterable[Any]:
            return (edge[0] for edge in edges_of(consumer) if not self._is_good(edge) and edge[0] in self._reached)

        return breadth_first(node, onward)

    def operation(self, names: dict[int, str]) -> tuple[Operation, Any]:
        """The operation that is most likely to blame, and its node."""
        node = self.first_bad()
        is_plain = node in self._proven or node in self._fed
        stretch = [suspect for suspect in self._stretch_before(node) if not is_leaf(suspect)]
        suspects = [node] if is_plain else [link for link in stretch if not _MOVES.search(name_of(link))] or [node]
        risky = sorted(filter(_is_risky, suspects), key=self._behind_a_mask.__contains__)
        chosen = risky[0] if risky else suspects[0]
        operands = [operand for value in _inputs(chosen, saved_in(chosen)) if (operand := operand_of(value))]
        operation = Operation(
            name_of(chosen), operands[:4], is_infinite=not self._for_nan, was_given_it=node in self._fed
        )
        operation.rivals = list(dict.fromkeys(name_of(rival) for rival in risky or suspects if rival is not chosen))[:6]
        has_unseen_input = any(
            suspect.next_functions and len(edges_of(suspect)) < len(suspect.next_functions)
            for suspect in suspects
            if name_of(suspect) in ("add", "sub", "rsub")
        )
        is_alone = is_plain or (len(suspects) == 1 and not has_unseen_input) or _has_a_masked_row(chosen)
        if has_unseen_input and not is_alone and "softmax" in operation.name:
            operation.rivals.append("a mask that was added and held NaN, as 0 * -inf does")
        operation.is_risky = bool(risky)
        operation.is_certain = is_alone and node not in self._behind_a_mask
        earlier = [prior for prior in nodes_before(chosen) if not is_leaf(prior)]
        operation.after = _first_module(sorted(earlier, key=number_of, reverse=True), names)
        later = breadth_first(chosen, lambda producer: [self._consumer[producer]] if producer in self._consumer else [])
        if _first_module([chosen], names):
            operation.module, operation.after = operation.after, ""
        else:
            operation.before = _first_module(later, names)
        return operation, chosen


def _is_risky(node: Any) -> bool:
    name = name_of(node)
    if name == "pow":
        return bool(saved_setting(node, "exponent", 0.5) % 1) if type(node).__name__.endswith("0") else True
    if name == "div":
        divisor = saved_in(node).get("other", 0)
        return not sys.modules["torch"].as_tensor(divisor).detach().all()
    is_empty_mean = name == "mean" and saved_setting(node, "self_sym_numel", 1) == 0
    return is_empty_mean or is_custom(node) or bool(_RISKY.search(name))


def _has_a_masked_row(node: Any) -> bool:
    """Whether the node is a softmax whose rows of NaN are just those that the mask before it has filled."""
    before = edges_of(node)[0][0] if "softmax" in name_of(node) and edges_of(node) else None
    if before is None or name_of(before) != "masked_fill":
        return False
    mask, result = saved_in(before).get("mask"), float_tensor(saved_in(node).get("result"))
    if mask is None or result is None:
        return False
    dimension = ctypes.c_int64(saved_setting(node, "dim")).value  # a negative one comes back unsigned
    return bool(mask.expand_as(result).all(dimension).equal(result.detach().isnan().any(dimension)))


def _first_module(nodes: Iterable[Any], names: dict[int, str]) -> str:
    """Name the module that owns the first parameter that one of these nodes computes with."""

    def only_moved(node: Any) -> Iterable[Any]:
        return (source for source, _ in edges_of(node) if is_leaf(source) or _MOVES.search(name_of(source)))

    leaves = (reached for node in nodes for reached in breadth_first(node, only_moved, 12) if is_leaf(reached))
    name = next((names[id(leaf.variable)] for leaf in leaves if id(leaf.variable) in names), "")
    return name.rpartition(".")[0] or name


def search(
    loss: Any, value: float, names: dict[int, str], deadline: float
) -> tuple[Operation | None, Operation | None, str]:
    """Return (the operation to blame, the one that made its infinite input, an already non-finite parameter)."""
    found = Search((loss.grad_fn, loss.output_nr), deadline, for_nan=math.isnan(value))
    if is_leaf(first := found.first_bad()):
        return None, None, names.get(id(first.variable), "")
    operation, node = found.operation(names)
    if not math.isnan(value):
        return operation, None, ""
    for given in _inputs(node, saved_in(node)):
        if getattr(given, "grad_fn", None) is not None and (operand := operand_of(given)) and operand.has_infinity:
            before = Search((given.grad_fn, given.output_nr), deadline, for_nan=False)
            return operation, None if is_leaf(before.first_bad()) else before.operation(names)[0], ""
    return operation, None, ""
