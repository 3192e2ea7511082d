"""A job as people write them: a transformer with bf16, torch.compile, a fused optimizer, loader workers, async_save."""

import pytest
from harness import TORCHRUN
from quiet import expect_quiet

pytestmark = [pytest.mark.nccl, pytest.mark.telling]

JOB = """
    import hashlib
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
    import torch.nn.functional as F

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(128), nn.LayerNorm(128)
            self.qkv, self.out = nn.Linear(128, 384), nn.Linear(128, 128)
            self.mlp = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
        def forward(self, x):
            q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
            x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
            return x + self.mlp(self.norm2(x))

    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl")
    torch.manual_seed(0)
    tokens = (torch.randint(256, (256, 1)) + torch.arange(65)) % 256
    sampler = DistributedSampler(data := TensorDataset(tokens))
    loader = DataLoader(data, 8, sampler=sampler, num_workers=2, pin_memory=True)
    model = nn.Sequential(nn.Embedding(256, 128), Block(), Block(), nn.Linear(128, 256)).to(device)
    if os.environ["WRAPPER"] == "FSDP2":
        for block in model[1:3]:
            block.compile()
        for part in (*model[1:3], model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        forward = model
    else:
        forward = torch.compile(model := DDP(model))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    saving, for_saves = None, dist.new_group(backend="gloo")
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for (batch,) in loader:
            batch = batch.to(device, non_blocking=True)
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.cross_entropy(forward(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        saving and saving.result()
        weights, moments = get_state_dict(model, optimizer)
        saving = dcp.async_save({"model": weights, "optimizer": moments}, checkpoint_id="last", process_group=for_saves)
    saving.result()
    assert loss.item() < 2
    whole = [weight.full_tensor() if os.environ["WRAPPER"] == "FSDP2" else weight for weight in model.parameters()]
    digest = hashlib.sha256(b"".join(weight.detach().cpu().numpy().tobytes() for weight in whole)).hexdigest()
    counters = torch._dynamo.utils.counters
    RANK or print(digest, counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_its_weights_and_compiled_graphs_are_those_under_torchrun(cuda, wrapper):
    cuda.needs_a_real_one()
    # With one cache, the second run uses the kernels that the first one's tuning has picked.
    env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "TORCHINDUCTOR_CACHE_DIR": str(cuda.lab.folder / "cache")}
    env["WRAPPER"] = wrapper
    ours = expect_quiet(cuda.bare(JOB, env=env))
    theirs = cuda.bare(JOB, env=env, launcher=[TORCHRUN, "--standalone"]).wait()
    assert ours.out == theirs.out and int(ours.out.split()[1]) > 0, theirs.err
