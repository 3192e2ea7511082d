"""After a success, what the script left behind is waited for while it writes or sends, and is named if it is ended."""

import signal
import socket
import sys
import threading
import time

import pytest
from harness import PLAIN, until
from simulation import Fate, World

from ddplaunch.core import commands as do
from ddplaunch.core.events import Leftover
from ddplaunch.protocol import facts
from ddplaunch.protocol.observations import EndedProcess

# ---- On a simulated clock, where the ranks end after 1 s


def leaving(leftovers, **rules):
    world = World(fates=lambda *_: Fate(1), **rules)
    world.nodes[-1].leftovers = leftovers
    return world, world.nodes[-1]


def upload(rate=10**6, **signs):
    return [Leftover(7, "upload", rate, **signs)]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("leftovers", "waited", "is_ended"),
    [
        pytest.param(lambda t: [], 0, False, id="none"),
        pytest.param(lambda t: upload() if t < 200 else [], 200, False, id="an upload"),
        pytest.param(lambda t: upload(20_000) if t < 100 else [], 100, False, id="a slow one"),
        pytest.param(lambda t: upload(), 220, True, id="an endless one"),
        pytest.param(lambda t: upload(10**6 * (t > 4)) if t < 50 else [], 50, False, id="a late start"),
        pytest.param(lambda t: upload(10**6 * (not 20 < t < 45)) if t < 60 else [], 60, False, id="a long pause"),
        pytest.param(lambda t: upload(0, may_go_on=True) if t < 25 else [], 25, False, id="computing"),
        pytest.param(lambda t: upload(0), 5, True, id="idle"),
        pytest.param(lambda t: upload(8000), 5, True, id="chatter"),
        pytest.param(lambda t: upload(10**6 * (t < 0.3)), 5.3, True, id="idle once it has started"),
        pytest.param(lambda t: upload(10**6 * (t < 100)), 130, True, id="a daemon that is done"),
        pytest.param(lambda t: upload(0, may_go_on=True), 30, True, id="spinning"),
        pytest.param(lambda t: upload(0) if t < 1 else None, 30, True, id="no answer"),
    ],
)
def test_how_long_a_leftover_is_waited_for(leftovers, waited, is_ended):
    world, node = leaving(leftovers, shutdown_timeout=2, outwaits_saves=False, leftover_timeout=220)
    world.run()
    assert node.verdict.kind == "ok" and node.ended_at == pytest.approx(1.1 + waited, abs=0.3 if waited else 0.05)
    assert node.reports[0].ended == [EndedProcess(7, "upload", was_busy=waited == 220)] * is_ended
    assert node.said(do.Say) == [do.Say(facts.AwaitingLeftovers(["upload"]))] * bool(waited)


@pytest.mark.fast
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_ends_the_wait_and_names_what_was_cut_short(signum):
    world, node = leaving(lambda t: upload())
    world.at(50, lambda: node.signal(signum))
    world.run()
    assert node.verdict.kind == "ok" and node.ended_at < 50.1
    assert node.reports[0].ended == [EndedProcess(7, "upload", was_busy=True)]


@pytest.mark.fast
def test_the_time_that_a_job_was_suspended_is_no_pause_of_its_upload():
    world, node = leaving(lambda t: upload(10**6 * (not 1 < t < 102)) if t < 110 else [])
    world.at(2, lambda: node.freeze(100))
    world.run()
    assert node.ended_at > 110 and not node.reports[0].ended


@pytest.mark.fast
def test_an_upload_outlasts_the_other_nodes():
    world, node = leaving(lambda t: upload() if t < 200 else [], nodes=2)
    assert [member.verdict.kind for member in world.run().nodes] == ["ok", "ok"]
    assert node.ended_at > 200 and not node.reports[0].ended


@pytest.mark.fast
def test_nothing_is_waited_for_after_a_crash():
    world, node = leaving(lambda t: upload())
    world.fates = lambda *_: Fate(1, 1)
    assert world.run().now < 3 and not node.said(do.LookAtLeftovers)


