"""Whether the first word is a script for the ranks, or a command that starts its ranks itself."""

import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from .command_names import COMMANDS

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")


def _as_program(path: str) -> list[str]:
    """Return the words that run this shell script or binary, or none for any other file."""
    try:
        with open(path, "rb") as file:
            head = file.read(256)
    except OSError:
        return []
    shebang = os.fsdecode(head[2:].partition(b"\n")[0]).split() if head.startswith(b"#!") else []
    is_pips_script = b"\n'''exec' " in head  # pip's scripts begin with /bin/sh if Python's path is long
    names_shell = any(os.path.basename(word) in _SHELLS for word in shebang) and not is_pips_script
    if not (names_shell or path.endswith((".sh", ".bash")) or head.startswith(b"\x7fELF")):
        return []
    path = path if os.sep in path else os.path.join(os.curdir, path)
    return [path] if head.startswith(b"\x7fELF") else [*(shebang or ["bash"]), path]


def command_in(flags: Mapping[str, Any], words: Sequence[str], *, has_nproc: bool) -> list[str]:
    """The command to run, or nothing if the words are a script and its arguments."""
    if not words or flags["module"] or flags["no_python"] or flags["run_path"]:
        return []
    first, *rest = words
    if first.endswith(".py") or os.path.exists(os.path.join(first, "__main__.py")):
        return []
    is_launcher = rest[:1] == ["-m"] and rest[1:2] in (["torch.distributed.run"], ["torch.distributed.launch"])
    if has_nproc and os.path.basename(first).startswith("python") and shutil.which(first) and not is_launcher:
        return []  # the slip of `--nproc 8 python train.py`
    if os.path.isfile(first):
        interpreter = os.path.basename(flags["python"] or os.environ.get("PYTHON_EXEC") or "python")
        program = _as_program(first) if interpreter.startswith("python") else []
        return [*program, *rest] if program else []
    is_slip = first in COMMANDS or os.path.exists(f"{first}.py")
    return list(words) if shutil.which(first) and not is_slip else []
