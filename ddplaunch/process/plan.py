"""The plan for a warm start: what the template may import ahead of the script."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.machinery import PathFinder


@dataclass
class Step:
    # "import" a large library, take a smaller one "along", import "late" what DDP and the optimizers will;
    # "set" or "setdefault" a variable; "ignore" warnings
    kind: str
    name: str
    values: list[str] = field(default_factory=list)  # names imported from the module, or the variable's value


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    limit: str = ""  # why the plan goes no further
    folders: list[str] = field(default_factory=list)  # searched by the script before the installed packages
    script_variables: list[str] = field(default_factory=list)  # set anywhere in the script's own code
    sources: dict[str, list[int]] = field(default_factory=dict)  # the files read, with their fingerprints

    @property
    def libraries(self) -> list[str]:
        names = [step.name if step.kind == "late" else step.name.split(".")[0] for step in self.imports]
        return list(dict.fromkeys(names))

    @property
    def imports(self) -> list[Step]:
        return [step for step in self.steps if step.kind in ("import", "late")]

    def is_current(self) -> bool:
        return all(fingerprint(path) == known for path, known in self.sources.items())


def fingerprint(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_mtime_ns, status.st_size]


def shadowed_by(folders: list[str], modules: Iterable[str]) -> str | None:
    """A top-level module that the script's folders would have supplied. A bare folder hides nothing."""
    return next(
        (name for name in sorted(modules) if getattr(PathFinder.find_spec(name, folders), "origin", None)), None
    )
