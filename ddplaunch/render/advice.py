"""What to do about it: the text after "Fix:"."""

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
    "out_of_memory": (
        "The GPU is full. Lower the batch size or accumulate gradients. If only GPU 0 fills, use --set-device and "
        "give torch.load a map_location. If much is reserved but unallocated, set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    ),
    "invalid_device": (
        "This rank asked for a GPU that it cannot see. Check --nproc against --gpus and CUDA_VISIBLE_DEVICES."
    ),
    "shared_gpu": ("Two ranks use one GPU. Call torch.cuda.set_device(LOCAL_RANK) first, or pass --set-device."),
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
    "port_in_use": ("The script picks a port of its own, and it is taken. Leave MASTER_PORT as the launcher sets it."),
    "no_torch": "The ranks' interpreter has no torch. Name the right one with --python.",
}
# The job goes on after these, so they are looked for in its output as that passes.
FOR_WARNINGS = {
    "Grad strides do not match bucket view strides": (
        "A gradient's memory layout differs from its parameter's, which costs one copy a step and changes no result. "
        "Call .contiguous() after permute or transpose, and set channels_last before wrapping in DDP."
    ),
}

SKIP_TOGETHER = (
    "Ranks must skip a batch together (or drop the check, and pass --on-nan skip):\n"
    "  if not ddplaunch.all_finite(loss): continue    # or any_rank(flag)"
)
SAME_ORDER = (
    "Every rank of a group must call the same collectives, in the same order, with the same sizes. "
    "Look for one under a condition that differs between ranks, such as `if rank == 0`."
)
UNEVEN = (
    "If ranks have different numbers of batches, give them equally many or train inside `with model.join():`. "
    "To stop early, stop together:\n  if ddplaunch.any_rank(done): break"
)
SEND_FIRST = "Let one of the two send first, or put both transfers into one batch_isend_irecv."
AGREED_ORDER = "Ranks must use their groups, and pair their sends and receives, in one agreed order."
NO_COLLECTIVES_IN_CLEAN_UP = "Keep collectives out of `finally` and `except` blocks: the other ranks are not there."
TRANSPORT = (
    "Every rank has entered the first collective and it does not finish, so the transport is at fault, not the "
    "script. Run `ddplaunch doctor`. On one node try --nccl-p2p-off; between nodes, --nccl-ifname or --nccl-ib-off."
)
LONG_WORK = 'If that is honest long work, raise the limit, or wrap it in `with ddplaunch.phase("name"):`.'
LONGER_TIMEOUT = "If the wait is honest, pass a longer timeout= to init_process_group."
BUILD_LOCK = "It waits for an extension build lock that a killed job may have left. If no build is running, delete"
FIND_THE_OPERATION = "torch.autograd.set_detect_anomaly(True) names the operation. Suspect sqrt, log or / at 0."
GO_ON_AFTER_NAN = (
    "To drop such updates on all ranks and train on, pass --on-nan skip. "
    "If the script recovers from NaN by itself, pass --on-nan warn."
)
MORE_PATIENCE = "If the script recovers from that, raise --nan-patience."
OWN_GPU = (
    "Call torch.cuda.set_device(LOCAL_RANK) before any other CUDA call, or pass --set-device; and give torch.load "
    'map_location="cpu".'
)
LOST_NODE = "Look at that host's own output and kernel log, and at the network between the nodes."
