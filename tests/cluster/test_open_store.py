"""The store between nodes has no password, so no output, exception text or source line goes into it."""

import dataclasses
import os
import socket

import pytest
from harness import DDP, PLAIN, needs_recorder

from ddplaunch import checks
from ddplaunch.cluster.store import open_server
from ddplaunch.core.verdicts import judge
from ddplaunch.diagnose.places import located
from ddplaunch.protocol import crash_causes, facts, nan_origin, observations, probe
from ddplaunch.protocol.cluster import Decision, NodeView
from ddplaunch.protocol.codec import dumps
from ddplaunch.protocol.frames import Frame, Stack
from ddplaunch.protocol.observations import Caught, Ending, Evidence, MutedLine, RankView
from ddplaunch.protocol.texts import text_fields
from ddplaunch.protocol.verdicts import Policy
from ddplaunch.render.wording import word_verdict
from ddplaunch.runtime.nodes.withheld import Withheld

FRAME = Frame("/a/train.py", 7, "main", "load('HUSH')", True)
GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer HUSH"
WATCHDOG = "HUSH [Rank 0] Watchdog caught collective operation timeout"


def raised(headline, **more):
    traceback = (
        f'Traceback (most recent call last):\n  File "/a/train.py", line 7, in main\n    {FRAME.code}\n{headline}'
    )
    return Ending("raised", 1, headline, traceback, [FRAME], **more)


def crashed(headline, **more):
    return {"exit_code": 1, "raised": True, "ending": raised(headline), **more}


@pytest.mark.fast
@pytest.mark.parametrize("policy", [Policy(), Policy(is_on_cpu=True)], ids=["gpu", "cpu"])
@pytest.mark.parametrize(
    ("victim", "guilty"),
    [
        (crashed(GONE), crashed("KeyError: 'HUSH'")),
        (crashed(GONE), crashed("ValueError\nHUSH, in a note")),
        (crashed(GONE), crashed("torch.OutOfMemoryError: CUDA out of memory HUSH")),
        (crashed(GONE), {"exit_code": 3, "tail": "HUSH\nand HUSH\n"}),
        (crashed(GONE), {"exit_code": 1, "ending": Ending("exit", 1, "HUSH: no", frames=[FRAME])}),
        (crashed(GONE), {"evidence": Evidence([Stack("main", [FRAME])], in_flight=raised("OSError: no cuda HUSH"))}),
        ({"exit_code": -6, "tail": WATCHDOG}, {"quiet": 9.0, "evidence": Evidence([Stack("main", [FRAME])])}),
        ({}, crashed("KeyError", backwards=2, caught=[Caught("OSError: HUSH", [Frame("b.py", 1, "f")], 1, 2, 2)])),
        ({}, crashed("KeyError: HUSH", backwards=2, caught=[Caught(GONE, [Frame("b.py", 1, "f")], 1, 2, 2)])),
        (
            {},
            {
                "exit_code": 1,
                "tail": "12:00 shown HUSH",
                "ending": raised("E", muted=[MutedLine("a:1", 'print("shown", x)'), MutedLine("a:2", "lost HUSH")]),
            },
        ),
    ],
)
def test_the_guilty_node_says_what_a_lone_node_would(victim, guilty, policy):
    views = [RankView(0, "a", **victim), RankView(1, "b", failure_order=1, **guilty)]
    nodes = [Withheld(), Withheld()]
    nodes[0].host, nodes[1].host = "a", "b"
    sent = [node.withhold(NodeView([], [view])).details[0] for node, view in zip(nodes, views, strict=True)]
    alone, shared = (
        located(judge(rank_views, policy, 10.0, True), rank_views, everyone=False) for rank_views in (views, sent)
    )
    decision = nodes[0].withhold(Decision(shared))
    assert "HUSH" not in dumps([sent, decision])
    on_a, on_b = (word_verdict(node.restore(decision.verdict)) for node in nodes)
    assert on_b == word_verdict(alone)
    assert (on_a.summary, on_a.hosts, on_a.where, on_a.hints) == (on_b.summary, on_b.hosts, on_b.where, on_b.hints)


