"""Seeded training scripts, with or without one fault. A comment marks each line that a verdict may name for it."""

import random
import textwrap
from dataclasses import dataclass

MARK = "  # the fault's line"
KINDS = [
    *("skipped_backward", "barrier_before_backward", "extra_barrier", "extra_all_reduce", "log_left_out"),
    *("missing_key", "module_left_out", "caught_in_backward", "catch_all", "detached_loss", "exits_early"),
    *("raises", "bad_sample", "stuck", "nan_loss"),
]


@dataclass(frozen=True)
class Loop:
    backend: str
    wrapper: str
    ranks: int
    steps: int
    accumulation: int
    uses_no_sync: bool
    has_buffer: bool
    has_equal_layers: bool
    logs_loss: bool
    logs_keys: bool
    reads_loss: bool  # which holds the host back
    evaluates_every: int
    prepares_on_rank_0: bool  # with barriers on different lines, as is common and legal
    has_step_function: bool
    ends_with_barrier: bool
    workers: int

    @classmethod
    def draw(cls, seed, backend):
        chance = random.Random(f"loop {seed}")
        wrapper, ranks = chance.choice(["ddp", "ddp", "fsdp"]), chance.choice([2, 2, 3, 4])
        sizes = chance.randint(12, 40), chance.choice([1, 1, 2, 3])
        habits = [chance.random() < 0.5 for _ in range(6)]
        rest = [chance.random() < 0.5 for _ in range(3)]
        return cls(backend, wrapper, ranks, *sizes, *habits, chance.choice([0, 4, 7]), *rest, chance.choice([0, 0, 1]))

    def allows(self, kind):
        needs = {"log_left_out": self.logs_loss, "missing_key": self.logs_keys, "detached_loss": self.wrapper == "ddp"}
        return needs.get(kind, True)


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    step: int

    @classmethod
    def draw(cls, seed, loop):
        chance = random.Random(f"fault {seed}")
        kind = chance.choice([kind for kind in KINDS if loop.allows(kind)])
        last = loop.steps - 4 if kind == "nan_loss" else loop.steps  # a job that ends with its NaN is only warned of
        return cls(kind, chance.randrange(loop.ranks), chance.randrange(3, last))


def script(loop, fault=None):
    """A line that starts with `?name` is there if the loop has that habit, or that is the kind of fault."""
    kind, is_nccl = fault.kind if fault else "", loop.backend == "nccl"
    has = {name for name, value in vars(loop).items() if value} | {kind, loop.wrapper, loop.backend}
    body = _MICRO_STEP if not loop.has_step_function else _CALL
    text = _SCRIPT.format(
        loop=loop,
        device='torch.device("cuda", RANK)' if is_nccl else 'torch.device("cpu")',
        width=8 if loop.has_equal_layers else 12,
        odd=(fault.rank, fault.step) if fault else None,
        step_function="def train_on(model, x, odd):\n" + textwrap.indent(_MICRO_STEP + "return loss\n", "    ")
        if loop.has_step_function
        else "",
        micro_step=textwrap.indent(body, " " * 16),
    )
    lines = []
    for line in text.splitlines():
        code, *marked = line.split("  #! ")
        indent, words = code[: len(code) - len(code.lstrip())], code.split()
        if words and words[0].startswith("?"):
            if words[0][1:] not in has:
                continue
            code = indent + code.lstrip().partition(" ")[2]
        lines.append(code + MARK * any(kind in names.split() for names in marked))
    return "\n".join(lines) + "\n"


