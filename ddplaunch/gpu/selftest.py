"""The doctor's test job: moves known values between ranks, checks them, and times them.

Run as a script, by an interpreter that may have torch and nothing of ours. Each finding is a line of JSON,
written at once, so that a hang shows as the check that began and did not end.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_REPEATS, _PERIOD = 3, 251


def versions(backend: str) -> dict[str, str]:
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if backend == "nccl" else ""
    found = {"python": sys.version.split()[0], "torch": torch.__version__, "CUDA": torch.version.cuda, "NCCL": nccl}
    return {name: version for name, version in found.items() if version}


def main(folder: str, backend: str, direct_copies: bool) -> None:
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_gpu = backend == "nccl"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    large = (16 << 20) if on_gpu else (1 << 20)

    def note(**finding: Any) -> None:
        with open(os.path.join(folder, f"rank{rank}.jsonl"), "a") as file:
            file.write(json.dumps(finding) + "\n")

    def pattern(length: int, seed: int) -> Any:
        return ((torch.arange(length) + seed) % _PERIOD + 1).float()  # never zero, and exact in any sum

    def check(name: str, case: str, prepare: Callable[[], Any], move: Callable[[Any], Any], expected: Any) -> None:
        note(check=name, case=case, state="began")
        times, right = [], True
        for _ in range(_REPEATS):
            tensor = prepare()
            if on_gpu:
                torch.cuda.synchronize(tensor.device)
            started = time.perf_counter()
            result = move(tensor)
            if on_gpu:
                torch.cuda.synchronize(result.device)
            times.append(time.perf_counter() - started)
            right = right and torch.equal(result.cpu(), expected)
        note(check=name, case=case, state="ok" if right else "wrong", rate=expected.numel() * 4 / min(times))

    def all_reduce(length: int, case: str) -> None:
        def move(tensor: Any) -> Any:
            dist.all_reduce(tensor)
            return tensor

        period = sum(pattern(_PERIOD, other) for other in range(world))
        total = torch.as_tensor(period).repeat(length // _PERIOD + 1)[:length]
        check("all-reduce", case, lambda: pattern(length, rank).to(device), move, total)

    def send(source: int, target: int) -> None:
        def move(tensor: Any) -> Any:
            if rank == source:
                dist.send(tensor, target)
            else:
                dist.recv(tensor, source)
            return tensor

        sent = pattern(large // 4, source)
        check("send", f"{source}>{target}", lambda: (sent * (rank == source)).to(device), move, sent)

    def copy(source: int, target: int) -> None:
        sent = pattern(large // 4, source)
        check("copy", f"{source}>{target}", lambda: sent.to(f"cuda:{source}"), lambda t: t.to(f"cuda:{target}"), sent)

    note(versions=versions(backend))
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    all_reduce(8, "small")
    all_reduce(large, "large")
    is_one_node = os.environ["GROUP_WORLD_SIZE"] == "1"
    pairs = list(itertools.permutations(range(world), 2)) if is_one_node else []
    for source, target in pairs:
        if rank in (source, target):
            send(source, target)
    dist.barrier()
    dist.destroy_process_group()
    if direct_copies and on_gpu and rank == 0:
        for source, target in pairs:
            copy(source, target)


if __name__ == "__main__":
    if sys.argv[1] == "--versions":
        print(json.dumps(versions(sys.argv[2])))
    else:
        main(sys.argv[1], sys.argv[2], direct_copies=sys.argv[3] == "on")
