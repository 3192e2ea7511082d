"""MLflow has no mode for sending nothing, so its runs and models go to stores in the rehearsal's TMPDIR."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from ...probe.shield import Callback
from .notes import Notes, replace

_READS = ("get_", "search_", "list_")
_DEFAULT_EXPERIMENT = "0"


class _LocalFirst:
    """A store that takes all writes. What it lacks, such as a model to start from, is read from the real one."""

    def __init__(self, local: Any, real: Callable[[], Any], notes: Notes) -> None:
        self._local, self._real, self._notes = local, real, notes

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._local, name)
        return functools.partial(self._call, name) if callable(found) else found

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name in ("create_run", "update_run_info", "create_model_version"):
            self._notes.add("an MLflow model" if "model" in name else "an MLflow run")
        try:
            return getattr(self._local, name)(*args, **kwargs)
        except Exception as error:
            if getattr(error, "error_code", "") != "RESOURCE_DOES_NOT_EXIST":
                raise
        if name.startswith(_READS):
            return getattr(self._real(), name)(*args, **kwargs)
        if name.startswith("create_") and "experiment_id" in kwargs:
            return getattr(self._local, name)(*args, **kwargs | {"experiment_id": _DEFAULT_EXPERIMENT})
        return None  # a write to something that only the real store has


class Mlflow:
    """Patches MLflow. Each public method is given one of its modules, once that is imported."""

    def __init__(self, notes: Notes) -> None:
        self._notes, self._root = notes, os.path.join(notes.folder, "mlflow")

    def _local_store(self, module_name: str) -> Any:
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        if not os.path.isdir(self._root):  # made whole and then renamed, since all ranks may be at it
            os.makedirs(self._notes.folder, exist_ok=True)
            draft = os.path.join(tempfile.mkdtemp(dir=self._notes.folder), "mlflow")
            import_module("mlflow.store.tracking.file_store").FileStore(draft, Path(self._root).as_uri())
            with contextlib.suppress(OSError):
                os.rename(draft, self._root)
        return import_module(module_name).FileStore(self._root)

    def _redirect(self, registry: Any, module_name: str) -> None:
        def get_store(original: Callback, /, *args: Any, **kwargs: Any) -> Any:
            return _LocalFirst(self._local_store(module_name), lambda: original(*args, **kwargs), self._notes)

        replace(registry, "get_store", get_store)

    def tracking(self, module: Any) -> None:
        self._redirect(module.TrackingStoreRegistry, "mlflow.store.tracking.file_store")

    def models(self, module: Any) -> None:
        self._redirect(module.ModelRegistryStoreRegistry, "mlflow.store.model_registry.file_store")

    def artifacts(self, module: Any) -> None:
        """Drop writes to artifacts outside the local store: a run that the script rejoins names its real place."""

        def get_repository(original: Callback, /, *args: Any, **kwargs: Any) -> Any:
            repository = original(*args, **kwargs)
            if self._root not in repository.artifact_uri:
                for name in ("log_artifact", "log_artifacts", "delete_artifacts"):
                    setattr(repository, name, lambda *_, **__: self._notes.add("an MLflow run"))
            return repository

        replace(module.ArtifactRepositoryRegistry, "get_artifact_repository", get_repository)
