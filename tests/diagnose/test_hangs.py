import pytest
from harness import DDP, PLAIN, needs_py_spy
from terminal import Terminal


@pytest.mark.parametrize(
    ("stuck", "says"),
    [
        ("next(iter(torch.utils.data.DataLoader(Slow(), num_workers=1)))", "dataloader.py"),
        ("__import__('re').match('(a+)+$', 'a' * 99 + 'b')", "holds the GIL"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "SIGSTOP"),
        ("FileBaton('build.lock').wait()", "delete build.lock"),
    ],
)
def test_the_stuck_rank_is_named_and_not_those_who_wait(lab, stuck, says):
    lab.touch("build.lock")
    job = lab.ddp(
        f"""
        import threading
        from torch.utils.file_baton import FileBaton
        class Slow(torch.utils.data.Dataset):
            __len__ = lambda self: 1
            __getitem__ = lambda self, index: time.sleep(1000)
        def chatter():
            while not time.sleep(0.2):
                print("still alive")
        def fetch():
            {stuck}
        update(loss_of())
        threading.Thread(target=chatter, daemon=True).start()
        fetch() if RANK == 1 else dist.barrier()
    """,
        "--hang-timeout",
        3,
        n=3,
    )
    job.expect("hang", [1], says, f"{lab.line(stuck)} in fetch", "ranks 0,2 waiting in barrier")
    assert "Loader" not in stuck or f"{lab.line('__getitem__')} in <lambda>" in job.screen
    assert all(rank["stacks"] for rank in job.report["ranks"])


@pytest.mark.fast
def test_stuck_at_exit(lab):
    job = lab.plain("import atexit\nif RANK: atexit.register(lambda: time.sleep(1000))", "--hang-timeout", 2)
    job.expect("hang", [1], "script has ended", lab.line("atexit.register"))


@pytest.mark.fast
def test_a_slow_interpreter_shutdown_is_no_hang(lab):
    code = """
        class Large:
            def __del__(self, now=time.monotonic):
                began = now()
                while now() < began + 4:
                    pass
        large = Large()
    """
    lab.plain(code, "--hang-timeout", 2, n=1).expect("ok")


@pytest.mark.fast
@needs_py_spy
def test_native_frames(lab):
    script = """
        import ctypes
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # PR_SET_PTRACER: lets py-spy attach under Yama
        ctypes.PyDLL(None).pause()
    """
    lab.plain(script, "--hang-timeout", 1, n=1).expect("hang", [0], "native frames", "pause (libc")


def test_a_rank_that_stops_beating_while_others_go_on(lab):
    job = lab.plain(
        """
        import ddplaunch
        for step in range(10**9):
            ddplaunch.beat()
            time.sleep(1000 if (RANK, step) == (1, 3) else 0.05)
    """,
        "--hang-timeout",
        2,
    )
    job.expect("hang", [1], lab.line("time.sleep(1000 if"))


def test_phases_set_their_own_limit(lab):
    job = lab.plain(
        """
        import ddplaunch
        with ddplaunch.phase("download"):
            time.sleep(3)
        ready()
        with ddplaunch.phase("eval", timeout="2s"):
            time.sleep(1000)
    """,
        "--hang-timeout",
        1,
        n=1,
    )
    job.expect("hang", [0], "in phase 'eval'")
    assert (lab.folder / "ready0").exists()


def test_long_work_of_every_kind_is_progress(lab):
    job = lab.ddp(
        """
        import concurrent.futures, logging.handlers, queue, socket, subprocess
        def slowly(step):
            for _ in range(16):
                step()
                time.sleep(0.25)
        if RANK == 0:
            slowly(lambda: open(torch._C.__file__, "rb").read(20000))
            batches = iter(torch.utils.data.DataLoader(range(99)))
            slowly(lambda: next(batches))
            logging.root.addHandler(logging.handlers.QueueHandler(queue.Queue()))
            slowly(lambda: logging.error("for another thread to print"))
            list(concurrent.futures.ThreadPoolExecutor(1).map(time.sleep, [0.25] * 16))
            subprocess.run("for i in 1 2 3 4 5 6 7 8; do echo $i; sleep 0.5; done", shell=True)
            server = socket.create_server(("127.0.0.1", 0))
            if os.fork() == 0:
                peer = server.accept()[0]
                slowly(lambda: peer.send(b"x" * 100))
                os._exit(0)
            socket.create_connection(server.getsockname()).makefile("rb").read(1600)
        dist.barrier()
    """,
        "--hang-timeout",
        2.5,
    )
    job.expect("ok")


@pytest.mark.parametrize("call", ["RANK == 1 and breakpoint()", "dist.breakpoint(rank=1)"])
def test_a_debugger_gets_a_prompt_and_pauses_the_clocks(lab, call):
    lab.write(f"update(loss_of())\n{call}\ndist.barrier()", preamble=DDP)
    job = Terminal(lab, ["--nproc", 2, "--hang-timeout", 3, "train.py"])
    job.see("[1] (Pdb)")
    job.type("p __import__('time').sleep(5) or 6 * 7000\n")
    job.see("42000")
    job.type("c\n")
    job.expect("ok")


@pytest.mark.fast
def test_a_prompt_in_a_rank_whose_output_is_hidden(lab):
    lab.write("RANK == 1 and breakpoint()\npass", preamble=PLAIN)
    job = Terminal(lab, ["--nproc", 2, "--local-ranks-filter", 0, "train.py"])
    job.see("rank 1 waits at a prompt")
    job.type("p 6 * 7000\n")
    job.see("42000")
    job.type("c\n")
    job.expect("ok")


def test_the_terminal_is_usable_after_a_kill_at_the_prompt(lab):
    lab.write("import readline\nbreakpoint()\npass", preamble=PLAIN)
    shell = Terminal(lab, ["-c", "ddplaunch train.py; stty -a | grep -o ' -*echo '"], launcher=["sh"])
    shell.see("(Pdb)")
    shell.named("ddp-keeper").kill()
    assert shell.wait().lines[-1] == " echo"
