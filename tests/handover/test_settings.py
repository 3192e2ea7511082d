"""From torch's config to flags, and from a command's jobs to its verdict."""

import dataclasses

import pytest
from torch.distributed import run

from ddplaunch.cli.launch import launch
from ddplaunch.handover.from_torch import flags_of, program_of
from ddplaunch.handover.messages import NotTaken
from ddplaunch.handover.result import CommandResult, EndedJob


def parsed(words):
    return launch.make_context("ddplaunch", words).params


@pytest.mark.parametrize(
    "words",
    [
        "--nnodes 2 --node-rank 1 --master-addr 10.0.0.1 --master-port 1234 --max-restarts 2 --role r -m pkg.train",
        "--nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint h:1 --rdzv-id j --rdzv-conf join_timeout=5 --local-addr me t.py",
        "--master-port 1 --log-dir logs -r 0:1,1:2 -t 3 --local-ranks-filter 0,1 --no-python bash run.sh",
        "--master-port 1 --run-path /t.py",
    ],
)
def test_torchruns_flags_come_back_from_its_config(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    words = ["--nproc-per-node", "2", *words.split()]
    config, entrypoint, args = run.config_from_args(run.parse_args(words))
    kind, program = program_of(entrypoint, args)
    flags = {name: value for name, value in (flags_of(config) | kind).items() if value}
    ours = parsed([*(f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()), *program])
    implied = {"python": ours["python"]}
    if "--nnodes" not in words:
        implied |= {"nnodes": (1, 1), "node_rank": 0, "master_addr": "127.0.0.1"}
    assert ours == parsed(words) | implied


def test_every_setting_of_torchs_is_taken_or_known_to_play_no_part():
    taken = """min_nodes max_nodes nproc_per_node logs_specs run_id role rdzv_endpoint rdzv_backend rdzv_configs rdzv_timeout
        max_restarts log_line_prefix_template local_addr event_log_handler numa_options signals_to_handle virtual_local_rank
        duplicate_stdout_filters duplicate_stderr_filters shutdown_timeout exit_barrier_timeout"""
    unused = {"monitor_interval", "start_method", "metrics_cfg"}
    assert {field.name for field in dataclasses.fields(run.LaunchConfig)} <= {*taken.split(), *unused}


def test_a_stopped_job_is_a_failure_unless_its_launcher_was_signalled_and_the_command_succeeded():
    jobs = [EndedJob(["a"], 143, supervisor=7), EndedJob(["b"], 143, supervisor=8)]
    assert CommandResult(jobs, code=0, signalled={7}).failures == jobs[1:]
    assert CommandResult(jobs, code=124, signalled={7}).failures == jobs
    assert CommandResult(jobs, code=0, stop_signal=15, signalled={7}).failures == jobs


def test_only_a_success_of_the_same_program_makes_up_for_a_failure():
    jobs = [EndedJob(["a"], 3), EndedJob(["b"], 4), EndedJob(["a"], 0), EndedJob(["b", "--lr"], 0)]
    assert CommandResult(jobs).failures == [jobs[1]]


@pytest.mark.parametrize(
    ("outcome", "must_watch", "expected"),
    [
        (CommandResult([EndedJob([], 0)], code=0), True, None),
        (CommandResult([EndedJob([], 0)], code=-9), False, ("crash", 137)),
        (CommandResult([EndedJob([], 0)], [NotTaken("unwatched", "")], 0), True, ("finding", 66)),
        (CommandResult([EndedJob([], 0)], [NotTaken("unwatched", "")], 0), False, ("ok", 0)),
        (CommandResult(code=2), True, ("crash", 2)),
        (CommandResult(code=1, stop_signal=15), True, ("interrupted", 143)),
    ],
)
def test_the_commands_own_verdict(outcome, must_watch, expected):
    verdict = outcome.own_verdict(must_watch=must_watch)
    assert (verdict and (verdict.kind, verdict.exit_code)) == expected
