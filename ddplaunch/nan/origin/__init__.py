"""Where a NaN began. search.py looks in the rank, and judge.py picks one origin from all ranks' results."""
