"""What the probe puts into a rank at each level, and what it does with its own faults."""

import json
import re
from unittest import mock

import pytest
from harness import ROOT, needs_recent_torch

from ddplaunch.probe import hooks
from ddplaunch.probe.probe import Probe
from ddplaunch.protocol.settings import Settings

TABLES = (
    hooks.watchers,
    hooks.guards,
    hooks.for_children,
    hooks.for_restarts,
    hooks.after_a_save_without_a_load,
    hooks.for_debugging,
    lambda _: hooks.for_tracing(mock.Mock()),
    hooks.for_cpu,
)

# Prints every attribute of a loaded module, or of a class in one, that leads to our code.
AUDIT = """
    import functools, json, os, sys, types
    {before}
    def is_ours(value):
        value = value.func if isinstance(value, functools.partial) else value
        return type(value) is types.FunctionType and "/ddplaunch/probe/" in value.__code__.co_filename
    found = set()
    for name, module in list(sys.modules.items()):
        for value in list(getattr(module, "__dict__", {{}}).values()) if not name.startswith(("_ddplaunch", "sitecustomize")) else []:
            members = list(vars(value).values()) if issubclass(type(value), type) else [value]
            found |= {{member.__name__ for member in members if issubclass(type(member), (functools.partial, types.FunctionType)) and is_ours(member)}}
    print(json.dumps({{
        "wrapped": sorted(found), "loaded": "_ddplaunch" in sys.modules, "threads": len(os.listdir("/proc/self/task")),
        "finders": sum("ddplaunch" in type(finder).__module__ for finder in sys.meta_path),
        "exit": type(vars(SystemExit)["code"]).__name__,
    }}))
"""


def audit(lab, *flags, before=""):
    return json.loads(lab.start(*flags, lab.write(AUDIT.format(before=before))).expect("ok").out)


def test_the_manual_lists_exactly_the_hooks():
    probe = Probe(Settings("rank"))
    listed = re.findall(r"^\| `([\w.]+)` \| ([^|]+) \| ([^|]+) \|$", (ROOT / "docs/probe.md").read_text(), re.MULTILINE)
    assert listed == [(hook.target, hook.feature, hook.why) for table in TABLES for hook in table(probe)]


@needs_recent_torch
@pytest.mark.torch_api
def test_nothing_is_wrapped_but_what_the_table_lists(lab):
    probe = Probe(Settings("rank"))
    imports = "; ".join(f"import {hook.module}" for table in TABLES[:2] for hook in table(probe))
    listed = {hook.attribute.rpartition(".")[2] for table in TABLES[:2] for hook in table(probe)}
    seen = audit(lab, before=imports)
    assert {"exit", "save", "_engine_run_backward", "prepare_for_forward"} <= set(seen["wrapped"]) <= listed
    assert seen["exit"] == "member_descriptor"


def test_basic_wraps_nothing_and_off_puts_nothing_in(lab):
    untouched = {"wrapped": [], "loaded": False, "threads": 1, "finders": 0, "exit": "member_descriptor"}
    assert audit(lab, "--probe", "off") == untouched
    assert audit(lab, "--probe", "basic") == untouched | {"loaded": True, "threads": 2}


@pytest.mark.parametrize(("level", "says"), [("basic", "raised KeyError at train.py:"), ("off", "KeyError: 'label'")])
def test_crashes_restarts_and_nccl_flags_need_no_hooks(lab, level, says):
    code = """
        assert os.environ["NCCL_P2P_DISABLE"] == "1"
        os.system("setsid sleep 1000 &")
        {}["label"] if RANK else time.sleep(1000)
    """
    job = lab.plain(code, "--probe", level, "--max-restarts", 1, "--nccl-p2p-off").expect("crash", [1], says, code=1)
    assert len(job.report["attempts"]) == 2


def test_basic_has_the_api_and_stacks(lab):
    job = lab.plain("__import__('ddplaunch').beat(); time.sleep(1000)", "--probe", "basic", "--hang-timeout", 2, n=1)
    job.expect("hang", [0], lab.line("time.sleep(1000)"))


