"""A finder at the front of sys.meta_path appends a line to a shared log when a library is looked for."""

# ranks: 3
import sys


class Audit:
    def find_spec(self, name, path=None, target=None):
        if name == "tqdm":
            with open("imports.log", "a") as log:
                log.write(f"{name}\n")


sys.meta_path.insert(0, Audit())
import tqdm  # noqa: E402

sys.stdout.write(f"{tqdm.__name__}\n")
