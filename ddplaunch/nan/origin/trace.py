"""`--trace-nan`: checks the result of every torch function, and of every node of the backward pass.

A value that is not finite carries its birth along: forward by its storage, backward by its node. Only a birth that
reaches the loss, or a parameter's gradient, is told. So a mask's -inf and a NaN that is masked away are not.
"""

import functools
import math
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, NamedTuple

import torch

from ...origins import OWN_FOLDER
from ...probe import stacks
from ...probe.connection import Connection
from ...probe.patching import Hook
from ...probe.postmortem.names import names_by_id
from ...probe.shield import Callback, Shield, drop_own_frames, transparent
from ...probe.tensors.gate import Gate, float_tensor
from ...probe.torch_api import private, targets
from ...probe.torch_api.autograd import is_custom, is_leaf, name_of, number_of, saved_in
from ...protocol.nan_origin import Operand, Operation, Origin
from .graph import operand_of

_TORCH = os.path.dirname(torch.__file__) + os.sep
_MOST_CALLS, _MOST_INPUTS = 200_000, 16
_BIRTH, _IS_HOOKED = "ddplaunch birth", "ddplaunch hooked"
_UNCHECKED = {"__get__", "__set__", "empty", "empty_like", "empty_strided", "new_empty", "backward", "grad"}
# These functions only pass on what they are given, so they need no check while all is finite.
_HARMLESS = {"relu", "relu_", "dropout", "reshape", "contiguous", "clone", "cat", "stack", "tanh", "sigmoid", "flatten"}
_HARMLESS_NODES = (
    "ReluBackward",
    "TBackward",
    "ViewBackward",
    "UnsafeViewBackward",
    "TransposeBackward",
    "CloneBackward",
)
_CHECKS = {"isnan", "isfinite"}
# For inference these take a path with other results, unless a mode such as ours is on.
_HAVE_A_FAST_PATH = (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer, torch.nn.MultiheadAttention)
_OPERATORS = {"truediv": "div", "rdiv": "div", "rtruediv": "div", "itruediv": "div", "rsub": "sub", "rpow": "pow"}


class _Call(NamedTuple):
    first_node: int  # the call made the graph's nodes from this number up to `next_node`
    next_node: int
    name: str
    site: stacks.Site
    module: int  # the id of the module that the call was in


@dataclass
class _Birth:
    operation: Operation
    call: _Call | None
    is_nan: bool
    infinity: "_Birth | None" = None
    parameter: int = 0  # the id of a parameter that was already non-finite


def _plain_name(name: str) -> str:
    name = name.strip("_")
    name = name[1:] if name in ("iadd", "isub", "imul", "ipow", "radd", "rmul") else name
    return _OPERATORS.get(name, name)


def _is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    is_operator = name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")
    return is_operator or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


def _may_take_fast_path(module: Any) -> bool:
    if not isinstance(module, _HAVE_A_FAST_PATH) or module.training:
        return False
    return not (torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()))


def can_begin() -> bool:
    """Return False inside a script's `with` of a torch function mode, whose end would take our mode off instead."""
    lasting = getattr(private.default_device_state, "device_context", None)
    modes = private.function_modes()
    return all(mode is lasting or type(mode).__module__.startswith(__name__.partition(".")[0] + ".") for mode in modes)


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        yield from value if type(value) in (list, tuple) else [value]


def _is_finite(tensor: Any) -> bool:
    """Check the sum first, which is cheapest. It may overflow by itself, so a non-finite sum is checked again."""
    if math.isfinite((tensor.detach() if tensor.requires_grad else tensor).sum().item()):
        return True
    operand = operand_of(tensor)
    return operand is None or operand.is_finite


def _site(frame: FrameType | None) -> stacks.Site:
    """The innermost line outside torch, which may be a library's: that is where its model computes."""
    while frame and frame.f_back and frame.f_code.co_filename.startswith((_TORCH, OWN_FOLDER)):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else ("", 0, "")


