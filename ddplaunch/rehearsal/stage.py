"""What all runs of a rehearsal share: one record, a private folder, and the sandbox."""

import os
import sys
from pathlib import Path

from ..console.layout import Layout
from ..job.spec import JobSpec
from ..masking import mask_command
from ..runs.records import RunRecord
from ..runs.remains import Remains, remove_tree
from ..runtime.enclosure import Enclosure
from ..runtime.sockets import make_scratch
from .sandbox.means import find_means
from .sandbox.sandbox import Sandbox


class Stage:
    """Owns the record, the folder and the sandbox. Call `close` to remove what the runs have made."""

    def __init__(self, spec: JobSpec) -> None:
        means = find_means() if spec.sandbox else None
        self.folder = means.folder if means else make_scratch()
        self._scratch, self._runs = os.path.join(self.folder, "s"), 0
        self.record: RunRecord | None = None
        self.warnings: list[str] = []
        self.held_back: list[str] = []  # what the runs, and a command that has run first, were kept from sending
        self.inner_wrapper: list[str] = []  # a prefix that takes each run into the folder of such a command's job
        try:
            command = ["ddplaunch", *mask_command(sys.argv[1:])]
            self.record = RunRecord.create(command, os.path.join(self._scratch, "socket"), spec.name)
        except OSError as error:
            self.warnings.append(f"this run leaves no record, and `ddplaunch ps` will not list it: {error}")
        self._remains = Remains(self.record, self.folder)
        self.sandbox = Sandbox(means, self._remains) if means else None

    def enclosure(self, spec: JobSpec) -> Enclosure:
        """Prepare the next run's folders and wrapper. Its output goes into the record as the next attempt's."""
        layout, home = Layout(spec), self.record.folder if self.record else Path(self.folder)
        layout.create(str(home / f"run_{self._runs}"))
        if layout.is_temporary and not spec.checks:
            print(f"ddplaunch: logs are in {layout.root}", file=sys.stderr)
        self._runs += 1
        for folder in (layout.root, self._scratch):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        own_paths = list(filter(None, [layout.root, spec.debug_log]))
        wrapper = self.sandbox.wrapper(own_paths) if self.sandbox else []
        return Enclosure(
            self.record and self.record.continued(), self._scratch, layout.root, wrapper + self.inner_wrapper
        )

    def close(self) -> list[str]:
        """Remove what the rehearsal has made, and return the paths that had to be left."""
        left = self.sandbox.close() if self.sandbox else []
        remove_tree(self.folder)
        self._remains.forget()
        return left
