"""All that verdicts take from a rank's output, exceptions and source lines.

That text does not leave the rank's node, so there `without_need_of_text` reads it for node 0.
"""

import re
import signal
from dataclasses import replace

from ..protocol.observations import Ending, ErrorReading, MutedLine, RankView, Reading
from ..protocol.probe import LeftTraining
from .errors import classify, known_errors, needs_a_gpu, was_ended_by_watchdog

_TAIL_LINES = 12
_PRINT_CALL = re.compile(r"""print\(\s*(f?["'](?P<literal>[^"'{%\\]*))?""")


def last_lines(view: RankView) -> list[str]:
    lines = view.tail.rstrip().replace("\r\n", "\n").split("\n")[-_TAIL_LINES:]
    return [line.rpartition("\r")[2] for line in lines if line]


def exception_type(headline: str) -> str:
    return headline.partition("\n")[0].partition(":")[0]


def _error_text(view: RankView) -> str:
    if was_ended_by_watchdog(view.tail):
        return view.tail
    if view.ending and view.ending.traceback:
        return view.ending.traceback
    if view.exit_code == -signal.SIGABRT:
        return view.tail
    return "" if (view.exit_code or 0) < 0 else "\n".join(last_lines(view))


def _read_error(text: str) -> ErrorReading:
    return ErrorReading(classify(text), known_errors(text), needs_a_gpu(text))


def error_of(view: RankView) -> ErrorReading:
    """Read the error that has ended the rank."""
    return view.reading.error if view.reading else _read_error(_error_text(view))


def handled_error_of(view: RankView) -> ErrorReading:
    if view.reading:
        return view.reading.handled_error
    return _read_error(view.evidence.in_flight.traceback if view.evidence and view.evidence.in_flight else "")


def has_met_watchdog(view: RankView) -> bool:
    return view.reading.has_met_watchdog if view.reading else was_ended_by_watchdog(view.tail)


def calls_sleep(view: RankView) -> bool:
    return view.reading.calls_sleep if view.reading else bool(view.frames) and "sleep(" in view.frames[-1].code


def swallowed_lines(view: RankView, ending: Ending) -> list[MutedLine]:
    """A replaced `print` need not be a muted one."""
    return [line for line in ending.muted if view.reading or (line.text.strip() and not _was_shown(line.text, view))]


def _was_shown(text: str, view: RankView) -> bool:
    source = _PRINT_CALL.match(text)
    beginning = (source["literal"] or "") if source else text
    return bool(view.tail) and beginning.strip()[:60] in view.tail


def without_need_of_text(view: RankView) -> RankView:
    """Return a view that is judged as this one is, whatever is then put in place of its text.

    What the verdicts would pass over because of its text is dropped here.
    """
    return replace(
        view,
        reading=Reading(error_of(view), handled_error_of(view), has_met_watchdog(view), calls_sleep(view)),
        tail="\n".join(last_lines(view)),
        ending=replace(view.ending, muted=swallowed_lines(view, view.ending)) if view.ending else None,
        caught=[caught for caught in view.caught if classify(caught.headline) == "own"],
        observations=[
            seen for seen in view.observations if not isinstance(seen, LeftTraining) or classify(seen.headline) == "own"
        ],
    )
