"""MTP drafts against an independent reference, and between layouts."""

from collections import Counter

import pytest
import torch
from vllm import SamplingParams

from tests.e2e.drafts import (
    CROSSING_PROMPTS,
    assert_drafts_match_reference,
    draft_replays,
    run_with_drafts,
)
from tests.e2e.engines import ON_CPU, config_of, engine, layout, mtp, replays
from tests.e2e.references import StoredReference
from vllm_ascend_sfa.tools.comparison.recording import make_prompts, run_engine

SHARING = {"index_share_for_mtp_iteration": True}


@pytest.fixture(scope="module")
def with_eager_draft(checkpoint):
    options = mtp(method="deepseek_mtp", enforce_eager=True)
    with engine(checkpoint(mtp=True), **options) as llm:
        run = run_with_drafts(llm, CROSSING_PROMPTS)
        assert_drafts_match_reference(llm, run)
        assert replays(llm) > 0
        assert draft_replays(llm) == (0, 0)
        _assert_samples_follow_the_target(llm)
    return run


@pytest.mark.parametrize(
    "parallel",
    [layout(tp=2, dcp=2, interleave=128), layout(pcp=2)],
    ids=["tp2-dcp2", "pcp2"],
)
def test_replayed_drafts_equal_eager_ones(checkpoint, with_eager_draft, parallel):
    with engine(checkpoint(mtp=True), **parallel, **mtp()) as llm:
        run = run_with_drafts(llm, CROSSING_PROMPTS)
        assert_drafts_match_reference(llm, run)
        assert min(draft_replays(llm)) > 0
        _assert_one_replay_makes_all_later_drafts(llm)
        if ON_CPU and parallel["prefill_context_parallel_size"] > 1:
            # Under PCP vLLM leaves all rows of the later steps marked as padding. The control shows
            # that a MoE which obeyed that mask would not pass. The mask also covers a first step of
            # very few rows, as the shortest prompts give if they happen to run alone.
            llm.collective_rpc("obey_the_padding_mask")
            faulty = run_with_drafts(llm, CROSSING_PROMPTS[1:4]).drafts
            pairs = [(faulty[each], run.drafts[each]) for each in faulty.keys() & run.drafts]
            assert all(wrong[0] == right[0] for wrong, right in pairs)
            assert any(wrong != right for wrong, right in pairs)
    if ON_CPU:
        assert run.drafts == with_eager_draft.drafts
        assert run.accepted == with_eager_draft.accepted


def test_later_steps_reuse_each_requests_own_topk(checkpoint):
    """Requests of unequal lengths join and leave, so the rows to keep move in every step."""
    model = checkpoint("glm_moe_dsa", mtp=True, ship_mtp_head=False)
    with engine(model, **mtp(**SHARING, draft_sample_method="probabilistic")) as llm:
        run = run_with_drafts(llm, make_prompts([4, 1, 7, 120, 300, 201]))
        assert_drafts_match_reference(llm, run, share_topk=True)
        assert min(draft_replays(llm)) > 0
        if ON_CPU:
            with pytest.raises(AssertionError):
                assert_drafts_match_reference(llm, run, share_topk=False)
        _assert_samples_follow_the_target(llm)


def test_under_pcp_every_step_selects_its_own_topk(checkpoint):
    model = checkpoint("glm_moe_dsa", mtp=True, ship_mtp_head=False)
    options = layout(pcp=2, dcp=2, ep=True, interleave=16) | mtp(**SHARING)
    with engine(model, block_size=64, **options) as llm:
        assert config_of(llm).cache_config.block_size == 64
        assert_drafts_match_reference(llm, run_with_drafts(llm, CROSSING_PROMPTS), share_topk=False)
        assert min(draft_replays(llm)) > 0


def _assert_one_replay_makes_all_later_drafts(llm):
    before = draft_replays(llm)
    run_engine(llm, CROSSING_PROMPTS[2:3], prompt_logprobs=False)
    first, later = (now - then for now, then in zip(draft_replays(llm), before, strict=True))
    assert 1 < first <= later <= first + 1  # the step that takes the prompt may be eager


def _assert_samples_follow_the_target(llm, samples=240, choices=2, temperature=1.5):
    """The second and third tokens pass through rejection sampling."""
    (prompt,) = make_prompts([130], seed=3)
    reference = StoredReference(config_of(llm).model_config.model)
    chances = {(): 1.0}
    for _ in range(3):
        best = {
            path: reference.run([*prompt, *path]).logprobs[-1].topk(choices) for path in chances
        }
        chances = {
            (*path, int(token)): chances[path] * float(chance)
            for path, top in best.items()
            for token, chance in zip(
                top.indices, (top.values / temperature).softmax(0), strict=True
            )
        }

    # Drafts are only proposed while the answer has room for them.
    options = {"temperature": temperature, "top_k": choices, "max_tokens": 5, "ignore_eos": True}
    sampling = [SamplingParams(**options, seed=seed) for seed in range(samples)]
    outputs = llm.generate([{"prompt_token_ids": prompt}] * samples, sampling, use_tqdm=False)
    counts = Counter(tuple(output.outputs[0].token_ids[:3]) for output in outputs)
    expected = torch.tensor(list(chances.values())) * samples
    seen = torch.tensor([counts[path] for path in chances])
    chi_square = float(((seen - expected) ** 2 / expected).sum())
    assert chi_square < 24.32  # the 99.9th percentile at 7 degrees of freedom
