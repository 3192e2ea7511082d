"""Loads a library, and a standard module that the probe hooks, with importlib's LazyLoader."""

import importlib.util
import queue
import sys


def lazy(name):
    spec = importlib.util.find_spec(name)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


handlers, np = lazy("logging.handlers"), lazy("numpy")
records = queue.Queue()
handlers.QueueHandler(records).enqueue(int(np.arange(4).sum()))
sys.stdout.write(f"{records.get()}\n")