@pytest.mark.parametrize(
    ("level", "flags"),
    [
        ("basic", ["--on-nan", "skip"]),
        ("basic", ["--set-device"]),
        ("off", ["--hang-timeout", "5m"]),
        ("off", ["--on-nan", "stop"]),
        ("off", ["--nan-patience", "5"]),
        ("off", ["--start", "warm"]),
    ],
)
def test_a_flag_that_needs_more_is_refused(lab, level, flags):
    job = lab.run(*flags, lab.write("open('ran', 'w')"), env={"DDPLAUNCH_PROBE": level})
    assert job.code == 2 and re.search(f"{flags[0]}.* needs --probe .*full", job.err)
    assert not (lab.folder / "ran").exists()


@pytest.mark.slow
def test_ignoring_nan_reads_no_tensor(lab):
    code = """
        from torch.utils._python_dispatch import TorchDispatchMode
        seen = []
        class Log(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                seen.append(str(function))
                return function(*args, **kwargs or {})
        with Log():
            for step in range(3):
                update(loss_of(torch.nan))
                torch.save(model.state_dict(), "last")
        assert seen and not [name for name in seen if "max" in name or "_local_scalar" in name], seen
    """
    assert not lab.ddp(code, "--on-nan", "ignore", n=1).expect("ok").report["warnings"]


def test_a_hook_runs_again_after_a_passing_error():
    connection, hook = Probe(Settings("rank")).connection, mock.Mock(side_effect=[MemoryError, "seen"])
    assert [connection.safely(hook) for _ in range(2)] == [None, "seen"]


def test_a_hook_that_does_not_fit_only_warns(lab):
    lab.write("__version__ = '3.1.0'", "site-packages/torch/__init__.py")
    lab.write("", "site-packages/torch/autograd.py")
    script = lab.write("import torch.autograd; print('trained')")
    job = lab.run("--debug-log", "debug.log", script, env={"PYTHONPATH": str(lab.folder / "site-packages")})
    assert (job.code, job.out) == (0, "trained\n")
    assert "part of the probe is off" in job.err
    assert re.search(r"Traceback.*no attribute '_engine_run_backward'", lab.read("debug.log"), re.DOTALL)


@pytest.mark.parametrize("path", ["train.py", "missing/debug.log"])
def test_a_debug_log_that_cannot_be_one_is_refused(lab, path):
    job = lab.run("--debug-log", path, lab.write("pass"))
    assert job.code == 2 and "--debug-log" in job.err and lab.read("train.py") == "pass"


def test_a_wrapper_in_python_passes_the_probe_on(lab):
    lab.write("#!/usr/bin/env python\nimport subprocess, sys\nsys.exit(subprocess.call(sys.argv[1:]))", "wrapper")
    (lab.folder / "wrapper").chmod(0o755)
    job = lab.start("--no-python", "./wrapper", "python", lab.write("import sys\nsys.exit(3)"))
    job.expect("crash", [0], "train.py:2", code=3)


def test_a_signal_handler_of_any_kind_can_raise_inside_a_hook(lab):
    code = """
        import functools
        link = sys.modules["_ddplaunch.probe.bootstrap"].probe.connection
        def handler(error, *_):
            raise error
        signal.signal(signal.SIGALRM, functools.partial(handler, TimeoutError()))
        try:
            link.safely(signal.raise_signal, signal.SIGALRM)
        except TimeoutError:
            print("caught")
    """
    assert lab.plain(code, n=1).expect("ok").out == "caught\n"


def test_os_exit_does_not_wait_for_a_probe_that_is_stuck(lab):
    code = """
        import threading
        probe = sys.modules["_ddplaunch.probe.bootstrap"].probe
        probe.groups.world, is_held = 1, threading.Event()
        threading.Thread(target=lambda: (probe.thread.looking.acquire(), is_held.set(), time.sleep(1000))).start()
        is_held.wait()
        os._exit(0)
    """
    lab.plain(code, n=1).expect("ok")


def test_a_script_that_closes_our_descriptors_is_still_watched(lab):
    job = lab.plain("os.closerange(3, 4096); log = open('log', 'w'); sys.exit(3)", n=1)
    job.expect("crash", [0], lab.line("os.closerange"), code=3)
    assert lab.read("log") == ""
