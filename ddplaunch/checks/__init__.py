"""The checks, each in a folder of its own. CONTRIBUTING.md shows how to add one.

watch.py runs in the rank, and sends the records of records.py. judge.py is pure, and words.py has the words.
"""

from importlib import import_module
from types import ModuleType

NAMES = ("nan", "replicas", "data", "saves", "restarts", "time")


def modules(part: str) -> list[ModuleType]:
    return [import_module(f"{__name__}.{name}.{part}") for name in NAMES]
