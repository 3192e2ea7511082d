"""W&B, SwanLab, Comet and ClearML, each in its own mode for sending nothing."""

import inspect
import os
from typing import Any

from ...probe.shield import Callback
from .notes import Notes, replace


def _called_with(original: Callback, args: Any, kwargs: Any, **changes: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs)
    given.arguments.update(changes)
    return original(*given.args, **given.kwargs)


class Trackers:
    """Patches the trackers. Each public method is given its library's module, once that is imported."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def _disable(self, module: Any, what: str) -> None:
        def init(original: Callback, /, *args: Any, **kwargs: Any) -> Any:
            self._notes.add(what)
            return _called_with(original, args, kwargs, mode="disabled")

        replace(module, "init", init)
        replace(module, "login", lambda *_, **__: True)

    def wandb(self, module: Any) -> None:
        self._disable(module, "a W&B run")

    def swanlab(self, module: Any) -> None:
        self._disable(module, "a SwanLab run")

    def comet(self, module: Any) -> None:
        def made(original: Callback, /, *args: Any, **kwargs: Any) -> None:
            self._notes.add("a Comet experiment")
            _called_with(original, args, kwargs, disabled=True)

        def start(original: Callback, /, *args: Any, **kwargs: Any) -> Any:
            """Start offline, since an online `start` would first ask the server whether the experiment exists."""
            self._notes.add("a Comet experiment")
            return _called_with(original, args, kwargs, online=False)

        os.environ["COMET_OFFLINE_DIRECTORY"] = os.path.join(self._notes.folder, "comet")
        replace(module.Experiment, "__init__", made)
        for name, stand_in in (("start", start), ("login", lambda *_, **__: None)):
            if hasattr(module, name):
                replace(module, name, stand_in)

    def clearml(self, module: Any) -> None:
        def init(original: Callback, /, *args: Any, **kwargs: Any) -> Any:
            self._notes.add("a ClearML task")
            return _called_with(original, args, kwargs, output_uri=False)

        module.Task.set_offline(True)
        replace(module.Task, "set_offline", lambda *_, **__: None)
        replace(module.Task, "init", init)
        for name in ("set_offline", "init"):
            setattr(module.Task, name, staticmethod(getattr(module.Task, name)))
