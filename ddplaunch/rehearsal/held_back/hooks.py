"""The table of the clients whose writes a rehearsal holds back."""

import functools
import json
import os
import sys

from ...probe.patching import Hook, Patcher
from ...probe.shield import Shield
from .aws import Aws
from .children import VARIABLE, ChildEnvironment
from .hub import Hub
from .mlflow import Mlflow
from .notes import Notes
from .remote_files import patch_fsspec
from .trackers import Trackers

_is_installed = False


def install(run_folder: str, tmp: str, *, passes_on: bool) -> None:
    """Install the hooks once in a process. A spawned worker calls this twice: by its environment and by its probe."""
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    patcher = Patcher(Shield(lambda fault: print(f"ddplaunch: warning: uploads may get out: {fault}", file=sys.stderr)))
    patcher.install(for_holding_back(Notes(run_folder, tmp)))
    if passes_on:
        children = ChildEnvironment(run_folder, tmp)
        children.export()
        patcher.install(for_children(children))


def install_inherited() -> None:
    install(*json.loads(os.environ[VARIABLE]), passes_on=True)


def for_children(children: ChildEnvironment) -> list[Hook]:
    why = "A Python that the script starts gets these hooks too"
    return [
        Hook("subprocess:Popen.__init__", "sandbox", why, around=children.popen),
        Hook("os:system", "sandbox", "The same", before=children.export),
    ]


# fmt: off
def for_holding_back(notes: Notes) -> list[Hook]:
    feature, trackers, mlflow, hub, aws = "sandbox", Trackers(notes), Mlflow(notes), Hub(notes), Aws(notes)
    disabled = "`init` is in the mode `disabled`, and `login` does nothing"
    return [
        Hook("wandb", feature, disabled, after=trackers.wandb),
        Hook("swanlab", feature, disabled, after=trackers.swanlab),
        Hook("comet_ml", feature, "An experiment is disabled or offline", after=trackers.comet),
        Hook("clearml", feature, "Offline, and stays so", after=trackers.clearml),
        Hook("mlflow.tracking._tracking_service.registry", feature, "Runs go to a local store", after=mlflow.tracking),
        Hook("mlflow.tracking._model_registry.registry", feature, "So do models", after=mlflow.models),
        Hook("mlflow.store.artifact.artifact_repository_registry", feature, "No other place gets an artifact",
             after=mlflow.artifacts),
        Hook("huggingface_hub.hf_api", feature, "The methods of `HfApi` that write do nothing", after=hub.api),
        Hook("huggingface_hub.utils._http", feature, "A repository that was not made looks empty", after=hub.errors),
        Hook("huggingface_hub._login", feature, "`login` sets `HF_TOKEN`, and stores nothing", after=hub.login),
        Hook("botocore.client", feature, "Only operations that read are sent", after=aws.botocore),
        Hook("aiobotocore.client", feature, "The same", after=aws.aiobotocore),
        Hook("boto3.s3.transfer", feature, "Uploads go through botocore", after=aws.transfers),
        Hook("fsspec.spec", feature, "Writes to a remote store go to a local folder",
             after=functools.partial(patch_fsspec, notes)),
    ]
# fmt: on
