"""Plants faults in generated training loops, and checks that each verdict names the right rank and line."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import stand_in
from loops import MARK, Fault, Loop, script

FAULTS_A_LOOP = 4
LIMIT = 120


def launch(loop, fault, folder):
    (folder / "train.py").write_text(script(loop, fault))
    variables = {"KIND": fault.kind if fault else "", "XDG_STATE_HOME": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
    variables["RES_OPTIONS"] = "attempts:0"  # torch's store asks DNS for the name of each loopback caller
    variables |= stand_in.variables(folder / "machine") if loop.backend == "nccl" else {}
    command = ["ddplaunch", f"--nproc={loop.ranks}", "--report=report.json", "--hang-timeout=10", "train.py"]
    ran = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=LIMIT)
    return json.loads((folder / "report.json").read_text()), ran.stderr


def score(fault, report, lines):
    verdict = report["verdict"]
    if fault is None:
        return "silent" if verdict["kind"] == "ok" and not report["warnings"] else "false alarm"
    if verdict["kind"] == "ok":
        return "missed"
    if verdict["facts"].get("diverged", {}).get("how") == "undecided" or _names_nobody(verdict):
        return "undecided"
    if verdict["ranks"] != [fault.rank]:
        return "innocent rank"
    name, _, line = verdict["where"].partition(":")
    return "right" if name == "train.py" and lines[int(line) - 1].endswith(MARK) else "wrong line"


def _names_nobody(verdict):
    cause = next(iter(verdict["facts"]))
    return cause == "unknown_mismatch" or verdict["facts"].get("first_nan", {}).get("origin", "").endswith("gradient")


def play(seed, backends, keep):
    """Every fifth seed is the healthy loop that the next four have their faults in."""
    number, has_fault = divmod(seed, FAULTS_A_LOOP + 1)
    loop = Loop.draw(number, backends[number % len(backends)])
    fault = Fault.draw(seed, loop) if has_fault else None
    with tempfile.TemporaryDirectory() as scratch:
        report, screen = launch(loop, fault, Path(scratch))
        if keep:
            shutil.copytree(scratch, keep / str(seed), dirs_exist_ok=True)
    outcome = score(fault, report, script(loop, fault).splitlines())
    if outcome not in ("right", "silent"):
        print(f"seed {seed}: {outcome}: {fault} in {loop}\n{screen[screen.find('ddplaunch: ') :]}", flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="+", help="only these")
    parser.add_argument("--backends", nargs="+", choices=["gloo", "nccl"], default=["gloo", "nccl"])
    parser.add_argument("--jobs", type=int, default=2, help="at a time")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="each script and its run record")
    args = parser.parse_args()
    seeds = args.seeds or range(args.first_seed, args.first_seed + args.faults * (FAULTS_A_LOOP + 1) // FAULTS_A_LOOP)
    with ThreadPoolExecutor(args.jobs) as pool:
        outcomes = Counter(pool.map(lambda seed: play(seed, args.backends, args.keep), seeds))
    faults = outcomes.total() - outcomes["silent"] - outcomes["false alarm"]
    print(f"{outcomes['right']} of {faults} faults got the right rank and line: {dict(outcomes.most_common())}")
    return outcomes["right"] < 0.95 * faults or bool(outcomes["innocent rank"] or outcomes["false alarm"])


if __name__ == "__main__":
    sys.exit(main())
