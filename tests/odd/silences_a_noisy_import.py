"""Redirects stdout and records warnings around its import of a library."""

import contextlib
import io
import sys
import warnings

with contextlib.redirect_stdout(io.StringIO()) as noise, warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    warnings.warn("old config", stacklevel=1)
    import tqdm

    print("hidden")

mine = [str(warning.message) for warning in caught if warning.category is UserWarning]
sys.stdout.write(f"{tqdm.__name__} {noise.getvalue()!r} {mine}\n")
