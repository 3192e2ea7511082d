"""Puts a folder of plugins first on sys.path; one is called `resource`, like a module of Python's."""

import importlib
import sys
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "resource.py").write_text("CORPUS = 'wikitext'\n")
    sys.path.insert(0, folder)
    resource = importlib.import_module("resource")
sys.stdout.write(f"{resource.CORPUS}\n")
