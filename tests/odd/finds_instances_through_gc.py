"""Finds its registered datasets by walking the heap; one was made before the first library."""

import gc
import sys


class Dataset:
    def __init__(self, name):
        self.name, self.rows = name, []


train = Dataset("train")

import tqdm  # noqa: E402

valid = Dataset("valid")
names = sorted(item.name for item in gc.get_objects() if type(item) is Dataset)
sys.stdout.write(f"{tqdm.__name__} {names}\n")
