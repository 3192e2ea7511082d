"""Runs callbacks just after the script imports a module, so that we never import it first."""

import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from .shield import drop_own_frames, transparent


class ImportHook:
    """A finder in `sys.meta_path` that runs callbacks after an import. Any thread that imports enters it."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[ModuleType], object]]] = {}
        self._kept_code: list[object] = []
        self._searches: set[tuple[int, str]] = set()
        self.probe_thread = 0

    def after(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            self._waiting.setdefault(name, []).append(callback)
            if self not in sys.meta_path:
                sys.meta_path.insert(0, self)

    @transparent
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Asked for its frames, the flight recorder would import all of torch's compiler into the script's process.
        if name.startswith("torch.") and threading.get_ident() == self.probe_thread:
            raise AttributeError(name)  # so that to `hasattr(torch, ...)` the lazy module is simply absent
        is_profiled = sys.getprofile() is not None
        if name not in self._waiting and not is_profiled:
            return None
        spec = self._ask_other_finders(name, path, target)
        if spec and is_profiled and type(spec.loader) is SourceFileLoader:
            self._keep_code_of(spec.loader)
        if spec and name in self._waiting:
            spec.loader = spec.loader and _Loader(spec.loader, self._loaded)  # type: ignore[assignment]
        return spec

    def _ask_other_finders(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        """Ask the later finders, without recursing: one may be this hook in a wrapper, or may ask all the others."""
        search = threading.get_ident(), name
        if search in self._searches:
            return None
        self._searches.add(search)
        try:
            finders = sys.meta_path[sys.meta_path.index(self) + 1 :] if self in sys.meta_path else sys.meta_path
            specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
            return next(filter(None, specs), None)
        finally:
            self._searches.discard(search)

    def _keep_code_of(self, loader: Any) -> None:
        """Keep a module's code alive after its import, since torch's profiler keeps bare pointers to the names in it.
        Otherwise the profiler may fail, depending on what reuses that memory, which our presence changes."""

        def get_code(name: str) -> Any:
            del loader.get_code
            self._kept_code.append(loader.get_code(name))
            return self._kept_code[-1]

        loader.get_code = get_code

    def _loaded(self, module: ModuleType) -> None:
        for callback in self._waiting.pop(module.__name__, []):
            callback(module)


class _Loader:
    """Stands in for the real loader until the module runs."""

    def __init__(self, loader: Any, loaded: Callable[[ModuleType], None]) -> None:
        self._loader, self._loaded = loader, loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    @transparent
    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            drop_own_frames(error)
            raise
        self._loaded(module)
