"""The supervisor of a job that a launcher has handed over: that launcher's settings, with our flags on top."""

import os
import pickle
import signal
import sys
from dataclasses import replace
from typing import Any

import click
from click.core import ParameterSource

from ..errors import LaunchError
from ..handover.messages import Launch, LaunchEnded, ToRehearse, ask, call, stderr_identity
from ..handover.order import DEEPSPEED_MARK, Order
from ..job.ranks import ONLY_TORCHRUNS
from ..job.spec import JobSpec
from ..protocol.codec import dumps
from ..runtime.supervisor import Supervisor
from .build import build_spec

_PATHS = ("report", "debug_log", "log_dir")
_LEAD_TO_THE_STORE = ("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_RESTART_COUNT")


def _parse(parser: click.Command, words: list[str]) -> tuple[dict[str, Any], set[str]]:
    """The flags, and the names of those that were typed."""
    context = parser.make_context("ddplaunch", list(words))
    typed = {name for name in context.params if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    return dict(context.params), typed - {"words"}


def _as_typed(value: object) -> str:
    if isinstance(value, dict):  # --redirects or --tee, where the key -1 is every rank
        return ",".join(f"{key}:{item}".removeprefix("-1:") for key, item in value.items())
    return ":".join(map(str, value)) if isinstance(value, tuple | frozenset) else str(value)


def _merged_flags(parser: click.Command, order: Order, words: list[str]) -> dict[str, Any]:
    (flags, theirs), (own, typed) = _parse(parser, words), _parse(parser, order.words)
    for name in _PATHS:  # the command may have changed its folder
        own[name] = own[name] and os.path.join(order.folder, os.path.expanduser(own[name]))
        flags[name] = flags[name] if name in theirs else own[name]
    if own["notify"] and os.sep in own["notify"][0]:
        own["notify"] = (os.path.join(order.folder, own["notify"][0]), *own["notify"][1:])
    for name in sorted(typed):
        if name in theirs and own[name] != flags[name]:
            flag, ours, tools = name.replace("_", "-"), _as_typed(own[name]), _as_typed(flags[name])
            raise LaunchError(f"--{flag} {ours} contradicts the command, which asks for {tools}; leave out --{flag}")
        flags[name] = own[name]
    flags["cpu"] |= bool(order.shown_gpus)
    return flags | {"gpus": flags["gpus"] if "gpus" in theirs else None, "debug": "debug" in theirs}


def spec_of(parser: click.Command, order: Order, words: list[str], *, reads_pet: bool = False) -> JobSpec:
    """Build the spec in the launcher's environment. torchrun has read PET_*, and a tool may have overruled it."""
    is_deepspeeds = os.environ.pop(DEEPSPEED_MARK, None)
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("PET_") and not reads_pet}
    try:
        flags = _merged_flags(parser, order, words)
    except click.ClickException as error:
        raise LaunchError(f"a setting of the command's launcher cannot be honoured: {error.format_message()}") from None
    finally:
        os.environ.update(hidden)
    spec = build_spec(flags, flags["words"])
    if order.chosen_gpus and not set(spec.devices.entries) <= set(order.chosen_gpus):
        ours, tools = ",".join(order.chosen_gpus), ",".join(spec.devices.entries)
        raise LaunchError(f"--gpus has chosen {ours}, and the command has chosen {tools}; leave out --gpus")
    if order.terminal:
        spec = replace(spec, terminal=order.terminal, max_restarts=0)
    if is_deepspeeds and not spec.cpu:
        unset = [name for name in ONLY_TORCHRUNS if name not in os.environ]
        if spec.rendezvous.backend:  # the nodes meet in the store that the ranks then use
            unset = [name for name in unset if name not in _LEAD_TO_THE_STORE]
        rendezvous = replace(spec.rendezvous, serve_store=bool(spec.rendezvous.backend))
        spec = replace(spec, environment={**dict.fromkeys(unset), **spec.environment}, rendezvous=rendezvous)
    return spec


def supervise(parser: click.Command, words: list[str], *, reads_pet: bool = False) -> int:
    order = Order.inherited()
    order.leave_environment()
    sys.argv[1:] = order.words  # for the record and the report
    for signum in (signal.SIGINT, signal.SIGQUIT):  # a shell's `&` has them ignored, but the front passes them on
        signal.signal(signum, signal.SIG_DFL)
    front = call(order.socket)
    if order.is_rehearsal:
        try:
            pickled = pickle.dumps(spec_of(parser, order, words, reads_pet=reads_pet)).hex()
            ask(front, ToRehearse(os.getcwd(), dict(os.environ), pickled))
        except LaunchError as error:
            ask(front, ToRehearse("", {}, error=str(error), code=error.exit_code))
        raise LaunchError("--smoke and --check run on one node, and the command has started a launcher elsewhere")
    answer = ask(front, Launch(os.getpid(), words, stderr_identity()))
    if answer and answer.stop_signal:
        return 128 + answer.stop_signal
    try:
        spec = spec_of(parser, order, words, reads_pet=reads_pet)
        if answer:
            spec = replace(spec, scratch_parent=os.path.dirname(order.socket), defers_failure=answer.shares_stderr)
        supervisor = Supervisor(spec)
        code = supervisor.run()
    except LaunchError as error:
        ask(front, LaunchEnded(error.exit_code, error=str(error)))
        if answer and answer.shares_stderr:
            return error.exit_code
        raise
    ask(front, LaunchEnded(code, dumps(supervisor.report) if supervisor.report else ""))
    return code
