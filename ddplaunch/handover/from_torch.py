"""Runs a job in place of torch's `launch_agent`, where torchrun, accelerate and most other tools end."""

import contextlib
import os
import re
import signal
import sys
import tempfile
from typing import Any

from .client import run_job, tell_not_taken
from .order import Order

# torchrun's defaults say nothing of what the user wants, so a flag of ours may replace them.
_DEFAULTS = {
    "role": "default",
    "rdzv-id": "none",
    "shutdown-timeout": 30,
    "exit-barrier-timeout": 300,
    "signals-to-handle": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    "event-log-handler": "null",
}
_DEFAULT_RENDEZVOUS_TIMEOUT = 900


def _is_run_path(entrypoint: Any) -> bool:
    return getattr(entrypoint, "__name__", "") == "run_script_path"


def leaves_to_torch(order: Order, config: Any, entrypoint: Any) -> bool:
    if not (isinstance(entrypoint, str) or _is_run_path(entrypoint)):
        why = f"the entry point is a Python function, {getattr(entrypoint, '__name__', 'unnamed')}"
        fix = "To have it watched, call that function from a script, and run:  ddplaunch"
        fix += f" --nproc {config.nproc_per_node} SCRIPT"
    elif (logs := type(config.logs_specs).__name__) != "DefaultLogsSpecs":
        why, fix = f"the launcher has a plugin for its logs, {logs}", "To have them watched, leave out --logs-specs."
    else:
        return False
    tell_not_taken(order, f"{why}, so the ranks are left to torch, unwatched", fix)
    return True


def _rendezvous_flags(config: Any) -> dict[str, object]:
    conf = dict(config.rdzv_configs)
    if conf.get("timeout") == _DEFAULT_RENDEZVOUS_TIMEOUT:
        del conf["timeout"]
    flags: dict[str, object] = {"nnodes": f"{config.min_nodes}:{config.max_nodes}", "rdzv-id": config.run_id}
    if config.rdzv_backend == "static":
        host, _, port = config.rdzv_endpoint.rpartition(":")
        flags |= {"master-addr": host, "master-port": port, "node-rank": str(conf.pop("rank", 0))}
    elif (config.rdzv_backend, config.max_nodes) != ("c10d", 1):
        flags |= {"rdzv-backend": config.rdzv_backend, "rdzv-endpoint": config.rdzv_endpoint}
    if config.rdzv_backend != "static":
        flags["local-addr"] = config.local_addr
    return flags | {"rdzv-conf": ",".join(f"{key}={value}" for key, value in conf.items())}


def _streams(given: Any) -> str | int:
    return ",".join(f"{rank}:{int(std)}" for rank, std in given.items()) if isinstance(given, dict) else int(given)


def _log_flags(config: Any) -> dict[str, object]:
    logs = config.logs_specs
    folder = logs.root_log_dir
    if folder.startswith(os.path.join(tempfile.gettempdir(), "torchelastic_")):  # made by torch, as none was given
        with contextlib.suppress(OSError):
            os.rmdir(folder)
        folder = folder if os.path.exists(folder) else ""
    flags = {"log-dir": folder, "redirects": _streams(logs._redirects), "tee": _streams(logs._tee)}
    flags["local-ranks-filter"] = ",".join(map(str, sorted(logs._local_ranks_filter or ())))
    for stream in ("stdout", "stderr"):
        texts = getattr(config, f"duplicate_{stream}_filters", None) or ()
        flags[f"duplicate-{stream}-filters"] = ",".join(text.replace(",", ",,") for text in texts)
    return flags | {"log-line-prefix-template": config.log_line_prefix_template}


def flags_of(config: Any) -> dict[str, object]:
    """Return torch's LaunchConfig as flags of ours. Older versions of torch lack some of the settings."""
    numa = getattr(config, "numa_options", None)
    flags = {"nproc": config.nproc_per_node, "numa-binding": numa and numa.affinity_mode.value}
    for name in ("role", "max-restarts", "signals-to-handle", "event-log-handler", "virtual-local-rank"):
        flags[name] = getattr(config, name.replace("-", "_"), None)
    for name in ("shutdown-timeout", "exit-barrier-timeout"):
        seconds = getattr(config, name.replace("-", "_"), None)
        flags[name] = "0" if seconds == 0 else seconds  # `run_job` leaves out what is false
    flags |= _rendezvous_flags(config) | _log_flags(config)
    return {name: value for name, value in flags.items() if value != _DEFAULTS.get(name)}


def program_of(entrypoint: Any, args: list[Any]) -> tuple[dict[str, object], list[str]]:
    """Return the flags that say how to run the program, and its words."""
    # torch makes one `$` of two. Before `local_rank`, that is left to our own expansion.
    words = [re.sub(r"\$\$(?!\{?local_rank)", "$", str(word)) for word in args]
    if _is_run_path(entrypoint):
        return {"run-path": True, "python": sys.executable}, words
    if words[:2] == ["-u", "-m"]:
        return {"module": True, "python": entrypoint}, words[2:]
    if words[:1] == ["-u"] and entrypoint in (sys.executable, os.environ.get("PYTHON_EXEC")):
        return {"python": entrypoint}, words[1:]
    return {"no-python": True}, [entrypoint, *words]


def take_over(order: Order, config: Any, entrypoint: Any, args: list[Any]) -> dict[int, None]:
    kind, program = program_of(entrypoint, args)
    if code := run_job(order, flags_of(config) | kind, program, os.environ):
        raise _failure(program[0], code)
    first = int(config.rdzv_configs.get("rank", 0)) * config.nproc_per_node
    return dict.fromkeys(range(first, first + config.nproc_per_node))


def _failure(name: str, code: int) -> BaseException:
    """Return what torch would raise. It is a SystemExit too, so a tool that does not catch it shows no traceback."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

    if code == 128 + signal.SIGINT:
        show = sys.excepthook
        sys.excepthook = lambda kind, *rest: None if kind is KeyboardInterrupt else show(kind, *rest)
        return KeyboardInterrupt()  # a shell leaves its script only if the child dies of that signal

    class JobFailed(ChildFailedError, SystemExit):  # type: ignore[misc]
        pass

    failure = JobFailed(name, {0: ProcessFailure(local_rank=0, pid=0, exitcode=code, error_file="")})
    failure.args, failure.code = (f"{name} has failed with exit code {code}; ddplaunch says why",), code
    return failure
