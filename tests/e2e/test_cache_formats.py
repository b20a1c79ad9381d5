"""Each runner and each layer uses the format of its own cache."""

import json
import shutil

import pytest

from tests.e2e.drafts import assert_drafts_match_reference, run_with_drafts
from tests.e2e.engines import (
    INT8_CACHES,
    assert_matches_transformers,
    config_of,
    engine,
    layout,
    mtp,
    standard_prompts,
)
from vllm_ascend_sfa.device import current_device


def _formats(llm, kind):
    model_format = str(config_of(llm).model_config.dtype).removeprefix("torch.")
    caches = llm.collective_rpc("cache_formats", args=(kind,))[0]
    return [name.replace(model_format, "float") for _, name, _ in sorted(caches)]


def test_an_int8_target_with_a_float_draft(checkpoint):
    layers = {"additional_config": {"indexer_kv_dtype_layers": [0, 1, 2]}}
    options = INT8_CACHES | layers | mtp(kv_cache_dtype="auto")
    with engine(checkpoint(mtp=True), **options) as llm:
        assert _formats(llm, "main") == _formats(llm, "indexer") == ["int8"] * 3 + ["float"]
        assert_drafts_match_reference(llm, run_with_drafts(llm))


def test_a_float_target_with_an_int8_draft(checkpoint):
    """In fp32 the target must stay within 1e-3, whatever the draft's caches round."""
    options = mtp(kv_cache_dtype="int8") | {
        "attention_config": {"indexer_kv_dtype": "int8"},
        "additional_config": {"indexer_kv_dtype_layers": [3]},
    }
    with engine(checkpoint(mtp=True), **layout(tp=2, dcp=2), **options) as llm:
        assert _formats(llm, "main") == _formats(llm, "indexer") == ["float"] * 3 + ["int8"]
        assert_drafts_match_reference(llm, run_with_drafts(llm))


def test_a_checkpoint_that_declares_an_fp8_cache_gets_one(checkpoint, tmp_path):
    if current_device().chip() in ("A2", "A3"):
        pytest.skip("fp8 needs an Ascend 950")
    declaring = shutil.copytree(checkpoint(), tmp_path / "model")
    config = json.loads((declaring / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "modelopt",
        "quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"},
    }
    (declaring / "config.json").write_text(json.dumps(config))
    options = layout(tp=2, dcp=2) | {"attention_config": {"indexer_kv_dtype": "fp8"}}
    with engine(declaring, **options) as llm:
        assert _formats(llm, "main") == _formats(llm, "indexer") == ["fp8"] * 3
        assert {rank["main_cache"] for rank in llm.collective_rpc("sfa_report")} == {"fp8"}
        # 512 latent values, their four scales in fp32, and 64 rope values in bf16.
        size = config_of(llm).cache_config.num_gpu_blocks * 128 * (512 + 4 * 4 + 64 * 2)
        for rank in llm.collective_rpc("cache_bytes", args=("main",)):
            assert set(rank.values()) == {size}
        assert_matches_transformers(llm, standard_prompts(llm)[-1:])
