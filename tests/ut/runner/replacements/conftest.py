import fcntl
import os
import subprocess
import sys

import pytest
import torch

from vllm_ascend_sfa.runner.extensions import _RowTable
from vllm_ascend_sfa.runner.replacements import register_runner_kernels


@pytest.fixture(scope="session", autouse=True)
def _registered():
    register_runner_kernels()


@pytest.fixture(scope="session")
def interpreted(pytestconfig, tmp_path_factory):
    """Under Triton's interpreter: (results, kernels launched) for "vllm" and for "replaced"."""
    own = tmp_path_factory.getbasetemp()
    # The processes of a parallel run share the result.
    output = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "oracle.pt"
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_PLUGINS": ""}
    command = [sys.executable, "-m", "tests.ut.runner.replacements.oracle", output]
    with output.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True, timeout=600)
    with torch.serialization.safe_globals([_RowTable]):
        return torch.load(output)
