"""A record that cannot be read costs only itself, and the launcher names it."""

import os
import socket
import sys

import pytest
from harness import PLAIN, free_port

from ddplaunch.protocol.cluster import NodeView
from ddplaunch.protocol.codec import Unreadable, dumps, loads
from ddplaunch.protocol.keeper import AdoptChild
from ddplaunch.protocol.observations import RankView, StepLimit
from ddplaunch.protocol.wire import Channel


@pytest.fixture
def channels():
    ends = list(map(Channel, socket.socketpair()))
    yield ends
    for end in ends:
        end.close()


@pytest.mark.parametrize(
    ("line", "tag"),
    [
        (b'{"type":"from_the_future","secret":1}', "from_the_future"),
        (b'{"type":"adopt_child"}', "adopt_child"),
        (b"not JSON", ""),
        (b"[]", ""),
        (b"{}", ""),
    ],
)
def test_both_ends_hear_of_an_unreadable_line_once_and_the_next_arrives(channels, line, tag):
    sender, receiver = channels
    sender.socket.sendall(line + b"\n")
    sender.send(AdoptChild("next"))
    assert receiver.receive() == [Unreadable(tag), AdoptChild("next")]
    assert sender.receive() == [Unreadable(tag)]
    assert receiver.receive() == [] and not receiver.closed


def test_the_descriptors_of_an_unreadable_record_are_closed_and_not_given_to_the_next(channels):
    sender, receiver = channels
    reader, writer = os.pipe2(os.O_NONBLOCK)
    socket.send_fds(sender.socket, [b'{"type":"from_the_future","fds":1}\n'], [writer])
    sender.send(AdoptChild("next"), [reader])
    os.close(writer)
    os.close(reader)
    (received,) = receiver.receive()[1].fds
    with open(received, "rb", buffering=0) as pipe:
        assert pipe.read(1) == b""


def test_an_unknown_record_inside_a_message_costs_only_itself():
    view = NodeView([], [RankView(0, exit_code=0, observations=[StepLimit(3)])])
    (rank,) = loads(NodeView, dumps(view).replace("step_limit", "from_the_future")).details
    assert rank.exit_code == 0 and rank.observations == [Unreadable("from_the_future")]


def test_a_job_goes_on_watched_after_a_rank_has_sent_an_unknown_record(lab):
    code = """
        from _ddplaunch.protocol.codec import Message
        from _ddplaunch.protocol.probe import ProbeDegraded
        from _ddplaunch.rank.bootstrap import probe
        class FromTheFuture(Message):
            pass
        probe.connection.send(FromTheFuture())
        probe.connection.send(ProbeDegraded("test", "still heard"))
    """
    job = lab.plain(code, n=1).wait()
    assert job.code == 0 and job.err.count("could not read a record of the type 'from_the_future'") == 1
    assert "still heard" in job.err and "from_the_future" in job.report["warnings"][0]


def test_nodes_finish_though_one_tells_of_what_the_agents_and_node_0_do_not_know(lab):
    newer = """if True:
        from ddplaunch.cli.main import main
        from ddplaunch.protocol.observations import Observation
        from ddplaunch.runtime.ranks.rank import Rank
        class FromTheFuture(Observation):
            pass
        def note_exit(self, *args, real=Rank.note_exit):
            self.view.keep(FromTheFuture())
            real(self, *args)
        Rank.note_exit = note_exit
        main()
    """
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    script = lab.write("ready()", preamble=PLAIN)
    first = lab.start(*flags, "--node-rank", 0, script)
    second = lab.start(*flags, "--node-rank", 1, script, launcher=[sys.executable, "-c", newer])
    second.expect("ok")
    assert "'from_the_future'" in first.expect("ok").err
