"""The first code to run in each Python process that the launcher starts."""

import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import debug_log
from ..protocol.probe import ProbeFailed
from ..protocol.settings import Settings
from ..protocol.wire import SERVICE_FD, Channel, close_all

if TYPE_CHECKING:
    from ..protocol.template import Fork
    from ..warmstart.survey import Survey
    from .assembly import WatchedRank

probe: "WatchedRank | None" = None  # what the public API looks for


def main(encoded_settings: str) -> None:
    settings = Settings(**json.loads(encoded_settings))
    debug_log.write_to(settings.debug_log)
    if settings.role in ("rank", "child"):
        _try_to_watch(settings, lambda: _install_probe(settings).start())
        settings.pass_on()
        if settings.debugpy_port and settings.role == "rank":
            from ..probe.debugger import await_dap_client

            await_dap_client(settings.debugpy_port)
        return
    try:
        if settings.role == "store":
            _serve_store(SERVICE_FD)
        _send_scout(settings)
    except BaseException:
        # Returning would run the user's script in a process that is not a rank.
        debug_log.swallowed(f"starting the {settings.role}")
        os._exit(1)


def _try_to_watch(settings: Settings, start_probe: Callable[[], None]) -> None:
    try:
        start_probe()
    except Exception as error:
        debug_log.swallowed("starting the probe")
        try:
            channel = Channel.connect(settings.socket)
        except OSError:
            sys.stderr.write(f"ddplaunch: this rank runs unwatched; its probe failed to start: {error!r}\n")
            return
        channel.send(ProbeFailed(settings.attempt, settings.rank, repr(error)))
        channel.close()


def _install_probe(settings: Settings) -> "WatchedRank":
    from .assembly import WatchedRank

    global probe
    probe = WatchedRank(settings)
    probe.install()
    return probe


def _serve_store(listener: int) -> None:
    from ..cluster.store import serve

    serve(listener)


def _send_scout(settings: Settings) -> None:
    from ..protocol.template import Orders
    from ..warmstart.freezer import Freezer
    from ..warmstart.randomness import Randomness
    from ..warmstart.scout import Scout
    from ..warmstart.template import Template, retell_the_rank

    freezer = Freezer(lambda: bool(probe and probe.parts.endings.has_failed))
    dormant = _install_probe(settings)  # before the imports, as in a cold start
    channel = Channel.from_fd(SERVICE_FD)
    orders = channel.receive(wait=True)[0]
    assert isinstance(orders, Orders)
    randomness = Randomness(dormant.patcher.imports.after)
    template = Template(channel, randomness, freezer)

    def serve(why_scout_ended: str, libraries: list[str], found: "Survey") -> None:
        request = template.serve(why_scout_ended, libraries, found)
        if request.settings.role == "store":
            with open(os.devnull, "w") as nothing:  # what the template prints is repeated for every rank
                os.dup2(nothing.fileno(), 1)
                os.dup2(nothing.fileno(), 2)
            template.await_adoption(request)
            _serve_store(request.fds[1])
        _take_rank(request, orders.arguments_differ)
        retell_the_rank()
        template.await_adoption(request)
        dormant.connection.settings = request.settings
        _try_to_watch(request.settings, dormant.start)

    Scout(orders, randomness, serve).begin()


def _take_rank(request: "Fork", arguments_differ: bool) -> None:
    _, stdout, stderr = request.fds
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    close_all([stdout, stderr])
    os.environ.update(request.env)
    if arguments_differ:
        own = len(request.arguments)
        sys.argv[1 : own + 1] = sys.orig_argv[-own:] = request.arguments
