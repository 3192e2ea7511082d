"""Hosts in network namespaces of the tests' own making, on a bridge that leads nowhere else."""

import contextlib
import os
import subprocess
import time

from harness import DDPLAUNCH


class Network:
    def __init__(self, lab):
        self.lab = lab
        self.switch, *self.hosts = (f"ddplaunch{os.getpid()}-{name}" for name in ("switch", 0, 1, 2))

    @contextlib.contextmanager
    def built(self):
        commands = [
            f"netns add {self.switch}",
            f"-n {self.switch} link add br0 type bridge",
            f"-n {self.switch} link set br0 up",
        ]
        for node, host in enumerate(self.hosts):
            commands += [
                f"netns add {host}",
                f"-n {host} link add eth0 type veth peer name port{node} netns {self.switch}",
                f"-n {self.switch} link set port{node} master br0 up",
                f"-n {host} address add 10.77.0.{node + 1}/24 dev eth0",
                f"-n {host} link set eth0 up",
                f"-n {host} link set lo up",
            ]
        try:
            for command in commands:
                subprocess.run(["ip", *command.split()], check=True)
            yield self
        finally:
            for name in (self.switch, *self.hosts):
                subprocess.run(["ip", "netns", "delete", name])

    def launch(self, node, *words, names="", program=DDPLAUNCH, **options):
        """`names` is that host's /etc/hosts. No name server can be reached from it."""
        hosts = self.lab.write(f"127.0.0.1 localhost\n{names}\n", f"hosts{node}")
        setup = f'hostname host{node} && mount --bind {hosts} /etc/hosts && exec "$@"'
        inside = ["ip", "netns", "exec", self.hosts[node], "unshare", "--uts", "--mount", "sh", "-c", setup, "sh"]
        return self.lab.start(*words, launcher=[*inside, program], **options)

    def nft(self, node, rules):
        subprocess.run(["ip", "netns", "exec", self.hosts[node], "nft", "-f", "-"], input=rules, text=True, check=True)
        return time.monotonic()
