"""confined.py KERNEL COMMAND...: runs a command as if the kernel lacked some of the sandbox's means.

KERNEL is `all`, or any of `no_namespaces` (as in Docker), `no_listener` (as under gVisor) and `user` (not root), with `+`.
"""

import ctypes
import errno
import os
import struct
import subprocess
import sys
import tempfile

NUMBERS = {"x86_64": {"no_namespaces": 272, "no_listener": 317}, "aarch64": {"no_namespaces": 97, "no_listener": 277}}
libc = ctypes.CDLL(None)


def has_overlay():
    """Asked of the system's own tools, so that a fault of ours fails the tests and does not skip them."""
    script = "mkdir l u w && mount -t overlay o -o userxattr,lowerdir=l,upperdir=u,workdir=w l"
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        return not subprocess.run(["unshare", "-Urm", "sh", "-c", script], cwd=folder, capture_output=True).returncode


def forbid(number):
    code = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM), (0x06, 0, 0, 0x7FFF0000)]
    text = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", len(code), ctypes.addressof(text)), 0, 0) == 0


def become_a_user():
    """In a user namespace, where our files are still ours, and the command has no privilege."""
    uid, gid = os.getuid(), os.getgid()
    if uid == 0 and libc.unshare(0x10000000) == 0:
        for name, text in (("setgroups", "deny"), ("uid_map", f"1000 {uid} 1"), ("gid_map", f"1000 {gid} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)


if __name__ == "__main__":
    kernel = sys.argv[1].split("+")
    if "user" in kernel:
        become_a_user()
    for name, number in NUMBERS[os.uname().machine].items():
        if name in kernel:
            forbid(number)
    os.execvp(sys.argv[2], sys.argv[2:])
