"""Ruins or kills a job at random moments, in many ways of saving, and checks that a sound checkpoint is left."""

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


def launch(rounds, backend, folder):
    (folder / "rounds.json").write_text(json.dumps(rounds))
    variables = {"BACKEND": backend, "XDG_STATE_HOME": str(folder / "state"), "GLOO_SOCKET_IFNAME": "lo"}
    variables["FRAMEWORKS"] = "1" if any(each["saver"] in FRAMEWORKS for each in rounds) else ""
    variables["RES_OPTIONS"] = "attempts:0"  # torch's store asks DNS for the name of each loopback caller
    variables |= stand_in.variables(folder / "machine") if backend == "nccl" else {}
    flags = ["--nproc=2", f"--max-restarts={len(rounds) - 1}", "--restart-on-nan", "--report=report.json"]
    with open(folder / "output", "w") as output:
        command = ["ddplaunch", *flags, str(Path(__file__).resolve().with_name("job.py"))]
        subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=output, stderr=output)
    return [attempt["verdict"] for attempt in json.loads((folder / "report.json").read_text())["attempts"]]


def problem_with(played, verdict):
    """In the round's folder. After a kill, a newer file may be incomplete, as under torchrun, beside a whole one."""
    _, candidates, load = (SAVERS | FRAMEWORKS)[played["saver"]]
    if verdict["kind"] not in (("nan",) if played["kill_after"] is None else ("nan", "crash")):
        return f"it ended as {verdict['kind']}"
    problems = []
    for path in candidates()[: None if played["kill_after"] is not None else 1]:
        try:
            assert all(tensor.isfinite().all() for tensor in load(path).values()), "it is not finite"
        except BaseException as error:  # torch's CheckpointException is no Exception
            problems.append(f"{path}: {error!r}")
        else:
            return ""
    return "; ".join(problems) or "no checkpoint is left"


def play(rounds, backend, folder):
    verdicts, outcomes = launch(rounds, backend, folder), Counter()
    outcomes["not played"] = len(rounds) - len(verdicts)
    for number, (played, verdict) in enumerate(zip(rounds, verdicts, strict=False)):
        if not (folder / f"saved{number}").exists():
            outcomes["nothing was saved"] += 1
            continue
        os.chdir(folder / f"round{number}")
        if problem := problem_with(played, verdict):
            print(f"{played}: {problem}; the files: {sorted(os.listdir())}", flush=True)
        outcomes["lost" if problem else "sound"] += 1
    return +outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo", help="nccl runs on the stand-in")
    parser.add_argument("--savers", nargs="+", choices=[*SAVERS, *FRAMEWORKS], default=list(SAVERS))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="run there, and leave the files")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rounds = [draw(seed, args.savers) for seed in range(args.first_seed, args.first_seed + args.rounds)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        outcomes = play(rounds, args.backend, folder)
    print(f"{outcomes['sound']} of {args.rounds} rounds left a sound checkpoint: {dict(outcomes)}")
    return outcomes["sound"] != args.rounds


if __name__ == "__main__":
    sys.exit(main())
