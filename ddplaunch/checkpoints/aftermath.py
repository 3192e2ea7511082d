"""Decides which files the last screen names. It runs in the supervisor, once an attempt's processes are gone."""

import contextlib
import glob
import itertools
import os
from collections import deque

from ..protocol import facts
from ..protocol.observations import Fact
from .formats import identity_of, is_checkpoint, is_within, unused_name
from .records import CopyLeft, FileNews, FolderMadeAfterNan, Saved, WeightsRecovered, WrittenAfterNan

_MOST_REMEMBERED, _MOST_SEARCHED = 64, 1000


class Aftermath:
    """What this node's ranks told of their files. The loop calls `hear`; a thread calls the rest on a deep copy."""

    def __init__(self) -> None:
        self._saves: deque[Saved] = deque(maxlen=_MOST_REMEMBERED)  # saves of finite weights, over all attempts
        self._non_finite: deque[Saved] = deque(maxlen=_MOST_REMEMBERED)
        self._written: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        self._new_folders: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        self._copies: dict[str, str] = {}

    def hear(self, news: FileNews) -> None:
        match news:
            case Saved():
                (self._non_finite if news.content == "non_finite" else self._saves).append(news)
            case WrittenAfterNan(path) if path not in self._written:
                self._written.append(path)
            case FolderMadeAfterNan(path):
                self._new_folders.append(path)
            case WeightsRecovered():
                self._new_folders.clear()
                self._written.clear()
            case CopyLeft(path, copy):
                self._copies[path] = copy

    def set_aside(self, stopped_saves: list[str]) -> list[Fact]:
        """Rename the topmost folder that was made for each save, since a resume would pick it and fail."""
        moved = {}
        for path in stopped_saves:
            with contextlib.suppress(OSError, ValueError):  # it is moved already, or we saw none made
                folder = min((made for made in self._new_folders if is_within(os.path.realpath(path), made)), key=len)
                os.rename(folder, aside := unused_name(folder, "nan-", ".incomplete"))
                moved[folder] = aside
        return [facts.FoldersSetAside(moved)] if moved else []

    def conclude(self, stopped_saves: list[str], sound_until: float, *, is_one_node: bool) -> list[Fact]:
        """`stopped_saves` were never written. `sound_until` is the last step before the loss began to run away."""
        written = [*filter(None, map(_whereabouts, self._non_finite)), *filter(is_checkpoint, self._written)]
        copies = {path: copy for path, copy in self._copies.items() if not copy or os.path.exists(copy)}
        unfinished = [folder for folder in map(self._folder_for, stopped_saves) if os.path.isdir(folder)]
        said: list[Fact] = []
        if unfinished:
            said.append(facts.FolderUnfinished(unfinished[0]))
        if written:
            said.append(facts.NonFiniteFiles(list(dict.fromkeys(written))))
        if copies:
            said.append(facts.FilesKept(copies))
        return said + self._last_checkpoint(sound_until, is_one_node=is_one_node)

    def _folder_for(self, stopped_save: str) -> str:
        """Return the stopped save's own folder: `checkpoint-900`, if the save before it went to `checkpoint-800`."""
        new, old = stopped_save.split(os.sep), self._saves[-1].path.split(os.sep) if self._saves else []
        is_like_it = len(new) == len(old) and not identity_of(stopped_save)
        return next((os.sep.join(new[: at + 1]) for at in range(len(new)) if is_like_it and new[at] != old[at]), "")

    def _last_checkpoint(self, sound_until: float, *, is_one_node: bool) -> list[Fact]:
        non_finite_steps = {save.step for save in self._non_finite}
        # After a divergence, a later checkpoint is a worse one.
        ranked = sorted(self._saves, key=lambda save: (save.step <= sound_until, save.content == "good"))
        for save in reversed(ranked):
            may_be_a_part = save.content != "good" or os.path.isdir(save.path)
            if not (may_be_a_part and save.step in non_finite_steps) and (path := _whereabouts(save)):
                is_seen_whole = is_one_node or not os.path.isdir(save.path)
                is_good = save.content == "good" and is_seen_whole and save.step <= sound_until
                kind = facts.LastGoodCheckpoint if is_good else facts.LastCheckpoint
                return [kind(path, save.step, save.update)]
        return []


def _whereabouts(save: Saved) -> str:
    """Where the saved file is now, unchanged. The script may have renamed it or its folder, or moved it home."""
    if not save.identity or identity_of(save.path) == save.identity:
        return save.path if save.identity else ""
    folder, name = os.path.split(save.path)
    places = [(folder, "*"), (os.path.dirname(folder), f"*/{glob.escape(name)}"), (save.folder, "*")]
    found = (itertools.islice(glob.iglob(f"{glob.escape(root)}/{rest}"), _MOST_SEARCHED) for root, rest in places)
    identities = {path: identity_of(path) for path in itertools.chain.from_iterable(found)}
    # A move to another device keeps the size and the time, but not the inode.
    same = [path for path, identity in identities.items() if identity[:2] == save.identity[:2]]
    return max(same, key=lambda path: (identities[path] == save.identity, not os.path.islink(path)), default="")
