"""vLLM's samplers on the operators that an NPU chooses: the CPU's results, in few launches."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.dry_npu import card
from tests.npu.unit.test_runner_kernels import (
    NPU,
    CallOnBoth,
    _scenarios_on_the_cpu,  # noqa: F401
    on_npu,
)
from tests.ut.ops.ascend.calls import SMALL
from tests.ut.runner.replacements import cases
from tests.ut.runner.replacements.scenario import VOCAB_SIZE, Scenario, rejection_sampler
from vllm_ascend_sfa.ops import sampling
from vllm_ascend_sfa.ops.catalogue import OPERATORS, portable_operators
from vllm_ascend_sfa.ops.operator import Choice, Operators
from vllm_ascend_sfa.ops.sampling import portable, vendor
from vllm_ascend_sfa.ops.sampling.arguments import Cuts
from vllm_ascend_sfa.ops.selection import Selector
from vllm_ascend_sfa.runner.operators import use_step_operators

SHAPES = replace(SMALL, vocab_size=VOCAB_SIZE, draft_tokens=3)


def chosen_operators():
    selector = Selector("A3", NPU)
    uses = {each: (each.name, each.view(SHAPES)) for each in sampling.OPERATORS}
    others = {each: Choice(each.candidates[-1]) for each in OPERATORS.values()}
    return Operators(others | {each: selector.choose(use) for each, use in uses.items()})


@pytest.fixture(scope="module")
def chosen():
    ops = chosen_operators()
    assert {ops.sources[each.name] for each in sampling.OPERATORS} == {"ascend"}
    return ops


def call_on_both(name, ops):
    call = CallOnBoth(name)
    target = call.target

    def with_the_devices_operators(*args, **kwargs):
        is_on_npu = any(torch.is_tensor(each) and not each.is_cpu for each in args)
        use_step_operators(ops if is_on_npu else portable_operators())
        try:
            return target(*args, **kwargs)
        finally:
            use_step_operators(portable_operators())

    call.target = with_the_devices_operators
    return call


@pytest.mark.parametrize(
    "name",
    [
        "sample.gumbel.gumbel_sample",
        "sample.sampler.Sampler.sample",
        "sample.states.SamplingStates.apply_top_k_top_p",
        cases.WHOLE_SAMPLER,
        cases.VERIFY,
        cases.WHOLE_REJECTION_SAMPLER,
    ],
)
def test_gives_the_cpus_results_on_the_ai_core(name, chosen):
    call = call_on_both(name, chosen)
    for seed in range(cases.NUM_SEEDS[name]):
        cases.CASES[name](cases.scenario_for(name, seed), call)
    assert call.launches and card.faults(call.launches) == []


@pytest.mark.parametrize(
    ("options", "has_drafts", "launches"),
    [
        ({"temperature": 0}, False, 1),
        ({"temperature": 0}, True, 2),
        ({}, False, 3),
        ({}, True, 4),
        ({"temperature": 0.7, "top_p": 0.9}, False, 9),
        ({"temperature": 0.7, "top_p": 0.9, "top_k": 20}, True, 10),
    ],
)
def test_launches_from_logits_to_tokens(options, has_drafts, launches, chosen):
    s = Scenario(0, speculative=has_drafts)
    sampler, ctx, logits = s.sampler([options]), s.context(), s.logits().bfloat16()
    reqs, rest = (s.idx_mapping, s.idx_mapping_np), (ctx.expanded_local_pos, s.seq_lens.numpy())
    if has_drafts:
        call = call_on_both(cases.VERIFY, chosen)
        rows = ctx.input_ids, ctx.pos, s.cu_num_logits, *reqs, ctx.expanded_idx_mapping
        call(rejection_sampler(sampler, s.num_steps), logits, None, *rows, *rest)
    else:
        call = call_on_both("sample.sampler.Sampler.sample", chosen)
        call(sampler, logits, ctx.expanded_idx_mapping, *reqs, ctx.pos, ctx.input_ids, *rest)
    assert call.launches.total() == launches


@pytest.mark.parametrize("largest_k", [1024, 1025])
def test_a_top_k_past_the_vendors_limit_is_still_applied(largest_k):
    top_k, top_p = np.array([largest_k, 3, 2000], np.int32), np.array([1, 0.9, 1], np.float32)
    logits = Scenario(0).logits(3, 2000).round()
    arguments = torch.tensor(top_p), torch.tensor(top_k), logits, Cuts.of(top_k, top_p, 2000)
    with card.watching() as launches:
        kept = vendor.keep_top_tokens(*on_npu(arguments)).cpu()
    assert torch.equal(kept, portable.keep_top_tokens(*arguments))
    assert kept.isfinite().sum(dim=1)[::2].tolist() == [largest_k, 2000]
    assert any("TopKTopP" in call.kernel for call in launches) == (largest_k == 1024)


def test_a_vendor_that_keeps_the_last_ties_fails_its_probe(monkeypatch):
    def mirrored(logits, top_k, top_p):
        return truncate(logits.flip(1), top_k, top_p).flip(1)

    truncate = vendor._truncate
    monkeypatch.setattr(vendor, "_truncate", mirrored)
    ops = chosen_operators()
    assert ops.sources["keep_top_tokens"] == "portable"
    assert "tie order probe failed" in ops.reasons["keep_top_tokens"]


@pytest.mark.parametrize("is_beyond", [torch.isneginf, lambda logits: logits > 100])
def test_a_vendor_that_misses_the_top_p_of_extreme_logits_fails_its_probe(monkeypatch, is_beyond):
    def faulty(logits, top_k, top_p):
        is_wrong = is_beyond(logits.cpu()).any(dim=1).to(NPU) & (top_k == VOCAB_SIZE)
        return truncate(logits, top_k, top_p.masked_fill(is_wrong, 0))

    truncate = vendor._truncate
    monkeypatch.setattr(vendor, "_truncate", faulty)
    assert chosen_operators().sources["keep_top_tokens"] == "portable"
