"""The one definition of a checkpoint. It is told by its first bytes, whatever its name, and nothing is unpickled."""

import contextlib
import itertools
import os
import stat
import zlib
from collections.abc import Iterator

_HEAD = 1 << 14
_MOST_FILES = 2000
_ZIP, _GZIP, _PICKLE, _NUMPY = b"PK\x03\x04", b"\x1f\x8b", b"\x80", b"\x93NUMPY"
_TORCHS_OLD_FORMAT = b"l\xfc\x9cF\xf9 j\xa8P\x19"  # the magic number of torch's old format


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def files_at(path: str) -> Iterator[str]:
    """Yield the file itself, or a folder's files at any depth, up to a number that no checkpoint has."""
    if not os.path.isdir(path):
        return iter([path])
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)
    return itertools.islice(paths, _MOST_FILES)


def is_checkpoint(path: str) -> bool:
    """Whether the path is a file that torch, safetensors, NumPy or pickle has made of tensors, or a folder with one."""
    return any(_holds_tensors(_head_of(file)) for file in files_at(path))


def _head_of(path: str) -> bytes:
    with contextlib.suppress(OSError, zlib.error):
        if os.path.isfile(path):  # reading a pipe would disturb it
            with open(path, "rb") as file:
                head = file.read(_HEAD)
            return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, _HEAD) if head.startswith(_GZIP) else head
    return b""


def _holds_tensors(head: bytes) -> bool:
    if head.startswith(_ZIP):
        return b"data.pkl" in head or b".npy" in head
    if head.startswith(_PICKLE) and any(word in head for word in (b"torch", b"numpy", _TORCHS_OLD_FORMAT)):
        return True
    is_safetensors = head[4:10] == b'\0\0\0\0{"'  # the header's length in 8 bytes, then its JSON
    return is_safetensors or head.startswith(_NUMPY)


def identity_of(path: str) -> list[int]:
    """The size, time and inode of a file, or of the file that completes a distributed checkpoint. Empty if missing."""
    try:
        if stat.S_ISDIR((status := os.stat(path)).st_mode):
            status = os.stat(os.path.join(path, ".metadata"))
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def unused_name(path: str, prefix: str, suffix: str) -> str:
    """A free name beside the path. With both a prefix and a suffix, neither `step*` nor `*.pt` matches it."""
    folder, name = os.path.split(path)
    marks = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    names = (os.path.join(folder, f"{prefix}{name[-200:]}{mark}{suffix}") for mark in marks)
    return next(name for name in names if not os.path.lexists(name))
