"""Pickles and copies sys.exit and os._exit, and makes them the targets of spawned and forked processes."""

# ranks: 1
import copy
import multiprocessing
import os
import pickle
import sys

if __name__ == "__main__":
    config = copy.deepcopy({"on_error": sys.exit, "on_hang": os._exit})
    config = pickle.loads(pickle.dumps(config))
    for method, target, code in [("spawn", config["on_error"], 3), ("fork", config["on_hang"], 4)]:
        process = multiprocessing.get_context(method).Process(target=target, args=[code])
        process.start()
        process.join()
        sys.stdout.write(f"{method} {target.__name__} {process.exitcode}\n")
