"""`--debug`: pdb on the launcher's terminal, for one rank at a time. The supervisor gives out the turns."""

import builtins
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..protocol.probe import DebuggerLeft, DebuggerTurn, DebuggerWanted, Leaving
from .connection import Connection
from .shield import Callback

_PRINT = builtins.print
_OWN_MODULES = f"{__name__.partition('.')[0]}.*"


class Debugger:
    """Runs pdb when it is this rank's turn. Script threads prompt one at a time; the probe's thread calls `hear`."""

    def __init__(self, connection: Connection, group_timeout: Callable[[], float]) -> None:
        self._connection, self._group_timeout = connection, group_timeout
        self._answered = threading.Event()
        self._one_thread = threading.RLock()
        self._may_prompt = self._has_refused = False

    @property
    def is_on(self) -> bool:
        return bool(self._connection.settings.terminal and self._connection.channel)

    def hear(self, turn: DebuggerTurn) -> None:
        """Receive the supervisor's answer to `ask_for_turn`, on the probe's thread."""
        self._may_prompt = turn.may_prompt
        self._answered.set()

    def ask_for_turn(self, traceback: str = "") -> None:
        self._answered.clear()
        self._connection.send(DebuggerWanted(traceback, self._group_timeout()))

    def set_trace(self, original: Callback, /, *, header: str | None = None, **_: Any) -> None:
        """Stand in for `pdb.set_trace`, which `breakpoint()` calls."""
        if header:
            print(header)
        if self.is_on:
            self._make_pdb().set_trace(sys._getframe(2))
        elif not self._has_refused:
            self._has_refused = True
            sys.stderr.write("ddplaunch: breakpoint() is passed over in a rank's helper process; try num_workers=0\n")

    def post_mortem(self, error: BaseException) -> None:
        """Open pdb on the error's traceback. The caller must have called `ask_for_turn`."""
        debugger = self._make_pdb(is_post_mortem=True)
        debugger.reset()
        with contextlib.suppress(KeyboardInterrupt):
            debugger.interaction(None, error.__traceback__)

    def _take_turns(self, debugger: Any, prompt: Callable[[], None], *, is_post_mortem: bool) -> None:
        with self._one_thread:
            if not is_post_mortem:
                self.ask_for_turn()
            while self._answered.wait() and self._may_prompt:
                self._answered.clear()
                debugger.passes_to = None
                try:
                    with _on_terminal(self._connection.settings.terminal):
                        debugger.stdin, debugger.stdout = sys.stdin, sys.stdout
                        prompt()
                finally:
                    debugger.stdout = sys.stdout  # for what pdb says between prompts
                    is_stepping = debugger.stoplineno != -1
                    how: Leaving = (
                        "ended" if is_post_mortem or debugger.quitting else "stepping" if is_stepping else "running"
                    )
                    self._connection.send(
                        DebuggerLeft(how if debugger.passes_to is None else "passing", debugger.passes_to)
                    )
                if debugger.passes_to is None:
                    return
            if not is_post_mortem:  # the job is ending
                debugger.set_continue()

    def _make_pdb(self, *, is_post_mortem: bool = False) -> Any:
        import pdb

        take_turns = functools.partial(self._take_turns, is_post_mortem=is_post_mortem)

        class RankPdb(pdb.Pdb):
            passes_to: int | None = None  # the rank that gets the prompt; -1 for whichever is next

            def interaction(self, frame: FrameType | None, traceback: Any) -> None:
                take_turns(self, functools.partial(super().interaction, frame, traceback))

            def _cmdloop(self) -> None:
                self.cmdloop()  # pdb's own would swallow the Ctrl-C that is to stop the job

            def do_rank(self, argument: str) -> bool:
                """rank [N]

                Move to the next rank that has stopped, or to rank N. This one stays where it is.
                """
                if argument.strip() and not argument.strip().isdecimal():  # the user means a variable named `rank`
                    self.default(f"rank {argument}")
                    return False
                self.passes_to, self.lastcmd = int(argument[:9] or -1), ""
                return True

        debugger = RankPdb(skip=[_OWN_MODULES], nosigint=True)
        debugger.prompt = f"(Pdb rank {self._connection.rank}) "
        return debugger


@contextlib.contextmanager
def _on_terminal(path: str) -> Iterator[None]:
    """Put the standard streams on the terminal, past the launcher's prefixes and logs and the script's muting."""
    streams, muted_print = (sys.stdin, sys.stdout, sys.stderr), builtins.print
    kept, terminal = [os.dup(fd) for fd in range(3)], os.open(path, os.O_RDWR | os.O_NOCTTY)
    for fd in range(3):
        os.dup2(terminal, fd)
    with open(0, closefd=False) as keyboard, open(1, "w", 1, errors="replace", closefd=False) as screen:
        sys.stdin, sys.stdout, sys.stderr, builtins.print = keyboard, screen, screen, _PRINT
        try:
            yield
        finally:
            screen.flush()
            (sys.stdin, sys.stdout, sys.stderr), builtins.print = streams, muted_print
            for fd, original in enumerate(kept):
                os.dup2(original, fd)
            for fd in (*kept, terminal):
                os.close(fd)


def await_dap_client(port: int) -> None:
    """Carries out `--debugpy`, before the script's first line."""
    quiet = "PYDEVD_DISABLE_FILE_VALIDATION"  # silences a warning about Python's frozen modules
    os.environ.setdefault(quiet, "1")
    import debugpy

    debugpy.configure(subProcess=False)  # otherwise debugpy would hold each of a loader's workers too
    debugpy.listen(("127.0.0.1", port))
    print(f"ddplaunch: this rank waits for a debugger to attach to 127.0.0.1:{port}", file=sys.stderr, flush=True)
    debugpy.wait_for_client()
