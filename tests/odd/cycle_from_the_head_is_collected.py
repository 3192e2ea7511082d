"""A reference cycle made before the first library is dropped later, and the script counts on gc.collect()."""

import gc
import sys


class Cache:
    def __init__(self):
        self.on_miss = self.load

    def load(self):
        return 1

    def __del__(self):
        events.append("cache released")


events = []
cache = Cache()

import tqdm  # noqa: E402

del cache
gc.collect()
sys.stdout.write(f"{tqdm.__name__} {events}\n")
