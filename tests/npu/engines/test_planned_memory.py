"""`plan`'s tensors against torch_npu's allocator, in the largest prefill at the real widths."""

from contextlib import contextmanager

import pytest
from vllm import LLM

from tests.e2e.data_parallel import DataParallelLLM
from tests.e2e.engines import layout, mtp
from tests.launch import describe_model

# The vocabulary adds only weights, and the experts' number only slots.
_FEW_LAYERS = {"num_hidden_layers": 3, "first_k_dense_replace": 1}
_FEW_LAYERS |= {"n_routed_experts": 32, "vocab_size": 16384}
_V32 = "deepseek-v3.2", "v32-w8a8", {}
_GLM = "glm-5.2", "glm51-w8a8", {"index_topk_freq": 1, "indexer_types": ["full"] * 3}

_ALL_TO_ALL = {"expert_exchange": "all_to_all"}
CASES = {
    "plain": (_V32, layout(), "summed"),
    "gathered with a draft": (_GLM, layout(dp=2, ep=True) | mtp(), "gathered"),
    "all-to-all": (_GLM, layout(dp=2, ep=True) | {"additional_config": _ALL_TO_ALL}, "all_to_all"),
    "split by token": (
        _GLM,
        layout(dp=2, tp=2, ep=True) | {"additional_config": _ALL_TO_ALL | {"enable_dsa_cp": True}},
        "all_to_all",
    ),
}


@contextmanager
def engine_without_values(folder, settings):
    arguments = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "max_model_len": 8192,
        "max_num_batched_tokens": 4096,
        "max_num_seqs": 4,
        "num_gpu_blocks_override": 70,
        "worker_cls": "tests.npu.engines.measuring_worker.MeasuringWorker",
    }
    has_dp = settings["data_parallel_size"] > 1
    llm = (DataParallelLLM if has_dp else LLM)(str(folder), **arguments | settings)
    try:
        yield llm
    finally:
        (llm if has_dp else llm.llm_engine.engine_core).shutdown()


@pytest.mark.parametrize(("model", "settings", "way"), CASES.values(), ids=CASES)
def test_the_estimate_covers_the_allocators_peak_closely(
    tmp_path, monkeypatch, model, settings, way
):
    monkeypatch.setenv("DRY_NPU_MIB", "32768")  # never touched, so it costs the host nothing
    name, recipe, overrides = model
    folder = describe_model(tmp_path, name, recipe, **_FEW_LAYERS | overrides)
    with engine_without_values(folder, settings) as llm:
        ranks = llm.collective_rpc("measure_prefill")

    fullest = max(ranks, key=lambda rank: rank["peak"])
    assert fullest["ways"] == [way]
    assert fullest["split"] == ("enable_dsa_cp" in settings.get("additional_config", {}))
    assert 1 <= fullest["planned"] / fullest["peak"] <= 1.3
    # What the engine sets aside must do too, though its profile has neither attention nor routing.
    assert all(rank["resident"] + rank["reserved"] >= rank["peak"] for rank in ranks)
