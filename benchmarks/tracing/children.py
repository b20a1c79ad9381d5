"""The processes in which engines are counted."""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.pages import ROOT


def run_on_dry_npu(
    options: Sequence[str], module: Sequence[str], folder: Path, variables: Mapping[str, str]
) -> None:
    """Run a module, given with its arguments, without values. Its log is shown only if it fails."""
    command = [ROOT / "tests/dry_npu/run", "--no-values", *options, sys.executable, "-m", *module]
    environment = os.environ | {
        "PYTHON": sys.executable,
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        **variables,
    }
    environment.pop("VLLM_ASCEND_SFA_DEVICE", None)
    with open(folder / "log", "w+") as log:
        if subprocess.run(command, env=environment, cwd=folder, stdout=log, stderr=log).returncode:
            log.seek(0)
            sys.exit(f"{log.read()[-12000:]}\nThe engines failed: {' '.join(module)}")


def in_a_child(function: Callable[..., None], *arguments: Any) -> None:
    """A process that has used an NPU cannot fork ranks."""
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(f"The run for {arguments[-1]} failed.")
