"""The order of nodes, what they learn of each other, and what the doctor makes of them."""

import random
import signal
import socket
from dataclasses import replace

import pytest
from harness import PLAIN, free_port, until

from ddplaunch.cli.commands.doctor import command_with
from ddplaunch.cluster import addresses
from ddplaunch.cluster.interfaces import Interface, gloo_picks, nccl_picks
from ddplaunch.cluster.order import Arrival, in_order
from ddplaunch.cluster.shared_state import SharedState
from ddplaunch.cluster.survey import NodeSurvey, plan_for
from ddplaunch.protocol.cluster import Member

KNOWN = [Interface("lo", "127.0.0.1"), Interface("docker0", "172.17.0.1"), Interface("eth0", "10.0.0.1")]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"node66": None, "node7": None, "Node10": None}, "node7 Node10 node66"),
        ({"10.0.0.10": None, "a": None, "10.0.0.9": None}, "10.0.0.9 10.0.0.10 a"),
        ({"a": 2, "b": 0, "c": 1}, "b c a"),
        ({"a": 7, "b": 3}, "b a"),
        ({"n10": 0, "n9": 0, "n11": 0}, "n9 n10 n11"),
        ({"a": None, "b": None, "c": 1, "d": 0}, "d c a b"),
        ({"a": 2, "b": None, "c": None, "d": None}, "b c a d"),
    ],
)
def test_the_order_does_not_depend_on_who_came_first(given, expected):
    for seed in range(10):
        arrivals = random.Random(seed).sample([Arrival(*entry) for entry in given.items()], len(given))
        assert [arrivals[position].host for position in in_order(arrivals)] == expected.split()


def test_c10d_honours_node_ranks(lab):
    lab.write("print(RANK)", preamble=PLAIN)
    meeting = ["--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    jobs = [lab.start(*meeting, "--local-addr", f"127.0.0.{2 - n}", "--node-rank", n, "train.py") for n in (0, 1)]
    assert [job.expect("ok").out for job in jobs] == ["0\n", "1\n"]


class CountingStore(dict):
    read = 0

    def set(self, key, value):
        self[key] = value.encode()

    def multi_set(self, keys, values):
        self.update(zip(keys, map(str.encode, values), strict=True))

    def get(self, key):
        self.read += len(self[key])
        return self[key]

    def multi_get(self, keys):
        return list(map(self.get, keys))


@pytest.mark.fast
def test_what_a_node_reads_of_the_others_does_not_grow_with_the_job():
    read = []
    for nodes in (8, 512):
        store = CountingStore()
        members = [Member(f"n{node}", 4 if node == 5 else 8, "", hosts_store=node == 2) for node in range(nodes)]
        for node, member in enumerate(members):
            SharedState(store, node, nodes).introduce(member)
        assert SharedState(store, 0, nodes).tell_shape() == members
        store.read = 0
        heard = SharedState(store, 7, nodes).hear_shape()
        assert heard == [
            member if node in (0, 2, 7) else replace(member, host="") for node, member in enumerate(members)
        ]
        read.append(store.read)
    assert read[1] < read[0] + 10


@pytest.mark.fast
def test_our_own_listener_is_found():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert addresses.is_listening_on(port) and listener.getsockname()
    assert not addresses.is_listening_on(port)


def test_the_last_screen_says_why_the_nodes_have_not_met(lab):
    lab.write("")
    job = lab.start("--nnodes", 2, "--node-rank", 1, "--master-port", free_port(), "train.py")
    until(lambda: "refuses" in job.err)
    job.process.send_signal(signal.SIGINT)
    job.expect("interrupted", [], "127.0.0.1 is loopback", "the port refuses connections", "Fix: If the nodes are")


@pytest.mark.fast
def test_the_interfaces_that_would_be_picked():
    assert gloo_picks({}, KNOWN, ["192.0.2.1", "10.0.0.1"]).name == "eth0"
    assert gloo_picks({}, KNOWN, ["127.0.1.1"]) == ("lo", "127.0.1.1") and gloo_picks({}, KNOWN, []).name == "lo"
    assert gloo_picks({"GLOO_SOCKET_IFNAME": "eth"}, KNOWN, []) == ("eth", "")
    assert nccl_picks({}, KNOWN).name == "eth0" and nccl_picks({}, KNOWN[:2]).name == "docker0"
    assert nccl_picks({}, [*KNOWN, Interface("ib0", "10.1.0.1")]).name == "ib0"
    asked = [nccl_picks({"NCCL_SOCKET_IFNAME": text}, KNOWN) for text in ("eth", "=eth", "^lo", "^=lo,docker0")]
    assert [interface.address for interface in asked] == ["10.0.0.1", "", "172.17.0.1", "10.0.0.1"]


def surveyed(outcome=lambda caller, node: "open"):
    surveys = []
    for node in range(3):
        own = Interface("eth0", f"10.0.0.{node}")
        survey = NodeSurvey(f"n{node}", "nccl", [own], {"gloo": own, "nccl": own}, {"torch": "2.9", "driver": "570"})
        survey.reached = {other: {f"10.0.0.{other}": outcome(node, other)} for other in range(3) if other != node}
        surveys.append(survey)
    return surveys


def faults(plan):
    return [(check.name, check.value) for check in plan.findings if check.state != "ok"]


@pytest.mark.fast
def test_the_doctor_names_the_odd_node():
    surveys = surveyed()
    assert faults(plan_for(surveys)) == []
    surveys[0].setup |= {"driver": "535", "NCCL_IB_DISABLE": "1"}
    assert faults(plan_for(surveys)) == [
        ("driver", "570 on n1, n2; 535 on n0"),
        ("NCCL_IB_DISABLE", "none on n1, n2; 1 on n0"),
    ]
    plan = plan_for(surveyed(lambda caller, node: "silent" if caller == 1 else "open"))
    assert faults(plan) == [("ports", "n1 reaches no other node")] and not plan.can_try
    ((_, found),) = faults(plan_for(surveyed(lambda caller, node: "silent" if node == 2 else "open")))
    assert found.startswith("n2: n0, n1 cannot reach it")


@pytest.mark.fast
def test_the_doctors_command_is_the_users_own_with_the_remedy():
    typed = ["--nnodes", "2", "--json", "--timeout=5", "--nccl_ifname", "lo", "--nccl-shm-off"]
    assert command_with(typed, []) == "ddplaunch --nnodes 2 --nccl_ifname lo --nccl-shm-off train.py"
    assert (
        command_with(typed, ["--nccl-ifname", "ib0"])
        == "ddplaunch --nnodes 2 --nccl-shm-off --nccl-ifname ib0 train.py"
    )
