"""Calls into the C library, for what Python, or conda's build of it, has no function for."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library, and raise OSError on failure, as the functions of `os` do."""
    encoded = (os.fsencode(argument) if isinstance(argument, str) else argument for argument in arguments)
    values = (ctypes.c_long(value) if isinstance(value, int) else value for value in encoded)
    result: int = getattr(_libc, name)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
