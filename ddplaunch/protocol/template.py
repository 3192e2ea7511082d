"""What the supervisor and the template tell each other."""

import os
from dataclasses import dataclass, field

TEMPLATE_NAME = "ddp-template"  # of the scout and its backups too
HANDSHAKE_FD = 4  # over which the keeper adopts the process that becomes the template
# Written to stdout and stderr at each backup. What follows the last one was printed by work that was thrown away.
OUTPUT_MARK = b"\0ddplaunch backup\0"


@dataclass
class Orders:
    target: str
    is_module: bool
    rank_variables: list[str]  # they differ between ranks or attempts
    arguments_differ: bool


@dataclass
class Outcome:
    libraries: list[str] = field(default_factory=list)  # none means that there is no template
    has_torch: bool = False  # perhaps through another library
    limit: str = ""  # why there are no more
    sources: dict[str, list[int]] = field(default_factory=dict)  # the script's files, with their fingerprints

    def is_current(self) -> bool:
        return all(fingerprint(path) == known for path, known in self.sources.items())


def fingerprint(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_mtime_ns, status.st_size]
