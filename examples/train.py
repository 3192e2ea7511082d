"""A DDP classifier for two interleaved spirals. With --checkpoint it resumes exactly where it was stopped.

ddplaunch --nproc 2 --max-restarts 1 examples/train.py --checkpoint last.pt --crash-at 130
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from torch import nn


def spirals(size, seed, device):
    random = torch.Generator().manual_seed(seed)
    labels, radius = torch.randint(2, (size,), generator=random), torch.rand(size, generator=random)
    angle = 7 * radius + torch.pi * labels + 0.2 * torch.randn(size, generator=random)
    return (radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)).to(device), labels.to(device)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint", help="save here every 50 steps, and resume from here")
    parser.add_argument("--crash-at", type=int, help="the last rank fails at this step of the first attempt")
    args = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    first_step = 0
    if args.checkpoint and os.path.exists(args.checkpoint):
        saved = torch.load(args.checkpoint, map_location="cpu", weights_only=True)
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        first_step = saved["step"]
        if rank == 0:
            print(f"resuming at step {first_step}")
    model = nn.parallel.DistributedDataParallel(network)

    for step in range(first_step, args.steps):
        if (step, rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (args.crash_at, world - 1, "0"):
            raise OSError("a disk hiccup, as --crash-at asked")
        points, labels = spirals(128, seed=step * world + rank, device=device)  # so that a resumed run sees the same
        loss = nn.functional.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step + 1) % 50 == 0:
            print(f"step {step + 1}  loss {loss.item():.3f}")
            if args.checkpoint:
                state = {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
                torch.save(state, args.checkpoint + ".new")
                os.replace(args.checkpoint + ".new", args.checkpoint)

    if rank == 0:
        points, labels = spirals(2000, seed=10**6, device=device)
        accuracy = (network(points).argmax(1) == labels).float().mean()
        weights = str([parameter.tolist() for parameter in network.parameters()])
        print(f"accuracy {accuracy:.1%}  weights {hashlib.sha256(weights.encode()).hexdigest()[:16]}")
    dist.barrier()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # once the model is gone
