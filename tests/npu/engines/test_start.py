"""From flags to a running server."""

import os
import re
import subprocess
import sys

import pytest
import torch_npu

from tests.launch import EXAMPLES
from vllm_ascend_sfa import platform
from vllm_ascend_sfa.device import current_device


def test_configuring_an_engine_leaves_the_runtime_unstarted_for_the_fork(make_config):
    # Without a value vLLM asks for the device's memory, to choose one.
    assert make_config(dtype="bfloat16", max_num_seqs=None).scheduler_config.max_num_seqs > 0
    with pytest.raises(RuntimeError, match="known only once"):
        platform.AscendSFAPlatform.get_device_total_memory()
    assert current_device().chip() == "A3"
    assert not torch_npu.npu.is_initialized()
    assert os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") != "spawn"


def test_a_profile_that_an_npu_cannot_record_is_refused_before_any_rank_starts(make_config):
    profile = {"profiler": "torch", "torch_profiler_dir": "gs://bucket/traces"}
    with pytest.raises(ValueError, match="torch_profiler_dir in --profiler-config"):
        make_config(dtype="bfloat16", profiler_config=profile)
    assert not torch_npu.npu.is_initialized()


def test_the_demo_serves_on_four_ranks_with_no_fallback_and_nothing_on_the_ai_cpu(tmp_path):
    """As `make demo-npu` runs it."""
    environment = os.environ | {"DRY_NPU_TRACE": str(tmp_path / "trace")}
    command = [sys.executable, EXAMPLES / "demo.py", "--npu"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^4 ranks on Ascend910_9391, each with at least [1-9]", result.stdout, re.M)
    assert "No operator fell back" in result.stdout

    traces = [path.read_text() for path in tmp_path.glob("trace.*")]
    assert len(traces) == 4
    for trace in traces:
        captured = "\n".join(re.findall(r"^captured .*", trace, re.M))
        serving = trace[trace.rindex("captured begin") :]
        assert "eager replay" in serving
        for expected in ("ascendc:store_latent", "ascendc:store_indexer_key", "hccl AlltoAll"):
            assert expected in captured
        assert not re.findall(r".* !\w+$", captured + serving, re.M)
