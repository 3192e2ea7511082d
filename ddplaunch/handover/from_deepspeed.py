"""Runs a job in place of `python -m deepspeed.launcher.launch`, which the `deepspeed` command runs on a node."""

import argparse
import base64
import json
import os
import signal
import sys

from . import advice
from .client import run_job, tell_not_taken
from .order import DEEPSPEED_MARK, Order


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    values = {"world_info": "", "node_rank": "0", "master_addr": "127.0.0.1", "master_port": "29500"}
    for name, default in (values | {"enable_each_rank_log": "None", "log_level": ""}).items():
        parser.add_argument(f"--{name}", default=default)
    for name in ("module", "no_python", "no_local_rank", "quiet"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser


def take_over(order: Order, words: list[str]) -> None:
    """Run the job and exit with its code. Return only if the ranks are left to DeepSpeed."""
    if not any(word.startswith("--world_info") for word in words):  # DeepSpeed will say what is wrong
        return
    given, unknown = _parser().parse_known_args(words)
    if unknown:
        flag = unknown[0].partition("=")[0]
        what = f"ddplaunch cannot honour {flag}, so the ranks are left to DeepSpeed, unwatched"
        tell_not_taken(order, what, f"To have them watched, leave out {flag}.")
        order.leave_environment()
        return
    nodes = list(json.loads(base64.urlsafe_b64decode(given.world_info)).values())
    devices, logs = nodes[int(given.node_rank)], given.enable_each_rank_log
    flags: dict[str, object] = {"nproc": len(devices), "nnodes": len(nodes), "node-rank": given.node_rank}
    flags |= {"master-addr": given.master_addr, "master-port": given.master_port}
    flags |= {"no-python": True} if given.no_python else {"module": given.module, "python": sys.executable}
    if logs != "None":
        flags |= {"log-dir": logs, "redirects": 3}
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, devices)), "LOCAL_SIZE": str(len(devices))}
    variables |= {"CROSS_RANK": given.node_rank, "CROSS_SIZE": str(len(nodes)), DEEPSPEED_MARK: "1"}
    local_rank = [] if given.no_local_rank else ["--local_rank=${local_rank}"]
    code = run_job(order, flags, [given.script, *local_rank, *given.arguments], {**os.environ, **variables})
    if code == 128 + signal.SIGINT:  # a shell leaves its script only if the child dies of that signal
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(code)


def tell_of_other_nodes(order: Order) -> None:
    command = f"ddplaunch deepspeed --no_ssh --node_rank N --master_addr NODE_0 {advice.shown(sys.argv[1:])}"
    what = "DeepSpeed starts the ranks on each node by itself, as over ssh, so they are unwatched"
    tell_not_taken(order, what, f"To have them watched, run this on every node:  {command}")
