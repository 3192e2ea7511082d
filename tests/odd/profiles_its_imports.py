"""Installs a profile function before importing a library, and a trace function after it, for its own calls."""

import sys

calls = []


def note(frame, event, _):
    if event == "call" and frame.f_code.co_filename == __file__:
        calls.append(frame.f_code.co_name)


def load():
    import tqdm

    return tqdm.__name__


def train():
    return 1


sys.setprofile(note)
name = load()
train()
sys.setprofile(None)
sys.settrace(note)
train()
sys.settrace(None)
sys.stdout.write(f"{name} {calls}\n")
