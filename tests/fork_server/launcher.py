"""The real launcher, which uses the keeper and the scout that the server has forked ahead."""

import json
import os
import socket
import sys

from ddplaunch.cli import main as cli
from ddplaunch.protocol.settings import BOOT_VARIABLE
from ddplaunch.runtime.ranks.keeper_client import Child, KeeperClient

from . import messages


def fits_the_server(argv, env):
    settings = json.loads(env.get(BOOT_VARIABLE, "{}"))
    is_plain_scout = settings.get("role") == "template" and settings["level"] == "full"
    return is_plain_scout and not (settings["cpu"] or settings["rehearsal"]) and argv[1:3] == ["-u", "train.py"]


def main():
    del sys.path[0]
    keeper, *ends = json.loads(os.environ.pop("FORKED_AHEAD"))
    for fd in ends:
        os.set_inheritable(fd, False)
    to_keeper, to_scout = (socket.socket(fileno=fd) for fd in ends)
    real_posix_spawn, real_spawn = os.posix_spawn, KeeperClient.spawn

    def start_keeper(_, command, env, **__):
        os.posix_spawn = real_posix_spawn
        channel = int(command[-2])
        messages.send(to_keeper, {"command": command, "env": dict(env), "fds": [channel]}, [channel])
        return keeper

    def spawn(client, argv, env, fds, *others, **options):
        if BOOT_VARIABLE not in env or json.loads(env[BOOT_VARIABLE])["role"] == "store":
            return real_spawn(client, argv, env, fds, *others, **options)
        KeeperClient.spawn = real_spawn
        client._inherited.remove(keeper)
        with to_scout:
            if not fits_the_server(argv, env):
                return real_spawn(client, argv, env, fds, *others, **options)
            messages.send(to_scout, {"command": argv, "env": env, "fds": list(fds)}, list(fds.values()))
        return Child("scout")

    os.posix_spawn, KeeperClient.spawn = start_keeper, spawn
    cli.main()
