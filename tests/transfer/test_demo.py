"""`make demo-pd`."""

import os
import subprocess
import sys

from tests.launch import EXAMPLES

COMMAND = [sys.executable, EXAMPLES / "demo_pd.py"]


def test_the_demo_passes():
    result = subprocess.run(COMMAND, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "The prefill leased 4 prompts and holds 0\nPASSED" in result.stdout


def test_the_demo_starts_nothing_unless_it_is_told_of_a_namespace():
    environment = {name: value for name, value in os.environ.items() if name != "NO_NAMESPACE"}
    result = subprocess.run(COMMAND, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stdout) == (2, "")
    assert "make demo-pd" in result.stderr
