"""Runs a job on a pseudo-terminal. Apart from the harness, so that scripts/gpu-check needs no pyte."""

import contextlib
import fcntl
import os
import select
import struct
import termios

import pyte
from harness import Job, until


class Terminal(Job):
    """A job on a real pseudo-terminal, whose screen is kept by a terminal emulator."""

    def __init__(self, lab, words, columns=80, env=None, **options):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 60, columns, 0, 0))
        self.raw, self._screen = b"", pyte.Screen(columns, 60)
        self._stream = pyte.ByteStream(self._screen)
        env = {"TERM": "xterm", "LANG": "C.UTF-8"} | (env or {})
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        super().__init__(
            lab, words, env=env, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0), **ends, **options
        )
        os.close(slave)

    @property
    def lines(self):
        with contextlib.suppress(OSError):
            while select.select([self._master], [], [], 0)[0] and (data := os.read(self._master, 65536)):
                self.raw += data
                self._stream.feed(data)
        return [line.rstrip() for line in self._screen.display if line.strip()]

    @property
    def err(self):
        return "\n".join(self.lines)

    def see(self, text):
        try:
            until(lambda: text in self.err, 60)
        except AssertionError:
            raise AssertionError(f"{text!r} is not on the screen:\n{self.err}") from None

    def type(self, keys):
        os.write(self._master, keys.encode())

    def wait(self):
        until(lambda: (self.lines, self.process.poll())[1] is not None)
        return super().wait()

    def hang_up(self):
        os.close(self._master)
        self._master = os.open(os.devnull, os.O_RDONLY)
