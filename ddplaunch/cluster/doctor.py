"""`ddplaunch doctor` on several nodes. They gather as a job does, try each other's ports, and run an all-reduce."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from .. import __version__, network
from ..errors import LaunchError
from ..gpu import host, nccl, nvml
from ..gpu.doctor import Diagnosis
from ..gpu.host import HostCheck
from ..gpu.trials import Trial, run_trial, versions_in
from ..masking import mask_text
from ..protocol.cluster import GatheringStatus, Member, RendezvousSettings
from ..protocol.codec import dumps, loads
from ..words import number_ranges
from . import addresses, reach
from .agent import rendezvous_for
from .interfaces import Interface, gloo_picks, nccl_picks
from .rendezvous import STORE_ERRORS, Gathered, JobOver, NotGathered
from .survey import NodeSurvey, TrialPlan, grouped, plan_for

Value = TypeVar("Value")

_GATHER_WITHIN, _ANSWER_WITHIN = 120, 180.0
_MOST_PEERS = 8  # a node tries no more, so that the work does not grow with the square of the nodes
_OWN_TO_A_NODE = ("NCCL_DEBUG_FILE", "NCCL_HOSTID")
_NCCL_REMEDIES = {"--nccl-ib-off": "NCCL_IB_DISABLE", "--nccl-p2p-off": "NCCL_P2P_DISABLE"}


@dataclass
class DoctorRequest:
    rendezvous: RendezvousSettings
    backend: str
    nproc: int
    python: str
    deadline: float
    changes: Mapping[str, str | None]  # to the environment
    command: Callable[[list[str]], str]  # gives the user's command with further flags


def _answer_knocks(listener: socket.socket, token: str) -> None:
    while True:
        with contextlib.suppress(OSError), listener.accept()[0] as caller:
            caller.sendall(token.encode())


def _knock(peer: NodeSurvey, address: str) -> reach.Outcome:
    """Try the peer at this address. Its token tells it from another host with the same private address."""
    try:
        with socket.create_connection((address, peer.port), reach.PATIENCE) as connection:
            return "open" if connection.recv(len(peer.token)) == peer.token.encode() else "stranger"
    except OSError as error:
        return reach.outcome_of(error)


def _look_around(request: DoctorRequest, own_name: str) -> NodeSurvey:
    environment = {key: value for key, value in {**os.environ, **request.changes}.items() if value is not None}
    known = [Interface(*entry) for entry in network.interfaces()]
    picks = {
        "gloo": gloo_picks(environment, known, reach.resolve(socket.gethostname())),
        "nccl": nccl_picks(environment, known),
    }
    first_addresses = {interface.name: interface for interface in reversed(known)}
    outward = [one for one in known if first_addresses[one.name] == one and not addresses.is_loopback(one.address)]
    setup = {"ddplaunch": __version__, **versions_in(request.python, request.backend), "backend": request.backend}
    if request.backend == "nccl":
        setup |= {"driver": nvml.driver_version() or "none", "ranks": str(request.nproc)}
    variables = sorted(key for key in environment if key.startswith(("NCCL_", "TORCH_NCCL_")))
    setup |= {key: mask_text(environment[key]) for key in variables if key not in _OWN_TO_A_NODE}
    warnings = [check for check in (host.shared_memory(), host.limits()) if check.state != "ok"]
    return NodeSurvey(own_name, request.backend, outward, picks, setup, warnings, token=os.urandom(8).hex())


class _Examination:
    """One node's part, from the gathering on. All nodes take the same steps, and node 0 draws the conclusions."""

    def __init__(self, request: DoctorRequest, gathered: Gathered) -> None:
        self._request, self._gathered, self._shared = request, gathered, gathered.shared
        self._surveys: list[NodeSurvey] = []  # filled on node 0 only
        self._trials = 0

    def _read(self, kind: type[Value], name: str, nodes: list[int]) -> list[Value]:
        """Wait for these nodes' values. This polls, since Ctrl-C does not end a store's own wait."""
        store, keys = self._shared.store, [f"doctor/{name}/{node}" for node in nodes]
        # Node 0 gives up first, since it knows who is late.
        deadline = time.monotonic() + _ANSWER_WITHIN * (2 if self._shared.node else 1)
        while not store.check(keys):
            if time.monotonic() > deadline:
                late = [node for node, key in zip(nodes, keys, strict=True) if not store.check([key])]
                raise LaunchError(f"the doctor on node {number_ranges(late)} has stopped answering", 1)
            time.sleep(0.1)
        return [loads(kind, text) for text in store.multi_get(keys)]

    def _write(self, name: str, value: object) -> None:
        self._shared.store.set(f"doctor/{name}/{self._shared.node}", dumps(value))

    def _from_all(self, kind: type[Value], name: str) -> list[Value]:
        return self._read(kind, name, list(range(self._shared.nodes)))

    def _from_node_zero(self, kind: type[Value], name: str, conclude: Callable[[], Value]) -> Value:
        if self._shared.node == 0:
            self._write(name, conclude())
        return self._read(kind, name, [0])[0]

    def _try_ports(self) -> None:
        node, nodes = self._shared.node, self._shared.nodes
        own = _look_around(self._request, self._gathered.members[node].host)
        listener = addresses.listen("::", 0, everywhere=True)
        own.port = listener.getsockname()[1]
        threading.Thread(target=_answer_knocks, args=(listener, own.token), daemon=True).start()
        self._write("survey", own)
        others = [(node + step) % nodes for step in range(1, min(nodes, _MOST_PEERS + 1))]
        with ThreadPoolExecutor(64) as pool:
            knocks = {
                (other, address): pool.submit(_knock, peer, address)
                for other, peer in zip(others, self._read(NodeSurvey, "survey", others), strict=True)
                for _, address in {*peer.interfaces, *peer.picks.values()}
                if address
            }
        for (other, address), knock in knocks.items():
            own.reached.setdefault(other, {})[address] = knock.result()
        self._write("reached", own)

    def _plan(self) -> TrialPlan:
        self._surveys = self._from_all(NodeSurvey, "reached")
        return plan_for(self._surveys)

    def _all_reduce(self, backend: str, flags: list[str], changes: Mapping[str, str | None]) -> HostCheck:
        self._trials += 1
        request, step, how = self._request, self._trials, " ".join([backend, *flags])

        def free_port() -> int:
            with addresses.listen("::", 0, everywhere=True) as listener:
                return int(listener.getsockname()[1])

        def conclude() -> HostCheck:
            trials = self._from_all(Trial, f"trial {step}")
            if any(trial.problem for trial in trials):
                problems = [trial.problem or "ok" for trial in trials]
                return HostCheck("all-reduce", f"{how}: {grouped(self._surveys, problems)}", "broken")
            rate = min(trial.rates["all-reduce"] for trial in trials)
            return HostCheck("all-reduce", f"{how}: {rate / 1e9:.2f} GB/s")

        port = self._from_node_zero(int, f"port {step}", free_port)
        meeting = [f"--nnodes={self._shared.nodes}", f"--node-rank={self._shared.node}"]
        meeting += [f"--master-addr={self._gathered.master_addr}", f"--master-port={port}", "--rdzv-conf=timeout=60"]
        p2p = "off" if {**os.environ, **changes}.get("NCCL_P2P_DISABLE") == "1" else "on"
        nproc = request.nproc if backend == "nccl" else 1
        self._write(f"trial {step}", run_trial(p2p, backend, nproc, request.python, request.deadline, changes, meeting))
        return self._from_node_zero(HostCheck, f"result {step}", conclude)

    def run(self, announce: Callable[[str], None]) -> Diagnosis:
        announce("trying the other nodes' ports")
        self._try_ports()
        plan = self._from_node_zero(TrialPlan, "plan", self._plan)
        flags: list[str] = []
        changes, command, findings = dict(self._request.changes), "", plan.findings
        if plan.interfaces:
            flags = ["--nccl-ifname", plan.interfaces[self._shared.node]]
            changes |= nccl.interface_variables(flags[1])
        tries = [(flags, changes)] if plan.can_try else []
        if tries and plan.backend == "nccl":
            tries += [([*flags, flag], changes | {variable: "1"}) for flag, variable in _NCCL_REMEDIES.items()]
        for tried_flags, tried_changes in tries:
            announce(f"testing an all-reduce on {plan.backend}")
            findings.append(self._all_reduce(plan.backend, tried_flags, tried_changes))
            if findings[-1].state == "ok":
                command = self._request.command(tried_flags)
                break
        self._write("done", True)
        if self._shared.node == 0 or self._gathered.members[self._shared.node].hosts_store:
            self._from_all(bool, "done")
        healthy = all(check.state != "broken" for check in findings)
        advice = "" if command else "No flag of ddplaunch's was found to mend this."
        return Diagnosis(healthy, plan.backend, findings, [], None, command, advice)


