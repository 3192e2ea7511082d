import math
import shlex
import socket
import subprocess
import sys

import pytest
from harness import DDPLAUNCH, ROOT
from hypothesis import strategies as st
from seeded import given

from ddplaunch.cli import values
from ddplaunch.cli.build import build_spec
from ddplaunch.cli.launch import launch
from ddplaunch.durations import format_duration, parse_duration
from ddplaunch.errors import LaunchError
from ddplaunch.job.ranks import expand


@pytest.mark.parametrize(
    ("command", "code", "says"),
    [
        ("missing.py", 127, "'missing.py' was not found"),
        ("train", 127, "did you mean train.py"),
        ("trian.py", 127, "did you mean train.py"),
        ("torchrn train.py", 127, "did you mean torchrun"),
        ("--nproc 8 --python python3 python train.py", 127, "leave out 'python'"),
        ("-m no_such_module", 127, "no module named 'no_such_module'"),
        ("--no-python ./train.py", 126, "not an executable"),
        ("--python /no/python train.py", 127, "interpreter"),
        ("--nproc 0 train.py", 2, "from 1 to 1024"),
        ("--nproc 100000 train.py", 2, "from 1 to 1024"),
        ("--nproc gpu train.py", 2, "no GPU"),
        ("--hang-timeout 5x train.py", 2, "--hang-timeout: '5x' is not a duration"),
        ("--exit-barrier-timeout -1 train.py", 2, "--exit-barrier-timeout: '-1' is not a duration"),
        ("--nnodes 3:2 train.py", 2, "MIN is above MAX"),
        ("--nnodes 2 --node-rank 2 train.py", 2, "count from 0"),
        ("--tee 7 train.py", 2, "--tee"),
        ("--logs-specs mine train.py", 2, "--logs-specs mine cannot be honoured"),
        ("--use-env train.py", 2, "--use-env"),
        ("-m --no-python train", 2, "exclude each other"),
        ("--log-dir train.py/logs train.py", 2, "--log-dir"),
        ("--report no/folder/r.json train.py", 2, "--report"),
        ("--nccl P2P_DISABLED=1 train.py", 2, "did you mean NCCL_P2P_DISABLE"),
        ("--nccl-p2p-off --nccl-p2p-level nvl train.py", 2, "one of the two"),
        ("--numa-binding node train.py", 2, "needs an NVIDIA GPU"),
        ("--report train.py train.py", 2, "exists and is not a report"),
        ("--log-dir train.py --dry-run train.py", 2, "is a file"),
        ("--master-addr localhost:29500 train.py", 2, "--master-port"),
        ("--nnodes 1-2 train.py", 2, "MIN:MAX"),
        ("--rdzv-backend c1od train.py", 2, "not one of static, c10d"),
        ("--nprocs_per_node 2 train.py", 2, "did you mean --nproc-per-node"),
        ("-nproc 2 train.py", 2, "no flag -nproc; did you mean --nproc"),
        ("--num_gpus 2 train.py", 2, "did you mean --nproc?"),
        ("--lr 3 train.py", 2, "go after its name"),
        ("stack", 127, "`ddplaunch stacks`"),
        ("--nproc 2 top", 127, "before any flag"),
        ("--run-path run.sh", 2, "--no-python bash run.sh"),
        ("stop ''", 2, "id is empty"),
        ("report --log all", 2, "not a whole number"),
        ("report --log 0 --stacks", 2, "exclude each other"),
        ("", 2, "no script"),
    ],
)
def test_bad_input_is_one_line_before_any_rank(lab, command, code, says):
    lab.write("open('ran', 'w')")
    lab.write("touch ran", "run.sh")
    job = lab.run(*shlex.split(command))
    assert (job.code, job.err.count("\n")) == (code, 1), job.err
    assert says in job.err
    assert not (lab.folder / "ran").exists()


