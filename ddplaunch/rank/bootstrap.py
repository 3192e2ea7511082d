"""The first code to run in each Python process that the launcher starts."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..wire import SERVICE_FD, Channel, Message, close_all, decode, dumps
from .settings import Settings

if TYPE_CHECKING:
    from .probe import Probe

probe: "Probe | None" = None  # what the public API looks for


def main(encoded_settings: str) -> None:
    settings = Settings(**json.loads(encoded_settings))
    if settings.role in ("rank", "child"):
        _try_to_watch(lambda: _install_probe(settings).start())
        return
    try:
        {"plan": _print_plan, "store": _serve_store, "template": _serve_template}[settings.role](settings)
    except BaseException as error:
        # Returning would run the user's script in a process that is not a rank.
        if isinstance(error, Exception):
            traceback.print_exc()
        os._exit(1)


def _try_to_watch(start_probe: Callable[[], None]) -> None:
    try:
        start_probe()
    except Exception as error:
        sys.stderr.write(f"ddplaunch: this rank runs unwatched; its probe failed to start: {error!r}\n")


def _install_probe(settings: Settings) -> "Probe":
    from .probe import Probe

    global probe
    probe = Probe(settings)
    return probe


def _print_plan(settings: Settings) -> None:
    from ..process.planner import make_plan

    kind, target = settings.arguments
    print(dumps(make_plan(target, is_module=kind == "module")), flush=True)
    os._exit(0)


def _serve_store(settings: Settings, listener: int = SERVICE_FD) -> None:
    from ..process.store import serve

    serve(listener)


def _serve_template(settings: Settings) -> None:
    from ..process.plan import Plan
    from ..process.template import Template, retell_the_rank

    dormant = _install_probe(settings)  # before the imports, as in a cold start
    channel = Channel.from_fd(SERVICE_FD)
    (orders,) = channel.receive(wait=True)
    request = Template(channel, decode(Plan, orders["plan"]), orders["rank_variables"]).serve()
    if request["settings"]["role"] == "store":
        with open(os.devnull, "w") as nothing:  # what the template prints is repeated for every rank
            os.dup2(nothing.fileno(), 1)
            os.dup2(nothing.fileno(), 2)
        _serve_store(settings, request["fds"][1])
    _take_rank(request)
    retell_the_rank()
    dormant.link.settings = Settings(**request["settings"])
    _try_to_watch(dormant.start)


def _take_rank(request: Message) -> None:
    _, stdout, stderr = request["fds"]
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    close_all([stdout, stderr])
    os.environ.update(request["env"])
    shared = len(sys.orig_argv) - len(sys.argv) + 1
    sys.argv[1:] = sys.orig_argv[shared:] = request["arguments"]
