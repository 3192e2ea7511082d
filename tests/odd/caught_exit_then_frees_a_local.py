"""Calls a tool's main that ends in sys.exit, catches that, and counts on `del` closing a file at once."""

import os
import sys


def tool():
    sys.exit(0)


def main():
    path = f"notes{os.environ['RANK']}.txt"
    notes = open(path, "w")  # noqa: SIM115
    try:
        tool()
    except SystemExit as ending:
        notes.write(f"the tool gave {ending.code}")
    del notes
    with open(path) as file:
        sys.stdout.write(f"read back: {file.read()!r}\n")


main()
