"""Flag values as people type them."""

import math
import re
import shlex
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from ..durations import parse_duration
from ..job.spec import EVERY_RANK, MOST_RANKS

MOST_NODES = 65536
BACKENDS = ("static", "c10d", "etcd", "etcd-v2")  # any other is a plugin


def _unquoted(text: str) -> str:
    """Quotes reach us where no shell has read the command, as from a YAML list of arguments."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] in "'\"" else text


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A type made from a function that raises ValueError with the reason."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            return self._parse(value.strip() if self._parse is str else _unquoted(value))
        except ValueError as problem:
            self.fail(str(problem), param, ctx)


class Choice(click.Choice):  # type: ignore[type-arg]
    def __init__(self, *choices: str, aliases: Mapping[str, str] | None = None) -> None:
        super().__init__(choices, case_sensitive=False)
        self._aliases = aliases or {}

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        word = _unquoted(value).replace("_", "-")
        return super().convert(self._aliases.get(word.lower(), word), param, ctx)


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[-+]?\d{1,12}", text.strip()) or not least <= int(text) <= most:
            raise ValueError(f"{text[:40]!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def switch(text: str) -> bool:
    if text.lower() in ("true", "yes", "on", "false", "no", "off"):
        return text.lower() in ("true", "yes", "on")
    if not re.fullmatch(r"-?\d{1,12}", text):
        raise ValueError(f"{text[:40]!r} is neither on (1, true) nor off (0, false)")
    return bool(int(text))


def rank_count(text: str) -> int | str:
    if text.lower() in ("auto", "gpu", "cpu"):
        return text.lower()
    if text.isalpha():
        raise ValueError(f"{text[:40]!r} cannot be counted; give a number such as 8, or gpu, cpu or auto")
    return whole_number(1, MOST_RANKS)(text)


def node_range(text: str) -> tuple[int, int]:
    if re.fullmatch(r"\d+\s*(-|,|\.\.)\s*\d+", text):
        raise ValueError(f"{text[:40]!r} is not N or MIN:MAX, like 2:4")
    least, _, most = text.partition(":")
    counts = whole_number(1, MOST_NODES)(least), whole_number(1, MOST_NODES)(most or least)
    if counts[0] > counts[1]:
        raise ValueError(f"in {text!r} MIN is above MAX")
    return counts


def _kinds(text: str, shown: Sequence[str], others: Sequence[str] = ()) -> list[str]:
    kinds = text.lower().replace("-", "_").replace(",", " ").split()
    if unknown := [kind for kind in kinds or [text] if kind not in (*shown, *others)]:
        raise ValueError(f"{unknown[0][:40]!r} is not one of {', '.join(shown)}")
    return kinds


def finding_kinds(text: str) -> list[str]:
    from ..checks.catalog import BY_EXPERIMENT, MISTAKES, NOTES, WASTES

    return _kinds(text, sorted({*MISTAKES, *BY_EXPERIMENT}), [*WASTES, *NOTES])


def covered_kinds(text: str) -> list[str]:
    from ..checks.catalog import BY_EXPERIMENT, COVERED

    return _kinds(text, [*COVERED, *BY_EXPERIMENT])


def checks(text: str) -> tuple[str, ...]:
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in ("resume", "scaling", "all"):
            raise ValueError(f"{name!r} is not one of resume, scaling, all")
    return tuple(name for name in ("smoke", "resume", "scaling") if name in names or "all" in names)


def positive_duration(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("it must be more than zero")
    return seconds


def hang_timeout(text: str) -> float | None:
    """None is auto. Zero means off, as it does for most timeouts."""
    return None if text.lower() == "auto" else parse_duration(text) or math.inf


def endpoint(text: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"\[([^\]]+)\](?::(\d+))?|([^:\s]*)(?::(\d+))?|([0-9a-fA-F:]+:[0-9a-fA-F]*)", text)
    if not found:
        raise ValueError(f"{text[:60]!r} is not HOST or HOST:PORT; an IPv6 address goes in brackets")
    port = found[2] or found[4]
    return found[1] or found[3] or found[5] or "", whole_number(0, 65535)(port) if port else None


def host(text: str) -> str:
    if re.fullmatch(r"(\[.*\]|[^:]*):\d*|\w+://.*", text):
        raise ValueError(f"{text[:60]!r} is more than a host name or address; a port has its own flag, --master-port")
    return text.strip("[]")


def backend(text: str) -> str:
    if not text or text.lower() in BACKENDS:
        return text.lower()
    from importlib.metadata import entry_points

    plugins = sorted(entry_points(group="torchrun.handlers").names)
    if text not in plugins:
        raise ValueError(f"{text[:40]!r} is not one of {', '.join([*BACKENDS, *plugins])}")
    return text


def settings(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(",") if text]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise ValueError(f"{text[:60]!r} is not KEY=VALUE,KEY=VALUE")
    for key, _, value in pairs:
        if key.strip().endswith("timeout") and not value.strip().isdigit():
            raise ValueError(f"{key.strip()} takes whole seconds, not {value.strip()[:40]!r}")
    return {key.strip(): value.strip() for key, _, value in pairs}


def streams(text: str) -> dict[int, int]:
    if text in ("0", "1", "2", "3"):
        return {EVERY_RANK: int(text)}
    pairs = [re.fullmatch(r"\s*(\d{1,4})\s*:\s*([0-3])\s*", pair) for pair in text.split(",")]
    if not all(pairs):
        raise ValueError(f"{text[:40]!r} is not 0 (none), 1 (stdout), 2 (stderr), 3 (both), or by local rank 0:1,1:2")
    return {int(pair[1]): int(pair[2]) for pair in pairs if pair}


def local_ranks(text: str) -> frozenset[int]:
    return frozenset(map(whole_number(0, MOST_RANKS - 1), text.replace(",", " ").split()))


def substrings(text: str) -> tuple[str, ...]:
    """Split at commas; a doubled comma is a literal one."""
    return tuple(part.replace("\0", ",") for part in text.replace(",,", "\0").split(",") if part)


def signals(text: str) -> tuple[int, ...]:
    numbers = []
    for word in text.upper().replace(",", " ").split():
        name = word if word.startswith("SIG") else f"SIG{word}"
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise ValueError(f"{word[:40]!r} is not a signal that can be handled")
        numbers.append(int(signal.Signals[name]))
    return tuple(numbers)


def words(text: str) -> tuple[str, ...]:
    """Split as a shell would, with nothing expanded."""
    try:
        return tuple(shlex.split(text))
    except ValueError as problem:
        raise ValueError(f"{text[:40]!r} cannot be split into words: {str(problem).lower()}") from None


def run_name(text: str) -> str:
    name = text.strip()
    if not (0 < len(name) <= 64 and name.isprintable()) or name.startswith("-"):
        raise ValueError(f"{name[:40]!r} is not a name: give 1 to 64 printable characters, the first not a dash")
    return name


def rank_and_port(text: str) -> tuple[int, int]:
    rank, _, port = text.partition(":")
    return whole_number(0, 10**9)(rank), whole_number(1, 65535)(port or "5678")