@pytest.mark.fast
def test_a_busy_port_names_its_holder(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = lab.run("--master-port", taken.getsockname()[1], lab.write("open('ran', 'w')"))
    assert job.code == 2 and "is in use by pid" in job.err
    assert not (lab.folder / "ran").exists()


@pytest.mark.fast
def test_a_bad_variable_is_named(lab):
    assert "PET_NNODES: " in lab.run(lab.write(""), env={"PET_NNODES": "many"}).err


def test_flag_beats_our_variable_beats_torchruns(lab):
    def ranks(*flags, **env):
        return lab.run("--dry-run", *flags, lab.write(""), env=env).out.count("# rank ")

    assert ranks() == 1
    assert ranks(PET_NPROC_PER_NODE="2") == 2
    assert ranks(PET_NPROC_PER_NODE="2", DDPLAUNCH_NPROC=" 3 ") == 3
    assert ranks("--nproc_per_node=4", DDPLAUNCH_NPROC="3") == 4


def spec_of(*words, **overrides):
    flags = launch.make_context("ddplaunch", [*words, __file__]).params
    return build_spec(flags | overrides, flags["words"])


@pytest.mark.fast
def test_where_the_exit_barrier_timeout_comes_from(monkeypatch):
    assert spec_of("--nnodes=2").exit_barrier_timeout == math.inf
    for seconds, prefix in enumerate(["TORCH_ELASTIC", "PET", "DDPLAUNCH"]):
        monkeypatch.setenv(f"{prefix}_EXIT_BARRIER_TIMEOUT", f"{seconds}.0")
        assert spec_of("--nnodes=2").exit_barrier_timeout == seconds
    assert spec_of("--nnodes=2", "--exit_barrier_timeout=5m").exit_barrier_timeout == 300
    assert spec_of("--nnodes=2", "--exit-barrier-timeout=off").exit_barrier_timeout == math.inf


@pytest.mark.fast
def test_an_exit_barrier_timeout_that_cannot_work_is_named(monkeypatch):
    assert "--exit-barrier-timeout has no effect on one node" in spec_of("--exit-barrier-timeout=5").warnings
    spec = spec_of("--nnodes=2", "--exit-barrier-timeout=5", rdzv_backend="plugin")
    assert spec.exit_barrier_timeout == math.inf and any(
        "with the plugin backend" in warning for warning in spec.warnings
    )
    monkeypatch.setenv("TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT", "soon")
    with pytest.raises(LaunchError, match="TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT: 'soon' is not a duration"):
        spec_of("--nnodes=2")


@pytest.mark.fast
def test_dry_run_shows_commands_and_variables_and_runs_nothing(lab):
    script = lab.write("open('ran', 'w')")
    job = lab.run(
        "--dry-run", "--nproc", 2, "--nccl-p2p-off", "--on-nan", " WARN ", script, "a b", env={"TOKEN": "hush"}
    )
    assert job.code == 0 and not (lab.folder / "ran").exists()
    for text in ("NCCL_P2P_DISABLE=1", "RANK=1 LOCAL_RANK=1", "-u train.py 'a b'", "# start: cold"):
        assert text in job.out
    assert "hush" not in job.out


@pytest.mark.fast
def test_a_flag_without_effect_is_not_passed_over_in_silence(lab):
    assert "--master-port has no effect" in lab.run("--standalone", "--master-port", 1234, lab.write("")).err
    assert "names local rank 7" in lab.run("--local-ranks-filter", "0,7", "--on-nan", "Off", "train.py").err


@pytest.mark.fast
def test_a_script_may_have_a_commands_name(lab):
    lab.write("print('mine')", "doctor")
    assert lab.run("./doctor").out == "mine\n"


def test_help_is_grouped_and_fits(lab):
    job = lab.run("--help", launcher=[sys.executable, "-m", "ddplaunch"])
    assert all(title in job.out for title in ("Examples:", "Commands:", "GPUs and NCCL:", "Several nodes:"))
    assert max(map(len, job.out.splitlines())) <= 80 and "WORDS" not in job.out


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("--hang-t", "--hang-timeout"), ("--on-nan sk", "skip"), ("report --st", "--stacks"), ("doc", "doctor")],
)
def test_bash_completion(lab, typed, offered):
    words = f"COMP_WORDS=(ddplaunch {typed}); COMP_CWORD={len(typed.split())}"
    shell = f'eval "$(ddplaunch --print-completion bash)"; {words}; _ddplaunch_completion ddplaunch; echo $COMPREPLY'
    assert lab.run("-c", shell, launcher=["bash"]).out.split() == [offered]


def test_importing_the_api_loads_nothing_heavy():
    code = "import sys, ddplaunch; print({'torch', 'click', 'rich', 'psutil'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_supervisor_never_loads_torch(lab):
    job = lab.ddp("update(loss_of()); ready(); wait_for('go')")
    lab.await_ready()
    for process in (job.tree()[0], job.named("ddp-keeper")):
        assert not any("libtorch" in region.path for region in process.memory_maps())
    assert "train.py" not in " ".join(job.named("ddp-keeper").cmdline())
    lab.touch("go")
    job.expect("ok")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(lab, source):
    def run(*command):
        subprocess.run(command, check=True, cwd=lab.folder, capture_output=True)

    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    pip = [sys.executable, "-m", "pip"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
    package = next(lab.folder.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    run(*pip, "install", "--no-deps", "--target", "site", package)
    lab.write("import ddplaunch, sys; print(ddplaunch.__file__, sys.modules['_ddplaunch'].__path__[0])")
    installed = {"launcher": [lab.folder / "site/bin/ddplaunch"], "env": {"PYTHONPATH": str(lab.folder / "site")}}
    assert (
        lab.start("--nccl", "debug=warn", "train.py", **installed).expect("ok").out.count(str(lab.folder / "site")) == 2
    )
    assert "accuracy" in lab.start("--nproc", 2, ROOT / "examples/train.py", "--steps", 5, **installed).expect("ok").out


def test_ranks_need_no_install_of_ddplaunch(lab):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab.folder / "bare"], check=True)
    job = lab.plain("1 / (RANK - 1)", "--python", "bare/bin/python", launcher=[DDPLAUNCH])
    job.expect("crash", [1], "ZeroDivisionError", lab.line("1 /"))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        (" 5 M ", 300),
        ("1.5h", 5400),
        ("1h 30min", 5400),
        ("250ms", 0.25),
        ("2 hours", 7200),
        ("OFF", float("inf")),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-5", "5x", "1,5h", "nan", "1h30", "9" * 100, "m"])
def test_not_durations(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


@pytest.mark.fast
@given(st.integers(0, 10**6))
def test_a_printed_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, abs=60 if seconds >= 3600 else 0)


@pytest.mark.parametrize(
    ("text", "parsed"),
    [("h:1", ("h", 1)), ("h", ("h", None)), ("[::1]:29", ("::1", 29)), ("fe80::1", ("fe80::1", None))],
)
def test_endpoints(text, parsed):
    assert values.endpoint(text) == parsed


def test_only_the_macro_is_expanded():
    assert (
        expand("a$$b ${local_rank}$local_rank $local_ranks $${local_rank}", 3) == "a$$b 33 $local_ranks ${local_rank}"
    )
