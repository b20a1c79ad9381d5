"""Settings that change what a worker does and that no other engine of the tests is given."""

import pytest
import torch
from vllm import SamplingParams, envs

from tests.e2e.engines import ON_CPU, assert_matches_transformers, engine, mtp
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.settings.classes import Ignored
from vllm_ascend_sfa.settings.variables import VARIABLE_CLASSES, variables_of
from vllm_ascend_sfa.tools.comparison.recording import make_prompts
from vllm_ascend_sfa.tools.reference.logprobs import Reference

VARIABLES = {
    "VLLM_BATCH_INVARIANT": "1",
    "VLLM_KV_CACHE_LAYOUT": "NHD",
    "VLLM_COMPUTE_NANS_IN_LOGITS": "1",
    "VLLM_RAISE_ON_LOGIT_NANS": "1",
    "VLLM_CUSTOM_SCOPES_FOR_PROFILING": "1",
}


def ignored_switches_turned_over():
    """vLLM still reads these variables, so only a run can show that they have no effect."""
    kinds = [kind for kind in VARIABLE_CLASSES if isinstance(kind, Ignored)]
    values = {name: getattr(envs, name) for kind in kinds for name in variables_of(kind)}
    return {name: str(int(not on)) for name, on in values.items() if isinstance(on, bool)}


def test_rare_settings_leave_the_answers_as_they_are(checkpoint, monkeypatch):
    for name, value in (VARIABLES | ignored_switches_turned_over()).items():
        monkeypatch.setenv(name, value)
    model = checkpoint(mtp=True)
    draft_counts = [(1, 1, 3), (2, 2, 1), (3, 4, 0)]
    options = {
        **mtp(
            max_model_len=512,
            num_speculative_tokens_per_batch_size=draft_counts,
            draft_tensor_parallel_size=1,
            draft_decode_context_parallel_size=1,
        ),
        "seed": 1024,
        "hf_overrides": {"use_index_cache": True},
        "performance_mode": "interactivity",
        "async_scheduling": True,
        "async_scheduling_depth": 3,
        "disable_hybrid_kv_cache_manager": True,
        "model_loader_extra_config": {"enable_multithread_load": True},
        "shuffle_safetensors_files": True,
        "cudagraph_metrics": True,
        "enable_mfu_metrics": True,
    }
    with engine(model, **options) as llm:
        # Weights that are rearranged at load must be so once, whether a reload has them or not.
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(model)})
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": []})
        for other in (checkpoint("glm_moe_dsa"), model / "absent"):
            with pytest.raises(ConfigurationError):
                llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
        assert_matches_transformers(llm, make_prompts([7, 387, 122, 250, 1]))


@pytest.mark.skipif(not ON_CPU, reason="exact only in fp32, which needs the CPU")
def test_the_samplers_settings_shape_what_is_sampled(checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_NUM_BAD_WORDS", "400")
    monkeypatch.setenv("VLLM_MAX_BAD_WORDS_TOTAL_TOKENS", "4000")
    (prompt,), kept = make_prompts([200]), 30
    logits = Reference(checkpoint()).run(prompt).logprobs[-1]
    best, *allowed = logits.topk(kept + 1).indices.tolist()
    options = {
        "masked_token_ids": [best],
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": kept,
        "return_sampling_mask": True,
        "async_scheduling": False,
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": 1024,
        "enforce_eager": True,
    }
    # More than vLLM takes by default. None can end here, so none changes the answer.
    bad_words = [f"qzqzq{number}" for number in range(150)]
    params = SamplingParams(max_tokens=1, top_k=kept, logprobs=kept, seed=0, bad_words=bad_words)
    with engine(checkpoint(), **options) as llm:
        (answer,) = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs
    assert [set(each) for each in answer.sampling_mask.token_ids] == [set(allowed)]
    actual = torch.tensor([answer.logprobs[0][token].logprob for token in allowed])
    torch.testing.assert_close(actual, logits[allowed].log_softmax(0), atol=1e-3, rtol=0)
