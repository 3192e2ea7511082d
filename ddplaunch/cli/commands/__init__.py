"""The commands besides launching."""

import click

from . import clean, doctor, logs, profile, report, watch

commands = click.Group(
    "ddplaunch",
    [
        watch.ps,
        watch.top,
        watch.stacks,
        watch.stop,
        profile.profile,
        logs.logs,
        report.report,
        clean.clean,
        doctor.doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
