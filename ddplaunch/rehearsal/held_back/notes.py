"""What has been held back, in a file that all processes of a run add to."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...protocol.rehearsal import HELD_BACK_FILE

MISSED = "_ddplaunch_missed"  # this attribute of an exception names the held-back target that a read did not find


class Notes:
    """One process's handle on that list of held-back writes. Any thread that uploads enters it."""

    def __init__(self, run_folder: str, tmp: str) -> None:
        self._file, self._said = Path(run_folder, HELD_BACK_FILE), set[str]()
        self.folder = os.path.join(tmp, "ddplaunch-held-back")  # what would have been sent is written here

    def add(self, what: str) -> None:
        if what not in self._said:
            self._said.add(what)
            with contextlib.suppress(OSError), open(self._file, "a", errors="replace") as file:
                file.write(" ".join(what.splitlines()) + "\n")

    def read(self) -> list[str]:
        return self._file.read_text(errors="replace").splitlines() if self._file.exists() else []


def replace(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    """Replace an attribute with `stand_in`, which is called with the original and then the call's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return stand_in(original, *args, **kwargs)

    setattr(owner, name, call)
