"""Real engines for the tests, on whichever device is there."""

import gc
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from vllm import LLM
from vllm.platforms import current_platform

from tests import dry_npu, frugal
from tests.e2e.data_parallel import DataParallelLLM
from tests.e2e.references import StoredReference
from vllm_ascend_sfa.tools.comparison import compare as comparison
from vllm_ascend_sfa.tools.comparison.recording import make_prompts, prompt_lengths, run_engine
from vllm_ascend_sfa.tools.reference.precision import Precision

frugal.prepare_to_fork()
current_platform.register_triton_kernel_overrides()

ON_CPU = current_platform.device_type == "cpu"
TOP_K = 96
DRAFT_STEPS = 3
INT8_MAIN = {"kv_cache_dtype": "int8"}
INT8_INDEXER = {"attention_config": {"indexer_kv_dtype": "int8"}}
INT8_CACHES = INT8_MAIN | INT8_INDEXER

_DEFAULTS = {
    "dtype": "float32" if ON_CPU else "bfloat16",
    "max_model_len": 1024,
    # Fewer seats than prompts and a budget below the longest give chunked and mixed batches.
    "max_num_seqs": 4,
    "max_num_batched_tokens": 200,
    "num_gpu_blocks_override": 48,
    # One exact fit and one graph that is mostly padded. Captures are most of an engine's start.
    "compilation_config": {"decode_cudagraph_capture_request_sizes": [1, 4]},
    "worker_extension_cls": "tests.e2e.probes.WorkerProbes",
}


def layout(tp=1, pcp=1, dcp=1, ep=False, interleave=1, pp=1, dp=1):
    return {
        "data_parallel_size": dp,
        "pipeline_parallel_size": pp,
        "tensor_parallel_size": tp,
        "prefill_context_parallel_size": pcp,
        "decode_context_parallel_size": dcp,
        "enable_expert_parallel": ep,
        "cp_kv_cache_interleave_size": interleave,
    }


def mtp(**options):
    draft = {"method": "mtp", "num_speculative_tokens": DRAFT_STEPS} | options
    return {"speculative_config": draft, "disable_log_stats": False}


def engine_args(**overrides):
    """The tests' defaults. Skips the test on a machine with too few cards."""
    args = _DEFAULTS | overrides
    if not ON_CPU:
        from vllm_ascend_sfa.device.npu.device import device_count

        ranks = 1
        for kind in ("tensor", "prefill_context", "pipeline", "data"):
            ranks *= args.get(f"{kind}_parallel_size", 1)
        if ranks > device_count():
            pytest.skip(f"needs {ranks} cards")
    return args


@contextmanager
def engine(model, **overrides):
    """A running `LLM` whose caches hold NaN wherever nothing has been written.

    On the dry NPU, it fails at its end if anything since its start was not exact on the AI Core.
    """
    args = engine_args(**overrides)
    gc.collect()  # a forked worker would hang on closing the sockets of an earlier engine
    llm = (DataParallelLLM if args.get("data_parallel_size", 1) > 1 else LLM)(str(model), **args)
    try:
        llm.collective_rpc("poison_caches")
        if dry_npu.is_active():
            llm.collective_rpc("watch_launches")
        yield llm
        if dry_npu.is_active():
            faults = {line for rank in llm.collective_rpc("launch_faults") for line in rank}
            assert not faults, "\n".join(sorted(faults))
    finally:
        (llm if isinstance(llm, DataParallelLLM) else llm.llm_engine.engine_core).shutdown()


def config_of(llm):
    return llm.llm_engine.vllm_config


def standard_prompts(llm):
    """From one token to several times the top-k, and past one block on every DCP rank."""
    config = config_of(llm)
    dcp_size = config.parallel_config.decode_context_parallel_size
    return make_prompts(prompt_lengths(TOP_K, config.cache_config.block_size, dcp_size))


def judge(llm, recordings):
    """The comparison with transformers, at the bounds for this engine's precision."""
    with patch.object(comparison, "Reference", StoredReference):
        model = config_of(llm).model_config.model
        return comparison.compare(model, recordings, Precision.of_engine(llm))


def replays(llm):
    """The fewest graph replays of any rank so far."""
    return min(rank["graph_replays"] for rank in llm.collective_rpc("sfa_report"))


def assert_matches_transformers(llm, prompts=None, **run_options):
    recordings = run_engine(llm, prompts or standard_prompts(llm), **run_options)
    report = judge(llm, recordings)
    assert report.passed, f"\n{report}"
    return recordings
