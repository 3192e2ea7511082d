"""However a job ends, the `lab` fixture finds none of its processes afterwards."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from harness import DDPLAUNCH, PLAIN, ROOT, until
from terminal import Terminal

from ddplaunch.reaper import linux, tree

STUBBORN = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
        time.sleep(1000)
    os.wait()
    ready()
    wait_for("go")
    sys.exit(int(os.environ.get("CODE", 0))) if RANK == 1 or "CODE" not in os.environ else time.sleep(1000)
"""


@pytest.mark.fast
def test_after_success(lab):
    lab.touch("go")
    report = lab.plain(STUBBORN).expect("ok", [], "Ended 2 processes that the script left behind").report
    assert report["helpers"] == len(report["ended"]) == 2


@pytest.mark.fast
def test_after_a_crash_with_a_deaf_peer(lab):
    job = lab.plain(STUBBORN, "--shutdown-timeout", "0.2", env={"CODE": "42"})
    lab.await_ready()
    lab.touch("go")
    job.expect("crash", [1], "exited with code 42", lab.line("sys.exit"), code=42)


@pytest.mark.fast
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_ranks_get_the_signal_that_we_got(lab, signum):
    job = lab.plain("""
        for signum in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT:
            signal.signal(signum, lambda signum, _: (print(signum), sys.exit(0)))
        ready()
        time.sleep(1000)
    """)
    lab.await_ready()
    os.killpg(job.process.pid, signum)
    assert job.expect("interrupted", [], code=128 + signum).out.split() == [str(int(signum))] * 2


@pytest.mark.parametrize("victim", ["ddplaunch", "ddp-keeper"])
def test_sigkill_to_one_of_ours(lab, victim):
    job = lab.plain(STUBBORN)
    lab.await_ready()
    scratch = job.named("ddp-keeper").cmdline()[-1]
    job.named(victim).kill()
    if victim == "ddp-keeper":
        job.expect("crash", [], "keeper", code=137)
    until(lambda: not lab.processes())
    assert not os.path.exists(scratch)


@pytest.mark.parametrize("imports", ["", "import numpy\n"])
def test_sigkill_to_both_at_once(lab, imports):
    job = lab.start("--nproc", 2, lab.write("ready(); time.sleep(1000)", preamble=imports + PLAIN))
    lab.await_ready()
    keeper = job.named("ddp-keeper")
    scratch = keeper.cmdline()[-1]
    job.process.send_signal(signal.SIGSTOP)
    keeper.kill()
    job.process.kill()
    until(lambda: not lab.processes())
    shutil.rmtree(scratch)


@pytest.mark.fast
def test_sigkill_to_the_supervisor_of_a_frozen_keeper(lab):
    job = lab.plain(STUBBORN)
    lab.await_ready()
    keeper = job.named("ddp-keeper")
    job.process.send_signal(signal.SIGSTOP)  # or it might continue the keeper itself
    keeper.suspend()
    until(lambda: keeper.status() == psutil.STATUS_STOPPED)
    job.process.kill()
    until(lambda: not lab.processes())


@pytest.mark.fast
def test_a_second_ctrl_c_kills_at_once(lab):
    lab.write("signal.signal(signal.SIGINT, signal.SIG_IGN); ready(); time.sleep(1000)", preamble=PLAIN)
    job = Terminal(lab, ["--nproc", 2, "--shutdown-timeout", "1h", "train.py"])
    lab.await_ready()
    job.type("\x03")
    job.see("Ctrl-C again")
    job.type("\x03")
    job.expect("interrupted", code=130)


@pytest.mark.fast
def test_a_closed_terminal(lab):
    job = Terminal(lab, ["--nproc", 2, lab.write("ready()\nwhile True: print('x'); time.sleep(0.01)", preamble=PLAIN)])
    lab.await_ready()
    job.hang_up()
    job.expect("interrupted", code=129)


def test_nohup(lab):
    job = lab.plain("ready(); wait_for('go'); os.kill(os.getpid(), signal.SIGHUP)", launcher=["nohup", DDPLAUNCH])
    lab.await_ready()
    os.killpg(job.process.pid, signal.SIGHUP)
    lab.touch("go")
    job.expect("ok")


