"""Running out of GPU memory, through torch's own allocator."""

import pytest

pytestmark = pytest.mark.nccl

PREAMBLE = """
    import atexit
    MB = 1 << 18  # floats
    class Net(nn.Module):
        def __init__(self, megabytes):
            super().__init__()
            self.first, self.weight = nn.Linear(4, 4), nn.Parameter(torch.empty(megabytes * MB))
        def forward(self, x):
            x = self.first(x)
            return x.sum() + self.weight[0] + self.grow(x)
        def grow(self, x):
            return torch.empty(len(x) * MB, device=x.device)[:1].zero_().sum()
    def train(net, batches, kind=torch.optim.SGD, kept=None):
        global model, optimizer
        model = DDP(net.to(device), gradient_as_bucket_view=True)
        optimizer = kind(model.parameters(), lr=0.0)
        for x in torch.utils.data.DataLoader([torch.ones(rows, 4) for rows in batches], None):
            update(model(x.to(device)))
            kept is None or kept.append(torch.empty(12 * MB, device=device))
    atexit.register(lambda: open(f"allocated{RANK}", "w").write(str(torch.cuda.memory_allocated())))
"""
CASES = {
    "large_batch": ("train(Net(1), [2, 3, 2, 400])", "This batch has 1,600 elements, and the largest before it had 12"),
    "growth": ("train(Net(1), [2] * 40, kept=[])", "What is held between steps grew from"),
    "gradients_in_evaluation": (
        "train(Net(1), [2] * 4); model.eval(); model.module(torch.ones(400, 4, device=device))",
        "torch.no_grad()",
    ),
    "checkpoint": (
        "torch.save(torch.empty(150 * MB), 'a.pt'); state = torch.load('a.pt', map_location=device); train(Net(1), [100])",
        "A checkpoint was loaded onto the GPU at train.py",
    ),
    "first_update": ("train(Net(52), [2], torch.optim.Adam)", "the optimizer makes its state"),
    "": ("net = nn.Sequential(*(Net(40) for _ in range(8))); net.to(device)", "too large for this GPU"),
}


@pytest.mark.stand_in
@pytest.mark.parametrize("cause", CASES)
def test_the_cause_is_named_and_the_parts_add_up(cuda, cause):
    script, words = CASES[cause]
    job = cuda.train(f"{PREAMBLE}    {script}\n", n=1, env={"STAND_IN_MEMORY_MB": "256"}).expect("crash", [0], words)
    fact = job.verdict["facts"]["out_of_gpu_memory"]
    assert fact["cause"] == cause and len(job.verdict["hints"]) == 1 and min(fact["weights"], fact["rest"] + 1) > 0
    assert sum(fact[part] for part in ("weights", "gradients", "optimizer_state", "rest")) == int(
        cuda.lab.read("allocated0")
    )


@pytest.mark.stand_in
def test_ranks_that_all_load_onto_one_gpu_are_named(cuda):
    script = """
    RANK or torch.save(torch.ones(8, device=device), "a.pt")
    dist.barrier(device_ids=[device.index])
    state = torch.load("a.pt")
    ready()
    wait_for("ready1")
    RANK or torch.empty(300 * MB, device=device)
    wait_for("never")
    """
    job = cuda.train(PREAMBLE + script, env={"STAND_IN_MEMORY_MB": "256"})
    job.expect("crash", [0], "rank 1 of this job holds", "Ranks 0-1 all loaded a checkpoint onto GPU 0", "map_location")


@pytest.mark.alone
@pytest.mark.telling
def test_a_whole_gpu_that_fills_up_step_by_step(cuda):
    code = """
        kept, share = [], torch.cuda.mem_get_info()[0] // 40
        while True:
            update(loss_of())
            kept.append(torch.empty(share, dtype=torch.uint8, device=device))
    """
    job = cuda.train(code, n=1, env={"STAND_IN_MEMORY_MB": "1024"})
    job.expect("crash", [0], "OutOfMemoryError", "What is held between steps grew from")
