"""The scout: runs the beginning of the real script, for as long as that is the same in every rank.

The script's own code is watched call by call, and the scout gives up just before the first that could differ between
ranks or have an effect outside the process. A library is imported at full speed, and then the process is checked and
backed up. When the scout has gone, its last backup is the template, and each rank is a fork that goes on from there.

So nothing is guessed: libraries are imported in the script's order, under the variables and paths that it has set.
"""

import builtins
import gc
import importlib.util
import os
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from .. import debug_log
from ..origins import is_installed, is_user_file
from ..protocol.template import Orders
from ..reaper import linux
from . import effects, safety
from .backups import Backups
from .compiler import DYNAMO, CompilerAhead
from .randomness import Randomness
from .survey import Survey, survey

_OWN_CODE_SECONDS = 0.15  # of CPU between two libraries: the most that the scout can waste
_MODULES_WORTH_A_BACKUP = 10
_IMPORT = compile("__import__(name)", "", "eval")
_IMPORT_MACHINERY = ("<frozen importlib", "<frozen zipimport", "<frozen runpy", "<frozen site")

Serve = Callable[[str, list[str], Survey], None]


class _Unwind(BaseException):
    """Ends an import through its `finally` blocks, which may have a lock to release."""


class Scout:
    """Watches the script's main thread through a profile function, and backs the process up after libraries."""

    def __init__(self, orders: Orders, randomness: Randomness, serve: Serve) -> None:
        """`serve` is called in the last backup, with why it is the last and its libraries. It returns in each rank."""
        self._orders, self._randomness, self._serve = orders, randomness, serve
        self._backups = Backups()
        self._files = linux.open_files()
        self._libraries: list[str] = []
        self._importing = self._read_in_import = ""
        self._modules_at_backup = 0
        self._has_begun = self._may_use_remembered_rank = False
        self._unwatched: FrameType | None = None  # calls are not watched until this frame returns
        self._seconds_left = _OWN_CODE_SECONDS

    def begin(self) -> None:
        """Start the watch and return, so that the interpreter runs the script as it always does."""
        gc.disable()  # imports make almost no garbage, and collecting takes a fifth of their time
        self._stop_watching_variables = safety.watch_variables(self._on_variable)
        if self._orders.arguments_differ:
            sys.argv = _TrappedList(sys.argv, lambda: self._give_up("reads the arguments, which differ between ranks"))
        if not self._back_up():
            self._watch()

    def _watch(self) -> None:
        self._backups.reason = "the script's own code runs for long before its next import"
        signal.setitimer(signal.ITIMER_PROF, self._seconds_left)  # the timer's signal ends this process
        sys.setprofile(self._on_event)

    def _back_up(self) -> bool:
        """Make a backup. Return False in the scout, and True in a rank, which must not be watched."""
        self._modules_at_backup, self._seconds_left = len(sys.modules), _OWN_CODE_SECONDS
        if not self._backups.make():
            return False
        reason, found = self._backups.reason, survey(self._orders.target, is_module=self._orders.is_module)
        if found.needs_compiler and "torch.optim" in sys.modules and DYNAMO not in sys.modules:
            self._try_compiler(found)
        self._stop_watching_variables()
        if isinstance(sys.argv, _TrappedList):
            sys.argv = list.copy(sys.argv)
        self._serve(reason, self._libraries, found)
        return True

    def _try_compiler(self, found: Survey) -> None:
        """Import torch's compiler. If that is unsafe, one more backup takes over, and each rank imports it itself."""
        if self._backups.make():
            return
        self._importing = DYNAMO
        try:
            is_ready = CompilerAhead().prepare(lambda name: self._import(name, sys._getframe()), found.variables)
        except Exception:
            debug_log.swallowed("importing the compiler ahead")
            is_ready = False
        if not is_ready or safety.objection(self._backups, self._files):
            self._backups.give_up("")
        self._backups.discard()

    def _give_up(self, why: str) -> NoReturn:
        sys.setprofile(None)
        frame: FrameType | None = sys._getframe()
        while frame and not is_user_file(frame.f_code.co_filename):
            frame = frame.f_back
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "the script"
        self._backups.give_up(f"{self._importing or place} {why}")

    def _on_variable(self, name: str) -> None:
        if name in self._orders.rank_variables and not self._importing:
            self._give_up(f"reads {name}")
        elif name in self._orders.rank_variables:
            self._read_in_import = name
            raise _Unwind

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        try:
            if frame.f_code is Scout._give_up.__code__:  # called from outside the watch, for a reason of its own
                return
            if self._unwatched:
                if event == "return" and frame is self._unwatched:
                    self._unwatched = None
            elif event == "call":
                self._on_call(frame)
            elif event == "c_call" and self._has_begun and not frame.f_code.co_filename.startswith(_IMPORT_MACHINERY):
                if not effects.is_pure(function, frame):
                    self._give_up(f"calls {function.__name__}, which each rank must do itself")
            elif event == "return" and self._has_begun and frame.f_back is None:
                self._backups.give_up("")
        except BaseException:  # Python would take the watch off, and let the script run on
            debug_log.swallowed("scouting")
            os._exit(1)

    def _on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_filename.startswith(_IMPORT_MACHINERY):
            if code.co_name == "_find_spec":  # finders look at files
                self._unwatched = frame
            elif code.co_name == "_find_and_load" and frame.f_locals["name"] not in sys.modules:
                self._on_import(frame.f_locals["name"], frame)
            return
        if (frame.f_globals.get("__name__"), code.co_name) == ("importlib.metadata", "version"):
            self._unwatched = frame  # like a finder, it only reads what is installed
            return
        self._has_begun |= code.co_name == "<module>"
        if code is type(os.environ).__iter__.__code__:
            self._give_up("goes through all the variables")
        if code.co_name == "authkey":  # each rank draws this key afresh
            self._give_up("uses multiprocessing's key")
        if "rank_zero_only" in code.co_names:
            self._may_use_remembered_rank |= "rank" in code.co_names or "rank" in code.co_consts

    def _on_import(self, name: str, frame: FrameType) -> None:
        if _has_import_hook():  # finders run unwatched
            self._give_up("comes after an import hook of the script's own")
        package = name.partition(".")[0]
        origin = _origin_of(package)
        if is_user_file(origin):
            return
        if self._randomness.is_numpy_used():  # NumPy's functions are not seen as calls
            self._give_up("comes after a use of NumPy's random numbers")
        if self._may_use_remembered_rank and sys.modules.keys() & safety.REMEMBER_THE_RANK.keys():
            self._give_up("may come after a use of rank_zero_only.rank")
        sys.setprofile(None)
        self._seconds_left = max(signal.setitimer(signal.ITIMER_PROF, 0)[0], 1e-6)
        self._importing, self._backups.reason = name, f"{name} crashed while it was imported"
        self._import(name, frame)
        is_new = is_installed(origin) and package != "ddplaunch" and package not in self._libraries
        has_grown = self._libraries and len(sys.modules) >= self._modules_at_backup + _MODULES_WORTH_A_BACKUP
        if is_new or (has_grown and is_installed(origin)):
            if objection := safety.objection(self._backups, self._files):
                self._give_up(objection)
            if is_new:
                self._libraries.append(package)
            if self._back_up():
                return
        self._importing = ""
        self._watch()

    def _import(self, name: str, frame: FrameType) -> None:
        """Import the module ahead of the import statement that is about to run, which will find it done."""
        while frame.f_back and frame.f_code.co_filename.startswith(_IMPORT_MACHINERY):
            frame = frame.f_back
        # The import seems to come from the importer's line, which is where a library's warnings point.
        code = _IMPORT.replace(co_filename=frame.f_code.co_filename, co_firstlineno=frame.f_lineno or 1)
        earlier, own_folder = set(sys.modules), os.path.abspath(sys.path[0]) + os.sep
        try:
            eval(code, {"__name__": frame.f_globals.get("__name__"), "name": name})
        except BaseException as error:
            is_absent = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            if not (is_absent or self._read_in_import):
                debug_log.swallowed(f"importing {name} ahead")
                self._give_up(f"failed to import ({type(error).__name__})")
        if self._read_in_import:
            self._give_up(f"reads {self._read_in_import} while it is imported")
        new_modules = {new: sys.modules[new] for new in sys.modules.keys() - earlier - {"__mp_main__"}}  # an alias
        if objection := self._randomness.objection(new_modules.values()):
            self._give_up(objection)
        for new in new_modules:
            if "." not in new and (path := _origin_of(new)).startswith(own_folder) and is_user_file(path):
                self._give_up(f"imports {new}, and the script has a module of that name")
        if sys.getprofile() or sys.gettrace():
            self._give_up("starts a tracer")


def _origin_of(package: str) -> str:
    """Return the package's file or folder. One that has none, or is missing, passes for Python's own."""
    if package in sys.modules:
        spec = getattr(sys.modules[package], "__spec__", None)
    else:
        spec = importlib.util.find_spec(package)
    if spec is None:
        return "<none>"
    return str(spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or []), "<none>"))


def _has_import_hook() -> bool:
    hooks: list[Any] = [builtins.__import__, *(getattr(finder, "find_spec", None) for finder in sys.meta_path)]
    return any(is_user_file(hook.__code__.co_filename) for hook in hooks if hasattr(hook, "__code__"))


class _TrappedList(list[str]):
    """Stands in for `sys.argv`, and calls `on_read` when the script reads it."""

    def __init__(self, items: list[str], on_read: Callable[[], NoReturn]) -> None:
        super().__init__(items)
        self._on_read = on_read

    def _read(self, *_: object) -> NoReturn:
        self._on_read()

    __getitem__ = __iter__ = __contains__ = __repr__ = __add__ = __eq__ = index = pop = copy = _read
