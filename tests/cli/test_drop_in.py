"""The same commands under the real torchrun and under ddplaunch."""

import json
import os
import re
import sys
from importlib.metadata import version

import click
import pytest
from harness import DDPLAUNCH, TORCHRUN, free_port, until

from ddplaunch.cli.launch import launch

TORCH = tuple(map(int, version("torch").split(".")[:2]))
pytestmark = [
    pytest.mark.real_start,
    pytest.mark.skipif(TORCH < (2, 13), reason="the contract is that of torch 2.13 and later"),
]
needs_2_16 = pytest.mark.skipif(TORCH < (2, 16), reason="an older torchrun does not do this")

SELF_PORTRAIT = """
    import json, os, sys, traceback
    main = sys.modules["__main__"]
    portrait = {
        "env": dict(os.environ), "argv": sys.argv, "path": sys.path, "name": __name__, "file": __file__,
        "package": __package__, "loader": type(__loader__).__name__, "globals": sorted(vars(main)),
        "unbuffered": sys.stdout.write_through, "stack": [frame.filename for frame in traceback.extract_stack()],
        "own_session": os.getsid(0) == os.getpid(), "orig_argv": sys.orig_argv[1:],
    }
    json.dump(portrait, open(f"portrait{os.environ['RANK']}", "w"))
"""
CHATTY = """
    import os, sys
    rank = os.environ["RANK"]
    os.write(1, f"out {rank} keep\\nout {rank} a,b\\n".encode())
    os.write(2, f"err {rank}\\n".encode())
"""
FREE_CHOICES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


def portraits(lab, launcher, words, env):
    job = lab.run(*words, launcher=[launcher], env=env | {"DDPLAUNCH_REPORT": ""})
    assert job.code == 0, job.err
    found = [json.loads(path.read_text()) for path in sorted(lab.folder.glob("portrait?"))]
    for portrait in found:
        (lab.folder / f"portrait{portrait['env']['RANK']}").unlink()
        error_file = portrait["env"].pop("TORCHELASTIC_ERROR_FILE")
        portrait["error_file"] = error_file.partition("/attempt_")[2]
        if "--master_port" not in words:
            assert all(portrait["env"].pop(name) for name in FREE_CHOICES)
    return found


@pytest.mark.parametrize(
    ("command", "env"),
    [
        ("--nproc-per-node 2 sub/train.py --nproc-per-node 9 -h ${local_rank} $local_rank $other", {"RANK": "7"}),
        ("--nproc_per_node=2 --master_port PORT --rdzv_id job --role w --max_restarts 2 sub/train.py -- -a -- b", {}),
        ("-m sub.train x", {"PET_NPROC_PER_NODE": "2", "OMP_NUM_THREADS": "3", "PYTHONPATH": "/nowhere"}),
        ("--standalone --nnode 1 --nproc-per 2 --virtual-local-rank sub/train.py", {"CUDA_VISIBLE_DEVICES": "5, 3"}),
        (f"--signals-to-handle SIGTERM,SIGUSR1 {sys.executable} sub/train.py", {"PET_NO_PYTHON": "2"}),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0 --log-dir /dev/null sub/train.py", {"PYTHON_EXEC": "python"}),
        pytest.param(
            "--nproc-per-node 2 --virtual-local-rank sub/train.py",
            {"HIP_VISIBLE_DEVICES": "5, 3", "CUDA_VISIBLE_DEVICES": "0"},
            marks=[needs_2_16, pytest.mark.torch_api],
        ),
    ],
)
def test_ranks_see_what_torchrun_shows_them(lab, command, env):
    lab.write(SELF_PORTRAIT, "sub/train.py")
    words = command.replace("PORT", str(free_port())).split()
    theirs = portraits(lab, TORCHRUN, words, env)
    assert theirs
    assert portraits(lab, DDPLAUNCH, words, env) == theirs


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("--tee 3 --local-ranks-filter 1 --duplicate-stdout-filters keep,a,,b --role w", {}),
        ("-r 0:1,1:2 -t 1:1", {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${rank} ${role_name} ${odd}>"}),
        ("--local_ranks_filter 0", {}),
        pytest.param(
            "--tee 3 --log-line-prefix-template ${hostname}:${rank}:",
            {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "beaten"},
            marks=[needs_2_16, pytest.mark.torch_api],
        ),
    ],
)
def test_logs_land_where_torchrun_puts_them(lab, flags, env):
    lab.write(CHATTY)

    def outcome(launcher, folder):
        job = lab.run(
            "--nproc-per-node", 2, "--log-dir", folder, *flags.split(), "train.py", launcher=[launcher], env=env
        )
        (run,) = (lab.folder / folder).iterdir()
        files = {str(path.relative_to(run)): text for path in run.rglob("*.log") if (text := path.read_text())}
        errors = [line for line in job.err.splitlines() if re.search(r"err \d$", line)]
        return job.code, sorted(job.out.splitlines()), sorted(errors), files

    assert outcome(DDPLAUNCH, "ours") == outcome(TORCHRUN, "theirs")


