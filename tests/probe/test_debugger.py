"""`--debug` on a real terminal, and `--debugpy` with a real client."""

import itertools
import json
import socket

import pytest
from harness import DDP, LIMIT, PLAIN, free_port, until
from terminal import Terminal


def debug(lab, code, *flags, preamble=PLAIN, n=2):
    return Terminal(lab, ["--nproc", n, "--debug", *flags, lab.write(code, preamble=preamble)], columns=120)


@pytest.mark.parametrize("start", ["warm", "cold"])
def test_post_mortem_on_a_muted_rank_holds_the_job_and_keeps_the_verdict(lab, start):
    code = """
        import builtins
        def check(batch):
            return batch["label"]
        update(loss_of())
        if RANK == 1:
            builtins.print = lambda *_, **__: None
            check({"answer": 6})
        wait_for("speak")
        print("held " + "back")
        ready()
        update(loss_of())
    """
    job = debug(lab, code, "--start", start, "--hang-timeout", 2, "--max-restarts", 1, preamble=DDP)
    job.see("(Pdb rank 1)")
    assert "rank 1 has raised" in job.err and "torch's timeout" in job.err
    lab.touch("speak")
    lab.await_ready(1)
    job.type("p time.sleep(4) or batch['answer'] * 7000\n")
    job.see("42000")
    assert "held back" not in job.err
    job.type("q\n")
    job.expect("crash", [1], f"raised KeyError at {lab.line('return batch')}", f"{start} start", code=1)
    assert "[0] held back" in job.err and len(job.report["attempts"]) == 1


@pytest.mark.fast
def test_two_ranks_at_breakpoints_take_turns(lab):
    code = """
        ready(); wait_for("ready0"); wait_for("ready1")
        mine = 1000 + RANK
        breakpoint()
        mine += 10
        print("finally", mine)
    """
    job = debug(lab, code)
    job.see("(Pdb rank 0)")
    job.type("p mine\n")
    job.see("1000")
    job.type("rank\n")
    job.see("(Pdb rank 1)")
    job.type("n\n")
    job.see("-> print(")
    job.type("p mine\n")
    job.see("1011")
    job.type("c\n")
    until(lambda: job.err.count("rank 0 is at a breakpoint") == 2 and job.lines[-1] == "(Pdb rank 0)")
    job.type("c\n")
    job.expect("ok")
    assert "[0] finally 1010" in job.err and "[1] finally 1011" in job.err


@pytest.mark.fast
def test_leaving_any_of_two_post_mortems_gives_the_first_exception(lab):
    code = """
        if RANK == 0:
            wait_for("second")
            raise ValueError
        raise KeyError
    """
    job = debug(lab, code)
    job.see("(Pdb rank 1)")
    lab.touch("second")
    until(lambda: "ValueError" in lab.run("logs").out)
    until(lambda: (job.type("rank 0\n"), lab.run("ps"), "(Pdb rank 0)" in job.err)[-1])
    job.type("\x04")
    job.expect("crash", [1], "KeyError")


def test_a_step_over_a_collective_lets_the_other_rank_go_on(lab):
    job = debug(lab, "dist.barrier()\nbreakpoint()\ndist.barrier()\nlast = 1", preamble=DDP)
    until(lambda: job.lines and job.lines[-1].startswith("(Pdb rank"))
    first = int(job.lines[-1][-2])
    job.type("tbreak " + lab.line("last = 1") + "\nc\n")
    job.see(f"(Pdb rank {1 - first})")
    job.type("c\n")
    job.see("-> last = 1")
    job.type("c\n")
    job.expect("ok")


@pytest.mark.fast
@pytest.mark.parametrize(("keys", "kind"), [("\x03", "interrupted"), ("q\n", "crash")])
def test_one_ctrl_c_or_q_at_a_breakpoint_ends_the_job(lab, keys, kind):
    job = debug(lab, "breakpoint()\nwait_for('go')", "--shutdown-timeout", "1h")
    job.see("(Pdb rank")
    job.type(keys)
    job.expect(kind)


