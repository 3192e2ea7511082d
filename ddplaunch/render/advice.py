"""The advice that follows "Fix:" in a verdict or a warning."""

FOR_KNOWN_ERRORS = {
    "unused_parameters": (
        "Some parameters got no gradient, so DDP never finished averaging. Remove them, or freeze them with "
        "requires_grad_(False) before wrapping the model; if they are used only on some steps, pass "
        "find_unused_parameters=True to DistributedDataParallel."
    ),
    "marked_ready_twice": (
        "A parameter got its gradient twice in one step: it is used outside forward(), or inside reentrant "
        "checkpoints. Pass use_reentrant=False to checkpoint(), or static_graph=True to DistributedDataParallel."
    ),
    "models_differ": (
        "Every rank must build the same model, with the same parameters frozen. Look for a size that comes from a "
        "rank's own data, such as a number of classes, and for a set's order."
    ),
    "out_of_memory": "The GPU is full. Lower the batch size and accumulate gradients.",
    "cpu_tensor_for_nccl": "NCCL takes only tensors on a GPU. Move this one there, or use a group on gloo for it.",
    "no_group": (
        "This process has no process group: call init_process_group before this line. A loader's spawned worker never "
        "has one, and after destroy_process_group it is gone."
    ),
    "wrapper_is_no_container": "The DDP wrapper cannot be indexed or iterated over. Use model.module.",
    "one_sample_for_batch_norm": (
        "Batch norm cannot train on one sample. Give each rank two or more, and pass drop_last=True for the last batch."
    ),
    "invalid_device": (
        "This rank asked for a GPU that it cannot see. Check --nproc against --gpus and CUDA_VISIBLE_DEVICES."
    ),
    "shared_gpu": (
        "Two ranks use one GPU. Check --nproc against the GPUs that they can see. If there are enough, call "
        "torch.cuda.set_device(LOCAL_RANK) first; --set-device does that for a script that names no GPU."
    ),
    "other_gpu_than_the_groups": (
        "From torch 2.15 a NCCL group works on one GPU, by default cuda:LOCAL_RANK. Put the tensor there (--set-device "
        "does that for a plain .cuda()), or name another GPU with init_process_group(device_id=...)."
    ),
    "illegal_memory_access": (
        "A kernel used a bad address, often in an extension or with a tensor on another GPU. The host runs ahead, so "
        "the traceback may be of a later line; CUDA_LAUNCH_BLOCKING=1 gives the right one."
    ),
    "device_assert": (
        "A kernel's check failed, most often an index or a label out of range; the rank's output has the assertion. "
        "The host runs ahead, so the traceback may be of a later line; CUDA_LAUNCH_BLOCKING=1 gives the right one."
    ),
    "nccl_shared_memory": (
        "/dev/shm is too small for NCCL. In Docker pass --shm-size=8g; in Kubernetes mount an emptyDir with medium: "
        "Memory there."
    ),
    "loader_shared_memory": (
        "/dev/shm is too small for the data loader. In Docker pass --shm-size=8g; in Kubernetes mount an emptyDir "
        "with medium: Memory there."
    ),
    "weights_only": (
        "From torch 2.6, torch.load takes only tensors and plain values by default. If the file is your own, pass "
        "weights_only=False, or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 where the call does not name that argument. "
        "To keep the protection, allow the classes that the error names with torch.serialization.add_safe_globals."
    ),
    "lightning_devices": (
        "Under a launcher Lightning starts no ranks, so its `devices` must be the ranks on each node, and `num_nodes` "
        "the nodes. Set those in the script's settings, or --nproc and --nnodes to match."
    ),
    "lightning_gpus": (
        "Lightning's `devices` names more GPUs than the ranks can see. Set it to the number of ranks on each node."
    ),
    "port_in_use": "The script picks a port of its own, and it is taken. Leave MASTER_PORT as the launcher sets it.",
    "no_torch": "The ranks' interpreter has no torch. Name the right one with --python.",
}
# A job goes on after these warnings, so they are looked for in its output while it runs.
FOR_WARNINGS = {
    "Grad strides do not match bucket view strides": (
        "A gradient's memory layout differs from its parameter's, which costs one copy a step and changes no result. "
        "Call .contiguous() after permute or transpose, and set channels_last before wrapping in DDP."
    ),
}
_SAVE_AND_RENAME = "Save under another name and then rename, so that a failed save leaves the last good file."
# For each cause of a failed save: why the file is incomplete, and the fix.
FOR_FAILED_SAVES = {
    "disk_full": ("the disk is full", _SAVE_AND_RENAME),
    "quota": ("the disk quota is used up", _SAVE_AND_RENAME),
    "size_limit": ("it has reached the limit on file size (ulimit -f)", _SAVE_AND_RENAME),
    "exception": ("the save raised an exception", _SAVE_AND_RENAME),
    "killed": ("it was still being written when its rank was killed", _SAVE_AND_RENAME),
    "shutdown_timeout": ("it was still being written when --shutdown-timeout ran out", "Raise that to let it finish."),
    "ctrl_c": ("it was still being written at the second Ctrl-C", ""),
}

