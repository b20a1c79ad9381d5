"""Engines on each chip, against transformers. `engine` itself fails on any AI-CPU launch."""

import re

import pytest

from tests.broad_model import BroadModel
from tests.checkpoints import DYNAMIC, STATIC, mixed, write_checkpoint
from tests.e2e.drafts import assert_drafts_match_reference, draft_replays, run_with_drafts
from tests.e2e.engines import (
    INT8_CACHES,
    INT8_INDEXER,
    assert_matches_transformers,
    engine,
    layout,
    mtp,
    replays,
)
from tests.e2e.quantised import (
    assert_drafts_match_dequantised,
    assert_matches_dequantised,
    proposals_along,
)
from tests.stored import copy_of_model
from vllm_ascend_sfa.ops.catalogue import OPERATORS
from vllm_ascend_sfa.tools.comparison.recording import make_prompts

GLM = "glm_moe_dsa"
PROLOG = "store_latent", "store_indexer_key", "prepare_indexer_query", "rotate_query"
DCP_DECODE = "part_query", "gather_picks", "pack_partials", "merge_partials"
ASCENDC = {f"ascendc:{name}" for name in (*PROLOG, *DCP_DECODE, "accept_drafts", "feed_prompts")}
DENSE = "FusedInferAttentionScore"
FLOAT_ATTENTION = {"LightningIndexer", "SparseFlashAttention", DENSE}
INT8_ATTENTION = {"QuantLightningIndexer", "KvQuantSparseFlashAttention", DENSE}
# One request within the top-k, one past it, and one past a block on each of two DCP ranks.
PROMPTS = make_prompts([1, 60, 130, 300])


def fallbacks(llm):
    """{operator: (source, reason)}, which must be the same on all ranks."""
    first, *others = (
        {name: (source, reason) for name, (source, reason) in rank.items() if reason}
        for rank in llm.collective_rpc("operator_report")
    )
    assert all(other == first for other in others)
    for report in llm.collective_rpc("sfa_report"):
        assert report["fallbacks"] == {name: reason for name, (_, reason) in first.items()}
    return first


def kernels(llm, over_ranks=set.intersection):
    """Those that every rank has launched while serving."""
    names = over_ranks(*map(set, llm.collective_rpc("launched_kernels")))
    return {DENSE if name.startswith(DENSE) else name for name in names}  # its version varies


def test_int8_caches_under_dcp_with_drafts_run_on_ascend_operators_alone(checkpoint):
    with engine(checkpoint(mtp=True), **layout(tp=2, dcp=2), **INT8_CACHES, **mtp()) as llm:
        assert_drafts_match_reference(llm, run_with_drafts(llm))
        assert min(replays(llm), *draft_replays(llm)) > 0
        assert fallbacks(llm) == {}
        assert kernels(llm) >= ASCENDC | INT8_ATTENTION | {"SparseFlashAttention"}
        assert "ScatterNdUpdate" not in kernels(llm)


def test_an_a2_without_our_kernels_and_with_a_refused_lse(checkpoint, monkeypatch):
    monkeypatch.setenv("DRY_NPU_CHIP", "A2")
    monkeypatch.setenv("DRY_NPU_NO_KERNELS", "1")
    monkeypatch.setenv("DRY_NPU_NO_LSE", "1")
    with engine(checkpoint(), **layout(pcp=2, dcp=2), **INT8_CACHES) as llm:
        assert_matches_transformers(llm, PROMPTS)
        assert replays(llm) > 0
        assert llm.collective_rpc("sfa_report")[0]["device"] == "Ascend910B1"
        found = fallbacks(llm)
        source, reason = found.pop("partial_attention_c8")
        assert source == "portable" and "return_softmax_lse is supported only in training" in reason
        assert found.keys() >= {*PROLOG, "attend_to_shard", "merge_shards", "draw_tokens"}
        assert all("kernels are not built" in reason for _, reason in found.values())
        assert kernels(llm) >= INT8_ATTENTION | {"ScatterNdUpdate"}
        assert not any(name.startswith(("ascendc:", "SparseFlash")) for name in kernels(llm))


def test_fp8_caches_on_a_950(checkpoint, monkeypatch):
    monkeypatch.setenv("DRY_NPU_CHIP", "950")
    fp8 = {"kv_cache_dtype": "fp8", "attention_config": {"indexer_kv_dtype": "fp8"}}
    with engine(checkpoint(GLM), **layout(tp=2, dcp=2, ep=True), **fp8) as llm:
        assert_matches_transformers(llm, PROMPTS)
        assert replays(llm) > 0
        # The AscendC kernels know only int8.
        found = fallbacks(llm)
        assert {name: source for name, (source, _) in found.items()} == {
            "write_main_c8": "ascend",
            "write_indexer_c8": "ascend",
            **dict.fromkeys((*PROLOG[:3], "attend_to_shard"), "composed"),
        }
        assert kernels(llm) >= INT8_ATTENTION


