"""Whether the first word is a script for the ranks, or a command that starts its ranks itself."""

import itertools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from .command_names import COMMANDS

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.", "deepspeed.")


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


def _is_python(word: str) -> bool:
    has_its_name = re.fullmatch(r"python[\d.]*t?", os.path.basename(word))
    return bool(has_its_name and shutil.which(word)) and not os.path.exists(os.path.join(word, "__main__.py"))


def _after_python(words: Sequence[str]) -> list[str]:
    """Return what follows the interpreter, without a leading -u, which every rank gets anyway."""
    return list(itertools.dropwhile(lambda word: word == "-u", words[1:]))


def _python_runs_a_launcher(words: Sequence[str]) -> bool:
    match _after_python(words):
        case ["-m", module, *_]:
            return module.startswith(_LAUNCHER_MODULES)
        case [script, *_]:
            return os.path.basename(script) in _LAUNCHERS
    return False


def with_python_as_flag(flags: Mapping[str, Any], words: Sequence[str]) -> tuple[Mapping[str, Any], Sequence[str]]:
    """Read `python train.py` as `--python python train.py`. Return any other flags and words unchanged."""
    is_decided = flags["module"] or flags["no_python"] or flags["run_path"] or flags["python"]
    if is_decided or not words or not _is_python(words[0]):
        return flags, words
    match _after_python(words):
        case ["-m", *rest]:
            return {**flags, "python": words[0], "module": True}, rest
        case [option, *_] if option.startswith("-"):  # such as -O or -X, for which we have no flag
            return {**flags, "no_python": True}, words
        case rest:
            return {**flags, "python": words[0]}, rest


def command_in(flags: Mapping[str, Any], words: Sequence[str], *, has_nproc: bool) -> list[str]:
    """The command to run, or nothing if the words are a script and its arguments."""
    if not words or flags["module"] or flags["no_python"] or flags["run_path"]:
        return []
    first, *rest = words
    if first.endswith(".py") or os.path.exists(os.path.join(first, "__main__.py")):
        return []
    if has_nproc and _is_python(first) and not _python_runs_a_launcher(words):
        return []  # `--nproc 8 python train.py` asks for eight of that
    if os.path.isfile(first):
        interpreter = os.path.basename(flags["python"] or os.environ.get("PYTHON_EXEC") or "python")
        program = _as_program(first) if interpreter.startswith("python") else []
        return [*program, *rest] if program else []
    is_slip = first in COMMANDS or os.path.exists(f"{first}.py")
    return list(words) if shutil.which(first) and not is_slip else []
