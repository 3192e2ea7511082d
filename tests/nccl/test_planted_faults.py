import subprocess
import sys

import pytest
from harness import ROOT

pytestmark = [pytest.mark.nccl, pytest.mark.stand_in]


@pytest.mark.parametrize("seed", [3, 15, 18])
def test_a_sample_of_the_planted_faults(lab, seed):
    command = [sys.executable, ROOT / "scripts/planted/main.py", "--seeds", str(seed)]
    ran = subprocess.run(command, env=lab.env | {"PYTHONPATH": str(ROOT / "tests")}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
