"""The table of the probe's own hooks. A check's `watch` may add more. docs/probe.md is compared with all of them."""

from .caught import CaughtWatch
from .children import Children
from .debugger import Debugger
from .patching import Hook, OnLookup, in_place_of_empty_method
from .postmortem.bad_data import LoaderFailures
from .postmortem.crash_causes import CrashCauses
from .postmortem.endings import Endings
from .probe import Probe
from .store_client import StoreClient
from .torch_api import targets
from .torch_api.targets import C10D, DDP

_GRAPH = "torch.cuda.graphs:CUDAGraph."
_SCALER = "torch.amp.grad_scaler:GradScaler."
_OPTIMIZER_MADE = "torch.optim.optimizer:Optimizer.__init__"
_LOADER_MADE = "torch.utils.data.dataloader:DataLoader.__init__"


# fmt: off
def for_steps(probe: Probe, caught: CaughtWatch) -> list[Hook]:
    """Return the hooks that run in every step."""
    step, loaders = probe.step, probe.loaders
    return [
        Hook(targets.NEXT_INDICES, "steps", "Notes a batch's indices", returned=loaders.indices_drawn),
        Hook(targets.NEXT_BATCH, "steps", "Counts and times batches, and notes their shapes", is_timed=True,
             returned=loaders.batch_drawn, failed=loaders.no_batch_drawn, may_be_traced=True),
        Hook(targets.DDP_PRE_FORWARD, "steps", "Counts DDP's forward passes, to find a skipped backward pass",
             before=step.forward_begins, may_be_traced=True),
        Hook(targets.DDP_RUN_FORWARD, "steps", "Sees an exception that cuts a forward pass short",
             before=probe.windows.on_module_call, failed=caught.passed, may_be_traced=True),
        Hook(targets.RUN_BACKWARD, "steps",
             "Counts and times backward passes, reads the loss, and asks DDP whether every gradient came",
             before=step.backward_begins, returned=step.backward_returned, failed=caught.passed_backward),
        Hook(targets.OPTIMIZER_STEPPED, "steps", "Counts updates",
             before=step.optimizer_stepped, wrap=in_place_of_empty_method),
        Hook(targets.TENSOR_CHECKED, "steps", "Notes a collective's line, and an exception that one in `finally` would "
             "hide", before=probe.log.collective_begins),
        Hook(C10D + "BarrierOptions.__init__", "steps", "The same for a barrier", before=probe.log.collective_begins),
        Hook(_GRAPH + "replay", "steps", "Is progress; counts the graph's steps, and reads their loss",
             returned=step.graph_replayed, after=probe.activity.worked),
    ]


def for_set_up(probe: Probe) -> list[Hook]:
    models, loaders, groups, gate = probe.models, probe.loaders, probe.groups, probe.gate
    return [
        Hook("torch", "start-up", "Once it is imported: carries out `--set-device`", after=probe.torch_imported),
        Hook("torch.version", "start-up", "As torch begins to load, the launcher starts the store",
             after=probe.importing_torch),
        Hook(DDP + "__init__", "models", "Names and shapes, in case the models differ",
             before=models.wrapping_begins, returned=models.wrapped),
        Hook(targets.FSDP_ROOT_FOUND, "models", "Wraps the root's `_root_pre_forward`, to count FSDP2's forward passes",
             after=probe.sharded_root_found),
        Hook(_OPTIMIZER_MADE, "models", "Which parameters are trained", after=probe.optimizers.optimizer_made),
        Hook(_SCALER + "__init__", "losses", "A loss is shown without its scale, and a dropped overflow is healthy",
             after=probe.losses.scaler_made),
        Hook("deepspeed.runtime.fp16.loss_scaler:LossScalerBase.scale_loss", "losses", "The same under DeepSpeed",
             before=probe.losses.scaled_on_host, is_optional=True),
        Hook(_LOADER_MADE, "data", "Its line", returned=loaders.loader_made),
        Hook(targets.ITERATOR_MADE, "data", "An epoch begins", after=loaders.epoch_begins),
        Hook(targets.ITERATOR_RESET, "data", "The same, with persistent workers", after=loaders.epoch_begins),
        Hook("logging.handlers:QueueHandler.enqueue", "progress", "Logging through a queue is progress",
             after=probe.activity.worked),
        Hook("concurrent.futures._base:Future.result", "progress", "So is collecting a result",
             after=probe.activity.result_collected),
        Hook(_GRAPH + "capture_begin", "CUDA graphs", "The probe makes no CUDA call during a capture",
             before=probe.capture_begins, after=gate.capture_begun),
        Hook(_GRAPH + "capture_end", "CUDA graphs", "Notes the steps and the collectives that were captured",
             before=probe.capture_ends, after=gate.capture_ended),
        Hook(_GRAPH + "reset", "CUDA graphs", "Lets go of that graph's loss", before=probe.graphs.reset),
        Hook(targets.GROUP_MADE, "deadlocks",
             "Tells the default group from others; up to torch 2.10, turns the flight recorder on",
             before=groups.creating),
        Hook(C10D + "destroy_process_group", "deadlocks", "A rank that has left will enter no more collectives",
             before=groups.destroying),
        Hook(C10D + "destroy_process_group", "models", "The checks take a last look, while the model is still there",
             before=probe.leaving_group),
        Hook(targets.SUBGROUP_ASKED_FOR, "deadlocks", "Finds a `new_group` that some ranks left out",
             before=groups.subgroup_asked_for),
        Hook(targets.TIMEOUTS_EXTENDED, "deadlocks", "A longer timeout is a longer hang limit",
             before=groups.extending_timeouts, is_optional=True),
        Hook(targets.BATCH_OF_SENDS, "deadlocks",
             "The sends of a batch run together; before torch 2.7 they make a group's numbers unequal",
             before=groups.batching),
        Hook(targets.TIME_ESTIMATOR, "deadlocks", "A simulated collective makes a group's numbers unequal",
             before=groups.simulating, is_optional=True),
        Hook(targets.CALL_LOGGED, "deadlocks", "A call that has raised is not waited for", before=groups.call_logged),
    ]