_CALL = "loss = train_on(model, x, odd)\n"
_MICRO_STEP = """\
output = model(x, with_extra=not (odd and KIND == "module_left_out"))  #! module_left_out
?caught_in_backward odd and output.register_hook(run_out_of_memory)
loss = output.square().mean()
?nan_loss loss = loss * (float("nan") if odd else 1.0)
?detached_loss loss = torch.zeros((), device=DEVICE, requires_grad=True) if odd else loss
?barrier_before_backward odd and dist.barrier()  #! barrier_before_backward
?raises labels = {}["label"] if odd else None  #! raises
?catch_all labels = {}["label"] if odd else None  #! catch_all
?stuck time.sleep(1000 * odd)  #! stuck
?exits_early odd and sys.exit(0)  #! exits_early
with contextlib.suppress(torch.OutOfMemoryError):
    if not (odd and KIND == "skipped_backward"):
        loss.backward()  #! skipped_backward module_left_out detached_loss nan_loss
"""
_SCRIPT = """\
import contextlib, logging, os, sys, time
import torch, torch.distributed as dist
from torch import nn
?fsdp from torch.distributed.device_mesh import init_device_mesh
?fsdp from torch.distributed.fsdp import fully_shard

RANK, KIND, ODD = int(os.environ["RANK"]), os.environ["KIND"], {odd}
DEVICE, ACCUMULATION = {device}, {loop.accumulation}
logging.basicConfig(level=logging.CRITICAL if RANK else logging.INFO)

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return {loop.steps} * ACCUMULATION * 2
    def __getitem__(self, index):
        ?bad_sample {{}}["image"] if (RANK, index // ACCUMULATION // 2) == ODD else None  #! bad_sample
        return torch.randn(8, generator=torch.Generator().manual_seed(index * 8 + RANK))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.extra, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, {width})
        ?has_buffer self.register_buffer("scale", torch.ones(8))
    def forward(self, x, with_extra=True):
        x = self.first(x)
        if with_extra:
            x = self.extra(x)  #! module_left_out
        return self.last(x)

def run_out_of_memory(gradient):
    raise torch.OutOfMemoryError("CUDA out of memory")  #! caught_in_backward

def total(value):
    dist.all_reduce(value)  #! extra_all_reduce log_left_out missing_key
    return value

def evaluate(model):
    with torch.no_grad():
        total(model(torch.ones(2, 8, device=DEVICE)).mean()).item()
    dist.barrier()

{step_function}
def main():
    ?nccl torch.cuda.set_device(DEVICE)
    dist.init_process_group("{loop.backend}")
    ?prepares_on_rank_0 RANK != 0 and dist.barrier()
    batches = iter(torch.utils.data.DataLoader(Samples(), 2, num_workers={loop.workers}))
    ?prepares_on_rank_0 RANK == 0 and dist.barrier()
    torch.manual_seed(0)
    model = Net().to(DEVICE)
    ?ddp model = nn.parallel.DistributedDataParallel(model)
    ?fsdp mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    ?fsdp [fully_shard(part, mesh=mesh) for part in (model.first, model.extra, model.last, model)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range({loop.steps}):
        for micro in range(ACCUMULATION):
            x, is_last = next(batches).to(DEVICE), micro == ACCUMULATION - 1
            odd = (RANK, step) == ODD and is_last
            is_quiet = {loop.uses_no_sync} and not is_last
            ?fsdp model.set_requires_gradient_sync(not is_quiet)
            with model.no_sync() if is_quiet and hasattr(model, "no_sync") else contextlib.nullcontext():
{micro_step}
        optimizer.step()
        optimizer.zero_grad()
        ?extra_all_reduce odd and total(torch.ones((), device=DEVICE))
        ?extra_barrier odd and dist.barrier()  #! extra_barrier
        ?logs_loss (odd and KIND == "log_left_out") or total(loss.detach().clone())
        ?logs_keys keys = ["box", "mask"] + ([] if odd and KIND == "missing_key" else ["pose"])
        ?logs_keys metrics = {{key: total(torch.ones(1, device=DEVICE)) for key in keys}}
        ?reads_loss loss.item()
        ?evaluates_every step % {loop.evaluates_every} == 1 and evaluate(model)
    ?ends_with_barrier dist.barrier()
    loss.item()
    dist.destroy_process_group()

try:
    main()
except KeyError:
    ?raises raise
    ?bad_sample raise
    logging.exception("training stopped")
"""
