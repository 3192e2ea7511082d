"""Benchmarks of large jobs: simulated nodes on one real TCPStore, and simulated ranks before the real judge."""

import importlib
import itertools
import math
import multiprocessing
import os
import random
import resource
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from common import show

from ddplaunch.core.rules import Timings
from ddplaunch.core.verdicts import judge
from ddplaunch.diagnose.places import located
from ddplaunch.protocol.cluster import Decision, Member, NodeView, RendezvousSettings
from ddplaunch.protocol.facts import GatheringFailed
from ddplaunch.protocol.frames import Frame, Stack
from ddplaunch.protocol.observations import Call, Collective, Evidence, Group, RankSummary, RankView
from ddplaunch.protocol.time_split import TimeSplit
from ddplaunch.protocol.verdicts import Policy, Verdict
from ddplaunch.render.last_screen import render
from ddplaunch.render.wording import word_verdict
from ddplaunch.runs.report import Report

_LONGEST_GATHERING = 45


def _simulate(nodes, seconds):
    """Each node is a thread with its own connection, which beats, polls and sums up 8 ranks at the agent's pace."""
    from ddplaunch.cluster.agent import BEAT_EVERY, POLL
    from ddplaunch.cluster.rendezvous import connect, serve
    from ddplaunch.cluster.shared_state import SharedState
    from ddplaunch.reaper.linux import tcp_bytes_received

    server = serve("127.0.0.1", 0)
    boards = [SharedState(connect("127.0.0.1", server.port)[0], node, nodes) for node in range(nodes)]
    boards[0].open()
    heard = []

    def live(shared):
        time.sleep(random.random() * POLL)
        beat_at, changes, every = 0.0, b"0", Timings().summary
        published_at = time.monotonic() - random.random() * every
        split = TimeSplit([81234.567, 9123.456, 7123.456, 1234.567, 1234.567], 48_200, 1_542_400)
        ranks = [RankSummary(shared.node * 8 + local, f"node{shared.node}", 10**6, time=split) for local in range(8)]
        while not (news := shared.poll()).decision:
            if time.monotonic() - published_at >= every:
                published_at = time.monotonic()
                shared.publish(NodeView(ranks))
            if shared.node == 0 and news.changes != changes:
                changes = news.changes
                shared.collect()
            if time.monotonic() - beat_at >= BEAT_EVERY:
                beat_at = time.monotonic()
                shared.beat()
            time.sleep(POLL)
        heard.append(time.monotonic())

    threads = [threading.Thread(target=live, args=(shared,), daemon=True) for shared in boards]
    for thread in threads:
        thread.start()
    time.sleep(1)
    # Both ends are in this process, so both directions count.
    received, began = sum(tcp_bytes_received().values()), time.monotonic()
    time.sleep(seconds)
    traffic = (sum(tcp_bytes_received().values()) - received) / (time.monotonic() - began) / nodes
    decided = time.monotonic()
    SharedState(server, 0, nodes).propose(Decision(Verdict.of("node_lost", [], GatheringFailed("x" * 4000))))
    for thread in threads:
        thread.join()
    assert len(heard) == nodes
    return traffic, max(heard) - decided


def store(repeats):
    """Store traffic at rest, and the time until the last node has heard a verdict."""
    for nodes in (2, 8, 64, 512):
        traffic, delay = _simulate(nodes, seconds=10)
        show(f"store traffic for each of {nodes} nodes", traffic, unit="B/s", digits=0)
        show("  until the last has heard a verdict", delay)


def _gather_as_we_do(backend, node, nodes, port):
    from ddplaunch.cluster.agent import rendezvous_for

    conf, endpoint = {"is_host": str(int(node == 0))}, f"127.0.0.1:{port}"
    settings = RendezvousSettings(
        backend, "job", "127.0.0.1", port, endpoint, nodes, nodes, node, node, "127.0.0.1", conf
    )
    rendezvous = rendezvous_for(settings, lambda status: None)
    return rendezvous, rendezvous.gather(Member(f"node{node}", 8, "default"))


