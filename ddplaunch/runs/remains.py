"""What a rehearsal has made outside its overlay, written down so that a later run can name it after a kill."""

import contextlib
import json
import os
import shutil
from pathlib import Path

from ..words import listing
from .records import DamagedRecord, RunRecord, runs_folder

PREFIX = "ddplaunch-"  # of a rehearsal's own folder
_NAME = "made.jsonl"


def remove_tree(path: str) -> None:
    """Remove a path of our own. Folders are made writable first, as an overlay's work folder may not be."""
    if os.path.islink(path) or not os.path.isdir(path):
        with contextlib.suppress(OSError):
            os.unlink(path)
        return
    for parent, folders, _ in os.walk(path):
        for folder in (os.path.join(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
    shutil.rmtree(path, ignore_errors=True)


class Remains:
    """The paths that a rehearsal made, its own folder first, listed in its record. Call `forget` after clean-up."""

    def __init__(self, record: RunRecord | None, own_folder: str) -> None:
        self._path = record.folder / _NAME if record else None
        self.add(own_folder)

    def add(self, path: str) -> None:
        if self._path:
            with contextlib.suppress(OSError), open(self._path, "a") as file:
                file.write(json.dumps(path) + "\n")

    def forget(self) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                self._path.unlink()


def _left_by(path: Path) -> list[str]:
    if RunRecord.load(path.parent).state != "lost":
        return []
    own_folder, *made = (json.loads(line) for line in path.read_text().splitlines())
    if os.path.basename(own_folder).startswith(PREFIX):
        remove_tree(own_folder)
    path.unlink()
    there = dict.fromkeys(filter(os.path.lexists, made))
    return [found for found in there if os.path.dirname(found) not in there]


def warnings_about_killed_rehearsals() -> list[str]:
    """Warn once of what each killed rehearsal left. It is not removed, as a real run may have saved there since."""
    warnings = []
    for path in sorted(runs_folder().glob(f"*/{_NAME}")):
        with contextlib.suppress(OSError, ValueError, TypeError, DamagedRecord):
            if left := _left_by(path):
                warnings.append(
                    f"the rehearsal {path.parent.name} was killed before it could remove what it had made, and a real "
                    f"run might resume from it: {listing(left, 12)}"
                )
    return warnings
