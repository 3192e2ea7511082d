"""What DDP demands of a script: the same model on every rank, and a gradient for every parameter."""

import re
import weakref
from typing import Any

from ..protocol.observations import Unused
from ..protocol.probe import UnusedSeen
from .connection import Connection

_MOST_TENSORS, _MOST_NAMES = 5000, 100


def names_without_gradient(model: Any, error_text: str) -> list[str]:
    """DDP's error gives them by their position among the parameters that it averages."""
    listed = re.search(r"Parameter indices which did not receive grad for rank \d+:([\d ]+)", error_text)
    parameters = model.module.named_parameters()
    names = [name for name, each in parameters if each.requires_grad and name not in model.parameters_to_ignore]
    return [names[index] for index in map(int, listed[1].split() if listed else []) if index < len(names)]


class DdpWatch:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.forget()

    def forget(self) -> None:
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()
        self.wrapping: dict[str, str] = {}
        self._awaited: weakref.ref[Any] | None = None  # the reducer of a forward pass whose gradients are to come
        self.finished: weakref.ref[Any] | None = None  # the same, once they have all come
        self._is_unfinished = self._finishes_late = False

    def wrapping_begins(self, _: Any, module: Any = None, *__: Any, **___: Any) -> None:
        """Noted now, since a failure unwinds the stack, and the model may be gone by the time that we are asked."""
        ignored, found = getattr(module, "_ddp_params_and_buffers_to_ignore", ()), {}
        for prefix, part in module.named_modules() if hasattr(module, "named_modules") else ():
            for name, tensor in (*part._parameters.items(), *part._buffers.items()):
                path = f"{prefix}.{name}".lstrip(".")
                if tensor is not None and path not in ignored and "Uninitialized" not in type(tensor).__name__:
                    is_frozen = name in part._parameters and not tensor.requires_grad
                    found[path] = f"{list(tensor.shape)} {tensor.dtype}".replace("torch.", "") + " frozen" * is_frozen
        self.wrapping = found if len(found) <= _MOST_TENSORS else {}

    def wrapped(self, _: None, model: Any, *__: Any, **___: Any) -> None:
        self.wrapping = {}
        self.models.add(model)

    def forward(self, reducer: Any) -> None:
        self._awaited = None if self._finishes_late else weakref.ref(reducer)
        self.finished = None

    def backward_returned(self, step: int) -> None:
        """DDP itself complains only in the next forward pass, and a collective before that hides the cause."""
        reducer = self._awaited() if self._awaited else None
        if reducer is None:
            return
        try:
            reducer._check_reducer_finalized()
        except RuntimeError as error:
            model = next((model for model in self.models if getattr(model, "reducer", None) is reducer), None)
            names = names_without_gradient(model, str(error)) if model else []
            self._connection.send(UnusedSeen(Unused(names[:_MOST_NAMES], step)))
            self._is_unfinished = True
            return
        self._awaited, self.finished = None, self._awaited
        if self._is_unfinished:  # so the script has several backward passes for one forward pass, which is legal
            self._finishes_late = True
            self._connection.send(UnusedSeen(None))
