import os
import subprocess
import sys

import pytest
import torch

from vllm_ascend_sfa.worker.kernels import register_runner_kernels


@pytest.fixture(scope="session", autouse=True)
def _registered():
    register_runner_kernels()


@pytest.fixture(scope="session")
def interpreted(tmp_path_factory, pytestconfig):
    """Under Triton's interpreter: (results, kernels launched) for "vllm" and for "replaced"."""
    output = tmp_path_factory.mktemp("oracle") / "results.pt"
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_PLUGINS": ""}
    command = [sys.executable, "-m", "tests.ut.worker.kernels.oracle", output]
    run = subprocess.run(
        command, env=env, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stderr
    return torch.load(output)
