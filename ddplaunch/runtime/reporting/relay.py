"""Carries the ranks' output, and our own words, to the console and the log files."""

import contextlib
import errno
import fcntl
import os
import signal
import struct
import termios
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ...console.last_states import LastStates
from ...console.layout import Route
from ...console.lines import Console, Source
from ...console.stream import Stream, Transcript
from ...console.terminal import TerminalConsole
from ...console.writer import Descriptor, QueuedWriter, Target
from ...core.events import OutputWritten, StopAsked
from ...job.spec import MOST_RANKS, STDERR, STDOUT, Logs
from ...log_file import LogFile
from ...masking import mask_output
from ...render.advice import FOR_WARNINGS
from ...render.screen import wants_colour
from ..loop import Loop

_HOLD_ON_TERMINAL, _HOLD_ALONE, _HOLD = 0.03, 0.1, 5.0
_MOST_HELD = 4 << 20
_COLOURS = (36, 32, 33, 35, 34, 96, 92, 93)
_WARNINGS = [(needle.encode(), advice) for needle, advice in FOR_WARNINGS.items()]


class _Sink:
    """Our stdout or stderr, with the writer that feeds it and the state of its screen."""

    def __init__(self, fd: int, loop: Loop) -> None:
        self.target, self.writer = Descriptor(fd), QueuedWriter(loop.wake)
        self.is_terminal, self.has_colour = os.isatty(fd), wants_colour(fd)
        self.console = TerminalConsole() if self.is_terminal else Console()
        self.carried_ranks = False
        self.measure()

    def measure(self) -> None:
        if self.is_terminal:
            with contextlib.suppress(OSError):
                columns, rows = os.get_terminal_size(self.target.fd)
                self.console.columns, self.console.rows = columns or 80, rows or 24


