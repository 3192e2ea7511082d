"""Wraps builtins.__import__ to list the libraries that it imports."""

import builtins
import sys

imported, real_import = [], builtins.__import__


def listing_import(name, *args, **kwargs):
    if name == "numpy" and name not in sys.modules:
        imported.append(name)
    return real_import(name, *args, **kwargs)


builtins.__import__ = listing_import
import numpy as np  # noqa: E402

builtins.__import__ = real_import
sys.stdout.write(f"{imported} {np.ones(2).sum()}\n")
