"""Hosts that are cut apart in the middle of a job."""

import time

import pytest
from harness import DDP, until

pytestmark = pytest.mark.network

TRAINING = """
    while not __import__("ddplaunch").any_rank(os.path.exists("go")):
        update(loss_of())
        open(f"world{dist.get_world_size()}.{RANK}", "w").close()
        time.sleep(0.05)
"""
DROP_ALL = """table inet cut {
    chain input { type filter hook input priority 0; iifname "eth0" drop; }
    chain output { type filter hook output priority 0; oifname "eth0" drop; }
}"""


def start(network, *flags, static=True):
    network.lab.write(TRAINING, preamble=DDP)
    jobs = []
    for node in range(3):
        own = (
            ["--master-addr", "10.77.0.1", "--node-rank", node]
            if static
            else ["--rdzv-conf", f"is_host={int(not node)}"]
        )
        jobs.append(network.launch(node, "--nccl-ifname", "eth", *flags, *own, "train.py"))
    await_world(network.lab, 3)
    return jobs


def await_world(lab, size):
    until(lambda: len(list(lab.folder.glob(f"world{size}.*"))) == size)


@pytest.mark.parametrize("node", [0, 2])
def test_five_seconds_of_loss_stop_nothing(lab, network, node):
    jobs = start(network, "--nnodes", 3)
    network.nft(node, DROP_ALL)
    time.sleep(5)
    network.nft(node, "flush ruleset")
    lab.touch("go")
    for job in jobs:
        job.expect("ok")


@pytest.mark.parametrize("node", [0, 2], ids=["the store's host", "another host"])
def test_a_cut_ends_both_sides(lab, network, node):
    jobs = start(network, "--nnodes", 3)
    cut_at = network.nft(node, DROP_ALL)
    for job in jobs:
        job.expect("node_lost")
    print(f"\nhost{node} cut off: all launchers gone after {time.monotonic() - cut_at:.1f} s")
    assert [job.verdict["hosts"] for job in jobs if job is not jobs[node]] == [[f"host{node}"]] * 2
    assert not lab.processes()


def test_an_elastic_job_goes_on_without_the_cut_host(lab, network):
    jobs = start(network, "--nnodes", "2:3", "--rdzv-backend", "c10d", "--rdzv-endpoint", "10.77.0.1", static=False)
    cut_at = network.nft(2, DROP_ALL)
    await_world(lab, 2)
    print(f"\ntraining again on two hosts after {time.monotonic() - cut_at:.1f} s")
    jobs[2].expect("node_lost")
    lab.touch("go")
    for job in jobs[:2]:
        job.expect("ok")
