"""`ddplaunch doctor`: looks at the host, tries its transports, and gives the command line that works."""

from collections.abc import Callable
from dataclasses import dataclass

from .. import __version__
from . import host
from .devices import Visible, is_mig
from .host import HostCheck
from .trials import Trial, cost_of_turning_off, run_again_if_merely_slow, run_trial


@dataclass
class Diagnosis:
    healthy: bool
    backend: str
    findings: list[HostCheck]
    trials: list[Trial]
    p2p_off_cost: float | None  # the share of all-reduce bandwidth that is lost without P2P
    command: str  # empty if nothing worked
    advice: str  # what to try next if nothing worked


def transport_for(visible: Visible) -> tuple[str, int]:
    """The backend to test, and on how many ranks."""
    if not (visible.is_known and visible.devices):
        return "gloo", 2
    return "nccl", 1 if is_mig(visible) else len(visible.devices)


def examine(
    visible: Visible, gpus_flag: str, python: str, deadline: float, announce: Callable[[str], None]
) -> Diagnosis:
    backend, nproc = transport_for(visible)

    def trial(p2p: str) -> Trial:
        announce(f"testing {backend} on {nproc} ranks with P2P {p2p}")
        return run_trial(p2p, backend, nproc, python, deadline, visible.changes)

    on, off = trial("on"), trial("off")
    on = run_again_if_merely_slow(on, off, lambda: trial("on"))
    trials = [on, off]
    versions = {"ddplaunch": __version__} | on.versions | off.versions
    has_peers = backend == "nccl" and nproc > 1
    findings = [
        HostCheck("versions", ", ".join(f"{name} {version}" for name, version in versions.items())),
        *host.gpu_findings(visible),
        *(host.iommu(has_peers), host.acs(has_peers), host.shared_memory(), host.limits(), *host.network()),
        *(_describe(trial, backend) for trial in trials),
    ]
    if on.copy_problem:
        unsafe = "tensor.to(another GPU) is unsafe here, whatever NCCL's settings; see IOMMU and ACS"
        findings.append(HostCheck("GPU copies", on.copy_problem, "broken", unsafe))
    cost = cost_of_turning_off(on, off)
    if cost is not None:
        measured = f"{cost:.0%} of all-reduce bandwidth" if has_peers else "nothing: only NCCL between GPUs uses P2P"
        findings.append(HostCheck("P2P off costs", measured))
    elif not off.problem:
        expected = "speed only, since traffic goes through host memory; results are the same"
        findings.append(HostCheck("P2P off costs", expected))
    flags = [f"--gpus {gpus_flag}"] if gpus_flag and backend == "nccl" else []
    flags.append(f"--nproc {nproc}")
    if on.problem:
        flags.append("--nccl-p2p-off")
    command = "" if on.problem and off.problem else f"ddplaunch {' '.join(flags)} train.py"
    advice = "" if command else _what_next(backend, python, has_torch="torch" in versions)
    healthy = all(check.state != "broken" for check in findings)
    return Diagnosis(healthy, backend, findings, trials, cost if has_peers else None, command, advice)


def _what_next(backend: str, python: str, *, has_torch: bool) -> str:
    if not has_torch:
        return f"{python} has no torch that can run {backend}. Name another interpreter with --python."
    remedy = "Try --nccl-shm-off, and --nccl-debug INFO." if backend == "nccl" else "Try --nccl-ifname lo."
    return f"Nothing worked, so P2P is not the cause. {remedy}"


def _describe(trial: Trial, backend: str) -> HostCheck:
    name = f"{backend}, P2P {trial.p2p}"
    if trial.problem:
        return HostCheck(name, trial.problem, "broken")
    return HostCheck(name, ", ".join(f"{kind} {rate / 1e9:.2f} GB/s" for kind, rate in trial.rates.items()))