def examine_nodes(request: DoctorRequest, say: Callable[[str], None]) -> Diagnosis:
    status = GatheringStatus("")

    def tell(news: GatheringStatus) -> None:
        nonlocal status
        if news.text and news.text != status.text:
            status = news
            say(news.text)

    # The doctor gathers under an id of its own, so that it can never join a job that is training.
    settings = request.rendezvous
    limit = {"timeout" if settings.backend == "static" else "join_timeout": str(_GATHER_WITHIN)}
    settings = replace(settings, job_id=f"{settings.job_id}-doctor", conf={**limit, **settings.conf})
    rendezvous = rendezvous_for(settings, tell)
    try:
        gathered = rendezvous.gather(Member(socket.gethostname(), 1, "doctor", hosts_store=rendezvous.hosts_store))
    except (NotGathered, JobOver, KeyboardInterrupt, *STORE_ERRORS) as failure:
        not_met = HostCheck("meeting", status.text or str(failure), "broken")
        return Diagnosis(False, request.backend, [not_met], [], None, "", status.fix or "The nodes have not met.")
    if gathered.shared.nodes == 1:
        raise LaunchError("no other node has come; start the doctor on all of them at once", 1)
    try:
        return _Examination(request, gathered).run(say)
    except STORE_ERRORS as error:
        raise LaunchError(f"the other nodes' store was lost: {str(error).partition(chr(10))[0][:200]}", 1) from None
