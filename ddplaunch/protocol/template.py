"""What the supervisor and the template tell each other."""

import os
from dataclasses import field

from .codec import Message
from .settings import Settings

TEMPLATE_NAME = "ddp-template"  # the process name of the template, the scout and its backups
HANDSHAKE_FD = 4  # the keeper adopts the process that becomes the template over this descriptor
# Written to stdout and stderr at each backup. What follows the last one was printed by work that was thrown away.
OUTPUT_MARK = b"\0ddplaunch backup\0"


class Orders(Message):
    target: str
    is_module: bool
    rank_variables: list[str]  # the variables that differ between ranks or attempts
    arguments_differ: bool


class Fork(Message):
    """Asks for a fork. It carries the keeper's handshake, then a rank's stdout and stderr, or the store's socket."""

    settings: Settings
    env: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)


class ScoutReport(Message):
    libraries: list[str] = field(default_factory=list)  # none means that there is no template
    has_torch: bool = False  # torch is imported, perhaps through another library
    limit: str = ""  # why no more libraries were imported
    sources: dict[str, list[int]] = field(default_factory=dict)  # the script's files, with their fingerprints

    def is_current(self) -> bool:
        return all(fingerprint(path) == known for path, known in self.sources.items())


def fingerprint(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_mtime_ns, status.st_size]
