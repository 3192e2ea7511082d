"""The commands in the manual's `console` blocks run, and what it refers to exists."""

import re
import shlex

import pytest
from harness import ROOT

from ddplaunch.cli.commands import commands
from ddplaunch.cli.launch import launch

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [block for page in PAGES for block in re.findall(r"```console\n(.*?)```", page.read_text(), re.DOTALL)]
# Other programs' flags that the manual mentions.
FOREIGN_FLAGS = {
    "--signal",
    "--pty",
    "--batch-size",
    "--data",
    "--fast",
    "--rehearse",
    "--steps",
    "--checkpoint",
    "--crash-at",
    "--repeats",
    "--launcher",
    "--help",
}


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.splitlines()[0][12:60])
def test_shown_commands_run(lab, block):
    (lab.folder / "examples").symlink_to(ROOT / "examples")
    for command in re.findall(r"^\$ ddplaunch (.*)", block, re.MULTILINE):
        job = lab.run(*shlex.split(command))
        if shown := re.search(r"^ddplaunch: (\w+) after \S+ (.*)", block, re.MULTILINE):
            job.expect(shown[1], None, shown[2])
        else:
            assert job.code == 0, job.err


def test_commands_for_clusters_parse(lab):
    lab.write("")
    shown = (ROOT / "docs/several-nodes.md").read_text() + (ROOT / "examples/job.sbatch").read_text()
    found = re.findall(r"^(?:srun )?ddplaunch (.*)", shown, re.MULTILINE)
    assert [lab.run("--dry-run", *command.split()).code for command in found] == [0] * 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    assert all((page.parent / target).exists() for target in re.findall(r"\]\(([^)#:]+)[#)]", text))
    ours = {
        flag for command in (launch, *commands.commands.values()) for param in command.params for flag in param.opts
    }
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", text)) <= ours | FOREIGN_FLAGS
