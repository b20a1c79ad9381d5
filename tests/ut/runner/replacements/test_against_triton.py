"""Each replacement gives what vLLM's own kernel gives under Triton's interpreter."""

import ast
from pathlib import Path

import pytest
import vllm.v1.worker.gpu

from tests.ut.runner.replacements.cases import (
    CASES,
    WHOLE_REJECTION_SAMPLER,
    WHOLE_SAMPLER,
    assert_same,
    installed,
    run_case,
)
from vllm_ascend_sfa.runner.replacements import FUNCTIONS, METHODS, register_runner_kernels

# Paths in vLLM's runner package whose kernels we never reach, and why.
UNREACHED = {
    **{
        f"spec_decode/{method}": "only single-module MTP may draft"
        for method in (
            "dflash",
            "dflash2",
            "multi_module_mtp",
            "ngram",
            "standalone_ar",
            "suffix",
            "xpress",
        )
    },
    "spec_decode/acceptance_estimator.py": "adaptive verification is refused",
    "spec_decode/adaptive_verification.py": "adaptive verification is refused",
    "spec_decode/draft_logits.py": "batch-sharded sampling is refused",
    "sample/watermark.py": "watermarking is refused",
    "sample/batch_shard.py": "batch-sharded sampling is refused",
    "sample/trace_replay.py": "trace replay is refused",
    "sample/greedy_argmax.py": "vLLM launches them only on CUDA and XPU",
    "model_states": "Mamba layers and prompt embeddings are refused",
    "cp_utils.py": "the lengths of a DCP shard are skipped",
    "mm": "multimodal models are refused",
}
# Block verification is refused too, and its kernels share a file with those that we replace.
BLOCK_VERIFICATION = {"_compute_cumulative_log_p_kernel", "_compute_local_residual_mass_kernel"}


@pytest.mark.parametrize("name", CASES)
def test_matches_vllm(name, interpreted):
    expected = interpreted["vllm"][0][name]
    assert_same(run_case(name), expected)
    assert_same(interpreted["replaced"][0][name], expected)


def test_options_that_leave_no_token_give_token_0_in_vllm_too(interpreted):
    """Such as `allowed_token_ids` of nothing but a stop token, with `min_tokens`."""
    results = interpreted["vllm"][0]
    assert results["sample.logit_bias.LogitBiasState.apply"][0][4].isneginf().all()
    for tokens, logits in results["sample.sampler.Sampler.sample"][::2]:
        assert logits[0].isneginf().all() and tokens[0] == 0


def test_every_replacement_has_a_case():
    assert set(CASES) - {WHOLE_SAMPLER, WHOLE_REJECTION_SAMPLER} == set(FUNCTIONS | METHODS)


def test_cases_call_the_replacements_after_repeated_registration():
    register_runner_kernels()
    assert {name: installed(name).func for name in FUNCTIONS} == FUNCTIONS
    assert {name: installed(name) for name in METHODS} == METHODS


def test_nothing_is_launched_even_where_triton_works(interpreted):
    assert interpreted["replaced"][1] == []


def test_cases_launch_every_reachable_kernel(interpreted):
    """Fails when a vLLM release adds a kernel to the runner."""
    package = Path(vllm.v1.worker.gpu.__file__).parent
    reachable = {"_topk_topp_kernel"}  # The one that lives outside the package.
    for path in package.rglob("*.py"):
        source = path.read_text()
        if "triton.jit" not in source or any(path.is_relative_to(package / p) for p in UNREACHED):
            continue
        reachable |= {
            node.name
            for node in ast.parse(source).body
            if isinstance(node, ast.FunctionDef)
            and any("triton.jit" in ast.unparse(decorator) for decorator in node.decorator_list)
            and f"{node.name}[" in source
        }
    assert set(interpreted["vllm"][1]) == reachable - BLOCK_VERIFICATION
