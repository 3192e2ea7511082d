"""Ways in which scripts save, each with the paths that its resume would try, newest first, and how it loads them."""

import glob
import os
import pickle
import re
import shutil
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file


def numbered(pattern):
    return sorted(glob.glob(pattern), key=lambda name: -int(re.search(r"\d+", name)[0]))


def in_place(state, step):
    torch.save(state, "last.pt")


def renamed(state, step):
    torch.save(state, "last.tmp")
    os.replace("last.tmp", "last.pt")


def temporary(state, step):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        torch.save(state, file)
    os.replace(file.name, "last.pt")


def other_device(state, step):
    """As Lightning saves. main.py puts TMPDIR on another device, so the move is a copy."""
    with tempfile.NamedTemporaryFile(delete=False) as file:
        torch.save(state, file)
    shutil.move(file.name, "last.pt")


def opened(state, step):
    with open("last.pt", "wb") as file:
        torch.save(state, file)


def pickled(state, step):
    with open("last.pt", "wb") as file:
        pickle.dump({name: value.cpu() for name, value in state.items()}, file)


def copied(state, step):
    with tempfile.TemporaryDirectory(dir="..") as scratch:
        torch.save(state, f"{scratch}/last.pt")
        shutil.copyfile(f"{scratch}/last.pt", "last.pt")


def deleted_first(state, step):
    if os.path.exists("last.pt"):
        os.remove("last.pt")
    torch.save(state, "last.pt")


def rotated(state, step):
    torch.save(state, f"step{step}.pt")
    for old in numbered("step*.pt")[1:]:
        os.remove(old)


def safetensors(state, step):
    save_file(state, "last.safetensors")


def shards(state, step):
    """Of which only the last can be ruined by an infinite gradient."""
    own = list(state.items())[dist.get_rank() :: dist.get_world_size()]
    torch.save(dict(own) | {"step": state["step"]}, f"shard{dist.get_rank()}.pt")


def distributed(state, step):
    dcp.save(state, checkpoint_id="last")


def distributed_rotated(state, step):
    dcp.save(state, checkpoint_id=f"step-{step}")
    for old in numbered("step-*")[1:] if dist.get_rank() == 0 else []:
        shutil.rmtree(old)


def load(path):
    return torch.load(path, map_location="cpu")


def load_pickled(path):
    with open(path, "rb") as file:
        return pickle.load(file)


def load_shards(_):
    parts = [load(f"shard{rank}.pt") for rank in range(2)]
    assert parts[0]["step"] == parts[1]["step"], "the shards are of different steps"
    return parts[0] | parts[1]


def load_distributed(path):
    described = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {name: torch.empty(metadata.size) for name, metadata in described.items()}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    assert state["step"] == state["same_step"], "the ranks' files are of different steps"
    return state


def load_trainers(path):
    load(f"{path}/optimizer.pt")
    assert os.path.getsize(f"{path}/trainer_state.json")
    return load_file(f"{path}/model.safetensors")


def named(name):
    return lambda: [name]


ON_ALL_RANKS = (shards, distributed, distributed_rotated)
SAVERS = {
    "in_place": (in_place, named("last.pt"), load),
    "renamed": (renamed, named("last.pt"), load),
    "temporary": (temporary, named("last.pt"), load),
    "other_device": (other_device, named("last.pt"), load),
    "opened": (opened, named("last.pt"), load),
    "pickled": (pickled, named("last.pt"), load_pickled),
    "copied": (copied, named("last.pt"), load),
    "deleted_first": (deleted_first, named("last.pt"), load),
    "rotated": (rotated, lambda: numbered("step*.pt"), load),
    "safetensors": (safetensors, named("last.safetensors"), load_file),
    "shards": (shards, named("shard0.pt"), load_shards),
    "distributed": (distributed, named("last"), load_distributed),
    "distributed_rotated": (distributed_rotated, lambda: numbered("step-*"), load_distributed),
}
# These two save by themselves.
FRAMEWORKS = {
    "trainer": (None, lambda: numbered("checkpoint-*"), load_trainers),
    "lightning": (None, lambda: glob.glob("*.ckpt"), lambda path: load(path)["state_dict"]),
}
