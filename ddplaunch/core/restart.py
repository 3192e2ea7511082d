"""Whether to try again, and how soon."""

from dataclasses import dataclass

_RESTARTABLE = {"crash", "hang", "desync"}
_SHORT_ATTEMPT = 60.0


def may_restart(kind: str, restarts_left: int, *, on_nan: bool) -> bool:
    return restarts_left > 0 and (kind in _RESTARTABLE or (on_nan and kind == "nan"))


@dataclass
class Backoff:
    """The first restart is immediate. A crash loop slows down, the more so if it never gets to train."""

    short_in_a_row: int = 0
    delay: float = 0.0

    def note(self, lasted: float, *, trained: bool) -> None:
        self.short_in_a_row = self.short_in_a_row + 1 if lasted < _SHORT_ATTEMPT else 0
        doubled = 0.25 * 2.0 ** min(self.short_in_a_row - 2, 10)
        self.delay = 0.0 if self.short_in_a_row < 2 else min(doubled, 1.0 if trained else 10.0)
