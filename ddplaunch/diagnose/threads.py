"""Which of a rank's other threads could never call a collective or a send. In doubt, one could."""

import re

from ..protocol.frames import Stack

_LOADERS = ("torch/utils/data/", "torchdata/", "multiprocessing/queues.py", "multiprocessing/resource_sharer.py")
_DOWNLOADERS = ("datasets/", "huggingface_hub/", "fsspec/", "streaming/")
_BARS = ("tqdm/", "rich/")
_LOGGERS = (
    *("logging/", "loguru/", "tensorboard/", "tensorboardX/", "wandb/", "mlflow/", "comet_ml/", "neptune/"),
    *("clearml/", "aim/", "swanlab/", "trackio/", "sentry_sdk/", "opentelemetry/", "prometheus_client/"),
)
_COMPILERS = ("torch/_inductor/",)
_HARMLESS = (*_LOADERS, *_DOWNLOADERS, *_BARS, *_LOGGERS, *_COMPILERS)
_UP_TO_THE_PACKAGE = re.compile(r".*(-packages|/python3\.\w+)/")
_BY_NAME = ("fsspecIO", "wandb-")  # their stacks show only asyncio's loop


def cannot_communicate(thread: Stack) -> bool:
    frames = thread.frames
    if any(frame.user or "torch/distributed/" in frame.file for frame in frames):
        return False
    # An idle worker of a pool gets its next task only from another thread, which is judged by itself.
    is_idle = bool(frames) and frames[-1].function == "_worker" and frames[-1].file.endswith("futures/thread.py")
    is_known = any(_UP_TO_THE_PACKAGE.sub("", frame.file).startswith(_HARMLESS) for frame in frames)
    return is_idle or is_known or thread.thread.startswith(_BY_NAME)
