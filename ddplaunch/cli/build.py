"""From parsed flags to a checked JobSpec."""

import contextlib
import difflib
import math
import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..checks.catalog import BY_EXPERIMENT, MISTAKES
from ..cluster import slurm
from ..durations import parse_duration
from ..errors import NOT_FOUND, LaunchError
from ..job.checks import check_program, other_environment_warning
from ..job.spec import STDERR, STDOUT, JobSpec, Logs, Program
from ..protocol.cluster import RendezvousSettings, SlurmJob
from ..words import count, number_ranges
from . import debugging, hardware, values
from .command_names import COMMANDS
from .first_word import with_python_as_flag
from .topology import rendezvous_from

_UNSUPPORTED_VARIABLES = {
    "TORCHELASTIC_ENABLE_FILE_TIMER": "use ddplaunch.phase(name, timeout) instead",
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": "use --hang-timeout instead",
    "TORCHELASTIC_HEALTH_CHECK_PORT": "use `ddplaunch ps --json` instead",
}


def build_spec(flags: Mapping[str, Any], words: Sequence[str]) -> JobSpec:
    warnings = [
        f"{name} has no effect here; {instead}"
        for name, instead in _UNSUPPORTED_VARIABLES.items()
        if os.environ.get(name, "0") != "0"
    ]
    _check_probe_level(flags)
    real_ranks = flags["nproc"] if isinstance(flags["nproc"], int) else 0
    flags, words = with_python_as_flag(_with_smoke(_with_checks(flags)), words)
    program = _program(flags, words, warnings)
    shutdown_timeout = _duration(flags["shutdown_timeout"], "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    rendezvous = rendezvous_from(flags, warnings)
    exit_barrier_timeout = _exit_barrier_timeout(flags["exit_barrier_timeout"], rendezvous, warnings)
    if flags["cpu"]:
        visible = hardware.no_gpus()
    else:
        visible = hardware.find_visible(flags["gpus"], virtual_local_rank=flags["virtual_local_rank"])
    nproc = hardware.count_ranks(flags, visible, warnings)
    check_program(program, nproc)
    environment = hardware.environment_from(flags, visible, warnings)
    devices = hardware.devices_from(flags, visible, nproc)
    logs, report_path = _logs(flags, nproc, warnings), _report_path(flags["report"])
    if flags["nccl_p2p"] == "auto" and not flags["dry_run"]:
        hardware.try_p2p(visible, nproc, program.python, environment, warnings)
    terminal = debugging.terminal_for_debugger(warnings) if flags["debug"] else ""
    if flags["debugpy"]:
        rank, port = flags["debugpy"]
        debugging.check_debugpy(rank, port, program, nproc if rendezvous.max_nodes == 1 else None)
    if flags["check"] and rendezvous.max_nodes > 1:
        raise LaunchError("--check runs on one node; leave out --nnodes")
    slurm_job = None if flags["smoke"] or flags["check"] else slurm.current_job(os.environ, words)
    requeue, restart_arguments = _requeue(flags, slurm_job, warnings), flags["restart_args"] or ()
    if slurm_job and slurm_job.requeues:  # then even our first attempt is a later one
        program, restart_arguments = replace(program, arguments=program.arguments + restart_arguments), ()
    is_resumed = slurm_job or flags["max_restarts"] or "resume" in (flags["check"] or ())
    if flags["restart_args"] and not is_resumed and rendezvous.min_nodes == rendezvous.max_nodes:
        warnings.append("--restart-args has no effect without --max-restarts")
    if flags["notify"] and not shutil.which(flags["notify"][0]):
        warnings.append("--notify will fail: its program was not found")
    return JobSpec(
        program=program,
        nproc=nproc,
        environment=environment,
        rendezvous=rendezvous,
        logs=logs,
        devices=devices,
        role=flags["role"],
        start=flags["start"],
        probe=flags["probe"],
        debug_log=_debug_log_path(flags["debug_log"]),
        hang_timeout=flags["hang_timeout"],
        on_nan=flags["on_nan"] or JobSpec.on_nan,
        nan_patience=flags["nan_patience"] or JobSpec.nan_patience,
        trace_nan_from=_trace_nan_from(flags),
        cpu=flags["cpu"],
        max_steps=flags["max_steps"] or 0,
        smoke=flags["smoke"] and not flags["check"],
        checks=flags["check"] or (),
        sandbox=not flags["no_sandbox"],
        real_ranks=real_ranks,
        stops_at=[kind for kind in MISTAKES if flags["strict"] and not any(kind in kinds for kinds in flags["allow"])],
        allows=[kind for kinds in flags["allow"] for kind in kinds],
        requires=[kind for kinds in flags["require"] for kind in kinds],
        terminal=terminal,
        debugpy=flags["debugpy"],
        name=flags["name"] or "",
        notify=flags["notify"] or (),
        restart_arguments=restart_arguments,
        max_restarts=0 if terminal else flags["max_restarts"],
        restart_on_nan=flags["restart_on_nan"],
        slurm_job=slurm_job,
        requeue=requeue,
        shutdown_timeout=JobSpec.shutdown_timeout if shutdown_timeout is None else shutdown_timeout,
        outwaits_saves=shutdown_timeout is None,
        leftover_timeout=flags["leftover_timeout"],
        exit_barrier_timeout=exit_barrier_timeout,
        stop_signals=[signum for signum in flags["signals_to_handle"] if not (requeue and signum == signal.SIGUSR1)],
        tick=max(min(flags["monitor_interval"] or JobSpec.tick, JobSpec.tick), 0.05),
        nccl_logs=bool(flags["nccl_debug"]) and "NCCL_DEBUG_FILE" not in environment,
        report_path=report_path,
        warnings=tuple(warnings),
    )


def _requeue(flags: Mapping[str, Any], job: SlurmJob | None, warnings: list[str]) -> bool:
    if not flags["requeue"] or flags["smoke"] or flags["check"]:
        return False
    if job is None:
        warnings.append("--requeue has no effect outside a Slurm job")
    elif not shutil.which("scontrol"):
        warnings.append("--requeue has no effect: scontrol was not found, so this job will end at its time limit")
    else:
        return True
    return False


def _with_checks(flags: Mapping[str, Any]) -> Mapping[str, Any]:
    checks = flags["check"] or ()
    for kind, check in BY_EXPERIMENT.items():
        if check not in checks and any(kind in kinds for kinds in flags["require"]):
            raise LaunchError(f"--require {kind} needs --check {check}")
    if not checks:
        return flags
    if flags["max_steps"]:
        raise LaunchError("--check decides itself how far each run goes; leave out --max-steps")
    checks = ("smoke", *(name for name in checks if name != "smoke")) if flags["smoke"] else checks
    nproc = flags["nproc"] if isinstance(flags["nproc"], int) else 2
    needed, is_cpu = max(nproc, 2 if "scaling" in checks else 1), flags["cpu"] or flags["smoke"]
    if not is_cpu:
        visible = hardware.find_visible(flags["gpus"], virtual_local_rank=flags["virtual_local_rank"])
        is_cpu = not visible.is_known or len(visible.devices) < needed
    return {
        **flags,
        "check": checks,
        "cpu": is_cpu,
        "nproc": min(nproc, 2) if is_cpu else nproc,
        "strict": flags["strict"] or "smoke" in checks,
        "max_restarts": 0,
    }


def _with_smoke(flags: Mapping[str, Any]) -> Mapping[str, Any]:
    if flags["smoke"]:
        flags = {**flags, "cpu": True, "strict": True, "nproc": flags["nproc"] or 2}
    if flags["cpu"]:  # the rest of a command for GPUs may stay as it is
        nproc = 2 if flags["nproc"] in ("gpu", "auto") else flags["nproc"] or len(flags["gpus"] or ()) or None
        for_gpus = dict.fromkeys(("gpus", "numa_binding", "nccl_p2p"))
        flags = {**flags, **for_gpus, "nproc": nproc, "set_device": False, "virtual_local_rank": False}
    return flags


def _trace_nan_from(flags: Mapping[str, Any]) -> int | None:
    start: int | None = 0 if flags["trace_nan"] and flags["trace_nan_from"] is None else flags["trace_nan_from"]
    if start is not None and flags["on_nan"] == "ignore":
        raise LaunchError("--trace-nan cannot work with --on-nan ignore; to let the job go on, pass --on-nan warn")
    return start


def _check_probe_level(flags: Mapping[str, Any]) -> None:
    need_hooks = {"--on-nan skip": flags["on_nan"] == "skip", "--set-device": flags["set_device"]}
    need_hooks |= {
        f"--{name}".replace("_", "-"): flags[name]
        for name in ("smoke", "check", "cpu", "max_steps", "strict", "require", "debug", "requeue")
    }
    need_hooks["--trace-nan"] = flags["trace_nan"] or flags["trace_nan_from"] is not None
    need_a_probe = {
        "--hang-timeout": flags["hang_timeout"] not in (None, math.inf),
        f"--on-nan {flags['on_nan']}": flags["on_nan"] in ("stop", "warn"),
        "--nan-patience": flags["nan_patience"] is not None,
        "--restart-on-nan": flags["restart_on_nan"],
        "--debugpy": flags["debugpy"] is not None,
        "--start warm": flags["start"] == "warm",
    }
    level = flags["probe"]
    for needs, enough in ((need_hooks, ("full",)), (need_a_probe, ("basic", "full"))):
        for flag, is_given in needs.items():
            if is_given and level not in enough:
                raise LaunchError(f"{flag} needs --probe {' or '.join(enough)}, and cannot work with --probe {level}")


def _program(flags: Mapping[str, Any], words: Sequence[str], warnings: list[str]) -> Program:
    if not words:
        raise LaunchError("no script was given; try: ddplaunch --nproc 8 train.py (or --help)")
    if flags["module"] and flags["no_python"] and not flags["run_path"]:
        raise LaunchError("-m and --no-python exclude each other")
    kinds = {"run_path": flags["run_path"], "executable": flags["no_python"], "module": flags["module"], "script": True}
    kind = next(kind for kind, chosen in kinds.items() if chosen)
    python = flags["python"] or (kind in ("script", "module") and os.environ.get("PYTHON_EXEC"))
    if not python and kind != "executable":
        warnings += other_environment_warning()
    target, *arguments = words
    if kind == "script" and not os.path.exists(target) and not os.path.exists(f"{target}.py"):
        _refuse_mistyped_command(target)
    # torchrun drops a `--` that follows the script, and commands written for it have one there.
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    return Program(kind, target, tuple(arguments), os.path.expanduser(python or sys.executable))


def _refuse_mistyped_command(word: str) -> None:
    meant = {name: name for name in COMMANDS} | {"help": "--help", "status": "ps", "list": "ps"}
    if word.isalpha() and (close := difflib.get_close_matches(word.lower(), meant, 1, 0.8)):
        advice = "commands come before any flag" if word in COMMANDS else f"did you mean `ddplaunch {meant[close[0]]}`?"
        raise LaunchError(f"the script {word!r} was not found; {advice}", NOT_FOUND)


def _logs(flags: Mapping[str, Any], nproc: int, warnings: list[str]) -> Logs:
    if flags["logs_specs"] not in (None, "default"):
        raise LaunchError(
            f"--logs-specs {flags['logs_specs']} cannot be honoured: such plugins need torch in the launcher"
        )
    filters = {STDOUT: flags["duplicate_stdout_filters"], STDERR: flags["duplicate_stderr_filters"]}
    if any(filters.values()) and not any((flags["tee"] or {}).values()):
        warnings.append("--duplicate-stdout-filters and --duplicate-stderr-filters have no effect without --tee")
    for name in ("tee", "redirects", "local_ranks_filter"):
        if absent := number_ranges(rank for rank in flags[name] or () if rank >= nproc):
            flag = name.replace("_", "-")
            warnings.append(f"--{flag} names local rank {absent}, but this node has {count(nproc, 'rank')}, from 0")
    directory = os.path.expanduser(flags["log_dir"]) if flags["log_dir"] else None
    if directory and os.path.isfile(directory):
        raise LaunchError(f"--log-dir takes a folder, and {flags['log_dir']} is a file")
    return Logs(
        directory=directory,
        redirects=flags["redirects"] or {},
        tee=flags["tee"] or {},
        shown_ranks=flags["local_ranks_filter"] or frozenset(),
        filters={stream: values.substrings(text or "") for stream, text in filters.items()},
        prefix=False if flags["no_prefix"] else flags["prefix"] or None,
        template=flags["log_line_prefix_template"] or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", ""),
        events=flags["event_log_handler"] == "console",
    )


def _duration(given: float | None, variable: str) -> float | None:
    """torchrun reads such a variable only if neither the flag nor its PET_ variable is given."""
    text = os.environ.get(variable)
    try:
        return parse_duration(text) if given is None and text else given
    except ValueError as problem:
        raise LaunchError(f"{variable}: {problem}") from None


def _exit_barrier_timeout(given: float | None, rendezvous: RendezvousSettings, warnings: list[str]) -> float:
    seconds = _duration(given, "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT")
    if given is not None and rendezvous.max_nodes == 1:
        warnings.append("--exit-barrier-timeout has no effect on one node")
    if seconds is None or seconds == math.inf or rendezvous.max_nodes == 1:
        return math.inf
    if rendezvous.backend not in values.BACKENDS:
        warnings.append(
            f"--exit-barrier-timeout has no effect with the {rendezvous.backend} backend, "
            "whose store any node may be serving"
        )
        return math.inf
    return seconds


def _debug_log_path(given: str | None) -> str:
    if not given:
        return ""
    if given.endswith(".py"):  # taken for a switch, the flag has swallowed the script's name
        raise LaunchError(f"--debug-log takes a path to write, and {given} is a script; try debug.log")
    path = os.path.abspath(os.path.expanduser(given))
    try:
        open(path, "a").close()
    except OSError as error:
        raise LaunchError(f"--debug-log {given} cannot be written: {error.strerror}") from None
    return path


def _report_path(given: str | None) -> str | None:
    """Check the report's path now, so that the job's end is not the first to find out."""
    if not given:
        return None
    path = os.path.abspath(os.path.expanduser(given))
    if os.path.isdir(path):
        raise LaunchError(f"--report {given} is a folder; name a file")
    if _holds_something_else(path):
        raise LaunchError(f"--report takes a path to write, and {given} exists and is not a report; try report.json")
    folder = os.path.dirname(path)
    if not os.access(path if os.path.exists(path) else folder, os.W_OK) or not os.path.isdir(folder):
        raise LaunchError(f"--report {given} cannot be written: {folder} is missing or read-only")
    return path


def _holds_something_else(path: str) -> bool:
    """True if the file is no report. If the user takes `--report` for a switch, it swallows the script's name."""
    if path.endswith(".json") or path.startswith(("/dev/", "/proc/")) or not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(100).lstrip()[:1] not in (b"", b"{")
    return False
