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
from vllm_ascend_sfa.tools.comparison.recording import run_engine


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


def test_a_declared_fp8_cache_equals_the_flag(checkpoint, tmp_path):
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

    with engine(checkpoint(), kv_cache_dtype="fp8", **options) as llm:
        # Rounding depends on the batch, and which requests meet in a step depends on timing.
        alone = standard_prompts(llm)[-1:]
        asked = assert_matches_transformers(llm, alone)
        sizes = llm.collective_rpc("cache_bytes", args=("main",))
    with engine(declaring, **options) as llm:
        assert _formats(llm, "main") == _formats(llm, "indexer") == ["fp8"] * 3
        assert llm.collective_rpc("cache_bytes", args=("main",)) == sizes
        assert {rank["main_cache"] for rank in llm.collective_rpc("sfa_report")} == {"fp8"}
        assert run_engine(llm, alone) == asked
