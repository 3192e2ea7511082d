"""Copies and empties the sandbox's own folders: the overlay's upper layer, and TMPDIR."""

import contextlib
import os
import shutil
import stat

from ...runs.remains import remove_tree
from .downloads import downloads
from .files import is_a_folder, paths_under

_LARGE = 1 << 20


def is_large_download(path: str, trained_at: float) -> bool:
    """Whether a file is large and older than training, and so not worth a copy."""
    status = os.lstat(path)
    return status.st_size > _LARGE and status.st_mtime < trained_at


def copy_layer(layer: str, copy: str, trained_at: float) -> None:
    def copy_file(source: str, target: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            mode = os.lstat(source).st_mode
            if stat.S_ISCHR(mode) or is_large_download(source, trained_at):  # such a device marks a removed file
                os.link(source, target)
            elif stat.S_ISREG(mode):
                shutil.copy2(source, target)

    shutil.copytree(layer, copy, symlinks=True, copy_function=copy_file, dirs_exist_ok=True)


def remove_files_of(copy: str, layer: str) -> None:
    """Remove from `layer` everything that `copy` also has, except folders."""
    for path in paths_under(copy):
        own = layer + path.removeprefix(copy)
        is_behind_a_link = os.path.realpath(os.path.dirname(own)) != os.path.dirname(own)  # to real files
        if not is_behind_a_link and not (is_a_folder(path) and is_a_folder(own)):
            remove_tree(own)


def keep_only_downloads(layer: str, lower: str | None, trained_at: float) -> bool:
    """Empty a layer of all but downloads, and return whether it has any. `lower` is the real folder under it."""
    files, folders, others = dict[str, float](), set[str](), list[str]()
    for path in paths_under(layer):
        real = lower + path.removeprefix(layer) if lower else ""
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode) and not os.path.lexists(real):
            folders.add(path)
        elif (stat.S_ISREG(mode) or stat.S_ISLNK(mode)) and not os.path.lexists(real):
            files[path] = os.lstat(path).st_mtime
        elif is_a_folder(real) and stat.S_ISDIR(mode) and "user.overlay.opaque" not in os.listxattr(path):
            others.append(path)
        else:  # it hides something real
            remove_tree(path)
    kept = downloads(files, folders, trained_at)
    for path in {*files, *folders} - kept:
        remove_tree(path)
    for path in reversed(others):
        with contextlib.suppress(OSError):
            os.rmdir(path)
    return bool(kept)