class Relay:
    """Routes the output streams. It has no lock, and is meant for the loop's thread; writer threads do the I/O."""

    def __init__(self, loop: Loop, logs: Logs, warn: Callable[[str, str], None]) -> None:
        self._loop, self._logs, self._warn = loop, logs, warn
        stdout = _Sink(STDOUT, loop)
        self._sinks = {STDOUT: stdout, STDERR: stdout if os.path.sameopenfile(STDOUT, STDERR) else _Sink(STDERR, loop)}
        self._asked_files, self._kept_files = QueuedWriter(loop.wake), QueuedWriter(loop.wake)
        self._holding_up = [self._asked_files, *{sink.writer for sink in self._sinks.values()}]
        self._files: dict[str, LogFile] = {}
        self._kept: deque[LogFile] = deque(maxlen=MOST_RANKS)  # the run record's log files
        self._streams: dict[Stream, _Sink] = {}
        self._sources: dict[Stream, Source] = {}
        self._holding: set[Stream] = set()
        self._own = Source()
        self._last_states: dict[Stream, tuple[LastStates, LogFile]] = {}
        self._speaker: Transcript | None = None  # while set, only its output is shown
        self._held_back: list[tuple[_Sink, Source, bytes]] = []
        self._held_bytes = 0
        self.is_blocked = False
        self.never_block = False  # set while stopping, since a rank that cannot print cannot save
        self._has_lost_reader = self._is_awaited = False
        loop.after_each_turn(self._after_turn)
        loop.on_signal(signal.SIGWINCH, self._resize)

    @property
    def own_width(self) -> int:
        return self._sinks[STDERR].console.columns

    @property
    def own_colour(self) -> bool:
        return self._sinks[STDERR].has_colour

    def _reader_left(self) -> bool:
        errors = (sink.target.error for sink in self._sinks.values() if sink.carried_ranks)
        return any(error and error.errno == errno.EPIPE for error in errors)

    def outlive_reader(self) -> None:
        """Let our messages move to the terminal, since Ctrl-C also ends the `tee` in `2>&1 | tee`."""
        self._sinks[STDERR].target.may_move_to_terminal = True

    def say(self, text: str, *, at_once: bool = False) -> None:
        self._show(self._sinks[STDERR], self._own, text.encode(errors="replace") + b"\n", at_once=at_once)

    def _show(self, sink: _Sink, source: Source, data: bytes, *, at_once: bool = False) -> None:
        """No data means that the source has ended."""
        if self._speaker and not at_once:
            self._held_back.append((sink, source, data))
            self._held_bytes += len(data)
            return
        shown = sink.console.render(source, data) if data else sink.console.retire(source)
        if shown := shown + (sink.console.step_aside() if self._speaker and sink.is_terminal else b""):
            sink.writer.write(sink.target, shown, always=source is self._own)

    def hold(self, except_for: Transcript) -> None:
        """Hold back all other console output while a debugger has the terminal. Log files are written as ever."""
        self._speaker = except_for
        for sink in {sink for sink in self._sinks.values() if sink.is_terminal}:
            sink.writer.write(sink.target, sink.console.step_aside())

    def release(self) -> None:
        held, self._held_back, self._held_bytes, self._speaker = self._held_back, [], 0, None
        for entry in held:
            self._show(*entry)

    @property
    def is_screen_written(self) -> bool:
        return all(sink.writer.is_idle for sink in self._sinks.values() if sink.is_terminal)

    def keep(self, target: Target, data: bytes) -> None:
        """Write to a file of the run record, which never holds up a rank."""
        self._kept_files.write(target, data)

    def open_rank(
        self, routes: list[Route], rank: int, world: int, transcript: Transcript, kept: LogFile | None
    ) -> list[Stream]:
        """Return the streams for stdout and stderr. They are the same one where that keeps their order."""
        out, err = routes
        if kept:
            self._kept.append(kept)
        if replace(err, stream=STDOUT) == out and self._sinks[STDOUT] is self._sinks[STDERR]:
            return [self._open(out, rank, world, transcript, kept)] * 2
        return [self._open(route, rank, world, transcript, kept) for route in routes]

    def open_capture(self, route: Route, into: bytearray, most: int) -> Stream:
        """Open a stream that looks like the one `route` would give, but whose output only goes to `into`."""
        sink = self._sinks[route.stream]
        is_terminal = sink.is_terminal and route.shown and not route.file
        stream = Stream(Transcript(), lambda data: into.extend(data[: most - len(into)]), terminal=is_terminal, hold=0)
        return self._add(stream, sink)

    def _open(self, route: Route, rank: int, world: int, transcript: Transcript, kept: LogFile | None) -> Stream:
        sink = self._sinks[route.stream]
        wants_prefix = sink.is_terminal if self._logs.prefix is None else self._logs.prefix
        label = route.tee_prefix or (f"[{rank:>{len(str(world - 1))}}] " if wants_prefix else "")
        coloured = f"\x1b[{_COLOURS[rank % len(_COLOURS)]}m{label}\x1b[0m" if sink.has_colour and label else label
        source = Source(os.fsencode(coloured), rank, is_prompting=lambda: transcript.is_prompting)
        file, filtered = self._file(route.file), self._file(route.filtered_file)
        wanted = [os.fsencode(text) for text in self._logs.filters.get(route.stream, ())]

        last_states = LastStates()

        def deliver(data: bytes) -> None:
            if route.shown or transcript.is_prompting:
                sink.carried_ranks = True
                self._show(sink, source, data, at_once=transcript is self._speaker)
            if kept and (finished := last_states.feed(data)):
                self.keep(kept, mask_output(finished))
            if file:
                self._asked_files.write(file, data)
            if filtered:
                lines = (line for line in data.splitlines() if any(text in line for text in wanted))
                self._asked_files.write(filtered, b"".join(os.fsencode(label) + line + b"\n" for line in lines))
            for needle, advice in _WARNINGS:
                if needle in data:
                    self._warn(advice, f"about {needle.decode()!r}: {advice}")

        hold = _HOLD_ON_TERMINAL if sink.is_terminal else _HOLD_ALONE if world == 1 else _HOLD
        stream = Stream(transcript, deliver, terminal=sink.is_terminal and route.shown and not route.file, hold=hold)
        stream.margin, self._sources[stream] = len(label), source
        if kept:
            self._last_states[stream] = last_states, kept
        return self._add(stream, sink)

    def _file(self, path: str) -> LogFile | None:
        if path and path not in self._files:
            self._files[path] = LogFile(path)
            self._asked_files.write(self._files[path], b"")
        return self._files.get(path)

    def _add(self, stream: Stream, sink: _Sink) -> Stream:
        self._streams[stream] = sink
        self._size(stream)
        if not self.is_blocked:
            self._watch(stream)
        return stream

    def _watch(self, stream: Stream) -> None:
        self._loop.watch(stream.fd, lambda: self._read(stream))

    def _size(self, stream: Stream) -> None:
        if stream.is_terminal:
            sink = self._streams[stream]
            size = struct.pack("HHHH", sink.console.rows, max(sink.console.columns - stream.margin, 10), 0, 0)
            fcntl.ioctl(stream.fd, termios.TIOCSWINSZ, size)

    def _resize(self) -> None:
        for sink in self._sinks.values():
            sink.measure()
        for stream in self._streams:
            self._size(stream)

    def _read(self, stream: Stream) -> bool:
        if stream not in self._streams:
            return False
        got_data = stream.read(time.monotonic())
        if stream.due is not None:
            self._holding.add(stream)
        if stream.ended:
            self.close(stream)
        return got_data

    def drain(self, streams: list[Stream]) -> None:
        """Take in what is waiting. Bounded, because a helper process may go on writing for ever."""
        for stream in streams:
            for _ in range(20 if stream.is_terminal else 2):
                if not self._read(stream):
                    break

    def close(self, stream: Stream) -> None:
        if sink := self._streams.pop(stream, None):
            stream.flush()
            if stream in self._last_states:
                last_states, kept = self._last_states.pop(stream)
                self.keep(kept, mask_output(last_states.close()))
            self._show(sink, self._sources.pop(stream, Source()), b"")
            stream.close_rank_end()
            self._loop.unwatch(stream.fd)
            os.close(stream.fd)

    def _after_turn(self) -> None:
        now = time.monotonic()
        for stream in list(self._holding):
            if stream.due is not None and (
                stream.due <= now or (stream.transcript.is_prompting and stream.due > now + 1)
            ):
                stream.flush()
            if stream.due is None:
                self._holding.discard(stream)
            else:
                self._loop.wake_at(stream.due)
        for writer in self._holding_up:
            writer.watched = writer.watched or writer.is_full
        blocked = not self.never_block and (
            self._held_bytes > _MOST_HELD or any(writer.is_full for writer in self._holding_up)
        )
        if blocked != self.is_blocked:
            # As in any pipeline, ranks now wait for the reader, and nothing is lost.
            self.is_blocked = blocked
            for stream in self._streams:
                if blocked:
                    self._loop.unwatch(stream.fd)
                else:
                    self._watch(stream)
        if not self._has_lost_reader and self._reader_left():
            self._has_lost_reader = True
            self._loop.post(StopAsked("closed_output"))
        if self._is_awaited and self._is_written():
            self._is_awaited = False
            self._loop.post(OutputWritten())

    def losses(self) -> list[str]:
        """Describe the output that did not get where it was meant to go."""
        errors = {f"{file.path} ({file.error.strerror})" for file in (*self._files.values(), *self._kept) if file.error}
        errors |= {
            f"the console ({sink.target.error.strerror})"
            for sink in self._sinks.values()
            if sink.target.error and sink.target.error.errno != errno.EPIPE
        }
        dropped = sum(writer.dropped for writer in self._holding_up)
        found = [f"some output could not be written to {where}" for where in sorted(errors)[:3]]
        return [*found, f"{dropped} bytes of output were not shown, because the reader stalled"] if dropped else found

    def tell_when_written(self) -> None:
        self._is_awaited = True
        self._loop.wake()

    def _is_written(self) -> bool:
        writers = [*self._holding_up, self._kept_files]
        for writer in writers:
            writer.watched = True
        return all(writer.is_idle for writer in writers)