class Tracer(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Finds where non-finite values are born. The script's and autograd's threads enter it. Ask `can_begin` first."""

    def __init__(
        self, connection: Connection, shield: Shield, gate: Gate, on_origin: Callable[[Any, Callable[[], Origin]], None]
    ) -> None:
        """`on_origin` is given the loss, or None for a gradient, and a call that describes the birth."""
        super().__init__()
        self._connection, self._shield, self._gate, self._on_origin = connection, shield, gate, on_origin
        self._births: weakref.WeakKeyDictionary[Any, _Birth] = weakref.WeakKeyDictionary()  # by storage
        self._calls: deque[_Call] = deque(maxlen=_MOST_CALLS)
        self._modules: list[int] = []  # the ids of the modules that are being called
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # the outermost modules

    def hooks(self) -> list[Hook]:
        feature = "--trace-nan"
        return [
            Hook(targets.MODULE_CALL, feature, "Which module an operation is in", around=self.call_module),
            Hook(targets.RUN_BACKWARD, feature, "Adds a hook to each node of the graph", before=self.backward_begins),
        ]

    def begin(self) -> None:
        private.turn_compiler_off()  # compiled code shows no operations
        self.__enter__()

    @transparent
    def call_module(self, original: Callback, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._modules:
            self._models[id(module)] = module
        self._modules.append(id(module))
        try:
            if not (_may_take_fast_path(module) and private.function_modes()[-1:] == [self]):
                return original(module, *args, **kwargs)
            with private.without_top_function_mode():
                result = original(module, *args, **kwargs)
                inputs, number = (*args, *kwargs.values()), private.next_node_number()
                self._shield.safely(self._called, type(module).__name__, inputs, result, None, number, sys._getframe(2))
            return result
        finally:
            self._modules.pop()

    # ---- Forward

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, safely = getattr(function, "__name__", ""), kwargs or {}, self._shield.safely
        try:
            if name in _UNCHECKED or not self._is_of_the_model(caller := sys._getframe(1)):
                return function(*args, **kwargs)
            overwritten = safely(operand_of, args[0]) if args and _is_in_place(name, kwargs) else None
            first_node = private.next_node_number()
            result = function(*args, **kwargs)
        except BaseException as error:
            drop_own_frames(error)
            raise
        inputs = (*args, *(value for key, value in kwargs.items() if key != "out"))
        safely(self._called, name, inputs, result, overwritten, first_node, caller)
        return result

    def _is_of_the_model(self, caller: FrameType) -> bool:
        """Return False for a call by the optimizer, by FSDP or by us, and for any call in a loader's worker."""
        if not (self._modules or torch.is_grad_enabled()) or self._gate.is_capturing or not self._connection.channel:
            return False
        return not caller.f_code.co_filename.startswith((OWN_FOLDER, _TORCH + "distributed"))

    def _called(
        self, name: str, args: Any, result: Any, overwritten: Operand | None, first_node: int, caller: FrameType
    ) -> None:
        if name in _CHECKS and args:
            self.loss_used(args[0])
        results = [args[0]] if overwritten else result if isinstance(result, tuple | list) else [result]
        if not (results and isinstance(results[0], torch.Tensor)):
            return
        module = self._modules[-1] if self._modules else 0
        self._calls.append(call := _Call(first_node, private.next_node_number(), name, _site(caller), module))
        if name in _HARMLESS and not self._births:
            return
        for tensor in map(float_tensor, results):
            if tensor is not None and (overwritten or not _is_a_view_of(args, tensor)) and not _is_finite(tensor):
                self._births[tensor.untyped_storage()] = self._birth_of(tensor, call, args, overwritten)

    def _birth_of(self, result: Any, call: _Call, args: Any, overwritten: Operand | None) -> _Birth:
        values = list(_flat(args))[:_MOST_INPUTS]
        operands = [overwritten or operand_of(value) if value is args[0] else operand_of(value) for value in values]
        given = [(value, operand) for value, operand in zip(values, operands, strict=True) if operand]
        is_nan = bool(result.detach().max().isnan())
        operation = Operation(_plain_name(call.name), [operand for _, operand in given][:4], is_infinite=not is_nan)
        birth = _Birth(operation, call, is_nan)
        for value, operand in sorted(given, key=lambda pair: not pair[1].has_nan):
            earlier = None if operand.is_finite or type(value) is float else self._birth_in(value)
            if isinstance(value, torch.nn.Parameter) and not operand.is_finite:
                return _Birth(replace(operation, was_given_it=True), call, is_nan, parameter=id(value))
            if is_nan and not operand.has_nan:
                birth.infinity = birth.infinity or earlier
            elif earlier and earlier.is_nan == is_nan:
                return earlier
            elif not operand.is_finite and type(value) is not float:
                operation.was_given_it = True
        return birth

    def _birth_in(self, value: Any) -> _Birth | None:
        tensor = float_tensor(value)
        return None if tensor is None else self._births.get(tensor.untyped_storage())

    def loss_used(self, loss: Any) -> None:
        """Report the birth of a non-finite loss that is about to be checked, or to be passed to backward."""
        birth = self._birth_in(loss) if self._births else None
        if birth and loss.numel() == 1 and loss.grad_fn is not None and not _is_finite(float_tensor(loss)):
            self._on_origin(loss, functools.partial(self._describe, birth))

    # ---- Backward

    def backward_begins(self, outputs: Any, *_: Any, **__: Any) -> None:
        if self._gate.is_capturing or not self._connection.channel:
            return
        for output in outputs:
            self.loss_used(output)
        waiting = [output.grad_fn for output in outputs if getattr(output, "grad_fn", None) is not None]
        while waiting:
            node = waiting.pop()
            if not is_leaf(node) and _IS_HOOKED not in node.metadata:
                node.metadata[_IS_HOOKED] = True
                node.register_hook(self._node_ran)
                waiting += (producer for producer, _ in node.next_functions if producer is not None)

    def _node_ran(self, results: Any, given: Any) -> None:
        self._shield.safely(self._check_node, results, given)

    def _check_node(self, results: Any, given: Any) -> None:
        node = private.current_node()
        was_given_a_bad_one = _BIRTH in node.metadata
        if not was_given_a_bad_one and type(node).__name__.startswith(_HARMLESS_NODES):
            return
        for position, tensor in enumerate(map(float_tensor, results)):
            is_new = tensor is not None and (was_given_a_bad_one or not _is_a_view_of(given, tensor))
            if is_new and not _is_finite(tensor) and (producer := node.next_functions[position][0]):
                self._pass_on(self._backward_birth(node, tensor, given), producer)

    def _backward_birth(self, node: Any, result: Any, given: Any) -> _Birth:
        is_nan = bool(result.detach().max().isnan())
        earlier: _Birth | None = node.metadata.get(_BIRTH)
        gradients = [operand for value in given if (operand := operand_of(value))]
        was_given_it = any(operand.has_nan if is_nan else not operand.is_finite for operand in gradients)
        if earlier and was_given_it:
            return earlier
        kept = [(value, operand) for value in saved_in(node).values() if (operand := operand_of(value))]
        saved = [summary for _, summary in kept]
        forward_births = (self._birth_in(value) for value, summary in kept if summary.has_nan)
        call = self._call_that_made(number_of(node))
        name = _plain_name(call.name) if call and not is_custom(node) else name_of(node)
        operation = Operation(
            name, [*gradients, *saved][:4], is_backward=True, is_infinite=not is_nan, was_given_it=was_given_it
        )
        is_from_infinity = any(operand.has_infinity for operand in gradients)
        source = earlier if is_from_infinity else next(filter(None, forward_births), None)
        return _Birth(operation, call, is_nan, source)

    def _pass_on(self, birth: _Birth, producer: Any) -> None:
        if is_leaf(producer):
            self._on_origin(None, functools.partial(self._describe, birth))
        elif (known := producer.metadata.get(_BIRTH)) is None or birth.is_nan > known.is_nan:
            producer.metadata[_BIRTH] = birth

    def _call_that_made(self, number: int) -> _Call | None:
        """Find the call that made node `number`. A custom function's node is made just before its first inner call."""
        inside = None
        for call in reversed(self._calls):
            if call.first_node <= number:
                return call if number < call.next_node else inside
            inside = call if call.first_node == number + 1 else None
        return inside

    # ---- Telling

    def _describe(self, birth: _Birth) -> Origin:
        names = names_by_id(list(self._models.values()))

        def placed(birth: _Birth) -> Operation:
            if birth.call is None:
                return birth.operation
            frame = next(iter(stacks.frames_at([birth.call.site])), None)
            return replace(birth.operation, frame=frame, module=names.get(birth.call.module, ""))

        if birth.parameter:
            return Origin("weights", 0, 0, True, parameter=names.get(birth.parameter, ""))
        origin = Origin("backward" if birth.operation.is_backward else "forward", 0, 0, True, operation=placed(birth))
        origin.infinity = placed(birth.infinity) if birth.infinity else None
        return origin


def _is_a_view_of(args: Any, result: Any) -> bool:
    first = args[0] if args else None
    if not isinstance(first, torch.Tensor):
        return False
    base = private.base_of(result)
    return result is first or (base is not None and (base is first or base is private.base_of(first)))
