"""Under wide expert parallelism, the default graphs stop where they would gather too much."""

import pytest

from tests.launch import describe_model
from vllm_ascend_sfa.settings.parsed import settings_of
from vllm_ascend_sfa.tools.plan.card import Card
from vllm_ascend_sfa.tools.plan.sizing import make_plan

DRAFTS = '--speculative-config {"method":"mtp","num_speculative_tokens":3}'


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    describe_model(folder, "glm-5.2", "glm5-w8a8")
    sizes = f"-dp 32 -ep --max-num-batched-tokens 8192 --max-model-len 32768 {DRAFTS}"
    return lambda flags: make_plan([str(folder), *f"{sizes} {flags}".split()], Card.parse("A3"))


def largest_graph(planned):
    has_note = any("without a graph" in each for each in settings_of(planned.config).notices)
    return planned.config.compilation_config.max_cudagraph_capture_size, has_note


def test_drafts_fit_beside_a_large_batch(plan):
    planned = plan("")
    assert largest_graph(planned) == (8192 // 32, True)
    assert planned.fits and planned.other_memory <= 10 * 2**30


def test_graphs_that_are_dispatched_or_asked_for_stay(plan, monkeypatch):
    asked = plan("--compilation-config.max_decode_cudagraph_capture_requests 96")
    assert largest_graph(asked) == (96 * 4, False)
    monkeypatch.setenv("HCCL_BUFFSIZE", "4000")
    assert largest_graph(plan("--max-num-seqs 96")) == (96 * 4, False)
