"""A fault in diagnosing must cost no more than that diagnosis."""

from dataclasses import dataclass

from ..protocol.codec import Message
from .commands import ShowFault


@dataclass
class FaultCatcher:
    """An exception ends the `with` block, and is shown. What was assigned before it stands."""

    out: list[Message]

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.out.append(ShowFault(error))
        return True
