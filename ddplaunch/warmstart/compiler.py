"""Imports torch's compiler in the template, and hands it to a rank where the script would have imported it.

Every optimizer and DDP wrapper imports `torch._dynamo`, which takes as long as importing torch. That import fixes
settings from the variables and the working folder, which the script may yet change. So the compiler's modules are kept
out of `sys.modules` until the rank asks for them. Then each module of settings whose inputs have changed is run again.
"""

import contextlib
import importlib._bootstrap
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from . import safety

DYNAMO = "torch._dynamo"
# Each part is handed over with all its submodules, and with the parts before it here, which it imports.
_PARTS = ("torch._functorch.config", "torch._inductor", DYNAMO)
_CACHE_OWNER, _CACHE_VARIABLE = "torch._dynamo.package", "TORCHINDUCTOR_CACHE_DIR"
_FOLDER, _CORES = "the working folder", "the usable cores"


def _value_of(name: str) -> object:
    """Return the value of an input: an environment variable, the working folder or the usable cores."""
    if name == _CORES:
        return os.sched_getaffinity(0)
    if name != _FOLDER:
        return os.environ.get(name)
    with contextlib.suppress(FileNotFoundError):  # the working folder has been removed
        return os.getcwd()
    return None


def _part_of(module: str) -> str:
    return next((part for part in _PARTS if f"{module}.".startswith(f"{part}.")), "")


def _is_settings(name: str) -> bool:
    return name.endswith(".config") and bool(_part_of(name))


def _module_being_imported() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__")):
        if frame.f_globals.get("__name__") == "inspect":  # it resolves every module's path, which sets nothing
            return "inspect"
        frame = frame.f_back
    return str(frame.f_globals["__name__"]) if frame else ""


@contextlib.contextmanager
def _noting_inputs(readers: dict[str, set[str]]) -> Iterator[None]:
    """Fills `readers` with what each module reads while it is imported."""

    def note(name: str) -> None:
        readers[_module_being_imported()].add(name)

    def noted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            note(name)
            return function(*arguments)

        return call

    originals, stop_watching = (os.getcwd, os.sched_getaffinity), safety.watch_variables(note)
    os.getcwd, os.sched_getaffinity = noted(_FOLDER, os.getcwd), noted(_CORES, os.sched_getaffinity)
    try:
        yield
    finally:
        stop_watching()
        os.getcwd, os.sched_getaffinity = originals


def _run_again(module: Any) -> None:
    """Run a settings module again, in the same object and with the same table, since other modules hold both."""
    namespace = vars(module)
    settings, kept = namespace["_config"], {name: value for name, value in namespace.items() if name.startswith("__")}
    object.__setattr__(module, "__class__", ModuleType)
    namespace.clear()
    namespace.update(kept, __annotations__={})
    module.__spec__.loader.exec_module(module)
    settings.update(namespace["_config"])
    namespace["_config"] = settings


