"""What a rank gets in a run of `--smoke` or `--check`. No other run imports this."""

import faulthandler
import os
from importlib import import_module

from ..probe.caught import CaughtWatch
from ..probe.max_steps import MaxSteps
from ..probe.patching import Hook
from ..probe.probe import Probe
from ..probe.torch_api import targets
from ..protocol import rehearsal
from ..protocol.rehearsal import LINE_FILE, LINE_SIGNAL
from ..protocol.settings import Settings
from . import lightning_devices
from .held_back import hooks as held_back
from .in_rank import RehearsedRank


class Rehearsing:
    """A rank's setup for a rehearsal: it reads the run's plan, holds back uploads, and gives the probe its hooks."""

    def __init__(self, settings: Settings) -> None:
        self._plan = rehearsal.read(settings.rehearsal, "plan", rehearsal.Plan) or rehearsal.Plan()
        self._folder = settings.rehearsal
        if self._plan.tmp:
            held_back.install(self._folder, self._plan.tmp, passes_on=True)

    def start(self) -> None:
        """Dump the stack at LINE_SIGNAL. faulthandler needs no GIL, which a refused saver's native code may hold."""
        dump = os.open(os.path.join(self._folder, LINE_FILE), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(LINE_SIGNAL, dump, all_threads=False)

    def hooks(self, probe: Probe, max_steps: MaxSteps, caught: CaughtWatch) -> list[Hook]:
        own = RehearsedRank(probe, max_steps, caught, self._plan)
        hooks = for_rehearsals(own)
        if self._plan.ranks:
            hooks += lightning_devices.hooks(self._plan.ranks, self._plan.real_ranks)
        if self._plan.check:  # by a relative name, since a rank loads this package as `_ddplaunch`
            hooks += import_module(f".{self._plan.check}.in_rank", __package__).hooks(own)
        return hooks


# fmt: off
def for_rehearsals(own: RehearsedRank) -> list[Hook]:
    feature, sees = "--smoke", "Sees a save"
    savers = ("torch.serialization:save", "safetensors.torch:save_file", "safetensors.numpy:save_file",
              targets.SCRIPT_MODULE_SAVE, targets.TRACED_MODULE_SAVE)
    return [
        Hook(targets.NEXT_BATCH, feature, "Ends an epoch early", around=own.next_batch),
        Hook("torch.utils.data.dataloader:DataLoader.__init__", feature,
             "The same for a subclass with one endless iterator", returned=own.loader_made),
        *(Hook(target, feature, "The same for Lightning, which must be told", before=own.lightning_epoch_begins,
               is_optional=True) for target in targets.LIGHTNING_EPOCHS),
        Hook("torch.utils.data.distributed:DistributedSampler.set_epoch", feature, "Whether it is called",
             before=own.epoch_set),
        Hook(targets.MODULE_CALL, feature, "Sees an evaluation, or a step begin", before=own.module_called),
        Hook("torch.multiprocessing.spawn:start_processes", feature, "The script is started again as one process",
             before=own.spawning),
        *(Hook(saver, feature, sees, before=own.writes.saving) for saver in savers),
        *(Hook(opener, feature, sees, before=own.writes.opening) for opener in ("builtins:open", "io:open")),
        *(Hook(renamer, feature, "The same; copies what only the overlay keeps from being renamed",
               around=own.writes.renaming) for renamer in ("os:rename", "os:replace")),
        Hook(targets.C10D + "init_process_group", feature, "A rendezvous file is not kept for the next run",
             before=own.writes.joining),
        Hook("threading:_shutdown", feature, "Whether an uncaught exception is our doing", before=own.script_ended),
    ]
# fmt: on