def test_ctrl_z_stops_the_ranks_and_the_hang_clock(lab):
    lab.write("ready()\nwhile not os.path.exists('go'): open('log', 'a').write('x'); time.sleep(0.05)", preamble=PLAIN)
    shell = Terminal(lab, ["--norc", "-i"], launcher=["bash"], env={"PS1": "$ ", "HISTFILE": "/dev/null"})
    shell.type("ddplaunch --nproc 2 --hang-timeout 2 train.py\n")
    lab.await_ready()
    ranks = [process for process in lab.processes() if "-u" in process.cmdline()]
    shell.type("\x1a")
    shell.see("Stopped")
    until(lambda: [rank.status() for rank in ranks] == [psutil.STATUS_STOPPED] * 2)
    shell.type("sleep 3; (sleep 1; touch go) & fg %1; echo code $?; exit\n")
    shell.see("code 0")
    shell.wait()


@pytest.mark.fast
def test_head_ends_the_job(lab):
    job = lab.plain("while True: print('line')", stdout=subprocess.PIPE)
    assert job.process.stdout.readline() == b"line\n"
    job.process.stdout.close()
    job.expect("interrupted", code=141)


def test_as_pid_1(lab):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("no pid namespaces here")
    job = lab.plain(STUBBORN, "--shutdown-timeout", "0.2", launcher=[*unshare, DDPLAUNCH])
    lab.await_ready()
    job.tree()[1].terminate()
    job.expect("interrupted", code=143)


@pytest.mark.fast
def test_usr1_reaches_handlers_and_stops_nothing(lab):
    job = lab.plain("""
        if RANK == 0:
            signal.signal(signal.SIGUSR1, lambda *_: open("go", "w").close())
        ready()
        wait_for("go")
    """)
    lab.await_ready()
    job.process.send_signal(signal.SIGUSR1)
    job.expect("ok")


@pytest.mark.fast
def test_inherited_signal_state_is_not_passed_on(lab):
    def spoil():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    job = lab.start("--no-python", "grep", "-E", "Sig(Blk|Ign)", "/proc/self/status", "/missing", preexec_fn=spoil)
    masks = [int(line.split()[-1], 16) & 0x7FFFFFFF for line in job.expect("crash", [0], code=2).out.splitlines()]
    assert masks == [0, 0]


@pytest.mark.fast
def test_no_python_signals_the_group_and_waits_for_it(lab):
    code = "signal.signal(15, lambda *_: (time.sleep(0.6), open('saved', 'w'), os._exit(0))); ready(); time.sleep(1000)"
    lab.write(code, preamble=PLAIN)
    job = lab.start("--no-python", "sh", "-c", f"{sys.executable} train.py; true")
    lab.await_ready(1)
    job.process.terminate()
    job.expect("interrupted", code=143)
    assert (lab.folder / "saved").exists()


def test_what_the_shell_started_before_us_is_left_alone(lab):
    lab.write("ready(); time.sleep(1000)", preamble=PLAIN)
    job = lab.start("-c", "sleep 1000 & exec ddplaunch train.py", launcher=["bash"])
    lab.await_ready(1)
    job.named("ddp-keeper").kill()
    job.wait()
    assert [process.name() for process in lab.processes()] == ["sleep"]
    lab.kill_all()
    until(lambda: not lab.processes())


def test_a_process_that_will_not_die_is_named_and_given_up(monkeypatch):
    stuck = linux.Process(4121, "python", "D", 1, 4121, 0)
    sent = []
    monkeypatch.setattr(tree, "descendants", lambda *_: [stuck])
    monkeypatch.setattr(linux, "send_signal", lambda process, signum: sent.append(signum))
    sweep = tree.ProcessSweep(0, "", grace=1)
    assert [sweep.advance(now) for now in (0, 2, 5, 12)] == [False, False, False, True]
    assert sweep.left == [stuck] and sent[:3] == [signal.SIGTERM, signal.SIGCONT, signal.SIGKILL]


@pytest.mark.fast
def test_a_reused_pid_is_not_signalled():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        linux.send_signal(linux.describe(stranger.pid)._replace(started=1), signal.SIGKILL)
    assert stranger.returncode == 0


def test_a_few_rounds_of_chaos(lab):
    job = lab.run(ROOT / "scripts/chaos.py", "--rounds", 12, launcher=[sys.executable])
    assert "12 of 12 rounds clean" in job.out, job.out + job.err