@pytest.mark.fast
def test_no_name_is_withheld_by_oversight():
    """A new field that only names something belongs in NAMING_FIELDS, and one with free text here."""
    free_text = {"code", "command", "error", "headline", "lines", "tail", "text", "traceback", "what"}
    never_sent = {"last_status", "sizes", "status", "values"}
    kinds = [
        kind
        for module in (crash_causes, facts, nan_origin, observations, probe, *checks.modules("records"))
        for kind in vars(module).values()
    ]
    withheld = {name for kind in kinds if dataclasses.is_dataclass(kind) for name in text_fields(kind)}
    assert withheld == free_text | never_sent


@pytest.fixture(autouse=True)
def no_name_lookups(monkeypatch):
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")  # torch's store asks DNS for the name of each caller


class TwoNodes:
    """Their store is the test's, so that it outlasts them."""

    def __init__(self, lab, *flags):
        self._store = open_server(socket.create_server(("127.0.0.1", 0)))
        if not hasattr(self._store, "list_keys"):
            pytest.skip("this torch cannot list a store's keys")
        shared = ["--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{self._store.port}"]
        shared += ["--rdzv-id", "job", "--rdzv-conf", "is_host=0", *flags]
        self.jobs = [  # nodes are numbered by their addresses
            lab.start(*shared, "--local-addr", f"127.0.0.{node + 1}", "--name", f"node{node}", "train.py")
            for node in range(2)
        ]

    def dump(self):
        keys = self._store.list_keys()
        return b"\n".join([*map(str.encode, keys), *self._store.multi_get(keys)])

    def expect(self, kind, summary, only_on_its_node):
        judging, guilty = (job.expect(kind, [1], summary, "(node 1)") for job in self.jobs)
        assert judging.verdict["where"] == guilty.verdict["where"]
        assert only_on_its_node in guilty.screen and only_on_its_node not in judging.screen
        assert f'"kind":"{kind}"'.encode() in self.dump()
        assert b"HUSH" not in self.dump()


def test_commands_and_a_crash(lab):
    code = """
        print("HUSH output")
        def wait_for_pipe(): os.close(os.open(f"ready{RANK}", os.O_CREAT)); os.open(f"go{RANK}", os.O_RDONLY)
        wait_for_pipe()  # HUSH in the source
        {}["hush".upper()] if RANK else time.sleep(1000)
    """
    for rank in range(2):  # the ranks stay at one line of the script, where polling would be caught in a library too
        os.mkfifo(lab.folder / f"go{rank}")
    lab.write(code, preamble=PLAIN)
    nodes = TwoNodes(lab)
    lab.await_ready()
    for command, in_store in [
        (["top"], b'"rate"'),
        (["stacks"], b"wait_for_pipe"),
        (["profile", "--seconds", 1], b"counts"),
    ]:
        shown = lab.run(*command, "node1", "--json").out
        assert in_store in nodes.dump() and b"HUSH" not in nodes.dump()
        assert command == ["top"] or ("os.O_RDONLY" in shown and '"code": ""' not in shown)
    for rank in range(2):
        (lab.folder / f"go{rank}").write_text("")
    nodes.expect("crash", f"rank 1 raised KeyError at {lab.line('upper')}", "KeyError: 'HUSH'")
    assert "The traceback is on" in nodes.jobs[0].screen


def test_a_hang(lab):
    code = """
        import ddplaunch
        try:
            raise OSError("HUSH handled") if RANK else SystemExit
        except OSError:
            with ddplaunch.phase("retry", 2):
                time.sleep(1000)  # HUSH
    """
    lab.write(code, preamble=PLAIN)
    TwoNodes(lab).expect("hang", "rank 1 made no progress", "OSError: HUSH handled")


@needs_recorder
def test_a_desync(lab):
    code = """
        import logging
        for step in range(20):
            try:
                loss = loss_of()  # HUSH
                if (RANK, step) == (1, 5):
                    raise ValueError("HUSH caught")
                update(loss)  # HUSH
            except ValueError:
                logging.getLogger().exception("skipped")
        dist.barrier()  # HUSH
    """
    lab.write(code, preamble=DDP)
    TwoNodes(lab).expect("desync", "rank 1 caught ValueError", "Its message: HUSH caught")


def test_a_nan(lab):
    code = """
        for step in range(10**9):
            loss = loss_of()
            if (RANK, step) == (1, 5):
                loss = loss * torch.nan  # HUSH
            update(loss)  # HUSH
    """
    lab.write(code, preamble=DDP)
    TwoNodes(lab, "--trace-nan").expect("nan", "rank 1 had a NaN loss", "torch.nan # HUSH")
