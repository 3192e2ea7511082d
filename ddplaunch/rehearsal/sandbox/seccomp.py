"""A seccomp filter that holds each system call which could change a path, until a listener has answered.

Reading is not held. Once the listener has gone, every such call fails.
"""

import ctypes
import errno
import os
import struct

from . import libc

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Each call's numbers on x86-64 and on ARM64, what it does, and its arguments. Those are a letter each: d a descriptor,
# p a path that is followed to its end, l one whose last link is not, o open's flags, f AT_* flags, - anything else.
_CALLS = {
    "open": (2, None, "open", "po"),
    "openat": (257, 56, "open", "dpo"),
    "creat": (85, None, "open", "p"),
    "mkdir": (83, None, "mkdir", "l"),
    "mkdirat": (258, 34, "mkdir", "dl"),
    "mknod": (133, None, "make", "l"),
    "mknodat": (259, 33, "make", "dl"),
    "symlink": (88, None, "make", "-l"),
    "symlinkat": (266, 36, "make", "-dl"),
    "link": (86, None, "link", "ll"),
    "linkat": (265, 37, "link", "dldlf"),
    "rename": (82, None, "rename", "ll"),
    "renameat": (264, 38, "rename", "dldl"),
    "renameat2": (316, 276, "rename", "dldl"),
    "unlink": (87, None, "remove", "l"),
    "rmdir": (84, None, "remove", "l"),
    "unlinkat": (263, 35, "remove", "dl"),
    "truncate": (76, 45, "change", "p"),
    "chmod": (90, None, "change", "p"),
    "fchmod": (91, 52, "change", "d"),
    "fchmodat": (268, 53, "change", "dp"),
    "fchmodat2": (452, 452, "change", "dp-f"),
    "chown": (92, None, "change", "p"),
    "fchown": (93, 55, "change", "d"),
    "lchown": (94, None, "change", "l"),
    "fchownat": (260, 54, "change", "dp--f"),
    "utime": (132, None, "change", "p"),
    "utimes": (235, None, "change", "p"),
    "futimesat": (261, None, "change", "dp"),
    "utimensat": (280, 88, "change", "dp-f"),
    "setxattr": (188, 5, "change", "p"),
    "lsetxattr": (189, 6, "change", "l"),
    "fsetxattr": (190, 7, "change", "d"),
    "setxattrat": (463, 463, "change", "dpf"),
    "removexattr": (197, 14, "change", "p"),
    "lremovexattr": (198, 15, "change", "l"),
    "fremovexattr": (199, 16, "change", "d"),
    "removexattrat": (466, 466, "change", "dpf"),
}
# io_uring_setup and openat2 keep their flags where a filter cannot see them. Programs do without, as on older kernels.
_WITHHELD = (425, 437)
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}  # column, AUDIT_ARCH, seccomp's number
_FIRST_OF_X32 = 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in seccomp_data
_ALLOW, _NOTIFY, _MISSING = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 4, 8, 32


def _machine() -> tuple[int, int, int]:
    if (name := os.uname().machine) not in _MACHINES:
        raise OSError(errno.ENOSYS, f"the system calls of {name} are not known")
    return _MACHINES[name]


def held_calls() -> dict[int, tuple[str, str]]:
    """Map each held call's number on this machine to its action and the letters of its arguments."""
    column = _machine()[0]
    numbered = ((row[:2][column], row[2:]) for row in _CALLS.values())
    return {number: meaning for number, meaning in numbered if number is not None}


def _program() -> list[tuple[int, int, int, int]]:
    allow, notify, missing = ((_RETURN, 0, 0, result) for result in (_ALLOW, _NOTIFY, _MISSING))
    code = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _machine()[1]), missing]
    code += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _FIRST_OF_X32), missing]
    for number in _WITHHELD:
        code += [(_IF_EQUAL, 0, 1, number), missing]
    for number, (_, arguments) in held_calls().items():
        body = [notify]
        if "o" in arguments:
            body = [(_LOAD, 0, 0, _ARGUMENTS + 8 * arguments.index("o")), (_IF_ANY_BIT, 0, 1, _WRITING), notify, allow]
        code += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*code, allow]


def install() -> int:
    """Install the filter for this process and all its descendants. Return the listener's descriptor."""
    code = _program()
    text = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in code))
    program, number = struct.pack("HP", len(code), ctypes.addressof(text)), _machine()[2]
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    flags = _SPEC_ALLOW | _NEW_LISTENER
    try:
        return libc.call("syscall", number, _SET_MODE_FILTER, flags | _WAIT_KILLABLE_RECV, program)
    except OSError:  # before Linux 5.19
        return libc.call("syscall", number, _SET_MODE_FILTER, flags, program)
