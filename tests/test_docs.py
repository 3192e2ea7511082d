"""The commands in the manual's `console` blocks run and give the screens shown, and what it refers to exists."""

import json
import re
import shlex
import subprocess
import time
import typing

import pytest
from harness import ROOT, until
from terminal import Terminal

from ddplaunch.checks.catalog import MISTAKES, NOTES, WASTES
from ddplaunch.cli.commands import commands
from ddplaunch.cli.launch import launch
from ddplaunch.protocol.verdicts import EXIT_CODES, Kind

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [block for page in PAGES for block in re.findall(r"```console\n(.*?)```", page.read_text(), re.DOTALL)]
# Other programs' flags that the manual mentions.
MASKING_EXAMPLES = {
    *("--api-key", "--hf_token", "--db-pass", "--password-file"),
    *("--max-tokens", "--tokenizer", "--key-dim", "--eos-token", "--sort-key"),
}
FOREIGN_FLAGS = {
    *("--config_file", "--deepspeed", "--hostfile", "--no_ssh", "--enable_each_rank_log", "--bind_cores_to_rank"),
    "--save_pid",
    "--rounds",
    "--savers",
    "--backend",
    "--signal",
    "--open-mode",
    "--pty",
    "--batch-size",
    "--data",
    "--fast",
    "--rehearse",
    "--continue",
    "--steps",
    "--checkpoint",
    "--crash-at",
    "--repeats",
    "--launcher",
    "--launchers",
    "--help",
    "--resume",
    "--data-binary",
    "--print-completion",
    "--first-seed",
    "--no-fork-server",
}


def loosely(text):
    """Without what differs from run to run."""
    text = re.sub(r"Time: \d.*?\. |Time: \d.*\.$|losses before it: .*|[▁-█]|\[\w+\]$", "", text, flags=re.MULTILINE)
    text = re.sub(r"^ddplaunch: update \d+( of \d+)?$", "", text, flags=re.MULTILINE)  # a slow rehearsal's progress
    text = re.sub(r"\b\d+m(\d\ds)\b", r"\1", text)
    text = re.sub(r"(Run \w+ \(\w+\), started) .*|(files are in) .*|sampled by .*", r"\1\2", text)
    text = re.sub(r"(?<![\w:])(?<!rank )(?<!ranks )([0-9a-f]{6,}\b|-?\d[\d.,]*(e-?\d+)?)", "#", text)
    text = re.sub(
        r"#:\d\d +\S+ +(\w+) +\S+|\b(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\b", r"\1", text
    )  # in ps
    return " ".join(text.split())


def output_of(lab, words):
    if words[0] != "top":
        job = lab.run(*words, stderr=subprocess.STDOUT)
        return job.code, re.sub(r".*\[c10d\].*\n", "", job.out)
    top = Terminal(lab, [*words, "--once"]).wait()
    return top.code, top.err


def shows(output, screen):
    """Each paragraph of the screen is in the output. A line of dots stands for more."""
    return all(loosely(part) in loosely(output) for part in re.split(r"\n\n|^ *\.\.\.$", screen, flags=re.MULTILINE))


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.splitlines()[0][12:70])
def test_shown_commands_give_the_shown_screens(lab, block):
    (lab.folder / "examples").symlink_to(ROOT / "examples")
    is_watched = False
    for command, screen in re.findall(r"^\$ ddplaunch (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        words = shlex.split(command)
        if words[-1] == "&":
            is_watched = bool(lab.start(*words[:-1]))
        elif is_watched:
            until(lambda words=words, screen=screen: time.sleep(1) or shows(output_of(lab, words)[1], screen))
        else:
            code, output = output_of(lab, words)
            verdict = re.search(r"^ddplaunch: (\w+) after(?s:(?!.*ddplaunch: restart))", screen, re.MULTILINE)
            assert shows(output, screen), output
            assert words[0] == "report" or code == (EXIT_CODES[verdict[1]] if verdict else 0)


def keys_in(value):
    if isinstance(value, list):
        return [keys_in(item) for item in value[:1]]
    return {key: keys_in(item) for key, item in value.items()} if isinstance(value, dict) else None


def test_the_sample_report_has_the_keys_of_a_real_one(lab):
    sample = re.search(r"```json\n(.*?)```", (ROOT / "docs/report.md").read_text(), re.DOTALL)[1]
    real = lab.start("--nproc", 2, ROOT / "examples/bypasses_ddp.py").expect("ok").report
    assert keys_in(json.loads(sample)) == keys_in(real)


def test_the_flag_reference_is_up_to_date(lab):
    assert lab.run(ROOT / "scripts/flag_reference.py", launcher=["python"]).out == (ROOT / "docs/flags.md").read_text()


def test_every_verdict_and_finding_has_an_entry():
    assert all(f"\n## {kind}\n" in (ROOT / "docs/verdicts.md").read_text() for kind in typing.get_args(Kind))
    source = "".join(path.read_text() for path in (ROOT / "ddplaunch").rglob("*.py"))
    kinds = {*MISTAKES, *NOTES, *WASTES, *re.findall(r'Finding\(\s*"(\w+)"', source)}
    assert not [kind for kind in kinds if f"`{kind}`" not in (ROOT / "docs/findings.md").read_text()]


def test_the_example_of_mail_gets_the_summary_as_its_subject(lab):
    example = re.search(r"^ddplaunch (--notify .*mail.*)", (ROOT / "docs/restarts.md").read_text(), re.MULTILINE)[1]
    (lab.folder / lab.write('#!/bin/sh\necho "$2" > subject; cat > body', "bin/mail")).chmod(0o755)
    lab.write("")
    job = lab.run(*shlex.split(example), env={"PATH": f"{lab.folder}/bin:{lab.env['PATH']}"})
    assert lab.read("subject").endswith("every rank finished\n") and json.loads(lab.read("body")) == job.report


def test_commands_for_clusters_parse(lab):
    lab.write("")
    shown = (ROOT / "docs/several-nodes.md").read_text() + (ROOT / "examples/job.sbatch").read_text()
    found = re.findall(r"^(?:srun )?ddplaunch (?!doctor)(.*)", shown, re.MULTILINE)
    assert [lab.run("--dry-run", *shlex.split(command)).code for command in found] == [0] * 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([^)#:]+)#?([^)]*)\)", text.replace("](https", "")):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
    ours = {
        flag for command in (launch, *commands.commands.values()) for param in command.params for flag in param.opts
    }
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", text)) <= ours | FOREIGN_FLAGS | MASKING_EXAMPLES
