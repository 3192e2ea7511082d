"""The checks, each in a folder of its own. CONTRIBUTING.md shows how to add one.

watch.py runs in the rank, and sends the records of records.py. judge.py is pure, and words.py has the words.
"""

from importlib import import_module
from types import ModuleType

NAMES = ("replicas", "data", "saves", "restarts", "time")


def modules(part: str) -> list[ModuleType]:
    """Import one file of every check, such as its "judge". `nan/` has the same files, and comes first."""
    packages = ["..nan", *(f".{name}" for name in NAMES)]
    return [import_module(f"{package}.{part}", __name__) for package in packages]
