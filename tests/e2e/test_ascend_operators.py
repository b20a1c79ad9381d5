"""Real engines on the Ascend operators: strict stand-ins, and the compiled AscendC source."""

from statistics import median
from typing import NamedTuple

import pytest

from tests.e2e.engines import (
    INT8_CACHES,
    ON_CPU,
    TOP_K,
    engine,
    judge,
    layout,
    replays,
    standard_prompts,
)
from tests.kernels.host_library import build_host_library
from vllm_ascend_sfa.accuracy.recording import Recording, run_engine
from vllm_ascend_sfa.accuracy.report import Report

pytestmark = pytest.mark.skipif(not ON_CPU, reason="on cards, every other test runs the real ones")

INT8_UNDER_DCP = {"dtype": "bfloat16", **layout(tp=2, dcp=2), **INT8_CACHES}
EVERY_MODEL_CALLS = {
    "npu_rms_norm",
    "npu_add_rms_norm",
    "npu_interleave_rope",
    "npu_moe_gating_top_k",
    "npu_moe_init_routing_v2",
    "npu_grouped_matmul",
    "npu_swiglu",
    "npu_moe_finalize_routing",
}
# No scatter: the kernels write both caches.
INT8_V32_CALLS = EVERY_MODEL_CALLS | {
    "npu_rotary_mul",
    "npu_dynamic_quant",
    "npu_quant_lightning_indexer",
    "npu_kv_quant_sparse_flash_attention",
}


class Run(NamedTuple):
    recordings: list[Recording]
    report: Report
    ranks: list[dict]


def run_on_stand_ins(model, worker, **options):
    """Every run must match transformers and replay graphs."""
    build_host_library()
    with engine(model, worker_cls=f"tests.vendor.worker.{worker}", **options) as llm:
        llm.collective_rpc("forget_vendor_calls")
        recordings = run_engine(llm, standard_prompts(llm))
        run = Run(recordings, judge(llm, recordings), llm.collective_rpc("operator_report"))
        assert replays(llm) > 0
    assert run.report.passed, f"\n{run.report}"
    assert len(run.ranks) == 2
    return run


def assert_nothing_fell_back(run, vendor_calls):
    for rank in run.ranks:
        assert set(rank["sources"].values()) == {"ascend"}
        assert (rank["reasons"], rank["warnings"]) == ({}, [])
        assert set(rank["vendor_calls"]) == vendor_calls


def assert_agrees(run, portable):
    """The two runs round independently, so they get the bounds that each has to transformers."""
    gaps = [
        (p, max(abs(row[token] - theirs.logprobs[p][token]) for token in shared))
        for ours, theirs in zip(run.recordings, portable, strict=True)
        for p, row in ours.logprobs.items()
        if ours.tokens[: p + 1] == theirs.tokens[: p + 1]
        and (shared := row.keys() & theirs.logprobs[p].keys())
    ]
    assert len(gaps) > 0.9 * run.report.positions
    bounds = {measure.name: measure.bound for measure in run.report.measures}
    assert median(gap for p, gap in gaps if p < TOP_K) <= bounds["median within top-k"]
    assert median(gap for p, gap in gaps if p >= TOP_K) <= bounds["median beyond top-k"]


@pytest.fixture(scope="module")
def portable(checkpoint):
    with engine(checkpoint(), **INT8_UNDER_DCP) as llm:
        return run_engine(llm, standard_prompts(llm))


def test_int8_caches_under_dcp_run_on_ascend_operators_alone(checkpoint, portable):
    run = run_on_stand_ins(checkpoint(), "StandInWorker", **INT8_UNDER_DCP)
    assert_nothing_fell_back(run, INT8_V32_CALLS | {"npu_sparse_flash_attention"})
    assert_agrees(run, portable)


def test_a_refused_lse_makes_only_the_partial_attention_portable(checkpoint, portable):
    run = run_on_stand_ins(checkpoint(), "RefusingLseWorker", **INT8_UNDER_DCP)
    for rank in run.ranks:
        fallbacks = [name for name, source in rank["sources"].items() if source != "ascend"]
        assert fallbacks == list(rank["reasons"]) == ["partial_attention_c8"]
        (warning,) = rank["warnings"]
        assert "partial_attention_c8 is portable" in warning
        assert "return_softmax_lse is supported only in training" in warning
        assert set(rank["vendor_calls"]) == INT8_V32_CALLS
    assert_agrees(run, portable)


@pytest.mark.parametrize(
    "options",
    [{"dtype": "bfloat16", **layout(tp=2, dcp=2, ep=True)}, {"dtype": "float16", **layout(tp=2)}],
    ids=["bf16-tp2-dcp2-ep", "fp16-tp2"],
)
def test_float_caches_run_on_ascend_operators_alone(checkpoint, options):
    run = run_on_stand_ins(checkpoint("glm_moe_dsa"), "StandInWorker", **options)
    float_calls = {"npu_scatter_nd_update_", "npu_lightning_indexer", "npu_sparse_flash_attention"}
    assert_nothing_fell_back(run, EVERY_MODEL_CALLS | float_calls)
