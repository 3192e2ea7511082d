"""Keeps a tree of processes from changing any file that it did not make. Start at `sandbox.py`."""