class CompilerAhead:
    """The compiler's hidden modules. The template calls `prepare`; in a rank, any thread that imports may enter."""

    def __init__(self) -> None:
        self._hidden: dict[str, dict[str, ModuleType]] = {part: {} for part in _PARTS}
        self._standard: dict[str, ModuleType] = {}  # standard modules like `statistics`, which the script may shadow
        self._inputs: dict[str, dict[str, object]] = {}  # module -> the inputs that it read, with their values then
        self._own_loggers: set[str] = set()
        self._patches: dict[str, tuple[object, object]] = {}  # torch's attribute -> (original, patched)
        self._find_spec_as_usual = importlib._bootstrap._find_spec  # type: ignore[attr-defined]

    def prepare(self, do_import: Callable[[str], None], script_words: Collection[str]) -> bool:
        """Import and hide the compiler. Return False if a rank might not get the settings of a cold start.

        After False, this process is of no more use.
        """
        torch, readers = sys.modules["torch"], defaultdict[str, set[str]](set)
        modules, attributes, environment = set(sys.modules), dict(vars(torch)), dict(os.environ)
        loggers = set(logging.root.manager.loggerDict)
        os.environ[_CACHE_VARIABLE] = os.sep  # so that no cache folder is made before the script has chosen one
        with _noting_inputs(readers):
            do_import(DYNAMO)
        self._inputs = {module: {name: _value_of(name) for name in names} for module, names in readers.items()}
        self._inputs.pop(_CACHE_OWNER, None)
        del os.environ[_CACHE_VARIABLE]
        os.environ.update({name: environment[name] for name in environment.keys() & {_CACHE_VARIABLE}})

        # A part that the script has begun to import cannot be hidden, so its settings could not be run again in time.
        is_split = any(_is_settings(module) and _part_of(module) in modules for module in self._inputs)
        fixed = {name for module in self._fixed_modules() for name in self._inputs[module]}
        is_triton_set = "triton" in sys.modules.keys() - modules and any(map(_is_read_by_triton, script_words))
        may_change = fixed & {*script_words, _FOLDER, _CORES, _CACHE_VARIABLE}
        if is_split or is_triton_set or may_change or os.environ != environment:
            return False
        self._own_loggers = logging.root.manager.loggerDict.keys() - loggers
        self._hide(sys.modules.keys() - modules, attributes)
        return True

    def _fixed_modules(self) -> list[str]:
        """List the modules that read an input and cannot be run again, such as SymPy's. Python's own cache nothing."""
        return [name for name in self._inputs if not _is_settings(name) and name not in sys.stdlib_module_names]

    def _hide(self, new_modules: set[str], earlier_attributes: dict[str, object]) -> None:
        namespace = vars(sys.modules["torch"])
        for part in _PARTS:
            if part in new_modules:
                self._hidden[part] = {name: sys.modules.pop(name) for name in new_modules if _part_of(name) == part}
                _hide_in_parent(part)
        for name in new_modules & sys.stdlib_module_names:
            if getattr(sys.modules[name], "__file__", "").endswith(f"/{name}.py"):
                self._standard[name] = sys.modules.pop(name)
        for name, original in earlier_attributes.items():
            if namespace[name] is not original:  # manual_seed, for one, would ask for the compiler too soon
                self._patches[name], namespace[name] = (original, namespace[name]), original
        # We patch importlib: a finder that the script put before ours could import these anew, which breaks torch.
        importlib._bootstrap._find_spec = self._find_spec  # type: ignore[attr-defined]

    def _find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = self._find_spec_as_usual(name, path, target)  # a finder may refuse, as ours does to the probe's thread
        is_standard = spec and name in self._standard and spec.origin == self._standard[name].__file__
        if is_standard or self._hidden.get(name):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python make its default module, which `exec_module` replaces."""

    def exec_module(self, placeholder: ModuleType) -> None:
        if placeholder.__name__ in self._standard:
            sys.modules[placeholder.__name__] = self._standard.pop(placeholder.__name__)
            return
        parts = _PARTS[: _PARTS.index(placeholder.__name__) + 1]
        for part in parts:
            sys.modules.update(self._hidden[part])
        for part in parts:
            self._bring_up_to_date(part)
        if DYNAMO in parts:
            self._finish()

    def _changed_inputs(self, module: str) -> list[str]:
        return [name for name, value in self._inputs.pop(module, {}).items() if _value_of(name) != value]

    def _bring_up_to_date(self, part: str) -> None:
        parent, _, name = part.rpartition(".")
        setattr(sys.modules[parent], name, sys.modules[part])
        for module in list(self._inputs):
            if _part_of(module) == part and _is_settings(module) and self._changed_inputs(module):
                _run_again(sys.modules[module])

    def _finish(self) -> None:
        for name, module in self._standard.copy().items():
            sys.modules.setdefault(name, module)
        importlib._bootstrap._find_spec = self._find_spec_as_usual  # type: ignore[attr-defined]
        namespace = vars(sys.modules["torch"])
        namespace.update({name: new for name, (old, new) in self._patches.items() if namespace[name] is old})
        for name in self._own_loggers:  # `logging.config` disables the loggers that exist, which these would not have
            logging.getLogger(name).disabled = False
        if hasattr(owner := sys.modules.get(_CACHE_OWNER), "DynamoCache"):
            _place_cache(owner)
        if late := [name for module in self._fixed_modules() for name in self._changed_inputs(module)]:
            sys.stderr.write(f"ddplaunch: warning: {late[0]} was set after the warm start read it; use --start cold\n")


def _hide_in_parent(part: str) -> None:
    """Take the part out of its parent, or `from parent import part` would lose its changes when it is run again."""
    parent, _, child = part.rpartition(".")
    namespace = vars(sys.modules[parent])
    namespace.pop(child, None)

    def import_child(name: str) -> ModuleType:
        if name != child:
            raise AttributeError(f"module {parent!r} has no attribute {name!r}")
        return importlib.import_module(part)

    namespace.setdefault("__getattr__", import_child)  # torch's own does the same


def _place_cache(package: Any) -> None:
    """Repeat the last line of `torch._dynamo.package`, which sets the cache's variable and makes its folder."""
    package.DynamoCache.__init__(os.path.join(package.cache_dir(), "dynamo"))


def _is_read_by_triton(word: str) -> bool:
    """Whether Triton may read this variable at import, unseen in C++. Its cache's folder is looked up at each use."""
    return word.startswith("TRITON_") and word != "TRITON_CACHE_DIR"
