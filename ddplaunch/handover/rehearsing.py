"""`--smoke` and `--check` of a command: it runs once in the sandbox, up to its first job, which is then rehearsed.

The command is killed at that job: its overlay must be gone before the runs have theirs, and its own clean-up would
remove their files.
"""

import functools
import math
import os
import pickle
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace

from ..errors import LaunchError
from ..job.spec import JobSpec
from ..rehearsal import held_back
from ..rehearsal.held_back.notes import Notes
from ..rehearsal.sandbox.guard import Refusal
from ..rehearsal.stage import Stage
from ..rehearsal.stops import Stop
from ..runs.report import Report
from .front import Front
from .messages import ToRehearse
from .order import Order

_ENTER_FOLDER = "import os, sys; os.chdir(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"
_SERVING_TIME = 0.02


def first_job(spec: JobSpec, order: Order, command: Sequence[str], stage: Stage) -> JobSpec | Report:
    """Run the command up to its first job and return that job's spec, or a report if the command ends before it."""
    sandbox, stops = stage.sandbox, list[Stop]()
    handlers = {signum: signal.getsignal(signum) for signum in (signal.SIGTSTP, signal.SIGCHLD)}
    spec = replace(spec, scratch_parent=stage.folder)

    def refused(refusal: Refusal, thread: int) -> None:
        stops.append(Stop(refusal, thread, stage.folder))
        front.give_up()

    if sandbox:
        sandbox.on_refusal = refused
        wrapper = sandbox.wrapper([spec.debug_log] if spec.debug_log else [])
        order = order._replace(held_back=[stage.folder, sandbox.tmp])
        front = Front(spec, order, wrapper, functools.partial(sandbox.serve, _SERVING_TIME))
    else:
        front = Front(spec, order)
    result = front.run(command, {**sandbox.environment, **held_back.VARIABLES} if sandbox else {})
    for signum, handler in handlers.items():
        signal.signal(signum, handler)
    if sandbox:
        sandbox.end_run(math.inf)
        stage.held_back = Notes(stage.folder, sandbox.tmp).read()
    if front.to_rehearse and not (stops or result.not_taken or result.stop_signal):
        return _prepare(front.to_rehearse, spec, stage)
    verdict = result.own_verdict(must_watch=True)
    assert verdict  # no job has run
    if sandbox and stops:
        verdict = stops[0].verdict(Report(0, verdict), sandbox)
    return Report(verdict.exit_code, verdict)


def _prepare(job: ToRehearse, own: JobSpec, stage: Stage) -> JobSpec:
    if job.error:
        raise LaunchError(job.error, job.code)
    if stage.sandbox:
        stage.sandbox.keep_for_all_runs()
    if job.folder != os.getcwd():
        stage.inner_wrapper = [sys.executable, "-I", "-S", "-c", _ENTER_FOLDER, job.folder]
    spec: JobSpec = pickle.loads(bytes.fromhex(job.spec))
    environment = {**dict.fromkeys(os.environ), **job.environment, **spec.environment}
    logs = replace(spec.logs, directory=own.logs.directory)  # the launcher's own would be made outside the sandbox
    return replace(spec, environment=environment, logs=logs)
