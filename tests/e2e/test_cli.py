"""The commands as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

COMMAND = str(Path(sys.executable).with_name("vllm-ascend-sfa"))
DEMO = str(Path(__file__).parents[2] / "examples" / "demo.py")


@pytest.fixture
def run(tmp_path_factory):
    """Runs a command, and requires that it leaves no directory and no process behind."""
    # Short, because vLLM makes Unix sockets here.
    scratch = tmp_path_factory.mktemp("t")

    def run(*command):
        environment = os.environ | {"TMPDIR": str(scratch)}
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        survivors = [
            process.info["cmdline"]
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("TMPDIR") == str(scratch)
        ]
        assert not survivors
        assert not list(scratch.glob("*sfa*"))
        return result

    return run


def test_the_demo_passes(run):
    result = run(sys.executable, DEMO)
    assert result.returncode == 0, result.stdout + result.stderr
    lengths = [int(length) for length in re.findall(r"(\d+) tokens in: ", result.stdout)]
    assert lengths and min(lengths) > 4 * 128
    assert re.search(r"4 ranks on .+ at least [1-9]\d* graph replays", result.stdout)
    assert "output tokens/s" in result.stdout


def test_check_passes_on_one_rank(run):
    result = run(COMMAND, "check")
    assert result.returncode == 0, result.stdout + result.stderr
    table = dict(re.split(r"\s{2,}", line, maxsplit=1) for line in result.stdout.splitlines())
    assert table["layout"].startswith("TP 1, PCP 1, DCP 1")
    assert re.search(r"[1-9]\d* replays ok", table["graphs"])
    assert table["result"] == "PASSED"


def test_check_refuses_in_one_line(run):
    result = run(COMMAND, "check", "--decode-context-parallel-size", "3")
    assert result.returncode == 2
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert re.search("dcp|decode.context", line, re.IGNORECASE), line
