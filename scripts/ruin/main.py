"""Ruins or kills a job at random moments, in many ways of saving, and looks for a good checkpoint."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import stand_in
from savers import FRAMEWORKS, SAVERS


def draw(seed, savers):
    chance = random.Random(seed)
    ruin, is_killed = chance.choice([("loss", False), ("gradient", False), ("", True), ("", True), ("loss", True)])
    return {
        "seed": seed,
        "saver": savers[seed % len(savers)],
        "every": chance.choice([1, 1, 2, 3]),
        "rank": chance.choice([0, 0, 1]),
        "step": chance.randrange(4, 12),
        "ruin": ruin,
        "kill_after": chance.uniform(0, 0.06) if is_killed else None,
    }


def launch(launcher, rounds, backend, folder):
    (folder / "rounds.json").write_text(json.dumps(rounds))
    variables = {"BACKEND": backend, "XDG_STATE_HOME": str(folder / "state"), "GLOO_SOCKET_IFNAME": "lo"}
    variables["FRAMEWORKS"] = "1" if any(played["saver"] in FRAMEWORKS for played in rounds) else ""
    variables["RES_OPTIONS"] = "attempts:0"  # torch's store asks DNS for the name of each loopback caller
    variables |= stand_in.variables(folder / "machine") if backend == "nccl" else {}
    flags = ["--nproc-per-node=2", f"--max-restarts={len(rounds) - 1}"]
    if launcher == "torchrun":
        flags += ["--standalone", "--local-addr=127.0.0.1"]
        variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or a round would find the last one's addresses
    else:
        flags += ["--restart-on-nan", "--report=report.json"]
    with open(folder / "output", "w") as output, tempfile.TemporaryDirectory(dir="/dev/shm") as other_device:
        command = [launcher, *flags, str(Path(__file__).resolve().with_name("job.py"))]
        environment = os.environ | variables | {"TMPDIR": other_device}
        subprocess.run(command, cwd=folder, env=environment, stdout=output, stderr=output)


def is_good(path, load):
    try:
        return all(tensor.isfinite().all() for tensor in load(path).values())
    except BaseException:  # torch's CheckpointException is no Exception
        return False


def outcome_of(played):
    """In the round's folder."""
    _, candidates, load = (SAVERS | FRAMEWORKS)[played["saver"]]
    good = [is_good(path, load) for path in candidates()]
    return "lost" if not any(good) else "good" if good[0] else "older"


def play(launcher, rounds, backend, folder):
    """Count the outcomes for each saver. "older" has a good checkpoint, but a resume would first try a bad one."""
    folder.mkdir(parents=True, exist_ok=True)
    launch(launcher, rounds, backend, folder)
    outcomes = Counter()
    for number, played in enumerate(rounds):
        outcome = "not played"
        if (folder / f"saved{number}").exists():
            os.chdir(folder / f"round{number}")
            outcome = outcome_of(played)
            if outcome != "good" and launcher == "ddplaunch":
                print(f"{outcome}: {played}; the files: {sorted(os.listdir())}", flush=True)
        outcomes[played["saver"], outcome] += 1
    return outcomes


def show(launcher, outcomes, savers):
    total = outcomes.total()
    left = sum(count for (_, outcome), count in outcomes.items() if outcome in ("good", "older"))
    print(f"{launcher}: {left} of {total} rounds left a good checkpoint")
    for saver in savers:
        counts = (f"{outcomes[saver, outcome]} {outcome}" for outcome in ("good", "older", "lost", "not played"))
        print(f"  {saver:20} {', '.join(counts)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo", help="nccl runs on the stand-in")
    parser.add_argument("--savers", nargs="+", choices=[*SAVERS, *FRAMEWORKS], default=list(SAVERS))
    parser.add_argument("--launchers", nargs="+", choices=["ddplaunch", "torchrun"], default=["ddplaunch"])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="run there, and leave the files")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rounds = [draw(seed, args.savers) for seed in range(args.first_seed, args.first_seed + args.rounds)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        outcomes = {launcher: play(launcher, rounds, args.backend, folder / launcher) for launcher in args.launchers}
    for launcher, counts in outcomes.items():
        show(launcher, counts, args.savers)
    return any(outcome == "not played" for counts in outcomes.values() for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main())
