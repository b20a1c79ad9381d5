"""Engines on the small random model, on whichever device is there. Import this before vLLM."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm_ascend_sfa.tools.processes import LOCAL_ENVIRONMENT

# With a CUDA build of torch, merely looking for GPUs would stop vLLM from forking its workers.
_ENVIRONMENT = {"VLLM_LOGGING_LEVEL": "ERROR", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "-1"}
os.environ.update({**LOCAL_ENVIRONMENT, **_ENVIRONMENT, **os.environ})

from vllm import LLM
from vllm.platforms import current_platform

from vllm_ascend_sfa.tools.comparison.compare import compare
from vllm_ascend_sfa.tools.comparison.recording import Recording, make_prompts, run_engine
from vllm_ascend_sfa.tools.reference.precision import Precision

DTYPE = "float32" if current_platform.device_type == "cpu" else "bfloat16"
_DEFAULTS = {
    "dtype": DTYPE,
    "max_model_len": 4096,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 256 << 20,
    "compilation_config": {"decode_cudagraph_capture_request_sizes": [1, 4]},
    "worker_extension_cls": "benchmarks.probes.BenchmarkProbes",
}


@contextmanager
def engine(model: Path, **options: Any) -> Iterator[LLM]:
    gc.collect()  # a forked worker would hang on closing the sockets of an earlier engine
    llm = LLM(str(model), **_DEFAULTS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def require_accuracy(llm: LLM, recordings: list[Recording] | None = None) -> None:
    """By default on a prompt that is longer than the top-k and than a block."""
    recordings = recordings or run_engine(llm, make_prompts([300]))
    model = llm.llm_engine.vllm_config.model_config.model
    report = compare(model, recordings, Precision.of_engine(llm))
    if not report.passed:
        sys.exit(f"{report}\nThe engine differs from transformers, so nothing is reported.")
