"""Wraps each finder of sys.meta_path in a proxy, as import profilers do."""

import sys


class Counted:
    searches = 0

    def __init__(self, finder):
        self.finder = finder

    def __getattr__(self, name):
        return getattr(self.finder, name)

    def find_spec(self, name, path=None, target=None):
        Counted.searches += 1
        return self.finder.find_spec(name, path, target)


sys.meta_path[:] = map(Counted, sys.meta_path)
from concurrent.futures import ThreadPoolExecutor  # noqa: E402

with ThreadPoolExecutor(1) as pool:
    sys.stdout.write(f"{pool.submit(pow, 2, 5).result()} {Counted.searches > 0}\n")
