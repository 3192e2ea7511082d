"""The main command: `ddplaunch [flags] SCRIPT [arguments]`."""

import difflib
import glob
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem, get_completion_class

from .. import __version__
from ..handover import order
from .command_names import COMMANDS
from .first_word import command_in
from .options import GROUPS, Option
from .values import Choice

COMPLETION_VARIABLE = "_DDPLAUNCH_COMPLETE"
_OPTIONS = [option for options in GROUPS.values() for option in options]
_EXAMPLES = {
    "ddplaunch --nproc 8 train.py --lr 3e-4": "Eight ranks on this machine",
    "ddplaunch --gpus 6,7 --nccl-p2p-off train.py": "Two GPUs, without P2P",
    "ddplaunch --hang-timeout 10m train.py": "Stop when a rank is stuck",
    "ddplaunch --smoke train.py": "Try a GPU script in CI, without GPUs",
    "ddplaunch accelerate launch train.py": "In front of accelerate, deepspeed or a shell script",
    "srun ddplaunch train.py": "Every node of a Slurm job",
}
_COUNT_OF_RANKS = re.compile(r"-+((n|num)[-_]?(gpus?|devices|processes)|n?gpus?[-_]per[-_]node)")
# An older torchrun takes these prefixes, which a later flag has made ambiguous.
_ONCE_UNIQUE = {"--log-": "--log-dir", "--log_": "--log-dir", "--e": "--event-log-handler"}


def _torchruns_flag(prefix: str) -> str | None:
    """torchrun takes any prefix that fits only one of its flags, so ours must not make one ambiguous."""
    if prefix in _ONCE_UNIQUE:
        return _ONCE_UNIQUE[prefix]
    flags = [option.shown_flags[-1] for option in _OPTIONS if option.is_torchruns]
    flags += ["--help", "--print-completion"]
    fitting = [flag for flag in flags if flag.startswith(prefix.replace("_", "-"))]
    return fitting[0] if len(fitting) == 1 and prefix.startswith("--") else None


class _Launch(click.Command):
    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write("Usage: ddplaunch [FLAGS] SCRIPT [ARGUMENTS]...\n")
        formatter.write("       ddplaunch [FLAGS] LAUNCHER [ARGUMENTS]...\n       ddplaunch COMMAND [--help]\n")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:  # click would offer hidden spellings, and sees only "-n" in "-nproc"
            if flag := _torchruns_flag(error.option_name):
                at = next(at for at, word in enumerate(typed) if word.partition("=")[0] == error.option_name)
                typed[at] = typed[at].replace(error.option_name, flag, 1)
                return self.parse_args(ctx, typed)
            word = next((word for word in typed if word.startswith(error.option_name)), error.option_name)
            word = word.partition("=")[0] if word.count("-") == 1 else error.option_name
            shown = [flag for option in _OPTIONS for flag in option.shown_flags]
            close = difflib.get_close_matches("--" + word.lstrip("-").lower().replace("_", "-"), shown, 2, 0.7)
            if _COUNT_OF_RANKS.fullmatch(word):  # --gpus is spelt more like it, and takes ids
                close = ["--nproc"]
            advice = f"did you mean {' or '.join(close)}?" if close else "the script's own flags go after its name"
            raise click.UsageError(f"there is no flag {word}; {advice}") from None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        others = [param for param in self.get_params(ctx) if isinstance(param, click.Option) and param not in _OPTIONS]
        with formatter.section("Examples"):
            formatter.write_dl(list(_EXAMPLES.items()), col_max=48)
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))
        sections: dict[str, Sequence[click.Parameter]] = {**GROUPS, "General": others}
        for title, options in sections.items():
            with formatter.section(title):
                formatter.write_dl([row for option in options if (row := option.get_help_record(ctx))], col_max=28)


def _complete_script(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
    is_first_word = not ctx.params.get("words") and len(incomplete) > 1
    commands = [CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)]
    if commands and is_first_word and not glob.glob(glob.escape(incomplete) + "*"):
        return commands
    return [CompletionItem(incomplete, type="file")]


def _print_completion(ctx: click.Context, param: click.Parameter, shell: str | None) -> None:
    if shell and not ctx.resilient_parsing and (completion := get_completion_class(shell)):
        click.echo(completion(ctx.command, {}, "ddplaunch", COMPLETION_VARIABLE).source())
        ctx.exit()


_COMPLETION = Option(
    "--print-completion",
    "Print a completion script for bash, zsh or fish.",
    type=Choice("bash", "zsh", "fish"),
    metavar="SHELL",
    is_eager=True,
    expose_value=False,
    callback=_print_completion,
)


@click.command(
    cls=_Launch,
    params=[*_OPTIONS, _COMPLETION],
    context_settings={
        "allow_interspersed_args": False,
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
    },
    epilog="Flags also take underscores, and a variable such as DDPLAUNCH_HANG_TIMEOUT (torchrun's also PET_*).",
)
@click.version_option(__version__, message="ddplaunch %(version)s")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, shell_complete=_complete_script)
def launch(words: tuple[str, ...], **flags: Any) -> int:
    """Run a PyTorch script on every GPU, as torchrun does, and say which rank and line went wrong if it fails."""
    from .build import build_spec

    context = click.get_current_context()
    has_nproc = context.get_parameter_source("nproc") is ParameterSource.COMMANDLINE or "DDPLAUNCH_NPROC" in os.environ
    if command := command_in(flags, words, has_nproc=has_nproc):
        from .handover import run_command

        return run_command(flags, command)
    if order.VARIABLE in os.environ and not (flags["dry_run"] or flags["smoke"] or flags["check"]):
        from .handed_job import supervise

        return supervise(context.command, sys.argv[1:], reads_pet=True)  # a script that runs ddplaunch itself
    spec = build_spec(flags, words)
    if flags["dry_run"]:
        from ..runtime.dry_run import describe

        click.echo(describe(spec))
        return 0
    if spec.smoke or spec.checks:
        from ..rehearsal.conductor import rehearse

        return rehearse(spec)
    from ..runtime.supervisor import Supervisor

    return Supervisor(spec).run()
