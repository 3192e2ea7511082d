"""What a rank gets in a run of `--smoke` or `--check`. No other run imports this."""

import os
from importlib import import_module

from ..probe.max_steps import MaxSteps
from ..probe.patching import Hook
from ..probe.probe import Probe
from ..probe.torch_api import private, targets
from ..protocol import rehearsal
from ..protocol.settings import Settings
from . import lightning_devices
from .in_rank import Rehearsal
from .spared_files import SparedFiles


class Rehearsing:
    def __init__(self, settings: Settings) -> None:
        self._plan = rehearsal.read(settings.rehearsal, "plan", rehearsal.Plan) or rehearsal.Plan()
        self._files = SparedFiles(self._plan.undo_folder, [os.path.dirname(settings.rehearsal)])

    def start(self, settings: Settings) -> None:
        self._files.own_folders.append(os.path.dirname(settings.socket))
        self._files.listen()

    def hooks(self, probe: Probe, max_steps: MaxSteps) -> list[Hook]:
        own = Rehearsal(probe, max_steps, self._files, self._plan)
        hooks = for_rehearsals(own)
        if self._plan.ranks:
            hooks += lightning_devices.hooks(self._plan.ranks, self._plan.real_ranks)
        if self._plan.check:  # by a relative name, since a rank loads this package as `_ddplaunch`
            hooks += import_module(f".{self._plan.check}.in_rank", __package__).hooks(own)
        if probe.connection.settings.role == "template":
            sooner = "Imports what DDP and the optimizers will. With the compiler off, that fixes no setting too early"
            hooks.append(Hook("torch", "--smoke", sooner, after=private.import_compiler))
        return hooks


# fmt: off
def for_rehearsals(own: Rehearsal) -> list[Hook]:
    feature, spare = "--smoke", "The file that it replaces is kept, to be put back"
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
        *(Hook(saver, feature, spare, around=own.files.saving) for saver in savers),
    ]
# fmt: on
