"""Model variants, 16-bit engines and cache sizing."""

import json

import pytest
from vllm import SamplingParams

from tests.e2e.engines import (
    DRAFT_STEPS,
    ON_CPU,
    assert_matches_transformers,
    config_of,
    engine,
    layout,
    mtp,
    replays,
)
from vllm_ascend_sfa.device.cpu.memory import shared_budget
from vllm_ascend_sfa.tools.comparison.recording import make_prompts
from vllm_ascend_sfa.tools.plan.sizing import make_plan
from vllm_ascend_sfa.tools.reference.logprobs import Reference

FP32_ONLY = pytest.mark.skipif(not ON_CPU, reason="exact only in fp32, which needs the CPU")


@FP32_ONLY
@pytest.mark.parametrize("architecture", ["deepseek_v32", "glm_moe_dsa"])
def test_both_indexer_rope_styles_select_the_right_keys(checkpoint, architecture):
    model = checkpoint(architecture, index_topk=16)
    (prompt,) = make_prompts([200])
    with engine(model, enforce_eager=True) as llm:
        llm.collective_rpc("record_picks")
        llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1), use_tqdm=False)
        (picks,) = llm.collective_rpc("recorded_picks")
        assert replays(llm) == 0

    expected = Reference(model).run(prompt).selected
    assert len(picks) == 3
    for name, rows in picks.items():
        wanted = expected[int(name.split(".")[2])].tolist()
        assert [set(row) - {-1} for row in rows] == [set(row) - {-1} for row in wanted]


@pytest.mark.parametrize(
    ("architecture", "dtype", "parallel"),
    [
        ("deepseek_v32", "bfloat16", layout(tp=2, dcp=2, ep=True, interleave=16)),
        ("glm_moe_dsa", "float16", layout()),
    ],
)
def test_16_bit_engines_round_no_more_than_transformers(checkpoint, architecture, dtype, parallel):
    with engine(checkpoint(architecture), dtype=dtype, **parallel) as llm:
        assert_matches_transformers(llm)
        assert replays(llm) > 0


def test_the_caches_fill_what_the_memory_profile_leaves(checkpoint):
    options = {"num_gpu_blocks_override": None, "gpu_memory_utilization": 0.1}
    with engine(checkpoint(), **options) as llm:
        (profile,) = llm.collective_rpc("memory_profile")
        taken, blocks = _cache_bytes(llm), config_of(llm).cache_config.num_gpu_blocks
        value_bytes = config_of(llm).model_config.dtype.itemsize

    # The indexer's queries, for 200 tokens and 64 heads, are among the activations.
    assert profile["activations"] >= 200 * 64 * 128 * value_bytes
    assert profile["workspace"] > 0
    left = profile["spare"] - profile["activations"] - profile["workspace"] - profile["graphs"]
    assert 0 <= left - taken < taken / blocks


def test_the_memory_profile_covers_the_sampling_of_drafts(checkpoint, tmp_path):
    """With a real vocabulary, a row of logits for every draft outweighs the model's activations."""
    config = json.loads((checkpoint(mtp=True) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 129280}))
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "enforce_eager": True}
    sampling = SamplingParams(max_tokens=4, top_p=0.9, logprobs=5, repetition_penalty=1.1)
    options |= mtp(draft_sample_method="probabilistic")
    with engine(tmp_path, max_num_seqs=8, **options) as llm:
        config = config_of(llm)
        llm.collective_rpc("watch_peak_memory", args=("sample_tokens",))
        llm.generate([{"prompt_token_ids": each} for each in make_prompts([9] * 8)], sampling)
        (profile,), (peak,) = map(llm.collective_rpc, ("memory_profile", "peak_memory"))
    # The caches' operators do not run during sampling, so their workspace is free for it.
    assert 8 * 4 * 129280 * 4 < peak <= profile["activations"] + profile["workspace"]
    if ON_CPU:  # an NPU's allocator counts whatever stays allocated
        budget = int(shared_budget() * config.cache_config.resolved_gpu_memory_utilization)
        flags = [
            "--dtype",
            "float32",
            "--speculative-config",
            json.dumps(mtp()["speculative_config"]),
        ]
        weights = make_plan([str(tmp_path), *flags], None).weights
        assert budget - profile["spare"] == weights + 8 * DRAFT_STEPS * 129280 * 4


def test_kv_cache_memory_bytes_wins_over_the_profile(checkpoint):
    options = {"num_gpu_blocks_override": None, "gpu_memory_utilization": 0.001}
    with engine(checkpoint(), kv_cache_memory_bytes=32 << 20, **options) as llm:
        taken, blocks = _cache_bytes(llm), config_of(llm).cache_config.num_gpu_blocks
    assert 0 <= (32 << 20) - taken < taken / blocks


def _cache_bytes(llm):
    sizes = (llm.collective_rpc("cache_bytes", args=(kind,))[0] for kind in ("main", "indexer"))
    return sum(sum(by_layer.values()) for by_layer in sizes)
