import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from vllm_ascend_sfa.worker.kernels import register_runner_kernels

_ORACLE = pytest.StashKey[tuple[subprocess.Popen, Path]]()


def pytest_collection_finish(session):
    """The interpreter is slow and has a process of its own, so it runs beside earlier tests."""
    config = session.config
    if config.option.collectonly or not any("interpreted" in t.fixturenames for t in session.items):
        return
    folder = tempfile.TemporaryDirectory()
    output = Path(folder.name, "results.pt")
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_PLUGINS": ""}
    command = [sys.executable, "-m", "tests.ut.worker.kernels.oracle", output]
    with output.with_suffix(".log").open("w") as log:
        oracle = subprocess.Popen(command, env=env, cwd=config.rootpath, stdout=log, stderr=log)
    config.stash[_ORACLE] = oracle, output
    config.add_cleanup(lambda: (oracle.kill(), oracle.wait(), folder.cleanup()))


@pytest.fixture(scope="session", autouse=True)
def _registered():
    register_runner_kernels()


@pytest.fixture(scope="session")
def interpreted(pytestconfig):
    """Under Triton's interpreter: (results, kernels launched) for "vllm" and for "replaced"."""
    oracle, output = pytestconfig.stash[_ORACLE]
    assert oracle.wait(timeout=600) == 0, output.with_suffix(".log").read_text()
    return torch.load(output)