# ---- With real processes

# An idle leftover gets 3 s, and one that pauses no more.
IMPATIENT = [
    sys.executable,
    "-c",
    "import functools; from ddplaunch.runtime import supervisor as s; "
    "s.Timings = functools.partial(s.Timings, idle_leftover=3, pausing_leftover=3, mention_leftovers=0); "
    "from ddplaunch.cli.main import main; main()",
]
SLOWLY = """
    {}
    ready()
    for _ in range(100):
        {}
        time.sleep(0.05)
    open("done", "w").close()
"""


def leave_behind(lab, code, *flags):
    lab.write(code, "helper.py", preamble="import socket\n" + PLAIN)
    start = "import subprocess; subprocess.Popen([sys.executable, 'helper.py', '--key=secret'], start_new_session=True)"
    return lab.plain(f"{start}; wait_for('ready0')", *flags, n=1, launcher=IMPATIENT)


@pytest.mark.parametrize(
    ("opening", "step"),
    [
        ("file = open('copy', 'wb', 0)", "file.write(bytes(50_000))"),
        ("pass", "os.system('head -c 1000000 /dev/zero >> copy')"),
        ("pipe = os.popen('cat > /dev/null', 'w')", "pipe.write('x' * 50_000)"),
    ],
    ids=["writes", "runs brief commands", "fills a pipe"],
)
def test_a_leftover_that_moves_data_finishes(lab, opening, step):
    job = leave_behind(lab, SLOWLY.format(opening, step)).expect("ok")
    assert (lab.folder / "done").exists() and not job.report["ended"]
    assert "waiting for what the script left behind (python helper.py" in job.err


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
def test_an_upload_from_memory_through_a_socket_finishes(lab, family):
    address = ("127.0.0.1", 0) if family == "AF_INET" else f"\0{lab.env['TEST_MARK']}"
    with socket.create_server(address, family=getattr(socket, family)) as server:

        def receive():
            with server.accept()[0] as connection:
                while connection.recv(50_000):
                    time.sleep(0.05)

        threading.Thread(target=receive, daemon=True).start()
        opening = f"link = socket.socket(socket.{family}); link.connect({server.getsockname()!r})"
        leave_behind(lab, SLOWLY.format(opening, "link.sendall(bytes(60_000))")).expect("ok")
    assert (lab.folder / "done").exists()


def test_a_leftover_that_only_chatters_and_reads_is_ended_and_named(lab):
    code = """
        open("data", "wb").write(bytes(2_000_000))
        ready()
        while True:
            open("data", "rb").read()
            print("alive", file=open("heartbeat", "a"))
            [open("/proc/meminfo").read() for _ in range(5)]
            os.system("head -c 5000 /dev/zero | wc -c")
            time.sleep(0.05)
    """
    job = leave_behind(lab, code).expect("ok", [], "not seen to write or send any more: python helper.py (pid")
    assert ("python helper.py", False) in [(leftover["name"], leftover["was_busy"]) for leftover in job.report["ended"]]


def test_an_endless_writer_is_ended_at_the_timeout(lab):
    code = """
        ready()
        while True:
            open(os.devnull, "wb").write(bytes(100_000))
            time.sleep(0.02)
    """
    leave_behind(lab, code, "--leftover-timeout", 2).expect("ok", [], "still writing or sending: python helper.py")


def test_ctrl_c_ends_an_upload_and_says_so(lab):
    code = """
        ready()
        for step in range(10**9):
            open(os.devnull, "wb").write(bytes(100_000))
            if step == 50:
                open("going", "w").close()
            time.sleep(0.02)
    """
    job = leave_behind(lab, code)
    until(lambda: (lab.folder / "going").exists() and "waiting for" in job.err)
    job.process.send_signal(signal.SIGINT)
    job.expect("ok", [], "still writing or sending: python helper.py (pid")
