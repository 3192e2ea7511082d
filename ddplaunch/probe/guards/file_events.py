"""The paths that a file operation or a command names."""

import glob
import itertools
import os
import re
from typing import Any

_WORD = re.compile(r"""[^\s;&|<>"']+""")
_MOST_WORDS = 100
_NO_FOLDER = (-1, None)  # a name relative to an open folder is part of an `rmtree`, which has an event of its own


def path_of(name: Any) -> str:
    return os.path.abspath(os.fsdecode(name)) if isinstance(name, str | bytes | os.PathLike) else ""


def entry_of(name: Any) -> str:
    """Renaming and removing act on a symbolic link itself, where writing follows it."""
    folder, last = os.path.split(path_of(name))
    return os.path.join(os.path.realpath(folder), last)


def paths_named_in(command: Any, folder: str = "", most: int = _MOST_WORDS) -> list[str]:
    """But for the folder that it runs in, and those above it."""
    folder = os.path.realpath(folder)
    parts = command if isinstance(command, list | tuple) else [command]
    texts = [os.fsdecode(part) for part in parts if isinstance(part, str | bytes | os.PathLike)]
    words = [*texts, *(word for text in texts for word in _WORD.findall(text))]
    words = [word for word in dict.fromkeys(words) if "\0" not in word][:most]
    named = (os.path.join(folder, name) for word in words for name in glob.iglob(word, root_dir=folder))
    paths = (each for name in itertools.islice(named, most) for each in (entry_of(name), os.path.realpath(name)))
    return [path for path in dict.fromkeys(paths) if not (folder + os.sep).startswith(path.rstrip(os.sep) + os.sep)]
