"""What the probe puts into a rank at each level, and what it does with its own faults."""

import json
import re
from unittest import mock

import pytest
from harness import ROOT, needs_recent_torch

from ddplaunch.nan.origin.trace import Tracer
from ddplaunch.probe.shield import Shield
from ddplaunch.protocol import counters
from ddplaunch.protocol.settings import Settings
from ddplaunch.rank.assembly import WatchedRank
from ddplaunch.rehearsal.cpu.hooks import for_cpu
from ddplaunch.rehearsal.held_back.hooks import for_children, for_holding_back
from ddplaunch.rehearsal.held_back.notes import Notes
from ddplaunch.rehearsal.hooks import for_rehearsals


def hooks_of(**settings):
    return WatchedRank(Settings("rank", **settings)).parts.hooks


# Prints each of the targets, and every other attribute of a loaded module or of a class in one, that leads to our code.
AUDIT = """
    import functools, json, os, sys, types
    {before}
    def is_ours(value):
        value = value.func if isinstance(value, functools.partial) else value
        if type(value) is types.FunctionType:
            return "/ddplaunch/probe/" in value.__code__.co_filename
        return type(value).__module__ == "_ddplaunch.probe.patching"
    found, targets = {{}}, {targets}
    for name, module in list(sys.modules.items()):
        for key, value in list(getattr(module, "__dict__", {{}}).items()) if not name.startswith(("_ddplaunch", "sitecustomize")) else []:
            members = list(vars(value).items()) if issubclass(type(value), type) else [("", value)]
            found |= {{id(member): f"{{name}}:{{key}}.{{part}}" for part, member in members if is_ours(member)}}
    for target in list(targets):
        module, _, attribute = target.partition(":")
        *path, last = attribute.split(".")
        owner = functools.reduce(lambda each, name: getattr(each, name, types), path, sys.modules.get(module, types))
        if last not in vars(owner) or found.pop(id(vars(owner)[last]), None):
            targets.remove(target)
    print(json.dumps({{
        "unlisted": sorted(found.values()), "unwrapped": targets, "loaded": "_ddplaunch" in sys.modules,
        "threads": len(os.listdir("/proc/self/task")),
        "finders": sum("ddplaunch" in type(finder).__module__ for finder in sys.meta_path),
    }}))
"""


def audit(lab, *flags, before="", targets=()):
    return json.loads(lab.start(*flags, lab.write(AUDIT.format(before=before, targets=[*targets]))).expect("ok").out)


def test_the_manual_lists_exactly_the_hooks():
    parts = WatchedRank(Settings("rank", on_nan="skip", may_restart=True, terminal="/dev/tty")).parts
    tracer = Tracer(None, None, None, None)
    table = [
        *parts.hooks,
        *parts.children.own_hooks(),
        *tracer.hooks(),
        *for_cpu(None),
        *for_rehearsals(mock.Mock()),
        *for_holding_back(Notes("", "")),
        *for_children(mock.Mock()),
    ]
    listed = re.findall(r"^\| `([\w.]+)` \| ([^|]+) \| ([^|]+) \|$", (ROOT / "docs/probe.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted((hook.target.replace(":", "."), hook.feature, hook.why) for hook in table)


@needs_recent_torch
@pytest.mark.torch_api
def test_just_what_the_table_lists_is_wrapped(lab):
    targets = {
        hook.target
        for hook in hooks_of()
        if ":" in hook.target and not hook.target.startswith(("deepspeed", "lightning"))
    }
    seen = audit(lab, before="; ".join(f"import {target.partition(':')[0]}" for target in targets), targets=targets)
    assert seen["unlisted"] == seen["unwrapped"] == []


def test_basic_wraps_nothing_and_off_puts_nothing_in(lab):
    untouched = {"unlisted": [], "unwrapped": ["sys:exit"], "loaded": False, "threads": 1, "finders": 0}
    assert audit(lab, "--probe", "off", targets=["sys:exit"]) == untouched
    assert audit(lab, "--probe", "basic", targets=["sys:exit"]) == untouched | {"loaded": True, "threads": 2}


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


def test_a_hook_runs_again_after_a_passing_error():
    faults, hook = [], mock.Mock(side_effect=[MemoryError, "seen"])
    shield = Shield(faults.append)
    assert [shield.safely(hook) for _ in range(2)] == [None, "seen"] and len(faults) == 1


def test_a_long_chain_of_exceptions_keeps_its_line(lab):
    code = """
        error = None
        for _ in range(3000):
            error, error.__cause__ = ValueError("again"), error
        raise error
    """
    lab.plain(code, n=1).expect("crash", [0], lab.line("raise error"))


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
        link = sys.modules["_ddplaunch.rank.bootstrap"].probe.shield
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
        probe = sys.modules["_ddplaunch.rank.bootstrap"].probe.parts.probe
        probe.groups.world, is_held = 1, threading.Event()
        threading.Thread(target=lambda: (probe.thread.inspection_lock.acquire(), is_held.set(), time.sleep(1000))).start()
        is_held.wait()
        os._exit(0)
    """
    lab.plain(code, n=1).expect("ok")


def test_a_script_that_closes_our_descriptors_is_still_watched(lab):
    job = lab.plain("os.closerange(3, 4096); log = open('log', 'w'); sys.exit(3)", n=1)
    job.expect("crash", [0], lab.line("os.closerange"), code=3)
    assert lab.read("log") == ""


def test_a_destroyed_group_cannot_cancel_other_progress():
    """Or a rank whose script has just ended, after a long wait in `destroy_process_group`, would seem to hang."""
    probe = WatchedRank(Settings("rank")).parts.probe
    values, sums = probe.connection.page.values, []
    with mock.patch.object(probe.groups, "counter", side_effect=[9, 9, 8]):
        for own_work in (0, 0, 1):
            values[counters.OWN_WORK] += own_work
            probe.count_collectives()
            sums.append(sum(values[counters.PROGRESS]))
    assert 0 < sums[0] == sums[1] < sums[2]
