"""Every flag of the launch command, in the groups that `--help` shows."""

from collections.abc import Callable
from typing import Any

import click

from ..durations import parse_duration
from ..gpu import devices, nccl, numa
from . import values
from .values import Choice, Parsed, whole_number


class Option(click.Option):
    """Takes `--a-b` and `--a_b`, then $DDPLAUNCH_A_B, and for torchrun's flags then $PET_A_B."""

    def __init__(self, flags: str, help: str, *, torchrun: bool = False, **details: Any) -> None:
        self.shown_flags = flags.split()
        self.is_torchruns = torchrun or flags in ("--numa-binding", "--logs-specs")  # these two have no PET_ variable
        long_flags = [flag for flag in self.shown_flags if flag.startswith("--")]
        names = [flag[2:].replace("-", "_") for flag in long_flags]
        spellings = dict.fromkeys([*self.shown_flags, *(f"--{name}" for name in names)])
        variables = [f"DDPLAUNCH_{name.upper()}" for name in names]
        if torchrun:
            variables.append(f"PET_{names[-1].upper()}")
        super().__init__([names[0], *spellings], help=help, envvar=variables, **details)

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        return ", ".join(self.shown_flags) + ("" if self.is_flag else f" {self.make_metavar(ctx)}"), self.help or ""

    def value_from_envvar(self, ctx: click.Context) -> Any:
        text = self.resolve_envvar_value(ctx)
        if self.is_flag and text is not None:
            return Parsed("switch", values.switch).convert(text, self, ctx)
        return super().value_from_envvar(ctx)

    def get_error_hint(self, ctx: click.Context | None) -> str:
        return self.shown_flags[0] if self.shown_flags[0][1] == "-" else self.shown_flags[1]


def _value(flags: str, metavar: str, parse: Callable[[str], Any], help: str, **details: Any) -> Option:
    return Option(flags, help, type=Parsed(metavar, parse), metavar=metavar, **details)


def _choice(flags: str, choices: str, help: str, aliases: dict[str, str] | None = None, **details: Any) -> Option:
    kind = Choice(*choices.split("|"), aliases=aliases)
    return Option(flags, help, type=kind, metavar=choices if len(choices) < 24 else "MODE", **details)


def _switch(flags: str, help: str, **details: Any) -> Option:
    return Option(flags, help, is_flag=True, **details)


def _nccl_value(name: str) -> Callable[[str], str]:
    return lambda text: nccl.parse_setting(f"{name}={text}")[1]


