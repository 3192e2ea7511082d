import json
import sys

import pytest
from harness import needs_recorder


def test_one_traceback_and_victims_as_a_count(lab):
    job = lab.ddp(
        """
        import contextlib, psutil, socket
        try:
            for step in range(10**9):
                if (RANK, step) == (2, 3):
                    {}["label"]
                update(loss_of())
        finally:
            if RANK == 2:  # so that the victims are the first to show
                fds = [os.dup(link.fd) for link in psutil.Process().net_connections() if link.raddr]
                for fd in fds:
                    with contextlib.suppress(OSError):  # its peer has died of the shutdown before
                        socket.socket(fileno=fd).shutdown(socket.SHUT_RDWR)
                time.sleep(1000)
        """,
        n=3,
    )
    job.expect(
        "crash", [2], "KeyError: 'label'", lab.line('{}["label"]'), "2 other ranks failed only as a result", code=1
    )
    assert job.verdict["victims"] == [0, 1]
    assert job.screen.count("Traceback") == 1


def test_tracebacks_have_no_frame_of_ours(lab):
    job = lab.ddp("loss = loss_of(); loss.backward(); loss.backward()", n=1).expect("crash", [0], "second time")
    assert "/ddplaunch/" not in (job.err if sys.version_info >= (3, 11) else job.screen)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("fault", "code", "says"),
    [
        ("__import__('ctypes').string_at(0)", 139, ["SIGSEGV", "in load", "string_at"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, ["SIGKILL", "did not send it", "dmesg"]),
        ("os.kill(os.getpid(), signal.SIGBUS)", 135, ["SIGBUS", "/dev/shm has"]),
        ("os._exit(9)", 9, ["exited with code 9 at train.py:"]),
        ("sys.exit('no such shard')", 1, ["no such shard"]),
    ],
)
def test_each_death_is_explained(lab, fault, code, says):
    job = lab.plain(f"def load():\n    {fault}\nload() if RANK else time.sleep(1000)").expect(
        "crash", [1], *says, code=code
    )
    (record,) = (lab.folder / "state").rglob("report.json")
    assert json.loads(record.read_text()) == job.report and job.report["format"] == 1


@pytest.mark.fast
def test_an_exception_ends_the_job_though_a_thread_holds_the_rank(lab):
    job = lab.plain("""
        import threading
        threading.Thread(target=time.sleep, args=[1000]).start()
        assert RANK == 0, "held by a thread"
    """)
    job.expect("crash", [1], "held by a thread", code=1)


@pytest.mark.fast
def test_an_exception_that_a_hook_hides_is_reported(lab):
    lab.plain("sys.excepthook = lambda *_: None; assert RANK == 0, 'hidden'").expect("crash", [1], "hidden", code=1)


@pytest.mark.fast
def test_exceptions_and_exits_that_the_script_survives(lab):
    job = lab.plain("""
        try:
            sys.exit(3)
        except SystemExit:
            sys.excepthook(*sys.exc_info())
        __import__("code").InteractiveInterpreter().runsource("1 / 0")
        if RANK:
            sys.last_value = ImportError("as PyErr_Print leaves it, from a C extension")
    """)
    job.expect("ok")


@pytest.mark.fast
def test_a_wrapper_script_may_survive_its_python(lab):
    lab.write("raise ValueError('first try')")
    lab.start("--no-python", "sh", "-c", "python train.py || sleep 1").expect("ok")
    lab.start("--no-python", "sh", "-c", "python train.py; exit $?").expect("crash", [0], "first try", "train.py:1")


@pytest.mark.fast
def test_a_syntax_error_in_the_script(lab):
    lab.start(lab.write("def broken(:")).expect("crash", [0], "raised SyntaxError", "def broken(:")


def test_a_damaged_error_file(lab):
    job = lab.start("--no-python", "sh", "-c", 'echo "{bad" > "$TORCHELASTIC_ERROR_FILE"; echo last words; exit 4')
    job.expect("crash", [0], "last words", code=4)


@pytest.mark.parametrize(
    ("mute", "leave", "kind"),
    [
        ("builtins.print = lambda *a, force=False, **k: None", "sys.exit(1)", "crash"),
        ("sys.stdout = open(os.devnull, 'w')", "exit()", "desync"),
    ],
)
def test_a_muted_rank_is_heard(lab, mute, leave, kind):
    job = lab.ddp(f"""
        import builtins
        if RANK:
            {mute}
        def epoch():
            for step in range(10**9):
                loss = loss_of(torch.nan if (RANK, step) == (1, 4) else 1)
                if loss.isnan():
                    print(f"Loss is {{loss.item()}}, stopping")
                    {leave}
                update(loss)
        epoch()
    """)
    job.expect(kind, [1], "Loss is nan, stopping", "loss = nan", lab.line(leave))


@pytest.mark.fast
@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]], ids=["script", "module"])
@pytest.mark.parametrize(
    ("call", "line"),
    [
        ("try: leave()\nfinally: os.getpid()", "def leave"),
        ("with open(__file__): leave()", "def leave"),
        ("raise SystemExit(1)", "raise SystemExit"),
    ],
)
def test_an_exit_is_placed_at_its_line_and_not_at_one_that_was_caught(lab, target, call, line):
    lab.write(f"import os, sys\ndef leave(): sys.exit(1)\ntry: sys.exit(1)\nexcept SystemExit: pass\n{call}")
    lab.start(*target).expect("crash", [0], f"code 1 at {lab.line(line)}", code=1)


def test_unused_parameters_by_name(lab):
    job = lab.ddp("""
        net = nn.ModuleDict({"frozen": nn.Linear(4, 4).requires_grad_(False), "body": nn.Linear(4, 1), "head": nn.Linear(4, 2)})
        net.forward = net["body"].forward
        model = DDP(net)
        try:
            for step in range(3):
                update(loss_of())
        except RuntimeError as error:
            raise ValueError("training failed") from error
    """)
    job.expect("crash", None, "no gradient: head.weight, head.bias", "find_unused_parameters=True", "freeze")


@pytest.mark.fast
def test_a_warning_is_explained_once_for_the_job(lab):
    job = lab.plain("print('UserWarning: Grad strides do not match bucket view strides', file=sys.stderr)", n=3)
    assert job.expect("ok").err.count(".contiguous()") == 1


@needs_recorder
def test_torchs_own_timeout_blames_the_awaited_rank(lab):
    job = lab.ddp(
        """
        short = dist.new_group(timeout=__import__("datetime").timedelta(seconds=4))
        time.sleep(1000) if RANK == 1 else dist.barrier(short)
    """,
        n=3,
    )
    job.expect("hang", [1], "timeout", lab.line("time.sleep(1000)"))
