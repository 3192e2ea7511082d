"""The private functions of torch that are hooked, as "module:attribute". Public ones are named in the table itself."""

C10D = "torch.distributed.distributed_c10d:"
DDP = "torch.nn.parallel.distributed:DistributedDataParallel."
_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter."

RUN_BACKWARD = "torch.autograd:_engine_run_backward"
DDP_PRE_FORWARD = DDP + "_pre_forward"
DDP_RUN_FORWARD = DDP + "_run_ddp_forward"
DDP_REFUSES_SYNC_BATCH_NORM = DDP + "_passing_sync_batchnorm_handle"
FSDP_ROOT_FOUND = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._init_shared_state"
FSDP_ROOT_PRE_FORWARD = "_root_pre_forward"  # a method of the object that FSDP_ROOT_FOUND is called on
OPTIMIZER_STEPPED = "torch.optim.optimizer:Optimizer._optimizer_step_code"
MODULE_CALL = "torch.nn.modules.module:Module._call_impl"
INITIALISERS = [f"torch.nn.init:{name}" for name in ("kaiming_uniform_", "_no_grad_uniform_", "_no_grad_normal_")]
DEFAULT_DEVICE = "torch.utils._device:DeviceContext.__init__"

ITERATOR_MADE = _ITERATOR + "__init__"
ITERATOR_RESET = _ITERATOR + "_reset"
LIGHTNING_EPOCHS = [f"{name}.loops.fit_loop:_FitLoop.advance" for name in ("lightning.pytorch", "pytorch_lightning")]
NEXT_BATCH = _ITERATOR + "__next__"
NEXT_INDICES = _ITERATOR + "_next_index"
FETCHES = [f"torch.utils.data._utils.fetch:_{kind}DatasetFetcher.fetch" for kind in ("Map", "Iterable")]
WORKERS_BEGIN = "torch.utils.data._utils.signal_handling:_set_SIGCHLD_handler"
WORKERS_END = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers"
WORKER_RAISED = "torch._utils:ExceptionWrapper.__init__"

GROUP_MADE = C10D + "_new_process_group_helper"
SUBGROUP_ASKED_FOR = C10D + "_new_group_with_tag"
TENSOR_CHECKED = C10D + "_check_single_tensor"
TIMEOUTS_EXTENDED = C10D + "_add_ephemeral_timeout_for_all_pgs"
BATCH_OF_SENDS = C10D + "ProcessGroup._start_coalescing"
TIME_ESTIMATOR = C10D + "_time_estimator"
NCCL2_DEVICE = C10D + "_nccl2_device"
CALL_LOGGED = "torch.distributed.c10d_logger:_get_msg_dict"
RENDEZVOUS = "torch.distributed.rendezvous:_rendezvous_helper"
CREATE_STORE = "torch.distributed.rendezvous:_create_c10d_store"

DISTRIBUTED_SAVE = "torch.distributed.checkpoint.state_dict_saver:_save_state_dict"
LIGHTNING_SAVES = [f"{name}.utilities.cloud_io:_atomic_save" for name in ("lightning.fabric", "lightning_fabric")]
TRACED_MODULE_SAVE = "torch.jit._script:ScriptModule.save"
SCRIPT_MODULE_SAVE = "torch.jit._script:RecursiveScriptModule.save"
