"""A mount namespace with an overlay over the working folder, whose upper layer takes all that is written there."""

import os

from . import libc

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x80000
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # a user namespace must keep them; mount's are the same bits
KERNELS_FOLDERS = ("/proc/", "/sys/", "/dev/")


def mounted() -> dict[str, str]:
    """Return the type of file system at each mount point."""
    with open("/proc/self/mounts", "rb") as table:
        rows = [line.split() for line in table]
    return {os.fsdecode(row[1].decode("unicode_escape").encode("latin-1")): row[2].decode() for row in rows}


def unshare_as_root() -> None:
    """Root needs no user namespace, in which other users' files would be out of its reach."""
    libc.call("unshare", _CLONE_NEWNS)


def _unshare() -> None:
    uid, gid = os.geteuid(), os.getegid()
    try:
        unshare_as_root()
    except PermissionError:
        libc.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    libc.call("mount", "none", "/", None, _MS_REC | _MS_SLAVE, None)


def _escaped(path: str) -> str:
    return "".join(f"\\{character}" if character in "\\,:" else character for character in path)


def enter_overlay(upper: str, work: str, passages: list[str]) -> None:
    """Put an overlay over the working folder. `passages` are paths that stay real, even inside that folder."""
    folder = os.getcwd()
    _unshare()
    handles = {path: os.open(path, os.O_PATH) for path in sorted(passages) if os.path.exists(path)}
    layers = f"lowerdir={_escaped(folder)},upperdir={_escaped(upper)},workdir={_escaped(work)}"
    try:  # without `volatile`, unmounting would wait until the whole disk is synced
        libc.call("mount", "overlay", folder, "overlay", 0, f"{layers},userxattr,index=off,volatile")
    except OSError:  # a kernel that only imitates Linux, such as gVisor's, knows fewer options
        libc.call("mount", "overlay", folder, "overlay", 0, f"{layers},userxattr")
    for path, handle in handles.items():
        libc.call("mount", f"/proc/self/fd/{handle}", path, None, _MS_BIND | _MS_REC, None)
        os.close(handle)
    os.chdir(folder)


def seal(passages: list[str]) -> None:
    """Make the mounts outside the working folder and `passages` read-only, for when no filter can guard them."""
    writable = (*KERNELS_FOLDERS, *(path + "/" for path in (os.getcwd(), *passages)))
    for point in mounted():
        if not (point + "/").startswith(writable) and os.path.exists(point):
            flags = os.statvfs(point).f_flag & _LOCKED_FLAGS
            libc.call("mount", "none", point, None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | flags, None)
