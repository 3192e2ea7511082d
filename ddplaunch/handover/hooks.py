"""What is put into each Python of the command. It imports the rest only when a launcher is about to start ranks."""

import functools
import os
import sys
from typing import Any

from ..probe.importhook import ImportHook
from ..probe.shield import transparent
from .order import Order

DEEPSPEED_LAUNCHER = "deepspeed.launcher.launch"


def install() -> None:
    order, imports = Order.inherited(), ImportHook()
    if "" in order.python_path() and os.getcwd() not in sys.path:
        sys.path.insert(min(order.python_path().index(""), len(sys.path)), os.getcwd())
    imports.after("torch.distributed.launcher.api", functools.partial(_replace_launch_agent, order))
    imports.after("deepspeed.launcher.multinode_runner", functools.partial(_notice_remote_launch, order))
    imports.after("torch", functools.partial(_notice_training, order))
    if order.shown_gpus:
        from .shown_gpus import show_gpus

        show_gpus(imports, order.shown_gpus)
    if order.held_back:
        from ..rehearsal.held_back import hooks as held_back

        held_back.install(*order.held_back, passes_on=False)  # the order reaches this Python's children
    if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] == DEEPSPEED_LAUNCHER:
        from . import from_deepspeed

        from_deepspeed.take_over(order, sys.argv[1:])  # before DeepSpeed's module runs, to spare its slow imports


def _replace_launch_agent(order: Order, api: Any) -> None:
    original = api.launch_agent

    @functools.wraps(original)
    def launch_agent(config: Any, entrypoint: Any, args: list[Any], *more: Any, **options: Any) -> Any:
        from . import from_torch

        if from_torch.leaves_to_torch(order, config, entrypoint):
            return original(config, entrypoint, args, *more, **options)
        return from_torch.take_over(order, config, entrypoint, args)

    api.launch_agent = launch_agent


def _notice_remote_launch(order: Order, runners: Any) -> None:
    original = runners.MultiNodeRunner.__init__

    def init(*args: Any, **kwargs: Any) -> None:
        from . import from_deepspeed

        from_deepspeed.tell_of_other_nodes(order)
        original(*args, **kwargs)

    runners.MultiNodeRunner.__init__ = init


def _notice_training(order: Order, torch: Any) -> None:
    """Warn at the first `backward()`. Ranks that we took over lack this hook, so its caller trains unwatched."""
    original, has_told = torch.Tensor.backward, False

    @transparent
    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_told
        if torch.Tensor.backward is backward:
            torch.Tensor.backward = original
        if not has_told:
            from .client import tell_of_training

            has_told = True
            tell_of_training(order, torch)
        return original(*args, **kwargs)

    torch.Tensor.backward = backward
