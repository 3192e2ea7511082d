"""The entry point: picks the command, and turns errors into one line and an exit code."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import click

from ..errors import USAGE, LaunchError
from . import streams
from .command_names import COMMANDS
from .launch import COMPLETION_VARIABLE, launch


def _is_a_script(word: str) -> bool:
    """True if `logs` or `profile` names a script, which may be older than our command. A folder of logs is none."""
    settings = (
        os.environ.get(f"{prefix}_{name}", "") for prefix in ("DDPLAUNCH", "PET") for name in ("MODULE", "NO_PYTHON")
    )
    is_named_otherwise = any(setting.lower() not in ("", "0", "false", "no", "off") for setting in settings)
    is_there = os.path.isfile(word) or os.path.isfile(os.path.join(word, "__main__.py"))
    return word in ("logs", "profile") and (is_there or is_named_otherwise)


def _choose(words: list[str]) -> click.Command:
    if COMPLETION_VARIABLE in os.environ:
        typed = os.environ.get("COMP_WORDS", "").split()
        words = typed[1:] if os.environ.get("COMP_CWORD") != "1" else []
    if words[:1] and words[0] in COMMANDS and not _is_a_script(words[0]):
        from .commands import commands

        return commands
    return launch


def _explain(error: click.ClickException, words: list[str]) -> str:
    if not isinstance(error, click.BadParameter) or isinstance(error, click.MissingParameter) or not error.param:
        return error.format_message()
    param = error.param
    typed = any(word.split("=")[0] in param.opts for word in words)
    variables = [name for name in param.envvar or () if os.environ.get(name)] if not typed else []
    return f"{variables[0] if variables else param.get_error_hint(error.ctx)}: {error.message}"  # type: ignore[arg-type,unused-ignore]


def _obey_user(words: list[str]) -> int:
    return int(_choose(words).main(words, "ddplaunch", COMPLETION_VARIABLE, standalone_mode=False) or 0)


def _obey_launcher(words: list[str]) -> int:
    from ..reaper import linux
    from .handed_job import supervise

    linux.die_with_parent(int(words[0]), signal.SIGTERM)
    return supervise(launch, words[1:])


def _run(obey: Callable[[list[str]], int], words: list[str]) -> int:
    try:
        return obey(words)
    except click.ClickException as error:
        message, code = _explain(error, words), USAGE
    except LaunchError as error:
        message, code = str(error), error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return 128 + signal.SIGINT
    click.echo(f"ddplaunch: error: {message}", err=True)
    return code


def main_for_launcher() -> NoReturn:
    """Supervise in place of another launcher's ranks. The arguments are its pid, and its settings as flags."""
    main(_obey_launcher)


def main(obey: Callable[[list[str]], int] = _obey_user) -> NoReturn:
    # If stdin, stdout or stderr is closed, the next file opened would take its place.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it arrives ignored, the kernel discards exit codes
    if os.getpid() == 1:  # pid 1 gets no signal that it has no handler for
        signal.signal(signal.SIGTERM, lambda signum, _: os._exit(128 + signum))
    streams.guard()
    code = _run(obey, sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, LaunchError):  # each line was flushed, so a failure has been told
            stream.flush()
    os._exit(code)  # a thread may be stuck writing to a reader that has stalled
