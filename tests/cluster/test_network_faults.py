"""Why nodes cannot meet, and what the doctor finds, on hosts in network namespaces."""

import json
import signal
import sys
import time

import pytest
from harness import until

pytestmark = pytest.mark.network

NAMES = "\n".join(f"10.77.0.{node + 1} host{node}" for node in range(3))
FILTER = """table inet wall {
    chain input { type filter hook input priority 0; iifname "eth0" tcp flags & (syn | ack) == syn drop; }
}"""
MISSING = {
    "static": "missing: 1; node 0 listens on port 29500 at 10.77.0.1",
    "c10d": "missing: 1; this node listens on port 29500 at 10.77.0.1",
}


def meeting(backend, node, host, port=29500, nodes=2):
    if backend == "static":
        return ["--nnodes", nodes, "--node-rank", node, "--master-addr", host, "--master-port", port]
    return ["--nnodes", nodes, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"{host}:{port}"]


@pytest.mark.parametrize("backend", ["static", "c10d"])
@pytest.mark.parametrize("cause", ["unknown name", "loopback", "refused", "firewall", "stranger"])
def test_the_cause_is_named_while_waiting_and_on_the_last_screen(lab, network, backend, cause):
    lab.write("")
    host, port, names = "host0", 29500, NAMES
    says = [MISSING[backend], ""]
    match cause:
        case "unknown name":
            host, says = "head", ["does not resolve", "the name does not resolve"]
        case "loopback":
            names, says = "127.0.1.1 host0", ["host0 resolves to loopback (127.0.1.1)"] * 2
        case "refused":
            port, says[1] = 29501, "the port refuses connections"
        case "firewall":
            network.nft(0, FILTER)
            says[1] = "nothing answers, as behind a firewall"
        case "stranger":
            network.launch(0, "-m", "http.server", 8000, names=names, program=sys.executable)
            port, says[1] = 8000, "something else answers there"
    began = time.monotonic()
    jobs = [
        network.launch(n, *meeting(backend, n, host, port if n else 29500), "train.py", names=names) for n in (0, 1)
    ]
    until(lambda: all(text in job.err for job, text in zip(jobs, says, strict=True)), 60)
    print(f"\n{backend}, {cause}: named after {time.monotonic() - began:.1f} s")
    for job in jobs:
        job.process.send_signal(signal.SIGINT)
    for job, text in zip(jobs, says, strict=True):
        job.expect("interrupted", [], text, "Fix:")


def examine(lab, network, names):
    del lab.env["GLOO_SOCKET_IFNAME"]
    words = [["doctor", "--json", *meeting("static", node, "10.77.0.1", nodes=3)] for node in range(3)]
    jobs = [network.launch(node, *words[node], names=names[node]) for node in range(3)]
    assert [job.wait().code for job in jobs] == [1] * 3 and not lab.processes(), jobs[0].err
    found = json.loads(jobs[2].out)
    return found, [(check["name"], check["value"]) for check in found["findings"] if check["state"] == "broken"]


def test_the_doctor_finds_a_wrong_interface(lab, network):
    found, ((name, value),) = examine(lab, network, [NAMES, NAMES, "127.0.1.1 host2"])
    assert name == "gloo interface" and value.startswith("host2 would pick lo, and host0, host1 cannot reach it")
    assert "GB/s" in found["findings"][-1]["value"]
    assert found["command"].endswith(
        "--node-rank 2 --master-addr 10.77.0.1 --master-port 29500 --nccl-ifname eth0 train.py"
    )


def test_the_doctor_finds_a_node_behind_a_filter(lab, network):
    network.nft(1, FILTER)
    found, broken = examine(lab, network, [NAMES] * 3)
    assert broken == [
        ("ports", "host1: host0, host2 cannot reach it at 10.77.0.2 (nothing answers, as behind a firewall)")
    ]
    assert not found["command"]
