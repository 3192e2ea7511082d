import contextlib
import re
import subprocess
import threading

import psutil
import pyte
import pytest
from harness import PLAIN, until
from hypothesis import strategies as st
from seeded import given
from terminal import Terminal

from ddplaunch.console.lines import Console, Source
from ddplaunch.console.terminal import TerminalConsole
from ddplaunch.log_file import LogFile


@pytest.mark.fast
def test_lines_of_different_ranks_never_mix(lab):
    job = lab.plain("for i in range(2000): print(RANK, i, RANK, RANK)", n=4).expect("ok")
    assert sorted(job.out.splitlines()) == sorted(f"{r} {i} {r} {r}" for r in range(4) for i in range(2000))


def test_bytes_pass_unchanged_and_our_words_go_to_stderr(lab):
    job = lab.plain(r"os.write(1, b'\xff\xfe[red]a\r\n\0last')", n=1, stdout=subprocess.PIPE)
    assert job.process.stdout.read() == b"\xff\xfe[red]a\r\n\0last"
    assert job.expect("ok").err.startswith(f"ddplaunch: run {job.report['run_id']}\nddplaunch: ok")


@pytest.mark.fast
def test_prefix_on_request_and_order_of_streams_in_one_file(lab):
    job = lab.plain("print('a'); print('b', file=sys.stderr); print('c')", "--prefix", n=1, stderr=subprocess.STDOUT)
    assert job.wait().out.splitlines()[1:4] == ["[0] a", "[0] b", "[0] c"]


def test_an_endless_line_does_not_grow_us(lab):
    job = lab.plain("for _ in range(1000): os.write(1, b'x' * 10**6)\nwait_for('go')", n=1, stdout=subprocess.PIPE)
    size = 0
    while size < 10**9:
        size += len(job.process.stdout.read1(1 << 20))
    status = open(f"/proc/{job.process.pid}/status").read()  # noqa: SIM115
    assert int(status.partition("VmHWM:")[2].split()[0]) < 150_000
    lab.touch("go")
    job.expect("ok")
    assert sum(path.stat().st_size for path in (lab.folder / "state").rglob("*.log*")) < 100 << 20


@pytest.mark.fast
def test_a_stalled_reader_is_no_hang_and_loses_nothing(lab):
    code = "ready()\nfor _ in range(400): os.write(1, b'x' * 99999 + b'\\n')"
    job = lab.plain(code, "--hang-timeout", "1", stdout=subprocess.PIPE)
    lab.await_ready()
    threading.Event().wait(4)  # the stall under test
    assert psutil.Process(job.process.pid).memory_info().rss < 80 << 20
    assert len(job.process.stdout.read()) == 80_000_000
    job.expect("ok")


@pytest.mark.fast
def test_a_stalled_reader_does_not_hold_up_a_stop(lab):
    job = lab.plain("ready()\nwhile True: print('x' * 9999)", stdout=subprocess.PIPE)
    lab.await_ready()
    job.process.terminate()
    job.expect("interrupted", code=143)


@pytest.mark.fast
def test_a_full_disk_and_an_unwritable_home(lab):
    with open("/dev/full", "wb") as full:
        job = lab.plain("for _ in range(1000): print('x' * 999)", stdout=full, env={"XDG_STATE_HOME": "/proc/none"})
    assert "No space left" in job.expect("ok").err and "leaves no record" in job.err


@pytest.mark.fast
def test_on_a_terminal_bars_colours_and_ranks(lab):
    code = """
        from tqdm import tqdm
        print(f"\\033[31mred\\033[0m {sys.stdout.isatty()} {os.get_terminal_size().columns}")
        if RANK == 0:
            for step in tqdm(range(3), desc="epoch", mininterval=0):
                if step == 1:
                    wait_for("ready1")
        else:
            wait_for("go")
            print("an interruption")
            wait_for("seen")
            ready()
    """
    job = Terminal(lab, ["--nproc", 2, lab.write(code, preamble=PLAIN)])
    job.see("[0] epoch:  33%")
    lab.touch("go")
    job.see("[1] an interruption")
    until(lambda: job.lines[-1].startswith("[0] epoch:  33%"))
    lab.touch("seen")
    job.expect("ok")
    assert {"[0] red True 76", "[1] red True 76"} <= set(job.lines) and b"\x1b[31mred" in job.raw
    assert [line[:15] for line in job.lines if "epoch" in line] == ["[0] epoch: 100%"]


TQDM_BY_POSITION = """
    from tqdm import tqdm
    for step in tqdm(range(40), desc=f"bar{RANK}", position=RANK, mininterval=0, miniters=1):
        half_way(step == 20)
"""
NESTED_TQDM = """
    from tqdm import tqdm
    for epoch in tqdm(range(2), desc="outer", mininterval=0, disable=RANK > 0):
        for step in tqdm(range(10), desc="inner", leave=False, mininterval=0, miniters=1, disable=RANK > 0):
            half_way((epoch, step) == (1, 5))
            RANK and step == 1 and print("line", epoch)
"""
RICH = """
    from rich.progress import Progress
    with Progress(auto_refresh=False) as progress:
        tasks = [progress.add_task(f"{name}{RANK}", total=10) for name in ("load", "train")]
        for step in range(10):
            half_way(step == 5)
            for task in tasks:
                progress.update(task, advance=1, refresh=True)
"""


