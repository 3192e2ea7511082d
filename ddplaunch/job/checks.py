"""What can be found wrong with a program before any rank starts."""

import contextlib
import difflib
import os
import shutil
import subprocess
import sys

from ..errors import NOT_EXECUTABLE, NOT_FOUND, LaunchError
from .ranks import expand
from .spec import Program

_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
# Looks at the top-level name only: finding a submodule would run its package.
_FIND_MODULE = "import importlib.util, sys; sys.exit(0 if importlib.util.find_spec(sys.argv[1]) else 127)"


def find_executable(name: str, what: str) -> str:
    if found := shutil.which(name):
        return found
    if os.sep in name and os.path.exists(name):
        raise LaunchError(f"{what} {name!r} is not an executable file", NOT_EXECUTABLE)
    nearby = f"; to run the file in this folder, write ./{name}" if os.path.isfile(name) else ""
    raise LaunchError(f"{what} {name!r} was not found{nearby}", NOT_FOUND)


def is_plain_interpreter(python: str) -> bool:
    """False for a wrapper such as a profiler or a shell script, which must be run once for each rank and no more."""
    path = os.path.realpath(shutil.which(python) or python)
    try:
        with open(path, "rb") as file:
            return file.read(2) != b"#!" and os.path.basename(path).lower().startswith("python")
    except OSError:
        return False


def check_program(program: Program, nproc: int) -> None:
    if program.kind == "executable":
        find_executable(program.target, "the program")
        return
    find_executable(program.python, "the interpreter")
    for target in dict.fromkeys(expand(program.target, local_rank) for local_rank in range(nproc)):
        if program.kind == "module":
            _check_module(target, program.python)
        elif not os.path.exists(target):
            raise LaunchError(f"the script {target!r} was not found{_suggestion(target)}", NOT_FOUND)
        elif not os.access(target, os.R_OK):
            raise LaunchError(f"the script {target!r} is not readable", NOT_EXECUTABLE)
        elif target.endswith((".sh", ".bash")) and is_plain_interpreter(program.python):
            raise LaunchError(f"{target!r} is a shell script; to run it as each rank, write: --no-python bash {target}")
        elif os.path.isdir(target) and not os.path.exists(os.path.join(target, "__main__.py")):
            raise LaunchError(f"{target!r} is a folder without a __main__.py", NOT_EXECUTABLE)


def _suggestion(target: str) -> str:
    if os.path.basename(target).startswith("python") and shutil.which(target):
        return f"; leave out {target!r}, or choose an interpreter with --python"
    if os.path.exists(f"{target}.py"):
        return f"; did you mean {target}.py?"
    folder, name = os.path.split(target)
    names = [] if folder else list(filter(shutil.which, _LAUNCHERS))
    with contextlib.suppress(OSError):
        names += [found for found in os.listdir(folder or os.curdir) if found.endswith((".py", ".sh"))]
    stems = {os.path.splitext(found)[0]: found for found in sorted(names, reverse=True)}  # all share the ending
    close = difflib.get_close_matches(os.path.splitext(name)[0], stems, 1, 0.7)
    return f"; did you mean {os.path.join(folder, stems[close[0]])}?" if close else ""


def _check_module(name: str, python: str) -> None:
    if name.endswith(".py") or os.sep in name or not name or name.startswith("."):
        raise LaunchError(f"-m takes a module name such as package.train, not {name!r}")
    if not has_module(name.split(".")[0], python):
        raise LaunchError(f"{python} has no module named {name!r}", NOT_FOUND)


def has_module(name: str, python: str) -> bool:
    """True if that Python finds the module. A wrapper is not asked, and is taken to have it."""
    if not is_plain_interpreter(python):
        return True
    search = subprocess.run([python, "-c", _FIND_MODULE, name], stdin=subprocess.DEVNULL, capture_output=True)
    return search.returncode != NOT_FOUND


def other_environment_warning() -> list[str]:
    active = os.environ.get("VIRTUAL_ENV")
    if active and os.path.realpath(active) != os.path.realpath(sys.prefix):
        return [
            f"the ranks run {sys.executable}, not the active environment's; for that, pass --python {active}/bin/python"
        ]
    return []
