"""From parsed flags to a checked JobSpec."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ..durations import parse_duration
from ..errors import LaunchError
from ..job.checks import check_program, other_environment_warning
from ..job.spec import STDERR, STDOUT, JobSpec, Logs, Program
from . import hardware, values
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
    program = _program(flags, words, warnings)
    rendezvous = rendezvous_from(flags, warnings)
    visible = hardware.find_visible(flags["gpus"])
    nproc = hardware.count_ranks(flags, visible, warnings)
    check_program(program, nproc)
    environment = hardware.environment_from(flags, visible, warnings)
    devices = hardware.devices_from(flags, visible, nproc)
    logs, report_path = _logs(flags, warnings), _report_path(flags["report"])
    if flags["nccl_p2p"] == "auto" and not flags["dry_run"]:
        hardware.test_p2p(visible, nproc, program.python, environment, warnings)
    return JobSpec(
        program=program,
        nproc=nproc,
        environment=environment,
        rendezvous=rendezvous,
        logs=logs,
        devices=devices,
        role=flags["role"],
        start=flags["start"],
        hang_timeout=flags["hang_timeout"],
        on_nan=flags["on_nan"],
        nan_patience=flags["nan_patience"],
        max_restarts=flags["max_restarts"],
        restart_on_nan=flags["restart_on_nan"],
        shutdown_timeout=_shutdown_timeout(flags["shutdown_timeout"]),
        stop_signals=flags["signals_to_handle"],
        tick=max(min(flags["monitor_interval"] or JobSpec.tick, JobSpec.tick), 0.05),
        nccl_logs=bool(flags["nccl_debug"]) and "NCCL_DEBUG_FILE" not in environment,
        report_path=report_path,
        warnings=tuple(warnings),
    )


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
    # torchrun drops this one, and commands written for it have it there.
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    return Program(kind, target, tuple(arguments), os.path.expanduser(python or sys.executable))


def _logs(flags: Mapping[str, Any], warnings: list[str]) -> Logs:
    if flags["logs_specs"] not in (None, "default"):
        raise LaunchError(
            f"--logs-specs {flags['logs_specs']} cannot be honoured: such plugins need torch in the launcher"
        )
    filters = {STDOUT: flags["duplicate_stdout_filters"], STDERR: flags["duplicate_stderr_filters"]}
    if any(filters.values()) and not any((flags["tee"] or {}).values()):
        warnings.append("--duplicate-stdout-filters and --duplicate-stderr-filters have no effect without --tee")
    return Logs(
        directory=os.path.expanduser(flags["log_dir"]) if flags["log_dir"] else None,
        redirects=flags["redirects"] or {},
        tee=flags["tee"] or {},
        shown_ranks=flags["local_ranks_filter"] or frozenset(),
        filters={stream: values.substrings(text or "") for stream, text in filters.items()},
        prefix=False if flags["no_prefix"] else flags["prefix"] or None,
        template=flags["log_line_prefix_template"] or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", ""),
        events=flags["event_log_handler"] == "console",
    )


def _shutdown_timeout(given: float | None) -> float:
    try:
        return parse_duration(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or "30") if given is None else given
    except ValueError as problem:
        raise LaunchError(f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT: {problem}") from None


def _report_path(given: str | None) -> str | None:
    """Checked now, so that the job's end is not the first to find out."""
    if not given:
        return None
    path = os.path.abspath(os.path.expanduser(given))
    if os.path.isdir(path):
        raise LaunchError(f"--report {given} is a folder; name a file")
    folder = os.path.dirname(path)
    if not os.access(path if os.path.exists(path) else folder, os.W_OK) or not os.path.isdir(folder):
        raise LaunchError(f"--report {given} cannot be written: {folder} is missing or read-only")
    return path