def test_record_writes_the_same_error_files(lab):
    lab.write("""
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def main():
            raise KeyError("lost")
        main()
    """)

    def errors(launcher, name):
        lab.run("--log-dir", name, "train.py", launcher=[launcher], env={"TORCHELASTIC_ERROR_FILE": f"{name}.json"})
        (own,) = (lab.folder / name).glob("*/attempt_0/0/error.json")
        root = json.loads(lab.read(f"{name}.json"))["message"]
        return json.loads(own.read_text())["message"]["message"], root["message"], root["errorCode"], sorted(root)

    assert errors(DDPLAUNCH, "ours") == errors(TORCHRUN, "theirs")


def test_run_path_and_restart_counts(lab):
    lab.write("""
        import os, sys
        count = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print(__name__, sys.argv[1:], repr(sys.stdin.read()), count, flush=True)
        sys.exit(count != "2")
    """)
    words = ["--run-path", "--max-restarts", 2, lab.folder / "train.py", "a"]
    with open(lab.folder / "train.py") as stdin:
        theirs = lab.run(*words, launcher=[TORCHRUN], stdin=stdin)
        until(lambda: not lab.processes())  # torchrun's resource tracker outlives it.
        stdin.seek(0)
        ours = lab.run(*words, stdin=stdin)
    assert (ours.code, ours.out) == (theirs.code, theirs.out)
    assert ours.out.count("\n") == 3


@pytest.mark.torch_api
def test_the_launchers_store_is_found_by_its_port_whatever_the_script_has_done_to_the_variables(lab):
    code = """
        import torch.distributed as dist
        port = os.environ.pop("MASTER_PORT")
        os.environ["MASTER_ADDR"] = "localhost"
        dist.init_process_group("gloo", f"tcp://localhost:{port}", rank=RANK, world_size=2)
        dist.destroy_process_group()
        assert "MASTER_PORT" not in os.environ and os.environ["MASTER_ADDR"] == "localhost"
    """
    lab.plain(code, env={"USE_LIBUV": "0"}).expect("ok")


def torchruns_options():
    from torch.distributed.run import get_args_parser

    return [action for action in get_args_parser()._actions if action.option_strings]


def our_options():
    return {
        flag: param
        for param in launch.get_params(click.Context(launch, **launch.context_settings))
        for flag in param.opts
    }


@pytest.mark.torch_api
def test_every_spelling_of_every_torchrun_flag_is_one_of_ours():
    ours, theirs = our_options(), torchruns_options()
    assert [flag for action in theirs for flag in action.option_strings if flag not in ours] == []
    for action in theirs:
        (option,) = {ours[flag] for flag in action.option_strings}
        assert option.is_flag == (action.nargs == 0), action.option_strings


@pytest.mark.torch_api
def test_every_variable_that_torchruns_parser_reads_sets_the_same_flag(monkeypatch):
    torchruns_options()  # importing torch reads other variables
    asked, get = set(), os.environ.get
    with monkeypatch.context() as patch:
        patch.setattr(os.environ, "get", lambda name, default=None: asked.add(name) or get(name, default))
        theirs = {f"PET_{action.dest.upper()}": action for action in torchruns_options()}
    variables, ours = {name for name in asked if name.startswith("PET_")}, our_options()
    assert "PET_NPROC_PER_NODE" in variables
    assert [name for name in variables if name not in ours[theirs[name].option_strings[0]].envvar] == []


def parsed(*words):
    try:
        return launch.make_context("ddplaunch", [*words, "train.py"]).params
    except click.BadParameter as error:
        return error.param.name


@pytest.mark.torch_api
def test_every_prefix_that_torchrun_takes_means_the_same_flag():
    from torch.distributed.run import get_args_parser

    theirs = {flag: action for flag, action in get_args_parser()._option_string_actions.items() if flag != "--help"}
    prefixes = [(flag[:end], flag) for flag in theirs for end in range(3, len(flag))]
    taken = [
        (prefix, flag) for prefix, flag in prefixes if sum(their_flag.startswith(prefix) for their_flag in theirs) == 1
    ]
    assert ("--redirect", "--redirects") in taken and ("--no-p", "--no-python") in taken
    for prefix, flag in taken:
        value = "" if theirs[flag].nargs == 0 else "=1"
        assert parsed(prefix + value) == parsed(flag + value), prefix
    assert parsed("--max-restart", "1", "x.py", "--max-restart")["words"] == ("x.py", "--max-restart", "train.py")


def test_quotes_inside_a_value_are_dropped():
    assert parsed("--rdzv-conf='join_timeout=5,timeout=5'")["rdzv_conf"] == {"join_timeout": "5", "timeout": "5"}
    assert parsed('--nnodes="1:2"', "--rdzv-id='a'") == parsed("--nnodes=1:2") | {"rdzv_id": "'a'"}
