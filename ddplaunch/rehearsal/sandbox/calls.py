"""The listener's end of the filter: a held system call with its paths made absolute, and the answer to it."""

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass

from . import seccomp

_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW = -100, 0x100, 0x400
_PATH_MAX, _MOST_LINKS = 4096, 40


@dataclass
class HeldCall:
    thread: int
    action: str  # open, mkdir, make, link, rename, remove or change
    paths: list[str]  # a link or a rename has two: the old path and the new
    flags: int = 0  # the flags of an open


def resolve(thread: int, path: str, *, follows_last: bool) -> str:
    """Return `realpath` as `thread` sees it, with the links of its overlay and its own /proc/self."""
    done, parts, links = "", path.rstrip("/").split("/")[::-1], 0
    follows_last |= path.endswith("/")
    while parts:
        part = parts.pop()
        if part == "..":
            done = done.rpartition("/")[0]
        elif done == "/proc" and part in ("self", "thread-self"):
            done = f"/proc/{thread}"
        elif part not in ("", "."):
            target = ""
            if (parts or follows_last) and links < _MOST_LINKS:
                with contextlib.suppress(OSError):
                    target = os.readlink(f"/proc/{thread}/root{done}/{part}")
            if target:
                parts += target.split("/")[::-1]
                done, links = "" if target.startswith("/") else done, links + 1
            else:
                done = f"{done}/{part}"
    return done or "/"


def _text_at(thread: int, address: int) -> str:
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, _PATH_MAX, address).partition(b"\0")[0])
    finally:
        os.close(memory)


def _read(thread: int, action: str, letters: str, values: list[int]) -> HeldCall:
    given = dict(zip(letters, values, strict=False))
    call = HeldCall(thread, action, [], given.get("o", os.O_CREAT | os.O_WRONLY | os.O_TRUNC))
    at_flags = given.get("f", 0)
    is_exclusive = call.flags & os.O_CREAT and call.flags & os.O_EXCL
    stays = bool(at_flags & _AT_SYMLINK_NOFOLLOW or call.flags & os.O_NOFOLLOW or is_exclusive)
    start = f"/proc/{thread}/cwd"
    for letter, value in zip(letters, values, strict=False):
        if letter == "d":
            fd = ctypes.c_int(value).value
            start = f"/proc/{thread}/cwd" if fd == _AT_FDCWD else f"/proc/{thread}/fd/{fd}"
        elif letter in "pl":
            name = _text_at(thread, value) if value else ""  # a null path means the descriptor itself
            follows = not stays if letter == "p" else bool(at_flags & _AT_SYMLINK_FOLLOW) and not call.paths
            call.paths.append(resolve(thread, os.path.join(start, name), follows_last=follows))
    call.paths = call.paths or [resolve(thread, start, follows_last=True)]
    return call


class SeccompListener:
    """One seccomp filter's descriptor. A held call blocks its thread until `answer_one` has answered it."""

    def __init__(self, fd: int) -> None:
        self.fd, self._calls = fd, seccomp.held_calls()

    def answer_one(self, judge: Callable[[HeldCall], int | None]) -> None:
        """`judge` gives the call's error number, 0 to let it go on, or None to skip it. An unreadable call fails."""
        with contextlib.suppress(FileNotFoundError, InterruptedError):  # a signal has taken the call back
            fcntl.ioctl(self.fd, _RECEIVE, message := bytearray(_NOTIFICATION.size))
            ticket, thread, _, number, _, _, *values = _NOTIFICATION.unpack(message)
            try:
                error = judge(_read(thread, *self._calls[number], values))
            except (OSError, OverflowError):
                error = errno.EPERM
            fcntl.ioctl(self.fd, _SEND, _RESPONSE.pack(ticket, 0, -(error or 0), _CONTINUE if error == 0 else 0))