def test_bf16_caches_under_dp_ep_and_dcp_with_an_idle_rank(checkpoint):
    options = layout(dp=2, tp=2, dcp=2, ep=True) | {"additional_config": {"enable_dsa_cp": True}}
    with engine(checkpoint(GLM), **options) as llm:
        assert_matches_transformers(llm, PROMPTS[1:], new_tokens=6)
        assert replays(llm) > 0
        assert fallbacks(llm) == {}
        # One rank's share of the shortest prompt is too small to repay a launch of dense attention.
        assert kernels(llm) >= FLOAT_ATTENTION - {DENSE} and DENSE in kernels(llm, set.union)


def test_int8_rows_are_dispatched_in_graphs_and_sent_unevenly_in_prefills(tmp_path, monkeypatch):
    """In the graph for one request, the second TP rank of each engine has no token."""
    source = copy_of_model(BroadModel(num_layers=2), tmp_path / "source")
    written = write_checkpoint(source, tmp_path, "v32-w8a8")
    monkeypatch.setenv("DRY_NPU_TRACE", str(tmp_path / "trace"))
    options = layout(dp=2, tp=2, ep=True) | {"additional_config": {"expert_exchange": "dispatch"}}
    with engine(written.directory, **options) as llm:
        assert_matches_dequantised(llm, written)
        assert fallbacks(llm) == {}
        assert kernels(llm) >= {"MoeDistributeDispatchV4", "MoeDistributeCombineV4"}

    ranks = [text for each in tmp_path.glob("trace.*") if "replay" in (text := each.read_text())]
    assert len(ranks) == 4
    for trace in ranks:
        # After the probe come two graphs with one MoE layer each. A token has four int8 rows.
        sent = re.findall(r"captured hccl MoeDispatch sent=(\d+)", trace)
        assert sorted(map(int, sent[-2:])) == [4 * 1028, 2 * 4 * 1028]
        assert "eager hccl AlltoAllV" in trace.rpartition("captured hccl MoeCombine")[2]


def test_fp16_with_a_pipeline_stage_that_starts_on_shared_topk(checkpoint, monkeypatch):
    """The drafts also show that the draft's residual follows vLLM's scaling against overflow."""
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "2,2")
    with engine(checkpoint(GLM, mtp=True), dtype="float16", **layout(pp=2), **mtp()) as llm:
        assert_drafts_match_reference(llm, run_with_drafts(llm, PROMPTS))
        assert min(replays(llm), *draft_replays(llm)) > 0
        indexed = [
            [each[0] for each in r] for r in llm.collective_rpc("cache_formats", args=("indexer",))
        ]
        assert 2 not in indexed[1]
        assert fallbacks(llm) == {}
        assert kernels(llm) >= FLOAT_ATTENTION | {"ascendc:store_latent"}


@pytest.mark.parametrize("operators", ["ascend", "portable"])
def test_every_weight_scheme_with_declared_indexer_c8(checkpoint, tmp_path, operators):
    """GLM-5.1's W4A8C8 recipe, with two layers changed to bring in the other schemes."""
    changes = {"model.layers.0.self_attn.*": STATIC, "model.layers.2.mlp.experts.*": DYNAMIC}
    source, recipe = checkpoint(GLM, mtp=True), mixed(changes, "glm5-w4a8")
    written = write_checkpoint(source, tmp_path, recipe, quarot=True, indexer_c8=[1, 3])
    options = layout(tp=2) | INT8_INDEXER | mtp()
    if operators == "portable":
        options |= layout() | {"additional_config": {"portable_operators": list(OPERATORS)}}
    with engine(written.directory, **options) as llm:
        llm.collective_rpc("record_drafts")
        recordings = assert_matches_dequantised(llm, written)
        assert_drafts_match_dequantised(llm, written, proposals_along(llm, recordings))
        formats = llm.collective_rpc("cache_formats", args=("indexer",))[0]
        assert {layer: "int8" in name for layer, name, _ in formats} == {
            0: False,
            1: True,
            3: True,
            4: False,
        }
        quantised = {"linear_w8a8", "linear_w8a8_static", "run_experts_w8a8", "run_experts_w4a8"}
        for report in llm.collective_rpc("operator_report"):
            assert report.keys() >= quantised
            assert report.pop("copy_blocks") == ["portable", ""]  # only int8 rows need a kernel
            assert {source for source, _ in report.values()} - {"composed"} == {operators}
