"""Installs hooks, each when the script imports its module."""

import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import monotonic
from types import BuiltinFunctionType, ModuleType
from typing import Any, cast

from .importhook import ImportHook
from .shield import Callback, Shield, drop_own_frames, transparent


@dataclass
class Hook:
    """One row of the table of hooks: a function of another library's, and our callbacks around each call of it."""

    target: str  # "module:attribute"; or a module alone, which `after` is given once it is imported
    feature: str
    why: str  # the hook's line in docs/probe.md
    before: Callback | None = None  # before(*arguments)
    after: Callback | None = None  # after(*arguments), even if the call raises
    returned: Callback | None = None  # returned(result, *arguments)
    failed: Callback | None = None  # failed(exception, *arguments)
    around: Callback | None = None  # around(original, *arguments), which must call the original itself
    wrap: "Callable[[Callback, Hook, Shield], Any] | None" = None  # makes the wrapper, in place of `wrapper_for`
    is_timed: bool = False  # the call becomes returned(result, time at which the call began, *arguments)
    may_be_traced: bool = False  # torch.compile may trace the target, and must then see only the original
    is_optional: bool = False  # not every version has the target


class _Builtin(functools.partial[Any]):
    """Wraps a builtin function. Like one, it takes no `self` when it is kept in a class, and it can be pickled."""

    def __get__(self, *_: object) -> "_Builtin":
        return self

    def __reduce__(self) -> Any:
        return self.__name__  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return repr(self.func.__wrapped__)  # type: ignore[attr-defined]


def wrapper_for(original: Callback, hook: Hook, shield: Shield) -> Callback:
    """Return a function that calls the original, with the hook's callbacks around it.

    `before` and `returned` run in every step, so their faults are caught in line, which saves a call of `safely`.
    """
    may_be_traced, torch = hook.may_be_traced, cast(Any, sys.modules.get("torch"))

    @transparent
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if may_be_traced and torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        try:
            if hook.before:
                compiler = shield.set_compiler(None)
                try:
                    hook.before(*args, **kwargs)
                except Exception as fault:
                    shield.contain(fault, hook.before)
                finally:
                    shield.set_compiler(compiler)
            timing = (monotonic(),) if hook.is_timed else ()
            result = hook.around(original, *args, **kwargs) if hook.around else original(*args, **kwargs)
            if hook.returned:
                compiler = shield.set_compiler(None)
                try:
                    hook.returned(result, *timing, *args, **kwargs)
                except Exception as fault:
                    shield.contain(fault, hook.returned)
                finally:
                    shield.set_compiler(compiler)
            return result
        except BaseException as error:
            drop_own_frames(error)
            if hook.failed:
                shield.safely(hook.failed, error, *args, **kwargs)
            raise
        finally:
            if hook.after:
                shield.safely(hook.after, *args, **kwargs)
            del args, kwargs  # an exception keeps this frame, and must not keep the script's tensors alive

    return wrapper


def in_place_of_empty_method(original: Callback, hook: Hook, shield: Shield) -> Callback:
    """Replace the empty method that each optimizer calls after its step, and never call it.

    torch's profiler takes every frame with that method's code for a step, and reads the frame's `self`.
    """
    torch = sys.modules["torch"]

    @transparent
    @functools.wraps(original)
    def method(self: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or not hook.before:
            return
        compiler = shield.set_compiler(None)
        try:
            hook.before(self)
        except Exception as fault:
            shield.contain(fault, hook.before)
        finally:
            shield.set_compiler(compiler)

    return method


def for_the_root_module(original: Callback, hook: Hook, shield: Shield) -> Callback:
    """Wrap `state_dict` so that `before` runs only once. Its calls for the submodules are told by their destination."""
    torch = sys.modules["torch"]

    @transparent
    @functools.wraps(original)
    def state_dict(*args: Any, **kwargs: Any) -> Any:
        if "destination" not in kwargs and not torch.compiler.is_dynamo_compiling() and hook.before:
            shield.safely(hook.before)
        return original(*args, **kwargs)

    return state_dict


class OnLookup:
    """Calls `before` when the method is looked up, and so leaves no frame that `logging` would take for its caller."""

    def __init__(self, original: Any, hook: Hook, shield: Shield) -> None:
        self._original, self._hook, self._shield = original, hook, shield

    @transparent
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._hook.before:
            self._shield.safely(self._hook.before)
        return self._original.__get__(instance, owner)


class Patcher:
    """Puts hooks in place of their targets, on whichever thread imports the target's module. It outlives a fork."""

    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self._installed: dict[tuple[str, str, str], Hook] = {}
        self.imports = ImportHook()

    def install(self, hooks: Iterable[Hook]) -> None:
        """A hook that is in place already, as after a fork, only gets the new callbacks."""
        for hook in hooks:
            known = self._installed.setdefault((hook.target, hook.feature, hook.why), hook)
            if known is hook:
                patch = functools.partial(self._shield.safely, self._patch, hook)
                self.imports.after(hook.target.partition(":")[0], patch)
            else:
                vars(known).update(vars(hook))

    def _patch(self, hook: Hook, module: ModuleType) -> None:
        attribute = hook.target.partition(":")[2]
        if not attribute and hook.after:
            self._shield.safely(hook.after, module)
            return
        *path, name = attribute.split(".")
        try:
            owner = functools.reduce(getattr, path, module)
            original = getattr(owner, name)
        except AttributeError as error:
            if not hook.is_optional:
                self._shield.report_fault(f"{hook.target}: {error!r}")
            return
        patched = (hook.wrap or wrapper_for)(original, hook, self._shield)
        if isinstance(original, BuiltinFunctionType) and owner is module:
            patched = functools.update_wrapper(_Builtin(patched), original)
            patched.__module__ = module.__name__
        setattr(owner, name, patched)