@pytest.mark.parametrize(
    ("code", "midway", "at_the_end"),
    [
        (TQDM_BY_POSITION, ["[0] bar0: 50%", "[1] bar1: 50%"], ["[0] bar0: 100%", "[1] bar1: 100%"]),
        (
            NESTED_TQDM,
            ["[1] line 0", "[1] line 1", "[0] outer: 50%", "[0] inner: 50%"],
            ["[0] outer: 100%", "[1] line 0", "[1] line 1"],
        ),
        (
            RICH,
            ["[0] load0 50%", "[0] train0 50%", "[1] load1 50%", "[1] train1 50%"],
            ["[0] load0 100%", "[0] train0 100%", "[1] load1 100%", "[1] train1 100%"],
        ),
    ],
    ids=["tqdm by position", "nested tqdm", "rich"],
)
def test_bars_of_several_rows_keep_their_place(lab, code, midway, at_the_end):
    def rows():
        words = [re.sub(r"[━╺╸]|%.*", lambda found: found[0][0].strip("━╺╸"), line).split() for line in job.lines]
        return [" ".join(row) for row in words if row[0] != "ddplaunch:"]

    before = "def half_way(is_there):\n    is_there and wait_for('go')\nprint('kept'); ready(); wait_for(f'ready{1 - RANK}')\n"
    job = Terminal(lab, ["--nproc", 2, lab.write(code, preamble=PLAIN + before)])
    with contextlib.suppress(AssertionError):
        until(lambda: [row for row in rows() if "kept" not in row] == midway, 30)
    assert [row for row in rows() if "kept" not in row] == midway
    lab.touch("go")
    job.expect("ok")
    assert sorted(rows()) == sorted(["[0] kept", "[1] kept", *at_the_end])


@pytest.mark.fast
def test_a_ranks_text_is_only_text_in_the_report(lab):
    job = lab.plain(r"raise ValueError('[bold]x[/nope] \x1b[2J $(touch pwned) \udcff')", n=1)
    assert "[bold]x[/nope]" in job.expect("crash", [0]).screen and "\x1b" not in job.screen
    assert not (lab.folder / "pwned").exists()


@pytest.mark.fast
def test_a_kept_log_is_bounded_and_ends_with_the_last_words(tmp_path):
    log = LogFile(str(tmp_path / "log"), limit=100)
    for number in range(1000):
        log.write(b"%d\n" % number)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 210
    assert (tmp_path / "log").read_text().endswith("999\n")


pieces = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 2, 3]), st.booleans()), max_size=20)


@pytest.mark.fast
@given(pieces)
def test_a_terminal_ends_up_with_each_sources_whole_lines(writes):
    console, sources = TerminalConsole(), [Source(b"%d:" % number) for number in range(3)]
    screen, written = pyte.Screen(80, 40), [b""] * 3
    for number, length, ends_line in [*writes, *((number, 1, True) for number in range(3))]:
        data = b"abc"[number : number + 1] * length + b"\n" * ends_line
        written[number] += data
        pyte.ByteStream(screen).feed(console.render(sources[number], data).replace(b"\n", b"\r\n"))
    for number in range(3):
        shown = [line[2:].rstrip() for line in screen.display if line.startswith(f"{number}:")]
        assert shown == written[number].decode().splitlines()


moves = st.sampled_from([b"\rab\x1b[K", b"\rcdef\x1b[K", b"\r\x1b[2K", b"\n\r\x1b[2Kg", b"\x1b[A\r", b"\r\x1b[Ahijk"])


@pytest.mark.fast
@given(st.lists(st.tuples(st.integers(0, 2), moves), max_size=30))
def test_each_source_draws_as_on_a_terminal_of_its_own(writes):
    def rows(screen):
        return [line.rstrip() for line in screen.display]

    console, sources = TerminalConsole(), [Source(b"%d:" % number, number) for number in range(3)]
    console.rows, shared, own = 50, pyte.Screen(80, 50), [pyte.Screen(80, 70) for _ in sources]
    for screen in own:
        screen.cursor.y = 35
    for number, data in writes:
        pyte.ByteStream(own[number]).feed(data.replace(b"\n", b"\r\n"))
        pyte.ByteStream(shared).feed(console.render(sources[number], data).replace(b"\n", b"\r\n"))
    for number, screen in enumerate(own):
        shown = [line[2:] for line in rows(shared) if line.startswith(f"{number}:")]
        assert list(filter(None, shown)) == list(filter(None, rows(screen)))


@pytest.mark.fast
@given(pieces)
def test_a_pipe_gets_every_byte_and_no_mixed_line(writes):
    console, sources = Console(), [Source() for _ in range(3)]
    data = [(number, b"abc"[number : number + 1] * length + b"\n" * ends) for number, length, ends in writes]
    shown = b"".join(console.render(sources[number], piece) for number, piece in data)
    assert shown.replace(b"\n", b"") == b"".join(piece for _, piece in data).replace(b"\n", b"")
    assert all(len(set(line)) == 1 for line in shown.splitlines())
