"""The server. It runs before its interpreter has begun the script, and each scout returns from here to begin it."""

import fcntl
import functools
import gc
import importlib
import json
import os
import signal
import socket
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec

from . import messages


def own(module):
    """In a rank the package has a private name."""
    return importlib.import_module(f"_ddplaunch.{module}")


def boot():
    package = ModuleSpec("_ddplaunch", None, is_package=True)
    package.submodule_search_locations = find_spec("ddplaunch").submodule_search_locations
    sys.modules["_ddplaunch"] = module_from_spec(package)
    scout = own("warmstart.scout").Scout
    channel, real_from_fd, real_begin = own("protocol.wire").Channel, own("protocol.wire").Channel.from_fd, scout.begin

    def from_fd(fd):  # the scout's first step after it has installed the probe
        channel.from_fd = real_from_fd
        serve()
        return real_from_fd(fd)

    def begin(self):
        self._libraries.append("torch")
        real_begin(self)

    channel.from_fd, scout.begin = from_fd, begin
    freezer = own("warmstart.freezer")
    freezer.Freezer = functools.partial(keeping_libraries, freezer.Freezer)
    sys.path.remove(own("protocol.settings").BOOT_FOLDER)
    own("rank.bootstrap").main(os.environ["_DDPLAUNCH_BOOT"])


def keeping_libraries(freezer, _):
    """Every rank leaves as a failed one does, without freeing torch, which would take longer than most jobs."""
    return freezer(lambda: True)


def serve():
    """Return only in a scout."""
    gc.disable()
    importlib.import_module("torch._dynamo")
    own("warmstart.template")
    linux = own("reaper.linux")
    usual_name = linux.read_text("/proc/self/comm").strip()
    linux.set_name("fork-server")
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    messages.send(requests, "ready")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, fds = messages.receive(requests)
        if request is None:
            os._exit(0)
        if not os.fork():
            break
        for fd in fds:
            os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    requests.close()
    if launcher := os.fork():
        report_on(launcher, socket.socket(fileno=fds[0]))
    linux.set_name(usual_name)
    os.close(fds[0])
    become_launcher(request, *fds[1:])


def report_on(launcher, client):
    messages.send(client, launcher)
    ending = os.waitid(os.P_PID, launcher, os.WEXITED | os.WNOWAIT)
    messages.send(client, ending.si_status if ending.si_code == os.CLD_EXITED else -ending.si_status)
    client.recv(1)
    os.waitpid(launcher, 0)
    os._exit(0)


def become_launcher(request, stdout, stderr):
    os.setsid()
    os.chdir(request["folder"])
    place({1: stdout, 2: stderr})
    (to_keeper, for_keeper), (to_scout, for_scout) = messages.pair(), messages.pair()
    if keeper := os.fork():
        ends = [to_keeper.fileno(), to_scout.fileno()]
        for fd in ends:
            os.set_inheritable(fd, True)
        os.execve(sys.executable, request["command"], request["env"] | {"FORKED_AHEAD": json.dumps([keeper, *ends])})
    to_keeper.close(), to_scout.close()
    own("reaper.linux").become_subreaper()  # the scout may leave an orphan before the keeper has started
    if os.fork():
        become_keeper(for_keeper)
    for_keeper.close()
    become_scout(for_scout)


def await_orders(connection):
    with connection:
        orders, fds = messages.receive(connection)
    if orders is None:
        os._exit(0)
    place(dict(zip(orders["fds"], fds, strict=True)))
    return orders


def place(fds):
    """Move each descriptor to the number that is its key."""
    moved = {target: fcntl.fcntl(fd, fcntl.F_DUPFD, 500) for target, fd in fds.items()}
    for fd in fds.values():
        os.close(fd)
    for target, fd in moved.items():
        os.dup2(fd, target)
        os.close(fd)


def become_keeper(connection):
    orders = await_orders(connection)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    os.execve(sys.executable, orders["command"], orders["env"])


def become_scout(connection):
    os.setsid()
    own("reaper.linux").die_with_parent(os.getppid())
    orders = await_orders(connection)
    os.environ.clear()
    os.environ.update(orders["env"])
    settings = own("protocol.settings").Settings(**json.loads(os.environ.pop("_DDPLAUNCH_BOOT")))
    if others := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
        os.environ["PYTHONPATH"] = others
    sys.orig_argv[:], sys.argv[:] = orders["command"], orders["command"][2:]
    own("debug_log").write_to(settings.debug_log)
    probe = own("rank.bootstrap").probe
    probe.connection.settings = settings
    probe.renew_parts()
