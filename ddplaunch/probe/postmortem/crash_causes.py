"""Proves the cause of an exception that comes of being distributed, from the state of the rank that it is ending."""

import inspect
import linecache
import os
import re
import signal
import sys
import time
import traceback
from types import FrameType
from typing import Any

from ...origins import is_user_file
from ...protocol import crash_causes as causes
from ...protocol.observations import Fact
from ...reaper import linux, memory
from .. import stacks
from ..probe import Probe
from ..torch_api import private
from .gpu_memory import GpuMemory
from .loads import Loads
from .variables import chain_of

_PREFIXES = ("module.", "_orig_mod.")
_WRONG_GPU = re.compile("Duplicate GPU|using the same GPU| but found tensor on |to be on the same device")
_WRITER_WAIT, _RANK_0_WAIT, _JUST_NOW = 0.5, 3.0, 5.0  # seconds


def _frames(error: BaseException, file: str, function: str) -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [frame for frame in frames if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file)]


def _wrong_side_of_wrapper(error: BaseException) -> Fact | None:
    frames = _frames(error, "nn/modules/module.py", "__getattr__")
    if type(error) is not AttributeError or not frames:
        return None
    module, name = frames[-1].f_locals["self"], frames[-1].f_locals["name"]
    if not isinstance(module, sys.modules["torch"].nn.parallel.DistributedDataParallel):
        return causes.NotWrapped(name) if name in ("module", "no_sync") else None
    inner = module.module
    parts = (dict(inner.named_children()), private.own_parameters(inner), private.own_buffers(inner))
    is_inside = any(name in part for part in parts) or inspect.getattr_static(inner, name, inner) is not inner
    return causes.AttributeOfModule(name) if is_inside else None


def _keys_differ(error: BaseException) -> Fact | None:
    if not (frames := _frames(error, "nn/modules/module.py", "load_state_dict")):
        return None
    missing, unexpected = (frames[-1].f_locals.get(name, []) for name in ("missing_keys", "unexpected_keys"))
    for longer, shorter in ((unexpected, missing), (missing, unexpected)):
        if longer and (lead := re.match(f"({'|'.join(map(re.escape, _PREFIXES))})+", longer[0])):
            for prefix in (*_PREFIXES, lead[0]):
                if len({key.replace(prefix, "", 1) for key in longer} & set(shorter)) > len(shorter) / 2:
                    return causes.KeysDifferByPrefix(prefix, longer is unexpected)
    return None


def _two_gpus(error: BaseException) -> Fact | None:
    gpus = sorted(set(map(int, re.findall(r"cuda:(\d+)", str(error)))))
    return causes.TwoGpus(gpus) if len(gpus) == 2 and "to be on the same device" in str(error) else None


def _local_rank_not_passed(error: BaseException) -> Fact | None:
    """Look for a parsed `local_rank` that is not this rank's. On rank 0 its default fits, so the source tells."""
    if not _WRONG_GPU.search(str(error)) or any(re.match("--local[_-]rank", word) for word in sys.argv):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if is_user_file(frame.f_code.co_filename)]
    values = (value for frame in frames for value in (*stacks.variables_of(frame).values(), *frame.f_globals.values()))
    parsed = [vars(value) for value in values if type(value).__name__ == "Namespace"]
    if not any(arguments.get("local_rank", 1) in (0, -1, None) for arguments in parsed):
        return None
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    files |= {frame.f_code.co_filename for frame in frames}  # Python has deleted the script's own `__file__` by now
    sources = ["".join(linecache.getlines(file)) for file in files if isinstance(file, str) and is_user_file(file)]
    flags = [found[1] for source in sources if (found := re.search("""["']--(local[_-]rank)["']""", source))]
    reads_variable = any(re.search("""["']LOCAL_RANK["']""", source) for source in sources)
    is_unset = os.environ.get("LOCAL_RANK", "0") != "0" or not reads_variable
    return causes.LocalRankNotPassed(flags[0]) if flags and is_unset else None


def _changed_at(path: str) -> float:
    return os.stat(path).st_mtime if os.path.exists(path) else 0.0


class CrashCauses:
    """Explains an exception. Call `of` only in a rank that is ending, since it may wait seconds for a file."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self.gpu_memory = probe, GpuMemory(probe)
        self.loads = Loads(probe)
        self._oom_kills: int | None = None

    @property
    def _attempt_began(self) -> float:
        """The time of the launcher's socket, which is made anew for each attempt, before any rank starts."""
        return _changed_at(self._probe.connection.settings.socket)

    def workers_begin(self, *_: Any, **__: Any) -> None:
        if self._oom_kills is None:
            self._oom_kills = linux.oom_kills()

    def meeting(self, url: str, /, *_: Any, **__: Any) -> None:
        """Report a stale rendezvous file now. Later its time says nothing, since every rank appends to it."""
        path = url.removeprefix("file://").partition("?")[0]
        if url.startswith("file://") and 0 < _changed_at(path) < self._attempt_began and os.path.getsize(path):
            self._probe.connection.send(causes.StaleRendezvous(path))

    def of(self, error: BaseException) -> list[Fact]:
        if "torch" not in sys.modules:
            return []
        finders = (
            *(_wrong_side_of_wrapper, _keys_differ, _two_gpus, self._length_of_nothing, self._race_for_a_file),
            *(self._worker_killed, self.gpu_memory.explain, _local_rank_not_passed),
        )
        for link in chain_of(error):
            if found := [fact for finder in finders if (fact := self._probe.shield.safely(finder, link))]:
                return found
        return []

    def _length_of_nothing(self, error: BaseException) -> Fact | None:
        """Find an empty loader whose length the script has divided by, as for its schedule, before it drew a batch."""
        return self._probe.loaders.any_empty() if isinstance(error, ZeroDivisionError) else None

    def _race_for_a_file(self, error: BaseException) -> Fact | None:
        if self._probe.groups.world < 2:
            return None
        loads = [frame.f_locals.get("f") for frame in _frames(error, "torch/serialization.py", "load")]
        named = error.filename if isinstance(error, FileNotFoundError | FileExistsError) else next(iter(loads), None)
        if not isinstance(named, str | os.PathLike):
            return None
        path, now = os.fsdecode(named), time.time()
        if isinstance(error, FileExistsError):
            is_new = os.path.isdir(path) and _changed_at(path) > max(self._attempt_began, now - _JUST_NOW)
            return causes.MadeMeanwhile(path) if is_new else None
        before = 0.0 if isinstance(error, FileNotFoundError) else _changed_at(path)
        may_await_rank_0 = self._probe.connection.rank and not before and (loads or not self._probe.step.backwards)
        while _changed_at(path) == before and time.time() < now + (_RANK_0_WAIT if may_await_rank_0 else _WRITER_WAIT):
            time.sleep(0.02)
        return causes.WrittenMeanwhile(path) if _changed_at(path) > before else None

    def _worker_killed(self, error: BaseException) -> Fact | None:
        if not re.match(rf"DataLoader worker .* killed by signal: {signal.strsignal(signal.SIGKILL)}", str(error)):
            return None
        kills, (free, limit, _) = linux.oom_kills(), memory.headroom()
        risen = None if kills is None or self._oom_kills is None else kills - self._oom_kills
        return causes.WorkerKilled(risen, free, limit, *memory.shared_memory())