FAIL_TOGETHER = (
    "A rank cannot get over an exception alone. Let it end the job, or have all ranks agree on what to do next, "
    "before any of them calls backward:\n  if ddplaunch.any_rank(failed): continue"
)
SAME_BACKWARD = (
    "Every rank's loss must depend on the model's output, also for an empty batch (add 0 * output.sum()), and all "
    "ranks must use no_sync in the same steps."
)
SAME_MODULES = (
    "Every rank must run the same wrapped or sharded modules in the same order. Where a batch has nothing for one, "
    "give it a dummy input, and multiply the result by 0."
)
ALL_MAKE_GROUPS = (
    "All ranks must call new_group, in the same order, also for a group that they are not in. "
    "Or pass use_local_synchronization=True."
)
OWN_GROUP = (
    "Give each thread a group of its own, from new_group. Otherwise their calls interleave differently on each rank."
)
OWN_GROUP_FOR_SAVES = (
    "Make a group for saving once, and pass it to async_save:\n"
    '  saving = dist.new_group(backend="gloo")\n  dcp.async_save(state, checkpoint_id=path, process_group=saving)'
)
END_HELPERS = "Tell it to finish before the script ends, or start it with daemon=True."
SKIP_TOGETHER = "Ranks must skip a batch together:\n  if ddplaunch.any_rank(should_skip): continue"
STOP_TOGETHER = "Ranks must leave a loop together:\n  if ddplaunch.any_rank(done): break"
EVALUATE_THE_MODULE = "Evaluate with model.module(x), which calls no collective; or equally often on all ranks."
EVALUATE_ON_ALL = "A sharded model must run on all ranks, equally often. Give each as many batches to evaluate."
EQUAL_BATCHES = (
    "Give all ranks equally many batches, as DistributedSampler does. Or, with DDP, train inside "
    "`with model.join():`, and reduce metrics once, after the loop."
)
EQUAL_EVALUATION = "Give all ranks equally many batches, or call no collective until the loop has ended."
RESUME_ON_ALL = (
    "Every rank must load the same checkpoint. If the nodes have their own disks, save to one that they share, or "
    "copy the file to each."
)
REDUCE_AFTER_THE_LOOP = "Add the values up on each rank, and reduce them once, after the loop."
SAME_SIZE = "Pad the tensors to one size and type, or exchange them with all_gather_object."
SAME_ORDER = (
    "Every rank of a group must call the same collectives, in the same order, with the same sizes. "
    "Look for one under a condition that differs between ranks, such as `if rank == 0`."
)
UNEVEN = (
    "If ranks have different numbers of batches, give them equally many or, with DDP, train inside "
    "`with model.join():`. "
    "To stop early, stop together:\n  if ddplaunch.any_rank(done): break"
)
SEND_FIRST = "Let one of the two send first, or put both transfers into one batch_isend_irecv."
AGREED_ORDER = "Ranks must use their groups, and pair their sends and receives, in one agreed order."
NO_COLLECTIVES_IN_CLEAN_UP = "Keep collectives out of `finally` and `except` blocks: the other ranks are not there."
TRANSPORT = (
    "Every rank has entered the first collective and it does not finish, so most likely the transport is at fault, "
    "not the script. Run `ddplaunch doctor`. On one node try --nccl-p2p-off; between nodes, --nccl-ifname or "
    "--nccl-ib-off."
)
LONG_WORK = 'If it is meant to take that long, raise the limit, or wrap it in `with ddplaunch.phase("name"):`.'
LONGER_TIMEOUT = "If the wait is meant to be that long, pass a longer timeout= to init_process_group."
BUILD_LOCK = "It waits for an extension build lock that a killed job may have left. If no build is running, delete"
OWN_GPU = (
    "Call torch.cuda.set_device(LOCAL_RANK) before any other CUDA call; --set-device does that for a script that "
    'names no GPU. Give torch.load map_location="cpu".'
)
LOST_NODE = "Look at that host's own output and kernel log, and at the network between the nodes."
