"""Writes to fsspec's remote stores go to a folder in the rehearsal's TMPDIR, where the script can read them back."""

import functools
import inspect
import os
from importlib import import_module
from typing import Any
from urllib.parse import quote

from ...probe.shield import Callback
from .notes import Notes, replace

# These protocols are not remote stores, or they hand their writes on to another file system.
_NOT_REMOTE = {"abstract", "file", "local", "memory", "zip", "tar", "dir", "generic", "reference", "asyncwrapper"}
_NOT_REMOTE |= {"async_wrapper", "cached", "blockcache", "filecache", "simplecache"}
_WRITES = ("put", "put_file", "pipe", "pipe_file", "touch", "copy", "cp_file", "mv", "rm", "rm_file")
_ON_FOLDERS = ("mkdir", "makedirs", "rmdir")
_READS = ("exists", "isfile", "info", "size", "cat", "cat_file", "get", "get_file")
_REMOTE_ARGUMENTS = ("path", "path1", "path2", "rpath")


class _Shadow:
    """Stands in for the methods of one remote file system. Any thread that uses that file system enters it."""

    def __init__(self, protocol: str, notes: Notes, base: Any) -> None:
        self._protocol, self._notes, self._base = protocol, notes, base
        self._local = import_module("fsspec.implementations.local").LocalFileSystem(auto_mkdir=True)

    def _name(self, path: Any) -> str:
        return str(path).split("://", 1)[-1].rstrip("/")

    def _local_path(self, path: Any) -> Any:
        if isinstance(path, dict):
            return {self._local_path(name): content for name, content in path.items()}
        if isinstance(path, list | tuple):
            return list(map(self._local_path, path))
        inner = os.path.normpath("/" + self._name(path)) + ("/" if str(path).endswith("/") else "")
        return os.path.join(self._notes.folder, quote(self._protocol)) + inner

    def _note(self, path: Any) -> None:
        names = path if isinstance(path, dict | list | tuple) else [path]
        for name in names:
            self._notes.add(f"{self._protocol}://{self._name(name)}")

    def _given(self, name: str, args: Any, kwargs: Any) -> tuple[dict[str, Any], list[str]]:
        """Return the arguments that all file systems take, and the names of those that are remote paths."""
        signature = inspect.signature(getattr(self._base, name))
        known = {key: value for key, value in kwargs.items() if key in signature.parameters}
        given = dict(signature.bind_partial(None, *args, **known).arguments)
        del given["self"]
        return given, [key for key in _REMOTE_ARGUMENTS if key in given]

    def _locally(self, name: str, given: dict[str, Any], paths: list[str]) -> Any:
        values = {key: self._local_path(value) if key in paths else value for key, value in given.items()}
        first = [values.pop(key) for key in ("lpath", *paths) if key in values and name.startswith("put")]
        first = first or [values.pop(key) for key in (*paths, "lpath") if key in values]
        return getattr(self._local, name)(*first, **values)

    def write(self, name: str, _: Callback, /, *args: Any, **kwargs: Any) -> None:
        given, paths = self._given(name, args, kwargs)
        if name not in _ON_FOLDERS:
            self._note(given[paths[-1]])
        try:
            self._locally(name, given, paths)
        except OSError:  # what is removed or copied may be in the real store only
            if name.startswith("put"):  # a missing file to upload is the script's error
                raise

    def read(self, name: str, original: Callback, /, *args: Any, **kwargs: Any) -> Any:
        given, paths = self._given(name, args, kwargs)
        local = self._local_path(given[paths[0]]) if paths else None
        is_there = os.path.exists if name == "exists" else os.path.isfile
        if isinstance(local, str) and is_there(local):
            return self._locally(name, given, paths)
        return original(*args, **kwargs)

    def open(self, original: Callback, /, path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        local = self._local_path(path)
        if mode.strip("rbt"):
            self._note(path)
        elif not os.path.isfile(local):
            return original(path, mode, *args, **kwargs)
        text = {key: kwargs[key] for key in ("compression", "encoding", "errors", "newline") if key in kwargs}
        return self._local.open(local, mode, **text)


def _as_coroutine(function: Callback) -> Callback:
    async def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return call


def _hold_back(remote: Any, shadow: _Shadow) -> None:
    remote.is_held_back = True
    replace(remote, "open", shadow.open)
    for name in _READS:
        replace(remote, name, functools.partial(shadow.read, name))
    for name in (*_WRITES, *_ON_FOLDERS):
        replace(remote, name, functools.partial(shadow.write, name))
        if remote.async_impl:
            setattr(remote, f"_{name}", _as_coroutine(getattr(remote, name)))


def patch_fsspec(notes: Notes, module: Any) -> None:
    """Patch the metaclass in `module`, fsspec.spec, so that each remote file system gets a `_Shadow` as it is made."""
    base = module.AbstractFileSystem

    def make(original: Callback, /, *args: Any, **kwargs: Any) -> Any:
        remote = original(*args, **kwargs)
        protocols = [remote.protocol] if isinstance(remote.protocol, str) else remote.protocol
        is_a_wrapper = "fs" in vars(remote) and isinstance(remote.fs, base)
        if _NOT_REMOTE.isdisjoint(protocols) and not is_a_wrapper and "is_held_back" not in vars(remote):
            _hold_back(remote, _Shadow(protocols[0], notes, base))
        return remote

    replace(type(base), "__call__", make)
