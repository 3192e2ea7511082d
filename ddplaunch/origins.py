"""Whose code a file is: the user's, a library's, Python's or ours."""

import functools
import os

OWN_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


@functools.lru_cache(maxsize=1024)
def is_user_file(path: str) -> bool:
    return not (is_installed(path) or "/lib/python3." in path or path.startswith((STANDARD_LIBRARY, OWN_FOLDER, "<")))


def is_user_module(module: object) -> bool:
    path = vars(module).get("__file__") if type(module) is type(os) else None
    return isinstance(path, str) and is_user_file(path)