def test_a_spawned_worker_is_debugged_at_its_own_exception(lab):
    code = """
        import torch.distributed as dist, torch.multiprocessing as mp
        def work(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2, init_method=f"file://{os.getcwd()}/store")
            assert rank == 0
            dist.barrier()
        if __name__ == "__main__":
            mp.spawn(work, nprocs=2)
    """
    job = debug(lab, code, n=1)
    job.see("(Pdb rank 1)")
    job.type("p rank + 41999\n")
    job.see("42000")
    job.type("q\n")
    job.expect("crash", [1], "AssertionError")


@pytest.mark.fast
def test_without_a_terminal_nothing_waits(lab):
    assert "--debug has no effect" in lab.plain("raise KeyError", "--debug").expect("crash", code=1).err


class DapClient:
    def __init__(self, port):
        self._file, self._numbers = (
            socket.create_connection(("127.0.0.1", port), LIMIT).makefile("rwb"),
            itertools.count(1),
        )
        self._seen = []

    def send(self, command, **arguments):
        body = json.dumps({"seq": next(self._numbers), "type": "request", "command": command, "arguments": arguments})
        self._file.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        self._file.flush()

    def next(self, name):
        while not (
            found := [message for message in self._seen if name in (message.get("event"), message.get("command"))]
        ):
            length = int(self._file.readline().split()[1])
            self._seen.append(json.loads(self._file.read(length + 2)))
        self._seen.remove(found[0])
        return found[0].get("body")

    def call(self, command, **arguments):
        self.send(command, **arguments)
        return self.next(command)


def test_a_dap_client_hits_a_breakpoint_while_the_clocks_stand_still(lab):
    port = free_port()
    job = lab.plain(
        "mine = 41 + RANK\nprint(mine)\nready()\nwait_for('ready1')", "--debugpy", f"1:{port}", "--hang-timeout", 4
    )
    until(lambda: f"127.0.0.1:{port}" in job.err)
    client = DapClient(port)
    client.call("initialize", adapterID="debugpy", linesStartAt1=True, pathFormat="path")
    client.send("attach", connect={"port": port})
    client.next("initialized")
    line = int(lab.line("print(mine)").partition(":")[2])
    client.call("setBreakpoints", source={"path": str(lab.folder / "train.py")}, breakpoints=[{"line": line}])
    client.call("configurationDone")
    thread = client.next("stopped")["threadId"]
    frame = client.call("stackTrace", threadId=thread)["stackFrames"][0]
    assert client.call("evaluate", expression="time.sleep(6) or mine", frameId=frame["id"])["result"] == "42"
    client.call("continue", threadId=thread)
    job.expect("ok")


@pytest.mark.fast
def test_a_missing_debugpy_gets_the_install_command(lab):
    assert lab.run("-m", "venv", "--without-pip", "bare", launcher=["python"]).code == 0
    job = lab.run("--python", "bare/bin/python", "--debugpy", 0, lab.write(""))
    assert job.code == 127 and "bare/bin/python -m pip install debugpy" in job.err


def test_locals_run_none_of_the_scripts_code(lab):
    code = """
        class Loud(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *_, **__):
                os._exit(9)
        class Lazy:
            __repr__ = __len__ = __getattribute__ = __eq__ = lambda *_: os._exit(9)
        def train(batch, lazy, text, loud):
            ready()
            wait_for("go")
        train({"x": torch.ones(2, 3), "ids": list(range(10**6))}, Lazy(), "[red]" * 10**5, torch.ones(1).as_subclass(Loud))
    """
    job = lab.ddp(code)
    lab.await_ready()
    shown = lab.run("stacks", "--locals").out
    assert "batch = {'x': Tensor [2, 3] float32 cpu, 'ids': [0, 1, 2, 3, 4, ... 1000000 in all]}" in shown
    assert "lazy = <Lazy>" in shown and "loud = Loud [1] float32 cpu" in shown and len(shown) < 9000
    lab.touch("go")
    job.expect("ok")
