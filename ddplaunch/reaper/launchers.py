"""Tells the ranks that torch's or DeepSpeed's own launcher has started from other processes."""

from collections.abc import Iterable

from . import linux

ERROR_FILE = "TORCHELASTIC_ERROR_FILE"


def find_launcher(processes: Iterable[linux.Process], own_error_file: str | None) -> list[str]:
    """Return the command of a launcher that has ranks among these processes, or an empty list.

    torch gives each rank a new error file, while a helper process only inherits one.
    """
    for process in processes:
        variables = dict(
            line.partition("=")[::2] for line in linux.read_text(f"/proc/{process.pid}/environ").split("\0")
        )
        if "LOCAL_RANK" in variables:
            parent = linux.command_line(process.parent)[:-1]
            if variables.get(ERROR_FILE, own_error_file) != own_error_file or "deepspeed.launcher.launch" in parent[:4]:
                return parent
    return []
