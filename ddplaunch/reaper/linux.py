"""Linux's own system calls, and its files in /proc."""

import contextlib
import ctypes
import functools
import mmap
import os
import signal
import socket
import struct
from io import FileIO
from typing import NamedTuple

# This signal asks faulthandler for a stack. It is real-time, since scripts have their own uses for SIGUSR1 and 2.
DUMP_SIGNAL = signal.SIGRTMIN + 11

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 1, 15, 36, 37
_TCP_INFO_BYTES_RECEIVED = 128
_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    group: int
    started: int  # with the pid, an identity that is never reused


class Io(NamedTuple):
    read: int = 0
    written: int = 0


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int | bytes) -> None:
    _libc().prctl(option, ctypes.c_ulong(value) if isinstance(value, int) else value, 0, 0, 0)


def become_subreaper() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def has_subreapers() -> bool:
    """Whether the kernel supports child subreapers. gVisor did not before July 2023."""
    return not _libc().prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(ctypes.c_int()), 0, 0, 0)


def memory_file() -> int:
    """Make a memfd through libc: conda's Pythons, and others built for an old glibc, have no `os.memfd_create`."""
    fd: int = _libc().memfd_create(b"ddplaunch", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return fd


def has_signal_handler(signum: int) -> bool:
    """Whether this process handles the signal. Unlike `signal.getsignal`, this sees faulthandler's and C handlers."""
    action = (ctypes.c_ulong * 32)()  # a struct sigaction, which begins with the handler
    return not _libc().sigaction(signum, None, action) and action[0] not in (signal.SIG_DFL, signal.SIG_IGN)


def die_with_parent(parent: int, signum: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, signum)
    if os.getppid() != parent:
        os._exit(1)


def continue_when_parent_dies() -> None:
    """Ask for SIGCONT at the parent's death: a stopped process could not notice it, and nobody else would wake it."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def set_name(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode())


def signal_main_thread(pid: int, signum: int) -> None:
    if hasattr(_libc(), "tgkill"):
        _libc().tgkill(pid, pid, signum)


def read_text(path: str) -> str:
    """Read a small kernel file. Return "" if it is missing or not ours to read."""
    try:
        with FileIO(path) as file:  # not `open`, which a script may have mocked
            return file.readall().decode(errors="replace")
    except OSError:
        return ""


def _listing(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


@functools.cache
def has_proc() -> bool:
    """Whether /proc is there and ours. One that belongs to another pid namespace would describe strangers."""
    return os.path.realpath("/proc/self") == f"/proc/{os.getpid()}"


def _stat(folder: str) -> tuple[str, list[str]]:
    """Return a process's or thread's name, and the fields after it in its `stat`. Both are empty if it has gone."""
    head, _, tail = read_text(f"{folder}/stat").rpartition(") ")
    return head.partition("(")[2], tail.split()


def describe(pid: int) -> Process | None:
    name, fields = _stat(f"/proc/{pid}")
    if not (fields and has_proc()):
        return None
    return Process(pid, name, fields[0], int(fields[1]), int(fields[2]), int(fields[19]))


def is_main_thread_running(pid: int) -> bool:
    """Whether the main thread is running or ready to run."""
    return _stat(f"/proc/{pid}/task/{pid}")[1][:1] == ["R"]


def command_line(pid: int) -> list[str]:
    return read_text(f"/proc/{pid}/cmdline").split("\0")


def has_terminal(pid: int) -> bool:
    """Whether the process has a controlling terminal."""
    return _stat(f"/proc/{pid}")[1][4:5] not in ([], ["0"])


def threads(pid: int) -> list[str]:
    return _listing(f"/proc/{pid}/task")


@functools.cache
def _lists_children() -> bool:
    return os.path.exists("/proc/thread-self/children")


def all_pids() -> list[int]:
    return [int(name) for name in _listing("/proc") if name.isdigit()]


def has_variable(pid: int, assignment: str) -> bool:
    """Whether NAME=VALUE is in the environment that the process began with."""
    return assignment in read_text(f"/proc/{pid}/environ").split("\0")


def has_loaded(pid: int, library: str) -> bool:
    return f"/{library}" in read_text(f"/proc/{pid}/maps")


def maps_memory_file(pid: int) -> bool:
    """Whether the process has mapped a file that `memory_file` made."""
    return has_loaded(pid, "memfd:ddplaunch")


def children(pid: int) -> list[Process]:
    if _lists_children():
        lists = (read_text(f"/proc/{pid}/task/{thread}/children") for thread in threads(pid))
        pids = [int(child) for text in lists for child in text.split()]
    else:
        pids = all_pids()
    return [process for child in pids if (process := describe(child)) and process.parent == pid]


def send_signal(process: Process, signum: int) -> None:
    """Signal that very process, and not a later one with its pid."""
    with contextlib.suppress(OSError):
        if (now := describe(process.pid)) and now.started == process.started:
            os.kill(process.pid, signum)


def _field(text: str, name: str) -> str:
    return text.partition(name)[2].partition("\n")[0].strip()


def boot_time() -> int:
    return int(_field(read_text("/proc/stat"), "btime ") or "0")


def catches(pid: int, signum: int) -> bool | None:
    """Whether the process has a handler for the signal; None where the kernel does not tell, as in gVisor."""
    mask = _field(read_text(f"/proc/{pid}/status"), "SigCgt:")
    return bool(int(mask, 16) >> (signum - 1) & 1) if mask else None


def io(pid: int, *, thread: int | None = None) -> Io | None:
    text = read_text(f"/proc/{pid}/task/{thread}/io" if thread is not None else f"/proc/{pid}/io")
    if not text:
        return None
    # The first "char:" is rchar, which gVisor spelt so until 2026. read_bytes adds what is paged in through a map.
    read, paged_in, written = (int(_field(text, name) or "0") for name in ("char:", "read_bytes:", "wchar:"))
    return Io(read + paged_in, written)


def written_to_disk(pid: int) -> int:
    """Return the bytes that the process and its reaped children have written to disk, counted in whole pages."""
    return int(_field(read_text(f"/proc/{pid}/io"), "\nwrite_bytes:") or "0")


def main_thread_cpu_seconds(with_threads_named: str) -> float:
    ticks = 0
    for thread in threads(os.getpid()):
        name, fields = _stat(f"/proc/self/task/{thread}")
        if int(thread) == os.getpid() or name.startswith(with_threads_named):
            ticks += sum(map(int, fields[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")


def cpu_seconds(pid: int) -> float:
    """Return the process's CPU time. Of its children, only those that it has reaped count."""
    ticks = _stat(f"/proc/{pid}")[1][11:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def open_files(pid: int | str = "self") -> dict[int, str]:
    files = {}
    for name in _listing(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            files[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
    return files


def holds_a_file_lock() -> bool:
    """Whether this process holds one; True too where the kernel tells of no locks.

    Reading /proc/locks would take milliseconds, and hold up every lock on the host meanwhile.
    """
    files = (fd for fd, path in open_files().items() if path.startswith("/") and not path.startswith("/dev/shm/torch_"))
    return any("\nlock:" in read_text(f"/proc/self/fdinfo/{fd}") for fd in files) or not os.path.exists("/proc/locks")


def position_and_flags(pid: int, fd: int) -> tuple[int, int]:
    info = read_text(f"/proc/{pid}/fdinfo/{fd}")
    return int(_field(info, "pos:") or "0"), int(_field(info, "flags:") or "0", 8)


def rewritten_at(pid: int, fd: int) -> float | None:
    """Return when the descriptor's file last changed, if it is open for writing and not for appending."""
    _, flags = position_and_flags(pid, fd)
    with contextlib.suppress(OSError):
        if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
            return os.stat(f"/proc/{pid}/fd/{fd}").st_mtime
    return None


def tcp_bytes_received() -> dict[int, int]:
    """Return the bytes received on each TCP socket of this process, by descriptor. /proc/PID/io leaves them out."""
    totals = {}
    info = ctypes.create_string_buffer(_TCP_INFO_BYTES_RECEIVED + 8)
    for fd, target in open_files().items():
        size = ctypes.c_int(len(info))
        # libc is called directly, since a socket object's constructor may change the descriptor's blocking mode.
        if target.startswith("socket:") and not _libc().getsockopt(
            fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)
        ):
            totals[fd] = struct.unpack_from("Q", info, _TCP_INFO_BYTES_RECEIVED)[0]
    return totals


def peer(connection: socket.socket) -> tuple[int, int]:
    """The pid, as we number it, and the uid at the other end of a Unix socket. The pid is 0 if it is unknown."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return 0 if pid == os.getpid() else pid, uid  # gVisor gave the asker's own until November 2025


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory in our cgroup, if it tells."""
    for line in read_text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        root, name = ("/memory", "memory.oom_control") if controllers == "memory" else ("", "memory.events")
        if controllers in ("memory", ""):
            for folder in (path, ""):  # a container sees its own group at the root
                if count := _field(read_text(f"/sys/fs/cgroup{root}{folder}/{name}"), "oom_kill "):
                    return int(count)
    return None


def map_shared(fd: int, size: int, address: int) -> None:
    """Put the file in place of the pages at that address. Unlike Python's mmap, this keeps no descriptor."""
    call = _libc().mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    if call(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != address:
        raise OSError("mmap failed")
