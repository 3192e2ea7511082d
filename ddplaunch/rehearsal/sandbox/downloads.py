"""Which new files the later runs of a check may keep, so that it fetches its data once."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping


def downloads(files: Mapping[str, float], folders: Collection[str], trained_at: float) -> set[str]:
    """Return the paths of the new trees that were complete before training began. `files` maps paths to times."""
    trees = defaultdict[str, list[str]](list)
    for path in (*files, *folders):
        top = path
        while os.path.dirname(top) in folders:
            top = os.path.dirname(top)
        trees[top].append(path)
    kept = set()
    for paths in trees.values():
        times = [files[path] for path in paths if path in files]
        if times and max(times) < trained_at:
            kept.update(paths)
    return kept
