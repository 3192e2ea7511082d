"""Durations as people type and read them."""

import math
import re

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_SPELLINGS = {"": "s", "sec": "s", "second": "s", "min": "m", "minute": "m", "hr": "h", "hour": "h", "day": "d"}
_PART = r"(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*([a-z]*)\s*"
_LONGEST_TEXT = 24


def parse_duration(text: str) -> float:
    """Return the seconds in `90`, `90s`, `5 min`, `1.5h` or `1h30m`; infinity for `off`."""
    cleaned = text.strip().lower()
    if cleaned in ("off", "none", "never", "inf"):
        return math.inf
    problem = ValueError(f"{text[:40]!r} is not a duration; write it like 90, 90s, 5m, 1.5h or off")
    parts = re.findall(_PART, cleaned)
    if not parts or len(cleaned) > _LONGEST_TEXT or re.sub(_PART, "", cleaned):
        raise problem
    seconds = 0.0
    for number, word in parts:
        unit = word if word in _UNITS else _SPELLINGS.get(word.removesuffix("s"))
        if unit is None or (not word and len(parts) > 1):
            raise problem
        seconds += float(number) * _UNITS[unit]
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
