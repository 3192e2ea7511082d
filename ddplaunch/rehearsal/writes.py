"""In a rank: the files that it writes, by which a save is seen whichever library makes it."""

import contextlib
import errno
import os
import shutil
from typing import Any

from ..checkpoints.formats import is_within
from ..probe.shield import Callback, transparent
from ..protocol.rehearsal import Plan


def _path_of(name: Any) -> str:
    return os.path.realpath(os.fsdecode(name)) if isinstance(name, str | bytes | os.PathLike) else ""


class WrittenPaths:
    """The paths that a rank has written. Any of the script's threads adds to it. Only `renaming` changes files."""

    def __init__(self, plan: Plan, own_folder: str) -> None:
        self._plan, self._own_folder = plan, own_folder
        self._written: list[str] = []  # the paths written since training began, or since the last `take`
        self._is_training, self._rendezvous_file = False, ""

    def training_begins(self) -> None:
        self._is_training = True
        with contextlib.suppress(OSError):
            os.utime(self._rendezvous_file)  # or the next run of a check would keep it, as it does a download

    def take(self) -> list[str]:
        written, self._written = self._written, []
        return list(dict.fromkeys(written))

    def _note(self, name: Any) -> None:
        if self._is_training and (path := _path_of(name)) and not is_within(path, self._own_folder):
            self._written.append(path)

    def opening(self, file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> None:
        if isinstance(mode, str) and mode.strip("rbt"):
            self._note(file)

    def saving(self, *args: Any, **kwargs: Any) -> None:
        """Note the file of a saver that writes from native code. It is the saver's second argument."""
        self._note(args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename")))

    def joining(self, backend: Any = None, init_method: Any = None, *_: Any, store: Any = None, **__: Any) -> None:
        self._rendezvous_file = getattr(store, "path", "")
        if isinstance(init_method, str) and init_method.startswith("file://"):
            self._rendezvous_file = init_method.removeprefix("file://").partition("?")[0]

    @transparent
    def renaming(self, original: Callback, src: Any, dst: Any, **folders: Any) -> None:
        """An overlay renames no folder that existed, and nothing across its edge. If the disk would, this copies."""
        try:
            original(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or any(folders.values()) or not self._would_be_one_disk(src, dst):
                raise
            _move(original, os.fsdecode(src), os.fsdecode(dst))
        if not any(folders.values()):
            self._note(dst)

    def _would_be_one_disk(self, src: Any, dst: Any) -> bool:
        devices, is_ours = set(), False
        for parent in (_path_of(os.path.dirname(os.fsdecode(name).rstrip(os.sep))) for name in (src, dst)):
            ours = [device for folder, device in self._plan.real_devices.items() if is_within(parent, folder)]
            devices.add(ours[0] if ours else os.stat(parent).st_dev)
            is_ours |= bool(ours)
        return is_ours and len(devices) == 1


def _move(rename: Callback, source: str, target: str) -> None:
    draft = f"{target.rstrip(os.sep)}.{os.getpid()}.moving"
    is_a_folder = os.path.isdir(source) and not os.path.islink(source)
    remove: Callback = shutil.rmtree if is_a_folder else os.unlink
    if is_a_folder:
        shutil.copytree(source, draft, symlinks=True)
    else:
        shutil.copy2(source, draft, follow_symlinks=False)
    try:
        rename(draft, target)
    except OSError:
        remove(draft)
        raise
    remove(source)
