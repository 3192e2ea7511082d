"""Runs the self-test in a disposable job, with P2P on and off, and says what the outcomes mean."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..reaper.services import own_command

_START_ALLOWANCE = 300.0
_LONGEST_WAIT = 86400.0  # poll() overflows on a few weeks
_HANGS = "hangs"
_SELFTEST = str(Path(__file__).with_name("selftest.py"))


@dataclass
class Trial:
    p2p: str  # "on" or "off"
    problem: str = ""  # what went wrong with the backend's own transport
    copy_problem: str = ""  # what went wrong with plain copies between GPUs, which no NCCL setting covers
    rates: dict[str, float] = field(default_factory=dict)  # bytes a second, on the slowest rank or pair
    versions: dict[str, str] = field(default_factory=dict)
    hangs: bool = False  # the `problem` is a hang


def versions_in(python: str, backend: str) -> dict[str, str]:
    """Return that interpreter's versions, or none if it has no torch with this backend."""
    try:
        done = subprocess.run([python, _SELFTEST, "--versions", backend], capture_output=True, timeout=_START_ALLOWANCE)
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, IndexError, ValueError):
        return {}


def run_trial(
    p2p: str,
    backend: str,
    nproc: int,
    python: str,
    deadline: float,
    changes: Mapping[str, str | None],
    meeting: Sequence[str] = (),
) -> Trial:
    """Run the self-test under ddplaunch itself, so that even a rank spinning in the driver is not left behind.

    `meeting` has the flags by which it finds the same trial on other nodes.
    """
    wanted = {**os.environ, **changes, "NCCL_P2P_DISABLE": "1" if p2p == "off" else "0"}
    # The user's settings for their own job, and their allocation's other nodes, have no part in this one.
    foreign = ("DDPLAUNCH_", "PET_", "SLURM_", "TORCHELASTIC_")
    environment = {key: value for key, value in wanted.items() if value is not None and not key.startswith(foreign)}
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *own_command("ddplaunch.cli.main"),
            *("--nproc", str(nproc), "--python", python, "--hang-timeout", str(deadline), "--shutdown-timeout", "1"),
            *("--report", f"{folder}/report.json", *meeting, _SELFTEST, folder, backend, p2p),
        ]
        try:
            done = subprocess.run(
                command,
                env=environment | {"XDG_STATE_HOME": folder},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=deadline + _START_ALLOWANCE if deadline < _LONGEST_WAIT else None,
            )
            failure = _read_failure(Path(folder, "report.json"), done.stderr)
        except subprocess.TimeoutExpired:
            failure = _HANGS
        except OSError as error:
            failure = f"fails: {error}"
        return _read_findings(p2p, Path(folder), failure)


def _read_failure(report: Path, stderr: bytes) -> str:
    if not report.exists():
        return f"fails: {stderr.decode(errors='replace').strip()[-200:]}"
    verdict = json.loads(report.read_text())["verdict"]
    last_line = verdict["traceback"].strip().rpartition("\n")[2][:200]
    return {"ok": "", "hang": _HANGS}.get(verdict["kind"], f"fails: {last_line or verdict['summary']}")


def run_again_if_merely_slow(on: Trial, off: Trial, run: Callable[[], Trial]) -> Trial:
    """The first trial also loads libraries from disk and wakes the GPUs, which can look like a hang."""
    return run() if on.hangs and not off.problem else on


def _read_findings(p2p: str, folder: Path, failure: str) -> Trial:
    trial = Trial(p2p)
    wrong, unfinished = [], []
    for path in sorted(folder.glob("rank*.jsonl")):
        latest = {}
        for line in map(json.loads, path.read_text().splitlines()):
            trial.versions |= line.get("versions", {})
            if "check" in line:
                latest[line["check"], line["case"]] = line["state"]
            if line.get("state") == "ok" and line["case"] != "small":
                trial.rates[line["check"]] = min(trial.rates.get(line["check"], line["rate"]), line["rate"])
        wrong += [check for check, state in latest.items() if state == "wrong"]
        unfinished += [check for check, state in latest.items() if state == "began"]
    if failure and not unfinished:
        unfinished.append(("the test", "job"))
    problems = [(*check, "gives wrong values") for check in wrong] + [(*check, failure) for check in unfinished]
    for check, case, outcome in reversed(problems):  # so that the first stands
        if check == "copy":
            trial.copy_problem = f"{check} {case} {outcome}"
        else:
            trial.problem, trial.hangs = f"{check} {case} {outcome}", outcome == _HANGS
    return trial


def cost_of_turning_off(on: Trial, off: Trial) -> float | None:
    """Return the share of all-reduce bandwidth that is lost without P2P."""
    if on.problem or off.problem or "all-reduce" not in on.rates:
        return None
    return max(1 - off.rates["all-reduce"] / on.rates["all-reduce"], 0.0)


def choose_p2p(
    backend: str, nproc: int, python: str, changes: Mapping[str, str | None], deadline: float
) -> tuple[bool, str]:
    """For `--nccl-p2p auto`: whether to turn P2P off, and what to tell the user."""
    on = run_trial("on", backend, nproc, python, deadline, changes)
    if not on.problem:
        remark = f"NCCL works with P2P, but plain copies between GPUs do not: {on.copy_problem}"
        return False, remark if on.copy_problem else ""
    off = run_trial("off", backend, nproc, python, deadline, changes)
    if off.problem:
        return False, f"{on.problem}, with P2P on or off, so P2P is left alone; run `ddplaunch doctor`"
    on = run_again_if_merely_slow(on, off, lambda: run_trial("on", backend, nproc, python, deadline, changes))
    if not on.problem:
        return False, ""
    return True, f"with P2P on, {on.problem}; it is off for this job. Pass --nccl-p2p-off to save the test next time"
