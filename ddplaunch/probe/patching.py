"""Installs hooks, each when the script imports its module."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import BuiltinFunctionType, ModuleType
from typing import Any

from .connection import Connection, per_step
from .importhook import ImportHook
from .stacks import drop_catching_frame

Callback = Callable[..., object]


@dataclass(frozen=True)
class Hook:
    module: str
    attribute: str  # empty if only the import is waited for, and `after` is given the module
    feature: str
    why: str
    before: Callback | None = None  # both are given the call's arguments; `after` even if it raises
    after: Callback | None = None
    returned: Callback | None = None  # these two are given the result or the exception first
    failed: Callback | None = None
    replace: Callable[[Callback], Callback] | None = None  # instead of those: from the original to what takes its place
    is_optional: bool = False  # not every torch has it

    @property
    def target(self) -> str:
        return f"{self.module}.{self.attribute}".rstrip(".")


class _Builtin(functools.partial[Any]):
    """Like the builtin that it stands for, it takes no `self` when it is kept in a class, and it can be pickled."""

    def __get__(self, *_: object) -> "_Builtin":
        return self

    def __reduce__(self) -> Any:
        return self.__name__  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return repr(self.func.__wrapped__)  # type: ignore[attr-defined]


def _wrap(original: Callback, hook: Hook, safely: Callback) -> Callback:
    before, after, returned, failed = hook.before, hook.after, hook.returned, hook.failed

    @per_step
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            if before:
                safely(before, *args, **kwargs)
            result = original(*args, **kwargs)
            if returned:
                safely(returned, result, *args, **kwargs)
            return result
        except BaseException as error:
            drop_catching_frame(error)
            if failed:
                safely(failed, error, *args, **kwargs)
            raise
        finally:
            if after:
                safely(after, *args, **kwargs)
            del args, kwargs  # an exception keeps this frame, and must not keep them through it

    return wrapper


class Patcher:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.imports = ImportHook()

    def install(self, hooks: Iterable[Hook]) -> None:
        for hook in hooks:
            self.imports.after(hook.module, functools.partial(self._patch_or_degrade, hook))

    def wrap(self, original: Callback, before: Callback) -> Callback:
        """For a hook on one object, which its own row in the table puts in."""
        return _wrap(original, Hook("", "", "", "", before), self._connection.safely)

    def _patch_or_degrade(self, hook: Hook, module: ModuleType) -> None:
        try:
            self._patch(hook, module)
        except Exception as error:
            self._connection.degraded(f"{hook.target}: {error!r}")

    def _patch(self, hook: Hook, module: ModuleType) -> None:
        if not hook.attribute and hook.after:
            self._connection.safely(hook.after, module)
            return
        *path, name = hook.attribute.split(".")
        owner = functools.reduce(getattr, path, module)
        if hook.is_optional and not hasattr(owner, name):
            return
        original = getattr(owner, name)
        patched = hook.replace(original) if hook.replace else _wrap(original, hook, self._connection.safely)
        if isinstance(original, BuiltinFunctionType) and owner is module:
            patched = functools.update_wrapper(_Builtin(patched), original)
            patched.__module__ = module.__name__
        setattr(owner, name, patched)