def _gather_as_torchrun_does(backend, node, nodes, port):
    from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
    from torch.distributed.elastic.rendezvous import RendezvousParameters
    from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

    conf = {"is_host": node == 0, "rank": node, "timeout": 600}
    handler = get_rendezvous_handler(
        RendezvousParameters(backend, f"127.0.0.1:{port}", "job", nodes, nodes, "127.0.0.1", **conf)
    )
    found, spec = handler.next_rendezvous(), SimpleNamespace(role="default", local_world_size=8)
    SimpleElasticAgent._assign_worker_ranks(None, found.store, found.rank, found.world_size, spec)
    return handler, found


def _time_gathering(gather, backend, nodes, results):
    """Each node is a thread. The others start once node 0 listens, since torch's client backs off for seconds."""
    from ddplaunch.cluster.addresses import is_listening_on
    from ddplaunch.reaper.linux import tcp_bytes_received

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    pool = ThreadPoolExecutor(nodes)
    launchers = [pool.submit(gather, backend, 0, nodes, port)]
    while not (is_listening_on(port) or launchers[0].done()):
        time.sleep(0.01)
    began = time.monotonic()
    launchers += [pool.submit(gather, backend, node, nodes, port) for node in range(1, nodes)]
    for launcher in launchers:
        launcher.result()
    results.send((time.monotonic() - began, sum(tcp_bytes_received().values()) / nodes))


def gathering(repeats, backends=("static", "c10d"), sizes=(8, 64, 512)):
    """Until the last of 8, 64 and 512 simulated nodes knows its ranks, and the bytes for each node. One run each."""
    os.environ |= {"RES_OPTIONS": "attempts:0", "TORCH_CPP_LOG_LEVEL": "ERROR"}  # the store looks up every caller
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    for module in ("ddplaunch.cluster.agent", "torch.distributed.elastic.agent.server.api"):
        importlib.import_module(module)  # before any clock runs
    context = multiprocessing.get_context("fork")
    for backend, nodes in itertools.product(backends, sizes):
        figures = []
        for gather in (_gather_as_we_do, _gather_as_torchrun_does):
            ours, theirs = context.Pipe()
            process = context.Process(target=_time_gathering, args=(gather, backend, nodes, theirs))
            process.start()
            figures.append(ours.recv() if ours.poll(_LONGEST_GATHERING) else (math.nan, math.nan))
            process.kill()
            process.join()
        seconds, traffic = zip(*figures, strict=True)
        show(f"gathering {nodes} nodes, {backend} (nan: over {_LONGEST_GATHERING} s)", *seconds)
        show("  for each node", *traffic, unit="B", digits=0)


def _stalled_job(ranks, odd_one_waits):
    views = []
    for rank in range(ranks):
        is_odd = rank == 2077
        done = [Collective(seq, "all_reduce", 4096, True) for seq in range(1, 24)]
        last = [Collective(24, "barrier")] * odd_one_waits if is_odd else [Collective(24, "all_reduce", 4096)]
        first = rank // 8 * 8
        groups = [
            Group("0", "nccl", 600, [], done + last, entered=len(done + last)),
            Group(str(first + 1), "nccl", 600, [*range(first, first + 8)], done, entered=len(done)),
        ]
        stack = Stack("main", [Frame("train.py", 88 if is_odd else 97, "main", "loss.backward()", True)])
        call = Call("collective", "all_reduce") if last else None
        evidence = Evidence([stack], ranks, groups=groups, call=call, still=20.0, busy=True)
        views.append(RankView(rank, f"node{rank // 8}", quiet=20.0, joined=True, backwards=23, evidence=evidence))
    return views


def judging(repeats):
    """From 4,096 ranks' views to the text of the report."""
    for kind in ("desync", "hang"):
        views, times = _stalled_job(4096, odd_one_waits=kind == "desync"), []
        for _ in range(repeats):
            began = time.monotonic()
            verdict = located(judge(views, Policy(hang_timeout=10)), views, everyone=True)
            text = render(Report(verdict.exit_code, word_verdict(verdict)), width=80)
            times.append(time.monotonic() - began)
        assert (verdict.kind, verdict.ranks) == (kind, [2077]), text
        show(f"judging 4,096 ranks: {kind}", statistics.median(times))
        show("  its report", text.count("\n") + 1, unit="lines", digits=0)