def for_endings(endings: Endings, children: Children, caught: CaughtWatch, failures: LoaderFailures) -> list[Hook]:
    handled = caught.record_handled_exception
    return [
        Hook("sys:exit", "exits", "The line that asked to exit, and the values there", before=endings.exit_called),
        Hook("_sitebuiltins:Quitter.__call__", "exits", "The same for `exit()` and `quit()`",
             before=endings.quit_called),
        Hook("os:_exit", "exits", "Its line, and after code 0 which collectives the rank has finished",
             before=endings.hard_exit_called),
        Hook("threading:_shutdown", "exits", "An exception is reported though a thread pool keeps the rank alive",
             before=endings.interpreter_leaving),
        Hook("multiprocessing.process:BaseProcess.start", "exits", "Names a child that Python waits for at exit",
             before=children.to_be_started),
        Hook("multiprocessing.process:BaseProcess.run", "workers", "Workers of `mp.spawn` are watched as ranks",
             before=children.starting, after=children.ended),
        Hook("logging:Logger.error", "caught exceptions", "One that is logged, on a muted rank too",
             before=handled, wrap=OnLookup),
        Hook("logging:Logger.warning", "caught exceptions", "The same", before=handled, wrap=OnLookup),
        Hook("logging:LoggerAdapter.exception", "caught exceptions", "The same", before=handled, wrap=OnLookup),
        Hook("traceback:TracebackException.__init__", "caught exceptions", "One that is printed or formatted",
             before=handled),
        Hook(C10D + "destroy_process_group", "caught exceptions", "One that the script cleans up after",
             before=handled),
        Hook(targets.WORKER_RAISED, "data", "A worker's exception takes its sample's index along",
             returned=failures.worker_raised),
        Hook(targets.WORKERS_END, "data", "The indices that a worker had when it died", before=failures.workers_end),
    ]


def for_causes(causes: CrashCauses) -> list[Hook]:
    return [
        Hook(targets.RENDEZVOUS, "crashes", "Sees a rendezvous file that is older than the attempt",
             before=causes.meeting),
        Hook(targets.WORKERS_BEGIN, "crashes", "Reads the OOM-kill counter, once", before=causes.workers_begin),
        Hook("torch.serialization:default_restore_location", "crashes", "Notes what `torch.load` puts on a GPU",
             before=causes.gpu_memory.restoring, returned=causes.gpu_memory.restored),
        Hook("torch.nn.modules.module:Module.load_state_dict", "deadlocks", "Ranks that have not resumed",
             before=causes.loads.module_loaded),
        Hook("torch.optim.optimizer:Optimizer.load_state_dict", "deadlocks", "The same",
             before=causes.loads.optimizer_loaded),
    ]


def that_change_calls(probe: Probe, children: Children) -> list[Hook]:
    """Return the hooks that can change what a call does."""
    store_client = StoreClient(probe.connection, probe.shield, probe.groups.joining)
    return [
        Hook("os:closerange", "own thread", "Waits until the probe's thread has no file open",
             before=probe.thread.pause, after=probe.thread.resume),
        Hook("sys:_current_frames", "own thread", "Leaves out the probe's thread, which `threading` does not know",
             around=probe.thread.frames_without_own),
        Hook(targets.CREATE_STORE, "own port", "A script that picks its own port serves the store itself",
             around=store_client.create_store),
        Hook("multiprocessing.spawn:get_preparation_data", "workers",
             "Adds a pickled call that loads a dormant probe in a spawned child", around=children.with_dormant_probe),
        Hook(targets.NCCL2_DEVICE, "workers", "Workers of `mp.spawn` get a GPU each, as under plain `python`",
             around=children.without_parents_local_rank, is_optional=True),
        Hook(C10D + "destroy_process_group", "gloo's exit", "Pauses 50 ms on gloo, where torch can deadlock at exit",
             after=probe.groups.let_gloo_finish),
    ]


def for_debugging(debugger: Debugger) -> list[Hook]:
    return [Hook("pdb:set_trace", "--debug", "`breakpoint()` waits for its turn", around=debugger.set_trace)]
# fmt: on