# fmt: off
GROUPS: dict[str, list[Option]] = {
    "What to run": [
        _value("--nproc --nproc-per-node", "N", values.rank_count, "Ranks on this node: a number, gpu, cpu or auto. "
               "Default: one for each visible GPU, else 1.", torchrun=True),
        _switch("-m --module", "SCRIPT is a module, as with python -m.", torchrun=True),
        _switch("--no-python", "SCRIPT is a program, run directly.", torchrun=True),
        _switch("--run-path", "Run SCRIPT as a Python file, with an empty stdin.", torchrun=True),
        Option("--python", "The ranks' interpreter. Default: $PYTHON_EXEC, else ours.",
               type=click.Path(), metavar="PATH"),
        _choice("--start", "auto|warm|cold", "Fork ranks after one import, or start each afresh. auto is warm where "
                "that is safe; warm also warns where it is not.", default="auto"),
        _switch("--dry-run", "Show each rank's command and variables, and run nothing."),
    ],
    "Watching and stopping": [
        _choice("--probe", "full|basic|off", "What is put into the ranks: every hook, only a thread, or nothing. "
                "Default: full.", default="full"),
        _value("--hang-timeout", "TIME", values.hang_timeout, "Stop after this long without progress: 90s, 5m, 1.5h "
               "or off. Default: auto, which only warns until torch's own timeout."),
        _choice("--on-nan", "stop|skip|warn|ignore", "When NaN is beyond repair. skip drops the update on all ranks. "
                "Default: stop.", aliases={"off": "ignore"}),
        _value("--nan-patience", "N", whole_number(1, 10**9), "NaN or dropped steps in a row that count as beyond "
               "repair. Default: 100."),
        _switch("--trace-nan", "Check every operation, to name the one that makes NaN. Slow."),
        _value("--trace-nan-from", "STEP", whole_number(0, 10**12), "The same, once that many updates are made."),
        _value("--max-restarts", "N", whole_number(0, 10**9), "Restarts after a crash, hang or desync. Default: 0.",
               default=0, torchrun=True),
        _value("--restart-args", "TEXT", values.words, "Add these to the script's arguments from the second attempt "
               "on: \"--resume last.pt\"."),
        _switch("--restart-on-nan", "Restart after a NaN verdict too."),
        _switch("--requeue", "At Slurm's warning of the time limit (SIGUSR1), let the ranks save, stop, and go back "
                "into the queue."),
        _value("--shutdown-timeout", "TIME", parse_duration, "From the stop signal to SIGKILL. Default: 30s, or as "
               "long as a checkpoint's file grows.", torchrun=True),
        _value("--leftover-timeout", "TIME", parse_duration, "How long a finished job waits for what its script left "
               "behind, while that writes or sends. Default: 1h.", default="1h"),
        _value("--signals-to-handle", "LIST", values.signals, "Signals that stop the job in good order. Default: "
               "TERM,INT,HUP,QUIT.", default="SIGTERM,SIGINT,SIGHUP,SIGQUIT", torchrun=True),
    ],
    "Checks and smoke tests": [
        _switch("--smoke", "Try a GPU script without GPUs: 20 updates in short epochs, on 2 ranks, under --strict."),
        _value("--check", "WHAT", values.checks, "Run the script a few times to check resume, scaling or all."),
        _switch("--no-sandbox", "Let --smoke and --check write to real files, trackers and stores."),
        _switch("--cpu", "Run CUDA calls on the CPU, and NCCL's on gloo."),
        _value("--max-steps", "N", whole_number(1, 10**9), "End with ok once every rank has made N updates."),
        _switch("--strict", "End with exit code 66 at a finding, such as replicas that differ."),
        _value("--allow", "KIND", values.finding_kinds, "Under --strict, let this kind pass. May be repeated.",
               multiple=True),
        _value("--require", "KIND", values.covered_kinds, "End with 66 unless this check has held for the whole run. "
               "May be repeated.", multiple=True),
    ],
    "Debugging": [
        _switch("--debug", "Open pdb on a rank that raises or calls breakpoint(), one rank at a time."),
        _value("--debugpy", "RANK[:PORT]", values.rank_and_port, "That rank waits for VS Code or another DAP client on "
               "127.0.0.1. Default port: 5678."),
    ],
    "GPUs and NCCL": [
        _value("--gpus", "LIST", devices.parse_selection, "Use these of the visible GPUs: 6,7 or 0-3 or UUIDs."),
        _switch("--set-device", "Make each rank's own GPU current before its first CUDA call."),
        _switch("--virtual-local-rank", "Show each rank one GPU, and LOCAL_RANK=0.", torchrun=True),
        _choice("--numa-binding", "|".join(numa.MODES), f"Bind ranks to CPUs near their GPU: {', '.join(numa.MODES)}."),
        _switch("--nccl-p2p-off", "No direct GPU-to-GPU transfers: the cure for a first collective that hangs."),
        _choice("--nccl-p2p", "auto|on|off", "auto tests P2P first, and turns it off only if that is what fails."),
        _value("--nccl-p2p-level", "LEVEL", _nccl_value("P2P_LEVEL"), "Use P2P up to LOC, NVL, PIX, PXB, PHB or SYS."),
        _switch("--nccl-ib-off", "No InfiniBand or RoCE."),
        _switch("--nccl-shm-off", "No shared-memory transport."),
        _value("--nccl-ifname", "NAME", nccl.interface_variables, "Network interface, for NCCL and gloo: eth0, ib, "
               "^docker."),
        _value("--nccl-debug", "LEVEL", _nccl_value("DEBUG"), "VERSION, WARN, INFO or TRACE, into per-rank files."),
        _value("--nccl", "KEY=VALUE", nccl.parse_setting, "Any other NCCL variable. May be repeated.", multiple=True),
    ],
    "Output": [
        _value("--name", "NAME", values.run_name, "Name this run. Every command takes the name in place of its id."),
        _value("--notify", "COMMAND", values.words, "Run this at the end, at a restart and at the first stall, with "
               "the report on stdin."),
        Option("--report", "Also write the closing report here, as JSON.", type=click.Path(), metavar="PATH"),
        Option("--debug-log", "Add to this file the traceback of each fault of ddplaunch's own.", type=click.Path(),
               metavar="PATH"),
        _switch("--prefix", "Start each line with its rank, as on a terminal."),
        _switch("--no-prefix", "Never do so."),
        Option("--log-dir", "Folder for torchrun-style logs.", type=click.Path(), metavar="DIR", torchrun=True),
        _value("-r --redirects", "STREAMS", values.streams, "To files only: 1 stdout, 2 stderr, 3 both, or 0:1,1:2.",
               torchrun=True),
        _value("-t --tee", "STREAMS", values.streams, "To files and the console.", torchrun=True),
        _value("--local-ranks-filter", "LIST", values.local_ranks, "Show only these local ranks.", torchrun=True),
        Option("--duplicate-stdout-filters", "Copy teed lines with these texts to a file.", metavar="LIST",
               torchrun=True),
        Option("--duplicate-stderr-filters", "The same for stderr.", metavar="LIST", torchrun=True),
        Option("--log-line-prefix-template", "Prefix of teed lines, with ${rank}, ${local_rank}, ${role_name} or "
               "${hostname}.", metavar="TEXT", torchrun=True),
    ],
    "Several nodes": [
        _value("--nnodes", "N|MIN:MAX", values.node_range, "Default: 1, or what srun started.", torchrun=True),
        _value("--node-rank", "N", whole_number(0, values.MOST_NODES), "This node's number. Default with c10d: "
               "by host name.", torchrun=True),
        _value("--master-addr", "HOST", values.host, "Node 0's address. Default: 127.0.0.1.",
               torchrun=True),
        _value("--master-port", "PORT", whole_number(0, 65535), "Default: a free one on one node, else 29500.",
               torchrun=True),
        _value("--rdzv-backend", "NAME", values.backend, "static (the default), c10d, etcd, etcd-v2, or a plugin.",
               torchrun=True),
        _value("--rdzv-endpoint", "HOST:PORT", str, "Where the nodes meet.", torchrun=True),
        _value("--rdzv-id", "ID", str, "The job's id, the same on all nodes.", torchrun=True),
        _value("--rdzv-conf", "K=V,...", values.settings, "Settings of the rendezvous backend.", torchrun=True),
        _value("--local-addr", "HOST", values.host, "This node's address, with c10d.", torchrun=True),
        _value("--exit-barrier-timeout", "TIME", parse_duration, "Once its ranks have finished, a node waits this long "
               "for the verdict and then leaves with 0, unless the others need it. Default: off.", torchrun=True),
        _switch("--standalone", "One node, on a free port.", torchrun=True),
    ],
    "Other torchrun flags": [
        Option("--role", "Feeds ROLE_NAME and the tee prefix.", default="default", metavar="NAME", torchrun=True),
        _value("--monitor-interval", "TIME", values.positive_duration, "Look at progress this often, if under 0.5s. "
               "Exits are seen at once.", torchrun=True),
        _choice("--start-method", "spawn|fork|forkserver", "With --run-path, each gives a fresh process.",
                torchrun=True),
        _choice("--event-log-handler", "null|console", "console prints lifecycle events as JSON.", torchrun=True),
        _value("--logs-specs", "NAME", str, "Only `default` is supported."),
    ],
}
# fmt: on
