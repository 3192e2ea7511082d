"""What is known of the weights that go into a checkpoint, for the checkpoint guard."""

import threading
from typing import Any

from ..keeping import shelf
from ..keeping.ledger import Content
from .connection import Connection
from .cuda import Cuda, outside_dispatch_modes
from .ddp import DdpWatch
from .nan_watch import NanWatch
from .weights import Weights, bytes_of, not_finite, tensors_in

# Reading more than this on the CPU would add over 2% to its save. The next loss then says whether it was good.
_CHEAP_ON_CPU = 64 << 20


class SaveChecks:
    def __init__(self, connection: Connection, cuda: Cuda, weights: Weights, nan: NanWatch, ddp: DdpWatch) -> None:
        self._ddp = ddp
        self._connection, self._cuda, self._weights, self._nan = connection, cuda, weights, nan
        self._looked: tuple[int, Content] | None = None  # in that step

    @property
    def step(self) -> int:
        return self._nan.passes

    @property
    def is_on(self) -> bool:
        return self._connection.settings.on_nan in ("stop", "skip") and self._connection.channel is not None

    @property
    def sees_losses(self) -> bool:
        return self.is_on and self.step > 0

    @property
    def is_suspicious(self) -> bool:
        return self.is_on and self._nan.is_in_doubt

    @property
    def finite_until(self) -> int:
        return self._nan.finite_until if self.is_on else self.step - 1

    @property
    def ruined_from(self) -> int | None:
        return self._nan.ruined_from if self.is_on else None

    @property
    def _may_use_gpu(self) -> bool:
        return threading.current_thread() is threading.main_thread() and not self._cuda.capturing

    def note_replaced(self) -> None:
        if self.ruined_from is not None:
            self._nan.saw_checkpoint_replaced()

    def of_save(self, content: Any) -> tuple[Content, bool]:
        """What a save holds, and whether that is only this rank's shard."""
        tensors = [each for each in tensors_in(content) if not each.is_nested]
        is_shard = any(hasattr(each, "device_mesh") for each in tensors)
        is_shard |= (self._connection.world or 1) > 1 and not self._ddp.models  # as in a pipeline
        if not self._weights.may_be_among(tensors):
            return "side", False
        on_cpu = [each for each in tensors if each.is_cpu]
        is_cheap = sum(map(bytes_of, on_cpu)) <= _CHEAP_ON_CPU or self.is_suspicious
        if self.sees_losses and not is_cheap and self._may_use_gpu and self._weights.are_on_gpu():
            return self.look_at_weights(), is_shard  # which is quicker than at their copy on the CPU
        if not (self.sees_losses and is_cheap and (self._may_use_gpu or len(on_cpu) == len(tensors))):
            return "unknown", is_shard
        with outside_dispatch_modes():
            spoilt = not_finite(tensors)
            if not spoilt:
                return "good" if self._weights.are_all_in(content) else "finite", is_shard
            # It may be a metric or a mask that is not finite, or a placeholder, so the weights themselves decide.
            if not self._may_use_gpu:
                return "ruined" if self.ruined_from is not None else "unknown", is_shard
            if parameters := self._weights.poisoned_in(content, may_be_hand_trained=self.is_suspicious):
                self._nan.saw_in_save(parameters)
                return "ruined", is_shard
        are_metrics = all(each.ndim == 0 for each in spoilt)
        return "good" if are_metrics and self._weights.are_all_in(content) else "finite", is_shard

    def script_ended(self, unchecked_paths: list[str]) -> None:
        """No later loss will tell whether the last step's saves are good."""
        if any(self.of_weights(path) == "ruined" for path in unchecked_paths):
            self.note_replaced()

    def of_weights(self, path: str) -> Content:
        """For a writer that does not show us what it writes. `path` is a checkpoint that it deals with."""
        if self._looked and self._looked[0] == self.step:
            return self._looked[1]
        if self.ruined_from is not None:
            return "ruined"
        # Looking waits for the GPU, which a script that only recycles small files of tensors must not pay for.
        is_large = self._weights.has_optimizer and shelf.size_of(path) >= self._weights.size() // 2
        if not (self.sees_losses and self._may_use_gpu and (is_large or self.is_suspicious)):
            return "unknown"
        return self.look_at_weights()

    def look_at_weights(self) -> Content:
        """It waits for the GPU, so call it on the main thread and outside a capture."""
        with outside_dispatch_modes():
            parameters = self._weights.poisoned()
        if parameters:
            self._nan.saw_in_save(parameters)
        content: Content = "ruined" if parameters else "finite"
        self._looked = self.step, content
        return content
