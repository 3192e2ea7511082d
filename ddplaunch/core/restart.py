"""Whether to try again, and how soon."""

_RESTARTABLE = {"crash", "hang", "desync"}
_SHORT_ATTEMPT = 60.0


def may_restart(kind: str, restarts_left: int, *, on_nan: bool) -> bool:
    return restarts_left > 0 and (kind in _RESTARTABLE or (on_nan and kind == "nan"))


class Backoff:
    """The first restart is immediate. A crash loop slows down, the more so if it never gets to train."""

    def __init__(self) -> None:
        self._short_in_a_row = 0

    def after(self, lasted: float, *, trained: bool) -> float:
        self._short_in_a_row = self._short_in_a_row + 1 if lasted < _SHORT_ATTEMPT else 0
        if self._short_in_a_row < 2:
            return 0.0
        return min(0.25 * 2.0 ** min(self._short_in_a_row - 2, 10), 1.0 if trained else 10.0)
