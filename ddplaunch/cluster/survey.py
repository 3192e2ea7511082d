"""What the doctor has learnt on each node, and what follows from comparing the nodes. No I/O."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..gpu.host import HostCheck
from ..words import listing
from .interfaces import Interface
from .reach import WHAT_HAPPENED, Outcome

_OPEN_THE_PORTS = "gloo and NCCL listen on ports that they pick at random, so open all TCP ports between the nodes"


@dataclass
class NodeSurvey:
    host: str
    backend: str
    interfaces: list[Interface]
    picks: dict[str, Interface]  # by backend
    setup: dict[str, str] = field(default_factory=dict)  # versions and variables, which should be alike on all nodes
    warnings: list[HostCheck] = field(default_factory=list)
    port: int = 0  # where this node answers with its token
    token: str = ""
    reached: dict[int, dict[str, Outcome]] = field(default_factory=dict)  # by the other node and its address


@dataclass
class TrialPlan:
    backend: str
    findings: list[HostCheck]
    can_try: bool  # whether an all-reduce is worth trying
    interfaces: list[str]  # the one to use on each node; empty if the nodes' own picks will do


def grouped(surveys: Sequence[NodeSurvey], values: Sequence[str]) -> str:
    """Describe which hosts have which value, the commonest value first."""
    hosts = defaultdict(list)
    for survey, value in zip(surveys, values, strict=True):
        hosts[value].append(survey.host)
    groups = sorted(hosts.items(), key=lambda group: -len(group[1]))
    if len(groups) == 1:
        return f"{values[0]} on all nodes"
    return "; ".join(f"{value} on {listing(names)}" for value, names in groups[:8])


def _differences(surveys: Sequence[NodeSurvey]) -> list[HostCheck]:
    alike, findings = [], []
    for name in dict.fromkeys(name for survey in surveys for name in survey.setup):
        values = [survey.setup.get(name, "none") for survey in surveys]
        if len(set(values)) == 1:
            alike.append(f"{name} {values[0]}")
        else:
            findings.append(HostCheck(name, grouped(surveys, values), "broken" if name == "backend" else "warning"))
    return [HostCheck("on all nodes", ", ".join(alike)), *findings]


def _faults_of_hosts(surveys: Sequence[NodeSurvey], no_torch: list[str]) -> list[HostCheck]:
    findings = [
        replace(check, value=f"{survey.host}: {check.value}") for survey in surveys for check in survey.warnings
    ]
    if no_torch:
        findings.insert(0, HostCheck("torch", f"none that works on {listing(no_torch)}", "broken", "see --python"))
    return findings[:8]


def _cannot_call(surveys: Sequence[NodeSurvey]) -> list[int]:
    """Return the nodes that have reached nobody, although each node that they tried was reached by another."""
    got_through = [{node for node, tried in survey.reached.items() if "open" in tried.values()} for survey in surveys]
    reachable = set().union(*got_through)
    return [node for node, survey in enumerate(surveys) if not got_through[node] and set(survey.reached) <= reachable]


def _obstacle(callers: Sequence[NodeSurvey], node: int, interface: Interface) -> str:
    """Say what stopped the callers at this interface of the node. Return "" if all that tried it got through."""
    if not interface.address:
        return "it has no such interface"
    failed = [
        caller for caller in callers if node in caller.reached and caller.reached[node][interface.address] != "open"
    ]
    if not failed:
        return ""
    happened = WHAT_HAPPENED[failed[0].reached[node][interface.address]]
    return f"{listing([caller.host for caller in failed])} cannot reach it at {interface.address} ({happened})"


def plan_for(surveys: Sequence[NodeSurvey]) -> TrialPlan:
    backend = "nccl" if all(survey.backend == "nccl" for survey in surveys) else "gloo"
    mute = _cannot_call(surveys)
    callers = [survey for node, survey in enumerate(surveys) if node not in mute]
    ports = [
        HostCheck("ports", f"{surveys[node].host} reaches no other node", "broken", _OPEN_THE_PORTS) for node in mute
    ]
    wrong, working, needs_interface = [], [], False
    for node, survey in enumerate(surveys):
        candidates = [survey.picks[backend], *survey.interfaces]
        working.append([interface.name for interface in candidates if not _obstacle(callers, node, interface)])
        if not working[node]:
            obstacles = dict.fromkeys(
                _obstacle(callers, node, interface) for interface in survey.interfaces or candidates
            )
            ports.append(HostCheck("ports", f"{survey.host}: {'; '.join([*obstacles][:3])}", "broken", _OPEN_THE_PORTS))
            continue
        for name, picked in survey.picks.items():
            if obstacle := _obstacle(callers, node, picked):
                needs_interface = True
                found = f"{survey.host} would pick {picked.name}, and {obstacle}; {working[node][0]} works"
                wrong.append(HostCheck(f"{name} interface", found, "broken" if name == backend else "warning"))
    picks = [
        HostCheck(f"{name} picks", grouped(surveys, [survey.picks[name].name for survey in surveys]))
        for name in ("gloo", "nccl")
    ]
    no_torch = [survey.host for survey in surveys if "torch" not in survey.setup]
    tried = "the next 8 nodes" if len(surveys[0].reached) < len(surveys) - 1 else "every other"
    findings = [
        HostCheck("nodes", listing([survey.host for survey in surveys], 8)),
        *_differences(surveys),
        *_faults_of_hosts(surveys, no_torch),
        *(ports or [HostCheck("ports", f"each node reaches {tried}")]),
        *picks,
        *wrong,
    ]
    can_try = not (ports or no_torch)
    interfaces = _interfaces_from(working) if can_try and needs_interface else []
    if len(set(interfaces)) > 1:
        findings.append(
            HostCheck("interfaces", grouped(surveys, interfaces), "warning", "each needs its own --nccl-ifname")
        )
    return TrialPlan(backend, findings, can_try, interfaces)


def _interfaces_from(working: Sequence[list[str]]) -> list[str]:
    """Choose a working interface for each node: the same one if possible, since srun gives all nodes one command."""
    common = [name for name in working[0] if all(name in names for names in working)]
    return [(common or names)[0] for names in working]
